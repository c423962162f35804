"""Checks the arguments of an epilogue's call. Each error names the argument at fault."""

from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor

from warpgemm._epilogue.kernels import span_of
from warpgemm._epilogue.program import MOST_OF_EACH_SPAN, MOST_TENSORS
from warpgemm._epilogue.source import Span

HALVES = (torch.float16, torch.bfloat16)

_SPANS = {
    Span.Scalar: "scalars",
    Span.Column: "for each column",
    Span.Row: "for each row",
    Span.Tile: "of the result's size",
}


def check_operands(name: str, x: Tensor, weights: Sequence[Tensor]) -> list[int]:
    """Gives the result's shape."""
    for number, weight in enumerate(weights):
        which = "the second weight" if number else "weight"
        if x.dim() == 0 or weight.dim() != 2 or weight.shape[1] != x.shape[-1] or weight.shape != weights[0].shape:
            raise ValueError(
                f"warpgemm.{name}: {which} has shape {list(weight.shape)}, but must be [out_features, in_features] "
                f"for x of shape {list(x.shape)}{', as the first is' * number}"
            )
        if weight.device != x.device:
            raise RuntimeError(f"warpgemm.{name}: {which} is on device {weight.device}, but x is on {x.device}")
    return [*x.shape[:-1], weights[0].shape[0]]


def check_tensors(name: str, shape: Sequence[int], x: Tensor, tensors: Sequence[Tensor]) -> None:
    """Those that follow the weights."""
    for number, tensor in enumerate(tensors):
        pairs = zip(reversed(tensor.shape), reversed(shape), strict=False)
        if tensor.dim() > len(shape) or any(own != 1 and own != size for own, size in pairs):
            raise ValueError(
                f"warpgemm.{name}: tensor {number} has shape {list(tensor.shape)}, which does not broadcast to the "
                f"result's {list(shape)}"
            )
        if not (tensor.is_floating_point() or tensor.dtype == torch.bool):
            raise TypeError(f"warpgemm.{name}: tensor {number} is {tensor.dtype}, but must hold floats or be bool")
        if tensor.device != x.device and not (tensor.dim() == 0 and tensor.is_cpu):
            raise RuntimeError(f"warpgemm.{name}: tensor {number} is on device {tensor.device}, but x is on {x.device}")
    if len(tensors) > MOST_OF_EACH_SPAN:
        span, count = Counter(map(span_of, tensors)).most_common(1)[0]
        if count > MOST_OF_EACH_SPAN or len(tensors) > MOST_TENSORS:
            raise ValueError(
                f"warpgemm.{name}: it got {len(tensors)} tensors, {count} of them {_SPANS[span]}, but the limits are "
                f"{MOST_TENSORS}, and {MOST_OF_EACH_SPAN} of one kind"
            )


def check_prepared(
    name: str, dtype: torch.dtype, x: Tensor, narrow: Sequence[Tensor], others: Sequence[Tensor]
) -> None:
    """The private ops convert nothing. The `narrow` tensors must be of `dtype`, and the `others` may also be fp32."""
    have_dtypes = all(one.dtype == dtype for one in narrow) and all(
        one.dtype in (dtype, torch.float32) for one in others
    )
    if dtype not in HALVES or not have_dtypes or any(one.device != x.device for one in (*narrow, *others)):
        raise TypeError(
            f"warpgemm.{name}: the operands must share a 16-bit dtype and a device; other tensors may be fp32"
        )
