"""Fits the planner's built-in rates to a sweep, and checks its choices on held-out shapes. It needs no GPU."""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import cast

from warpgemm import _C
from warpgemm._tuning.fitting import Rates, Timed, fit
from warpgemm._tuning.sweep import Choice, Problem


def read(path: Path) -> list[Timed]:
    """Timings of kernels that this build lacks are dropped."""
    record = json.loads(path.read_text(encoding="utf-8-sig"))
    indices = {kernel.name: index for index, kernel in enumerate(_C._kernels())}
    timed = []
    for row in record["problems"]:
        timings = row.pop("timings")
        ways = {cast(Choice, (indices[name], *rest)): time for name, rest, time in timings if name in indices}
        timed.append(Timed(Problem(**row), ways, tuple(record["code"])))
    return [one for one in timed if one.pairs(_C._rates())]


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
    rates = fit(fitted)
    print(f"With these, for csrc/include/warpgemm/plan/rates.h:\n{summary(timed, rates)}")
    print("\n".join(f"{name} = {value:.3g}" for name, value in rates.items()))


if __name__ == "__main__":
    main()
