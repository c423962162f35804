"""The fx graph that a trace writes, and what the graph assumes about the arguments of a call.

A graph begins with a prologue, which reads only metadata and checks the assumptions that choose a branch. So a call
that takes another branch leaves before anything has happened.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate

from warpgemm._convert.fusion.bytecode import UnfollowableError, is_literal
from warpgemm._convert.fusion.formulas import is_elementwise, is_in_place, operation
from warpgemm._convert.fusion.symbols import Value
from warpgemm._linear.layers import has_adapters, weight_of
from warpgemm._lora import products as lora
from warpgemm._lora.layers import adapted_layers

# ruff: noqa: ANN401 - traced code passes anything

Target = Callable[..., Any] | str  # a function, or the name of a method

# The one key of a traced method's `**kwargs`, whose value stands for them all.
OTHER_KEYWORDS = "_warpgemm_other_keywords"


class AssumptionError(Exception):
    """A call does not take the path that was traced."""


def expect(value: object, expected: object) -> None:
    """An assumption in a graph. Dynamo can test a symbolic bool, but cannot compare it."""
    if value is None or ((not value if expected else value) if isinstance(expected, bool) else value != expected):
        raise AssumptionError


def _is_tensor(value: object) -> bool:
    """`isinstance` in a graph."""
    return isinstance(value, Tensor)


def call_layer(x: Tensor, layer: nn.Module) -> Any:
    """A layer's call in a graph."""
    is_adapted = has_adapters(layer) and isinstance(x, Tensor) and not x.is_nested
    return lora.linears(x, adapted)[0] if is_adapted and (adapted := adapted_layers([layer], x)) else layer(x)


def call_module(module: nn.Module, others: Mapping[str, Any] | None, /, *args: Any, **kwargs: Any) -> Any:
    """The call, in a graph, of a module that is not a layer. `others` are keywords that the method passes on."""
    return module(*args, **kwargs, **others) if others else module(*args, **kwargs)


def call_unknown(owner: Any, method: str | None, others: Mapping[str, Any] | None, /, *args: Any, **kwargs: Any) -> Any:
    """The same for an object that only the call will bring, or for one of its methods."""
    function = owner if method is None else getattr(owner, method)
    return function(*args, **kwargs, **others) if others else function(*args, **kwargs)


def unpack(value: Any, count: int) -> tuple[Any, ...]:
    """`a, b = value` in a graph."""
    items = tuple(value)
    if len(items) != count:
        raise ValueError(f"expected {count} values to unpack, but got {len(items)}")
    return items


def _ends_in_one(shape: torch.Size) -> bool:
    return len(shape) > 0 and shape[-1] == 1


def _output_shape(shape: torch.Size, layer: nn.Module) -> torch.Size:
    return shape[:-1] + weight_of(layer).shape[:1]


def values_in(operands: Any) -> list[Value]:
    """At any depth."""
    found: list[Value] = []
    map_aggregate(operands, lambda operand: found.append(operand) if isinstance(operand, Value) else None)
    return found


class Recording:
    """`answers` has the outcomes to assume, by their expressions. Any other question gets its first possible one."""

    def __init__(self, answers: Mapping[str, object]) -> None:
        self.graph = Graph()
        self.scopes: tuple[object, ...] = ()  # goes into the `meta` of each node
        self.questions: dict[str, Sequence[object]] = {}  # those that were asked, with their possible outcomes
        self.assumes_one_dtype = False
        self.call_unknown: Callable[..., Value]  # the trace's
        self._answers = answers
        self._end_of_prologue = self.graph.call_function(expect, (None, None))
        self._prologue: dict[str, Value] = {}
        self._has_changed_tensors = False
        # The shapes and devices of hidden values, in terms of the input's. Looking at the hidden value itself would
        # be a second use of it, and prevent its fusion.
        self._derived: dict[tuple[Node, str], Value] = {}

    def argument(self, name: str) -> Value:
        """Adds an input. They all come first."""
        with self.graph.inserting_before(self._end_of_prologue):
            node = self.graph.placeholder(name)
        return Value(self, lambda: node, name)

    def record(self, target: Target, *args: Any, **kwargs: Any) -> Value:
        """Adds a call that may do anything with tensors."""
        node = self._add(target, args, kwargs)
        result, tensors = Value(self, lambda: node), [one for one in values_in((args, kwargs)) if not one.is_metadata]
        node.meta["has_no_effect"] = target is unpack
        if target is call_layer:
            with self.graph.inserting_before(node):
                shape = self.record_metadata(_output_shape, self.look_up(args[0], "shape"), args[1])
                self._derived[node, "shape"], self._derived[node, "device"] = shape, self.look_up(args[0], "device")
            result.has_layers_dtype = True
        elif is_elementwise(node) or operation(node) == "dropout":
            result.has_layers_dtype = all(one.has_layers_dtype for one in values_in((args, kwargs)))
            if tensors and all((one.node, "shape") in self._derived for one in tensors):
                shapes = [self._derived[one.node, "shape"] for one in tensors]
                self._derived[node, "shape"] = self.record_metadata(torch.broadcast_shapes, *shapes)
                self._derived[node, "device"] = self._derived[tensors[0].node, "device"]
        elif (
            operation(node) in ("chunk", "getitem")
            and (device := self._derived.get((tensors[0].node, "device"))) is not None
        ):
            self._derived[node, "device"] = device
        if is_in_place(node) or "out" in kwargs:
            self.note_change(keeps_shapes=is_elementwise(node))
        return result

    def unpack(self, value: Value, count: int) -> Value:
        """Adds the check that a value has so many items."""
        return self.record(unpack, value, count)

    def constant(self, value: object) -> Value:
        """Adds an object that is no literal. The trace's guards must cover it."""

        def constant() -> object:
            return value

        node = self._add(constant, (), {}, is_metadata=True)
        return Value(self, lambda: node)

    def note_same_shape(self, result: Value, x: Value) -> None:
        """For a norm, whose vectors could widen only a last dimension of 1."""
        if (shape := self.look_up(x, "shape")).expression is not None:
            self.assume(_ends_in_one, shape, (False,))
            self._derived[result.node, "shape"], self._derived[result.node, "device"] = shape, self.look_up(x, "device")

    def note_change(self, keeps_shapes: bool = False) -> None:
        """From here on, tensors may differ from what the prologue sees."""
        self._has_changed_tensors = True
        if not keeps_shapes:
            self._derived = {key: value for key, value in self._derived.items() if key[1] == "device"}

    def record_metadata(self, target: Target, *args: Any, **kwargs: Any) -> Value:
        """Adds a call that has no effect, and reads no tensor's elements. If it can, it goes into the prologue."""
        operands = values_in((args, kwargs))
        reads_state = not operands or not operands[0].is_metadata
        if any(one.expression is None for one in operands) or (reads_state and self._has_changed_tensors):
            node = self._add(target, args, kwargs, is_metadata=True)
            return Value(self, lambda: node, None, True)
        text = map_aggregate((args, kwargs), lambda one: [one.expression] if isinstance(one, Value) else one)
        expression = f"{target}{text}"
        if expression not in self._prologue:
            node = self._add(target, args, kwargs, is_metadata=True)
            self._end_of_prologue.prepend(node)
            self._prologue[expression] = Value(self, lambda: node, expression, True)
        return self._prologue[expression]

    def compute(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Calls a function of numbers, such as `int` or `math.sqrt`, or records the call if they are sizes."""
        operands = values_in((args, kwargs))
        if not all(one.is_metadata for one in operands):
            raise UnfollowableError(f"calls {function.__name__} on a tensor or an argument")
        is_recorded = operands or function is torch.Size
        return self.record_metadata(function, *args, **kwargs) if is_recorded else function(*args, **kwargs)

    def member(self, owner: Value, name: str, is_module: bool) -> Value:
        """Adds the lookup of a module's child or tensor. A call may replace the tensor, as FSDP's hooks do."""
        node = self._add(getattr, (owner, name), {})
        if self._has_changed_tensors and not is_module:
            return Value(self, lambda: node)
        self._end_of_prologue.prepend(node)
        return Value(self, lambda: node, f"{owner.expression}.{name}")

    def operate(self, function: Callable[..., Any], *operands: Any) -> Value:
        """Adds one of Python's operators."""
        are_metadata = all(one.is_metadata for one in values_in(operands))
        return self.record_metadata(function, *operands) if are_metadata else self.record(function, *operands)

    def look_up(self, tensor: Value, name: str) -> Value:
        """An attribute such as `shape`."""
        if tensor.node.op == "placeholder":
            self.assume_tensor(tensor)
        known = self._derived.get((tensor.node, name))
        return self.record_metadata(getattr, tensor, name) if known is None else known

    def assume_tensor(self, argument: Value) -> None:
        """Adds the check that it is one."""
        self.assume(_is_tensor, argument, (True,))

    def assume(self, function: Callable[..., Any], value: Value, outcomes: Sequence[Any], *args: Any) -> Any:
        """Takes `function(value, *args)` to be one of `outcomes`, and adds the check of that.

        A single outcome means that the code raises for any other, so the check may stand anywhere.
        """
        if value.node.op == "placeholder":  # only its class is asked for, or its value if it is a constant
            value = Value(self, value.make, value.expression, is_metadata=True)
        if not value.is_metadata or (value.expression is None and len(outcomes) > 1):
            raise UnfollowableError("branches on a value that is not known when the call begins")
        question = self.record_metadata(function, value, *args)
        if question.expression is None:
            self._add(expect, (question, outcomes[0]), {})
            return outcomes[0]
        is_new = question.expression not in self.questions
        outcome = self._answers.get(question.expression, self.questions.setdefault(question.expression, outcomes)[0])
        if is_new:
            self._end_of_prologue.prepend(self._add(expect, (question, outcome), {}))
        return outcome

    def finish(self, result: Any) -> None:
        """Ends the graph, and drops the metadata that nothing uses."""
        self.graph.output(self._unwrap(result))
        self.graph.erase_node(self._end_of_prologue)
        for node in reversed(self.graph.nodes):
            if not node.users and (node.meta.get("is_metadata") or node.target is getattr):
                self.graph.erase_node(node)

    def _add(self, target: Target, args: Any, kwargs: Any, is_metadata: bool = False) -> Node:
        if OTHER_KEYWORDS in kwargs:
            raise UnfollowableError("passes its `**kwargs` to one of PyTorch's functions")
        kind = "call_method" if isinstance(target, str) else "call_function"
        node = self.graph.create_node(kind, target, self._unwrap(args), self._unwrap(kwargs))
        node.meta.update(scopes=self.scopes, is_metadata=is_metadata, has_no_effect=is_metadata or target is expect)
        return node

    def _unwrap(self, values: Any) -> Any:
        def unwrap(value: Any) -> Any:
            if not (isinstance(value, Value) or is_literal(value) or value is Ellipsis):
                raise UnfollowableError("passes on an object that is neither a tensor nor a constant")
            return value.node if isinstance(value, Value) else value

        return map_aggregate(values, unwrap)
