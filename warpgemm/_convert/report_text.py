"""Lays a report out, with the lines that repeat from layer to layer folded into one."""

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple


class Line(NamedTuple):
    """About one module, or several."""

    name: str
    status: str
    detail: str


def _ranges(numbers: Iterable[int]) -> str:
    """Such as "[0-2,4]"."""
    runs: list[list[int]] = []
    for number in sorted(set(numbers)):
        if runs and runs[-1][-1] == number - 1:
            runs[-1].append(number)
        else:
            runs.append([number])
    text = ",".join(str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs)
    return text if text.isdecimal() else f"[{text}]"


def _fold_numbers(lines: Iterable[Line]) -> list[Line]:
    """Merges names that differ only in their numbers. At the end of a path, `fc1` and `fc2` stay apart."""
    groups = defaultdict(list)
    for line in lines:
        parts = re.split(r"([0-9]+(?=[^.]*\.)|(?<![^.])[0-9]+$)", line.name)
        groups[tuple(parts[::2]), line.status, line.detail].append([int(number) for number in parts[1::2]])
    folded = []
    for (words, status, detail), numbers in groups.items():
        texts = [*map(_ranges, zip(*numbers, strict=True)), ""]
        folded.append(Line("".join(word + text for word, text in zip(words, texts, strict=True)), status, detail))
    return folded


def _merged(names: list[list[str]]) -> str:
    """Such as "attention.{query,key}"."""
    branches = defaultdict(list)
    for first, *rest in names:
        branches[first, bool(rest)].append(rest)
    texts = [f"{first}.{_merged(rests)}" if goes_on else first for (first, goes_on), rests in branches.items()]
    return texts[0] if len(texts) == 1 else "{" + ",".join(texts) + "}"


def _fold_siblings(lines: Iterable[Line]) -> list[Line]:
    """Merges lines that say the same of the children of one module, or of the parts of one repeated layer."""
    groups = defaultdict(list)
    for line in lines:
        repeated, bracket, _ = line.name.rpartition("].")
        parent = repeated if bracket else line.name.rpartition(".")[0]
        groups[line.name if line.name.startswith("(") else parent, line.status, line.detail].append(line.name)
    return [Line(_merged([name.split(".") for name in names]), *key[1:]) for key, names in groups.items()]


def table(lines: Iterable[Line]) -> list[str]:
    """A name may hold anything, so it is escaped to stay on its line. A very long one does not widen the column."""
    folded = _fold_siblings(_fold_numbers(lines))
    rows = [
        Line(*("".join(c if c.isprintable() else ascii(c)[1:-1] for c in text) for text in line)) for line in folded
    ]
    width = max((len(row.name) for row in rows if len(row.name) <= 64), default=0)
    return [f"{name:<{width}}  {status:<9}  {detail}" for name, status, detail in rows]
