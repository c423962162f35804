"""Writes each of ATen's element-wise ops as steps of a program."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from warpgemm._epilogue.program import FUNCTIONS, Step

aten = torch.ops.aten

# PyTorch's own decompositions take these, with their derivatives, down to the ops below.
DECOMPOSED = [
    getattr(aten, name + suffix)
    for suffix, names in {
        "": """addcdiv addcmul celu celu_ elu elu_ hardshrink hardsigmoid hardsigmoid_ hardswish hardswish_ hardtanh
            hardtanh_ leaky_relu leaky_relu_ lerp log_sigmoid_forward logaddexp logit mish mish_ nan_to_num softplus
            softshrink threshold threshold_ xlogy""",
        "_backward": """elu hardsigmoid hardswish hardtanh leaky_relu log_sigmoid logit mish sigmoid softplus
            tanh threshold""",
    }.items()
    for name in names.split()
]


@dataclass(frozen=True)
class Value:
    """One of a program's values, by its number."""

    number: int


Operand = Value | float


class Steps:
    """Collects steps, each only once. `steps.tanh(x)` adds that one, and gives its value."""

    def __init__(self, given: int) -> None:
        self._given = given
        self._known: dict[str, Value] = {}  # by their text, which tells 0.0 from -0.0
        self.all: list[Step] = []

    def _add(self, step: Step) -> Value:
        if repr(step) not in self._known:
            self._known[repr(step)] = Value(self._given + len(self.all))
            self.all.append(step)
        return self._known[repr(step)]

    def value_of(self, operand: Operand) -> Value:
        """A number becomes a constant."""
        return operand if isinstance(operand, Value) else self._add(float(operand))

    def __getattr__(self, name: str) -> Callable[..., Value]:
        if name not in FUNCTIONS:
            raise AttributeError(name)
        return lambda *operands: self._add((name, tuple(self.value_of(operand).number for operand in operands)))


def _times(s: Steps, x: Operand, factor: Operand) -> Operand:
    return x if factor == 1 else s.mul(x, factor)


def _divide(s: Steps, a: Operand, b: Operand, rounding_mode: str | None = None) -> Operand:
    if rounding_mode is not None:
        raise NotImplementedError(f"div with rounding_mode={rounding_mode!r}")
    return s.div(a, b) if isinstance(b, Value) or b == 0 else _times(s, a, 1 / b)  # as PyTorch's CUDA kernel does


def _power(s: Steps, base: Operand, exponent: Operand) -> Operand:
    if isinstance(exponent, Value) or not (exponent in (0.5, -0.5) or exponent in range(-4, 9)):
        return s.pow(base, exponent)
    if abs(exponent) == 0.5:
        return s.sqrt(base) if exponent > 0 else s.rsqrt(base)
    if exponent < 0:
        return s.div(1, _power(s, base, -exponent))
    if exponent < 2:
        return base if exponent else 1
    return s.mul(_power(s, base, exponent // 2), _power(s, base, exponent - exponent // 2))


def _clamp(s: Steps, x: Operand, min: Operand | None = None, max: Operand | None = None) -> Operand:
    x = x if min is None else s.maximum(x, min)
    return x if max is None else s.minimum(x, max)


def _constant(value: float) -> Callable[..., Operand]:
    return lambda *_, **__: value


def _gelu(suffix: str) -> Callable[..., Operand]:
    return lambda s, *operands, approximate="none": getattr(s, f"gelu{'_tanh' * (approximate == 'tanh')}{suffix}")(
        *operands
    )


def _step(name: str) -> Callable[..., Operand]:
    return lambda s, *operands: getattr(s, name)(*operands)


# By the op's name, without a trailing underscore. Each takes the Steps, and then the op's own arguments.
LOWERINGS: dict[str, Callable[..., Any]] = {
    **{name: _step(name) for name in FUNCTIONS},
    "add": lambda s, a, b, alpha=1: s.add(a, _times(s, b, alpha)),
    "sub": lambda s, a, b, alpha=1: s.sub(a, _times(s, b, alpha)),
    "rsub": lambda s, a, b, alpha=1: s.sub(b, _times(s, a, alpha)),
    "mul": _times,
    "div": _divide,
    "pow": _power,
    "reciprocal": lambda s, x: s.div(1, x),
    "sgn": _step("sign"),
    "ceil": lambda s, x: s.neg(s.floor(s.neg(x))),
    "relu": lambda s, x: s.maximum(x, 0),
    "clamp": _clamp,
    "clamp_min": _step("maximum"),
    "clamp_max": _step("minimum"),
    "gelu": _gelu(""),
    "gelu_backward": _gelu("_backward"),
    "exp2": lambda s, x: s.exp(s.mul(x, math.log(2))),
    "log2": lambda s, x: s.mul(s.log(x), 1 / math.log(2)),
    "log10": lambda s, x: s.mul(s.log(x), 1 / math.log(10)),
    "tan": lambda s, x: s.div(s.sin(x), s.cos(x)),
    "sinh": lambda s, x: s.mul(s.sub(s.expm1(x), s.expm1(s.neg(x))), 0.5),
    "cosh": lambda s, x: s.mul(s.add(s.exp(x), s.exp(s.neg(x))), 0.5),
    "gt": lambda s, a, b: s.lt(b, a),
    "ge": lambda s, a, b: s.le(b, a),
    "isnan": lambda s, x: s.ne(x, x),
    "isinf": lambda s, x: s.eq(s.abs(x), math.inf),
    "isposinf": lambda s, x: s.eq(x, math.inf),
    "isneginf": lambda s, x: s.eq(x, -math.inf),
    **dict.fromkeys(
        ["hardshrink_backward", "softshrink_backward"],
        lambda s, gradient, x, limit: s.where(s.le(s.abs(x), limit), 0, gradient),
    ),
    "logical_not": lambda s, x: s.eq(x, 0),
    "logical_and": lambda s, a, b: s.where(a, s.ne(b, 0), 0),
    "logical_or": lambda s, a, b: s.where(a, 1, s.ne(b, 0)),
    "logical_xor": lambda s, a, b: s.ne(s.ne(a, 0), s.ne(b, 0)),
    "masked_fill": lambda s, x, mask, value: s.where(mask, value, x),
    **dict.fromkeys(["clone", "_to_copy", "convert_element_type"], lambda _s, x, *_, **__: x),
    **dict.fromkeys(["zeros", "zeros_like", "new_zeros", "empty_like", "zero"], _constant(0)),
    **dict.fromkeys(["ones_like", "new_ones"], _constant(1)),
    **dict.fromkeys(["full_like", "full", "fill", "copy"], lambda _s, _like, value, *_, **__: value),
    "new_full": lambda _s, _like, _size, value, **_: value,
    "scalar_tensor": lambda _s, value, **_: value,
}
