"""Runs a module's method on symbols, to learn what it computes.

The method gets no real object: not its module, its arguments or its globals. So tracing has no side effects, and all
that could steer the method is either noted as a guard or refused. torch.fx's own tracer promises neither.
"""

import builtins
import functools
import inspect
import math
import operator
import types
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from warpgemm._convert.fusion import guards
from warpgemm._convert.fusion.bytecode import UnfollowableError, check_code, is_literal, tests_for_none
from warpgemm._convert.fusion.formulas import home_of, is_elementwise, operation
from warpgemm._convert.fusion.guards import Binding, Path, Test
from warpgemm._convert.fusion.norms import is_own_vector, may_be_norm, norm_between
from warpgemm._convert.fusion.recording import (
    OTHER_KEYWORDS,
    Recording,
    call_layer,
    call_module,
    call_unknown,
    values_in,
)
from warpgemm._convert.fusion.scans import codes_of, stored_names
from warpgemm._convert.fusion.signatures import REQUIRED, Signature
from warpgemm._convert.fusion.symbols import Attribute, Global, Registry, Value
from warpgemm._convert.subclasses import original_function, own_class
from warpgemm._linear.layers import holds_layer, is_layer, is_unhooked

# ruff: noqa: ANN401 - traced code passes anything


class UnfollowableChildError(Exception):
    """Tracing should start again, and leave the module at `path` as a call."""

    def __init__(self, path: Path) -> None:
        self.path = path


def _is_none(value: object) -> bool:
    return value is None


def _lacks_keys(keywords: Mapping[str, Any], names: tuple[str, ...]) -> bool:
    return not [name for name in keywords if name in names]


def _is_default(value: object, default: object) -> bool:
    return guards.is_constant(value, (type(default), default))


def _is_torchs(value: Any) -> bool:
    return home_of(value).partition(".")[0] == "torch"


class _Globals(dict[str, Any]):
    def __init__(self, read: Callable[[str], Any]) -> None:
        self.read = read

    def __missing__(self, name: str) -> Any:
        return self.read(name)


class Trace:
    """Writes one path through a method into a `Recording`.

    The graph's inputs are the module and the method's named arguments. With `any_arguments` they may be anything;
    otherwise the required ones are tensors and the others have their defaults. Each node's `meta["scopes"]` has the
    paths of the children whose `forward` it came from. Every module's `training` reads as given, and the children in
    `called` are not followed.
    """

    def __init__(
        self,
        recording: Recording,
        module: nn.Module,
        function: types.FunctionType,
        training: bool,
        any_arguments: bool,
        called: Collection[Path],
    ) -> None:
        self.guards: dict[Path, tuple[Test, Any]] = {}
        self.bindings: list[Binding] = []
        self.layers: set[Path] = set()  # that are called, or whose weight is read
        self._recording, self._training, self._any_arguments, self._called = recording, training, any_arguments, called
        recording.call_unknown = self._call_unknown
        self._tests_for_none = False
        self._unknown_callees: list[Path] = []  # modules that have been called, and whose code may do anything
        self.objects: dict[Path, Any] = {(): module}
        self._symbols: dict[Path | int, Any] = {(): Attribute(self, ())}
        self._globals: dict[Any, Any] = {}  # by their ids, as their symbols are
        self._nodes: dict[Path, Value] = {(): recording.argument("module")}

        signature = Signature.of(function)
        inputs: list[Any] = [recording.argument(f"x{number}") for number in range(len(signature.names))]
        others = {OTHER_KEYWORDS: recording.argument("others")} if signature.passes_on_keywords else {}
        for number, default in enumerate(() if any_arguments else signature.defaults):
            if default is REQUIRED:
                recording.assume_tensor(inputs[number])
            else:
                recording.assume(_is_default, inputs[number], (True,), default)
                inputs[number] = default
        keywords = dict(zip(signature.names[signature.positional :], inputs[signature.positional :], strict=True))
        result = self._follow(function, (self._symbols[()], *inputs[: signature.positional]), keywords | others)
        recording.finish(result)

    def check(self) -> None:
        """Raises if the graph may differ from the code in a way that no symbol could notice."""
        if self._tests_for_none and self._may_hide_none():
            raise UnfollowableError("may test an argument, or another module's result, for None")
        # Guards are checked before the method runs, so no module that it calls may change one meanwhile.
        callers = {node.target for node in self._recording.graph.nodes if node.target in (call_module, call_unknown)}
        if not callers:
            return
        modules = list(self.objects[()].modules())
        shared = self.objects.values() if call_module in callers else ()  # such as a configuration
        kinds = {kind for one in (*modules, *shared) for kind in type(one).__mro__}
        members = [member for kind in kinds if not _is_torchs(kind) for member in vars(kind).values()]
        hooks = [hook for one in modules for hook in (*one._forward_pre_hooks.values(), *one._forward_hooks.values())]
        stored = stored_names(codes_of([*members, *hooks], with_helpers=True)) - {"training"}
        for path, value in self.objects.items():
            if path and path[-1] in stored and not isinstance(value, (nn.Module, nn.Parameter)):
                raise UnfollowableError(f"reads {'.'.join(path)}, which a module that it calls may change")
        if self._unknown_callees or hooks:
            functions = [one.owner for one in self.bindings if one.is_global]
            stored |= stored_names(codes_of(value for function in functions for value in function.__globals__.values()))
            if flags := [one.name for one in self.bindings if one.is_constant and one.name in stored]:
                raise UnfollowableError(f"reads the global {flags[0]}, which a module that it calls may change")

    def _may_hide_none(self) -> bool:
        """`symbol is None` is false, which is wrong if the symbol stands for None, as one of several results may."""
        indexed = [
            node.args[0] for node in self._recording.graph.find_nodes(op="call_function", target=operator.getitem)
        ]
        calls_unknown = self._recording.graph.find_nodes(op="call_function", target=call_unknown)
        return bool(self._any_arguments or self._unknown_callees or calls_unknown) or any(
            node.op == "call_function"
            and not (node.meta.get("is_metadata") or node.target is call_layer or is_elementwise(node))
            and operation(node) not in ("chunk", "split", "getattr")
            for node in indexed
        )

    def read(self, path: Path) -> Any:
        """What stands for an attribute."""
        if path not in self._symbols:
            owner, name = self.objects[path[:-1]], path[-1]
            member = inspect.getattr_static(type(owner), name, None)
            if isinstance(member, property) and not is_layer(owner):
                return self._read_property(path, member)
            value = self._training if name == "training" and isinstance(owner, nn.Module) else getattr(owner, name)
            if isinstance(value, Tensor) and isinstance(owner, nn.Module):
                self.guards.setdefault((*path[:-1], "_modules"), (guards.lacks_key, "parametrizations"))
            self.objects[path] = value
            self.guards[path], self._symbols[path] = self._guard_and_symbol(path, value)
        is_state = not isinstance(self.objects[path], (nn.Module, nn.Parameter))
        if is_state and any(path[: len(callee)] == callee for callee in self._unknown_callees):
            raise UnfollowableError(f"reads {'.'.join(path)}, which a module that it calls may change")
        return self._symbols[path]

    def _read_property(self, path: Path, member: property) -> Any:
        """A guard would run it once more, and it may draw random numbers or iterate. So its code is followed."""
        self.bindings.append(Binding(type(self.objects[path[:-1]]), path[-1], member))
        try:
            return self._follow(member.fget, (self._symbols[path[:-1]],), {})
        except UnfollowableError as error:
            raise UnfollowableError(f"reads the property {'.'.join(path)}") from error.__cause__

    def has(self, path: Path) -> bool:
        """Whether that attribute exists."""
        if inspect.getattr_static(type(self.objects[path[:-1]]), path[-1], None) is None:
            self.objects[path] = self.objects.get(path, getattr(self.objects[path[:-1]], path[-1], guards.MISSING))
            if self.objects[path] is guards.MISSING:
                self.guards[path] = guards.is_same, guards.MISSING
                return False
        self.read(path)
        return True

    def is_true(self, path: Path) -> bool:
        """What `if` makes of a module or another object."""
        if self.has((*path, "__bool__")):
            raise UnfollowableError(f"branches on {'.'.join(path)}")
        return bool(self.children(path)) if hasattr(self.objects[path], "__len__") else not self.has((*path, "__len__"))

    def children(self, path: Path) -> list[Any]:
        """What a list of modules holds."""
        container, kind = self.objects[path], type(self.objects[path])
        protocol = ("__iter__", "__len__", "__getitem__")
        if not any(
            all(getattr(kind, n, None) is getattr(k, n) for n in protocol) for k in (nn.Sequential, nn.ModuleList)
        ):
            raise UnfollowableError(f"looks into {'.'.join(path)}")
        self.guards[(*path, "_modules")] = guards.has_keys, tuple(container._modules)
        return [self.read((*path, name)) for name in container._modules]

    def read_global(self, owner: Any, name: str, is_global: bool = False) -> Any:
        """What stands for one of a function's globals, or for an attribute of one."""
        if not is_global and not inspect.ismodule(owner) and hasattr(inspect.getattr_static(owner, name), "fset"):
            raise UnfollowableError(f"reads the property {name}")
        value = owner.__globals__[name] if is_global else getattr(owner, name)
        if isinstance(value, Mapping) and not isinstance(value, dict):
            self.bindings.append(Binding(owner, name, value, is_global=is_global))
            return Registry(self._recording.constant(value), type(value))
        if isinstance(value, (Tensor, nn.Module, Collection)) and not (is_literal(value) or inspect.isclass(value)):
            raise UnfollowableError(f"reads the global {name}")
        if not (inspect.ismodule(value) or owner is math):
            self.bindings.append(Binding(owner, name, value, is_literal(value), is_global))
        return value if is_literal(value) else self._global(value)

    def call_function(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """PyTorch's are recorded, and others followed."""
        name = getattr(function, "__name__", type(function).__name__)
        if _is_torchs(function) and name.startswith("is_"):  # such as `is_grad_enabled`
            return self._recording.record_metadata(function, *args, **kwargs)
        if _is_torchs(function) and values_in((args, kwargs)):
            return self._recording.record(function, *args, **kwargs)
        if getattr(function, "__module__", None) == "math" or function is torch.Size:
            return self._recording.compute(function, *args, **kwargs)
        if _is_torchs(function) or not inspect.isfunction(function):
            raise UnfollowableError(f"calls {name}")
        return self._follow(function, args, kwargs)

    def call_module(self, path: Path, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A layer is a node of its own. Activations, and containers of layers, are followed."""
        module = self.objects[path]
        if not isinstance(module, nn.Module) or not path:
            raise UnfollowableError(f"calls {'.'.join(path) or 'itself'}")
        if path not in self._called:
            if is_layer(module) and len(args) == 1 and not kwargs:
                self.guards[path] = guards.is_fusable, None
                self.layers.add(path)
                return self._recording.record(call_layer, args[0], self._value_at(path))
            is_worth_following = holds_layer(module, 2) or next(module.parameters(), None) is None
            is_worth_following = is_worth_following or (may_be_norm(module) and is_unhooked(module))
            if is_worth_following and type(module).__call__ is nn.Module.__call__:
                return self._follow_child(path, args, kwargs)
        named = {name: value for name, value in kwargs.items() if name != OTHER_KEYWORDS}
        result = self._recording.record(call_module, self._value_at(path), kwargs.get(OTHER_KEYWORDS), *args, **named)
        if not all(_is_torchs(type(inner)) or is_layer(inner) for inner in module.modules()):
            self._unknown_callees.append(path)
            self._recording.note_change()
        return result

    def _call_unknown(self, owner: Value, method: str | None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Value:
        """The callee may do anything to tensors, and to a module that it is given."""

        def real(symbol: Any) -> Any:
            if isinstance(symbol, (list, dict)):  # a graph would build a copy
                raise UnfollowableError("passes a list or a dictionary to code that may change it")
            key = next((key for key, known in self._symbols.items() if known is symbol), None)
            if isinstance(symbol, Attribute) and isinstance(key, tuple):
                self._unknown_callees.append(key)
                return self._value_at(key)
            return self._recording.constant(self._globals[key]) if isinstance(symbol, Global) else symbol

        named = {name: real(value) for name, value in kwargs.items() if name != OTHER_KEYWORDS}
        result = self._recording.record(
            call_unknown, owner, method, kwargs.get(OTHER_KEYWORDS), *map(real, args), **named
        )
        # Attention functions and caches get transposed heads from most models.
        result.node.meta["takes_any_layout"] = method in (None, "update")
        self._recording.note_change()
        return result

    def _value_at(self, path: Path) -> Value:
        if path not in self._nodes:
            is_module = not isinstance(self.objects[path], Tensor)
            self._nodes[path] = self._recording.member(self._value_at(path[:-1]), path[-1], is_module)
            self._nodes[path].node.meta.update(path=path, is_vector=not is_module and self.objects[path].dim() == 1)
        return self._nodes[path]

    def _global(self, value: Any) -> Any:
        self._globals[id(value)] = value
        return self._symbols.setdefault(id(value), Global(self, value))

    def _guard_and_symbol(self, path: Path, value: Any) -> tuple[tuple[Test, Any], Any]:
        owner = self.objects[path[:-1]]
        if type(value) is int and path[-1] == "layer_idx":  # read at each call, so that all the layers share a program
            return (guards.is_instance, int), self._recording.record_metadata(
                getattr, self._value_at(path[:-1]), path[-1]
            )
        if is_literal(value):
            return (guards.is_constant, (type(value), value)), value
        if isinstance(value, Tensor):
            tensor = self._value_at(path)
            if path[-1] == "weight" and is_layer(owner):
                self.layers.add(path[:-1])
                tensor.has_layers_dtype = True
            return (guards.is_instance, Tensor), tensor
        if inspect.ismethod(value) and value.__self__ is owner and isinstance(owner, nn.Module):
            function = original_function(value.__func__)
            bound = functools.partial(self._bound, function, self._symbols[path[:-1]])
            return (guards.is_method, function), bound
        if inspect.isfunction(value) or inspect.isbuiltin(value):
            return (guards.is_same, value), self._global(value)
        if type(value) is functools.partial and not value.args and is_literal(tuple(value.keywords.values())):
            bound = functools.partial(self._global(value.func), **value.keywords)
            return (guards.is_partial, (value.func, tuple(value.keywords.items()))), bound
        return (guards.is_instance, nn.Module if isinstance(value, nn.Module) else type(value)), Attribute(self, path)

    def _bound(self, function: types.FunctionType, /, *args: Any, **kwargs: Any) -> Any:
        return self._follow(function, args, kwargs)

    def _isinstance(self, value: Any, kind: Any) -> bool:
        is_given = isinstance(value, Value) and (value.has_layers_dtype or value.node.op == "placeholder")
        if not is_given or kind is not self._global(Tensor):
            raise UnfollowableError("asks for a value's class")
        if not value.has_layers_dtype:
            self._recording.assume_tensor(value)
        return True

    def _hasattr(self, owner: Any, name: str) -> bool:
        paths = [path for path, symbol in self._symbols.items() if symbol is owner and isinstance(symbol, Attribute)]
        if not paths:
            raise UnfollowableError("asks whether a value has an attribute")
        return self.has((*paths[0], name))  # type: ignore[misc]

    def _getattr(self, owner: Any, name: str, *default: Any) -> Any:
        return default[0] if default and not self._hasattr(owner, name) else owner.__getattr__(name)

    def _len(self, value: Any) -> Any:
        if not isinstance(value, Value):
            return len(value)
        return self._recording.record_metadata(len, value)

    def _follow_child(self, path: Path, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        kind: Any = own_class(self.objects[path])
        outer = self._recording.scopes
        self._recording.scopes = (*outer, path)
        try:
            self.guards[path] = guards.is_followed, (kind, kind.forward)
            result = self._follow(kind.forward, (self._symbols[path], *args), kwargs)
        except UnfollowableError as error:
            raise UnfollowableChildError(path) from error
        self._recording.scopes = outer
        # Attention reads its input's shape, which must then be known when the call begins.
        is_of_argument = len(args) == 1 and isinstance(args[0], Value) and args[0].node.op == "placeholder"
        if is_of_argument and isinstance(result, Value) and norm_between(args[0].node, result.node, is_own_vector):
            self._recording.note_same_shape(result, args[0])
        return result

    def _as_tested(self, name: str | None, value: Any, tested: Collection[str | None]) -> Any:
        """An argument that the code tests for None is None on one path, and a symbol on another."""
        if name is None or name not in tested or not isinstance(value, Value):
            return value
        if value.node.op != "placeholder":
            self._tests_for_none = True
            return value
        return None if self._recording.assume(_is_none, value, (False, True)) else value

    def _check_other_keywords(self, function: types.FunctionType, others: Value) -> None:
        """The callee must not see that one key stands for them all, and none may be for a parameter of its own."""
        signature = Signature.of(function)
        if not (signature.passes_on_keywords or signature.ignores_other_keywords):
            raise UnfollowableError("passes its `**kwargs` to a function that reads them")
        code = function.__code__
        self._recording.assume(
            _lacks_keys, others, (True,), code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        )

    def _follow(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        check_code(function)
        tested, code = tests_for_none(function.__code__), function.__code__
        self._tests_for_none |= None in tested
        names = [*code.co_varnames[: code.co_argcount], *[None] * len(args)]
        args = tuple(self._as_tested(name, value, tested) for name, value in zip(names, args, strict=False))
        kwargs = {name: self._as_tested(name, value, tested) for name, value in kwargs.items()}
        if OTHER_KEYWORDS in kwargs:
            self._check_other_keywords(function, kwargs[OTHER_KEYWORDS])
        if not _is_torchs(function):
            self.bindings.append(Binding(function, "__code__", function.__code__))

        def read(name: str) -> Any:
            if name in function.__globals__:
                return self.read_global(function, name, is_global=True)
            if name in ("isinstance", "len", "hasattr", "getattr"):  # the methods `_isinstance` and so on
                return getattr(self, f"_{name}")
            if name in ("int", "float", "min", "max", "abs", "round"):
                return functools.partial(self._recording.compute, getattr(builtins, name))
            if name not in ("range", "enumerate", "zip", "bool", "tuple", "list"):
                raise UnfollowableError(f"uses {name}")
            return getattr(builtins, name)

        copy = types.FunctionType(function.__code__, _Globals(read), argdefs=function.__defaults__)
        copy.__kwdefaults__ = function.__kwdefaults__
        try:
            return copy(*args, **kwargs)
        except (UnfollowableError, UnfollowableChildError):
            raise
        except Exception as error:
            raise UnfollowableError(f"raises {type(error).__name__} when it is traced") from error
