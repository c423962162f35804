"""Writes a program's values as a C++ functor, and that as a kernel. Only numbers and our own names reach the text."""

import ctypes
import enum
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from warpgemm._epilogue.program import Program

PASS = -1  # the element-wise pass, in the place of a kernel's number in kernel/formula_kernels.cuh


class Span(enum.IntEnum):
    """What a tensor has one value for. It is epilogue::Span."""

    Scalar = 0
    Column = 1
    Row = 2
    Tile = 3


class Slot(NamedTuple):
    """One of a functor's inputs or outputs."""

    span: Span
    is_wide: bool  # fp32, and not the operands' dtype


def _literal(number: float) -> str:
    rounded = ctypes.c_float(number).value
    if math.isfinite(rounded):
        return f"{rounded:.9e}F"
    return "NAN" if math.isnan(rounded) else "INFINITY" if rounded > 0 else "-INFINITY"


def _listed(slots: Sequence[Slot]) -> str:
    return ", ".join(f"{{Span::{span.name}, {str(is_wide).lower()}}}" for span, is_wide in slots)


def functor(program: Program, dtype: torch.dtype, inputs: dict[int, Slot], outputs: Sequence[tuple[int, Slot]]) -> str:
    """From and to the program's values with those numbers, as epilogue/formula.cuh describes it."""
    lines = []
    for value in program.needed_for([value for value, _ in outputs]):
        if value in inputs:
            text = f"in[{list(inputs).index(value)}]"
        elif isinstance(step := program.step_of(value), float):
            text = _literal(step)
        else:
            text = f"{step[0]}({', '.join(f'v{one}' for one in step[1])})"
        lines.append(f"    const float v{value} = {text};\n")
    lines += [f"    out[{place}] = v{value};\n" for place, (value, _) in enumerate(outputs)]
    return (
        '#include "warpgemm/epilogue/formula.cuh"\n\n'
        "namespace warpgemm::epilogue::formula {\n\n"
        "struct Functor {\n"
        f"  using Result = {'Float16' if dtype == torch.float16 else 'BFloat16'};\n"
        f"  static constexpr Slot kInputs[] = {{{_listed(list(inputs.values()))}}};\n"
        f"  static constexpr Slot kOutputs[] = {{{_listed([slot for _, slot in outputs])}}};\n\n"
        "  static WARPGEMM_DEVICE void evaluate(const float* in, float* out) {\n"
        f"{''.join(lines)}"
        "  }\n"
        "};\n\n"
        "}  // namespace warpgemm::epilogue::formula\n"
    )


def kernel(functor: str, products: int, number: int) -> str:
    """A whole translation unit."""
    if number == PASS:
        header, name, kind = "pass/formula.cuh", "pass", "pass::FormulaPass<Functor>"
    else:
        header, name = "kernel/formula_kernels.cuh", "product"
        kind = f"kernel::FormulaKernel<{number}, Functor::Result, epilogue::Formula<Functor, {products}>>"
    return (
        f'#include "warpgemm/arch/nvrtc/toolkit.h"\n#include "warpgemm/{header}"\n{functor}\n'
        "using namespace warpgemm;\n"
        "using epilogue::formula::Functor;\n"
        f"using Kernel = {kind};\n\n"
        'extern "C" __global__ void __launch_bounds__(Kernel::kThreads, Kernel::kMinBlocks)\n'
        f"    warpgemm_formula_{name}(const __grid_constant__ Kernel::Params params) {{\n"
        "  extern __shared__ __align__(1024) char shared[];\n"
        "  Kernel::run(params, shared);\n"
        "}\n"
    )
