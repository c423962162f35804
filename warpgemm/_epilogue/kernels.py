"""Runs a program's kernels on plain 16-bit tensors on the GPU. Nothing here is differentiable."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from warpgemm import _C
from warpgemm._epilogue import compiler, source
from warpgemm._epilogue.program import Program, parse
from warpgemm._epilogue.source import Slot, Span

_SHORT_STEPS, _FEW_TENSORS = 32, 3  # beyond which the largest tiles have too few registers

_gemm_terms = torch.ops.warpgemm._gemm_terms.default


class Form(NamedTuple):
    """All that a formula's kernels are compiled for, but the GPU."""

    text: str  # of the program
    dtype: torch.dtype  # of the operands
    slots: tuple[Slot, ...]  # of the tensors
    is_wide: bool  # whether the result is fp32


def span_of(tensor: Tensor) -> Span:
    """Of one that broadcasts to the result."""
    shape = tensor.shape
    has_rows = not all(size == 1 for size in shape[:-1])
    if not shape or shape[-1] == 1:
        return Span.Row if has_rows else Span.Scalar
    return Span.Tile if has_rows else Span.Column


def form_of(text: str, dtype: torch.dtype, tensors: Sequence[Tensor], is_wide: bool) -> Form:
    """The tensors are of `dtype`, or fp32."""
    return Form(text, dtype, tuple(Slot(span_of(one), one.dtype != dtype) for one in tensors), is_wide)


def _inputs(program: Program, form: Form) -> dict[int, Slot]:
    return dict(enumerate([*[Slot(Span.Tile, False)] * program.products, *form.slots]))


def forward_functor(form: Form) -> str:
    """Its inputs are the products and the tensors."""
    program = parse(form.text)
    return source.functor(
        program, form.dtype, _inputs(program, form), [(program.result, Slot(Span.Tile, form.is_wide))]
    )


def _compiled(
    functor: str, products: int, inputs: Sequence[Slot], outputs: Sequence[Slot], is_long: bool
) -> _C._CompiledFormula:
    def machine_code(number: int, device: int) -> bytes:
        gpu = torch.cuda.get_device_properties(device)
        return compiler.machine_code(source.kernel(functor, products, number), 10 * gpu.major + gpu.minor)

    return _C._CompiledFormula(inputs, outputs, is_long, machine_code)


@functools.cache
def forward_kernels(form: Form) -> _C._CompiledFormula:
    """Each is compiled when it is first launched."""
    program = parse(form.text)
    is_long = program.length([program.result]) > _SHORT_STEPS or program.tensors > _FEW_TENSORS
    inputs, output = list(_inputs(program, form).values()), Slot(Span.Tile, form.is_wide)
    return _compiled(forward_functor(form), program.products, inputs, [output], is_long)


def forward(
    form: Form, x: Tensor, weights: Sequence[Tensor], tensors: Sequence[Tensor], saves: bool, arch: int, invariant: bool
) -> list[Tensor]:
    """The result, and if it `saves`, the products."""
    kernels = forward_kernels(form)
    if (results := kernels.multiply(x, weights, tensors, saves, arch, invariant)) is not None:
        return results
    products = [_gemm_terms(x, weight, arch=arch, batch_invariant=invariant)[0] for weight in weights]
    return kernels.apply([*products, *tensors], form.dtype) + (products if saves else [])


def backward_functor(form: Form, wanted: Sequence[int]) -> tuple[str, dict[int, Slot], list[Slot]]:
    """For the gradients of the inputs with those numbers. The first input is the incoming gradient."""
    program = parse(form.text)
    slots = _inputs(program, form)
    outputs = [(value, slots[one]) for one in wanted if (value := program.gradients[one]) is not None]
    needed = program.needed_for([value for value, _ in outputs])
    inputs = {program.incoming: Slot(Span.Tile, form.is_wide), **{one: slots[one] for one in needed if one in slots}}
    return source.functor(program, form.dtype, inputs, outputs), inputs, [slot for _, slot in outputs]


@functools.cache
def _backward_kernel(form: Form, wanted: tuple[int, ...]) -> tuple[_C._CompiledFormula, list[int]]:
    functor, inputs, outputs = backward_functor(form, wanted)
    return _compiled(functor, 0, list(inputs.values()), outputs, False), list(inputs)


def backward(form: Form, products: Sequence[Tensor], others: Sequence[Tensor], wanted: tuple[int, ...]) -> list[Tensor]:
    """`products` is empty if no gradient needs them. `others` are the tensors, and then the incoming gradient.

    A gradient that is summed is fp32, and has the result's rank.
    """
    kernel, inputs = _backward_kernel(form, wanted)
    given = [*products, *others] if products else [*[None] * parse(form.text).products, *others]
    return kernel.apply([given[number] for number in inputs], form.dtype)
