"""Measures the figures of docs/performance.md again, and fails if one has fallen. It can also draw the README's chart.

A figure is a row's "Geometric mean" in a table that names a suite, or its "Over eager" in a table that names a model.
"""

import argparse
import re
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import geometric_mean

import torch

from benchmarks import drawn, layers, packed, plots, suites
from benchmarks.measure import measure
from benchmarks.shapes import PUBLISHED_SEED

PAGE = Path(__file__).resolve().parents[1] / "docs" / "performance.md"
# The share of a figure that may be lost, by what limits it. Machines differ far more in their CPUs.
ALLOWANCES = {"GPU": 0.07, "CPU": 0.25}

Row = Mapping[str, str]


def rows_of(page: str) -> Iterator[Row]:
    """Of every Markdown table, by the columns' headings."""
    for table in re.findall(r"(?:^\|.*\n)+", page, re.MULTILINE):
        headings, _, *lines = ([cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines())
        yield from (dict(zip(headings, line, strict=True)) for line in lines)


@dataclass
class Figure:
    """A published ratio, and the cases that it is the geometric mean of."""

    suite: str
    name: str
    ratio: float
    cases: list[suites.Case] | list[layers.LayerCase]
    allowance: float = ALLOWANCES["GPU"]

    def measured(self) -> float:
        """On this GPU."""
        results = (measure(one) if isinstance(one, suites.Case) else one.measure(one.prepare()) for one in self.cases)
        return geometric_mean(result.ratio for result in results)


def _figure_of(row: Row) -> Figure | None:
    """The peers that a ratio does not depend on are left out, since compiling them takes most of the time."""
    if "Over eager" in row:
        alone = partial(replace, compilers={}, shows_others=False)
        own = [alone(one) for one in layers.cases() if (one.work, one.model) == (row["Work"], row["Model"])]
        name = f"{row['Work']} of {row['Model']}"
        return Figure("layers", name, float(row["Over eager"]), own, ALLOWANCES[row["Limited by"]])
    if "Geometric mean" in row and "Suite" in row:
        suite = row["Suite"]
        cases = drawn.cases(suite, PUBLISHED_SEED) if suite in suites.DRAWN_NAMES else packed.cases(suite)
        alone_cases = [replace(one, rivals={}) for one in cases if (one.suite, one.work) == (suite, row["Work"])]
        return Figure(suite, row["Work"], float(row["Geometric mean"]), alone_cases)
    return None


def figures(page: str) -> list[Figure]:
    """Raises for a row that no benchmark measures."""
    found = [figure for row in rows_of(page) if (figure := _figure_of(row))]
    if unknown := [f"{figure.suite}: {figure.name}" for figure in found if not figure.cases]:
        raise ValueError(f"no benchmark measures {'; '.join(unknown)}")
    return found


def count_fallen(checked: list[Figure]) -> int:
    """Prints a line for each."""
    fallen = 0
    for figure in checked:
        ratio = figure.measured()
        has_fallen = not ratio >= figure.ratio * (1 - figure.allowance)
        fallen += has_fallen
        print(f"{figure.suite}, {figure.name}: {ratio:.2f}, published {figure.ratio:.2f}", "FALLEN" * has_fallen)
    return fallen


def main() -> None:
    """The figures are of an H100, so on another GPU a failure says little."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.published", description=__doc__)
    parser.add_argument("suites", nargs="*", help="the suites to check (default: all that have a figure)")
    parser.add_argument("--chart", action="store_true", help="draw docs/models.png from the page, and measure nothing")
    options, page = parser.parse_args(), PAGE.read_text(encoding="utf-8")
    if options.chart:
        steps = [row for row in rows_of(page) if row.get("Work") == "training step" and row.get("Liger")]
        plots.training_steps(steps, PAGE.with_name("models.png"))
        return
    known = figures(page)
    if unknown := set(options.suites) - {figure.suite for figure in known}:
        parser.error(f"no figure is checked for the suites {', '.join(sorted(unknown))}")
    if not torch.cuda.is_available():
        sys.exit("the benchmarks need a GPU, and none was found")
    checked = [figure for figure in known if figure.suite in options.suites or not options.suites]
    torch.manual_seed(0)
    fallen = count_fallen(checked)
    print(f"{len(checked) - fallen} of {len(checked)} figures hold on the {torch.cuda.get_device_name()}")
    sys.exit(1 if fallen else 0)


if __name__ == "__main__":
    main()
