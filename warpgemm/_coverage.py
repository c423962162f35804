"""Finds the matrix products of a model that do not go through our ops, whatever the device and the dtype."""

import inspect
from typing import Any

import torch
from torch import nn

from warpgemm._functional import has_subclass
from warpgemm._fusion.bytecode import multiplies_matrices, only_reads_weight
from warpgemm._layers import is_conv1d, is_layer
from warpgemm._modules import FusedLinear, Linear
from warpgemm._packed_modules import PackedLinear
from warpgemm._subclasses import original_class, original_function
from warpgemm._wrappers import calls_its_classes_forward

# ruff: noqa: ANN401 - modules of other libraries

NOT_CHOSEN = "convert has not been called on it, or the filter refused it"


def is_linear_layer(module: nn.Module) -> bool:
    """Of any subclass."""
    return isinstance(module, (nn.Linear, FusedLinear)) or is_conv1d(module)


def is_converted(layer: nn.Module) -> bool:
    """As against one that was built as a layer of ours, or left alone."""
    if is_conv1d(layer):
        return original_class(layer) is not type(layer)
    return isinstance(layer, nn.Linear) and ("_only_where_level" in vars(layer) or "_packed_from" in vars(layer))


def is_distributed(weight: object) -> bool:
    """Whether it is a DTensor."""
    return torch.distributed.is_available() and type(weight) is torch.distributed.tensor.DTensor


def layer_fault(layer: Any) -> str | None:
    """Why a call of this linear layer does not reach our ops."""
    if not (isinstance(layer, (Linear, PackedLinear, FusedLinear)) or is_converted(layer)):
        if is_layer(layer):
            return NOT_CHOSEN
        return f"{type(layer).__name__} is a subclass of nn.Linear, and keeps its own behaviour"
    if not calls_its_classes_forward(layer):
        return "it has a forward of its own, which does not call ours"
    weight = layer._parameters.get("weight")  # reading a parametrized one would compute it
    if weight is not None and not is_distributed(weight) and (has_subclass(weight) or weight.layout != torch.strided):
        return "its weight is a sparse tensor or a tensor subclass, which F.linear multiplies"
    return None


def _code_of(module: nn.Module) -> list[Any]:
    """Its `forward`, and the methods that this names."""
    kind = type(module)
    forward = inspect.unwrap(original_function(inspect.getattr_static(kind, "forward")))
    names = getattr(getattr(forward, "__code__", None), "co_names", ())
    return [forward, *(inspect.getattr_static(kind, name, None) for name in names if not hasattr(nn.Module, name))]


def bypassed_layers(module: nn.Module) -> list[nn.Module]:
    """The children whose weights its own code multiplies by, without calling them."""
    if isinstance(module, nn.MultiheadAttention):
        return [module.out_proj]
    layers = [(name, child) for name, child in module.named_children() if isinstance(child, nn.Linear)]
    code = _code_of(module) if layers else []
    return [child for name, child in layers if only_reads_weight(code, name)] if multiplies_matrices(code) else []


def multiplies_own_weights(module: nn.Module) -> bool:
    """Whether it is no linear layer, but multiplies by a parameter of its own, as routers and experts do."""
    if is_linear_layer(module) or not any(weight.dim() >= 2 for weight in module.parameters(recurse=False)):
        return False
    is_known = isinstance(module, (nn.MultiheadAttention, nn.RNNBase, nn.RNNCellBase))
    return is_known or multiplies_matrices(_code_of(module))


def has_fast_path(module: Any) -> bool:
    """Whether it is an encoder layer that PyTorch will run as one op of its own, when no gradient is recorded."""
    if not isinstance(module, nn.TransformerEncoderLayer) or module.training:
        return False
    attention, parts = module.self_attn, list(module.modules())
    return bool(
        original_class(module).forward is nn.TransformerEncoderLayer.forward  # type: ignore[attr-defined]
        and torch.backends.mha.get_fastpath_enabled()
        and not torch.is_autocast_enabled()
        and attention.batch_first
        and attention.in_proj_bias is not None
        and attention.num_heads % 2 == 0
        and module.activation_relu_or_gelu
        and module.norm1.eps == module.norm2.eps
        and not any(part._forward_hooks or part._forward_pre_hooks or isinstance(part, PackedLinear) for part in parts)
    )
