"""Times the kernels that could run a product, with each split of K and run-time tile: the data for a fit."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial

import torch
from torch import Tensor

from warpgemm import _C
from warpgemm._cli.timing import Work, call_on_each, captured, race, sets_to_exceed_l2
from warpgemm._runtime.native import activation_code

WITH_BIAS = "weight and bias gradient"

# A kernel's index, its cluster and workspace splits of K, and the rows and cluster shape of a run-time tile.
Choice = tuple[int, int, int, int, int, int]
# A GPU's SMs and shared memory, the compute capability of the code that it runs, and whether that is PTX.
Code = tuple[int, int, int, bool]
# A function, and the shapes of its operands.
Call = tuple[Callable[..., object], list[tuple[int, ...]]]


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

    def estimates(self, code: Code, rates: dict[str, float]) -> dict[Choice, float]:
        """The planner's cycles for each way to run it."""
        m, n, k = self.m, self.n, self.k
        size = {"input": (m, k, n), "weight": (n, k, m)}.get(self.work.split()[0], (m, n, k))
        is_activated = self.work.startswith(("gelu", "gated", "activation"))
        extra_tiles = {"residual": 1, "gelu saving": 1, "activation_backward": 2, "gated_backward": 4}.get(self.work, 0)
        epilogue = is_activated, extra_tiles, self.work == WITH_BIAS
        return _C._estimates(size, _kernel_like(self.work), *epilogue, code, rates)

    def dense_call(self) -> Call:
        """Unless the work is a packed scheme's. Those that sum or save take only bf16."""
        m, n, k = self.m, self.n, self.k
        ops, gelu, silu, bf16 = torch.ops.warpgemm, activation_code("gelu"), activation_code("silu"), 15
        calls: dict[str, Call] = {
            "forward": (ops.linear, [(m, k), (n, k)]),
            "input gradient": (ops.gemm, [(m, n), (n, k)]),
            "weight gradient": (lambda dy, x: ops.gemm(dy.T, x), [(m, n), (m, k)]),
            WITH_BIAS: (
                lambda dy, x: ops._gemm_summing(dy.T, x.T, *[None] * 3, 1, 1, 0, bf16, -1, -1),
                [(m, n), (m, k)],
            ),
            "gelu": (partial(ops.linear, activation="gelu"), [(m, k), (n, k), (n,)]),
            "gelu saving": (
                lambda x, w, b: ops._gemm_saving(x, w, None, b, None, 1, 1, gelu, bf16, -1, -1),
                [(m, k), (n, k), (n,)],
            ),
            "residual": (ops.linear, [(m, k), (n, k), (n,), (m, n)]),
            "gated": (ops.gated_linear, [(m, k), (n, k), (n, k)]),
            "activation_backward": (
                lambda dy, w, z: ops._hidden_backward(dy, w.T, z, None, gelu, True, *_C._mode_codes()),
                [(m, k), (k, n), (m, n)],
            ),
            "gated_backward": (
                lambda dy, w, z, u: ops._hidden_backward(dy, w.T, z, u, silu, True, *_C._mode_codes()),
                [(m, k), (k, n), (m, n), (m, n)],
            ),
        }
        return calls[self.work]


def on_enough_operands(call: Call, noise: Tensor) -> tuple[Work, int]:
    """The call on enough sets of operands to exceed L2, and their number. They are consecutive views of `noise`."""
    function, shapes = call
    sizes = [torch.Size(shape).numel() for shape in shapes]
    count = min(sets_to_exceed_l2(noise.itemsize * sum(sizes)), 64, len(noise) // sum(sizes))
    parts = noise[: count * sum(sizes)].view(count, -1).split(sizes, dim=1)
    sets = [[part[number].view(shape) for part, shape in zip(parts, shapes, strict=True)] for number in range(count)]
    return partial(call_on_each, function, sets), count


def _forced(work: Work, choice: Choice, pool: torch.cuda._POOL_HANDLE) -> Work:
    """A graph of the work on one kernel."""
    _C._force_kernel(*choice)
    try:
        return captured(work, pool)
    finally:
        _C._force_kernel(None)


def likeliest(problem: Problem, code: Code, count: int) -> list[Choice]:
    """The ways with the lowest estimates."""
    estimates = problem.estimates(code, _C._rates())
    return sorted(estimates, key=estimates.__getitem__)[:count]


def measure(call: Call, choices: Sequence[Choice], noise: Tensor) -> dict[Choice, float]:
    """The microseconds of each."""
    (work, count), pool = on_enough_operands(call, noise), torch.cuda.graph_pool_handle()
    seconds = race({str(choice): _forced(work, choice, pool) for choice in choices}, rounds=3)
    return {choice: seconds[str(choice)] * 1e6 / count for choice in choices}
