"""The functions of a feed-forward block: thin typed wrappers on the ops in `torch.ops.warpgemm`."""

from collections.abc import Callable

import torch
from torch import Tensor

from warpgemm._linear.activations import Activation, activation_name
from warpgemm._linear.functional import has_subclass, linear
from warpgemm._runtime import modes

_gated_linear: Callable[..., Tensor] = torch.ops.warpgemm.gated_linear.default
_mlp: Callable[..., Tensor] = torch.ops.warpgemm.mlp.default
_gated_mlp: Callable[..., Tensor] = torch.ops.warpgemm.gated_mlp.default


def gated_linear(
    x: Tensor,
    gate_weight: Tensor,
    up_weight: Tensor,
    gate_bias: Tensor | None = None,
    up_bias: Tensor | None = None,
    *,
    activation: Activation = "silu",
) -> Tensor:
    """Computes `activation(x @ gate_weight.T + gate_bias) * (x @ up_weight.T + up_bias)` in one kernel.

    The weights have one shape, and are never repacked: two parameters, or the halves of one. The arguments are as for
    `linear`.
    """
    if type(activation) is not str:
        activation = activation_name(activation, "gated_linear")
    if has_subclass(x, gate_weight, up_weight, gate_bias, up_bias):
        if up_weight.shape != gate_weight.shape:
            raise ValueError(
                f"warpgemm.gated_linear: up_weight has shape {list(up_weight.shape)}, "
                f"but gate_weight has {list(gate_weight.shape)}"
            )
        return linear(x, gate_weight, gate_bias, activation=activation) * linear(x, up_weight, up_bias)
    return _gated_linear(x, gate_weight, up_weight, gate_bias, up_bias, activation=activation, **modes.keywords)


def mlp(
    x: Tensor,
    w1: Tensor,
    w2: Tensor,
    b1: Tensor | None = None,
    b2: Tensor | None = None,
    *,
    activation: Activation = "gelu",
    residual: Tensor | None = None,
) -> Tensor:
    """Computes `activation(x @ w1.T + b1) @ w2.T + b2 + residual` in two kernels.

    Beside its input and weights, it keeps only the activation's argument for backward. The arguments are as for
    `linear`.
    """
    if type(activation) is not str:
        activation = activation_name(activation, "mlp")
    if has_subclass(x, w1, w2, b1, b2, residual):
        return linear(linear(x, w1, b1, activation=activation), w2, b2, residual=residual)
    return _mlp(x, w1, w2, b1, b2, residual, activation=activation, **modes.keywords)


def gated_mlp(
    x: Tensor,
    gate_weight: Tensor,
    up_weight: Tensor,
    down_weight: Tensor,
    gate_bias: Tensor | None = None,
    up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    *,
    activation: Activation = "silu",
    residual: Tensor | None = None,
) -> Tensor:
    """Computes `gated_linear(x, ...) @ down_weight.T + down_bias + residual` in two kernels: Llama's block.

    Beside its input and weights, it keeps only the gate's and the up projection's pre-activations for backward.
    """
    if type(activation) is not str:
        activation = activation_name(activation, "gated_mlp")
    tensors = (x, gate_weight, up_weight, down_weight, gate_bias, up_bias, down_bias, residual)
    if has_subclass(*tensors):
        hidden = gated_linear(x, gate_weight, up_weight, gate_bias, up_bias, activation=activation)
        return linear(hidden, down_weight, down_bias, residual=residual)
    return _gated_mlp(*tensors, activation=activation, **modes.keywords)
