"""Where a product with nothing fused has been measured level with PyTorch's own."""

import torch

# (compute capability, dtype). docs/performance.md has the measurements.
_LEVEL = frozenset({((9, 0), torch.bfloat16), ((9, 0), torch.float16)})

_capabilities: dict[int, tuple[int, int]] = {}


def _capability(index: int) -> tuple[int, int]:
    # Dynamo folds the query into a constant, but would guard on the cache's contents and recompile.
    if torch.compiler.is_compiling():
        return torch.cuda.get_device_capability(index)
    if index not in _capabilities:
        _capabilities[index] = torch.cuda.get_device_capability(index)
    return _capabilities[index]


def costs_speed(weight: torch.Tensor) -> bool:
    """Whether a plain layer with this weight might be slower on our ops. Off the GPU they make PyTorch's own calls."""
    if not isinstance(weight, torch.Tensor) or not weight.is_cuda:  # torch.fx passes a proxy
        return False
    dtype = torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled("cuda") else weight.dtype
    return (_capability(weight.device.index), dtype) not in _LEVEL
