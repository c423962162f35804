"""Looks inside the wrappers that other libraries put in the place of an instance's `forward`.

accelerate's hooks, transformers' tensor-parallel plans and mixed-precision trainers all keep the method that they
found, in an attribute or a closure, and call that. A change of the module's class would never reach them.
"""

import contextlib
import functools
import inspect
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

# ruff: noqa: ANN401 - a wrapper may hold anything

_DEEPEST = 8  # references from the module to what a wrapper holds

Slot = tuple[Any, Callable[[Any], None] | None]  # a value, and how to replace it if that is possible


def _slots_of(holder: Any, with_labels: bool = True) -> Iterator[Slot]:
    """`functools.wraps` labels a function with the one that it replaces, whether or not it calls that one."""
    if isinstance(holder, types.MethodType):
        yield holder.__func__, None
        return
    if isinstance(holder, functools.partial):
        yield from ((value, None) for value in (holder.func, *holder.args, *holder.keywords.values()))
    for cell in (holder.__closure__ or ()) if inspect.isfunction(holder) else ():
        with contextlib.suppress(ValueError):  # an empty cell
            yield cell.cell_contents, functools.partial(setattr, cell, "cell_contents")
    members = getattr(holder, "__dict__", None)
    if isinstance(members, dict) and (with_labels or not inspect.isfunction(holder)):
        yield from ((value, functools.partial(members.__setitem__, name)) for name, value in list(members.items()))


def _slots(module: nn.Module, with_labels: bool = True) -> Iterator[Slot]:
    """All that the instance's own `forward` can reach, short of other modules and of its classes' methods."""
    seen = {id(vars(kind).get("forward")) for kind in type(module).__mro__}
    holders: list[Any] = [module] if "forward" in vars(module) else []
    for _ in range(_DEEPEST):
        slots = [
            slot
            for holder in holders
            for slot in _slots_of(holder, with_labels)
            if holder is not module or callable(slot[0])
        ]
        yield from slots
        others = {id(value): value for value, _ in slots if id(value) not in seen}
        seen.update(others)
        holders = [
            value for value in others.values() if not isinstance(value, (nn.Module, Tensor, type, types.ModuleType))
        ]


def _is_bound(value: Any, function: Any, module: nn.Module) -> bool:
    return isinstance(value, types.MethodType) and value.__self__ is module and value.__func__ is function


def set_class(module: nn.Module, kind: type[nn.Module]) -> None:
    """Changes the module's class, and hands the new class's `forward` to the wrappers that kept the old one's."""
    old, slots = type(module).forward, list(_slots(module))
    object.__setattr__(module, "__class__", kind)
    is_method = isinstance(vars(module).get("forward"), types.MethodType)  # whose closure may hold the bare function
    for value, replace in slots:
        if replace and _is_bound(value, old, module):
            replace(types.MethodType(kind.forward, module))
        elif replace and is_method and value is old:
            replace(kind.forward)


def calls_its_classes_forward(module: nn.Module) -> bool:
    """False if the instance has a `forward` of its own that does not hold its class's."""
    function = type(module).forward
    return "forward" not in vars(module) or any(
        _is_bound(value, function, module) or value is function for value, _ in _slots(module, with_labels=False)
    )


def autocasts_of(module: nn.Module) -> list[torch.autocast]:
    """Those that decorate its `forward`, as accelerate's mixed precision does."""
    held = [*_slots(module), *_slots_of(type(module).forward)]
    return [value for value, _ in held if isinstance(value, torch.autocast)]


def execution_device(module: nn.Module) -> torch.device | None:
    """Where accelerate's hook will run it, wherever its weights are now."""
    hook = getattr(module, "_hf_hook", None)
    devices = (getattr(one, "execution_device", None) for one in getattr(hook, "hooks", [hook]))
    device = next((torch.device(one) for one in devices if one is not None), None)
    return torch.device("cuda", device.index or 0) if device and device.type == "cuda" else device
