"""The suites whose shapes are drawn at random from a seed."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import cycle

import torch.nn.functional as F

import warpgemm as wg
from benchmarks.shapes import BANDS, draw
from benchmarks.suites import GELU, SWIGLU, Case, Function, Size, products, train

COUNT = 200
SLOW_COUNTS = {"sustained": 3, "random_train": 12}  # a shape of these takes seconds, to run or to compile
BORROWED_BANDS = {"after_pytorch": "middle_rows", "sustained": "many_rows", "random_train": "many_rows"}


def _after_pytorch(product: Function) -> Function:
    """PyTorch's kernels do not trigger programmatic dependent launch, so the product cannot overlap the one before."""
    return lambda x, weight: product(x.neg(), weight)


def _training(row_counts: list[int]) -> Iterator[Case]:
    """Cycles through the twelve cases of suite train: six blocks, with each of two residuals."""
    blocks = [(size, adds_input) for adds_input in (True, False) for size in GELU + SWIGLU]
    for m, (size, adds_input) in zip(row_counts, cycle(blocks)):
        yield replace(train((m, size[1], size[2]), size in SWIGLU, adds_input), suite="random_train")


def _cases(suite: str, sizes: list[Size], autotune: bool) -> Iterator[Case]:
    if suite == "random_train":
        yield from _training([m for m, _, _ in sizes])
        return
    for size in sizes:
        forward, *gradients = products(suite, size, autotune and suite in BANDS)
        if suite == "backward":
            yield from gradients
        elif suite == "after_pytorch":
            yield replace(forward, ours=_after_pytorch(wg.linear), peers={"cuBLAS": _after_pytorch(F.linear)})
        else:
            yield replace(forward, is_sustained=suite == "sustained")


def cases(suite: str, seed: int, count: int | None = None, autotune: bool = False) -> Iterator[Case]:
    """Of one of `DRAWN_NAMES`, on `count` shapes or else on the suite's default number."""
    count = SLOW_COUNTS.get(suite, COUNT) if count is None else count
    sizes = draw(BORROWED_BANDS.get(suite, suite), count, seed)
    return (replace(case, seed=seed) for case in _cases(suite, sizes, autotune))
