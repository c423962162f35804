"""Grouped products and mixtures of experts: thin typed wrappers on the ops in `torch.ops.warpgemm`."""

from collections.abc import Callable

import torch
from torch import Tensor

from warpgemm._linear.activations import Activation, activation_name
from warpgemm._linear.functional import check_plain
from warpgemm._runtime import modes

_grouped_linear: Callable[..., Tensor] = torch.ops.warpgemm.grouped_linear.default
_moe: Callable[..., Tensor] = torch.ops.warpgemm.moe.default


def grouped_linear(
    x: Tensor, weight: Tensor, offsets: Tensor, bias: Tensor | None = None, *, activation: Activation = None
) -> Tensor:
    """Computes `activation(rows @ weight[g].T + bias[g])` for each group `g` of consecutive rows, in one kernel.

    Args:
        x: `[rows, in_features]`.
        weight: `[groups, out_features, in_features]`.
        offsets: `[groups]`, int32 on x's device: where each group ends. Groups may be empty or of any size. An offset
            that falls, or passes the last row, is read as the nearest that does not. The rows after the last group
            give zeros.
        bias: `[groups, out_features]`, or None.
        activation: As for `linear`.
    """
    check_plain("grouped_linear", x, weight, offsets, bias)
    name = activation_name(activation, "grouped_linear")
    return _grouped_linear(x, weight, offsets, bias, activation=name, **modes.keywords)


def moe(
    x: Tensor,
    expert_index: Tensor,
    expert_weight: Tensor,
    gate_weight: Tensor,
    up_weight: Tensor | None,
    down_weight: Tensor,
    *,
    activation: Activation = "silu",
) -> Tensor:
    """For each token, the weighted sum of its chosen experts' `down(activation(gate(x)) * up(x))`.

    It keeps only x and the pre-activations for backward, and gives the same bits on every run.

    Args:
        x: `[tokens, in_features]`.
        expert_index: `[tokens, k]`, int64 or int32. An index that is no expert's contributes nothing.
        expert_weight: `[tokens, k]`, of any float dtype.
        gate_weight: `[experts, hidden_features, in_features]`.
        up_weight: Of the same shape. If it is None, `gate_weight` has twice the rows: each expert's gate, then its up.
        down_weight: `[experts, out_features, hidden_features]`.
        activation: As for `linear`.
    """
    check_plain("moe", x, expert_index, expert_weight, gate_weight, up_weight, down_weight)
    name = activation_name(activation, "moe")
    return _moe(x, expert_index, expert_weight, gate_weight, up_weight, down_weight, activation=name, **modes.keywords)
