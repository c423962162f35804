"""The functions on 8-bit operands: thin typed wrappers on the ops in `torch.ops.warpgemm`."""

from collections.abc import Callable

import torch
from torch import Tensor

from warpgemm._linear.activations import Activation, activation_name
from warpgemm._runtime import modes

_scaled_linear: Callable[..., Tensor] = torch.ops.warpgemm.scaled_linear.default
_quantize_rows: Callable[[Tensor, torch.dtype], tuple[Tensor, Tensor]] = torch.ops.warpgemm.quantize_rows.default


def quantize_rows(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The rows of `x` as int8, float8_e4m3fn or float8_e5m2, and the float32 `[..., 1]` that scales each back.

    A row's largest magnitude becomes 127, 448 or 57344. Neither result has a gradient.
    """
    return _quantize_rows(x, dtype)


def _as_tensor(scale: Tensor | float, like: Tensor) -> Tensor:
    return torch.full((), scale, dtype=torch.float32, device=like.device) if isinstance(scale, (int, float)) else scale


def scaled_linear(
    x: Tensor,
    weight: Tensor,
    x_scale: Tensor | float,
    weight_scale: Tensor | float,
    bias: Tensor | None = None,
    *,
    out_dtype: torch.dtype,
    activation: Activation = None,
    residual: Tensor | None = None,
) -> Tensor:
    """Computes `activation((x * x_scale) @ (weight * weight_scale).T + bias) + residual` in one kernel.

    Args:
        x: `[..., in_features]` of int8, float8_e4m3fn or float8_e5m2.
        weight: `[out_features, in_features]` of int8 beside int8, and else of float8_e4m3fn.
        x_scale: A number, or float32 with one element, or with one for each row: `[..., 1]`.
        weight_scale: The same, or `[out_features, 1]`.
        bias: As for `linear`, of any float dtype; it is rounded to `out_dtype`.
        out_dtype: float16, bfloat16 or float32.
        activation: As for `linear`.
        residual: Broadcasts to the result.
    """
    activation = activation_name(activation, "scaled_linear")
    scales = _as_tensor(x_scale, x), _as_tensor(weight_scale, x)
    return _scaled_linear(
        x, weight, *scales, bias, residual, out_dtype=out_dtype, activation=activation, **modes.keywords
    )
