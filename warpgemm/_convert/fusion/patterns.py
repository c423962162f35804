"""Finds the longest runs of an fx graph that one of our functions computes:

layer -> [activation -> [* second layer] -> [down layer]] -> [+ residual]
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace

from torch.fx import Graph, Node

from warpgemm._convert.fusion.formulas import identify, is_elementwise, is_in_place, operation

# They neither change a tensor nor draw random numbers. Later releases of torch trace `.T` and `.mT` as ATen's ops.
_PURE = (
    *("getattr", "getitem", "size", "Size", "item", "floordiv", "_assert", "_check"),
    *("chunk", "view", "reshape", "flatten", "unsqueeze", "transpose", "t", "numpy_T", "mT", "contiguous"),
    *("split", "squeeze", "expand", "permute", "clamp", "sqrt"),
    *("cat", "stack", "repeat_interleave", "to", "float", "type_as", "mean", "rsqrt", "layer_norm", "rms_norm"),
)


@dataclass(frozen=True)
class Fusion:
    """A run of nodes. No value within it has a user outside it, except the last."""

    nodes: tuple[Node, ...]
    gate: Node  # the first layer; a layer's input is its node's first argument
    activation: str | None = None
    up: Node | None = None  # it is `gate` itself where one layer holds both
    gate_half: int | None = None  # which half of that layer is the gate
    down: Node | None = None
    residual: Node | None = None

    @property
    def result(self) -> Node:
        """The node whose users get the fused value."""
        return self.nodes[-1]


def has_no_effect(node: Node) -> bool:
    """Whether other work may move past it: it changes no tensor and no mode, and draws no random numbers."""
    if node.op in ("placeholder", "get_attr") or node.meta.get("has_no_effect"):
        return True
    return (is_elementwise(node) or operation(node) in _PURE) and not (is_in_place(node) or "out" in node.kwargs)


def nodes_between(first: Node, last: Node) -> Iterator[Node]:
    """In the graph's order, without either."""
    while first is not last and (first := first.next) is not last:
        yield first


def _argument(node: Node, position: int, name: str, default: object = None) -> object:
    return node.args[position] if position < len(node.args) else node.kwargs.get(name, default)


def _only_user(node: Node) -> Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def _partner(node: Node, name: str) -> tuple[Node, Node] | None:
    """The binary operation that alone uses `node`, and its other operand."""
    user = _only_user(node)
    if user is None or operation(user) != name or user.kwargs or len(user.all_input_nodes) != 2:
        return None
    if list(user.args) != user.all_input_nodes:  # `(y,) + others` joins two tuples
        return None
    return user, next(other for other in user.all_input_nodes if other is not node)


def _halves(layer: Node) -> list[Node]:
    """The two results of `layer.chunk(2, -1)`, if that is all that is made of it."""
    chunk = _only_user(layer)
    if chunk is None or operation(chunk) != "chunk":
        return []
    halves = {user.args[1]: user for user in chunk.users if operation(user) == "getitem" and user.args[1] in (0, 1)}
    is_whole = len(halves) == len(chunk.users) == _argument(chunk, 1, "chunks") == 2
    return [halves[0], halves[1]] if is_whole and _argument(chunk, 2, "dim") == -1 else []


def _activation(source: Node) -> tuple[str, list[Node]] | None:
    """The name and the nodes of the longest activation that takes up all uses of `source`."""
    reached = [source]
    for known in reached:  # grows as it goes, each node after its inputs
        for user in known.users:
            # Other users of a value that is overwritten would read the new one, which `identify` does not know.
            is_safe = is_elementwise(user) and (not is_in_place(user) or _only_user(user.all_input_nodes[0]) is user)
            if is_safe and user not in reached and all(operand in reached for operand in user.all_input_nodes):
                reached.append(user)
    for end in range(len(reached), 1, -1):
        run = reached[:end]
        is_closed = all(node.users and set(node.users) <= set(run) for node in run[:-1])
        if is_closed and (name := identify(source, run[1:])):
            return name, run[1:]
    return None


def _packed(layer: Node) -> Fusion | None:
    """A layer whose result is cut in two, for one half to gate the other."""
    halves = _halves(layer)
    for index, half in enumerate(halves):
        found, product = _activation(half), _partner(halves[1 - index], "mul")
        if found and product and product[1] is found[1][-1] and _only_user(product[1]):
            nodes = (layer, *layer.users, *halves, *found[1], product[0])
            return Fusion(nodes, layer, found[0], up=layer, gate_half=index)
    return None


def drop_idle_dropout(graph: Graph) -> None:
    """In place: it would stand in a fusion's way."""
    for node in list(graph.nodes):
        if operation(node) == "dropout" and isinstance(x := _argument(node, 0, "input"), Node):
            training = _argument(node, 2, "training", node.kwargs.get("train", True))
            if training is False or _argument(node, 1, "p") == 0:
                node.replace_all_uses_with(x)
                graph.erase_node(node)


class MlpRewriter(ABC):
    """Replaces each fusion of a graph by one node. A subclass says what a layer is, and what that node is."""

    @abstractmethod
    def is_layer(self, node: Node) -> bool:
        """Whether the node is a linear layer on its first argument."""

    @abstractmethod
    def allows(self, fusion: Fusion) -> bool:
        """Whether the shapes and dtypes suit, as far as they are known."""

    @abstractmethod
    def emit(self, fusion: Fusion) -> Node | None:
        """Adds the node that computes the fusion, which may be a bare layer; or None to leave it."""

    def is_bare_layer(self, node: Node) -> bool:
        """Whether it is a layer that no activation, gate or residual follows."""
        return self.is_layer(node) and not (self._starts(node) or _partner(node, "mul") or _partner(node, "add"))

    def fuse_mlps(self, graph: Graph) -> None:
        """In place."""
        done: set[Node] = set()
        layers = [node for node in graph.nodes if self.is_layer(node)]
        for layer in sorted(layers, key=lambda node: not self._starts(node)):  # a gate may come after its partner
            if layer in done:
                continue
            fusion = self._longest(layer)
            with graph.inserting_before(fusion.result):
                fused = self.emit(fusion)
            if fused is not None:
                fused.meta.update(fusion.result.meta, is_mlp=True)
                fusion.result.replace_all_uses_with(fused)
                for node in sorted(fusion.nodes, reverse=True):
                    graph.erase_node(node)
                done.update(fusion.nodes)

    def _longest(self, layer: Node) -> Fusion:
        bare = Fusion((layer,), layer)
        candidates = [bare]
        for start in self._starts(layer):
            candidates += [start, *self._with_down(start)]
        candidates = [longer for fusion in candidates for longer in (fusion, *self._with_residual(fusion))]
        return next(fusion for fusion in reversed(candidates) if fusion is bare or self._is_sound(fusion))

    def _starts(self, layer: Node) -> list[Fusion]:
        """The layer with its activation, then with its gate too."""
        if packed := _packed(layer):
            return [packed]
        if not (found := _activation(layer)):
            return []
        activated = Fusion((layer, *found[1]), layer, found[0])
        product, up = _partner(activated.result, "mul") or (None, None)
        if product and up and self.is_layer(up) and up.args[0] is layer.args[0] and _only_user(up):
            return [activated, replace(activated, nodes=(*activated.nodes, up, product), up=up)]
        return [activated]

    def _with_down(self, fusion: Fusion) -> list[Fusion]:
        down = _only_user(fusion.result)
        # A layer with an activation of its own does better as the start of the next fusion.
        if down is None or not self.is_layer(down) or fusion.result in down.args[1:] or self._starts(down):
            return []
        return [replace(fusion, nodes=(*fusion.nodes, down), down=down)]

    def _with_residual(self, fusion: Fusion) -> list[Fusion]:
        found = _partner(fusion.result, "add")
        if found is None or (fusion.up and not fusion.down):
            return []
        total, residual = found
        if is_in_place(total) and total.args[0] is residual:
            return []
        return [replace(fusion, nodes=(*fusion.nodes, total), residual=residual)]

    def _is_sound(self, fusion: Fusion) -> bool:
        """The fused node stands where the last one did, so nothing before that may change the first one's inputs."""
        others = (node for node in nodes_between(min(fusion.nodes), fusion.result) if node not in fusion.nodes)
        return all(has_no_effect(node) or self.is_layer(node) for node in others) and self.allows(fusion)
