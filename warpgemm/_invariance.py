"""Under `batch_invariant()`, raises when a converted model is about to multiply with PyTorch's kernels.

The modules that `convert` leaves alone run none of our code. So while the mode is on, a global hook sees every call.
"""

import contextlib
import functools
import warnings
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch._dynamo.comptime import comptime

from warpgemm import _coverage

# For each module that has been seen in this mode: its name if it is part of a converted model, or else None.
_names: weakref.WeakKeyDictionary[nn.Module, str | None] = weakref.WeakKeyDictionary()
_harmless: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def forget() -> None:
    """Called when a model changes."""
    _names.clear()
    _harmless.clear()


def _cause(module: nn.Module) -> str | None:
    if _coverage.is_linear_layer(module):
        weight = module._parameters.get("weight")
        if _coverage.is_distributed(weight) and any(place.is_shard(1) for place in weight.placements):  # type: ignore[union-attr]
            return "it is row-parallel, so a collective adds its sums"
        return _coverage.layer_fault(module)
    if _coverage.has_fast_path(module) or _coverage.multiplies_own_weights(module) or _coverage.bypassed_layers(module):
        return "it multiplies by its weights with PyTorch's own kernels"
    return None


def _refusal(module: nn.Module) -> str | None:
    """The outermost call comes first, and tells which modules belong to a converted model."""
    if module not in _names:
        is_converted = any(map(_coverage.is_converted, module.modules()))
        for name, inner in module.named_modules():
            if _names.get(inner) is None:
                _names[inner] = (name or type(inner).__name__) if is_converted else None
                _harmless.discard(inner)
    if _names[module] is not None and (cause := _cause(module)):
        return f"warpgemm: batch_invariant() cannot be kept for {_names[module]}: {cause}. See warpgemm.report"
    _harmless.add(module)
    return None


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _raise_if_refused(module: nn.Module) -> None:
    if refusal := _refusal(module):
        raise ValueError(refusal)


def _break_graph_if_refused(context: Any) -> None:  # noqa: ANN401
    """Runs while Dynamo traces the hook. After a graph break the hook runs as it is, and raises."""
    module = context.get_local("module")._i_will_not_complain_if_bc_breaks_VariableTracker().realize()
    if isinstance(real := getattr(module, "value", None), nn.Module) and (refusal := _refusal(real)):
        context.graph_break(refusal)


def _check(module: nn.Module, _inputs: object) -> None:
    if torch.compiler.is_dynamo_compiling():
        comptime(_break_graph_if_refused, functools.partial(_raise_if_refused, module))
    elif module not in _harmless:
        _raise_if_refused(module)


@contextlib.contextmanager
def watching() -> Iterator[None]:
    """For as long as the mode is on."""
    warnings.filterwarnings("ignore", r"Using `torch.compile\(module\)` when there are global hooks")
    own_filter = warnings.filters[0]  # that warning is about hooks with side effects
    try:
        with torch.nn.modules.module.register_module_forward_pre_hook(_check):
            yield
    finally:
        forget()
        with contextlib.suppress(ValueError):
            warnings.filters.remove(own_filter)  # type: ignore[attr-defined]
