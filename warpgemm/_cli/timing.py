"""Side-by-side timing, for the demo, `tune` and the benchmarks."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from functools import cache

import torch

Work = Callable[[], object]


@cache
def _side_stream(device: int) -> torch.cuda.Stream:
    """Always the same one, since the allocator keeps freed memory apart for each."""
    return torch.cuda.Stream(device)


def captured(work: Work, pool: torch.cuda._POOL_HANDLE | None = None) -> Work:
    """`work` as a CUDA graph, so that replaying it costs the host next to nothing. Graphs may share a memory `pool`."""
    graph, side = torch.cuda.CUDAGraph(), _side_stream(torch.cuda.current_device())
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        work()  # loads kernels, and lets libraries set themselves up, outside the capture
        graph.capture_begin(pool)  # `torch.cuda.graph` would empty the allocator's cache each time, which is slow
        work()
        graph.capture_end()
    torch.cuda.current_stream().wait_stream(side)
    return graph.replay


def sets_to_exceed_l2(operand_bytes: int) -> int:
    """How many sets of operands are together four times L2."""
    l2_bytes: int = torch.cuda.get_device_properties(torch.cuda.current_device()).L2_cache_size
    return 1 + max(1, 4 * l2_bytes // operand_bytes)


def call_on_each(function: Callable[..., object], sets: Sequence[Sequence[torch.Tensor]]) -> None:
    """One round of a contender's work."""
    for operands in sets:
        function(*operands)


def peak_mib(work: Work) -> float:
    """The most that it allocates at once on the GPU."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    work()
    return (torch.cuda.max_memory_allocated() - before) / 2**20


def _gpu_seconds(work: Work) -> float:
    start, stop = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    work()  # the GPU is busy, and at this contender's clock, when the timed run begins
    start.record()
    work()
    stop.record()
    stop.synchronize()
    return float(start.elapsed_time(stop)) / 1e3


def _cpu_seconds(work: Work) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def race(contenders: Mapping[str, Work], *, on_gpu: bool = True, rounds: int = 9) -> dict[str, float]:
    """The median seconds of each. They take turns, in rotating order, since a GPU's clock follows its heat."""
    measure = _gpu_seconds if on_gpu else _cpu_seconds
    names = list(contenders)
    times: dict[str, list[float]] = {name: [] for name in names}
    for turn in range(rounds + 1):
        first = turn % len(names)
        for name in names[first:] + names[:first]:
            times[name].append(measure(contenders[name]))
    return {name: statistics.median(seconds[1:]) for name, seconds in times.items()}  # the first round warms up
