"""Where our ops are as fast as PyTorch's, so that converting a model costs no speed."""

import torch

from warpgemm._runtime import native


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _routes_on(index: int) -> tuple[bool, bool]:
    """Whether the build has our passes for that GPU, and whether our products win on any of its layers."""
    return native.routes_on(index)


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
    """Around PyTorch's products, our passes beat eager's, but not those that a compiler fuses.

    Off the GPU our ops make PyTorch's own calls, but the CPU widens a fused 16-bit product to fp32.
    """
    if device.type == "cuda":
        has_passes, has_products = _routes_on(device.index)
        is_worthwhile = has_products or (has_passes and is_fused and not torch.compiler.is_compiling())
        return is_worthwhile and dtype in (torch.bfloat16, torch.float16)
    return not (is_fused and device.type == "cpu" and dtype.itemsize == 2)


def costs_speed(weight: torch.Tensor, is_fused: bool = False) -> bool:
    """Whether a layer with this weight might be slower on our ops."""
    if not isinstance(weight, torch.Tensor):  # a packed weight, or torch.fx's proxy
        return False
    device = weight.device
    return not is_at_parity(device, product_dtype(weight, device), is_fused)
