"""Generates the library's translation units: one for each family of kernels and dtype, and one for all the ops."""

import re
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
GENERATED = Path("build", "generated")
HALF_TYPES = {"fp16": "Float16", "bf16": "BFloat16"}


@dataclass(frozen=True)
class Family:
    """A `WARPGEMM_FAMILY` of the list `csrc/kernels/<feature>.cuh`, in one of its dtypes if it has any."""

    feature: str
    name: str
    dtype: str

    def source(self, number: int) -> str:
        """A translation unit that adds its kernels to the table."""
        return (
            f'#include "kernels/{self.feature}.cuh"\n'
            "namespace warpgemm::kernels {\n"
            f"static const Table kTable{{{number}}};\n"
            f"static const bool kIsAdded = (add_{self.name}<{HALF_TYPES.get(self.dtype, '')}>(kTable), true);\n"
            "}\n"
        )


def families() -> list[Family]:
    """In the order of the table."""
    return [
        Family(path.stem, name, dtype)
        for path in sorted(ROOT.glob("csrc/kernels/*.cuh"))
        for name, dtypes in re.findall(r"^WARPGEMM_FAMILY\((\w+)([^)]*)\)", path.read_text(encoding="utf-8"), re.M)
        for dtype in re.findall(r"\w+", dtypes) or [""]
    ]


def select(selection: str) -> list[Family]:
    """Those that WARPGEMM_KERNELS names. Its dtypes narrow its features and families; an empty one selects all."""
    if selection == "none":  # for a machine without a GPU
        return []
    everything, words = families(), set(re.findall(r"[^\s;,\"']+", selection.lower()))
    dtypes, names = words & HALF_TYPES.keys(), words - HALF_TYPES.keys()
    known = {word for family in everything for word in (family.feature, family.name)}
    if unknown := sorted(names - known):
        choices = ", ".join([*HALF_TYPES, *sorted(known)])
        raise ValueError(f"WARPGEMM_KERNELS holds {unknown[0]!r}; choose among {choices}")
    chosen = [
        family
        for family in everything
        if (not dtypes or family.dtype in dtypes) and (not names or names & {family.feature, family.name})
    ]
    if not chosen:
        raise ValueError(f"WARPGEMM_KERNELS is {selection!r}, but none of those families has that dtype")
    return chosen


def _generate(name: str, text: str) -> str:
    """Leaves an unchanged file alone, so that ninja does not compile it again."""
    path = ROOT / GENERATED / name
    if not path.exists() or path.read_text(encoding="utf-8") != text:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
    return str(GENERATED / name)


def kernel_units(chosen: list[Family]) -> list[str]:
    """Relative to the root, as setuptools wants them."""
    numbers = {family: number for number, family in enumerate(families())}
    return [
        _generate("_".join(filter(None, (one.feature, one.name, one.dtype))) + ".cu", one.source(numbers[one]))
        for one in chosen
    ]


def host_unit(folder: str) -> str:
    """The .cpp files under that folder of csrc as one unit, since each would spend ten seconds on torch's headers."""
    files = sorted((ROOT / "csrc" / folder).rglob("*.cpp"))
    lines = [
        f'#include "{path.relative_to(ROOT / "csrc")}"  // NOLINT(bugprone-suspicious-include)\n' for path in files
    ]
    return _generate(f"{folder}.cpp", "".join(lines))
