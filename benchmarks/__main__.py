"""Times warpgemm beside PyTorch, and writes results.json, results.md and the plots results.png and rows.png."""

import argparse
import sys
import time
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import torch
import torch._inductor.config

from benchmarks import cliffs, drawn, epilogues, experts, layers, loss, models, packed, report, routes, suites
from benchmarks.measure import Result, measure
from benchmarks.shapes import FITTING_SEEDS, PUBLISHED_SEED

AnyCase = (
    epilogues.EpilogueCase
    | routes.PassCase
    | routes.HostCase
    | suites.Case
    | models.ModelCase
    | loss.LossCase
    | layers.LayerCase
    | experts.ExpertsCase
)

PROGRESS_SECONDS = 5


def _integer(least: int, text: str) -> int:
    if not text.isdecimal() or int(text) < least:
        raise argparse.ArgumentTypeError(f"must be an integer of at least {least}, but is {text!r}")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"any of {', '.join(suites.ALL_NAMES)} (default: all)")
    parser.add_argument("--out", type=Path, default=Path("results"), help="the folder to write (default: results)")
    parser.add_argument("--autotune", action="store_true", help="also show torch.compile's max-autotune; slow")
    group = parser.add_argument_group("shapes drawn at random", f"for {', '.join(suites.DRAWN_NAMES)}")
    seeds = f"default: {PUBLISHED_SEED}, the published seed; the fitting seeds are {', '.join(map(str, FITTING_SEEDS))}"
    group.add_argument("--seed", type=partial(_integer, 0), help=f"selects the shapes ({seeds})")
    counts = ", ".join(f"{count} for {suite}" for suite, count in drawn.SLOW_COUNTS.items())
    group.add_argument(
        "--count", type=partial(_integer, 1), help=f"shapes in each suite (default: {drawn.COUNT}, but {counts})"
    )
    return parser


def _cases(suite: str, options: argparse.Namespace) -> Iterator[AnyCase]:
    if suite in suites.DRAWN_NAMES:
        seed = PUBLISHED_SEED if options.seed is None else options.seed
        return drawn.cases(suite, seed, options.count, options.autotune)
    if suite in suites.CLIFF_NAMES:
        return cliffs.cases(suite)
    if suite in suites.ROUTE_NAMES:
        return routes.cases(suite)
    if module := {"loss": loss, "layers": layers, "experts": experts, "epilogue": epilogues}.get(suite):
        cases: Iterator[AnyCase] = module.cases()
        return cases
    if suite in suites.PACKED_NAMES:
        return packed.cases(suite)
    return models.cases(suite) if suite in suites.MODEL_NAMES else suites.cases(suite, options.autotune)


def _measured(suite: str, cases: Sequence[AnyCase]) -> Iterator[Result]:
    """Prints the progress every few seconds, and after the suite's last case."""
    started = printed = time.perf_counter()
    for number, case in enumerate(cases, 1):
        yield measure(case) if isinstance(case, suites.Case) else case.measure(case.prepare())
        if (now := time.perf_counter()) - printed > PROGRESS_SECONDS or number == len(cases):
            print(f"{suite}: {number} of {len(cases)} cases in {now - started:.0f} s", flush=True)
            printed = now


def main(arguments: Sequence[str] | None = None) -> None:
    """What has been measured is written even if the run is interrupted."""
    parser = _parser()
    options = parser.parse_args(arguments)
    try:
        cases = {name: list(_cases(name, options)) for name in options.suites or suites.ALL_NAMES}
    except ValueError as error:
        parser.error(str(error))
    if (options.seed, options.count) != (None, None) and not cases.keys() & suites.DRAWN_NAMES:
        parser.error(f"--seed and --count apply only to the suites {', '.join(suites.DRAWN_NAMES)}")
    if not torch.cuda.is_available():
        sys.exit("the benchmarks need a GPU, and none was found")
    try:
        options.out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"--out: {error}")

    torch.manual_seed(0)
    limit = 2 * sum(map(len, cases.values()))  # past it, a compiled peer would quietly run eagerly
    torch._dynamo.config.recompile_limit = limit
    torch._dynamo.config.accumulated_recompile_limit += limit
    torch._inductor.config.compile_threads = 1  # its worker pool can hold up the exit for five minutes
    results: list[Result] = []
    try:
        for suite, its_cases in cases.items():
            for result in _measured(suite, its_cases):
                results.append(result)
    finally:
        if results:
            report.write(results, f"{torch.cuda.get_device_name()}, torch {torch.__version__}", options.out)
            print(f"\n{report.summary(results)}\n\nWritten to {options.out}")


if __name__ == "__main__":
    main()
