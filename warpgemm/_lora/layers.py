"""Reads the adapters of peft's LoRA layers, and decides whether they can be multiplied inside the layers' kernels."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

from warpgemm._linear.functional import has_subclass
from warpgemm._linear.layers import (
    adapter_names,
    base_of,
    has_adapters,
    is_lora,
    is_plain,
    is_unhooked,
    operands_of,
    weight_of,
)
from warpgemm._linear.modules import Linear
from warpgemm._lora import products as lora
from warpgemm._runtime.parity import product_dtype


def adapters_obstacle(layers: Sequence[Any]) -> str | None:
    """Why the adapters of these plain layers cannot be multiplied inside the layers' own kernels."""
    for layer in layers:
        base = base_of(layer)
        if type(base) not in (Linear, nn.Linear):
            return "the weights are packed or transposed"
        if torch.is_grad_enabled() and (
            base.weight.requires_grad or (base.bias is not None and base.bias.requires_grad)
        ):
            return "the layers' own parameters are trained too"
        if base.bias is not None and base.bias.shape != base.weight.shape[:1]:
            return "a bias broadcasts"
        for name in adapter_names(layer) if layer is not base else ():
            inner, outer = layer.lora_A[name], layer.lora_B[name]
            if type(inner) not in (Linear, nn.Linear) or not is_plain(inner) or inner.bias is not None:
                return "an adapter is hooked or replaced"
            if not product_dtype(inner.weight) == product_dtype(outer.weight) == product_dtype(base.weight):
                return "they keep their float32 precision; under autocast they would be fused"
    return None


def _is_at_work(dropout: Any) -> bool:  # noqa: ANN401
    is_idle = type(dropout) is nn.Identity or (type(dropout) is nn.Dropout and not (dropout.training and dropout.p))
    return not (is_idle and is_unhooked(dropout))


def adapted_layers(layers: Sequence[Any], x: Tensor) -> list[lora.AdaptedLayer] | None:
    """If any has adapters that can be fused. Tracers and forward-mode AD get the adapters as products of their own."""
    if not any(map(has_adapters, layers)) or torch.compiler.is_compiling() or adapters_obstacle(layers):
        return None
    is_traced = torch._C._is_tracing() or torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0
    if is_traced or has_subclass(x) or x.numel() == 0 or product_dtype(x) != product_dtype(weight_of(layers[0])):
        return None

    def adapter(layer: Any, name: str) -> lora.Adapter:  # noqa: ANN401
        dropout = layer.lora_dropout[name]
        weights = layer.lora_A[name].weight, layer.lora_B[name].weight
        return lora.Adapter(*weights, layer.scaling[name], dropout if _is_at_work(dropout) else None)

    return [
        lora.AdaptedLayer(
            *operands_of(layer)[:2], [adapter(layer, name) for name in (adapter_names(layer) if is_lora(layer) else ())]
        )
        for layer in layers
    ]
