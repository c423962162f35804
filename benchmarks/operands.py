"""Cuts a case's operands from one pool of normal noise, which saves allocating and filling each of them."""

import math
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from benchmarks.suites import Case

POOL_BYTES = 2**30
ALIGNMENT_BYTES = 256  # cuBLAS chooses its kernel by the operands' alignment, up to this much


@lru_cache(maxsize=1)
def _pool(dtype: torch.dtype, device: str) -> Tensor:
    return torch.randn(POOL_BYTES // dtype.itemsize, dtype=dtype, device=device)


def _noise(elements: int, dtype: torch.dtype, device: str) -> Tensor:
    """Standard normal values, which must not be written to. A case too large for the pool gets noise of its own."""
    if elements * dtype.itemsize > POOL_BYTES:
        return torch.randn(elements, dtype=dtype, device=device)
    return _pool(dtype, device)[:elements]


def operand_sets(case: Case, count: int, device: str = "cuda") -> list[list[Any]]:
    """`count` sets of contiguous operands, no two of which overlap."""
    step = ALIGNMENT_BYTES // case.dtype.itemsize
    lengths = [count * step * math.ceil(math.prod(shape) / step) for shape, _ in case.operands]
    blocks = _noise(sum(lengths), case.dtype, device).split(lengths)
    columns = []
    for block, (shape, deviation) in zip(blocks, case.operands, strict=True):
        scaled = block if deviation == 1 else block * deviation  # the power drawn, and so the clock, follows the data
        views = scaled.view(count, -1)[:, : math.prod(shape)].view(count, *shape).unbind()
        # Neither autograd nor torch.compile should see the pool as an operand's base.
        columns.append([view.clone().requires_grad_() if case.with_grad else view.detach() for view in views])
    return [case.prepare(*operands) if case.prepare else list(operands) for operands in zip(*columns, strict=True)]
