"""The ops `_formula` and `_formula_backward`, and the autograd that they share with eager calls.

An eager call on plain tensors goes round the dispatcher, whose way into Python costs as much as the launch.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from warpgemm._epilogue import kernels
from warpgemm._epilogue.checks import check_operands, check_prepared, check_tensors
from warpgemm._epilogue.kernels import Form, form_of, span_of
from warpgemm._epilogue.program import Program, parse
from warpgemm._epilogue.source import Span

# ruff: noqa: ANN401 - autograd's context

_ops = torch.ops.warpgemm
_PLAIN = (Tensor, torch.nn.Parameter)


def needs_dispatcher(*tensors: Tensor | None) -> bool:
    """Whether a compiler or a mode must see the op."""
    is_watched = torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack() or torch._C._is_tracing()
    return bool(is_watched) or not all(tensor is None or type(tensor) in _PLAIN for tensor in tensors)


def _check(x: Tensor, weights: Sequence[Tensor], tensors: Sequence[Tensor], program: Program) -> list[int]:
    """Gives the result's shape."""
    if (len(weights), len(tensors)) != (program.products, program.tensors):
        raise ValueError(f"warpgemm._formula: program takes {program.products} weights and {program.tensors} tensors")
    shape = check_operands("_formula", x, weights)
    check_tensors("_formula", shape, x, tensors)
    check_prepared("_formula", x.dtype, x, [*weights], tensors)
    return shape


def _products(x: Tensor, weights: Sequence[Tensor], arch: int, invariant: bool) -> list[Tensor]:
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
    products = _products(x, weights, arch, batch_invariant)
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
    is_complete = len(tensors) == steps.tensors and len(products) in (steps.products, steps.products * _saves(steps))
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
    values = steps.evaluate(given, _gradient_values(steps, wanted))
    return [to.copy_(one.expand_as(incoming).sum_to_size(to.shape)) for to, one in zip(results, values, strict=True)]


formula_backward_op.register_fake(_empty_gradients)


@register_flop_formula(_ops._formula)
def _(x: Sequence[int], weights: Sequence[Sequence[int]], *_: object, **__: object) -> int:
    return sum(2 * math.prod(x) * weight[0] for weight in weights)


def _gradient_values(program: Program, wanted: Sequence[int]) -> list[int]:
    return [value for one in wanted if (value := program.gradients[one]) is not None]


def _saves(program: Program) -> bool:
    needed = program.needed_for(_gradient_values(program, range(program.incoming)))
    return bool(needed) and needed[0] < program.products


@functools.lru_cache(maxsize=1024)
def backward_needs_products(text: str) -> bool:
    """A formula that is linear in them does not."""
    return _saves(parse(text))


def _save(
    context: Any, form: Form, operands: Sequence[Tensor], products: Sequence[Tensor], modes: tuple[int, bool]
) -> None:
    context.save_for_backward(*operands, *products)
    context.form, context.modes = form, modes


def _of_inputs(
    context: Any, incoming: Tensor, operands: Sequence[Tensor], products: Sequence[Tensor], wanted: Sequence[int]
) -> dict[int, Tensor]:
    """The gradients of the products and the tensors, by their numbers. Autograd sums and casts them."""
    form: Form = context.form
    program = parse(form.text)
    x, weights, tensors = operands[0], operands[1 : 1 + program.products], operands[1 + program.products :]
    if torch.is_grad_enabled():  # for a higher derivative, they are made again, with a history
        given = [*_products(x, weights, *context.modes), *(one.float() for one in (*tensors, incoming))]
        values = program.evaluate(given, _gradient_values(program, wanted))
        return {number: one.expand_as(incoming) for number, one in zip(wanted, values, strict=True)}

    # A residual's gradient is the incoming one itself.
    tiles = [*[True] * program.products, *(slot.span == Span.Tile for slot in form.slots)]
    passed = {one: incoming for one in wanted if tiles[one] and program.gradients[one] == program.incoming}
    if not (others := [one for one in wanted if one not in passed]):
        return passed
    if not products and backward_needs_products(form.text):  # the program was exported without gradients
        products = [one.to(form.dtype) for one in _products(x, weights, *context.modes)]
    if incoming.is_cuda and not needs_dispatcher(incoming):
        values = kernels.backward(form, products, [*tensors, incoming], tuple(others))
    else:
        values = formula_backward_op(incoming, list(products), list(tensors), form.text, form.dtype, others)
    return passed | dict(zip(others, values, strict=True))


def _gradients(context: Any, incoming: Tensor, needs: Sequence[bool]) -> list[Tensor | None]:
    """Of x, the weights and the tensors."""
    program, (arch, invariant), saved = parse(context.form.text), context.modes, context.saved_tensors
    count, x = program.products, saved[0]
    is_wanted = [*(needs[0] or need for need in needs[1 : 1 + count]), *needs[1 + count :]]
    wanted = [one for one, value in enumerate(program.gradients) if value is not None and is_wanted[one]]
    found = _of_inputs(context, incoming, saved[: len(needs)], saved[len(needs) :], wanted)
    of_products = {one: found[one].to(x.dtype) for one in range(count) if one in found}

    gradients: list[Tensor | None] = [None] * len(needs)
    if needs[0] and of_products:
        pairs = [operand for one, gradient in of_products.items() for operand in (gradient, saved[1 + one].t())]
        gradients[0] = (
            _ops._gemm_pair(*pairs, None, arch, invariant)
            if len(of_products) == 2
            else _ops._gemm_terms(*pairs, arch=arch, batch_invariant=invariant)[0]
        )
    for one, gradient in of_products.items():
        if needs[1 + one]:
            columns = (operand.reshape(math.prod(x.shape[:-1]), operand.shape[-1]).t() for operand in (gradient, x))
            gradients[1 + one] = _ops._gemm_terms(*columns, arch=arch)[0]
    gradients[1 + count :] = [found.get(one) for one in range(count, program.incoming)]
    return gradients


def _set_up_context(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    x, weights, tensors, text, is_wide, _, arch, invariant = inputs
    _save(ctx, form_of(text, x.dtype, tensors, is_wide), [x, *weights, *tensors], output[1:], (arch, invariant))
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.needs = [one.requires_grad for one in (x, *weights, *tensors)]


def _backward(context: Any, incoming: list[Tensor | None]) -> tuple[Any, ...]:
    count = parse(context.form.text).products
    x, *others = [None] * len(context.needs) if incoming[0] is None else _gradients(context, incoming[0], context.needs)
    return x, others[:count], others[count:], *[None] * 5


formula_op.register_autograd(_backward, setup_context=_set_up_context)


class EagerFormula(torch.autograd.Function):
    """It takes the Form, the number of products and the modes' codes; and then x, the weights and the tensors."""

    @staticmethod
    def forward(context: Any, settings: tuple[Form, int, tuple[int, bool]], *operands: Tensor) -> Tensor:
        """One kernel."""
        form, count, modes = settings
        weights, tensors, saves = operands[1 : 1 + count], operands[1 + count :], backward_needs_products(form.text)
        result, *products = kernels.forward(form, operands[0], weights, tensors, saves, *modes)
        _save(context, form, operands, products, modes)
        return result

    @staticmethod
    def backward(context: Any, incoming: Tensor) -> tuple[Tensor | None, ...]:
        """One pass, and the products."""
        return None, *_gradients(context, incoming, context.needs_input_grad[1:])
