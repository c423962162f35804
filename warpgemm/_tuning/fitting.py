"""Fits the planner's rates to the timings of a sweep. It needs no GPU."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from time import monotonic

from warpgemm import _C
from warpgemm._tuning.sweep import Choice, Code, Problem

Rates = dict[str, float]

CYCLES_A_MICROSECOND = 1755  # it only sets the rates' scale
_FURTHEST = 100  # that a rate may move, as a factor


@dataclass
class Timed:
    """A problem, and the microseconds of each way to run it that the sweep tried."""

    problem: Problem
    microseconds: dict[Choice, float]
    code: Code

    def pairs(self, rates: Rates) -> list[tuple[float, float]]:
        """Each way's estimated and measured microseconds."""
        cycles = self.problem.estimates(self.code, rates)
        return [(cycles[way] / CYCLES_A_MICROSECOND, time) for way, time in self.microseconds.items() if way in cycles]

    def regret(self, rates: Rates) -> float:
        """How much slower the planner's choice is than the best."""
        return min(self.pairs(rates))[1] / min(self.microseconds.values()) - 1

    def loss(self, rates: Rates) -> float:
        """The regret, smoothed by giving close estimates a share of the choice; and the error of those estimates.

        A large regret counts for more than several small ones.
        """
        pairs = self.pairs(rates)
        lowest, best = min(pairs)[0], min(self.microseconds.values())
        shares = [(lowest / estimate) ** 40 for estimate, _ in pairs]
        losses = [time / best - 1 for _, time in pairs]
        regret = sum(share * (loss + 8 * loss**2) for share, loss in zip(shares, losses, strict=True)) / sum(shares)
        return regret + 0.5 * fmean(math.log(estimate / time) ** 2 for estimate, time in pairs)


def mean_regret(timed: Sequence[Timed], rates: Rates) -> float:
    """Of the planner's choices."""
    return fmean(one.regret(rates) for one in timed)


def fit(timed: Sequence[Timed], deadline: float = math.inf) -> Rates:
    """Scales one built-in rate at a time for as long as that helps, in ever smaller steps, until the deadline."""

    def loss(trial: Rates) -> float:
        return fmean(one.loss(trial) for one in timed)

    rates = built_in = _C._rates()
    lowest = loss(rates)
    for factor in (1.5, 1.2, 1.08, 1.03):
        start = math.inf
        while lowest < 0.998 * start:
            start = lowest
            for name in rates:
                for scale in (factor, 1 / factor):
                    trial = {**rates, name: rates[name] * scale}
                    if monotonic() > deadline:
                        return rates
                    if 1 / _FURTHEST < trial[name] / built_in[name] < _FURTHEST and (value := loss(trial)) < lowest:
                        rates, lowest = trial, value
    return rates
