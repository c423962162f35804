"""A formula's backward pass, which the op `_formula` shares with the eager calls that avoid the dispatcher."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from warpgemm._epilogue import kernels
from warpgemm._epilogue.kernels import Form, form_of
from warpgemm._epilogue.ops import formula_backward_op, formula_op, needs_dispatcher, wide_products
from warpgemm._epilogue.program import parse
from warpgemm._epilogue.source import Span

# ruff: noqa: ANN401 - autograd's context

_ops = torch.ops.warpgemm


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
        given = [*wide_products(x, weights, *context.modes), *(one.float() for one in (*tensors, incoming))]
        values = program.evaluate(given, program.gradient_values(wanted))
        return {number: one.expand_as(incoming) for number, one in zip(wanted, values, strict=True)}

    # A residual's gradient is the incoming one itself.
    tiles = [*[True] * program.products, *(slot.span == Span.Tile for slot in form.slots)]
    passed = {one: incoming for one in wanted if tiles[one] and program.gradients[one] == program.incoming}
    if not (others := [one for one in wanted if one not in passed]):
        return passed
    if not products and program.backward_needs_products:  # the program was exported without gradients
        products = [one.to(form.dtype) for one in wide_products(x, weights, *context.modes)]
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
        weights, tensors = operands[1 : 1 + count], operands[1 + count :]
        saves = parse(form.text).backward_needs_products
        result, *products = kernels.forward(form, operands[0], weights, tensors, saves, *modes)
        _save(context, form, operands, products, modes)
        return result

    @staticmethod
    def backward(context: Any, incoming: Tensor) -> tuple[Tensor | None, ...]:
        """One pass, and the products."""
        return None, *_gradients(context, incoming, context.needs_input_grad[1:])
