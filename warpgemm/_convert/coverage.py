"""Finds the matrix products of a model that do not go through our ops, whatever the device and the dtype."""

import inspect
from typing import Any

import torch
from torch import nn
from torch.nn.utils import parametrize

from warpgemm._convert.fusion.scans import Codes, codes_of, multiplies_matrices, only_reads_weight, reads_a_weight
from warpgemm._convert.subclasses import original_class, original_function
from warpgemm._convert.wrappers import calls_its_classes_forward
from warpgemm._linear.functional import has_subclass
from warpgemm._linear.layers import is_conv1d, is_layer
from warpgemm._linear.modules import FusedLinear, Linear
from warpgemm._packed.modules import PackedLinear

# ruff: noqa: ANN401 - modules of other libraries

NOT_CHOSEN = "convert has not been called on it, or the filter refused it"
OWN_FORWARD = "it has a forward of its own, which does not call ours"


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
        return OWN_FORWARD
    weight = layer._parameters.get("weight")  # reading a parametrized one would compute it
    if weight is not None and not is_distributed(weight) and (has_subclass(weight) or weight.layout != torch.strided):
        return "its weight is a sparse tensor or a tensor subclass, which F.linear multiplies"
    return None


def _code_of(module: nn.Module, with_helpers: bool = False) -> Codes:
    """Its `forward` and the methods that this names. `with_helpers` adds its base classes' and global functions."""
    kinds = type(module).__mro__ if with_helpers else [type(module)]
    forwards = [original_function(inspect.getattr_static(kind, "forward", None)) for kind in kinds]
    names = {name for code in codes_of(forwards) for name in code.co_names if not hasattr(nn.Module, name)}
    return codes_of([*forwards, *(inspect.getattr_static(type(module), name, None) for name in names)], with_helpers)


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
    return has_builtin_products(module) or multiplies_matrices(_code_of(module))


def has_builtin_products(module: nn.Module) -> bool:
    """Whether it is one of PyTorch's modules that multiply by their weights inside one large op."""
    return isinstance(module, (nn.MultiheadAttention, nn.RNNBase, nn.RNNCellBase))


def may_multiply_by_a_weight(module: nn.Module) -> bool:
    """Whether its code has a product and can reach a weight. Only running it shows whether the two meet."""
    if is_linear_layer(module) or type(module).__module__.startswith(("warpgemm", "peft.")):
        return False
    code = _code_of(module, with_helpers=True)
    containers = [one for one in module.children() if isinstance(one, (nn.ParameterList, nn.ParameterDict))]
    containers += [module.parametrizations] if parametrize.is_parametrized(module) else []  # type: ignore[list-item]
    own = [*module.parameters(recurse=False), *(one for container in containers for one in container.parameters())]
    return multiplies_matrices(code) and (reads_a_weight(code) or any(one.dim() >= 2 for one in own))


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
