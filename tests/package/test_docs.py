"""What the README, the guide and the API page show is what the package does."""

import inspect
import operator
import re
from pathlib import Path

import pytest
import torch

import warpgemm as wg

ROOT = Path(__file__).parents[2]
OPS = ["linear", "gemm", "gated_linear", "mlp", "gated_mlp", "sparse_linear", "scaled_linear", "quantize_rows"]
OPS += ["linear_cross_entropy", "linear_log_probs", "add_rms_norm", "add_layer_norm", "qkv_linear"]
OTHERS = [
    "epilogue",
    "use_aten_products",
    "from_pretrained",
    "convert",
    "report",
    "revert",
    "leave_sms_free",
    "prune",
    "compress",
    "decompress",
    "SparseWeight",
]
MODULES = ["FusedLinear", "MLP", "GatedMLP", "SparseLinear", "QuantizedLinear"]
CLASS_METHODS = ["SparseLinear.from_linear", "QuantizedLinear.from_linear", "QuantizedLinear.from_quantized"]


def read(page):
    return (ROOT / page).read_text(encoding="utf-8")


def examples(text, language="python"):
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


GUIDE = read("docs/guide.md")
SET_UP, *GUIDE_EXAMPLES = examples(GUIDE)


def heading_above(example):
    return re.findall(r"^##+ (.*)", GUIDE[: GUIDE.index(example)], re.MULTILINE)[-1]


@pytest.mark.parametrize("example", GUIDE_EXAMPLES, ids=heading_above)
def test_each_example_of_the_guide_runs_after_the_first(example, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    torch.compiler.reset()
    assert "assert" in example
    exec(SET_UP + example, {"__name__": "guide"})
    if "print(" in example:
        assert capsys.readouterr().out in examples(GUIDE, "text")


@pytest.mark.parametrize(
    ("name", "number"),
    [(name, i) for name in ("compression", "epilogues") for i in range(1, len(examples(read(f"docs/{name}.md"))))],
)
def test_each_example_of_a_page_runs_after_the_first(name, number, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = examples(read(f"docs/{name}.md"))
    assert "assert" in page[number]
    exec(page[0] + page[number], {})


@pytest.mark.parametrize("page", ["docs/checkpoints.md", "docs/gpus.md"])
def test_the_one_example_of_a_page_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (example,) = examples(read(page))
    exec(example, {})


@pytest.mark.parametrize("page", ["docs/architecture.md", "docs/cpp.md"])
def test_each_line_of_a_cpp_excerpt_is_in_the_source(page):
    files = [path for folder in ("csrc", "examples") for path in (ROOT / folder).rglob("*.*")]
    source = {line.strip() for path in files for line in read(path).splitlines()}
    quoted = [line.strip() for excerpt in examples(read(page), "cpp") for line in excerpt.splitlines()]
    assert quoted
    assert [line for line in quoted if line not in source] == []


@pytest.mark.parametrize("page", sorted(f"docs/{path.name}" for path in (ROOT / "docs").glob("*.md")))
def test_each_source_file_that_a_page_names_exists(page):
    folders = ("benchmarks", "buildsupport", "csrc", "examples", "tests", "warpgemm")
    files = [f"/{path.relative_to(ROOT)}" for folder in folders for path in (ROOT / folder).rglob("*.*")]
    named = re.findall(r"`([\w/]+\.(?:py|pyi|h|cuh|cu|cpp))`", read(page))
    assert [name for name in named if not any(file.endswith(f"/{name}") for file in files)] == []


def test_the_guide_names_the_versions_that_are_tested():
    pins = dict(re.findall(r"^(\w+)==(\S+)$", read("requirements/test.txt"), re.MULTILINE))
    for package in ("transformers", "timm", "peft", "accelerate"):
        assert f"{package} {pins[package]}" in " ".join(GUIDE.split())


def test_the_readme_example_runs(device, capsys):
    (example,) = examples(read("README.md"))
    names = {}
    exec(example.replace(".cuda()", f".to({device!r})"), names)
    assert names["y"].shape == (4096, 768)
    assert ("ATen runs" in capsys.readouterr().out) == (device == "cpu")


@pytest.mark.parametrize("name", OPS + OTHERS + MODULES + CLASS_METHODS)
def test_the_api_page_has_each_signature(name):
    signature = inspect.signature(operator.attrgetter(name)(wg))
    bare = inspect.Signature([p.replace(annotation=p.empty) for p in signature.parameters.values()])
    assert f"`{name}{bare}`" in read("docs/api.md")


@pytest.mark.parametrize("name", OPS)
def test_the_api_page_has_each_schema(name):
    page = " ".join(read("docs/api.md").split())
    assert str(getattr(torch.ops.warpgemm, name).default._schema) in page
