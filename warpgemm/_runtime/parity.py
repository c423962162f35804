"""Where our ops have been measured to be as fast as PyTorch's, so that converting a model costs no speed."""

import torch

from warpgemm._runtime.native import build_targets


def _parity_for(build: list[tuple[int, bool]]) -> frozenset[tuple[tuple[int, int], torch.dtype]]:
    """Pairs of a compute capability and a dtype. docs/performance.md has the measurements.

    They are of the wgmma kernels, which a build holds only as machine code for 9.0.
    """
    return frozenset({((9, 0), torch.bfloat16), ((9, 0), torch.float16)} if (90, False) in build else ())


_AT_PARITY = _parity_for(build_targets())

_capabilities: dict[int, tuple[int, int]] = {}


def _capability(index: int) -> tuple[int, int]:
    # Dynamo folds the query into a constant, but would guard on the cache's contents and recompile.
    if torch.compiler.is_dynamo_compiling():
        return torch.cuda.get_device_capability(index)
    if index not in _capabilities:
        _capabilities[index] = torch.cuda.get_device_capability(index)
    return _capabilities[index]


def is_autocasting(weight: torch.Tensor) -> bool:
    """On the weight's device."""
    return (
        torch._C._is_any_autocast_enabled()
        and (kind := weight.device.type) != "meta"
        and torch.is_autocast_enabled(kind)
    )


def product_dtype(weight: torch.Tensor, device: torch.device | None = None) -> torch.dtype:
    """The dtype in which a layer with this weight multiplies, on the weight's device or on the given one."""
    if not torch._C._is_any_autocast_enabled():
        return weight.dtype
    kind, dtype = (device or weight.device).type, weight.dtype
    if kind != "meta" and dtype != torch.float64 and torch.is_autocast_enabled(kind):
        return torch.get_autocast_dtype(kind)
    return dtype


def is_at_parity(device: torch.device, dtype: torch.dtype, is_fused: bool) -> bool:
    """Off the GPU our ops make PyTorch's own calls, but the CPU widens a fused 16-bit product to fp32."""
    if device.type == "cuda":
        return (_capability(device.index), dtype) in _AT_PARITY
    return not (is_fused and device.type == "cpu" and dtype.itemsize == 2)


def costs_speed(weight: torch.Tensor, is_fused: bool = False) -> bool:
    """Whether a layer with this weight might be slower on our ops."""
    if not isinstance(weight, torch.Tensor):  # a packed weight, or torch.fx's proxy
        return False
    device = weight.device
    return not is_at_parity(device, product_dtype(weight, device), is_fused)
