"""Checks and times one case."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from benchmarks.suites import Case, Function, Size
from warpgemm._cli.timing import Work, captured, race

HOST_CALLS = 200  # few enough that the launch queue never fills and blocks the host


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


def _operands(case: Case) -> list[Tensor]:
    operands = [
        torch.empty(shape, device="cuda", dtype=case.dtype).normal_(0, deviation).requires_grad_(case.with_grad)
        for shape, deviation in case.operands
    ]
    return case.prepare(*operands) if case.prepare else operands


def _results(function: Function, operands: Sequence[Tensor]) -> list[Tensor]:
    results = function(*operands)
    return [result.detach() for result in (results if isinstance(results, tuple) else [results])]


def check(case: Case, contenders: dict[str, Function], operands: Sequence[Tensor]) -> None:
    """Compares each contender with the first peer on the same operands in fp64."""
    tolerance = 1e-3 if case.allows_tf32 else torch.finfo(case.dtype).eps * (2 if case.dtype.itemsize == 2 else 64)
    exact = _results(next(iter(case.peers.values())), [operand.double() for operand in operands[: len(case.operands)]])
    for name, function in contenders.items():
        if name not in case.inexact:
            for result, want in zip(_results(function, operands), exact, strict=True):
                error = float((result.double() - want).norm() / want.norm())
                if not error < tolerance:
                    raise RuntimeError(f"{name} is wrong at {case.size}, {case.work}: relative error {error:.1e}")


def peak_mib(work: Work) -> float:
    """The most that it allocates at once."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    work()
    return (torch.cuda.max_memory_allocated() - before) / 2**20


def sets_to_exceed_l2(operand_bytes: int) -> int:
    """How many sets of operands are together four times L2."""
    l2_bytes: int = torch.cuda.get_device_properties(torch.cuda.current_device()).L2_cache_size
    return 1 + max(1, 4 * l2_bytes // operand_bytes)


def call_on_each(function: Function, sets: Sequence[Sequence[Tensor]]) -> None:
    """One round of a contender's work."""
    for operands in sets:
        function(*operands)


def measure(case: Case) -> Result:
    """GPU time comes from graph replays over operands that together are four times L2; host time from eager calls."""
    if torch.cuda.memory_reserved() > torch.cuda.mem_get_info()[1] / 4:
        torch.cuda.empty_cache()  # the allocator cannot do so itself during a capture
    torch.backends.cuda.matmul.allow_tf32 = case.allows_tf32
    contenders = {"warpgemm": case.ours, **case.peers, **case.beside, **case.rivals}
    first = _operands(case)
    check(case, contenders, first)
    if case.times_host:
        sets = [first] * HOST_CALLS
        seconds = race({name: partial(call_on_each, f, sets) for name, f in contenders.items()}, on_gpu=False)
    else:
        read_bytes = sum(operand.nbytes for operand in first[: len(case.operands)]) // case.shrinks
        sets = [first] + [_operands(case) for _ in range(1, sets_to_exceed_l2(read_bytes))]
        seconds = race({name: captured(partial(call_on_each, f, sets)) for name, f in contenders.items()})
    microseconds = {name: total * 1e6 / len(sets) for name, total in seconds.items()}
    ratio = min(microseconds[name] for name in case.peers) / microseconds["warpgemm"]
    peaks = {name: peak_mib(partial(f, *first)) for name, f in contenders.items() if case.shows_memory}
    return Result(case.suite, case.work, case.size, microseconds, ratio, peaks, tuple(case.rivals))
