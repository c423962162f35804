"""Writes results as JSON, a Markdown table and a plot."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from statistics import geometric_mean

from matplotlib.figure import Figure

from benchmarks.measure import Result


def _groups(results: Sequence[Result]) -> dict[tuple[str, str], list[Result]]:
    groups: dict[tuple[str, str], list[Result]] = {}
    for result in results:
        groups.setdefault((result.suite, result.work), []).append(result)
    return groups


def summary(results: Sequence[Result]) -> str:
    """A row for each suite and kind of work."""
    lines = ["| Suite | Work | Geometric mean | Worst | Worst (M, N, K) |", "|---|---|---|---|---|"]
    for (suite, work), group in _groups(results).items():
        worst, mean = min(group, key=lambda result: result.ratio), geometric_mean(result.ratio for result in group)
        lines.append(f"| {suite} | {work} | {mean:.3f} | {worst.ratio:.2f} | {worst.size} |")
    return "\n".join(lines)


def _details(results: Sequence[Result]) -> str:
    lines = []
    for (suite, work), group in _groups(results).items():
        names = list(group[0].microseconds)
        lines += [f"\n## {suite}: {work}\n", "| (M, N, K) | " + "".join(f"{name}, µs | " for name in names) + "Ratio |"]
        lines.append("|---" * (len(names) + 2) + "|")
        for result in group:
            times = "".join(f"{result.microseconds[name]:.1f} | " for name in names)
            lines.append(f"| {result.size} | {times}{result.ratio:.2f} |")
    return "\n".join(lines)


def _plot(results: Sequence[Result], title: str, path: Path) -> None:
    groups = _groups(results)
    figure = Figure(figsize=(8, 1.5 + 0.3 * len(groups)), layout="constrained")
    axes = figure.subplots()
    for row, group in enumerate(groups.values()):
        ratios = [result.ratio for result in group]
        axes.plot(ratios, [row] * len(ratios), "o", color="tab:blue", alpha=0.35)
        axes.plot(geometric_mean(ratios), row, "|", color="black", markersize=14, markeredgewidth=2)
    axes.axvline(1, color="tab:red", linewidth=1)
    axes.set_yticks(range(len(groups)), [f"{suite}: {work}" for suite, work in groups])
    axes.invert_yaxis()
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set_xlabel("peer's time over ours: a dot a shape, a bar at the geometric mean")
    axes.set_title(title, fontsize=10)
    figure.savefig(path, dpi=110)


def write(results: Sequence[Result], machine: str, folder: Path) -> None:
    """results.json, results.md and results.png."""
    record = {"machine": machine, "results": [asdict(result) for result in results]}
    (folder / "results.json").write_text(json.dumps(record, indent=1) + "\n", encoding="utf-8")
    (folder / "results.md").write_text(f"# {machine}\n\n{summary(results)}\n{_details(results)}\n", encoding="utf-8")
    _plot(results, machine, folder / "results.png")
