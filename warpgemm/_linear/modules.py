"""The modules of one layer."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from warpgemm._linear.activations import Activation, activation_name
from warpgemm._linear.functional import is_exporting_to_onnx, linear
from warpgemm._runtime import modes
from warpgemm._runtime.native import call_layer
from warpgemm._runtime.parity import costs_speed


class Linear(nn.Linear):
    """`nn.Linear` on warpgemm's kernels: the same constructor, parameters and meaning."""

    # Set on an instance by `convert`, which must never cost speed. A layer that the user names always uses our ops,
    # and so does any layer under a mode.
    _only_where_level = False

    def forward(self, input: Tensor) -> Tensor:
        """Computes `input @ weight.T + bias`."""
        # TorchScript skips a block only under this very test.
        if not torch.jit.is_scripting():  # noqa: SIM102
            if type(self) is Linear and not is_dynamo_compiling():
                y = call_layer(input, self._parameters, self._only_where_level)  # all that follows, for plain tensors
                if y is not None:
                    return y
        weight = self.weight
        if not torch.jit.is_scripting():
            # Another library may have kept this method, and call it after `revert` has changed the class.
            is_ours = isinstance(self, Linear) and not is_exporting_to_onnx()
            if is_ours and (modes.keywords or not (self._only_where_level and costs_speed(weight))):
                return linear(input, weight, self.bias)
        return F.linear(input, weight, self.bias)


class FusedLinear(nn.Module):
    """`activation(x @ weight.T + bias) + residual` in one kernel, with the parameters of an `nn.Linear`.

    It is deliberately not an `nn.Linear`: an adapter such as LoRA would add its term after the activation.
    """

    weight: nn.Parameter
    bias: nn.Parameter | None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        *,
        activation: Activation = None,
    ) -> None:
        super().__init__()
        self.in_features = in_features
        self.out_features = out_features
        self.activation = activation_name(activation, "FusedLinear")
        self.weight = nn.Parameter(torch.empty(out_features, in_features, device=device, dtype=dtype))
        self.register_parameter(
            "bias", nn.Parameter(torch.empty(out_features, device=device, dtype=dtype)) if bias else None
        )
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Initialises as `nn.Linear` does, drawing the same random numbers."""
        nn.Linear.reset_parameters(self)  # type: ignore[arg-type]

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """Computes `activation(x @ weight.T + bias) + residual`."""
        return linear(x, self.weight, self.bias, activation=self.activation, residual=residual)

    def extra_repr(self) -> str:
        """The constructor's arguments."""
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, bias={self.bias is not None}, "
            f"activation={self.activation!r}"
        )
