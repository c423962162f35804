"""Programs that a release has exported, or had in its manual. The files are never made anew."""

from pathlib import Path

import pytest
import safetensors.torch
import torch
import torch.export.passes

import warpgemm as wg
from warpgemm import _converted
from warpgemm._packed import weight

pytestmark = pytest.mark.stored

STORED = Path(__file__).parents[1] / "stored"
LAYERS = [
    "Linear",
    "FusedLinear",
    "MLP",
    "GatedMLP",
    "converted",
    "sparse",
    "int8_weight",
    "int4_weight",
    "int8",
    "fp8",
    "functions",
    "losses",
    "attention_inputs",
    "experts",
]


@pytest.mark.parametrize("form", ["public", "decomposed"])
@pytest.mark.parametrize("layer", LAYERS)
def test_a_program_of_format_1_gives_the_results_that_it_gave(device, layer, form):
    program = torch.export.load(STORED / "programs_v1" / f"{layer}.{form}.pt2")
    assert ("warpgemm._" if form == "decomposed" else "warpgemm.") in str(program.graph)
    stored = safetensors.torch.load_file(STORED / "programs_v1" / "results.safetensors", device=device)
    module = torch.export.passes.move_to_device_pass(program, device).module()
    tolerance = 2e-3 if device == "cuda" else 1e-5  # fp8's tensor cores keep fewer bits
    torch.testing.assert_close(module(stored["x"]), stored[layer], rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("form", ["public", "decomposed"])
def test_a_program_of_quantized_blocks_gives_the_results_that_it_gave(device, form):
    """It has the schemes of format 2, an order of columns, and the steps that quantized layers share."""
    program = torch.export.load(STORED / "programs_v1" / f"quantized_blocks.{form}.pt2")
    ops = "_packed_stack _gate _permute" if form == "decomposed" else "_packed_linears _packed_down _permute"
    assert all(f"warpgemm.{op}." in str(program.graph) for op in ops.split())
    stored = safetensors.torch.load_file(STORED / "packed_v2.safetensors", device=device)
    y = torch.export.passes.move_to_device_pass(program, device).module()(stored["x"])
    torch.testing.assert_close(y, stored["quantized_blocks"], rtol=0.01, atol=0.01)


def examples():
    """Each continues from the first of its page."""
    for path in sorted((STORED / "examples_v1").iterdir()):
        first, *others = path.read_text(encoding="utf-8").split("# ---\n")
        for number, other in enumerate(others or [""]):
            marks = [pytest.mark.exhaustive] * ("compile" in other)
            yield pytest.param(first + other, id=f"{path.stem}-{number}", marks=marks)


@pytest.mark.parametrize("example", list(examples()))
def test_an_example_of_the_first_release_runs_unchanged(example, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.compiler.reset()
    if not torch.cuda.is_available():
        monkeypatch.setattr(torch.Tensor, "cuda", lambda tensor, *_: tensor)
    assert "assert" in example
    exec(example, {"__name__": "example"})


def test_a_later_format_still_accepts_every_earlier_one(monkeypatch):
    monkeypatch.setattr(weight, "FORMAT_VERSION", 3)
    monkeypatch.setattr(_converted, "_PICKLE_VERSION", 3)
    assert [weight.version_fault(version) is None for version in (None, 0, 1, 2, 3, 4)] == [
        False,
        False,
        True,
        True,
        True,
        False,
    ]
    assert isinstance(_converted.blank(1, wg.MLP, False), wg.MLP)
    with pytest.raises(ValueError, match="pickled in format 4"):
        _converted.blank(4, wg.MLP, False)
