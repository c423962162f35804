"""Switches a model's layers to warpgemm and back, in place.

A layer is converted by changing its class and nothing else. So its parameters, hooks, names and state dict, and every
reference to it or to them, stay as they were.
"""

from collections.abc import Callable
from typing import TypeVar

from torch import nn

from warpgemm._modules import Linear

Model = TypeVar("Model", bound=nn.Module)


def _check_model(model: object, function: str) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"warpgemm.{function}: model must be an nn.Module, not {type(model).__name__}")


def _was_converted(module: nn.Module) -> bool:
    return type(module) is Linear and "_only_where_level" in vars(module)


def convert(model: Model, *, filter: Callable[[nn.Module, str], bool] | None = None, force: bool = False) -> Model:
    """Turns each `nn.Linear` of `model` into a `warpgemm.Linear`, in place, and returns `model`.

    Subclasses of `nn.Linear` keep their own behaviour. Converting again only applies the new `force`.

    Args:
        model: Any module, a lone `nn.Linear` too.
        filter: Called with each layer and its name; the layer is converted if it returns true. If it raises, no
            layer is converted.
        force: Use our ops for every dtype and GPU, not only those where they are measured level with PyTorch's.
    """
    _check_model(model, "convert")
    if filter is not None and not callable(filter):
        raise TypeError(f"warpgemm.convert: filter must be a function of (module, name), not {type(filter).__name__}")
    chosen = [
        module
        for name, module in model.named_modules()
        if (type(module) is nn.Linear or _was_converted(module)) and (filter is None or filter(module, name))
    ]
    for module in chosen:
        module.__class__ = Linear
        vars(module)["_only_where_level"] = not force
    return model


def revert(model: Model) -> Model:
    """Undoes `convert`, in place, and returns `model`. Layers that were built as `warpgemm.Linear` stay so."""
    _check_model(model, "revert")
    for module in model.modules():
        if _was_converted(module):
            del vars(module)["_only_where_level"]
            module.__class__ = nn.Linear
    return model
