"""Writes results as JSON, Markdown tables and plots."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from statistics import geometric_mean

from benchmarks import plots
from benchmarks.measure import Result
from benchmarks.shapes import FITTING_SEEDS

LONGEST_TABLE = 70  # every suite of named shapes fits
WORST_SHOWN = 10  # of the rows of a longer table


def _groups(results: Sequence[Result]) -> dict[tuple[str, str], list[Result]]:
    groups: dict[tuple[str, str], list[Result]] = {}
    for result in results:
        groups.setdefault((result.suite, result.work), []).append(result)
    return groups


def _worst_first(results: Sequence[Result]) -> list[Result]:
    return sorted(results, key=lambda result: result.ratio)


def _against_rivals(result: Result) -> Result:
    ratio = min(result.microseconds[name] for name in result.rivals) / result.microseconds["warpgemm"]
    return replace(result, work=f"{result.work}, against {result.rivals[0]}", ratio=ratio)


def _summarised(results: Sequence[Result]) -> Iterator[Result]:
    """A result also counts against its rivals, and towards the whole of a drawn suite with several kinds of work."""
    suites = [suite for suite, _ in _groups(results)]
    for result in results:
        if result.seed is not None and suites.count(result.suite) > 1:
            yield replace(result, work="all")
        yield result
        if result.rivals:
            yield _against_rivals(result)


def _seed(result: Result) -> str:
    if result.seed is None:
        return ""
    return f"{result.seed}, a fitting seed" if result.seed in FITTING_SEEDS else str(result.seed)


def summary(results: Sequence[Result]) -> str:
    """A row for each suite and kind of work. The percentile is by nearest rank: the tenth worst of 200."""
    lines = [
        "| Suite | Work | Geometric mean | Worst | Worst (M, N, K) or model | 5th percentile | Cases | Seed |",
        "|---" * 8 + "|",
    ]
    for (suite, work), group in _groups(list(_summarised(results))).items():
        ranked, mean = _worst_first(group), geometric_mean(result.ratio for result in group)
        worst, percentile = ranked[0], ranked[(len(ranked) - 1) // 20]
        lines.append(
            f"| {suite} | {work} | {mean:.3f} | {worst.ratio:.2f} | {worst.size} "
            f"| {percentile.ratio:.2f} | {len(group)} | {_seed(worst)} |"
        )
    return "\n".join(lines)


def _cells(result: Result) -> dict[str, str]:
    times = {f"{name}, µs": f"{time:.1f}" for name, time in result.microseconds.items()}
    return times | {f"{name}, MiB": f"{mib:.0f}" for name, mib in result.peak_mib.items()}


def _details(results: Sequence[Result]) -> str:
    lines = []
    for (suite, work), group in _groups(results).items():
        lines.append(f"\n## {suite}: {work}\n")
        shown = group
        if len(group) > LONGEST_TABLE:
            lines.append(f"The {WORST_SHOWN} worst of {len(group)} shapes; results.json has them all.\n")
            shown = _worst_first(group)[:WORST_SHOWN]
        columns = dict.fromkeys(name for result in shown for name in _cells(result))
        lines.append("| (M, N, K) or model | " + "".join(f"{name} | " for name in columns) + "Ratio |")
        lines.append("|---" * (len(columns) + 2) + "|")
        for result in shown:
            cells = [_cells(result).get(name, "") for name in columns]
            lines.append(f"| {result.size} | {' | '.join(cells)} | {result.ratio:.2f} |")
    return "\n".join(lines)


def write(results: Sequence[Result], machine: str, folder: Path) -> None:
    """results.json and results.md; and results.png and rows.png, if the suites that they show were run."""
    record = {"machine": machine, "results": [asdict(result) for result in results]}
    (folder / "results.json").write_text(json.dumps(record, indent=1) + "\n", encoding="utf-8")
    (folder / "results.md").write_text(f"# {machine}\n\n{summary(results)}\n{_details(results)}\n", encoding="utf-8")
    if any(result.suite in suites for result in results for suites in plots.PANELS.values()):
        plots.layers(results, machine, folder / "results.png")
    if rows := [result for result in results if result.suite == "rows"]:
        plots.every_row_count(rows, machine, folder / "rows.png")
