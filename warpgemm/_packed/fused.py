"""Runs the quantized layers of a block together, so that they share launches and the passes over their input."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from warpgemm._packed.weight import PackedWeight, quantized_input_of
from warpgemm._runtime import modes, native

_packed_linears = torch.ops.warpgemm._packed_linears.default
_packed_down = torch.ops.warpgemm._packed_down.default
_gate = torch.ops.warpgemm._gate.default


def is_quantized(weight: object) -> bool:
    """As against dense or sparse."""
    return isinstance(weight, PackedWeight) and weight._scheme != "sparse"


def are_alike(weights: Sequence[Any]) -> bool:
    """Whether `linears` takes these weights together."""
    first = weights[0]
    for weight in weights:
        if not is_quantized(weight) or weight._arguments() != first._arguments():
            return False
    return all(first._has_order_of(weight) for weight in weights[1:])


def linears(x: Tensor, weights: Sequence[Any], biases: Sequence[Tensor | None], may_be_views: bool) -> Sequence[Tensor]:
    """Each layer's result on one input. With `may_be_views`, they can be the columns of one tensor."""
    values, metadata = [], []
    for weight in weights:
        own_values, own_metadata = weight._tensors()
        values.append(own_values)
        metadata.append(own_metadata)
    first = weights[0]
    arguments = (values, metadata, biases, *first._arguments(), may_be_views, *quantized_input_of(x, first))
    results: Sequence[Tensor] = _packed_linears(first._in_own_order(x), *arguments, **modes.keywords)
    return results


def gate(gates: Tensor, ups: Tensor, activation: str | None) -> Tensor:
    """`activation(gates) * ups`, in one pass."""
    hidden: Tensor = _gate(gates, ups, native.activation_code(activation), modes.is_batch_invariant())
    return hidden


def gated_down(
    gates: Tensor,
    ups: Tensor,
    activation: str | None,
    weight: Any,  # noqa: ANN401
    bias: Tensor | None,
    residual: Tensor | None,
) -> Tensor:
    """A quantized layer on `gate(...)`. If it quantizes its input, that pass does so too."""
    if weight._order is not None:
        y: Tensor = weight._linear(gate(gates, ups, activation), bias, None, residual)
    else:
        y = _packed_down(
            gates, ups, activation, *weight._tensors(), bias, residual, *weight._arguments(), **modes.keywords
        )
    return y
