"""What the README and the manual show is what the package does."""

import inspect
import operator
import re
from pathlib import Path

import pytest
import torch
import transformers
from support.workflows import pretrained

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


PAGES = ["README.md", *sorted(f"docs/{path.name}" for path in (ROOT / "docs").glob("*.md"))]


def runnable_examples():
    """Each continues from the first of its page. One that chooses its device is also a test of the GPU."""
    for page in PAGES:
        first, *others = examples(read(page)) or [""]
        for number, other in enumerate(others or [""] * bool(first)):
            marks = [pytest.mark.gpu] * ("cuda" in first and torch.cuda.is_available())
            yield pytest.param(page, first + other, id=f"{page}-{number}", marks=marks)


@pytest.mark.parametrize(("page", "example"), list(runnable_examples()))
def test_each_example_runs(page, example, tmp_path, monkeypatch, capsys):
    for name in re.findall(r'"(HuggingFaceTB/.*?)"', example):
        pretrained(transformers.AutoConfig, name)  # which skips the test if there is no network
    monkeypatch.chdir(tmp_path)
    torch.compiler.reset()
    assert "assert" in example or "print(" in example
    exec(example, {"__name__": "example"})
    if page == "docs/convert.md" and "print(" in example:
        assert capsys.readouterr().out in examples(read(page), "text")


def anchors(page):
    headings = re.findall(r"^#+ (.*)", read(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES)
def test_each_link_leads_somewhere(page):
    prose = re.sub("```.*?```", "", read(page), flags=re.DOTALL)
    for target, anchor in re.findall(r"\]\(([\w./]*)#?([\w-]*)\)", prose):
        path = (ROOT / page).parent / target if target else ROOT / page
        assert path.exists(), target
        assert not anchor or anchor in anchors(path), f"{target}#{anchor}"


@pytest.mark.parametrize("page", ["docs/architecture.md", "docs/cpp.md"])
def test_each_line_of_a_cpp_excerpt_is_in_the_source(page):
    files = [path for folder in ("csrc", "examples") for path in (ROOT / folder).rglob("*.*")]
    source = {line.strip() for path in files for line in read(path).splitlines()}
    quoted = [line.strip() for excerpt in examples(read(page), "cpp") for line in excerpt.splitlines()]
    assert quoted
    assert [line for line in quoted if line not in source] == []


@pytest.mark.parametrize("page", PAGES)
def test_each_source_file_that_a_page_names_exists(page):
    folders = ("benchmarks", "buildsupport", "csrc", "examples", "tests", "warpgemm")
    files = [f"/{path.relative_to(ROOT)}" for folder in folders for path in (ROOT / folder).rglob("*.*")]
    named = re.findall(r"`([\w/]+\.(?:py|pyi|h|cuh|cu|cpp))`", read(page))
    assert [name for name in named if not any(file.endswith(f"/{name}") for file in files)] == []


def test_the_manual_names_the_versions_that_are_tested():
    pins = dict(re.findall(r"^(\w+)==(\S+)$", read("requirements/test.txt"), re.MULTILINE))
    for package in ("transformers", "timm", "peft", "accelerate"):
        assert f"{package} {pins[package]}" in " ".join(read("docs/convert.md").split())


def test_the_readme_repeats_only_published_ratios():
    published = read("docs/performance.md")
    ratios = re.findall(r"(\d\.\d\d)\N{MULTIPLICATION SIGN}", read("README.md"))
    assert ratios
    assert [ratio for ratio in ratios if f"| {ratio} " not in published] == []


@pytest.mark.parametrize("name", OPS + OTHERS + MODULES + CLASS_METHODS)
def test_the_api_page_has_each_signature(name):
    signature = inspect.signature(operator.attrgetter(name)(wg))
    bare = inspect.Signature([p.replace(annotation=p.empty) for p in signature.parameters.values()])
    assert f"`{name}{bare}`" in read("docs/api.md")


@pytest.mark.parametrize("name", OPS)
def test_the_api_page_has_each_schema(name):
    page = " ".join(read("docs/api.md").split())
    assert str(getattr(torch.ops.warpgemm, name).default._schema) in page
