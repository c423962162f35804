"""Fuses the loss of transformers' language models, by having their output layer return deferred logits."""

import inspect
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from warpgemm._convert.subclasses import Run
from warpgemm._linear.functional import has_subclass
from warpgemm._linear.layers import is_plain
from warpgemm._linear.modules import Linear
from warpgemm._loss.deferred import OutputLayerCall

# ruff: noqa: ANN401 - modules of other libraries

# The attribute of a model whose loss `convert` has fused, which its copies and pickles keep.
MARK = "_warpgemm_fuses_loss"

# For each model whose latest call in training or with labels computed the logits: why.
unfused_losses: weakref.WeakKeyDictionary[nn.Module, str] = weakref.WeakKeyDictionary()


def fuses_loss(module: nn.Module) -> bool:
    """Whether `convert` was asked to."""
    return MARK in vars(module)


def _takes_labels(module: Any) -> bool:
    if not hasattr(type(module), "get_output_embeddings"):  # peft's wrappers only pass it on, at run time
        return False
    return "labels" in inspect.signature(type(module).forward).parameters and module.get_output_embeddings() is not None


def language_models(model: nn.Module) -> list[Any]:
    """The modules of `model` that have an output layer, and compute a loss when they are given `labels`."""
    return list(filter(_takes_labels, model.modules()))


def layer_obstacle(layer: Any) -> str | None:
    """Why this output layer cannot defer its product."""
    if type(layer) not in (nn.Linear, Linear) or has_subclass(layer.weight):
        return f"its output layer, of class {type(layer).__name__}, is not a plain layer with a dense, whole weight"
    return None if is_plain(layer) else "its output layer has a hook, or a forward of its own"


def _is_traced() -> bool:
    """Tracers cannot follow a deferred tensor."""
    return bool(torch.compiler.is_compiling() or torch._C._is_tracing() or torch._C._are_functorch_transforms_active())


def _why_unfused(calls: list[OutputLayerCall]) -> str | None:
    if reader := next((call.reader for call in calls if call.reader), None):
        return f"read the logits, in {reader}"
    return (
        None if any(call.has_fused for call in calls) else "did not give its output layer's result to F.cross_entropy"
    )


def deferring_logits(forward: Callable[..., Any]) -> Run:
    """Runs `forward`. If it gets labels, its output layer defers its product meanwhile."""
    position = list(inspect.signature(forward).parameters).index("labels") - 1

    def run(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        labels = args[position] if position < len(args) else kwargs.get("labels")
        if _is_traced():
            return forward(model, *args, **kwargs)
        if labels is None and model.training and torch.is_grad_enabled():
            unfused_losses[model] = "in training had no labels, as under a Trainer that computes the loss itself"
        if labels is None or layer_obstacle(layer := model.get_output_embeddings()):
            return forward(model, *args, **kwargs)
        calls: list[OutputLayerCall] = []
        its_own = type(layer).forward  # a replacement that holds it counts as a wrapper, as batch_invariant() requires

        def defer(input: Tensor) -> Any:
            if has_subclass(input) or input.is_meta or input.is_nested:
                return its_own(layer, input)
            calls.append(call := OutputLayerCall())
            return call.logits(input, layer.weight, layer.bias)

        vars(layer)["forward"] = torch.compiler.disable(defer)
        try:
            result = forward(model, *args, **kwargs)
        finally:
            vars(layer).pop("forward", None)
            for call in calls:
                call.may_fuse = False
        if reason := _why_unfused(calls):
            unfused_losses[model] = reason
        else:
            unfused_losses.pop(model, None)
        return result

    return run
