"""The part of `convert` and `revert` that makes a model's layers sparse or quantized, in place."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from warpgemm._convert.subclasses import original_class, without
from warpgemm._convert.wrappers import calls_its_classes_forward, set_class
from warpgemm._experts import modules as experts
from warpgemm._linear.layers import is_conv1d, weight_of
from warpgemm._packed import quantization, sparsity
from warpgemm._packed.modules import PackedLinear, QuantizedLinear, SparseLinear
from warpgemm._packed.weight import PackedWeight

Packer = Callable[[Tensor], PackedWeight]


def packer_for(quantize: object, sparse: object, group_size: object) -> Packer | None:
    """What `convert`'s arguments ask to be done to each weight."""
    if not isinstance(sparse, bool):
        raise TypeError(f"warpgemm.convert: sparse must be True or False, not {sparse!r}")
    if quantize is None:
        return sparsity.compress if sparse else None
    if sparse:
        raise ValueError("warpgemm.convert: a layer is sparse or quantized, not both; pass one of sparse and quantize")
    group = quantization.group_of(quantize, group_size, "convert")
    return lambda weight: quantization.quantized(weight, str(quantize), group, "convert")


def reasons_to_stay_dense(model: nn.Module) -> dict[nn.Module, str]:
    """For the modules whose weight packing would untie, or take away from its training."""
    owners = Counter(parameter for module in model.modules() for parameter in module.parameters(recurse=False))
    reasons = {}
    for module in model.modules():
        if any(owners[parameter] > 1 for name, parameter in module.named_parameters(recurse=False) if name == "weight"):
            reasons[module] = "its weight is tied to another module's"
        for name in getattr(module, "adapter_layer_names", ()):  # peft's
            if isinstance(adapter := getattr(module, name, None), nn.Module):
                reasons.update(dict.fromkeys(adapter.modules(), "it is part of an adapter"))
    return reasons


def _plain_weight(module: nn.Module, name: str) -> Tensor:
    weight = module._parameters.get(name)
    if not calls_its_classes_forward(module):
        raise ValueError("it has a forward of its own")
    if type(weight) is not nn.Parameter or ("forward" in vars(module) and weight.is_meta):
        raise ValueError("its weight is not a plain parameter: it is sharded, offloaded, or made by a hook")
    return weight


@contextlib.contextmanager
def _naming(name: str) -> Iterator[None]:
    """Makes an error say which module it is about."""
    try:
        yield
    except (TypeError, ValueError) as error:
        cause = str(error).removeprefix("warpgemm.compress: ").removeprefix("warpgemm.convert: ")
        raise type(error)(f"warpgemm.convert: {name}: {cause}. A filter can leave the layer out") from None


# Packing and unpacking leave inference mode, whose tensors could never be trained through, or loaded into.
@torch.inference_mode(False)
@torch.no_grad()
def packed_weights(model: nn.Module, layers: Iterable[nn.Module], packer: Packer) -> dict[nn.Module, PackedWeight]:
    """Changes nothing, and raises for the first layer that cannot be packed."""
    names, stay = {module: name or "the model" for name, module in model.named_modules()}, reasons_to_stay_dense(model)
    weights = {}
    for layer in layers:
        if layer in stay:
            continue
        with _naming(names[layer]):
            _plain_weight(layer, "weight")
            weights[layer] = packer(weight_of(layer))
    return weights


@torch.inference_mode(False)
def pack(layer: Any, weight: PackedWeight, is_in_16_bit_model: bool) -> None:  # noqa: ANN401
    """The layer keeps its bias and hooks."""
    kind = original_class(layer) if vars(layer).pop("_only_where_level", None) is None else nn.Linear
    trains = layer._parameters.pop("weight").requires_grad
    set_class(layer, SparseLinear if weight._scheme == "sparse" else QuantizedLinear)
    layer._hold(weight, trains)
    vars(layer).update(_packed_from=(kind, trains), _widens=is_in_16_bit_model and weight.dtype == torch.float32)


@torch.inference_mode(False)
@torch.no_grad()
def unpack(layer: Any) -> None:  # noqa: ANN401
    """Gives a layer that `pack` has changed its class back, and a new dense weight."""
    if not isinstance(layer, PackedLinear) or "_packed_from" not in vars(layer):
        return
    packed: Any = layer.weight
    dense = packed._dense()
    kind, trains = vars(layer).pop("_packed_from")
    own = SparseLinear if isinstance(layer, SparseLinear) else QuantizedLinear
    trains = layer.weight_values.requires_grad if own is SparseLinear else trains
    for name in ("weight_values", "weight_metadata", "weight_format", "_scheme", "_group", "_dtype", "_widens"):
        delattr(layer, name)
    set_class(layer, without(type(layer), own, kind))
    bias = layer._parameters.pop("bias")  # so that the state dict has its old order
    layer._parameters.update(
        weight=nn.Parameter(dense if issubclass(kind, nn.Linear) else dense.T.contiguous(), trains), bias=bias
    )


def why_experts_stay_dense(module: nn.Module, scheme: object) -> str | None:
    """In a model whose layers get that scheme."""
    if scheme not in experts.PACKED_SCHEMES:
        return f"experts are packed only as {' or '.join(experts.PACKED_SCHEMES)}"
    return None if experts.has_usual_form(module) else "only plain gated experts without biases are packed"


@torch.inference_mode(False)
@torch.no_grad()
def packed_experts(
    model: nn.Module, modules: Iterable[nn.Module], packer: Packer, scheme: object
) -> dict[nn.Module, list[PackedWeight]]:
    """As `packed_weights`. Each weight becomes one matrix, with the rows of one expert after another."""
    names, weights = {module: name or "the model" for name, module in model.named_modules()}, {}
    for module in modules:
        if experts.is_packed(module) or why_experts_stay_dense(module, scheme):
            continue
        with _naming(names[module]):
            weights[module] = [
                packer(_plain_weight(module, name).flatten(0, 1)) for name in experts.weight_names(module)
            ]
    return weights


@torch.inference_mode(False)
def pack_experts(module: nn.Module, weights: list[PackedWeight]) -> None:
    """Each weight's name passes to a quantized layer, which stores it."""
    for name, weight in zip(experts.weight_names(module), weights, strict=True):
        dense: Any = module._parameters.pop(name)
        module.add_module(name, QuantizedLinear._of(weight, None).train(module.training))
        vars(module).update(_warpgemm_expert_count=dense.shape[0], _warpgemm_trained=dense.requires_grad)


@torch.inference_mode(False)
@torch.no_grad()
def unpack_experts(module: nn.Module) -> None:
    """Gives a module that `pack_experts` has changed new, dense weights."""
    if not experts.is_packed(module):
        return
    trains = vars(module).pop("_warpgemm_trained")
    for name in experts.weight_names(module):
        dense = experts.dense_weight(module, name)
        delattr(module, name)
        module.register_parameter(name, nn.Parameter(dense, trains))
    del vars(module)["_warpgemm_expert_count"]


def orient_adapter(module: Any) -> None:  # noqa: ANN401
    """If peft wrapped a packed `Conv1D`, it took it for an `nn.Linear`, and would merge into it the wrong way round."""
    if "fan_in_fan_out" in vars(module) and "base_layer" in module._modules and is_conv1d(module.get_base_layer()):
        module.fan_in_fan_out = True
