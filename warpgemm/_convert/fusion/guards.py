"""What a trace assumed about a module, in a form that is quick to check at each call, and that Dynamo can guard."""

import functools
import types
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch import nn

from warpgemm._convert.subclasses import original_function, own_class
from warpgemm._linear.layers import is_plain, is_unhooked

Path = tuple[str, ...]  # of attributes, from the module
Test = Callable[[Any, Any], bool]  # of an attribute's value, and what was expected

# ruff: noqa: ANN401 - an attribute may be anything


def is_constant(value: Any, expected: tuple[type, Any]) -> bool:
    """A number, a string or the like."""
    return type(value) is expected[0] and value == expected[1]


def is_same(value: Any, expected: Any) -> bool:
    """A function, or the absence of an attribute."""
    return value is expected


def is_instance(value: Any, expected: type) -> bool:
    """A tensor, a module that is called as it is, or an object whose own attributes have further guards."""
    return isinstance(value, expected)


def is_method(value: Any, expected: types.FunctionType) -> bool:
    """A method that was followed."""
    return isinstance(value, types.MethodType) and original_function(value.__func__) is expected


def is_partial(value: Any, expected: tuple[Any, tuple[tuple[str, Any], ...]]) -> bool:
    """A function with keywords bound to it."""
    return (
        isinstance(value, functools.partial)
        and value.func is expected[0]
        and not value.args
        and tuple(value.keywords.items()) == expected[1]
    )


def has_keys(value: Mapping[str, nn.Module], expected: tuple[str, ...]) -> bool:
    """A container's children."""
    return tuple(value) == expected


def lacks_key(value: Mapping[str, nn.Module], expected: str) -> bool:
    """A module's children."""
    return expected not in value


def is_followed(value: Any, expected: tuple[Any, types.FunctionType]) -> bool:
    """A module whose `forward` was followed, and so is not called."""
    kind, forward = expected
    actual: Any = type(value)
    if actual is not kind and (own_class(value) is not kind or original_function(actual.forward) is not forward):
        return False
    return kind.forward is forward and is_unhooked(value)


def is_fusable(value: Any, expected: None) -> bool:
    """A layer. It may gain or lose a LoRA wrapper."""
    return is_plain(value)


class Guard(NamedTuple):
    """Of one attribute. Its owner is the module if `owner` is 0, and else the value of guard number `owner - 1`."""

    owner: int
    name: str
    test: Test
    expected: Any
    table: str  # of a module's, in which to look first: `getattr` takes a microsecond to get there


def in_order(found: Mapping[Path, tuple[Test, Any]], objects: Mapping[Path, Any]) -> tuple[Guard, ...]:
    """`found` has each owner before its attributes. `objects` has the owners as they are now."""

    def table(owner: Any, name: str) -> str:
        tables = ("_modules", "_parameters") if isinstance(owner, nn.Module) else ()
        return next((table for table in tables if getattr(owner, table).get(name) is not None), "")

    numbers = {path: number for number, path in enumerate([(), *found])}
    return tuple(
        Guard(numbers[path[:-1]], path[-1], *guard, table(objects[path[:-1]], path[-1]))
        for path, guard in found.items()
    )


MISSING = Ellipsis  # the value of an attribute that does not exist


def first_failed(module: nn.Module, guards: tuple[Guard, ...]) -> int | None:
    """The index of the first guard that no longer holds."""
    values: list[Any] = [module]
    for owner, name, test, expected, table in guards:
        value = getattr(values[owner], table).get(name) if table else None
        if value is None:
            value = getattr(values[owner], name, MISSING)
        if not test(value, expected):
            return len(values) - 1
        values.append(value)
    return None


def hold_in_some_mode(module: nn.Module, guards: tuple[Guard, ...]) -> bool:
    """Whether they would all hold after `train` or `eval`."""
    relaxed = (
        guard._replace(test=is_instance, expected=int) if guard.name == "training" else guard for guard in guards
    )
    return first_failed(module, tuple(relaxed)) is None


class Binding(NamedTuple):
    """Of a name outside the module: a function's code, one of its globals, or an attribute of a global object."""

    owner: Any
    name: str
    value: Any
    is_constant: bool = False  # compared by value, not by identity
    is_global: bool = False

    # A global object may be unhashable, or define `==` as it likes.
    def __hash__(self) -> int:
        return hash((id(self.owner), self.name))

    def __eq__(self, other: Any) -> bool:
        return self.owner is other.owner and self.name == other.name and self.value is other.value


def first_rebound(bindings: tuple[Binding, ...]) -> str | None:
    """The first name that now means something else, as after a patch, a notebook's reload or a change of a flag."""
    for owner, name, expected, by_value, is_global in bindings:
        value = owner.__globals__.get(name, MISSING) if is_global else getattr(owner, name, MISSING)
        if not (is_constant(value, (type(expected), expected)) if by_value else value is expected):
            return f"the global {name}" if is_global else f"{getattr(owner, '__name__', 'a global object')}'s {name}"
    return None


def path_of(guards: tuple[Guard, ...], index: int) -> Path:
    """Of that guard's attribute."""
    guard = guards[index]
    return (*(path_of(guards, guard.owner - 1) if guard.owner else ()), guard.name)
