"""The classes that `convert` moves blocks, experts, `Conv1D` layers and language models to, and how they are pickled.

A pickle holds the original class and the instance's own state, and nothing of the fusion, which is found anew on
loading. It names `warpgemm._converted.blank`, so that function stays here, and accepts every earlier version.
"""

import weakref
from typing import Any

from torch import Tensor, nn

from warpgemm._convert.fusion.methods import Method
from warpgemm._convert.fusion.programs import fused_methods
from warpgemm._convert.subclasses import original_class, own_class, replacement, subclass
from warpgemm._experts.modules import Experts, is_experts
from warpgemm._linear.functional import is_exporting_to_onnx, linear
from warpgemm._linear.layers import is_conv1d
from warpgemm._loss.models import deferring_logits, fuses_loss
from warpgemm._runtime import modes
from warpgemm._runtime.parity import costs_speed

_PICKLE_VERSION = 1

# A model's blocks share one class, as they did before, and so share compiled code.
_classes: weakref.WeakValueDictionary[object, type] = weakref.WeakValueDictionary()


def methods_of(module: nn.Module) -> tuple[Method, ...]:
    """Those that `convert` has fused."""
    return getattr(type(module), "_warpgemm_methods", ())


def experts_of(module: nn.Module) -> Experts | None:
    """If it is a module of experts that `convert` has moved."""
    return getattr(type(module), "_warpgemm_experts", None)


def is_forced(module: nn.Module) -> bool:
    """Whether it was moved to one of these classes with `force`."""
    return getattr(type(module), "_warpgemm_force", False)


def _reduce(self: nn.Module, protocol: int) -> str | tuple[Any, ...]:
    original: type[nn.Module] = original_class(self)
    if own_class(self) is not original:  # the class on top must stay
        return original.__reduce_ex__(self, protocol)
    return blank, (_PICKLE_VERSION, original, is_forced(self)), self.__getstate__()


def _converted_class(original: type, force: bool, methods: tuple[Method, ...], **functions: object) -> type:
    key = (original, force, methods, functions.get("_warpgemm_experts"), *functions)
    if (known := _classes.get(key)) is None:
        members = {"__reduce_ex__": _reduce, "_warpgemm_methods": methods, "_warpgemm_force": force, **functions}
        known = _classes[key] = subclass(original, members)
    return known


def _replacements(methods: tuple[Method, ...]) -> dict[str, Any]:
    return {method.name: replacement(method.function, method.run) for method in methods}


def block_class(methods: tuple[Method, ...]) -> type:
    """With those methods fused."""
    return _converted_class(methods[0].original, methods[0].force, methods, **_replacements(methods))


def experts_class(module: nn.Module, force: bool) -> type:
    """For one of transformers' modules of experts."""
    experts = Experts.of(module, force)
    forward = replacement(experts.forward, experts.run)
    return _converted_class(experts.original, force, (), forward=forward, _warpgemm_experts=experts)


def language_model_class(original: Any, force: bool, methods: tuple[Method, ...]) -> type:  # noqa: ANN401
    """With its loss fused, and any such methods too."""
    functions = _replacements(methods)
    functions["forward"] = replacement(original.forward, deferring_logits(functions.get("forward", original.forward)))
    return _converted_class(original, force, methods, **functions, _warpgemm_defers_logits=True)


def conv1d_class(original: Any, force: bool) -> type:  # noqa: ANN401
    """On our kernels, as `Linear` is."""

    def run(layer: Any, args: tuple[Tensor, ...], kwargs: dict[str, Tensor]) -> Any:  # noqa: ANN401
        inputs = (*args, kwargs["x"]) if list(kwargs) == ["x"] else () if kwargs else args
        is_ours = len(inputs) == 1 and not is_exporting_to_onnx()
        if is_ours and (force or modes.keywords or not costs_speed(layer.weight)):
            return linear(inputs[0], layer.weight.t(), layer.bias)
        return original.forward(layer, *args, **kwargs)

    return _converted_class(original, force, (), forward=replacement(original.forward, run))


def blank(version: int, original: type[nn.Module], force: bool) -> nn.Module:
    """An empty module that converts itself when it gets its state.

    Its children have theirs by then, unless the copy began at one that refers back to it. Then it stays unfused.
    """
    if version not in range(1, _PICKLE_VERSION + 1):
        raise ValueError(
            f"warpgemm: this module was pickled in format {version}, but this release reads only up to "
            f"{_PICKLE_VERSION}; upgrade warpgemm"
        )

    def set_state(self: nn.Module, state: object) -> None:
        self.__class__ = original
        self.__setstate__(state)
        if is_conv1d(self):
            self.__class__ = conv1d_class(original, force)
            return
        if is_experts(self):
            self.__class__ = experts_class(self, force)
            return
        methods = fused_methods(self, force)[0] if all(map(vars, self.modules())) else ()
        if fuses_loss(self):
            self.__class__ = language_model_class(original, force, methods)
        elif methods:
            self.__class__ = block_class(methods)

    module: nn.Module = object.__new__(subclass(original, {"__setstate__": set_state}))
    return module
