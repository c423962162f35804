"""Under `batch_invariant()`, raises when a converted model is about to multiply with PyTorch's kernels.

The modules that `convert` leaves alone run none of our code. So while the mode is on, global hooks see every call.
A layer is judged by its class. A module whose own code may multiply by a weight runs under a torch function mode,
which sees whether it does, and computes a plain `F.linear`, such as a router's, with our op. Compiled code cannot be
watched like that, so it is judged by its source.
"""

import contextlib
import threading
import warnings
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch._dynamo.comptime import comptime
from torch.nn.modules import module as torch_module
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree
from torch.utils.weak import WeakTensorKeyDictionary

from warpgemm._convert import coverage
from warpgemm._convert.fusion.scans import PRODUCTS
from warpgemm._converted import experts_of
from warpgemm._linear.functional import linear

# ruff: noqa: ANN401 - hooks and torch functions take anything

_OWN_PRODUCT = "it multiplies by its weights with PyTorch's own kernels"

# The modules of the models that `convert` was called on, with their names. A call need not begin at such a model.
_converted: weakref.WeakKeyDictionary[nn.Module, str] = weakref.WeakKeyDictionary()
# For each module that has been seen in this mode: its name if it is part of a converted model, or else None.
_names: weakref.WeakKeyDictionary[nn.Module, str | None] = weakref.WeakKeyDictionary()
# For each module that has been accepted in this mode: whether its calls must be watched.
_accepted: weakref.WeakKeyDictionary[nn.Module, bool] = weakref.WeakKeyDictionary()


class _RefusalError(ValueError, AssertionError):
    """Dynamo lets an `AssertionError` through unchanged, and would wrap a plain `ValueError` in an error of its own."""

    def __init__(self, module: nn.Module, cause: str) -> None:
        super().__init__(
            f"warpgemm: batch_invariant() cannot be kept for {_names[module]}: {cause}. See warpgemm.report"
        )


def _forget() -> None:
    _names.clear()
    _accepted.clear()


def _on_new_child(parent: nn.Module, _name: str, _child: nn.Module | None) -> None:
    if parent in _names:
        _forget()


def note_conversion(model: nn.Module) -> None:
    """Called after `convert` and `revert`."""
    _forget()
    is_converted = any(map(coverage.is_converted, model.modules()))
    for name, module in model.named_modules():
        if is_converted:
            _converted[module] = name or type(module).__name__
        else:
            _converted.pop(module, None)


def _is_in_converted_model(module: nn.Module) -> bool:
    """The outermost call comes first, and tells which modules belong to a converted model."""
    if module not in _names:
        is_converted = any(map(coverage.is_converted, module.modules()))
        for name, inner in module.named_modules():
            if _names.get(inner) is None:
                _names[inner] = (name or type(inner).__name__) if is_converted else _converted.get(inner)
                _accepted.pop(inner, None)
    return _names[module] is not None


def _certain_cause(module: nn.Module, products_are_rewritten: bool = False) -> str | None:
    """Our compile backend rewrites `F.linear` on plain tensors, whichever layer calls it."""
    if not coverage.is_linear_layer(module):
        return _OWN_PRODUCT if coverage.has_fast_path(module) or coverage.has_builtin_products(module) else None
    weight: Any = module._parameters.get("weight")
    if coverage.is_distributed(weight) and any(place.is_shard(1) for place in weight.placements):
        return "it is row-parallel, so a collective adds its sums"
    return None if products_are_rewritten and type(weight) is nn.Parameter else coverage.layer_fault(module)


class _WeightWatch(TorchFunctionMode):
    """Sees when one of PyTorch's products gets a parameter, or a tensor that was computed from parameters alone."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self._derived = WeakTensorKeyDictionary()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "").strip("_")
        floats = [
            one for one in _pytree.tree_leaves((args, kwargs)) if isinstance(one, Tensor) and one.is_floating_point()
        ]
        weights = [one for one in floats if isinstance(one, nn.Parameter) or one in self._derived]
        if name.removeprefix("r") in PRODUCTS and len(weights) < len(floats) and any(one.dim() >= 2 for one in weights):
            if function is nn.functional.linear and len(args) > 1 and weights[0] is args[1]:
                return linear(*args, **(kwargs or {}))
            raise _RefusalError(self.module, _OWN_PRODUCT)
        result = function(*args, **(kwargs or {}))
        is_layer = name == "embedding" or getattr(function, "namespace", None) == "warpgemm"
        if weights and len(weights) == len(floats) and not is_layer:
            self._derived.update({one: None for one in _pytree.tree_leaves(result) if isinstance(one, Tensor)})
        return result


class _Watches(threading.local):
    def __init__(self) -> None:
        self.stack: list[_WeightWatch] = []


_watches = _Watches()


def _check_traced_call(context: Any) -> None:
    """Runs while Dynamo traces the hook."""
    tracked = context.get_local("module")._i_will_not_complain_if_bc_breaks_VariableTracker().realize()
    if not isinstance(module := getattr(tracked, "value", None), nn.Module) or not _is_in_converted_model(module):
        return
    backend = context._i_will_not_complain_if_bc_breaks_InstructionTranslator().output.compiler_fn
    is_ours = getattr(backend, "compiler_name", None) == "warpgemm"
    if cause := _certain_cause(module, is_ours):
        raise _RefusalError(module, cause)
    has_experts = any(weight.dim() > 2 for weight in module.parameters(recurse=False))  # which no backend rewrites
    if (experts := experts_of(module)) and not experts.obstacle(module):
        return
    if (has_experts or not is_ours) and (coverage.multiplies_own_weights(module) or coverage.bypassed_layers(module)):
        raise _RefusalError(module, "its code has weights and a matrix product, and compiled code cannot be watched")


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _begin_call(module: nn.Module) -> None:
    if module not in _accepted:
        is_checked = _is_in_converted_model(module)
        if is_checked and (cause := _certain_cause(module)):
            raise _RefusalError(module, cause)
        _accepted[module] = is_checked and coverage.may_multiply_by_a_weight(module)
    if _accepted[module]:
        _watches.stack.append(_WeightWatch(module).__enter__())  # type: ignore[no-untyped-call]


def _before_call(module: nn.Module, _inputs: object) -> None:
    if torch.compiler.is_dynamo_compiling():
        comptime(_check_traced_call)
    elif _accepted.get(module, True):
        _begin_call(module)


def _after_call(module: nn.Module, _inputs: object, _output: object) -> None:
    if not torch.compiler.is_dynamo_compiling() and _watches.stack and _watches.stack[-1].module is module:
        _watches.stack.pop().__exit__(None, None, None)  # type: ignore[no-untyped-call]


@contextlib.contextmanager
def watching() -> Iterator[None]:
    """For as long as the mode is on."""
    warnings.filterwarnings("ignore", r"Using `torch.compile\(module\)` when there are global hooks")
    own_filter = warnings.filters[0]  # that warning is about hooks with side effects
    try:
        with (
            torch_module.register_module_forward_pre_hook(_before_call),
            torch_module.register_module_forward_hook(_after_call, always_call=True),
            torch_module.register_module_module_registration_hook(_on_new_child),
        ):
            yield
    finally:
        _forget()
        while _watches.stack:  # after an interrupt, which skips even the hooks that are always called
            _after_call(_watches.stack[-1].module, None, None)
        with contextlib.suppress(ValueError):
            warnings.filters.remove(own_filter)  # type: ignore[attr-defined]
