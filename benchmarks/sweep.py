"""Times the Hopper kernels, with each split of K and run-time tile: the data that `benchmarks.fit` needs."""

import argparse
import itertools
import json
import sys
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from functools import cache, partial
from pathlib import Path

import torch
from torch import Tensor

from benchmarks.cliffs import LOW_RANK
from benchmarks.measure import call_on_each, sets_to_exceed_l2
from benchmarks.shapes import BANDS, FITTING_SEEDS, draw
from benchmarks.suites import GELU, LAYERS, LONG, ROWS, SWIGLU
from warpgemm import _C
from warpgemm._cli.timing import Work, captured, race
from warpgemm._packed import quantization, sparsity
from warpgemm._packed.weight import SCHEMES

# The number of shapes that are drawn from each band and fitting seed. The last seed only checks the fit.
SHAPES_A_SEED = 60

# Weight gradients of attention's projections over a training batch, whose few tiles must split K.
MANY_ROWS = [(m, n, n) for m in (12000, 40000) for n in (384, 512, 768, 1024, 1280)]

# Only the candidates with the lowest estimates are timed.
CANDIDATES = 16

WITH_BIAS = "weight and bias gradient"

PRODUCTS = ("forward", "input gradient", "weight gradient")
FUSED = ("gelu", "gelu saving", "residual", "gated", "activation_backward", "gated_backward", WITH_BIAS)

# A kernel's index, its cluster and workspace splits of K, and the rows and cluster shape of a run-time tile.
Choice = tuple[int, int, int, int, int, int]


@cache
def _kernel_like(work: str) -> int:
    """The index of a bf16 kernel that does such work."""
    epilogue = {"fp8": "row_scaled", "int8": "row_scaled", "int8_weight": "weight_scaled"}.get(work, "linear")
    wanted = (
        work if work in ("gated", "activation_backward", "gated_backward") else epilogue,
        work if work in ("sparse", "int8_weight", "int4_weight") else "dense",
        {"fp8": "e4m3", "int8": "int8"}.get(work, "bf16"),
        "bf16",
        not work.startswith("weight"),
        not work.endswith(("gradient", "backward")),
    )
    kinds = [(k.epilogue, k.packing, k.dtype, k.results, k.a_is_k_major, k.b_is_k_major) for k in _C._kernels()]
    return kinds.index(wanted)


@dataclass(frozen=True)
class Problem:
    """One product of a layer (M, N, K)."""

    work: str
    m: int
    n: int
    k: int
    is_held_out: bool = False

    def estimates(self, sm_count: int, rates: dict[str, float]) -> dict[Choice, float]:
        """The planner's cycles for each way to run it."""
        m, n, k = self.m, self.n, self.k
        size = {"input": (m, k, n), "weight": (n, k, m)}.get(self.work.split()[0], (m, n, k))
        is_activated = self.work.startswith(("gelu", "gated", "activation"))
        extra_tiles = {"residual": 1, "gelu saving": 1, "activation_backward": 2, "gated_backward": 4}.get(self.work, 0)
        epilogue = is_activated, extra_tiles, self.work == WITH_BIAS
        return _C._estimates(size, _kernel_like(self.work), *epilogue, sm_count, rates)


def _drawn(seed: int) -> Iterator[Problem]:
    """Each shape also serves one fused or packed product, in rotation."""
    others = itertools.cycle([*FUSED, *SCHEMES])
    for band in BANDS:
        for m, n, k in draw(band, SHAPES_A_SEED, seed):
            is_held_out = seed == FITTING_SEEDS[-1]
            works = ["input gradient", "weight gradient"] if band == "backward" else ["forward"]
            yield from (Problem(work, m, n, k, is_held_out) for work in works)
            yield Problem(next(others), m, n, round(k / 128 + 0.25) * 128, is_held_out)  # whole groups of int4


def problems() -> Iterator[Problem]:
    """Shapes drawn from the fitting seeds, and those of the suites that name their shapes."""
    for seed in FITTING_SEEDS:
        yield from _drawn(seed)
    for m, (n, k) in itertools.product([m for rows in ROWS.values() for m in rows], LAYERS):
        yield from (Problem(work, m, n, k) for work in PRODUCTS)
        if m in (16, 64, 512, 8192) and (n, k) in LAYERS[1:4]:
            yield from (Problem(scheme, m, n, k) for scheme in SCHEMES)
    yield from (Problem(work, *size) for size in LOW_RANK for work in PRODUCTS)
    yield from (Problem(work, *size) for size in LONG + GELU + MANY_ROWS for work in ("weight gradient", WITH_BIAS))
    yield from (Problem(work, *size) for size in GELU for work in ("gelu", "gelu saving", "activation_backward"))
    yield from (Problem("residual", m, k, n) for m, n, k in GELU + SWIGLU)
    yield from (Problem(work, *size) for size in SWIGLU for work in ("gated", "gated_backward"))


def _packed_call(problem: Problem) -> tuple[Callable[..., Tensor], list[tuple[int, ...]]]:
    """The values are the noise's bits. Each set of them has metadata of its own, made at its first call."""
    m, n, k, scheme = problem.m, problem.n, problem.k, problem.work
    group = {"sparse": sparsity.WORD_COLUMNS, "int4_weight": 128}.get(scheme, 0)
    values, words = (
        sparsity.stored_shapes(n, k) if scheme == "sparse" else quantization.stored_shapes(scheme, n, k, group)
    )
    dtype = {"sparse": torch.bfloat16, "int4_weight": torch.uint8, "fp8": torch.float8_e4m3fn}.get(scheme, torch.int8)
    word = {"sparse": (torch.uint8, sparsity.FIRST_TWO), "int4_weight": (torch.int32, 0x3C000008)}.get(
        scheme, (torch.float32, 0.01)
    )
    is_scaled = scheme in ("fp8", "int8")
    x_scale = torch.ones(m, 1, device="cuda") if is_scaled else None

    @cache
    def metadata(_: Tensor) -> Tensor:
        return torch.full(words, word[1], dtype=word[0], device="cuda")

    def call(x: Tensor, w: Tensor) -> Tensor:
        weight = (w.view(dtype), metadata(w), SCHEMES.index(scheme), group)
        y: Tensor = torch.ops.warpgemm._packed(
            x.view(dtype) if is_scaled else x, *weight, x_scale, None, None, None, 0, 15, False, -1
        )[0]
        return y

    return call, [(m, k // 2 if is_scaled else k), (n, values[1] * dtype.itemsize // 2)]


def _call(problem: Problem) -> tuple[Callable[..., Tensor], list[tuple[int, ...]]]:
    """The problem as a function, and the shapes of its operands."""
    if problem.work in SCHEMES:
        return _packed_call(problem)
    m, n, k = problem.m, problem.n, problem.k
    ops, gelu, silu, bf16 = torch.ops.warpgemm, 3, 6, 15
    calls: dict[str, tuple[Callable[..., Tensor], list[tuple[int, ...]]]] = {
        "forward": (ops.linear, [(m, k), (n, k)]),
        "input gradient": (ops.gemm, [(m, n), (n, k)]),
        "weight gradient": (lambda dy, x: ops.gemm(dy.T, x), [(m, n), (m, k)]),
        WITH_BIAS: (lambda dy, x: ops._gemm_summing(dy.T, x.T, *[None] * 3, 1, 1, 0, bf16, -1, -1), [(m, n), (m, k)]),
        "gelu": (partial(ops.linear, activation="gelu"), [(m, k), (n, k), (n,)]),
        "gelu saving": (
            lambda x, w, b: ops._gemm_saving(x, w, None, b, None, 1, 1, gelu, bf16, -1, -1),
            [(m, k), (n, k), (n,)],
        ),
        "residual": (ops.linear, [(m, k), (n, k), (n,), (m, n)]),
        "gated": (ops.gated_linear, [(m, k), (n, k), (n, k)]),
        "activation_backward": (
            lambda dy, w, z: ops._hidden_backward(dy, w.T, z, None, gelu, True, -1),
            [(m, k), (k, n), (m, n)],
        ),
        "gated_backward": (
            lambda dy, w, z, u: ops._hidden_backward(dy, w.T, z, u, silu, True, -1),
            [(m, k), (k, n), (m, n), (m, n)],
        ),
    }
    return calls[problem.work]


def operand_sets(shapes: list[tuple[int, ...]], noise: Tensor) -> list[list[Tensor]]:
    """Consecutive views of `noise`, which saves filling new tensors for every problem."""
    sizes = [torch.Size(shape).numel() for shape in shapes]
    count = min(sets_to_exceed_l2(2 * sum(sizes)), 64)
    parts = noise[: count * sum(sizes)].view(count, -1).split(sizes, dim=1)
    return [[part[number].view(shape) for part, shape in zip(parts, shapes, strict=True)] for number in range(count)]


def forced(work: Work, choice: Choice, pool: torch.cuda._POOL_HANDLE) -> Work:
    """A graph of the work on one kernel."""
    _C._force_kernel(*choice)
    try:
        return captured(work, pool)
    finally:
        _C._force_kernel(None)


def measure(problem: Problem, noise: Tensor, sm_count: int) -> list[tuple[str, tuple[int, ...], float]]:
    """The kernel's name, the rest of the Choice, and the microseconds of each candidate."""
    estimates = problem.estimates(sm_count, _C._rates())
    choices = sorted(estimates, key=estimates.__getitem__)[:CANDIDATES]
    function, shapes = _call(problem)
    sets, pool, kernels = operand_sets(shapes, noise), torch.cuda.graph_pool_handle(), _C._kernels()
    seconds = race(
        {str(choice): forced(partial(call_on_each, function, sets), choice, pool) for choice in choices}, rounds=3
    )
    return [(kernels[choice[0]].name, choice[1:], seconds[str(choice)] * 1e6 / len(sets)) for choice in choices]


def main() -> None:
    """What has been measured is written even if the run is interrupted."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sweep", description=__doc__)
    parser.add_argument("out", type=Path, help="the JSON file to write")
    options = parser.parse_args()
    if not torch.cuda.is_available() or torch.cuda.get_device_capability() != (9, 0):
        sys.exit("the sweep needs a Hopper GPU, and none was found")
    try:
        out = options.out.open("w", encoding="utf-8")
    except OSError as error:
        parser.error(f"out: {error}")

    sm_count = torch.cuda.get_device_properties(torch.cuda.current_device()).multi_processor_count
    noise = torch.empty(2**32, device="cuda", dtype=torch.bfloat16).normal_(0, 0.2)
    rows = []
    try:
        for problem in dict.fromkeys(problems()):
            rows.append({**asdict(problem), "timings": measure(problem, noise, sm_count)})
            if torch.cuda.memory_reserved() > torch.cuda.mem_get_info()[1] / 4:
                torch.cuda.empty_cache()  # the allocator cannot do so itself during a capture
    finally:
        with out:
            json.dump({"gpu": torch.cuda.get_device_name(), "sm_count": sm_count, "problems": rows}, out)
        print(f"{len(rows)} problems written to {options.out}")


if __name__ == "__main__":
    main()
