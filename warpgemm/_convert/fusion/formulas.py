"""Names an activation by its values, however its formula is spelled.

A formula is arithmetic around one smooth function, or around ReLUs of its input. It then has no bump that could hide
between the points at which it is evaluated.
"""

import math
import operator
import types
from collections.abc import Callable, Sequence

from torch.fx import Node
from torch.fx.node import map_arg


def _sigmoid(x: float) -> float:
    return 0.5 * (1 + math.tanh(x / 2))


def _gelu(x: float, approximate: str = "none") -> float:
    if approximate == "tanh":
        return x * _sigmoid(2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))
    return 0.5 * x * (1 + math.erf(x / math.sqrt(2)))


_OPERATIONS: dict[str, Callable[..., float]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "truediv": operator.truediv,
    "neg": operator.neg,
    "pow": math.pow,
    "square": lambda x: x * x,
    "erf": math.erf,
    "tanh": math.tanh,
    "sigmoid": _sigmoid,
    "gelu": _gelu,
    "relu": lambda x, inplace=False: max(x, 0),
    "silu": lambda x, inplace=False: x * _sigmoid(x),
}

_ACTIVATIONS: dict[str, Callable[[float], float]] = {
    **{name: _OPERATIONS[name] for name in ("relu", "gelu", "silu", "sigmoid", "tanh")},
    "relu2": lambda x: max(x, 0) ** 2,
    "gelu_tanh": lambda x: _gelu(x, "tanh"),
    "quick_gelu": lambda x: x * _sigmoid(1.702 * x),
}

_POINTS = [
    sign * size for size in (0, 1e-4, *(0.37 * step for step in range(1, 20)), 30, 1e4, 1e12) for sign in (1, -1)
]


def home_of(value: object) -> str:
    """The Python module that defines it. A wrapper's `__module__` may be that of the function that it wraps."""
    if isinstance(value, types.FunctionType):
        return str(value.__globals__.get("__name__"))
    return getattr(value, "__module__", None) or ""


def _spelled(node: Node) -> str:
    if node.op == "call_method":
        return str(node.target)
    home = home_of(node.target)
    if home.startswith("torch._ops.") and home != "torch._ops.aten":  # another library's op, whatever it is called
        return ""
    is_known = node.op == "call_function" and home.partition(".")[0] in ("torch", "_operator", "builtins")
    return getattr(node.target, "__name__", "") if is_known else ""


def operation(node: Node) -> str:
    """One name for a function, a method, an operator and their in-place forms: "mul", say. Empty for other code."""
    name = _spelled(node).removesuffix("_")
    return name[1:] if name.startswith("i") and name[1:] in _OPERATIONS else name


def is_in_place(node: Node) -> bool:
    """Whether a call of `operation` overwrites its first argument."""
    name = operation(node)
    by_position = name in ("relu", "silu") and any(node.args[1:])
    return name != _spelled(node) or by_position or bool(node.kwargs.get("inplace"))


def is_elementwise(node: Node) -> bool:
    """Whether it is an operation that a formula may hold."""
    return operation(node) in _OPERATIONS and bool(node.args) and "out" not in node.kwargs


def _evaluate(source: Node, formula: Sequence[Node], x: float) -> float:
    values = {source: x}
    for node in formula:
        values[node] = _OPERATIONS[operation(node)](*map_arg(node.args, values.get), **node.kwargs)
    return values[formula[-1]]


def identify(source: Node, formula: Sequence[Node]) -> str | None:
    """The activation that `formula`, a run of element-wise nodes, computes from `source`."""
    curves = [node for node in formula if operation(node) in ("erf", "tanh", "sigmoid", "gelu", "silu")]
    if len(curves) > 1 or any(operation(node) == "relu" and node.args[0] is not source for node in formula):
        return None
    try:
        values = [_evaluate(source, formula, x) for x in _POINTS]
    except (ArithmeticError, TypeError, ValueError):  # a pole, or an argument such as `alpha`
        return None

    # Constants may be rounded to eight digits, but an epsilon that was added on purpose shows at zero.
    def agrees(value: float, exact: float, x: float) -> bool:
        return abs(value - exact) <= 1e-7 * abs(exact) + 1e-14 * min(abs(x), 1)

    for name, activation in _ACTIVATIONS.items():
        if all(agrees(value, activation(x), x) for value, x in zip(values, _POINTS, strict=True)):
            return name
    return None
