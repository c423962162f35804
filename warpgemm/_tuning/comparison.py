"""Times our products beside PyTorch's with our passes around them, for each kind of product."""

import bisect
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from statistics import geometric_mean

import torch
from torch import Tensor

import warpgemm as wg
from warpgemm import _C
from warpgemm._cli.timing import Work, captured, race
from warpgemm._tuning.sweep import Problem, on_enough_operands

ROWS = (1, 12, 24, 64, 100, 256, 400, 1024, 1500, 4096, 8192)
LAYERS = ((2304, 768), (1024, 3072), (8192, 2048), (4096, 4096))  # as (N, K)

# The kinds that are decided for each band of rows, with the works that stand for them.
BANDED = {
    "forward": ("forward",),
    "input gradient": ("input gradient",),
    "weight gradient": ("weight gradient",),
    "fused forward": ("gelu", "gated"),
    "fused backward": ("activation_backward", "gated_backward"),
}

_WORST = 0.9  # the lowest ratio that a kind may have on one shape, and still win


def is_win(ratios: list[float]) -> bool:
    """Each ratio is PyTorch's time over ours."""
    return geometric_mean(ratios) >= 1 and min(ratios) >= _WORST


@dataclass(frozen=True)
class Comparison:
    """One work of a kind. Without a band, it stands for all of them."""

    kind: str
    band: int | None
    work: Work
    is_captured: bool = True

    def ratio(self) -> float:
        """The current profile must give every product to our kernels."""

        def on_atens() -> None:
            with wg.use_aten_products():
                self.work()

        pool = torch.cuda.graph_pool_handle()
        works = {"ours": self.work, "ATen's": on_atens}
        seconds = race({name: captured(w, pool) if self.is_captured else w for name, w in works.items()}, rounds=5)
        return seconds["ATen's"] / seconds["ours"]


def _leaves(noise: Tensor, *shapes: tuple[int, ...]) -> list[Tensor]:
    return [noise[: torch.Size(shape).numel()].view(shape).requires_grad_() for shape in shapes]


def _loss_step(noise: Tensor, tokens: int, width: int, words: int) -> None:
    x, weight = _leaves(noise, (tokens, width), (words, width))
    wg.linear_cross_entropy(x, weight, torch.arange(tokens, device=x.device)).backward()


def _experts_step(noise: Tensor, index: Tensor, experts: int, width: int, hidden: int) -> None:
    shapes = (len(index), width), tuple(index.shape), (experts, 2 * hidden, width), (experts, width, hidden)
    x, factors, first, down = _leaves(noise, *shapes)
    wg.moe(x, index, factors, first, None, down).backward(x.detach())


def comparisons(noise: Tensor) -> Iterator[Comparison]:
    """`noise` is a long 16-bit vector, from which all the operands come."""
    for (kind, works), rows, (number, layer) in itertools.product(BANDED.items(), ROWS, enumerate(LAYERS)):
        work, _ = on_enough_operands(Problem(works[number % len(works)], rows, *layer).dense_call(), noise)
        yield Comparison(kind, bisect.bisect_left(_C._BAND_ROWS, rows), work)
    yield Comparison("loss", None, partial(_loss_step, noise, 8192, 2048, 32000), is_captured=False)
    for tokens in (16, 8192):
        index = torch.rand(tokens, 32, device=noise.device).topk(4).indices
        yield Comparison("experts", None, partial(_experts_step, noise, index, 32, 2048, 768), is_captured=False)
    for dtype, name in itertools.product((torch.float32, torch.float64), ("forward", "weight gradient")):
        work, _ = on_enough_operands(Problem(name, 2048, 1024, 1024).dense_call(), noise[: 2**23].to(dtype))
        yield Comparison("wide types", None, work)
