"""Runs a feed-forward block on modules: `nn.Linear`, GPT-2's `Conv1D`, our packed layers, and LoRA around any.

A fused block reads its layers' parameters without calling the layers, which would pass over a hook, a parametrization
or sharding. So it asks `is_plain` at each call.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn.modules import module as torch_module

from warpgemm._convert.subclasses import original_class, own_class
from warpgemm._linear.functional import activate, gemm, has_subclass, linear
from warpgemm._linear.modules import Linear
from warpgemm._lora import products as lora
from warpgemm._mlp.functional import gated_linear, gated_mlp, mlp
from warpgemm._packed.modules import QuantizedLinear, SparseLinear
from warpgemm._packed.weight import PackedWeight
from warpgemm._runtime import modes
from warpgemm._runtime.parity import product_dtype

# The ways to write a residual's sum. They differ where it broadcasts, promotes, or has another layout.
ADDITIONS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "y + r": operator.add,
    "r + y": lambda y, residual: residual + y,
    "y += r": operator.iadd,
}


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
    )


# transformers and peft are optional, so their classes are known by their full names.
def is_conv1d(module: object) -> bool:
    """Whether it is transformers' layer with a transposed weight."""
    kind = original_class(module)
    return kind.__name__ == "Conv1D" and kind.__module__ == "transformers.pytorch_utils"


def _is_lora(module: object) -> bool:
    return type(module).__name__ == "Linear" and type(module).__module__ == "peft.tuners.lora.layer"


def _is_bare(module: object) -> bool:
    if type(module) in (Linear, nn.Linear, SparseLinear, QuantizedLinear):
        return True
    return is_conv1d(module) and own_class(module) is original_class(module)


def base_of(layer: Any) -> Any:  # noqa: ANN401
    """The layer inside its LoRA wrapper, if it has one."""
    return layer.base_layer if _is_lora(layer) else layer


def is_layer(module: object) -> bool:
    """Whether it is of a class that a block can fuse."""
    return _is_bare(base_of(module))


def _adapters(wrapper: Any) -> list[str]:  # noqa: ANN401
    is_off = wrapper.disable_adapters or wrapper.merged
    return [] if is_off else [name for name in wrapper.active_adapters if name in wrapper.lora_A]


def has_adapters(layer: nn.Module) -> bool:
    """Whether it is a LoRA wrapper whose adapters are at work."""
    return _is_lora(layer) and bool(_adapters(layer))


def _is_plain_lora(wrapper: Any) -> bool:  # noqa: ANN401
    if not hasattr(wrapper, "lora_variant") or (
        wrapper.disable_adapters and wrapper.merged
    ):  # an old peft; about to unmerge
        return False
    dtype = wrapper.base_layer.weight.dtype
    for name in _adapters(wrapper):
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
    for name in _adapters(wrapper):
        inner = wrapper.lora_A[name]
        narrow = inner(wrapper.lora_dropout[name](wrapper._cast_input_dtype(x, inner.weight.dtype)))
        update = wrapper.lora_B[name](narrow * wrapper.scaling[name])  # scaled where it has the fewest elements
        total = update if total is None else total + update
    return total


def weight_of(layer: nn.Module) -> Tensor:
    """As `[out_features, in_features]`."""
    if type(layer) is Linear:
        return layer.weight
    base = base_of(layer)
    weight: Tensor = base.weight
    return weight.mT if is_conv1d(base) else weight


def operands_of(layer: nn.Module, x: Tensor | None = None) -> Operands:
    """With the input, they include the adapters' output."""
    base = base_of(layer)
    return Operands(weight_of(base), base.bias, None if base is layer or x is None else _update(layer, x))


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
        for name in _adapters(layer) if layer is not base else ():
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
            *operands_of(layer)[:2], [adapter(layer, name) for name in (_adapters(layer) if _is_lora(layer) else ())]
        )
        for layer in layers
    ]


def _adapted_feed_forward(
    x: Tensor, layers: list[nn.Module], has_down: bool, residual: Tensor | None, activation: str | None
) -> Tensor | None:
    adapted = adapted_layers(layers, x)
    if adapted is None or (len(layers) - has_down == 2 and adapted[0].weight.shape != adapted[1].weight.shape):
        return None
    if len(layers) == 1 and activation is None:
        return lora.linears(x, adapted, residual)[0] if _is_like_result(residual, x, adapted[0].weight) else None
    down = adapted.pop() if has_down else None
    if residual is None or (down and _is_like_result(residual, x, down.weight)):
        return lora.feed_forward(x, adapted, activation, down, residual)
    return lora.feed_forward(x, adapted, activation, down, None) + residual


def _is_like_result(residual: Any, x: Tensor, weight: Tensor) -> bool:  # noqa: ANN401
    return residual is None or (
        isinstance(residual, Tensor)
        and not (residual.is_nested or has_subclass(x, residual))
        and residual.shape == (*x.shape[:-1], weight.shape[0])
        and (residual.dtype, residual.device) == (product_dtype(weight), x.device)
        and residual.is_contiguous()
    )


def feed_forward(
    x: Tensor,
    gate: nn.Module,
    up: nn.Module | None,
    down: nn.Module | None,
    residual: Tensor | None,
    activation: str | None,
    gate_half: int | None = None,
) -> Tensor:
    """Computes `down(activation(gate(x)) * up(x)) + residual` on plain layers, leaving out what is None.

    With `gate_half`, `gate` holds both layers, and that half is the gate. A gate without `down` takes no residual.
    """
    if gate_half is None and (type(gate) is not Linear or _is_lora(up) or _is_lora(down)):
        layers = [layer for layer in (gate, up, down) if layer is not None]
        if (result := _adapted_feed_forward(x, layers, down is not None, residual, activation)) is not None:
            return result
    first, second = operands_of(gate, x), None if up is None else operands_of(up, x)
    if gate_half is not None and isinstance(first.weight, PackedWeight):  # whose rows cannot be divided
        halves = first.apply(x, None).chunk(2, -1)
        hidden = activate(halves[gate_half], activation) * halves[1 - gate_half]
        return hidden if down is None else operands_of(down, hidden).apply(hidden, None, residual)
    if gate_half is not None:
        first, second = first.halves(gate_half)
    if second is None and down is None:
        return first.apply(x, activation, residual)

    is_fused = first.update is None and (
        second is None or (second.update is None and second.weight.shape == first.weight.shape)
    )
    if is_fused and down is not None and not has_adapters(down):
        weight, bias = weight_of(down), base_of(down).bias
        if second is None:
            return mlp(x, first.weight, weight, first.bias, bias, activation=activation, residual=residual)
        parameters = (first.weight, second.weight, weight, first.bias, second.bias, bias)
        return gated_mlp(x, *parameters, activation=activation, residual=residual)

    if second is None:
        hidden = first.apply(x, activation)
    elif is_fused:
        hidden = gated_linear(x, first.weight, second.weight, first.bias, second.bias, activation=activation)
    else:
        hidden = first.apply(x, activation) * second.apply(x, None)
    return hidden if down is None else operands_of(down, hidden).apply(hidden, None, residual)


def feed_forward_adding(
    x: Tensor,
    gate: nn.Module,
    up: nn.Module | None,
    down: nn.Module | None,
    residual: Any,  # noqa: ANN401
    activation: str | None,
    gate_half: int | None,
    addition: str,
) -> Tensor:
    """`feed_forward` for a residual that may be anything. Unless it is just like the result, it is added afterwards."""
    if residual is not None and _is_like_result(residual, x, weight_of(gate if down is None else down)):
        return feed_forward(x, gate, up, down, residual, activation, gate_half)
    return ADDITIONS[addition](feed_forward(x, gate, up, down, None, activation, gate_half), residual)
