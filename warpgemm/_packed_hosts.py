"""Tells the libraries that wrap or save a whole model what they must know about its packed layers.

A layer cannot see the model around it, so this is done with one of PyTorch's global hooks and one wrapper of a method
of transformers. Neither exists until the process has a packed layer, and neither touches a model that has none.
"""

import functools
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

# ruff: noqa: ANN401 - the wrapped methods take anything

# `from_pretrained` raises with the value of this key unless it names a safetensors file, with or without warpgemm.
_WEIGHTS_KEY = "transformers_weights"
_REFUSAL = (
    "(none: this model has sparse or quantized layers of warpgemm, which from_pretrained would fill with random "
    "numbers. Build it from its config, call warpgemm.convert as before, and load the weights with safetensors)"
)


def _packed_layers(model: nn.Module) -> dict[str, Any]:
    return {name: module for name, module in model.named_modules() if "weight_format" in module._buffers}


def _stop_broadcasts(wrapper: Any, _inputs: object) -> None:
    """DDP has sent rank 0's packed weights once, like frozen parameters. It need not send them before every call.

    That would also count as an in-place change, and fail the backward pass of an earlier call.
    """
    for name, layer in _packed_layers(wrapper.module).items():
        wrapper.parameters_to_ignore.update(key for key, _ in layer.named_buffers(prefix=name))
    wrapper._assign_modules_buffers()
    vars(wrapper).pop("_warpgemm_hook").remove()


def _on_registration(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if child is None or name not in ("module", "model"):
        return
    if isinstance(parent, DistributedDataParallel):
        if _packed_layers(child):
            hook = parent.register_forward_pre_hook(torch.compiler.disable(_stop_broadcasts))
            vars(parent)["_warpgemm_hook"] = hook
    elif type(parent).__module__.startswith("peft.") and next(child.parameters(), None) is None:
        # peft asks the first parameter for the model's device, unless the model has this attribute.
        for layer in _packed_layers(child).values():
            vars(child).setdefault("hf_device_map", {"": layer.weight.device})


def _marking_config(save_pretrained: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(save_pretrained)
    def save(model: Any, save_directory: Any, *args: Any, **kwargs: Any) -> Any:
        if not _packed_layers(model):
            return save_pretrained(model, save_directory, *args, **kwargs)

        # `save_pretrained` drops that key from a config, so it is added as the file is written.
        def write_with_refusal(path: Any, use_diff: bool = True) -> None:
            del vars(model.config)["to_json_file"]
            settings = {**json.loads(model.config.to_json_string(use_diff)), _WEIGHTS_KEY: _REFUSAL}
            Path(path).write_text(json.dumps(settings, indent=2, sort_keys=True) + "\n", encoding="utf-8")

        vars(model.config)["to_json_file"] = write_with_refusal
        try:
            return save_pretrained(model, save_directory, *args, **kwargs)
        finally:
            vars(model.config).pop("to_json_file", None)

    return save


@functools.cache
def _watch_registrations() -> None:
    torch.nn.modules.module.register_module_module_registration_hook(_on_registration)


@functools.cache
def _wrap_saving(kind: Any) -> None:
    kind.save_pretrained = _marking_config(kind.save_pretrained)


def prepare() -> None:
    """Called whenever a packed layer is made."""
    _watch_registrations()
    if kind := getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", None):
        _wrap_saving(kind)
