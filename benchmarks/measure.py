"""Checks and times one case."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from benchmarks.operands import operand_sets
from benchmarks.suites import Case, Function, Size
from warpgemm._cli.timing import Work, call_on_each, captured, peak_mib, race, sets_to_exceed_l2

HOST_CALLS = 200  # few enough that the launch queue never fills and blocks the host
CHECKED_ROWS = 512
MOST_WRITTEN_PER_READ = 8  # a case that writes more bytes than this for each that it reads gets fewer operand sets
SUSTAINED_SECONDS = 1.0  # a contender runs this long to reach the power limit, and then as long again to be timed


@dataclass
class Result:
    """Microseconds a call for each contender, ours under "warpgemm"."""

    suite: str
    work: str
    size: Size | str  # or a model's name
    microseconds: dict[str, float]
    ratio: float
    peak_mib: dict[str, float] = field(default_factory=dict)  # beyond the operands
    rivals: tuple[str, ...] = ()
    seed: int | None = None  # that the size was drawn from


def _results(function: Function, operands: Sequence[Tensor]) -> list[Tensor]:
    results = function(*operands)
    return [result.detach() for result in (results if isinstance(results, tuple) else [results])]


def check(case: Case, contenders: dict[str, Function], operands: Sequence[Tensor]) -> None:
    """Compares each contender with the first peer on the same operands in fp64.

    Contenders always compute the whole result. If the case has a `row_axis`, only evenly spaced rows of a tall result
    are compared, the first and the last among them.
    """
    tolerance = 1e-3 if case.allows_tf32 else torch.finfo(case.dtype).eps * (2 if case.dtype.itemsize == 2 else 64)
    first, *others = operands[: len(case.operands)]
    rows: Tensor | slice = slice(None)
    if case.row_axis is not None and (height := first.size(case.row_axis)) > CHECKED_ROWS:
        rows = torch.arange(CHECKED_ROWS, device=first.device) * (height - 1) // (CHECKED_ROWS - 1)
        first = first.index_select(case.row_axis, rows)
    exact = _results(next(iter(case.peers.values())), [operand.double() for operand in (first, *others)])
    for name, function in contenders.items():
        if name not in case.inexact:
            for result, want in zip(_results(function, operands), exact, strict=True):
                error = float((result[rows].double() - want).norm() / want.norm())
                if not error < tolerance:
                    raise RuntimeError(f"{name} is wrong at {case.size}, {case.work}: relative error {error:.1e}")


def set_count(case: Case, operands: Sequence[Tensor]) -> int:
    """Enough sets that the operands come from DRAM, unless they are tiny beside the result.

    Results do not count in full, since every call of a graph writes to the same buffer. But a weight gradient over one
    row would need tens of thousands of sets, and its time is that of writing the result, wherever the operands are.
    """
    read_bytes = sum(operand.nbytes for operand in operands[: len(case.operands)]) // case.shrinks
    written_bytes = sum(result.nbytes for result in _results(case.ours, operands))
    return sets_to_exceed_l2(max(read_bytes, written_bytes // MOST_WRITTEN_PER_READ))


def _mean_seconds(work: Work, duration_seconds: float) -> float:
    """The GPU's time for `work`, repeated without a pause for that long."""
    start = last = torch.cuda.Event(enable_timing=True)
    start.record()
    repeats, deadline = 0, time.perf_counter() + duration_seconds
    while not repeats or time.perf_counter() < deadline:
        previous, last = last, torch.cuda.Event(enable_timing=True)
        work()
        last.record()
        previous.synchronize()  # the host stays one repeat ahead, so the GPU neither idles nor runs past the deadline
        repeats += 1
    last.synchronize()
    return float(start.elapsed_time(last)) / 1e3 / repeats


def _sustained(contenders: dict[str, Work]) -> dict[str, float]:
    """The seconds of each at the power limit. Ours runs last, when the card is hottest."""
    seconds = dict.fromkeys(contenders, 0.0)
    for name, work in reversed(contenders.items()):
        _mean_seconds(work, SUSTAINED_SECONDS)
        seconds[name] = _mean_seconds(work, SUSTAINED_SECONDS)
    return seconds


def _graph_seconds(case: Case, contenders: dict[str, Work]) -> dict[str, float]:
    """The graphs share one memory pool, which is released with them on return."""
    if torch.cuda.memory_reserved() > torch.cuda.get_device_properties(torch.cuda.current_device()).total_memory / 4:
        torch.cuda.empty_cache()  # frees earlier cases' pools too; the allocator cannot do so itself during a capture
    pool = torch.cuda.graph_pool_handle()
    graphs = {name: captured(work, pool) for name, work in contenders.items()}
    return _sustained(graphs) if case.is_sustained else race(graphs, rounds=case.rounds)


def measure(case: Case) -> Result:
    """GPU time comes from graph replays over operands that together are four times L2; host time from eager calls."""
    torch.backends.cuda.matmul.allow_tf32 = case.allows_tf32
    contenders = {"warpgemm": case.ours, **case.peers, **case.beside, **case.rivals}
    (first,) = operand_sets(case, 1)
    check(case, contenders, first)
    sets = [first] * HOST_CALLS if case.times_host else operand_sets(case, set_count(case, first))
    works: dict[str, Work] = {name: partial(call_on_each, f, sets) for name, f in contenders.items()}
    seconds = race(works, on_gpu=False, rounds=case.rounds) if case.times_host else _graph_seconds(case, works)
    microseconds = {name: total * 1e6 / len(sets) for name, total in seconds.items()}
    ratio = min(microseconds[name] for name in case.peers) / microseconds["warpgemm"]
    peaks = {name: peak_mib(partial(f, *first)) for name, f in contenders.items() if case.shows_memory}
    return Result(case.suite, case.work, case.size, microseconds, ratio, peaks, tuple(case.rivals), case.seed)
