"""Runs a feed-forward block on plain layers, with the op that suits their weights and adapters."""

import operator
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from warpgemm._layer.norms import is_ordinary
from warpgemm._linear.functional import activate, has_subclass
from warpgemm._linear.layers import (
    Operands,
    has_adapters,
    operands_of,
    weight_of,
)
from warpgemm._lora import products as lora
from warpgemm._lora.layers import adapted_layers
from warpgemm._mlp.functional import gated_linear, gated_mlp, mlp
from warpgemm._packed import fused
from warpgemm._packed.weight import PackedWeight
from warpgemm._runtime.parity import product_dtype

# The ways to write a residual's sum. They differ where it broadcasts, promotes, or has another layout.
ADDITIONS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "y + r": operator.add,
    "r + y": lambda y, residual: residual + y,
    "y += r": operator.iadd,
}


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


def _quantized_gate_and_up(
    x: Tensor, first: Operands, second: Operands | None, gate_half: int | None
) -> tuple[Tensor, Tensor] | None:
    """Both products, if they are those of quantized layers without adapters."""
    if not fused.is_quantized(first.weight) or first.update is not None or not is_ordinary(x):
        return None
    if gate_half is not None and first.weight.shape[0] % 2 == 0:
        halves = first.apply(x, None).chunk(2, -1)
        return halves[gate_half], halves[1 - gate_half]
    if second is None or second.update is not None or second.weight.shape != first.weight.shape:
        return None
    weights = first.weight, second.weight
    if not fused.are_alike(weights):
        return first.apply(x, None), second.apply(x, None)
    gates, ups = fused.linears(x, weights, (first.bias, second.bias), may_be_views=True)
    return gates, ups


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
    if gate_half is None and (has_adapters(gate) or (up and has_adapters(up)) or (down and has_adapters(down))):
        layers = [layer for layer in (gate, up, down) if layer is not None]
        if (result := _adapted_feed_forward(x, layers, down is not None, residual, activation)) is not None:
            return result
    first, second = operands_of(gate, x), None if up is None else operands_of(up, x)
    if (products := _quantized_gate_and_up(x, first, second, gate_half)) is not None:
        if down is not None and not has_adapters(down) and fused.is_quantized((last := operands_of(down)).weight):
            return fused.gated_down(*products, activation, last.weight, last.bias, residual)
        hidden = fused.gate(*products, activation)
        return hidden if down is None else operands_of(down, hidden).apply(hidden, None, residual)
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
        weight, bias, _ = operands_of(down)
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
