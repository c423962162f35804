"""Times the Hopper kernels on many products: the data that `benchmarks.fit` needs."""

import argparse
import itertools
import json
import sys
from collections.abc import Iterator
from dataclasses import asdict
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from benchmarks.cliffs import LOW_RANK
from benchmarks.shapes import BANDS, FITTING_SEEDS, draw
from benchmarks.suites import GELU, LAYERS, LONG, ROWS, SWIGLU
from warpgemm import _C
from warpgemm._packed import quantization, sparsity
from warpgemm._packed.weight import SCHEMES
from warpgemm._tuning.sweep import WITH_BIAS, Call, Problem, likeliest, measure

# The number of shapes that are drawn from each band and fitting seed. The last seed only checks the fit.
SHAPES_A_SEED = 60

# Weight gradients of attention's projections over a training batch, whose few tiles must split K.
MANY_ROWS = [(m, n, n) for m in (12000, 40000) for n in (384, 512, 768, 1024, 1280)]

# Only the candidates with the lowest estimates are timed.
CANDIDATES = 16

PRODUCTS = ("forward", "input gradient", "weight gradient")
FUSED = ("gelu", "gelu saving", "residual", "gated", "activation_backward", "gated_backward", WITH_BIAS)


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


def _packed_call(problem: Problem) -> Call:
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

    gpu, code = _C._describe_gpu(torch.cuda.current_device())
    assert code is not None
    kernels = _C._kernels()
    noise = torch.empty(2**32, device="cuda", dtype=torch.bfloat16).normal_(0, 0.2)
    rows = []
    try:
        for problem in dict.fromkeys(problems()):
            call = _packed_call(problem) if problem.work in SCHEMES else problem.dense_call()
            timings = measure(call, likeliest(problem, code, CANDIDATES), noise).items()
            rows.append({**asdict(problem), "timings": [(kernels[i].name, rest, time) for (i, *rest), time in timings]})
            if torch.cuda.memory_reserved() > torch.cuda.mem_get_info()[1] / 4:
                torch.cuda.empty_cache()  # the allocator cannot do so itself during a capture
    finally:
        with out:
            json.dump({"gpu": gpu, "code": code, "problems": rows}, out)
        print(f"{len(rows)} problems written to {options.out}")


if __name__ == "__main__":
    main()
