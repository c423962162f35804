"""The modules of a feed-forward block.

A block decides at each call, and calls its layers one by one unless all are plain.
"""

import torch
from torch import Tensor, nn

from warpgemm._linear.activations import Activation, activation_name
from warpgemm._linear.functional import activate
from warpgemm._linear.layers import has_global_hooks, is_plain
from warpgemm._linear.modules import Linear
from warpgemm._mlp.layers import feed_forward
from warpgemm._packed.modules import PackedLinear
from warpgemm._runtime import modes


def _check_can_call_layers(block: nn.Module) -> None:
    if modes.is_batch_invariant():
        for name, layer in block.named_modules():
            if isinstance(layer, nn.Linear) and not isinstance(layer, (Linear, PackedLinear)):
                raise ValueError(
                    f"warpgemm: batch_invariant() cannot be kept for {name}, since F.linear would multiply; "
                    "convert the block first"
                )


def _with_residual(y: Tensor, residual: Tensor | None) -> Tensor:
    return y if residual is None else y + residual


class MLP(nn.Module):
    """`fc2(activation(fc1(x))) + residual`, fused forward and backward. `out_features` defaults to `in_features`."""

    def __init__(
        self,
        in_features: int,
        hidden_features: int,
        out_features: int | None = None,
        bias: bool = True,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        *,
        activation: Activation = "gelu",
    ) -> None:
        super().__init__()
        self.activation = activation_name(activation, "MLP")
        self.fc1 = Linear(in_features, hidden_features, bias, device, dtype)
        self.fc2 = Linear(hidden_features, in_features if out_features is None else out_features, bias, device, dtype)

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """Computes `fc2(activation(fc1(x))) + residual`."""
        fc1, fc2 = self.fc1, self.fc2
        if has_global_hooks() or not (is_plain(fc1) and is_plain(fc2)):
            _check_can_call_layers(self)
            return _with_residual(fc2(activate(fc1(x), self.activation)), residual)
        return feed_forward(x, fc1, None, fc2, residual, self.activation)

    def extra_repr(self) -> str:
        """What the layers do not show."""
        return f"activation={self.activation!r}"


class GatedMLP(nn.Module):
    """`down_proj(activation(gate_proj(x)) * up_proj(x)) + residual`, fused forward and backward: Llama's block."""

    def __init__(
        self,
        in_features: int,
        hidden_features: int,
        out_features: int | None = None,
        bias: bool = False,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        *,
        activation: Activation = "silu",
    ) -> None:
        super().__init__()
        self.activation = activation_name(activation, "GatedMLP")
        self.gate_proj = Linear(in_features, hidden_features, bias, device, dtype)
        self.up_proj = Linear(in_features, hidden_features, bias, device, dtype)
        out_features = in_features if out_features is None else out_features
        self.down_proj = Linear(hidden_features, out_features, bias, device, dtype)

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """Computes `down_proj(activation(gate_proj(x)) * up_proj(x)) + residual`."""
        gate, up, down = self.gate_proj, self.up_proj, self.down_proj
        if has_global_hooks() or not (is_plain(gate) and is_plain(up) and is_plain(down)):
            _check_can_call_layers(self)
            return _with_residual(down(activate(gate(x), self.activation) * up(x)), residual)
        return feed_forward(x, gate, up, down, residual, self.activation)

    def extra_repr(self) -> str:
        """What the layers do not show."""
        return f"activation={self.activation!r}"
