"""Gives the spellings of a layer in Dynamo's graph one form: `F.linear`, `x @ w + b`, `addmm`, GPT-2's `Conv1D`."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from warpgemm._convert.fusion.formulas import is_in_place, operation
from warpgemm._convert.fusion.patterns import has_no_effect, nodes_between
from warpgemm._layer.norms import is_ordinary
from warpgemm._runtime import modes
from warpgemm._runtime.parity import is_at_parity

# ruff: noqa: ANN401 - a node's arguments may be anything


def example(node: Any) -> Any:
    """The fake tensor that Dynamo traced with, if it is an ordinary one of real floats."""
    value: Any = node.meta.get("example_value") if isinstance(node, fx.Node) else None
    return value if is_ordinary(value) and value.is_floating_point() else None


def _mark_reshaped(graph: fx.Graph) -> None:
    """A call such as `x.transpose_(0, 1)` changes x's example too, which then misleads about the earlier nodes."""
    reshaped = set()
    for node in graph.nodes:
        op = getattr(torch.ops.aten, f"{operation(node)}_", None) if is_in_place(node) else None
        # A name such as `__eq__` finds a method of the namespace object, and no op.
        overloads = op.overloads() if isinstance(op, torch._ops.OpOverloadPacket) else ()
        if any(torch.Tag.inplace_view in getattr(op, name).tags for name in overloads):
            reshaped.add(id(example(node.args[0])))
    for node in graph.nodes:
        node.meta["warpgemm_is_reshaped"] = example(node) is not None and id(example(node)) in reshaped


def shape_of(node: Any) -> torch.Size | None:
    """If it is known for certain."""
    return None if example(node) is None or node.meta.get("warpgemm_is_reshaped") else example(node).shape


def are_equal(first: Sequence[Any] | None, second: Sequence[Any] | None) -> bool:
    """Of two shapes, whatever values their symbols take."""
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    if first is None or second is None:
        return False
    return len(first) == len(second) and all(statically_known_true(a == b) for a, b in zip(first, second, strict=True))


def layer(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """The one form."""
    return F.linear(x, weight, bias)


def _has_dimensions(node: Any, count: int) -> bool:
    return (shape := shape_of(node)) is not None and len(shape) == count


def _operands(node: fx.Node) -> tuple[Any, Any, Any] | None:
    """The input, matrix and bias of a product."""
    name, args, kwargs = operation(node), node.args, node.kwargs
    if node.target is F.linear:
        given = {**dict(zip(("input", "weight", "bias"), args, strict=False)), **kwargs}
        x, matrix, bias = given["input"], given["weight"], given.get("bias")
    elif name in ("matmul", "mm") and len(args) == 2 and not kwargs:
        x, matrix, bias = *args, None
    elif name == "addmm" and not is_in_place(node) and len(args) == 3 and not kwargs:
        bias, x, matrix = args
    else:
        return None
    are_ordinary = example(x) is not None and example(node) is not None and _has_dimensions(matrix, 2)
    return (x, matrix, bias) if are_ordinary and (bias is None or _has_dimensions(bias, 1)) else None


def _absorb(node: fx.Node, user: fx.Node, *args: Any) -> None:
    """Makes a layer compute the value of its only user."""
    node.args, node.meta = args, user.meta
    user.replace_all_uses_with(node)
    user.graph.erase_node(user)


def _absorb_views(node: fx.Node) -> None:
    """`layer(x.view(-1, K)).view(..., N)` is `layer(x)`, if no tensor and no mode changes between the two views."""
    flat: Any = node.args[0]
    after = next(iter(node.users), node)
    if len(node.users) != 1 or not {operation(flat), operation(after)} <= {"view", "reshape"} or not flat.args:
        return
    if not all(one is node or has_no_effect(one) or one.target is layer for one in nodes_between(flat, after)):
        return
    nodes = flat.args[0], flat, node, after
    x, rows, y, result = map(shape_of, nodes)
    if x is None or rows is None or y is None or result is None:
        return
    dtypes = [example(one).dtype for one in nodes]  # `view` can also change the dtype
    is_same = dtypes[0] == dtypes[1] and dtypes[2] == dtypes[3]
    if is_same and are_equal(x[-1:], rows[-1:]) and are_equal(result, (*x[:-1], y[-1])):
        _absorb(node, after, flat.args[0], *node.args[1:])


def _absorb_bias(node: fx.Node) -> None:
    x, weight, bias = node.args
    total = node.next
    if bias is not None or list(node.users) != [total] or total.kwargs or total.target not in (operator.add, torch.add):
        return
    bias = total.args[1] if total.args[0] is node else total.args[0]
    y, row = example(node), example(bias)
    if bias is not node and are_equal(shape_of(bias), y.shape[-1:]) and (row.dtype, row.device) == (y.dtype, y.device):
        _absorb(node, total, x, weight, bias)


def _takes_eps(node: fx.Node) -> bool:
    adds_to_mean = operation(node) == "add" and any(operation(one) == "mean" for one in node.all_input_nodes)
    return adds_to_mean or operation(node) in ("layer_norm", "rms_norm")


def _fold_constants(graph: fx.Graph) -> None:
    """Under `dynamic=True` even `math.pi` and eps are symbols, and would hide formulas. `float` adds their guards."""
    for node in list(graph.nodes):
        value = node.meta.get("example_value")
        is_computed = node.op in ("call_function", "call_method") and isinstance(value, torch.SymFloat)
        if is_computed and value.node.hint is not None:
            for user in list(node.users):
                if value.node.hint == math.pi or not node.all_input_nodes or _takes_eps(user):
                    user.args = tuple(float(value) if argument is node else argument for argument in user.args)


def _is_worthwhile(result: Tensor) -> bool:
    """On a GPU, that takes products of our own: Inductor's passes around PyTorch's are as good as ours."""
    return is_at_parity(result.device, result.dtype, is_fused=not result.is_cuda)


def mark_layers(graph: fx.Graph) -> None:
    """In place, where our ops would be no slower."""
    _fold_constants(graph)
    _mark_reshaped(graph)
    for node in list(graph.nodes):
        found = _operands(node)
        if found and (modes.keywords or _is_worthwhile(example(node))):
            is_transposed = node.target is not F.linear
            node.op, node.target, node.args, node.kwargs = "call_function", layer, found, {}
            _absorb_views(node)
            _absorb_bias(node)
            if is_transposed:
                with graph.inserting_before(node):
                    node.update_arg(1, graph.call_method("t", (found[1],)))
    for node in reversed(graph.nodes):  # they would count as users, or stand in a fusion's way
        is_number = node.op != "placeholder" and isinstance(node.meta.get("example_value"), torch.SymFloat)
        if not node.users and (is_number or operation(node) in ("view", "reshape", "size", "Size", "getitem")):
            graph.erase_node(node)
