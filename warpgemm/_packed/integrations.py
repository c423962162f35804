"""Tells the libraries that wrap or save a whole model what they must know about its packed layers.

A layer cannot see the model around it, so this is done with one of PyTorch's global hooks and a wrapper around each
library's `save_pretrained`. Neither exists until the process has a packed layer, or touches a model without one.
"""

import contextlib
import functools
import json
import sys
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

# ruff: noqa: ANN401 - the wrapped methods take anything

QUANTIZATION_METHOD = "warpgemm"

# `from_pretrained` raises with the value of this key unless it names a safetensors file. Our quantizer removes it.
WEIGHTS_KEY = "transformers_weights"
REFUSAL_START = "(none: this model has sparse or quantized layers of warpgemm"
_REFUSAL = f"{REFUSAL_START}, which from_pretrained would fill with random numbers. Import warpgemm before you load it)"

# The classes whose `from_pretrained` fills a missing weight with random numbers, by their modules.
_SAVERS = {
    "transformers.modeling_utils": "PreTrainedModel",
    "diffusers.models.modeling_utils": "ModelMixin",
    "huggingface_hub.hub_mixin": "ModelHubMixin",
}

is_saving_pretrained = ContextVar("is_saving_pretrained", default=False)


def _packed_layers(model: nn.Module) -> dict[str, Any]:
    return {name: module for name, module in model.named_modules() if "weight_format" in module._buffers}


@torch.compiler.disable  # type: ignore[untyped-decorator]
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
            vars(parent)["_warpgemm_hook"] = parent.register_forward_pre_hook(_stop_broadcasts)
    elif type(parent).__module__.startswith("peft.") and next(child.parameters(), None) is None:
        # peft asks the first parameter for the model's device, unless the model has this attribute.
        for layer in _packed_layers(child).values():
            vars(child).setdefault("hf_device_map", {"": layer.weight.device})


@contextlib.contextmanager
def _named_in_config(config: Any) -> Iterator[None]:
    """Adds our two keys as the file is written. transformers drops one, and the other would outlast `revert`."""

    def write(path: Any, use_diff: bool = True) -> None:
        del vars(config)["to_json_file"]
        settings = {**json.loads(config.to_json_string(use_diff)), WEIGHTS_KEY: _REFUSAL}
        settings["quantization_config"] = {"quant_method": QUANTIZATION_METHOD}
        Path(path).write_text(json.dumps(settings, indent=2, sort_keys=True) + "\n", encoding="utf-8")

    vars(config)["to_json_file"] = write
    try:
        yield
    finally:
        vars(config).pop("to_json_file", None)


@functools.cache
def _watch_registrations() -> None:
    torch.nn.modules.module.register_module_module_registration_hook(_on_registration)


@functools.cache
def _wrap_saving(kind: Any) -> None:
    original = kind.save_pretrained

    @functools.wraps(original)
    def save_pretrained(model: Any, *args: Any, **kwargs: Any) -> Any:
        with contextlib.ExitStack() as stack:
            if isinstance(model, nn.Module) and _packed_layers(model):
                stack.callback(is_saving_pretrained.reset, is_saving_pretrained.set(True))
                if kind.__name__ == "PreTrainedModel":
                    stack.enter_context(_named_in_config(model.config))
                    kwargs["save_original_format"] = False  # which would cut or transpose packed tensors as dense ones
            return original(model, *args, **kwargs)

    kind.save_pretrained = save_pretrained


def prepare() -> None:
    """Called whenever a packed layer is made."""
    _watch_registrations()
    for module, name in _SAVERS.items():
        if kind := getattr(sys.modules.get(module), name, None):
            _wrap_saving(kind)
