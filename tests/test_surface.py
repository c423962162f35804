"""What a release promises to keep, and the order of the layers."""

import enum
import inspect
import re
from pathlib import Path

import torch

import warpgemm as wg

ROOT = Path(__file__).parents[1]


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    return inspect.Signature([parameter.replace(annotation=parameter.empty) for parameter in parameters])


def members(name, kind):
    own = (base for base in kind.__mro__ if base.__module__.startswith("warpgemm"))
    for member in sorted({member for base in own for member in vars(base) if not member.startswith("_")}):
        value = getattr(kind, member)
        yield f"{name}.{member}{signature(value) if inspect.isroutine(value) else ''}"


def surface():
    for name in wg.__all__:
        value = getattr(wg, name)
        if isinstance(value, enum.EnumMeta):
            yield from (f"{name}.{member.name} = {member.value}" for member in value)
            continue
        yield name if value is wg.Plan else f"{name}{signature(value)}"
        if isinstance(value, type):
            yield from members(name, value)
    yield from sorted(str(schema) for schema in torch._C._jit_get_all_schemas() if schema.name.startswith("warpgemm::"))


def test_names_signatures_and_schemas_are_pinned():
    """A line may be added, or gain a last argument with a default. Any other change breaks users' programs."""
    assert list(surface()) == (ROOT / "tests/stored/surface.txt").read_text(encoding="utf-8").splitlines()
    assert [name for name in dir(wg) if not name.startswith("_") and name not in wg.__all__] == []


LAYERS = ["core", "arch", "warp", "epilogue", "kernel", "plan", "kernels", "torch", "python"]


def test_includes_point_only_down_and_each_layer_keeps_to_its_job():
    for path in (ROOT / "csrc").rglob("*.*"):
        layer, text = path.parent.name, path.read_text(encoding="utf-8")
        included = re.findall(r'#include "(?:warpgemm/)?(\w+)/', text)
        assert all(LAYERS.index(other) <= LAYERS.index(layer) for other in included), path
        assert layer in ("torch", "python") or not re.search("#include <(ATen|c10|torch)/", text), path
        assert layer == "arch" or not re.search(r"\basm\b", text), path
