"""Finds the rotary embedding in a graph: `x * cos + turned * sin`, on all of each head or on its first columns.

The code that turns x only moves and negates its elements. So running it on a tensor of distinct numbers shows all
that it does.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_aggregate, map_arg

from warpgemm._convert.fusion.formulas import is_in_place, operation
from warpgemm._convert.fusion.steps import ancestors, is_closed
from warpgemm._layer.heads import LARGEST_HEAD, RotaryFormula

# ruff: noqa: ANN401 - a node's arguments may be anything

_JOINS = ("cat", "concat", "concatenate")
_MOVES = ("getitem", "neg", "chunk", "stack", "flatten", "getattr", "size", "floordiv", *_JOINS)
_MOST_NODES = 16


@dataclass(frozen=True)
class Rotary:
    """`result` is the rotation of `x`."""

    formula: RotaryFormula
    x: Node
    cos: Node
    sin: Node
    columns: Node | int | None  # that are rotated, if the code passes the others by
    nodes: frozenset[Node]
    tables: frozenset[Node]  # that give cos and sin their heads' dimension. The queries and the keys share these
    result: Node
    is_contiguous: bool  # as `cat` leaves it; otherwise the result lies in memory as x does

    @property
    def angles(self) -> tuple[Any, ...]:
        """Equal for two rotations that one kernel can make."""
        return self.cos, self.sin, self.columns


def _operands(node: Any, name: str) -> list[tuple[Node, Node]]:
    """Both orders of a commutative operation's two nodes."""
    is_it = isinstance(node, Node) and operation(node) == name and not (node.kwargs or is_in_place(node))
    if not is_it or len(node.args) != 2 or not all(isinstance(one, Node) for one in node.args):
        return []
    return [(node.args[0], node.args[1]), (node.args[1], node.args[0])]


def last_slice(node: Any) -> slice | None:
    """If the node is `x[..., a:b]`."""
    if not isinstance(node, Node) or operation(node) != "getitem" or not isinstance(node.args[1], tuple):
        return None
    *leading, last = node.args[1]
    return last if isinstance(last, slice) and leading == [Ellipsis] else None


def _only_moves(node: Node) -> bool:
    if operation(node) == "getitem":
        return last_slice(node) is not None or type(node.args[1]) is int
    return operation(node) in _MOVES and not is_in_place(node) and "out" not in node.kwargs


def _pairs_are_adjacent(x: Node, nodes: Sequence[Node], columns: int) -> bool | None:
    """None unless the last node has `(-b, a)` in the place of each of x's pairs `(a, b)`."""
    probe = torch.arange(1.0, 1 + 3 * 5 * 7 * columns, dtype=torch.float64, device="cpu").view(3, 5, 7, columns)
    values: dict[Node, Any] = {x: probe}
    try:
        for node in nodes:
            args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
            function = getattr(type(args[0]), node.target) if isinstance(node.target, str) else node.target
            values[node] = function(*args, **kwargs)
    except (AttributeError, IndexError, RuntimeError, TypeError):
        return None
    for are_adjacent, pairs, member in ((False, (2, -1), -2), (True, (-1, 2), -1)):
        first, second = probe.unflatten(-1, pairs).unbind(member)
        turned = values[nodes[-1]]
        if isinstance(turned, Tensor) and torch.equal(turned, torch.stack((-second, first), member).flatten(-2)):
            return are_adjacent
    return None


def _turn(x: Node, turned: Node) -> tuple[RotaryFormula, list[Node]] | None:
    nodes = ancestors(turned, lambda node: node is x, _MOST_NODES)
    if turned is x or not nodes or not all(map(_only_moves, nodes)):
        return None
    numbers: set[int] = set()
    map_aggregate(tuple(node.args for node in nodes), lambda one: numbers.add(one) if type(one) is int else None)
    named = 2 * max(numbers) if max(numbers, default=0) > 3 else None  # too large for a dimension or a step
    with torch._C._DisableTorchDispatch():  # a compiler's modes may be on
        widths = (4, 8, 22) if named is None else (named,) if named <= LARGEST_HEAD else ()
        answers = {_pairs_are_adjacent(x, nodes, columns) for columns in widths}
    if len(answers) != 1 or (are_adjacent := answers.pop()) is None:
        return None
    return RotaryFormula(are_adjacent, named, heads_axis=None, cast=None), nodes


def _whole(total: Node) -> Rotary | None:
    for straight, crossed in _operands(total, "add"):
        for x, cos in _operands(straight, "mul"):
            for turned, sin in _operands(crossed, "mul"):
                if found := _turn(x, turned):
                    nodes = frozenset([*found[1], straight, crossed, total])
                    return Rotary(found[0], x, cos, sin, None, nodes, frozenset(), total, total.args[0] is crossed)
    return None


def _with_other_columns(rotary: Rotary) -> Rotary:
    """`cat((rotate(x[..., :n]), x[..., n:]), -1)`."""
    joined = next(iter(rotary.result.users), rotary.result)
    if operation(joined) not in _JOINS or [*joined.args[1:], *joined.kwargs.values()] not in ([-1], [3]):
        return rotary
    parts: Any = joined.args[0]
    if not isinstance(parts, (list, tuple)) or len(parts) != 2 or parts[0] is not rotary.result:
        return rotary
    first, rest = last_slice(rotary.x), last_slice(parts[1])
    if first is None or first.stop is None or (first, rest) != (slice(first.stop), slice(first.stop, None)):
        return rotary
    x: Any = rotary.x.args[0]
    if parts[1].args[0] is not x:
        return rotary
    return replace(
        rotary,
        x=x,
        columns=first.stop,
        nodes=rotary.nodes | {rotary.x, parts[1], joined},
        result=joined,
        is_contiguous=True,
    )


def _with_cast(rotary: Rotary) -> Rotary:
    cast = next(iter(rotary.result.users), rotary.result)
    if operation(cast) != "to" or cast.kwargs or len(cast.args) != 2 or cast.args[0] is not rotary.result:
        return rotary
    dtype: Any = cast.args[1]
    if isinstance(dtype, Node) and operation(dtype) == "getattr" and dtype.args == (rotary.x, "dtype"):
        return replace(
            rotary, formula=replace(rotary.formula, cast="as before"), nodes=rotary.nodes | {dtype, cast}, result=cast
        )
    if isinstance(dtype, torch.dtype):
        return replace(rotary, formula=replace(rotary.formula, cast=dtype), nodes=rotary.nodes | {cast}, result=cast)
    return rotary


def _with_tables(rotary: Rotary) -> Rotary:
    tables: Any = rotary.cos, rotary.sin
    for axis in (1, 2):
        if all(operation(one) == "unsqueeze" and one.args[1:] == (axis,) and len(one.users) == 2 for one in tables):
            cos, sin = (table.args[0] for table in tables)
            return replace(
                rotary, formula=replace(rotary.formula, heads_axis=axis), cos=cos, sin=sin, tables=frozenset(tables)
            )
    return rotary


def find_rotaries(nodes: Sequence[Node]) -> Iterator[Rotary]:
    """The longest one around each sum, whose inner values have no other user."""
    for whole in filter(None, map(_whole, nodes)):
        wider = _with_other_columns(whole)
        closed = [one for one in (_with_cast(wider), wider, whole) if is_closed(one.nodes, [one.result])]
        yield from map(_with_tables, closed[:1])
