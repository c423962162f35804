"""A formula and its derivatives, as a list of steps on fp32 numbers.

Exported programs hold its text, so the format has a version, and a step's name never changes its meaning.
"""

import functools
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

FORMAT = 1
MOST_TENSORS, MOST_OF_EACH_SPAN = 8, 4
MOST_STEPS = 96  # of the formula itself, without its constants; and for its derivatives, eight times as many

_SAME_NAME = {
    1: "neg abs sign floor round trunc detach sqrt rsqrt exp log expm1 log1p cos sin atan tanh erf sigmoid",
    2: "add sub mul div maximum minimum pow",
}


def _as_number(compare: Callable[[Tensor, Tensor], Tensor]) -> Callable[[Tensor, Tensor], Tensor]:
    return lambda first, second: compare(first, second).to(first.dtype)


def _silu_backward(gradient: Tensor, x: Tensor) -> Tensor:
    """ATen's own has no derivative."""
    return gradient * x.sigmoid() * (1 + x * (1 - x.sigmoid()))


# For each kind of step: its number of arguments, and its function. epilogue/formula_math.cuh has the same for the GPU.
FUNCTIONS: dict[str, tuple[int, Callable[..., Tensor]]] = {
    **{name: (count, getattr(torch, name)) for count, names in _SAME_NAME.items() for name in names.split()},
    **{name: (2, _as_number(getattr(torch, name))) for name in ("lt", "le", "eq", "ne")},
    "where": (3, lambda condition, first, second: torch.where(condition != 0, first, second)),
    "to_fp16": (1, lambda x: x.half().to(x.dtype)),
    "to_bf16": (1, lambda x: x.bfloat16().to(x.dtype)),
    "silu": (1, F.silu),
    "gelu": (1, F.gelu),
    "gelu_tanh": (1, functools.partial(F.gelu, approximate="tanh")),
    "silu_backward": (2, _silu_backward),
    "gelu_backward": (2, torch.ops.aten.gelu_backward),
    "gelu_tanh_backward": (2, functools.partial(torch.ops.aten.gelu_backward, approximate="tanh")),
}

# A constant; or a function's name, and the numbers of its arguments among the values.
Step = float | tuple[str, tuple[int, ...]]


class UnsupportedError(ValueError):
    """The function does something that no epilogue can."""


@dataclass(frozen=True)
class Program:
    """Its values are numbered: the products, the tensors, the result's incoming gradient, and then each step's."""

    products: int
    tensors: int
    steps: tuple[Step, ...]
    result: int
    gradients: tuple[int | None, ...]  # of the products and the tensors, element by element; None where there is none

    @property
    def incoming(self) -> int:
        """The number of the last value that is given."""
        return self.products + self.tensors

    def step_of(self, value: int) -> Step:
        """For a value that is not given."""
        return self.steps[value - self.incoming - 1]

    def needed_for(self, values: Sequence[int]) -> list[int]:
        """Those values and all that they are made from, in order."""
        needed = set(values)
        for value in range(max(values, default=0), self.incoming, -1):
            if value in needed and not isinstance(step := self.step_of(value), float):
                needed.update(step[1])
        return sorted(needed)

    def gradient_values(self, inputs: Sequence[int] | None = None) -> list[int]:
        """Of those of the products and tensors that have a gradient; by default, of all."""
        gradients = self.gradients if inputs is None else [self.gradients[one] for one in inputs]
        return [value for value in gradients if value is not None]

    @functools.cached_property
    def backward_needs_products(self) -> bool:
        """A formula that is linear in them does not."""
        return any(value < self.products for value in self.needed_for(self.gradient_values()))

    def length(self, values: Sequence[int]) -> int:
        """The number of functions that those values take."""
        return sum(one > self.incoming and not isinstance(self.step_of(one), float) for one in self.needed_for(values))

    def evaluate(self, given: Sequence[Tensor], values: Sequence[int]) -> list[Tensor]:
        """In PyTorch's ops, differentiably. The first of the `given` values sets the dtype."""
        known = dict(enumerate(given))
        for value in self.needed_for(values):
            if value > self.incoming:
                step = self.step_of(value)
                known[value] = (
                    given[0].new_full((), step)
                    if isinstance(step, float)
                    else FUNCTIONS[step[0]][1](*(known[one] for one in step[1]))
                )
        return [known[value] for value in values]

    def text(self) -> str:
        """As the ops take it."""
        fields = [FORMAT, self.products, self.tensors, self.steps, self.result, self.gradients]
        return json.dumps(fields, separators=(",", ":"))


def _is_sound(program: Program) -> bool:
    def are_values(values: Sequence[object], end: int) -> bool:
        return all(type(value) is int and 0 <= value < end for value in values)

    def is_step(step: Step, end: int) -> bool:
        return isinstance(step, float) or (len(step[1]) == FUNCTIONS[step[0]][0] and are_values(step[1], end))

    return (
        are_values([program.products - 1], 2)
        and are_values([program.tensors], MOST_TENSORS + 1)
        and len(program.gradients) == program.incoming
        and all(is_step(step, end) for end, step in enumerate(program.steps, program.incoming + 1))
        and are_values([program.result, *program.gradient_values()], program.incoming + 1 + len(program.steps))
        and program.incoming not in program.needed_for([program.result])
    )


def check_length(program: Program, name: str) -> None:
    """Raises if it is too long to compile in seconds."""
    for what, values, most in (
        ("has", [program.result], MOST_STEPS),
        ("has derivatives of", program.gradient_values(), 8 * MOST_STEPS),
    ):
        if (length := program.length(values)) > most:
            raise UnsupportedError(f"warpgemm.epilogue: {name} {what} {length} steps, but the limit is {most}")


@functools.lru_cache(maxsize=1024)
def parse(text: str) -> Program:
    """Only numbers, and the names in FUNCTIONS, come through."""
    try:
        version, *fields = json.loads(text)
        if version == FORMAT:
            products, tensors, steps, result, gradients = fields
            steps = tuple(step if isinstance(step, float) else (step[0], tuple(step[1])) for step in steps)
            program = Program(products, tensors, steps, result, tuple(gradients))
        is_sound = version != FORMAT or _is_sound(program)
    except (ValueError, TypeError, LookupError):
        is_sound = False
    if not is_sound:
        raise ValueError("warpgemm._formula: program is not the text of a formula")
    if version != FORMAT:
        raise ValueError(f"warpgemm._formula: program has format {version!r}, but this release reads only {FORMAT}")
    check_length(program, "the program")
    return program
