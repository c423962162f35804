"""What the README and the API page show is what the package does."""

import inspect
import re
from pathlib import Path

import pytest
import torch

import warpgemm as wg

ROOT = Path(__file__).parents[1]
OPS = ["linear", "gemm", "gated_linear", "mlp", "gated_mlp"]


def test_the_readme_example_runs(device, capsys):
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(encoding="utf-8"), re.DOTALL)
    names = {}
    exec(example.replace(".cuda()", f".to({device!r})"), names)
    assert names["y"].shape == (4096, 768)
    assert ("ATen runs" in capsys.readouterr().out) == (device == "cpu")


@pytest.mark.parametrize("name", [*OPS, "convert", "revert", "leave_sms_free", "FusedLinear", "MLP", "GatedMLP"])
def test_the_api_page_has_each_signature(name):
    signature = inspect.signature(getattr(wg, name))
    bare = inspect.Signature([p.replace(annotation=p.empty) for p in signature.parameters.values()])
    assert f"`{name}{bare}`" in (ROOT / "docs" / "api.md").read_text(encoding="utf-8")


@pytest.mark.parametrize("name", OPS)
def test_the_api_page_has_each_schema(name):
    page = " ".join((ROOT / "docs" / "api.md").read_text(encoding="utf-8").split())
    assert str(getattr(torch.ops.warpgemm, name).default._schema) in page
