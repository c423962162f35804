"""The header-only library, as a C++ user meets it. `make test` builds the programs."""

import os
import re
import subprocess
from pathlib import Path

import pytest

import warpgemm as wg
from buildsupport import toolkit

ROOT = Path(__file__).parents[2]


def run(*command):
    return subprocess.run(command, capture_output=True, text=True, timeout=300)


def nvcc(source, capability, output, *flags):
    includes = [f"-I{wg.include_dir()}", f"-I{ROOT / 'csrc'}"]
    program = toolkit.require() / "bin" / "nvcc"
    return run(program, "-std=c++20", f"-arch=sm_{capability}", "-cubin", *includes, *flags, source, "-o", output)


@pytest.mark.parametrize("capability", [75, 80, *(pytest.param(n, marks=pytest.mark.exhaustive) for n in (89, 120))])
def test_a_kernel_of_each_family_compiles_without_spills(tmp_path, capability):
    result = nvcc(ROOT / "tests/native/families.cu", capability, tmp_path / "out", "-DONE_OF_EACH", "-Xptxas=-v")
    assert result.returncode == 0, result.stderr
    assert re.findall(r"(\d+) bytes spill stores", result.stderr) == ["0"] * 3
    assert all(int(count) > 32 for count in re.findall(r"Used (\d+) registers", result.stderr))  # bodies, not traps


@pytest.mark.skipif("OLD_TOOLKIT" not in os.environ, reason="needs a CUDA 12 toolkit in OLD_TOOLKIT")
def test_a_hopper_kernel_compiles_with_the_oldest_toolkit(tmp_path):
    home = Path(os.environ["OLD_TOOLKIT"])
    flags = [
        "-std=c++20",
        "-gencode=arch=compute_90a,code=sm_90a",
        *toolkit.compression_flags(home),
        "--expt-relaxed-constexpr",
    ]
    source = ROOT / "tests/native/stress.cu"
    result = run(
        home / "bin" / "nvcc",
        *flags,
        f"-I{wg.include_dir()}",
        f"-I{ROOT / 'csrc'}",
        "-c",
        source,
        "-o",
        tmp_path / "out",
    )
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(
    ("form", "message"),
    [
        ("Shape<16, 16, 16>, Float16, kRow, kRow", None),
        ("Shape<16, 8, 16>, Float16, kRow, kRow", "WMMA has no such shape for this element type"),
        ("Shape<16, 16, 16>, short, kRow, kRow", "WMMA has no such element type"),
        ("Shape<8, 8, 32>, Int4, kRow, kRow", "only as a row-major A and a column-major B"),
        ("Shape<16, 16, 16>, Float16, kRow, kRow, WmmaOperator::MultiplyAddSaturate", "saturates only integer sums"),
        ("Shape<16, 16, 16>, BFloat16, kRow, kRow", "needs a later architecture"),
    ],
)
def test_an_unsupported_wmma_form_fails_to_compile_with_a_reason(tmp_path, form, message):
    (tmp_path / "form.cu").write_text(
        '#include "warpgemm/arch/wmma.cuh"\nusing namespace warpgemm; using namespace arch;\n'
        f"constexpr auto kRow = MatrixLayout::RowMajor; using M = WmmaMultiply<{form}>;\n"
        "__global__ void f(M::FragmentC* c, M::FragmentA* a, M::FragmentB* b) { M::issue(*c, *a, *b); }\n"
    )
    result = nvcc(tmp_path / "form.cu", 75, tmp_path / "out")
    assert (result.returncode == 0) if message is None else (message in result.stderr), result.stderr


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("program", "report"),
    [
        pytest.param("wmma", "132 runs, 0 wrong", marks=pytest.mark.ampere),
        pytest.param("families", "3 runs, 0 wrong", marks=pytest.mark.ampere),
        pytest.param("own_epilogue", "mma.sync, 300 x 203: no error, 0 wrong", marks=pytest.mark.ampere),
        pytest.param("own_epilogue", "wgmma, 300 x 328: no error, 0 wrong", marks=pytest.mark.hopper),
        pytest.param("own_activation", "0 of 60000 elements are wrong", marks=pytest.mark.ampere),
        pytest.param("two_files", "2 launches", marks=pytest.mark.ampere),
        pytest.param("tensor_map", "exact: 0 changed. rounded: 64 changed.", marks=pytest.mark.hopper),
    ],
)
def test_a_torch_free_program_is_right(program, report):
    result = run(ROOT / "build" / "tests" / program)
    assert result.returncode == 0, result.stdout
    assert report in result.stdout
