"""The layers that a fused block can multiply by: `nn.Linear`, GPT-2's `Conv1D`, our packed layers, and LoRA around any.

A fused block reads its layers' parameters without calling the layers, which would pass over a hook, a parametrization
or sharding. So it asks `is_plain` at each call.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from warpgemm._convert.subclasses import original_class, own_class
from warpgemm._linear.functional import gemm, has_subclass, linear
from warpgemm._linear.modules import Linear
from warpgemm._packed.modules import QuantizedLinear, SparseLinear
from warpgemm._packed.weight import PackedWeight
from warpgemm._runtime import modes
from warpgemm._runtime.parity import product_dtype


def has_global_hooks() -> bool:
    """Whether every module's call is being watched."""
    return bool(
        len(torch_module._global_forward_pre_hooks) > modes.own_hooks
        or len(torch_module._global_forward_hooks) > modes.own_hooks
        or torch_module._global_backward_pre_hooks
        or torch_module._global_backward_hooks
    )


def is_unhooked(module: nn.Module) -> bool:
    """Whether calling it only runs its class's `forward`."""
    return not (
        module._forward_pre_hooks
        or module._forward_hooks
        or module._backward_pre_hooks
        or module._backward_hooks
        or "forward" in module.__dict__
        or module._compiled_call_impl is not None
    )


# transformers and peft are optional, so their classes are known by their full names.
def is_conv1d(module: object) -> bool:
    """Whether it is transformers' layer with a transposed weight."""
    kind = original_class(module)
    return kind.__name__ == "Conv1D" and kind.__module__ == "transformers.pytorch_utils"


def is_lora(module: object) -> bool:
    """Whether it is peft's wrapper of a layer."""
    return type(module).__name__ == "Linear" and type(module).__module__ == "peft.tuners.lora.layer"


def _is_bare(module: object) -> bool:
    if type(module) in (Linear, nn.Linear, SparseLinear, QuantizedLinear):
        return True
    return is_conv1d(module) and own_class(module) is original_class(module)


def base_of(layer: Any) -> Any:  # noqa: ANN401
    """The layer inside its LoRA wrapper, if it has one."""
    return layer.base_layer if is_lora(layer) else layer


def is_layer(module: object) -> bool:
    """Whether it is of a class that a block can fuse."""
    return _is_bare(base_of(module))


def holds_layer(module: nn.Module, depth: int) -> bool:
    """Whether a layer lies at most that many generations below it."""
    return depth > 0 and any(is_layer(child) or holds_layer(child, depth - 1) for child in module.children())


def adapter_names(wrapper: Any) -> list[str]:  # noqa: ANN401
    """Of those that are at work."""
    is_off = wrapper.disable_adapters or wrapper.merged
    return [] if is_off else [name for name in wrapper.active_adapters if name in wrapper.lora_A]


def has_adapters(layer: nn.Module) -> bool:
    """Whether it is a LoRA wrapper whose adapters are at work."""
    return type(layer) is not Linear and is_lora(layer) and bool(adapter_names(layer))


def _is_plain_lora(wrapper: Any) -> bool:  # noqa: ANN401
    # An old peft has no variants. A merged layer whose adapters are disabled unmerges them at its next call.
    if not hasattr(wrapper, "lora_variant") or (wrapper.disable_adapters and wrapper.merged):
        return False
    dtype = wrapper.base_layer.weight.dtype
    for name in adapter_names(wrapper):
        outer = wrapper.lora_B[name]
        if name in wrapper.lora_variant or not is_plain(outer) or outer.bias is not None:
            return False
        if outer.weight.dtype != dtype and not (outer.weight.dtype == torch.float32 and dtype.itemsize == 2):
            return False
    return True


def is_plain(layer: Any) -> bool:  # noqa: ANN401
    """Whether `feed_forward` computes all that a call of this layer would."""
    if type(layer) is Linear and type(layer._parameters.get("weight")) is nn.Parameter:  # the usual case, quickly
        return is_unhooked(layer)
    if type(layer) is QuantizedLinear:
        return is_unhooked(layer)
    if _is_bare(layer):
        return is_unhooked(layer) and (isinstance(weight := layer.weight, PackedWeight) or not has_subclass(weight))
    return is_layer(layer) and is_unhooked(layer) and is_plain(layer.base_layer) and _is_plain_lora(layer)


class Operands(NamedTuple):
    """Of a layer."""

    weight: Tensor
    bias: Tensor | None
    update: Tensor | None = None  # the adapters' output

    def halves(self, first: int) -> tuple["Operands", "Operands"]:
        """Of a layer that holds two, beginning with that one."""
        weights = self.weight.chunk(2)
        biases = (None, None) if self.bias is None else self.bias.chunk(2)
        updates = (None, None) if self.update is None else self.update.chunk(2, -1)
        halves = [Operands(*parts) for parts in zip(weights, biases, updates, strict=True)]
        return halves[first], halves[1 - first]

    def apply(self, x: Tensor, activation: str | None, residual: Tensor | None = None) -> Tensor:
        """The layer's result."""
        if self.update is None:
            return linear(x, self.weight, self.bias, activation=activation, residual=residual)
        if isinstance(self.weight, PackedWeight):
            addend = self.update if self.bias is None else self.update + self.bias
            y = linear(x, self.weight, addend.to(product_dtype(x)), activation=activation)
        else:
            y = gemm(x, self.weight.mT, self.update, bias=self.bias, activation=activation)
        return y if residual is None else y + residual


def _update(wrapper: Any, x: Tensor) -> Tensor | None:  # noqa: ANN401
    total = None
    for name in adapter_names(wrapper):
        inner = wrapper.lora_A[name]
        narrow = inner(wrapper.lora_dropout[name](wrapper._cast_input_dtype(x, inner.weight.dtype)))
        update = wrapper.lora_B[name](narrow * wrapper.scaling[name])  # scaled where it has the fewest elements
        total = update if total is None else total + update
    return total


def weight_of(layer: nn.Module) -> Tensor:
    """As `[out_features, in_features]`."""
    if type(layer) is Linear and (own := layer._parameters.get("weight")) is not None:
        return own
    base: Any = layer if type(layer) is QuantizedLinear else base_of(layer)
    weight: Tensor = base.weight
    return weight.mT if is_conv1d(base) else weight


def operands_of(layer: nn.Module, x: Tensor | None = None) -> Operands:
    """With the input, they include the adapters' output."""
    if type(layer) is Linear and "weight" in (parameters := layer._parameters) and "bias" in parameters:
        return Operands(parameters["weight"], parameters["bias"])  # type: ignore[arg-type]  # the usual case, quickly
    if type(layer) is QuantizedLinear:
        return Operands(layer.weight, layer.bias)  # type: ignore[arg-type]
    base = base_of(layer)
    return Operands(weight_of(base), base.bias, None if base is layer or x is None else _update(layer, x))
