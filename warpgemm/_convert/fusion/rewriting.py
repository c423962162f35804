"""Applies every pattern to a graph. `convert` and the compile backend each say what a layer is in theirs."""

import functools
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch.fx import Graph, Node

from warpgemm._convert.fusion import attention, steps
from warpgemm._convert.fusion.formulas import is_in_place, operation
from warpgemm._convert.fusion.norms import Norm, find_norms
from warpgemm._convert.fusion.patterns import MlpRewriter, drop_idle_dropout, has_no_effect, nodes_between
from warpgemm._convert.fusion.rotary import find_rotaries
from warpgemm._convert.fusion.steps import Step
from warpgemm._layer.norms import normalize

# ruff: noqa: ANN401 - a node's arguments may be anything

# After its first layer, among which a block's norms and rotations, and attention itself, are sought.
_ATTENTION_NODES = 200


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

    def reader_of(self, norm: Norm) -> Node | None:
        """The module of the first layer that multiplies the norm's result, if only fused steps read that."""
        return None

    def note(self, step: Step) -> None:
        """Called with each step that has been fused."""

    def rewrite(self, graph: Graph) -> None:
        """In place."""
        drop_idle_dropout(graph)
        self._fuse_attention(graph)
        self.fuse_mlps(graph)
        self._fuse_each(lambda: map(self._norm_steps, find_norms(list(graph.nodes), self.is_vector)))

    def _fuse_each(self, find: Callable[[], Iterable[Iterable[Step]]]) -> None:
        """`find` gives the steps that could serve each place, best first. A replacement outdates them all."""
        while step := next((step for place in find() for step in place if steps.replace(step, self.is_layer)), None):
            self.note(step)

    def _fuse_attention(self, graph: Graph) -> None:
        def projections() -> Iterator[Iterable[Step]]:
            nodes = list(graph.nodes)
            for three in attention.find_projections([node for node in nodes if self.is_bare_layer(node)]):
                later = nodes[nodes.index(min(three.layers)) :][:_ATTENTION_NODES]
                if attention.meet(three.parts, later):
                    norms = {norm.x: norm for norm in find_norms(later, self.is_vector)}
                    rotaries = {rotary.x: rotary for rotary in find_rotaries(later)}
                    yield attention.projection_steps(three, norms, rotaries, self.argument_for, self.name_of)

        self._fuse_each(projections)
        self._fuse_each(lambda: [attention.rotary_steps(list(find_rotaries(list(graph.nodes))))])

    def _is_product(self, node: Node) -> bool:
        return self.is_layer(node) or bool(node.meta.get("is_mlp") or node.meta.get("multiplies"))

    def _feeds_only_products(self, y: Node) -> bool:
        """As their input, and under the autocast state in which it is made."""
        users = [user for user in y.users if not _reads_shape(user)]
        is_input = (user.args[0] is y and (user.args.count(y) == 1 or not user.meta.get("is_mlp")) for user in users)
        between = nodes_between(y, max(users, default=y))
        return (
            all(map(self._is_product, users))
            and all(is_input)
            and all(self._is_product(one) or has_no_effect(one) for one in between)
        )

    def _norm_steps(self, norm: Norm) -> Iterator[Step]:
        x, outputs = norm.x, (norm.result, norm.x)
        others = [user for user in x.users if user not in norm.nodes and operation(user) not in ("getattr", "size")]
        later = [user for user in others if user > min(node for node in norm.nodes if not node.meta.get("is_metadata"))]
        sums = tuple(user for user in later if _is_sum(user) or user.meta.get("is_mlp"))
        is_only_read = all(user in sums or self._is_product(user) for user in later)
        # An argument that no connection goes round here probably has one in the caller, which may write `x += ...`.
        may_change = not is_only_read or (x.op == "placeholder" and not sums)
        feeds_products = self._feeds_only_products(norm.result)
        function = functools.partial(normalize, norm.formula, feeds_products, may_change)
        parameters = (norm.weight, norm.bias, self.reader_of(norm) if feeds_products else None)
        # The fused sum is no ancestor of the norm in autograd's graph, which only code outside could notice.
        if _is_sum(x) and is_only_read and others == later:
            args = (*x.args, *parameters)
            yield Step(f"{norm.formula}(x + residual)", function, args, norm.nodes | {x}, outputs)
        args = (x, None, *parameters)
        yield Step(str(norm.formula), function, args, norm.nodes, outputs, takers=sums if is_only_read else ())
