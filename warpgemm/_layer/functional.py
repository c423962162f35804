"""The norms and attention's input layers: thin typed wrappers on the ops in `torch.ops.warpgemm`."""

from collections.abc import Callable

import torch
from torch import Tensor

from warpgemm._linear.functional import check_plain
from warpgemm._runtime import modes

_add_rms_norm: Callable[..., tuple[Tensor, Tensor]] = torch.ops.warpgemm.add_rms_norm.default
_add_layer_norm: Callable[..., tuple[Tensor, Tensor]] = torch.ops.warpgemm.add_layer_norm.default
_qkv_linear: Callable[..., tuple[Tensor, Tensor, Tensor]] = torch.ops.warpgemm.qkv_linear.default


def add_rms_norm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None = None,
    *,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    out_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns the RMSNorm of `x + residual` over its last dimension, and that sum, in one kernel.

    Without a residual, the second result holds `x`. Use it for the residual connection that goes round the norm, and
    the backward pass adds the two gradients in the norm's own kernel.

    Args:
        x: `[..., features]`, of real floats.
        residual: Of real floats that broadcast to `x`, or None.
        weight: `[features]`, of any float dtype. The normalised values are multiplied by `weight_offset + weight`.
        eps: Added to the mean square.
        weight_offset: 1 for Gemma's norm. Without a weight it has no effect.
        out_dtype: Of the first result; by default the sum's. Autocast does not change it.
    """
    check_plain("add_rms_norm", x, residual, weight)
    return _add_rms_norm(x, residual, weight, eps=eps, weight_offset=weight_offset, out_dtype=out_dtype)


def add_layer_norm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    eps: float = 1e-5,
    weight_offset: float = 0.0,
    out_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """As `add_rms_norm`, for LayerNorm: it subtracts each row's mean first, and adds `bias` last."""
    check_plain("add_layer_norm", x, residual, weight, bias)
    return _add_layer_norm(x, residual, weight, bias, eps=eps, weight_offset=weight_offset, out_dtype=out_dtype)


def qkv_linear(
    x: Tensor,
    q_weight: Tensor,
    k_weight: Tensor,
    v_weight: Tensor,
    q_bias: Tensor | None = None,
    k_bias: Tensor | None = None,
    v_bias: Tensor | None = None,
    *,
    head_dim: int | None = None,
    q_norm_weight: Tensor | None = None,
    k_norm_weight: Tensor | None = None,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    interleaved: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns attention's queries, keys and values from one kernel, with the heads' norms and the rotary embedding.

    Args:
        x: `[..., in_features]`.
        q_weight: `[q_features, in_features]`. The three weights are never repacked.
        k_weight: `[k_features, in_features]`.
        v_weight: `[v_features, in_features]`.
        q_bias: `[q_features]`.
        k_bias: `[k_features]`.
        v_bias: `[v_features]`.
        head_dim: Divides each result into `[..., heads, head_dim]`. The norms and the rotation need it.
        q_norm_weight: `[head_dim]`, for an RMSNorm of each head of the queries, before the rotation.
        k_norm_weight: The same for the keys. Give both, or neither.
        cos: `[..., rotated]`, broadcast over x's leading dimensions. A head's first `rotated` columns become
            `head * cos + turned * sin`, where `turned` has `(-b, a)` in the place of each pair `(a, b)`.
        sin: Like `cos`.
        eps: Of the norms, as for `add_rms_norm`.
        weight_offset: Likewise.
        interleaved: Whether a pair is two adjacent columns. Otherwise they are `rotated / 2` apart, as in Llama.
    """
    tensors = (x, q_weight, k_weight, v_weight, q_bias, k_bias, v_bias, q_norm_weight, k_norm_weight, cos, sin)
    check_plain("qkv_linear", *tensors)
    return _qkv_linear(
        *tensors, head_dim=head_dim, eps=eps, weight_offset=weight_offset, interleaved=interleaved, **modes.keywords
    )
