"""Makes selective activation checkpointing, and the compiler's memory budget, treat our ops as matrix products."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch._functorch.config
from torch import Tensor
from torch.utils import checkpoint
from torch.utils.checkpoint import CheckpointPolicy

from warpgemm._runtime.native import PRODUCTS

# ruff: noqa: ANN401 - an op's arguments may be anything

_SAVING = (True, CheckpointPolicy.MUST_SAVE, CheckpointPolicy.PREFER_SAVE)


def has_memory_budget() -> bool:
    """Whether the compiler is to save only a share of the activations.

    The budget is a share of what would be saved without it. A fused block saves half as much to begin with, so the same
    share would cost it products that the original never recomputes. Blocks then stay unfused.
    """
    budget: float = torch._functorch.config.activation_memory_budget
    return budget < 1


def _as_aten(x: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Any, ...]:
    """The op and the arguments that a policy would see for `F.linear`."""
    sizes = (math.prod(x.shape[:-1]), x.shape[-1]), (x.shape[-1], weight.shape[-2])
    with torch.utils._python_dispatch._disable_current_modes():
        operands = [torch.empty(size, dtype=x.dtype, device="meta") for size in sizes]
    if weight.dim() > 2:
        return torch.ops.aten.bmm.default, *operands
    return (torch.ops.aten.mm.default, *operands) if bias is None else (torch.ops.aten.addmm.default, bias, *operands)


def _counting_as_products(policy: Callable[..., Any]) -> Callable[..., Any]:
    """A policy that saves our op if `policy` saves it, or saves one of the ATen products that it stands for."""

    def extended(context: Any, op: Any, *args: Any, **kwargs: Any) -> Any:
        own = policy(context, op, *args, **kwargs)
        if own in _SAVING:
            return own
        operands = [(args[a], args[b], None if bias is None else args[bias]) for a, b, bias, _ in PRODUCTS[op]]
        answers = [policy(context, *_as_aten(a, b, bias)) for a, b, bias in operands if b is not None]
        return next((answer for answer in answers if answer in _SAVING), own)

    return extended


def _dispatch(mode: Any, op: Any, types: Any, args: Any, kwargs: Any) -> Any:
    if (policy := getattr(mode, "policy_fn", None)) is None:  # torch 2.16 does not ask again while it recomputes
        return mode.__torch_dispatch__(op, types, args, kwargs)
    mode.policy_fn = _counting_as_products(policy)
    try:
        return mode.__torch_dispatch__(op, types, args, kwargs)
    finally:
        mode.policy_fn = policy


for _op in PRODUCTS:
    for _mode in (checkpoint._CachingTorchDispatchMode, checkpoint._CachedTorchDispatchMode):
        torch.library.register_torch_dispatch(_op, _mode, _dispatch)

# Without this, the memory budget takes every op outside ATen to cost nothing, and recomputes it before anything else.
torch._functorch.config.is_non_builtin_to_include = True
