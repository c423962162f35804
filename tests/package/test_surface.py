"""What a release promises to keep, and the order of the layers."""

import enum
import inspect
import pickle
import re
from pathlib import Path

import pytest
import torch

import warpgemm as wg

ROOT = Path(__file__).parents[2]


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


@pytest.mark.stored
def test_names_signatures_and_schemas_are_pinned():
    """A line may be added, or gain a last argument with a default. Any other change breaks users' programs."""
    assert list(surface()) == (ROOT / "tests/stored/surface.txt").read_text(encoding="utf-8").splitlines()
    assert [name for name in dir(wg) if not name.startswith("_") and name not in wg.__all__] == []


@pytest.mark.stored
def test_functions_that_earlier_releases_pickled_by_their_private_module_still_load():
    former = {
        "_blocks": "gated_linear gated_mlp mlp",
        "_convert": "convert revert",
        "_functional": "explain gemm linear",
        "_headers": "include_dir",
        "_modes": "batch_invariant leave_sms_free use_arch",
        "_report": "report",
        "_scaled": "quantize_rows scaled_linear",
        "_sparse": "compress decompress prune sparse_linear",
    }
    for module, names in former.items():
        for name in names.split():
            assert pickle.loads(f"cwarpgemm.{module}\n{name}\n.".encode()) is getattr(wg, name)
            assert pickle.dumps(getattr(wg, name), 0).startswith(f"cwarpgemm\n{name}\n".encode())
    weight = wg.QuantizedLinear(32, 8, scheme="int8").weight
    assert pickle.dumps(type(weight), 0).startswith(b"cwarpgemm._packed\nPackedWeight\n")
    assert pickle.loads(pickle.dumps(weight)).shape == (8, 32)


LAYERS = [
    "core",
    "arch",
    "warp",
    "epilogue",
    "scheduler",
    "mainloop",
    "kernel",
    "pass",
    "plan",
    "kernels",
    "ops",
    "python",
]


def test_includes_point_only_down_and_each_layer_keeps_to_its_job():
    for path in (ROOT / "csrc").rglob("*.*"):
        layer, text = (
            next(part for part in path.relative_to(ROOT).parts if part in LAYERS),
            path.read_text(encoding="utf-8"),
        )
        included = re.findall(r'#include "(?:warpgemm/)?(\w+)/', text)
        assert all(LAYERS.index(other) <= LAYERS.index(layer) for other in included), path
        assert layer in ("ops", "python") or not re.search("#include <(ATen|c10|torch)/", text), path
        assert layer != "mainloop" or "epilogue" not in included, path
        assert layer == "arch" or not re.search(r"\basm\b", text), path
