"""Replaces a module's methods, by moving it to a subclass of its own class that has the same name.

The instance does not change, so its parameters, hooks and state dict, and every reference to it, stay as they were.
Code that knows a class by its name or by `isinstance` still knows it.
"""

import functools
import types
from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

Run = Callable[[nn.Module, tuple[Any, ...], dict[str, Any]], Any]


def original_class(module: object) -> type:
    """Its class before conversion."""
    return getattr(type(module), "_warpgemm_original", type(module))


def own_class(module: object) -> type:
    """Its class before conversion, or the class that has since been put on top, which may do anything."""
    kind, original = type(module), original_class(module)
    return original if kind is original or kind.__mro__[1] is original else kind


def original_function(function: Any) -> Any:  # noqa: ANN401
    """The function that a replacement stands for; any other is itself, even if `wraps` has copied the mark to it."""
    original = getattr(function, "_warpgemm_original", None)
    return original if original is not None and function.__wrapped__ is original else function


def replacement(original: types.FunctionType, run: Run) -> Callable[..., Any]:
    """A method that calls `run`, and shows `inspect` and TorchScript the original's signature, source and globals."""

    def method(self: nn.Module, *args: Any, **kwargs: Any) -> Any:  # noqa: ANN401
        return run(self, args, kwargs)

    # Dynamo keeps its compiled graphs by code object, so each replacement has one of its own.
    code = method.__code__.replace(co_name=original.__name__)
    copy = types.FunctionType(code, original.__globals__, closure=method.__closure__)
    vars(functools.update_wrapper(copy, original))["_warpgemm_original"] = original
    return copy


@functools.cache
def _metaclass(base: type) -> type:
    def is_instance(kind: type, value: object) -> bool:
        # FSDP's wrapping by name takes the first class of that name, and wraps its instances. In a model that is partly
        # converted, or whose blocks differ in their fusions, those must be all instances of the original.
        original = vars(kind).get("_warpgemm_original")
        return type.__instancecheck__(kind, value) if original is None else isinstance(value, original)

    return type("Converted", (base,), {"__instancecheck__": is_instance})


def subclass(original: type, members: Mapping[str, object]) -> type:
    """With the same name, and for `isinstance` the same instances."""
    names = {name: getattr(original, name) for name in ("__module__", "__qualname__", "__doc__")}
    namespace = {**names, **members, "_warpgemm_original": original}
    made: type = _metaclass(type(original))(original.__name__, (original,), namespace)
    return made


def without(kind: type, converted: type, original: type) -> type:
    """`kind` with `original` in the place of `converted`. FSDP and parametrizations put their own class on top."""
    if kind is converted:
        return original
    if not issubclass(kind, converted):
        return kind
    bases = tuple(without(base, converted, original) for base in kind.__bases__)
    return type(kind.__name__, bases, dict(vars(kind)))
