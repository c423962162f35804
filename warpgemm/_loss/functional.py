"""The functions of an output layer with its loss: thin typed wrappers on the ops in `torch.ops.warpgemm`."""

from collections.abc import Callable
from typing import Literal, overload

import torch
from torch import Tensor

from warpgemm._linear.functional import has_subclass
from warpgemm._runtime import modes

_cross_entropy: Callable[..., Tensor] = torch.ops.warpgemm.linear_cross_entropy.default
_log_probs: Callable[..., tuple[Tensor, Tensor]] = torch.ops.warpgemm.linear_log_probs.default


def _check_plain(function: str, **tensors: Tensor | None) -> None:
    for name, tensor in tensors.items():
        if has_subclass(tensor):
            raise TypeError(
                f"warpgemm.{function}: {name} is a {type(tensor).__name__}, but must be a plain, dense tensor. "
                "Use warpgemm.linear and F.cross_entropy for it"
            )


def _check_numbers(function: str, **numbers: object) -> None:
    """An op would take a tensor's value, which waits for the GPU and drops the tensor's gradient."""
    for name, number in numbers.items():
        if isinstance(number, Tensor):
            raise TypeError(
                f"warpgemm.{function}: {name} must be a Python number, not a tensor. To learn a scale, multiply x by it"
            )


def linear_cross_entropy(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    logit_scale: float = 1.0,
    z_loss: float = 0.0,
) -> Tensor:
    """Computes `F.cross_entropy(x @ weight.T + bias, target)` differentiably, without ever holding all the logits.

    The loss is float32, or float64 if the inputs are. A target that is neither a word nor `ignore_index` makes it NaN.

    Args:
        x: `[..., width]`, a row for each token.
        weight: `[vocabulary, width]`, of the dtype of `x`.
        target: `[...]`, each token's word, in an integer dtype.
        bias: `[vocabulary]`.
        ignore_index: Tokens with this target add nothing to the loss, and do not count in the mean.
        reduction: "mean", "sum", or "none" for a loss of the shape of `target`.
        label_smoothing: The share of each target's probability that is spread over the whole vocabulary.
        softcap: Replaces the scaled logits by `softcap * tanh(logits / softcap)`.
        logit_scale: Multiplies the logits, bias included.
        z_loss: Adds this times the square of its logits' `logsumexp` to each token's loss.
    """
    _check_plain("linear_cross_entropy", x=x, weight=weight, target=target, bias=bias)
    numbers = {"label_smoothing": label_smoothing, "softcap": softcap, "logit_scale": logit_scale, "z_loss": z_loss}
    _check_numbers("linear_cross_entropy", **numbers)
    return _cross_entropy(
        x, weight, target, bias, ignore_index=ignore_index, reduction=reduction, **numbers, **modes.keywords
    )


@overload
def linear_log_probs(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    *,
    temperature: float = 1.0,
    softcap: float | None = None,
    entropy: Literal[False] = False,
) -> Tensor: ...


@overload
def linear_log_probs(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    *,
    temperature: float = 1.0,
    softcap: float | None = None,
    entropy: Literal[True],
) -> tuple[Tensor, Tensor]: ...


def linear_log_probs(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    *,
    temperature: float = 1.0,
    softcap: float | None = None,
    entropy: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Computes each token's `log_softmax(x @ weight.T + bias)[target]` differentiably, without holding all the logits.

    The tensors are as for `linear_cross_entropy`, but no target is ignored: one that is not a word gives NaN.

    Args:
        x: `[..., width]`.
        weight: `[vocabulary, width]`.
        target: `[...]`, which is also the shape of the results.
        bias: `[vocabulary]`.
        temperature: Divides the logits, after the cap.
        softcap: Replaces the logits by `softcap * tanh(logits / softcap)`.
        entropy: Whether to return the entropy of each token's distribution too, as a second result.
    """
    _check_plain("linear_log_probs", x=x, weight=weight, target=target, bias=bias)
    _check_numbers("linear_log_probs", temperature=temperature, softcap=softcap)
    results = _log_probs(
        x, weight, target, bias, temperature=temperature, softcap=softcap, entropy=entropy, **modes.keywords
    )
    return results if entropy else results[0]
