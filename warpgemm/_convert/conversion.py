"""Switches a model's layers and blocks to warpgemm and back, in place.

A module is converted by changing its class. So its parameters, hooks, names and state dict, and every reference to it
or to them, stay as they were; but for a weight that is packed.
"""

import warnings
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import nn

from warpgemm._convert import invariance
from warpgemm._convert.coverage import is_converted
from warpgemm._convert.fusion.methods import Method
from warpgemm._convert.fusion.programs import fused_methods
from warpgemm._convert.packing import (
    Packing,
    orient_adapter,
    pack,
    pack_experts,
    packed_experts,
    packed_weights,
    unpack,
    unpack_experts,
)
from warpgemm._convert.subclasses import original_class, without
from warpgemm._convert.wrappers import autocasts_of, execution_device, set_class
from warpgemm._converted import block_class, conv1d_class, experts_class, language_model_class, methods_of
from warpgemm._experts.modules import is_experts, is_packed
from warpgemm._linear.layers import base_of, is_conv1d
from warpgemm._linear.modules import FusedLinear, Linear
from warpgemm._loss import models
from warpgemm._packed.modules import PackedLinear
from warpgemm._runtime.parity import is_at_parity, product_dtype

Model = TypeVar("Model", bound=nn.Module)
Filter = Callable[[nn.Module, str], bool]


def check_model(model: object, function: str) -> None:
    """Raises unless it is a module."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"warpgemm.{function}: model must be an nn.Module, not {type(model).__name__}")


def check_filter(filter: object, function: str) -> None:
    """Raises unless it is None or a function."""
    if filter is not None and not callable(filter):
        raise TypeError(
            f"warpgemm.{function}: filter must be a function of (module, name), not {type(filter).__name__}"
        )


def accepts(filter: Filter | None, module: nn.Module, name: str) -> bool:
    """A filter that was written for layers alone, and reads `in_features` or the like, refuses any other module."""
    try:
        return filter is None or bool(filter(module, name))
    except AttributeError:
        if isinstance(module, nn.Linear) or is_conv1d(module):
            raise
        return False


def is_converted_linear(module: nn.Module) -> bool:
    """As against one that was built as a `Linear`."""
    return isinstance(module, Linear) and "_only_where_level" in vars(module)


def _is_wrapped(module: nn.Module) -> bool:
    """Whether it was converted, and has since been moved to another library's class on top of ours."""
    return original_class(module) not in (type(module), type(module).__base__)


def _new_classes(model: nn.Module, filter: Filter | None, force: bool) -> dict[nn.Module, type]:
    names = {module: name for name, module in model.named_modules()}
    answers: dict[nn.Module, bool] = {}

    def is_chosen(module: nn.Module) -> bool:
        if module not in answers:
            answers[module] = accepts(filter, module, names[module])
        return answers[module]

    def chosen_methods(module: nn.Module) -> tuple[Method, ...]:
        """Without the norms that the filter refuses."""
        methods = fused_methods(module, force)[0]
        norms = sorted({path for method in methods for program in method.programs for path in program.norms})
        left = frozenset(path for path in norms if not is_chosen(module.get_submodule(".".join(path))))
        return fused_methods(module, force, left)[0] if left else methods

    classes: dict[nn.Module, type] = {}
    for module in names:
        if type(module) in (nn.Linear, Linear):
            if is_chosen(module):
                classes[module] = Linear
        elif _is_wrapped(module):
            continue
        elif is_conv1d(module):
            if is_chosen(module):
                classes[module] = conv1d_class(original_class(module), force)
        elif is_experts(module):
            if is_packed(module) or is_chosen(module):  # the original cannot run on packed weights
                classes[module] = experts_class(module, force)
        elif methods := chosen_methods(module):
            paths = sorted({path for method in methods for program in method.programs for path in program.members()})
            members = [base_of(module.get_submodule(".".join(path))) for path in paths]
            if all(map(is_chosen, members)) if members else is_chosen(module):
                classes[module] = block_class(methods)
        elif methods_of(module) and is_chosen(module):
            classes[module] = original_class(module)  # it has changed since, and fuses nothing any more
    return classes


def _language_models(model: nn.Module, fuse_loss: bool) -> list[nn.Module]:
    """Those whose loss is to be fused. One whose loss is fused stays so."""
    if not fuse_loss:
        return list(filter(models.fuses_loss, model.modules()))
    if found := models.language_models(model):
        return found
    raise ValueError(
        f"warpgemm.convert: fuse_loss needs one of transformers' language models, with an output layer and a `labels` "
        f"argument, but {type(model).__name__} holds none. Call warpgemm.linear_cross_entropy in its code instead"
    )


def _why_nothing_changes(model: nn.Module, layers: list[nn.Module], force: bool) -> str | None:
    """If converting these layers will change nothing: why, and what would. It is said once, not at each call."""
    ours = [module for module in model.modules() if isinstance(module, (Linear, FusedLinear, PackedLinear))]
    if not layers:
        return None if ours else "the model has no plain nn.Linear or Conv1D that the filter accepts"
    if any(isinstance(module, PackedLinear) for module in ours):
        return None
    if force or autocasts_of(model) or all(layer in ours or is_converted(layer) for layer in layers):
        return None
    weights = [(layer, weight) for layer in layers if (weight := layer._parameters.get("weight")) is not None]
    places = {
        (device := execution_device(layer) or weight.device, product_dtype(weight, device)) for layer, weight in weights
    }
    may_move = any(device.type != "cuda" for device, _ in places) and torch.cuda.device_count() > 0
    if not places or may_move or any(is_at_parity(*place, is_fused=True) for place in places):
        return None
    device, dtype = min(places, key=str)
    if is_at_parity(device, torch.bfloat16, is_fused=True):
        remedy = "Cast it to bfloat16 or float16, or run it under autocast"
    else:
        remedy = "They are the default for 16-bit floats on a GPU that the build covers"
    return (
        f"our kernels are not measured to be as fast as PyTorch's for {dtype} on {device}, so the model will go on "
        f"using PyTorch's. {remedy}; force=True uses ours anyway"
    )


def convert(
    model: Model,
    *,
    filter: Filter | None = None,
    force: bool = False,
    fuse_loss: bool = False,
    quantize: str | None = None,
    sparse: bool = False,
    group_size: int = 128,
) -> Model:
    """Moves the linear layers of `model` to our kernels and fuses its blocks, in place. Returns `model`.

    A block is a feed-forward block, a norm, attention's inputs or a mixture of experts, and is known by what its code
    computes. `report` lists what was done. Subclasses of `nn.Linear` keep their own behaviour. Converting again is
    harmless, and applies the new `force`. If anything raises, nothing is converted. It warns if nothing will change.

    Args:
        model: Any module, a lone `nn.Linear` too.
        filter: Called with each layer, norm and block, and its name. A layer is converted if it returns true; a block
            is fused if it does so for the block and for its layers.
        force: Use our ops for every dtype and device, even where they are not measured to be as fast as PyTorch's.
        fuse_loss: When one of transformers' language models gets `labels`, computes its loss without the logits. Those
            in its output are then computed when they are first read. The filter and `force` do not apply to this.
        quantize: Makes each chosen layer a `QuantizedLinear` of this scheme. Tied weights and adapters stay dense.
            With "int4_weight", the output layer of one of transformers' language models gets "int8_weight".
        sparse: Makes each a `SparseLinear`, and raises if its weight is not already 2:4 sparse.
        group_size: For "int4_weight" and "int8_grouped_weight", the columns that share a scale and a zero point.
    """
    check_model(model, "convert")
    check_filter(filter, "convert")
    packing = Packing.asked_by(quantize, sparse, group_size, "convert")
    classes = _new_classes(model, filter, bool(force))
    language_models = _language_models(model, bool(fuse_loss))
    for module in language_models:
        if _is_wrapped(module):
            continue
        methods = getattr(classes.get(module, type(module)), "_warpgemm_methods", ())
        classes[module] = language_model_class(original_class(module), bool(force), methods)
    layers = [module for module, kind in classes.items() if kind is Linear or is_conv1d(module)]
    weights = packed_weights(model, layers, packing) if packing else {}
    experts = packed_experts(model, [one for one in classes if is_experts(one)], packing) if packing else {}
    has_only_blocks = bool(classes) and not layers
    if not (weights or experts or fuse_loss or has_only_blocks) and (
        reason := _why_nothing_changes(model, layers, bool(force))
    ):
        warnings.warn(f"warpgemm.convert will change nothing: {reason}.", stacklevel=2)
    has_16_bits = bool(weights) and any(parameter.itemsize == 2 for parameter in model.parameters())
    for module, kind in classes.items():
        if module in weights:
            pack(module, weights[module], has_16_bits, packing)
        elif type(module) is not Linear or is_converted_linear(module):  # one that was built so has no `force`
            set_class(module, kind)
            if kind is Linear:
                vars(module)["_only_where_level"] = not force
            elif module in language_models:
                vars(module)[models.MARK] = True
    for module, pair in experts.items():
        pack_experts(module, pair)
    invariance.note_conversion(model)
    return model


def revert(model: Model) -> Model:
    """Undoes `convert`, in place, and returns `model`. Layers that were built as one of ours stay so.

    A layer that it made sparse or quantized gets a new, dense weight with the values that it now has.
    """
    check_model(model, "revert")
    for module in model.modules():
        unpack(module)
        unpack_experts(module)
        vars(module).pop(models.MARK, None)
        kind, original = type(module), original_class(module)
        if is_converted_linear(module):
            del vars(module)["_only_where_level"]
            set_class(module, without(kind, Linear, nn.Linear))
        elif original is not kind:
            converted = kind.__mro__[kind.__mro__.index(original) - 1]
            set_class(module, without(kind, converted, original))
    for module in model.modules():
        orient_adapter(module)
    invariance.note_conversion(model)
    return model
