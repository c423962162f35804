"""Finds this run in Dynamo's graph, where no logits have a user outside it, and computes its loss without them:

layer -> [scale, cap, cast, slice or reshape]* -> [transpose] -> cross_entropy
"""

from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from warpgemm._convert.fusion.canonical import are_equal, example, layer, shape_of
from warpgemm._convert.fusion.formulas import is_in_place, operation
from warpgemm._convert.fusion.patterns import has_no_effect, nodes_between
from warpgemm._loss.formula import Scaling, keeps_precision, parse_cross_entropy
from warpgemm._runtime import modes

# ruff: noqa: ANN401 - a node's arguments may be anything

_COPIES = ("float", "double", "half", "bfloat16", "to", "contiguous", "clone")
_RESHAPES = ("view", "reshape", "flatten", "squeeze", "unsqueeze")


def _traced(value: Any) -> Any:
    return value.meta.get("example_value") if isinstance(value, fx.Node) else value


def _number(value: Any) -> Any:
    """Under `dynamic=True` a Python number is a symbol. `float` adds a guard on it."""
    traced = _traced(value)
    return float(traced) if isinstance(traced, (torch.SymFloat, torch.SymInt)) and traced.node.has_hint() else value


def _operands(node: fx.Node) -> tuple[Any, Any, Any] | None:
    """The input, weight and bias of a plain layer: one that the backend has marked, or a call of our op."""
    if node.target not in (layer, torch.ops.warpgemm.linear.default):
        return None
    given = {**dict(zip(("x", "weight", "bias", "residual"), node.args, strict=False)), **node.kwargs}
    x, weight, bias = (given.pop(name, None) for name in ("x", "weight", "bias"))
    is_plain = all(option is None or name in modes.keywords for name, option in given.items())
    is_row = bias is None or are_equal(shape_of(bias), example(node).shape[-1:])
    return (x, weight, bias) if is_plain and is_row and (node.target is layer or example(weight).dim() == 2) else None


def _only_asks_sizes(user: fx.Node) -> bool:
    return operation(user) in ("size", "dim", "numel") or (operation(user) == "getattr" and user.args[1] == "shape")


def _run_before(loss: fx.Node, logits: Any) -> list[fx.Node] | None:
    """From the layer on. Each node is the first argument of the next, which is the only one to read its values."""
    run = [loss]
    while shape_of(logits) is not None and all(user is run[0] or _only_asks_sizes(user) for user in logits.users):
        run.insert(0, logits)
        if _operands(logits):
            return run[:-1]
        operands = [one for one in logits.args[:2] if example(one) is not None]
        logits = operands[0] if operands and operation(logits) == "mul" else next(iter(logits.args), None)
    return None


def _is_read_by(node: fx.Node, tensor: Any) -> bool:
    """Whether an argument shares its memory. One that the backend has transposed has no example of its own."""
    return any(
        _is_read_by(one, tensor) if example(one) is None else example(one).untyped_storage() is tensor.untyped_storage()
        for one in node.all_input_nodes
    )


def _leaves_alone(node: fx.Node, product: fx.Node) -> bool:
    """Whether the product may move past the node. That may change labels in place, but no operand and no mode."""
    if is_in_place(node) or operation(node) == "setitem":
        changed = _traced(node.args[0])
        is_labels = isinstance(changed, Tensor) and not changed.is_floating_point()
        return is_labels and not _is_read_by(product, changed)
    result = _traced(node)
    returns_argument = isinstance(result, Tensor) and any(result is _traced(one) for one in node.all_input_nodes)
    if returns_argument and _is_read_by(product, result):  # as with `inplace`
        return False
    is_function = bool(operation(node)) and "out" not in node.kwargs and isinstance(_traced(node), Tensor)
    return is_function or has_no_effect(node)


def _indexes_only_rows(index: Any, dimensions: int) -> bool:
    parts = index if isinstance(index, tuple) else (index,)
    if not all(part is Ellipsis or isinstance(part, slice) or type(part) is int for part in parts):
        return False
    return parts[-1:] == (slice(None),) or (Ellipsis not in parts and len(parts) < dimensions)


def _moves_words_to_the_middle(node: fx.Node) -> bool:
    """`F.cross_entropy` takes [batch, words, tokens] too."""
    if node.kwargs or example(node).dim() != 3:
        return False
    given: Any = node.args[1] if len(node.args) == 2 and isinstance(node.args[1], (list, tuple)) else node.args[1:]
    sides = [side % 3 if isinstance(side, int) else None for side in given]
    return (operation(node), sides) in [("transpose", [1, 2]), ("transpose", [2, 1]), ("permute", [0, 2, 1])]


def _steps(run: list[fx.Node]) -> tuple[Scaling, list[Any]] | None:
    """What the nodes after the layer do: the scaling, and the indices that select rows."""
    scaling: Scaling | None = Scaling()
    indices, is_reshaped = [], False
    for before, node in pairwise(run):
        name, source, result = operation(node), example(before), example(node)
        if name in _COPIES and result.device == source.device and keeps_precision(result.dtype):
            continue
        if name in _RESHAPES and result.dtype == source.dtype and are_equal(result.shape[-1:], source.shape[-1:]):
            is_reshaped = True
        elif name == "getitem" and not is_reshaped and _indexes_only_rows(node.args[1], source.dim()):
            indices.append(node.args[1])
        elif node.kwargs or not scaling:
            return None
        else:
            scaling = scaling.after(name, *(_number(one) for one in node.args[:2] if one is not before))
    return (scaling, indices) if scaling else None


def _fuse(loss: fx.Node) -> None:
    if not (parsed := parse_cross_entropy(loss.args, loss.kwargs)) or not (run := _run_before(loss, parsed[0])):
        return
    _, target, keywords = parsed
    is_transposed = _moves_words_to_the_middle(run[-1])
    if getattr(_traced(target), "dtype", None) != torch.long or not (is_transposed or example(run[-1]).dim() == 2):
        return
    steps = _steps(run[:-1] if is_transposed else run)
    if not steps or not (operands := _operands(run[0])):
        return
    if not all(node in run or _leaves_alone(node, run[0]) for node in nodes_between(run[0], loss)):
        return

    (scaling, indices), (x, weight, bias), graph = steps, operands, loss.graph
    keywords |= {"label_smoothing": _number(keywords["label_smoothing"]), **scaling.keywords(), **modes.keywords}
    with graph.inserting_before(loss):
        for index in indices:
            x = graph.call_method("__getitem__", (x, index))
        rows = graph.call_method("reshape", (x, -1, graph.call_method("size", (weight, 1))))
        tensors = rows, weight, graph.call_method("flatten", (target,)), bias
        fused = graph.call_function(torch.ops.warpgemm.linear_cross_entropy.default, tensors, keywords)
        if keywords["reduction"] == "none":
            fused = graph.call_method("view_as", (fused, target))
        fused = graph.call_method("to", (fused, example(loss).dtype))
    loss.replace_all_uses_with(fused, propagate_meta=True)
    for node in [loss, *reversed(run)]:  # any that is asked for its sizes stays, until the compiler drops its values
        if not node.users:
            graph.erase_node(node)


def fuse_losses(graph: fx.Graph) -> None:
    """In place, after `mark_layers`."""
    for node in graph.find_nodes(op="call_function", target=F.cross_entropy):
        _fuse(node)
