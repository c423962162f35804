"""Replaces a part of a graph by a fused step, which keeps that part for the calls that it cannot serve.

A pattern sees no shapes or dtypes. So a step's function checks them at each call, and returns either its results or the
reason why the original nodes must run.
"""

import operator
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx, nn
from torch.fx import Node

from warpgemm._convert.fusion.patterns import has_no_effect, nodes_between

# ruff: noqa: ANN401 - a node's arguments may be anything

# For `report`: why the steps of the running program have fallen back, until its caller takes these.
refusals: list[str] = []


@dataclass(frozen=True)
class Step:
    """`function(*args)` computes `outputs`, each of which is one of `nodes` or an input of theirs."""

    formula: str  # for people
    function: Callable[..., tuple[Any, ...] | str]
    args: tuple[Any, ...]
    nodes: frozenset[Node]
    outputs: tuple[Node, ...]
    layers: tuple[Any, ...] = ()  # among `args`
    # Later users of an input that is also an output, which take it from the step. Backward, the step's kernel then adds
    # their gradient to its own.
    takers: tuple[Node, ...] = ()


def _operate(name: str, first: Any, second: Any) -> Any:
    return getattr(operator, name)(first, second)


def compile_graph(graph: fx.Graph) -> fx.GraphModule:
    """By itself, fx would write `(-1) ** n` without its brackets, and let `k += 1` change the number's other names."""
    for node in graph.nodes:
        name = getattr(node.target, "__name__", "")
        if node.target is getattr(operator, name, None) and (name == "pow" or name.startswith("i")):
            node.target, node.args = _operate, (name, *node.args)
    return fx.GraphModule(nn.Module(), graph)


def ancestors(end: Node, stops: Callable[[Node], bool], most: int) -> list[Node] | None:
    """`end` and all that it is computed from, short of the nodes that `stops`, in order; None if too many."""
    found = [end]
    for node in found:  # grows as it goes
        found += [one for one in node.all_input_nodes if one not in found and not stops(one)]
        if len(found) > most:
            return None
    return sorted(found)


def is_closed(nodes: Collection[Node], outputs: Collection[Node]) -> bool:
    """Whether no other node uses any of these but the outputs."""
    return all(user in nodes for node in nodes if node not in outputs for user in node.users)


def _extracted(step: Step, inputs: Sequence[Node]) -> Callable[..., Any]:
    graph = fx.Graph()
    copies = {node: graph.placeholder(f"x{number}") for number, node in enumerate(inputs)}
    for node in sorted(step.nodes):
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(tuple(copies[node] for node in step.outputs))
    run: Callable[..., Any] = type(compile_graph(graph)).forward
    return run


def _with_fallback(step: Step, inputs: Sequence[Node]) -> Callable[..., Any]:
    function, original, formula, count = step.function, _extracted(step, inputs), step.formula, len(step.args)

    def fused_step(*values: Any) -> Any:
        if torch.jit.is_tracing():  # which would warn of each check of a shape
            return original(None, *values[count:])
        results = function(*values[:count])
        if not isinstance(results, str):
            return results
        if not torch.compiler.is_compiling():
            refusals.append(f"{formula} unfused, since {results}")
        return original(None, *values[count:])

    return fused_step


def replace(step: Step, is_layer: Callable[[Node], bool]) -> bool:
    """Returns False, with the graph unchanged, if the step has no sound place."""
    nodes, graph = step.nodes, step.outputs[0].graph
    made = [node for node in step.outputs if node in nodes]
    inputs = sorted({one for node in nodes for one in node.all_input_nodes} - nodes)
    first = min(node for node in nodes if not node.meta.get("is_metadata"))  # which may lie far ahead, in a prologue
    place = max(first, inputs[-1].next)
    if not is_closed(nodes, made) or any(user < place for node in made for user in node.users if user not in nodes):
        return False
    if not all(node in nodes or has_no_effect(node) or is_layer(node) for node in nodes_between(first, max(nodes))):
        return False

    with graph.inserting_before(place):
        call = graph.call_function(_with_fallback(step, inputs), (*step.args, *inputs))
        results = [graph.call_function(operator.getitem, (call, number)) for number in range(len(step.outputs))]
    call.meta.update(has_no_effect=True, multiplies=bool(step.layers), first_layer=next(iter(step.layers), None))
    for old, new in zip(step.outputs, results, strict=True):
        new.meta.update({key: old.meta[key] for key in ("example_value", "scopes") if key in old.meta})
        if old in nodes:
            old.replace_all_uses_with(new, lambda user: user not in nodes)
        else:
            old.replace_all_uses_with(new, lambda user: user in step.takers and user > call)
    for node in sorted(nodes, reverse=True):
        graph.erase_node(node)
    return True
