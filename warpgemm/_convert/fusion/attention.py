"""Finds the steps that make attention's queries, keys and values:

three layers on one input -> [view as heads -> [norm] -> [transpose] -> [norm] -> [rotary embedding]]

It offers the longest first, so that a model loses only the fusion in which it differs.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch.fx import Node

from warpgemm._convert.fusion.formulas import is_in_place, operation
from warpgemm._convert.fusion.norms import Norm
from warpgemm._convert.fusion.rotary import Rotary, last_slice
from warpgemm._convert.fusion.steps import Step
from warpgemm._layer import heads

_ATTENTION = ("scaled_dot_product_attention", "matmul")


@dataclass(frozen=True)
class Projections:
    """Three layers on one input, or one layer whose result is cut in three."""

    layers: tuple[Node, ...]
    parts: tuple[Node, ...]  # the three results
    cuts: tuple[int, int] | None = None


def _cut_in_three(layer: Node) -> Projections | None:
    parts = sorted(layer.users)
    slices: Any = list(map(last_slice, parts))
    if len(parts) != 3 or None in slices or not all(type(cut) is int for cut in (slices[1].start, slices[1].stop)):
        return None
    first, second = slices[1].start, slices[1].stop
    is_whole = slices == [slice(first), slice(first, second), slice(second, None)]
    return Projections((layer,), tuple(parts), (first, second)) if is_whole else None


def find_projections(layers: Sequence[Node]) -> Iterator[Projections]:
    """Among layers that are in no other fusion."""
    yield from filter(None, map(_cut_in_three, layers))
    for x in dict.fromkeys(layer.args[0] for layer in layers):
        if len(three := tuple(layer for layer in layers if layer.args[0] is x)[:3]) == 3:
            yield Projections(three, three)


def meet(parts: Sequence[Node], later: Sequence[Node]) -> bool:
    """Whether one operation depends on them all. Independent heads must keep separate nodes in autograd's graph."""
    sources = {part: {part} for part in parts}
    for node in later:
        if node not in sources and node.op != "output":
            sources[node] = set().union(*(sources.get(one, ()) for one in node.all_input_nodes))
    return any(len(found) == len(parts) for found in sources.values())


def _takes_any_layout(result: Node) -> bool:
    """Our kernels leave the tokens before the heads in memory. Code that may rely on another layout gets a copy."""
    return all(user.meta.get("takes_any_layout") or operation(user) in _ATTENTION for user in result.users)


def _layout_for(rotary: Rotary) -> heads.Layout:
    return "any" if _takes_any_layout(rotary.result) else "contiguous" if rotary.is_contiguous else "as before"


@dataclass(frozen=True)
class _Heads:
    """What is made of one of the three results."""

    number: int
    shape: tuple[Any, ...]
    nodes: frozenset[Node]
    result: Node
    norm: Norm | None = None
    is_transposed: bool = False
    rotary: Rotary | None = None
    is_contiguous: bool = False  # although it is transposed


def _view_shape(view: Node) -> tuple[Any, ...] | None:
    if operation(view) not in ("view", "reshape") or view.kwargs:
        return None
    shape: Any = view.args[1] if len(view.args) == 2 else view.args[1:]
    return tuple(shape) if isinstance(shape, (list, tuple)) and len(shape) == 4 else None


def _follow(number: int, part: Node, norms: Mapping[Node, Norm], rotaries: Mapping[Node, Rotary]) -> _Heads | None:
    view = next(iter(part.users), part)
    if len(part.users) != 1 or (shape := _view_shape(view)) is None:
        return None
    found = _Heads(number, shape, frozenset([part, view]), view)
    while users := set(found.result.users):
        norm, rotary, user = norms.get(found.result), rotaries.get(found.result), min(users)
        if rotary and users <= rotary.nodes:
            nodes = found.nodes | rotary.nodes | rotary.tables
            is_contiguous = found.is_contiguous or rotary.is_contiguous
            return replace(found, rotary=rotary, nodes=nodes, result=rotary.result, is_contiguous=is_contiguous)
        if norm and users <= norm.nodes and not (found.norm or norm.formula.is_centered) and norm.weight:
            is_contiguous = found.is_transposed and norm.formula.columns is not None  # as F.rms_norm leaves it
            nodes = found.nodes | norm.nodes
            found = replace(found, norm=norm, nodes=nodes, result=norm.result, is_contiguous=is_contiguous)
        elif users == {user} and _swaps_tokens_and_heads(user) and not found.is_transposed:
            found = replace(found, is_transposed=True, nodes=found.nodes | users, result=user)
        else:
            break
    return found


def _swaps_tokens_and_heads(node: Node) -> bool:
    return operation(node) == "transpose" and not is_in_place(node) and node.args[1:] in ((1, 2), (2, 1))


def _treatment(one: _Heads) -> tuple[Any, ...]:
    """Equal for queries and keys that one kernel can make."""
    rotary = one.rotary and (one.rotary.formula, one.rotary.angles, one.is_transposed)
    return one.norm and one.norm.formula, rotary


def projection_steps(
    three: Projections,
    norms: Mapping[Node, Norm],
    rotaries: Mapping[Node, Rotary],
    argument_for: Callable[[Node], Any],
    name_of: Callable[[Node], str],
) -> Iterator[Step]:
    """`norms` and `rotaries` are by their inputs. `argument_for` gives what stands for a layer in a step's call."""
    x, formula = three.layers[0].args[0], f"{', '.join(map(name_of, three.layers))} in one product"
    layers = tuple(map(argument_for, three.layers))
    for known in ((norms, rotaries), (norms, {}), ({}, {})):
        followed = [_follow(number, part, *known) for number, part in enumerate(three.parts)]
        found = [one for one in followed if one]
        if len(found) < 3:
            break
        q, k, v = found if three.cuts else sorted(found, key=lambda one: not (one.norm or one.rotary))
        if _treatment(q) != _treatment(k) or v.norm or v.rotary or not (q.norm or q.rotary or three.cuts):
            continue
        ordered = layers if three.cuts else tuple(layers[one.number] for one in (q, k, v))
        own = heads.HeadsFormula(
            q.norm.formula if q.norm else None,
            q.rotary.formula if q.rotary else None,
            (q.is_transposed, k.is_transposed, v.is_transposed),
            tuple(one.is_contiguous and not _takes_any_layout(one.result) for one in (q, k, v)),
        )
        extras = [*["a norm for each head"] * bool(q.norm), *["the rotary embedding"] * bool(q.rotary)]
        args = (
            x,
            ordered,
            three.cuts,
            (q.shape, k.shape, v.shape),
            (q.norm and q.norm.weight, k.norm and k.norm.weight),
            q.rotary.angles if q.rotary else (None, None, None),
        )
        yield Step(
            formula + (f", with {' and '.join(extras)}" if extras else ""),
            functools.partial(heads.project_heads, own),
            args,
            q.nodes | k.nodes | v.nodes | {*three.layers},
            (q.result, k.result, v.result),
            layers,
        )
    if not three.cuts:
        yield Step(formula, heads.project, (x, layers), frozenset(three.layers), three.layers, layers)


def rotary_steps(rotaries: Sequence[Rotary]) -> Iterator[Step]:
    """For rotations whose layers are elsewhere."""
    for q, k in itertools.pairwise(rotaries):
        if (q.formula, q.angles) == (k.formula, k.angles):
            nodes = q.nodes | k.nodes | q.tables | k.tables
            function = functools.partial(heads.rotate, q.formula, (_layout_for(q), _layout_for(k)))
            yield Step("the rotary embedding", function, (q.x, k.x, *q.angles), nodes, (q.result, k.result))
