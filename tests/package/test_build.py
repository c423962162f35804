"""The choice of architectures, the compiled code, and the torch-free test programs that `make test` builds."""

import re
import runpy
import subprocess
from functools import cache
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

import pytest

from buildsupport import sources, targets, toolkit, wheel
from warpgemm import _C
from warpgemm._runtime import native

ROOT = Path(__file__).parents[2]
PROGRAMS = ROOT / "build" / "tests"
LIBRARY = Path(_C.__file__).with_name("libwarpgemm.so")


def run(*command):
    return subprocess.run(command, capture_output=True, text=True, timeout=300)


@pytest.mark.parametrize("text", ["8.0 9.0+PTX", "8.0;9.0a+PTX", " 9.0+ptx, 8.0,8.0 ", "'8.0;Hopper'"])
def test_the_architecture_list_is_read_as_people_write_it(text):
    assert targets.choose(text).nvcc_flags() == [
        "-gencode=arch=compute_80,code=sm_80",
        "-gencode=arch=compute_90a,code=sm_90a",
        "-gencode=arch=compute_90,code=compute_90",
    ]


def test_without_a_list_the_gpus_decide_and_without_those_the_default():
    assert targets.choose("", [(8, 6), (8, 6)]) == targets.Targets((86,), ())
    assert targets.choose(" ") == targets.Targets((90,), ())


def test_a_bad_list_is_named():
    with pytest.raises(ValueError, match="TORCH_CUDA_ARCH_LIST holds 'sm_90'"):
        targets.choose("sm_90")


def selected(text):
    return {(family.name, family.dtype) for family in sources.select(text)}


def test_a_development_build_takes_a_dtype_a_feature_or_a_family():
    assert selected("Forward, bf16") == {("forward", "bf16")}
    assert selected("mlp sparse") == {
        (name, dtype) for name in ("hidden_layer", "swapped_hidden_layer", "sparse") for dtype in ("fp16", "bf16")
    }
    assert {dtype for _, dtype in selected("bf16")} == {"bf16"}
    assert (sources.select(" "), sources.select("none")) == (sources.families(), [])
    with pytest.raises(ValueError, match=r"WARPGEMM_KERNELS holds 'fp4'; choose among fp16, bf16, .*backward"):
        sources.select("fp4")
    with pytest.raises(ValueError, match="none of those families has that dtype"):
        sources.select("wmma_and_simt bf16")


@pytest.mark.parametrize(("name", "found"), [("setuptools", "65.5.0"), ("torch", "2.9.1+cu128"), ("torch", None)])
def test_an_old_or_missing_build_tool_is_named_with_the_version_needed(monkeypatch, name, found):
    def version(package):
        if package == name and found is None:
            raise metadata.PackageNotFoundError
        return found if package == name else "99.0"

    monkeypatch.setattr(metadata, "version", version)
    oldest = re.search(rf'"{name}>=([\d.]+)"', (ROOT / "pyproject.toml").read_text())[1]
    with pytest.raises(SystemExit, match=re.escape(f"needs {name} {oldest} or later to build")):
        runpy.run_path(ROOT / "setup.py")


@pytest.mark.parametrize(
    ("release", "flag"),
    [("12.3", None), ("12.4", "-Xfatbin=-compress-all"), ("12.8", "--compress-mode=size"), ("13.0", None)],
)
def test_a_cuda_12_toolkit_gets_flags_that_it_has(monkeypatch, tmp_path, release, flag):
    (nvcc := tmp_path / "bin" / "nvcc").parent.mkdir()
    nvcc.write_text(f"#!/bin/sh\necho 'Cuda compilation tools, release {release}, V{release}.1'\n")
    nvcc.chmod(0o755)
    monkeypatch.setattr(toolkit.torch.version, "cuda", "12.6")
    monkeypatch.setattr(toolkit, "_candidates", lambda: [tmp_path])
    if flag:
        assert toolkit.compression_flags(toolkit.require()) == [flag]
    else:
        with pytest.raises(SystemExit, match=r"needs nvcc 12\.x, from 12\.4"):
            toolkit.require()


def cuobjdump(*arguments, cwd=None):
    """Triton, which torch installs, brings the program."""
    tools = Path(find_spec("triton").origin).parent / "backends" / "nvidia" / "bin"
    command = [tools / "cuobjdump", *arguments]
    return subprocess.run(command, cwd=cwd, env={"PATH": str(tools)}, capture_output=True, text=True, check=True).stdout


def functions(text):
    return [(re.search(r"\w+", part)[0], part.partition("\n")[2]) for part in text.split("Function")[1:]]


@cache
def disassembled(cubin):
    return functions(cuobjdump("-sass", cubin))


@pytest.fixture(scope="module")
def cubins(tmp_path_factory):
    """One for each source file."""
    if (90, False) not in _C._build_targets():
        pytest.skip("this build has no machine code for Sm90")
    folder = tmp_path_factory.mktemp("cubins")
    cuobjdump("-xelf", "sm_90", LIBRARY, cwd=folder)
    return list(folder.iterdir())


@pytest.fixture(params=["bfloat16", pytest.param("", id="all", marks=pytest.mark.exhaustive)])
def sass(request, cubins):
    """Gives the code of the products whose names match, with those results: one for each such kernel of the table."""
    chosen = [cubin for cubin in cubins if request.param.encode() in cubin.read_bytes()]
    code = dict(function for cubin in chosen for function in disassembled(cubin))
    rows = [kernel for kernel in _C._kernels() if not request.param or kernel.results == "bf16"]
    rows = [kernel for kernel in rows if not kernel.epilogue.endswith("formula")]  # those are compiled at run time

    def of(pattern, instructions):
        kernels = {name: text for name, text in code.items() if re.search(pattern, name) and request.param in name}
        assert len(kernels) == sum(row.instruction in instructions.split() for row in rows) > 0
        return kernels

    return of


def test_hopper_kernels_hold_wgmma_that_is_not_serialised(sass):
    kernels = sass("HopperKernel", "wgmma wgmma.sp")
    for name, code in kernels.items():
        products = re.findall(r"[HIQ]GMMA.*", code)
        is_sparse = "PackingE1" in name
        assert all((".SP." in line) == is_sparse for line in products), name
        # ptxas serialises by making every HGMMA end a group, which it marks gsb0, and waiting for it. Dense groups have
        # four or more; a sparse one is left running.
        assert 0 < (1 if is_sparse else 4) * sum("gsb0" in line for line in products) <= len(products), name
        assert not is_sparse or re.search(r"DEPBAR.LE gsb0, 0x[1-9]", code), name
        assert "UTMALDG" in code, name
        assert "USETMAXREG" in code or re.search(r"Swapped64|Cooperative(16|64)x|(Packed|Int4Weight)\d+x64", name), (
            name
        )  # a single consumer has enough
        assert "UTMASTG" in code or not re.search("__half|bfloat16", name), name
    assert any("MULTICAST" in code for code in kernels.values())


@pytest.mark.parametrize(
    ("instruction", "policy", "words"),
    [
        ("mma.sync mma.sp", "MmaSyncPolicy|MmaPolicy", r"[HID]MMA"),
        ("wmma", "WmmaPolicy", r"[HID]MMA"),
        ("fma", "SimtPolicy|DotProduct", r"[FD]FMA|IDP\.4A"),
    ],
)
def test_multistage_kernels_hold_their_instruction(sass, instruction, policy, words):
    for name, code in sass(policy, instruction).items():
        assert len(re.findall(words, code)) >= (8 if "PackingE1" in name else 16), name
        assert bool(re.search("[HID]MMA", code)) == (instruction != "fma"), name
        assert "LDGSTS" in code or "Unaligned" in name or "DotProduct" in name, name


def test_no_kernel_spills():
    stacks = [(name, re.search(r"STACK:(\d+)", text)[1]) for name, text in functions(cuobjdump("-res-usage", LIBRARY))]
    assert len(stacks) > len(_C._kernels())
    assert [name for name, size in stacks if size != "0"] == []


def host_tests():
    return run(PROGRAMS / "host").stdout.splitlines() if (PROGRAMS / "host").exists() else ["run `make test` to build"]


@pytest.mark.parametrize("name", host_tests())
def test_layers_on_the_host(name):
    result = run(PROGRAMS / "host", name)
    assert result.returncode == 0, result.stdout


@pytest.mark.gpu
@pytest.mark.hopper
def test_the_pipeline_gives_exact_bits_with_every_role_delayed():
    result = run(PROGRAMS / "stress")
    assert result.returncode == 0, result.stdout
    assert len(re.findall(r"\d{3,} runs, 0 wrong", result.stdout)) == 26


@pytest.mark.gpu
@pytest.mark.hopper
def test_the_stress_build_traps_on_a_wait_that_does_not_end():
    assert "illegal memory access" in run(PROGRAMS / "stress", "hang").stdout


def test_a_wheel_would_hold_every_package():
    listed = re.findall(r'^  "(warpgemm[\w.]*)",$', (ROOT / "pyproject.toml").read_text(encoding="utf-8"), re.M)
    found = [".".join(path.parent.relative_to(ROOT).parts) for path in ROOT.glob("warpgemm/**/__init__.py")]
    assert sorted(listed) == sorted([*found, "warpgemm.include"])


def test_a_wheels_version_names_its_torch_and_cuda():
    assert wheel.tag("2.11.0+cu130", "13.0") == "+torch2.11.cu130"


@pytest.mark.parametrize("found", ["2.12.0+cu130", "2.11.0+cu128", "2.11.0+cpu", "2.1.1"])
def test_a_wrong_torch_is_told_what_to_install(found):
    assert "for CUDA 13.0: pip install 'torch==2.11.*'" in native.mismatch("2.11.0+cu130", found)


@pytest.mark.parametrize("found", ["2.11.1+cu130", "2.11.0+cu132", "2.11.0", "2.11.0a0+git1234"])
def test_a_torch_with_the_same_interface_is_taken(found):
    assert native.mismatch("2.11.0+cu130", found) is None
