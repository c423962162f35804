"""The part of `convert` and `revert` that makes a model's layers sparse or quantized, in place."""

import contextlib
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from warpgemm._convert.subclasses import original_class, without
from warpgemm._convert.wrappers import calls_its_classes_forward, set_class
from warpgemm._experts import modules as experts
from warpgemm._linear.layers import base_of, is_conv1d, weight_of
from warpgemm._packed import quantization, sparsity
from warpgemm._packed.modules import PackedLinear, QuantizedLinear, SparseLinear
from warpgemm._packed.weight import PackedWeight


@dataclass(frozen=True)
class Packing:
    """What is to be done to each weight."""

    scheme: str
    group: int = 0

    @classmethod
    def asked_by(cls, quantize: object, sparse: object, group_size: object, function: str) -> "Packing | None":
        """From the arguments of `convert` or `from_pretrained`, whose name is `function`."""
        if not isinstance(sparse, bool):
            raise TypeError(f"warpgemm.{function}: sparse must be True or False, not {sparse!r}")
        if quantize is None:
            return cls("sparse") if sparse else None
        if sparse:
            raise ValueError(
                f"warpgemm.{function}: a layer is sparse or quantized, not both; pass one of sparse and quantize"
            )
        return cls(str(quantize), quantization.group_of(quantize, group_size, function))

    def of_layer(self, model: nn.Module, layer: nn.Module) -> "Packing":
        """Every error of a language model's output layer reaches the logits, so four bits are too few for it."""
        output = getattr(model, "get_output_embeddings", None) if self.scheme == "int4_weight" else None
        return Packing("int8_weight") if output is not None and base_of(output()) is layer else self

    def pack(self, weight: Tensor) -> PackedWeight:
        """Of a matrix."""
        if self.scheme == "sparse":
            return sparsity.compress(weight)
        return quantization.quantized(weight, self.scheme, self.group, "convert")

    def pack_experts(self, weights: Tensor) -> PackedWeight:
        """Each expert is quantized by itself, since the rounding looks at whole columns."""
        if weights.is_meta or self.scheme != "int4_weight":
            return self.pack(weights.flatten(0, 1))
        return quantization.stacked([self.pack(weight) for weight in weights])


def adapter_modules(wrapper: nn.Module) -> Iterator[nn.Module]:
    """The modules of its adapters, if it is one of peft's wrappers."""
    for name in getattr(wrapper, "adapter_layer_names", ()):
        if isinstance(adapter := getattr(wrapper, name, None), nn.Module):
            yield from adapter.modules()


def reasons_to_stay_dense(model: nn.Module) -> dict[nn.Module, str]:
    """For the modules whose weight packing would untie, or take away from its training."""
    owners = Counter(parameter for module in model.modules() for parameter in module.parameters(recurse=False))
    reasons = {}
    for module in model.modules():
        if any(owners[parameter] > 1 for name, parameter in module.named_parameters(recurse=False) if name == "weight"):
            reasons[module] = "its weight is tied to another module's"
        reasons.update(dict.fromkeys(adapter_modules(module), "it is part of an adapter"))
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
def packed_weights(model: nn.Module, layers: Iterable[nn.Module], packing: Packing) -> dict[nn.Module, PackedWeight]:
    """Changes nothing, and raises for the first layer that cannot be packed."""
    names, stay = {module: name or "the model" for name, module in model.named_modules()}, reasons_to_stay_dense(model)
    weights = {}
    for layer in layers:
        if layer in stay:
            continue
        with _naming(names[layer]):
            _plain_weight(layer, "weight")
            weights[layer] = packing.of_layer(model, layer).pack(weight_of(layer))
    return weights


@torch.inference_mode(False)
def pack(layer: Any, weight: PackedWeight, is_in_16_bit_model: bool, asked: Packing | None) -> None:  # noqa: ANN401
    """Turns a dense layer into a sparse or quantized one that holds `weight`. It keeps its bias and hooks."""
    kind = original_class(layer) if vars(layer).pop("_only_where_level", None) is None else nn.Linear
    trains = layer._parameters.pop("weight").requires_grad
    set_class(layer, SparseLinear if weight._scheme == "sparse" else QuantizedLinear)
    layer._hold(weight, trains)
    vars(layer).update(_packed_from=(kind, trains), _widens=is_in_16_bit_model and weight.dtype == torch.float32)
    if asked is not None and asked.scheme != weight._scheme:
        layer._also_loads = asked.scheme, asked.group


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
    layer._buffers.pop("weight_order", None)
    vars(layer).pop("_also_loads", None)
    set_class(layer, without(type(layer), own, kind))
    bias = layer._parameters.pop("bias")  # so that the state dict has its old order
    layer._parameters.update(
        weight=nn.Parameter(dense if issubclass(kind, nn.Linear) else dense.T.contiguous(), trains), bias=bias
    )


def why_experts_stay_dense(module: nn.Module, scheme: str) -> str | None:
    """In a model whose layers get that scheme."""
    if scheme == "sparse":
        return "experts cannot be sparse"
    return None if experts.has_usual_form(module) else "only plain gated experts without biases are packed"


@torch.inference_mode(False)
@torch.no_grad()
def packed_experts(
    model: nn.Module, modules: Iterable[nn.Module], packing: Packing
) -> dict[nn.Module, list[PackedWeight]]:
    """As `packed_weights`. Each weight becomes one matrix, with the rows of one expert after another."""
    names, weights = {module: name or "the model" for name, module in model.named_modules()}, {}
    for module in modules:
        if experts.is_packed(module) or why_experts_stay_dense(module, packing.scheme):
            continue
        with _naming(names[module]):
            weights[module] = [
                packing.pack_experts(_plain_weight(module, name)) for name in experts.weight_names(module)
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
