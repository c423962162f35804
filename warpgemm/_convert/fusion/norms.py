"""Finds RMSNorm and LayerNorm in a graph by their values, however they are spelled.

A norm is arithmetic and means over the last dimension, of one tensor and up to two vectors. None of that has a bump
that could hide between the points at which it is evaluated.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.fx import Node
from torch.fx.node import map_aggregate, map_arg

from warpgemm._convert.fusion.formulas import is_in_place, operation
from warpgemm._convert.fusion.steps import ancestors, is_closed
from warpgemm._layer.norms import NormFormula

# ruff: noqa: ANN401 - a node's arguments may be anything

_WHOLE = ("layer_norm", "rms_norm")
_ROOTS = ("rsqrt", "sqrt", "pow", *_WHOLE)  # each norm has one
_ARITHMETIC = ("add", "sub", "mul", "div", "truediv", "square", "mean", "contiguous", *_ROOTS)
_CASTS = ("to", "float", "type_as")
_FLOATS = (torch.float16, torch.bfloat16, torch.float32)
_MOST_NODES = 20
_PROBE_COLUMNS = 6


@dataclass(frozen=True)
class _Operand:
    """In a recipe: the input, then the vectors, and then each instruction's result."""

    number: int


# The nodes of a candidate without their graph, so that a model's many copies of it are evaluated once.
Recipe = tuple[tuple[str, Any, tuple[Any, ...], tuple[tuple[str, Any], ...]], ...]


@dataclass(frozen=True)
class Norm:
    """`result` is the norm of `x`."""

    formula: NormFormula
    x: Node
    weight: Node | None
    bias: Node | None
    nodes: frozenset[Node]
    result: Node


def may_be_norm(module: nn.Module) -> bool:
    """Whether it has no children, and no parameters but vectors."""
    return not module._modules and all(parameter.dim() == 1 for parameter in module.parameters())


def is_own_vector(node: Node) -> bool:
    """Whether it is a traced module's tensor of one dimension."""
    return bool(node.meta.get("is_vector"))


def is_root(node: Node) -> bool:
    """Whether it may take a norm's square root."""
    return operation(node) in _ROOTS


def _is_allowed(node: Node) -> bool:
    name, (_, *others) = operation(node), node.args or (None,)
    others += node.kwargs.values()
    if name == "getattr":
        return others == ["dtype"]
    if name == "to":  # not to a device, and not to a dtype that would round on purpose
        return len(others) == 1 and (
            operation(others[0]) == "getattr" if isinstance(others[0], Node) else others[0] in _FLOATS
        )
    if name == "mean":
        return len(others) == 2 and others.count(True) == 1 and any(one in (-1, [-1], (-1,)) for one in others)
    return name in (*_ARITHMETIC, *_CASTS) and bool(node.args) and not is_in_place(node) and "out" not in node.kwargs


def _recipe(operands: Sequence[Node], nodes: Sequence[Node]) -> Recipe:
    numbers: dict[Node, Any] = {node: _Operand(number) for number, node in enumerate([*operands, *nodes])}

    def frozen(value: Any) -> Any:
        return tuple(map(frozen, value)) if isinstance(value, (list, tuple)) else map_arg(value, numbers.__getitem__)

    return tuple((operation(node), node.target, frozen(node.args), frozen(list(node.kwargs.items()))) for node in nodes)


def _whole_norm(name: str, x: Tensor, normalized_shape: Any, *args: Any, **kwargs: Any) -> Tensor:
    """One of PyTorch's norms, at the probe's width. Its result has x's dtype."""
    (_,) = normalized_shape
    args, kwargs = map_aggregate((args, kwargs), lambda one: one.to(x.dtype) if isinstance(one, Tensor) else one)
    result: Tensor = getattr(F, name)(x, x.shape[-1:], *args, **kwargs)
    return result


def _evaluate(recipe: Recipe, operands: Sequence[Tensor], casts: bool, autocasts: bool = False) -> Tensor:
    """`autocasts` is as on CUDA, where it runs each of these operations either in float32 or as it is."""
    values = list(operands)
    for name, target, args, keywords in recipe:
        args, kwargs = map_aggregate(
            (args, dict(keywords)), lambda one: values[one.number] if isinstance(one, _Operand) else one
        )
        if autocasts and name in _ROOTS and _has_autocast_kernel(name):
            args, kwargs = map_aggregate((args, kwargs), lambda one: one.float() if isinstance(one, Tensor) else one)
        if name in _CASTS and not casts:
            values.append(args[0])
        elif name in _WHOLE:
            values.append(_whole_norm(name, *args, **kwargs))
        else:
            values.append(
                getattr(args[0], target)(*args[1:], **kwargs) if isinstance(target, str) else target(*args, **kwargs)
            )
    return values[-1]


def _has_autocast_kernel(name: str) -> bool:
    overload = "pow.Tensor_Scalar" if name == "pow" else name
    return torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{overload}", "AutocastCUDA")


def _result_dtypes(recipe: Recipe, vectors: int) -> dict[tuple[torch.dtype, torch.dtype, bool], torch.dtype]:
    """The combinations that our kernels take. PyTorch's own norms are left a mix, which not every device accepts."""
    dtypes = {}
    for own, of_vectors, autocasts in itertools.product(_FLOATS, _FLOATS, (False, True)):
        operands = [
            torch.ones(1, 2, dtype=own, device="cpu"),
            *[torch.ones(2, dtype=of_vectors, device="cpu")] * vectors,
        ]
        is_whole = any(name in _WHOLE for name, *_ in recipe)
        if own == of_vectors or (torch.float32 in (own, of_vectors) and (autocasts or not is_whole)):
            try:
                result = _evaluate(recipe, operands, casts=True, autocasts=autocasts).dtype
            except RuntimeError:
                continue
            if len({own, result} - {torch.float32}) <= 1:
                dtypes[own, of_vectors, autocasts] = result
    return dtypes


def _constants(recipe: Recipe) -> set[float]:
    found: set[float] = set()
    map_aggregate(recipe, lambda one: found.add(one) if type(one) is float and one >= 0 else None)
    return found | {0.0, 1e-5}  # F.layer_norm's default


@functools.lru_cache(maxsize=1024)
def _identify(recipe: Recipe, vectors: int) -> tuple[NormFormula, tuple[int, ...]] | None:
    """The formula, and the numbers of the vectors that are its weight and then its bias."""
    generator = torch.Generator().manual_seed(0)
    x, *parameters = torch.randn(3, 2, 8, _PROBE_COLUMNS, generator=generator, dtype=torch.float64, device="cpu")
    x = (x + 1) * torch.logspace(-10, 4, 8, dtype=torch.float64, device="cpu")[:, None]  # so that any eps shows
    parameters = [parameter[0, 0] for parameter in parameters[:vectors]]
    try:
        got = _evaluate(recipe, [x, *parameters], casts=False)
    except (AttributeError, RuntimeError, TypeError, ValueError):
        return None
    if not isinstance(got, Tensor) or got.shape != x.shape:
        return None

    wholes = [(name, args[1][0]) for name, _, args, _ in recipe if name in _WHOLE and len(args) > 1]
    if len(wholes) != sum(name in _WHOLE for name, *_ in recipe) or any(type(size) is not int for _, size in wholes):
        return None
    default = torch.finfo(torch.float64).eps  # F.rms_norm's is that of the dtype in which it computes
    choices = (False, True), sorted({*_constants(recipe), default}), (0.0, 1.0), itertools.permutations(range(vectors))
    for is_centered, eps, offset, roles in itertools.product(*choices):
        rows = x - x.mean(-1, keepdim=True) if is_centered else x
        exact = rows * (rows.square().mean(-1, keepdim=True) + eps).rsqrt()
        exact = exact * (offset + parameters[roles[0]]) if roles else exact
        exact = exact + parameters[roles[1]] if len(roles) == 2 else exact
        if (is_centered or vectors < 2) and torch.allclose(got, exact, rtol=1e-9, atol=1e-15):
            formula = NormFormula(
                is_centered,
                torch.finfo(torch.float32).eps if eps == default else eps,
                offset,
                columns=wholes[0][1] if wholes else None,
                keeps_layout=not any(name == "layer_norm" for name, _ in wholes),
                keeps_input=any(name in _WHOLE and args[0] == _Operand(0) for name, _, args, _ in recipe),
                dtypes=_result_dtypes(recipe, vectors),
            )
            return formula, roles
    return None


def norm_between(x: Node, result: Node, is_vector: Callable[[Node], bool]) -> Norm | None:
    """If `result` is a norm of `x`. Other nodes may use the values between them."""
    nodes = ancestors(result, lambda node: node is x or is_vector(node), _MOST_NODES)
    if not nodes or not all(map(_is_allowed, nodes)) or not any(map(is_root, nodes)):
        return None
    vectors = sorted({one for node in nodes for one in node.all_input_nodes} - {x, *nodes})
    with torch._C._DisableTorchDispatch(), torch.autocast("cpu", enabled=False):  # a compiler's modes may be on
        found = _identify(_recipe([x, *vectors], nodes), len(vectors)) if len(vectors) <= 2 else None
    if found is None:
        return None
    weight, bias, *_ = [*(vectors[number] for number in found[1]), None, None]
    shared = {node for node in nodes if node.args == (x, "dtype") and not set(node.users) <= set(nodes)}
    return Norm(found[0], x, weight, bias, frozenset(nodes) - shared, result)


def _reachable(start: Node, neighbours: Callable[[Node], Any]) -> list[Node]:
    reached = [start]
    for node in reached:  # grows as it goes
        if _is_allowed(node) and len(reached) < _MOST_NODES:
            reached += [one for one in neighbours(node) if one not in reached]
    return reached


def find_norms(nodes: Sequence[Node], is_vector: Callable[[Node], bool]) -> Iterator[Norm]:
    """The longest one around each root, whose inner values have no other user."""
    taken: set[Node] = set()
    for root in nodes:
        if not is_root(root) or root in taken:
            continue
        inputs = _reachable(root, lambda node: node.all_input_nodes)[1:]
        results = list(filter(_is_allowed, _reachable(root, lambda node: node.users)))
        found = (norm_between(x, result, is_vector) for x in inputs if not is_vector(x) for result in results)
        closed = [norm for norm in found if norm and is_closed(norm.nodes, [norm.result]) and not norm.nodes & taken]
        if longest := max(closed, key=lambda norm: len(norm.nodes), default=None):
            taken |= longest.nodes
            yield longest
