"""Applies every pattern to a graph. `convert` and the compile backend each say what a layer is in theirs."""

import functools
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.fx import Graph, Node

from warpgemm._convert.fusion import attention, steps
from warpgemm._convert.fusion.formulas import is_in_place, operation
from warpgemm._convert.fusion.norms import Norm, find_norms
from warpgemm._convert.fusion.patterns import MlpRewriter, drop_idle_dropout
from warpgemm._convert.fusion.rotary import find_rotaries
from warpgemm._convert.fusion.steps import Step
from warpgemm._layer.norms import normalize

# ruff: noqa: ANN401 - a node's arguments may be anything

_ATTENTION_NODES = 200  # after its first layer, among which a block's norms, rotations and views are sought


def _is_sum(node: Node) -> bool:
    is_add = operation(node) == "add" and not (node.kwargs or is_in_place(node))
    return is_add and len(node.args) == 2 and list(node.args) == node.all_input_nodes


def _reads_shape(node: Node) -> bool:
    return operation(node) == "size" or (operation(node) == "getattr" and node.args[1] in ("shape", "device"))


class Rewriter(MlpRewriter):
    """Fuses attention's inputs, then the MLPs and residuals, and last the norms with the sums that remain."""

    @abstractmethod
    def is_vector(self, node: Node) -> bool:
        """Whether the node is a parameter of one dimension."""

    @abstractmethod
    def argument_for(self, layer: Node) -> Any:
        """What stands for the layer in a step's call."""

    def name_of(self, node: Node) -> str:
        """Of a layer, for people."""
        return node.name

    def note(self, step: Step, is_inner: bool) -> None:
        """Called with each step that has been fused. One that `is_inner` gains nothing from the code around it."""

    def rewrite(self, graph: Graph) -> None:
        """In place."""
        drop_idle_dropout(graph)
        self._fuse_attention(graph)
        self.fuse_mlps(graph)
        self._fuse_each(lambda: map(self._norm_steps, find_norms(list(graph.nodes), self.is_vector)), self._pass_on)

    def _fuse_each(
        self, find: Callable[[], Iterable[Iterable[Step]]], then: Callable[[Step, list[Node]], bool]
    ) -> None:
        """`find` gives the steps that could serve each place, best first. A replacement outdates them all."""
        while True:
            tried = ((step, steps.replace(step, self.is_layer)) for place in find() for step in place)
            step, results = next(((step, results) for step, results in tried if results), (None, None))
            if step is None or results is None:
                return
            self.note(step, is_inner=not then(step, results))

    def _fuse_attention(self, graph: Graph) -> None:
        def projections() -> Iterator[Iterable[Step]]:
            nodes = list(graph.nodes)
            for three in attention.find_projections([node for node in nodes if self.is_bare_layer(node)]):
                later = nodes[nodes.index(min(three.layers)) :][:_ATTENTION_NODES]
                norms = {norm.x: norm for norm in find_norms(later, self.is_vector)}
                rotaries = {rotary.x: rotary for rotary in find_rotaries(later)}
                yield attention.projection_steps(three, norms, rotaries, self.argument_for, self.name_of)

        def mark_input(step: Step, results: list[Node]) -> bool:
            results[0].all_input_nodes[0].meta["multiplies"] = True
            return _reshape_later_views(step, results)

        self._fuse_each(projections, mark_input)
        self._fuse_each(lambda: [attention.rotary_steps(list(find_rotaries(list(graph.nodes))))], _reshape_later_views)

    def _only_multiplies(self, user: Node, x: Node) -> bool:
        is_product = self.is_layer(user) or (user.meta.get("is_mlp") and user.args.count(x) == 1)
        return bool(is_product or user.meta.get("multiplies")) and user.args[0] is x

    def _norm_steps(self, norm: Norm) -> Iterator[Step]:
        users = norm.result.users
        feeds_products = all(_reads_shape(user) or self._only_multiplies(user, norm.result) for user in users)
        function, outputs = functools.partial(normalize, norm.formula, feeds_products), (norm.result, norm.x)
        if _is_sum(norm.x):
            args = (*norm.x.args, norm.weight, norm.bias)
            yield Step(f"{norm.formula}(x + residual)", function, args, norm.nodes | {norm.x}, outputs)
        yield Step(str(norm.formula), function, (norm.x, None, norm.weight, norm.bias), norm.nodes, outputs)

    def _pass_on(self, step: Step, results: list[Node]) -> bool:
        """Later sums take x from the norm, whose backward kernel then adds their gradient to its own."""
        x, passed = step.outputs[1], results[1]
        later = [user for user in x.users if user > passed and (_is_sum(user) or user.meta.get("is_mlp"))]
        for user in later:
            user.replace_input_with(x, passed)
        return bool(later)


def _reshape_later_views(step: Step, results: list[Node]) -> bool:
    """The rotation's results have the tokens before the heads in memory, which the code's own may not have had."""
    reached = [
        new for old, new in zip(step.outputs, results, strict=True) if operation(old) in ("add", "to", "cat", "mul")
    ]
    for node in reached:  # grows as it goes
        for user in node.users:
            if user.target == "view" and not any(isinstance(one, torch.dtype) for one in user.args):
                user.target = "reshape"
            elif user not in reached and len(reached) < _ATTENTION_NODES:
                reached.append(user)
    return False
