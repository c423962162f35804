"""Fits the planner's rates to a sweep, and checks its choices on the shapes that were held out. It needs no GPU."""

import argparse
import json
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import cast

from benchmarks.sweep import Choice, Problem
from warpgemm import _C

Rates = dict[str, float]

CYCLES_A_MICROSECOND = 1755  # it only sets the rates' scale


@dataclass
class Timed:
    """A problem, and the microseconds of each way to run it that the sweep tried."""

    problem: Problem
    microseconds: dict[Choice, float]
    sm_count: int

    def pairs(self, rates: Rates) -> list[tuple[float, float]]:
        """Each way's estimated and measured microseconds."""
        cycles = self.problem.estimates(self.sm_count, rates)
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


def read(path: Path) -> list[Timed]:
    """Timings of kernels that this build lacks are dropped."""
    record = json.loads(path.read_text(encoding="utf-8-sig"))
    indices = {kernel.name: index for index, kernel in enumerate(_C._kernels())}
    timed = []
    for row in record["problems"]:
        timings = row.pop("timings")
        ways = {cast(Choice, (indices[name], *rest)): time for name, rest, time in timings if name in indices}
        timed.append(Timed(Problem(**row), ways, record["sm_count"]))
    return [one for one in timed if one.pairs(_C._rates())]


def minimise(loss: Callable[[Rates], float], rates: Rates) -> Rates:
    """Scales one rate at a time for as long as that helps, in ever smaller steps."""
    lowest = loss(rates)
    for factor in (1.5, 1.2, 1.08, 1.03):
        start = math.inf
        while lowest < 0.998 * start:
            start = lowest
            for name in rates:
                for scale in (factor, 1 / factor):
                    trial = {**rates, name: rates[name] * scale}
                    if (value := loss(trial)) < lowest:
                        rates, lowest = trial, value
    return rates


def summary(timed: Sequence[Timed], rates: Rates) -> str:
    """The regret of the fitted problems, and of those held out."""
    lines = []
    for name, is_held_out in (("fitted", False), ("held out", True)):
        regrets = [one.regret(rates) for one in timed if one.problem.is_held_out == is_held_out]
        if regrets:
            mean, worst = fmean(regrets), max(regrets)
            lines.append(f"  {len(regrets)} {name}: {mean:.1%} slower than the best kernel, at worst {worst:.0%}")
    return "\n".join(lines)


def main() -> None:
    """Prints the rates to copy into `plan::Rates`."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.fit", description=__doc__)
    parser.add_argument("sweep", type=Path, help="the file that `python -m benchmarks.sweep` wrote")
    options = parser.parse_args()
    try:
        timed = read(options.sweep)
    except OSError as error:
        parser.error(f"sweep: {error}")
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        parser.error(f"sweep: {options.sweep} is not a sweep's JSON: {error!r}")
    fitted = [one for one in timed if not one.problem.is_held_out]
    if not fitted:
        parser.error(f"sweep: {options.sweep} has no problem to fit, on the kernels of this build")

    print(f"With the rates of this build:\n{summary(timed, _C._rates())}", flush=True)
    rates = minimise(lambda trial: fmean(one.loss(trial) for one in fitted), _C._rates())
    print(f"With these, for csrc/include/warpgemm/plan/rates.h:\n{summary(timed, rates)}")
    print("\n".join(f"{name} = {value:.3g}" for name, value in rates.items()))


if __name__ == "__main__":
    main()
