"""Tells DTensor how the private ops divide, so that our kernels run on the local shards.

Each op labels the dimensions of its results and arguments, as einsum does. Sharding a label shards every dimension that
has it. A result without that label is then a partial sum, which is right only while the op stays linear.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard
from torch.distributed.tensor._op_schema import RuntimeSchemaInfo
from torch.distributed.tensor.experimental import register_sharding

# ruff: noqa: ANN401 - DTensor passes its private descriptions of tensors

Label = int | str | None  # a leading dimension's number, "n" or "k"; None where it is broadcast
Labels = Sequence[Label] | None  # None for an absent argument, or for an empty result
Strategies = list[tuple[list[Placement | None], list[Placement | None]]]


def are_distributed(*tensors: torch.Tensor | None) -> bool:
    """Whether all that are given are DTensors."""
    return all(tensor is None or type(tensor) is DTensor for tensor in tensors)


def divides_sums(weight: Any) -> bool:
    """Whether each rank has only a part of every sum, as in a row-parallel layer."""
    return any(placement.is_shard(weight.ndim - 1) for placement in weight.placements)


def local_operands(x: Any, weight: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """Stand-ins with the sizes of this rank's product."""
    own = weight.to_local()
    return own.new_empty(*x.to_local().shape[:-1], own.shape[-1], dtype=x.dtype), own


def _rows(tensor: Any) -> list[Label]:
    return list(range(tensor.ndim - 1))


def _broadcast(addend: Any, labels: Sequence[Label]) -> Labels:
    if addend is None:
        return None
    own = labels[len(labels) - addend.ndim :]
    return [None if size == 1 else label for size, label in zip(addend.shape, own, strict=True)]


def _strategies(
    results: list[Labels], operands: list[Labels], addends: list[Labels], shardable: list[Label]
) -> Strategies:
    """`addends` are added to the first result: where that is a partial sum, each rank adds its share of them."""

    def place(labels: Sequence[Label], label: Label, otherwise: Placement) -> Placement:
        return Shard(labels.index(label)) if label is not None and label in labels else otherwise

    strategies: Strategies = []
    for label in [None, *shardable]:
        without = Replicate() if label is None else Partial()
        of_addends = without if label not in (results[0] or [label]) else Replicate()
        outputs: list[Placement | None] = [
            Replicate() if one is None else place(one, label, without) for one in results
        ]
        inputs: list[Placement | None] = [place(one, label, Replicate()) for one in operands if one is not None]
        strategies.append((outputs, inputs + [place(one, label, of_addends) for one in addends if one is not None]))
    return strategies


def _product(a: Any, b: Any) -> tuple[list[Label], list[Label], list[Label]]:
    """The labels of `a`, `b` and their product."""
    return [*_rows(a), "k"], [*range(b.ndim - 2), "n", "k"], [*_rows(a), "n"]


def _gemm(result_count: int) -> Callable[..., Strategies]:
    def strategies(
        a: Any, b: Any, c: Any, bias: Any, residual: Any, _alpha: Any, _beta: Any, activation: int, *_: Any
    ) -> Strategies:
        of_a, of_b, output = _product(a, b)
        addends = [_broadcast(addend, output) for addend in (c, bias, residual)]
        is_linear = activation == 0 and a.tensor_meta.dtype != torch.int8
        return _strategies([output] * result_count, [of_a, of_b], addends, [*output, "k"] if is_linear else output)

    return strategies


def _gemm_summing(
    a: Any, b: Any, c: Any, bias: Any, residual: Any, _alpha: Any, _beta: Any, activation: int, *_: Any
) -> Strategies:
    of_a, of_b, output = _product(a, b)
    addends = [_broadcast(addend, output) for addend in (c, bias, residual)]
    strategies = _strategies([output, [0]], [of_a, of_b], addends, ["n", 0, "k"] if activation == 0 else ["n", 0])
    strategies[1][0][1] = Replicate()  # every rank sums all of a
    return strategies


def _epilogue_backward(
    incoming: Any, preactivation: Any, _activation: int, _dtype: int, wants_gradient: bool, wants_sum: bool, *_: Any
) -> Strategies:
    labels = [*_rows(incoming), "n"]
    results: list[Labels] = [labels if wants_gradient else None, ["n"] if wants_sum else None]
    return _strategies(results, [labels, preactivation and labels], [], labels)


def _gated(
    x: Any, gate: Any, _up: Any, gate_bias: Any, up_bias: Any, _activation: int, saves: bool, *_: Any
) -> Strategies:
    of_x, of_weight, output = _product(x, gate)
    biases = [_broadcast(bias, output) for bias in (gate_bias, up_bias)]
    return _strategies([output, *[output if saves else None] * 2], [of_x, of_weight, of_weight], biases, output)


def _gemm_pair(a: Any, b: Any, _a2: Any, _b2: Any, residual: Any, *_: Any) -> Strategies:
    of_a, of_b, output = _product(a, b)
    return _strategies([output], [of_a, of_b] * 2, [_broadcast(residual, output)], [*output, "k"])


def _hidden_backward(
    incoming: Any, b: Any, _z: Any, u: Any, _activation: int, wants_hidden: bool, *_: Any
) -> Strategies:
    hidden: list[Label] = [*_rows(incoming), "n"]
    operands: list[Labels] = [hidden] if b is None else [*_product(incoming, b)[:2]]
    results: list[Labels] = [hidden, u and hidden, hidden if wants_hidden else None]
    return _strategies(results, [*operands, hidden, u and hidden], [], hidden)


_RULES = {
    "_gemm": _gemm(1),
    "_gemm_saving": _gemm(2),
    "_gemm_summing": _gemm_summing,
    "_epilogue_backward": _epilogue_backward,
    "_gated": _gated,
    "_gemm_pair": _gemm_pair,
    "_hidden_backward": _hidden_backward,
}


def _refusing_invariance(rule: Callable[..., Strategies], argument_count: int) -> Callable[..., Strategies]:
    def strategies(*arguments: Any) -> Strategies:
        if len(arguments) == argument_count and arguments[-1]:
            raise ValueError("warpgemm: batch_invariant() cannot be kept for DTensors, since a collective may add")
        return rule(*arguments)

    return strategies


for _name, _rule in _RULES.items():
    _op = getattr(torch.ops.warpgemm, _name).default
    register_sharding(_op)(_refusing_invariance(_rule, len(_op._schema.arguments)))
    # By default the cache's key leaves absent tensors out, and so takes a residual for a `c`.
    DTensor._op_dispatcher.sharding_propagator.op_to_schema_info[_op] = RuntimeSchemaInfo(static_argnum=0)
