"""The ops `_formula` and `_formula_backward`, for compilers, exported programs and dispatch modes."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from warpgemm._epilogue import kernels
from warpgemm._epilogue.checks import check_operands, check_prepared, check_tensors
from warpgemm._epilogue.kernels import form_of, span_of
from warpgemm._epilogue.program import Program, parse
from warpgemm._epilogue.source import Span
from warpgemm._runtime import modes

_ops = torch.ops.warpgemm
_PLAIN = (Tensor, torch.nn.Parameter)


def needs_dispatcher(*tensors: Tensor | None) -> bool:
    """Whether a compiler or a mode must see the op. Otherwise a call avoids it, since it costs as much as a launch."""
    is_watched = torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack() or torch._C._is_tracing()
    return bool(is_watched) or not all(tensor is None or type(tensor) in _PLAIN for tensor in tensors)


def mode_codes() -> tuple[int, bool]:
    """The ops' `arch` and `batch_invariant`. Unlike with `native.mode_codes`, a compiler can follow and guard these."""
    return modes.keywords.get("arch", -1), modes.is_batch_invariant()


def _check(x: Tensor, weights: Sequence[Tensor], tensors: Sequence[Tensor], program: Program) -> list[int]:
    """Gives the result's shape."""
    if (len(weights), len(tensors)) != (program.products, program.tensors):
        raise ValueError(f"warpgemm._formula: program takes {program.products} weights and {program.tensors} tensors")
    shape = check_operands("_formula", x, weights)
    check_tensors("_formula", shape, x, tensors)
    check_prepared("_formula", x.dtype, x, [*weights], tensors)
    return shape


def wide_products(x: Tensor, weights: Sequence[Tensor], arch: int, invariant: bool) -> list[Tensor]:
    """In fp32, differentiably."""
    options = {"out_dtype": torch.float32, "arch": None if arch < 0 else arch, "batch_invariant": invariant}
    return [_ops.linear(x, weight, **options) for weight in weights]


@torch.library.custom_op("warpgemm::_formula", mutates_args=())
def formula_op(
    x: Tensor,
    weights: list[Tensor],
    tensors: list[Tensor],
    program: str,
    is_wide: bool,
    saves: bool,
    arch: int,
    batch_invariant: bool,
) -> list[Tensor]:
    """The result, and if it `saves`, the products."""
    shape = _check(x, weights, tensors, steps := parse(program))
    if x.is_cuda:
        form = form_of(program, x.dtype, tensors, is_wide)
        return kernels.forward(form, x, weights, tensors, saves, arch, batch_invariant)
    products = wide_products(x, weights, arch, batch_invariant)
    (result,) = steps.evaluate([*products, *(one.float() for one in tensors)], [steps.result])
    rounded = x.new_empty(shape, dtype=torch.float32 if is_wide else x.dtype).copy_(result)
    return [rounded, *(one.to(x.dtype) for one in products if saves)]


@formula_op.register_fake
def _(
    x: Tensor, weights: list[Tensor], tensors: list[Tensor], program: str, is_wide: bool, saves: bool, *_: object
) -> list[Tensor]:
    shape = _check(x, weights, tensors, parse(program))
    return [
        x.new_empty(shape, dtype=torch.float32 if is_wide else x.dtype),
        *(x.new_empty(shape) for _ in weights if saves),
    ]


def _check_backward(
    incoming: Tensor,
    products: list[Tensor],
    tensors: list[Tensor],
    steps: Program,
    dtype: torch.dtype,
    wanted: list[int],
) -> None:
    shape, op = list(incoming.shape), "_formula_backward"
    is_complete = len(tensors) == steps.tensors and len(products) in (
        steps.products,
        steps.products * steps.backward_needs_products,
    )
    if not (
        is_complete and shape and all(0 <= one < steps.incoming and steps.gradients[one] is not None for one in wanted)
    ):
        raise ValueError(f"warpgemm.{op}: its arguments do not match program")
    if len(set(wanted)) < len(wanted) or any(one.shape != incoming.shape for one in products):
        raise ValueError(f"warpgemm.{op}: wanted repeats an input, or a product's shape is not incoming's")
    check_tensors(op, shape, incoming, tensors)
    check_prepared(op, dtype, incoming, products, [incoming, *tensors])


def _empty_gradients(
    incoming: Tensor, products: list[Tensor], tensors: list[Tensor], program: str, dtype: torch.dtype, wanted: list[int]
) -> list[Tensor]:
    steps, shape = parse(program), list(incoming.shape)
    _check_backward(incoming, products, tensors, steps, dtype, wanted)

    def empty(number: int) -> Tensor:
        if number < steps.products:
            return incoming.new_empty(shape, dtype=dtype)
        span = span_of(tensor := tensors[number - steps.products])
        rows = shape[:-1] if span in (Span.Row, Span.Tile) else [1] * len(shape[:-1])
        columns = shape[-1] if span in (Span.Column, Span.Tile) else 1
        return incoming.new_empty([*rows, columns], dtype=tensor.dtype if span == Span.Tile else torch.float32)

    return list(map(empty, wanted))


@torch.library.custom_op("warpgemm::_formula_backward", mutates_args=())
def formula_backward_op(
    incoming: Tensor, products: list[Tensor], tensors: list[Tensor], program: str, dtype: torch.dtype, wanted: list[int]
) -> list[Tensor]:
    """The gradients of the products and tensors with those numbers. `products` is empty if none is saved."""
    steps = parse(program)
    if incoming.is_cuda and wanted:
        _check_backward(incoming, products, tensors, steps, dtype, wanted)
        form = form_of(program, dtype, tensors, incoming.dtype != dtype)
        return kernels.backward(form, products, [*tensors, incoming], tuple(wanted))
    results = _empty_gradients(incoming, products, tensors, program, dtype, wanted)
    given = [one.float() for one in (*(products or [incoming] * steps.products), *tensors, incoming)]
    values = steps.evaluate(given, steps.gradient_values(wanted))
    return [to.copy_(one.expand_as(incoming).sum_to_size(to.shape)) for to, one in zip(results, values, strict=True)]


formula_backward_op.register_fake(_empty_gradients)


@register_flop_formula(_ops._formula)
def _(x: Sequence[int], weights: Sequence[Sequence[int]], *_: object, **__: object) -> int:
    return sum(2 * math.prod(x) * weight[0] for weight in weights)
