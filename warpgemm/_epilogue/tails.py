"""For the compile backend: makes the element-wise steps that follow a layer into its epilogue."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, fx

from warpgemm._convert.fusion.canonical import are_equal, example, shape_of
from warpgemm._convert.fusion.formulas import is_in_place, operation
from warpgemm._convert.fusion.patterns import has_no_effect, nodes_between
from warpgemm._epilogue import ops, tracing
from warpgemm._epilogue.checks import HALVES, check_tensors
from warpgemm._epilogue.lowering import LOWERINGS
from warpgemm._epilogue.program import Program
from warpgemm._linear.functional import activate

_LINEAR = torch.ops.warpgemm.linear.default


def _function_of(layer: fx.Node, tail: list[fx.Node]) -> tuple[Callable[..., Tensor], list[fx.Node]]:
    """The layer's own epilogue and then the tail, as a function of the product and of other tensors; and those."""
    graph, (_, _, bias, residual) = fx.Graph(), layer.args
    others = [one for node in tail for one in node.all_input_nodes if one is not layer and one not in tail]
    others = list(dict.fromkeys([*(one for one in (bias, residual) if isinstance(one, fx.Node)), *others]))
    y, copies = graph.placeholder("y"), {one: graph.placeholder(f"t{i}") for i, one in enumerate(others)}
    y = graph.call_function(torch.add, (y, copies[bias])) if isinstance(bias, fx.Node) else y
    y = graph.call_function(activate, (y, layer.kwargs["activation"]))
    copies[layer] = graph.call_function(torch.add, (y, copies[residual])) if isinstance(residual, fx.Node) else y
    for node in tail:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(copies[tail[-1]])
    return fx.Interpreter(torch.nn.Module(), graph=graph).run, others


def _is_pure(node: fx.Node) -> bool:
    """Whether the product may move past it."""
    is_elementwise = operation(node) in LOWERINGS and not (is_in_place(node) or "out" in node.kwargs)
    return is_elementwise or has_no_effect(node) or bool(node.meta.get("is_mlp"))


def _tails(layer: fx.Node) -> Iterator[list[fx.Node]]:
    """Longest first: the runs of nodes with the layer's shape, of which only the last has users outside."""
    reached = [layer]
    for node in nodes_between(layer, layer.graph.output_node()):
        if any(one in reached for one in node.all_input_nodes):
            value = node.meta.get("example_value")
            is_alike = isinstance(value, Tensor) and are_equal(value.shape, shape_of(layer))
            if not is_alike or node.op == "call_module" or is_in_place(node):
                break
            reached.append(node)
        elif not _is_pure(node):
            break
    for end in range(len(reached), 1, -1):
        if all(node.users and set(node.users) <= set(reached[:end]) for node in reached[: end - 1]):
            yield reached[1:end]


def _fuse(layer: fx.Node, tail: list[fx.Node], dtype: torch.dtype) -> bool:
    """Returns whether an epilogue can compute it."""
    function, others = _function_of(layer, tail)
    values: list[Any] = [one.meta.get("example_value") for one in others]
    result = example(tail[-1])
    is_readable = all(
        isinstance(one, Tensor) and one.is_cuda and one.dtype in (dtype, torch.float32, torch.bool) for one in values
    )
    if not is_readable or result is None or result.dtype not in (dtype, torch.float32) or not result.is_contiguous():
        return False
    # The trace shows neither a move to another device, nor that the result has left autograd.
    trains = any(node.meta["example_value"].requires_grad for node in (layer, *tail))
    if result.device != example(layer).device or result.requires_grad != trains:
        return False
    with contextlib.suppress(ValueError, RuntimeError, IndexError):  # a step is not element-wise, or there are too many
        check_tensors("epilogue", result.shape, result, values)
        program = tracing.trace(function, 1, [one.dtype == torch.bool for one in values])
        _replace(layer, tail, others, dtype, program)
        return True
    return False


def _replace(layer: fx.Node, tail: list[fx.Node], others: list[fx.Node], dtype: torch.dtype, program: Program) -> None:
    graph, last = layer.graph, tail[-1]
    saves = example(last).requires_grad and program.backward_needs_products
    settings = program.text(), example(last).dtype != dtype, saves, *ops.mode_codes()
    with graph.inserting_before(last):
        x, weight = (graph.call_method("to", (one, dtype)) for one in layer.args[:2])  # as autocast would
        tensors = [one if example(one) is not None else graph.call_method("to", (one, dtype)) for one in others]
        results = graph.call_function(torch.ops.warpgemm._formula.default, (x, [weight], tensors, *settings))
        fused = graph.call_method("__getitem__", (results, 0))
    fused.meta.update(last.meta, is_mlp=True)
    last.replace_all_uses_with(fused)
    for node in reversed([layer, *tail]):
        graph.erase_node(node)


def fuse_tails(graph: fx.Graph) -> None:
    """In place, after the built-in fusions. It takes 16-bit layers on a GPU."""
    for layer in [node for node in graph.nodes if node.target is _LINEAR and node.meta.get("is_mlp")]:
        if (
            (y := example(layer)) is not None
            and y.is_cuda
            and y.dtype in HALVES
            and len(shape_of(layer.args[1]) or ()) == 2
        ):
            any(_fuse(layer, tail, y.dtype) for tail in _tails(layer))
