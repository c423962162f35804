"""The charts of the results, and of the README."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.measure import Result
from benchmarks.suites import LAYERS, ROWS

PANELS = {"forward": tuple(ROWS), "forward, under batch_invariant()": ("invariant",)}  # the suites that each shows


def layers(results: Sequence[Result], title: str, path: Path) -> None:
    """The forward pass of each layer against its rows."""
    figure = Figure(figsize=(10, 4), layout="constrained")
    for axes, (name, suites) in zip(figure.subplots(1, 2, sharey=True), PANELS.items(), strict=True):
        for n, k in LAYERS:
            points = sorted(
                (r.size[0], r.ratio)
                for r in results
                if r.suite in suites and r.work == "forward" and r.size[1:] == (n, k)
            )
            axes.plot(
                [rows for rows, _ in points], [ratio for _, ratio in points], "o-", markersize=3, label=f"N={n}, K={k}"
            )
        axes.axhline(1, color="black", linewidth=1)
        axes.set_xlim(0.8, 10000)
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter("{x:g}")
        axes.set(title=name, xlabel="rows")
    figure.axes[0].set_ylabel("cuBLAS's time over ours")
    figure.axes[0].legend(fontsize=8)
    figure.suptitle(title, fontsize=10)
    figure.savefig(path, dpi=110)


def every_row_count(results: Sequence[Result], title: str, path: Path) -> None:
    """The results of suite rows, unsmoothed, so that a dip at a single row count shows."""
    figure = Figure(figsize=(10, 4), layout="constrained")
    axes = figure.subplots()
    axes.plot([result.size[0] for result in results], [result.ratio for result in results], linewidth=0.8)
    axes.axhline(1, color="black", linewidth=1)
    axes.set_xlim(left=0)
    axes.grid(alpha=0.3)
    n, k = results[0].size[1], results[0].size[2]
    axes.set(title=f"forward, N={n}, K={k}", xlabel="rows", ylabel="cuBLAS's time over ours")
    figure.suptitle(title, fontsize=10)
    figure.savefig(path, dpi=110)


def training_steps(rows: Sequence[Mapping[str, str]], path: Path) -> None:
    """Each contender's speed over eager's, from the milliseconds in rows of the published table."""
    colours = {"eager": "#bbbbbb", "Liger": "#e69f00", "torch.compile": "#56b4e9", "warpgemm": "#004488"}
    figure = Figure(figsize=(10, 3), layout="constrained")
    axes, width = figure.subplots(), 0.2
    for number, (name, colour) in enumerate(colours.items()):
        places = [place + (number - 1.5) * width for place in range(len(rows))]
        speeds = [float(row["eager"]) / float(row[name]) for row in rows]
        axes.bar_label(axes.bar(places, speeds, width, label=name, color=colour), fmt="%.2f", fontsize=8)
    axes.set_xticks(range(len(rows)), [row["Model"] for row in rows])
    axes.set(ylabel="speed over eager", title="A training step on an H100, in bf16")
    axes.margins(y=0.1)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside right center", frameon=False)
    figure.savefig(path, dpi=110)
