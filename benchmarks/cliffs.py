"""The suites that look for performance cliffs: thin shapes, and one layer at every row count."""

from collections.abc import Iterator
from dataclasses import replace

import torch

import warpgemm as wg
from benchmarks.suites import Case, Size, products

# Both of a LoRA adapter's layers, the first of which is also a router's shape.
LOW_RANK = [(8192, n, k) for rank in (8, 16, 32, 64) for n, k in ((rank, 4096), (4096, rank))]
FORWARD = [(8192, 1, 4096), (10**6, 64, 64), (1, 4096, 4100)]
WITH_BIAS = [(10**6, 1, 64), (8, 8, 10**6)]
WEIGHT_GRADIENTS = [(65536, 16, 4096), (65536, 128, 128), (10**6, 100, 100)]
BATCHES = {1024: (64, 64, 64), 10_000: (4, 4, 4)}  # the size of each product, by the number of products

LAYER = (4096, 4096)  # (N, K) of suite rows
MOST_ROWS = 2400
ROUNDS = 5  # nine would nearly double the suite's time, and neighbouring row counts show the noise anyway


def _with_bias(size: Size) -> Case:
    forward = next(products("thin", size))
    return replace(forward, work="forward with bias", operands=(*forward.operands, ((size[1],), 1.0)))


def _batched(batch: int, size: Size) -> Case:
    m, n, k = size
    operands = (((batch, m, k), 1.0), ((batch, k, n), k**-0.5))
    return Case("thin", f"batch of {batch}", size, operands, wg.gemm, {"cuBLAS": torch.bmm})


def cases(suite: str) -> Iterator[Case]:
    """Of one of `CLIFF_NAMES`."""
    if suite == "rows":
        yield from (replace(next(products(suite, (m, *LAYER))), rounds=ROUNDS) for m in range(1, MOST_ROWS + 1))
    else:
        yield from (case for size in LOW_RANK for case in products(suite, size))
        yield from (next(products(suite, size)) for size in FORWARD)
        yield from (_with_bias(size) for size in WITH_BIAS)
        yield from (list(products(suite, size))[-1] for size in WEIGHT_GRADIENTS)
        yield from (_batched(batch, size) for batch, size in BATCHES.items())
