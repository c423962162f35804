"""What traced code gets in the place of tensors and objects. Each records what is done to it, or refuses."""

import inspect
import operator
import sys
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch import Tensor
from torch.fx import Node

from warpgemm._convert.fusion.bytecode import (
    TENSOR_FLAGS,
    UnfollowableError,
    is_calling_method,
    is_literal,
    required_truth,
    unpacked_count,
)

if TYPE_CHECKING:
    from warpgemm._convert.fusion.guards import Path
    from warpgemm._convert.fusion.recording import Recording
    from warpgemm._convert.fusion.tracing import Trace

# ruff: noqa: ANN401 - traced code passes anything


def _truth_of_constant(value: object) -> bool | None:
    """Of an argument that is a flag. A tensor's or a list's could change during the call."""
    return bool(value) if is_literal(value) else None


class _Symbol:
    """Refuses the questions that Python would answer by itself, and wrongly."""

    def __bool__(self) -> bool:
        raise UnfollowableError("branches on a value that may differ from call to call")

    def __eq__(self, other: object) -> Any:
        return _Symbol.__bool__(self)

    def __hash__(self) -> int:
        return _Symbol.__bool__(self)

    def __format__(self, specification: str = "") -> NoReturn:
        raise UnfollowableError("writes a value as text")

    __repr__ = __format__

    def __setitem__(self, index: object, value: object) -> NoReturn:
        raise UnfollowableError("stores a value")


class Value(_Symbol):
    """A tensor, an argument, or metadata such as a size. Its node is made when it is first used.

    `expression` is its formula if it can be computed before the method does anything, and else None.
    """

    def __init__(
        self, recording: "Recording", make: Callable[[], Node], expression: str | None = None, is_metadata: bool = False
    ) -> None:
        self.recording, self.make, self.expression, self.is_metadata = recording, make, expression, is_metadata
        self.has_layers_dtype = False

    @cached_property
    def node(self) -> Node:
        """Its place in the graph."""
        return self.make()

    def __getattr__(self, name: str) -> Any:
        recording = self.recording
        if self.is_metadata:
            if name != "type":  # a device's
                raise UnfollowableError(f"reads {name} of a shape, a dtype or a device")
            return recording.record_metadata(getattr, self, name)
        if name == "dtype" and self.has_layers_dtype:
            return _LayersDtype(recording, lambda: recording.record_metadata(getattr, self, name).node, None, True)
        if name in ("shape", "device", "dtype", *TENSOR_FLAGS):
            return recording.look_up(self, name)
        if name in ("ndim", "ndimension"):
            return self.dim() if name == "ndim" else self.dim
        if name in ("T", "mT"):
            return recording.record(getattr, self, name)
        if self.node.op == "placeholder" and not hasattr(Tensor, name) and is_calling_method(sys._getframe(1)):
            return lambda *args, **kwargs: recording.call_unknown(self, name, args, kwargs)  # a cache's, say
        if name.startswith("_") or not callable(getattr(Tensor, name, None)):
            raise UnfollowableError(f"reads a tensor's {name}")
        if self.node.op == "placeholder":  # another object's method of that name may do anything
            recording.assume_tensor(self)
        record = (
            recording.record_metadata
            if name in ("numel", "nelement", "stride") or name.startswith("is_")
            else recording.record
        )
        return lambda *args, **kwargs: record(name, self, *args, **kwargs)

    def size(self, dim: Any = None) -> Any:
        """As a tensor's."""
        return self.shape if dim is None else self.shape[dim]

    def dim(self) -> "Value":
        """As a tensor's."""
        return self.recording.record_metadata(len, self.shape)

    def __bool__(self) -> bool:
        required = required_truth(sys._getframe(1))
        test = bool if self.is_metadata else _truth_of_constant
        return bool(self.recording.assume(test, self, (True, False) if required is None else (required,)))

    def __iter__(self) -> Iterator["Value"]:
        count = unpacked_count(sys._getframe(1))
        if self.is_metadata:  # a shape; the usual lengths come first
            count = self.recording.assume(len, self, (2, 3, 1, 4, 0, 5) if count is None else (count,))
        elif count is None:
            raise UnfollowableError("unpacks a value of unknown length")
        is_counted = self.is_metadata or (
            self.node.target in ("chunk", torch.chunk) and self.node.args[1:2] == (count,)
        )
        items = self if is_counted else self.recording.unpack(self, count)
        return iter([items[index] for index in range(count)])

    def __getitem__(self, index: Any) -> "Value":
        return self.recording.operate(operator.getitem, self, index)


def _add_operator(name: str, function: Callable[..., Any], step: int = 1) -> None:
    setattr(Value, f"__{name}__", lambda *operands: operands[0].recording.operate(function, *operands[::step]))


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul"):
    _add_operator(_name, getattr(operator, _name))
    _add_operator(f"r{_name}", getattr(operator, _name), step=-1)
    _add_operator(f"i{_name}", getattr(operator, f"i{_name}"))
for _name in ("neg", "lt", "le", "gt", "ge", "eq", "ne"):
    _add_operator(_name, getattr(operator, _name))


class _LayersDtype(Value):
    """The dtype of a layer's weight or result. T5 compares them, so they are taken to be one, of floats."""

    def __eq__(self, other: object) -> Any:
        is_integer = isinstance(other, torch.dtype) and not other.is_floating_point
        if not is_integer and not isinstance(other, _LayersDtype):
            return self.recording.operate(operator.eq, self, other)
        self.recording.assumes_one_dtype = True
        return not is_integer

    def __ne__(self, other: object) -> Any:
        equal = self == other
        return not equal if isinstance(equal, bool) else self.recording.operate(operator.not_, equal)

    __hash__ = Value.__hash__


class Registry(_Symbol):
    """A global mapping, such as transformers' of attention functions. What it holds is looked up at each call."""

    def __init__(self, mapping: Value, kind: type) -> None:
        self.__mapping, self.__kind = mapping, kind

    def __getattr__(self, name: str) -> Any:
        if not inspect.isfunction(getattr(self.__kind, name, None)):
            raise UnfollowableError(f"reads {name} of a global mapping")
        return lambda *args, **kwargs: self.__look_up(name, args, kwargs)

    def __getitem__(self, key: Any) -> Value:
        return self.__look_up("__getitem__", (key,), {})

    def __iter__(self) -> NoReturn:
        raise UnfollowableError("looks through a global mapping")

    def __look_up(self, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Value:
        entry = self.__mapping.recording.call_unknown(self.__mapping, method, args, kwargs)
        return _Entry(entry.recording, entry.make)


class _Entry(Value):
    def __call__(self, *args: Any, **kwargs: Any) -> Value:
        return self.recording.call_unknown(self, None, args, kwargs)


class Attribute(_Symbol):
    """The module, or an object that is reached from it. Its fields are mangled, to shadow none of that object's."""

    def __init__(self, trace: "Trace", path: "Path") -> None:
        self.__trace, self.__path = trace, path

    def __getattr__(self, name: str) -> Any:
        return self.__trace.read((*self.__path, name))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.__trace.call_module(self.__path, args, kwargs)

    def __bool__(self) -> bool:
        return self.__trace.is_true(self.__path)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.__trace.children(self.__path))

    def __len__(self) -> int:
        return len(self.__trace.children(self.__path))

    def __getitem__(self, index: int) -> Any:
        return self.__trace.children(self.__path)[operator.index(index)]


class Global(_Symbol):
    """A Python module, a function, a class or an object of settings."""

    def __init__(self, trace: "Trace", value: Any) -> None:
        self.__trace, self.__value = trace, value

    def __getattr__(self, name: str) -> Any:
        return self.__trace.read_global(self.__value, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.__trace.call_function(self.__value, args, kwargs)

    def __bool__(self) -> bool:
        return inspect.isroutine(self.__value) or super().__bool__()
