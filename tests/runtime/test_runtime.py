"""Streams, graphs, threads and processes."""

import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from support.oracle import assert_linear, layer

import warpgemm as wg

PACKAGE = Path(wg.__file__).parent


def python(code, cwd=PACKAGE.parent):
    return subprocess.run([sys.executable, "-c", code], cwd=cwd, capture_output=True, text=True, timeout=120)


def test_importing_does_not_initialise_cuda():
    result = python(
        "import os, torch, warpgemm\n"
        "assert not torch.cuda.is_initialized()\n"
        "if os.fork() == 0:\n"
        "    device = 'cuda' if torch.cuda.is_available() else 'cpu'\n"
        "    x = torch.ones(8, 8, device=device, dtype=torch.half)\n"
        "    print(warpgemm.linear(x, x).sum().item(), flush=True)\n"
        "    os._exit(0)\n"
        "os.wait()"
    )
    assert result.stdout == "512.0\n", result.stderr


def test_the_ops_load_without_the_python_package():
    result = python(
        f"import torch; torch.ops.load_library({str(PACKAGE / 'libwarpgemm.so')!r})\n"
        "print(torch.ops.warpgemm.linear(torch.ones(2), torch.ones(1, 2), activation='relu2').item())"
    )
    assert result.stdout == "4.0\n", result.stderr


def test_a_missing_library_says_how_to_build(tmp_path):
    shutil.copytree(PACKAGE, tmp_path / "warpgemm", ignore=shutil.ignore_patterns("*.so"))
    assert "make clean build" in python("import warpgemm", cwd=tmp_path).stderr


def test_a_library_for_another_torch_is_not_loaded(tmp_path):
    shutil.copytree(PACKAGE, tmp_path / "warpgemm")
    (tmp_path / "warpgemm" / "_built_for.txt").write_text("2.4.1+cu124\n")
    assert "built for torch 2.4.1+cu124, but this is torch" in python("import warpgemm", cwd=tmp_path).stderr


@pytest.mark.gpu
def test_two_streams_at_once():
    work = [(torch.cuda.Stream(), layer(2048, 1024, 1027 - i * 3, "cuda"), []) for i in range(2)]
    torch.cuda.synchronize()
    for _ in range(10):
        for stream, (x, w, b, r), outputs in work:
            with torch.cuda.stream(stream):
                outputs.append(wg.linear(x.clone(), w, b, activation="gelu", residual=r))
    torch.cuda.synchronize()
    for _, tensors, outputs in work:
        assert_linear(outputs[0], *tensors, "gelu")
        assert all(torch.equal(outputs[0], y) for y in outputs)


@pytest.mark.gpu
@pytest.mark.parametrize("k", [512, 515])
def test_a_graph_sees_operands_that_changed_in_place(k):
    x, w, b, r = tensors = layer(1024, 768, k, "cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = wg.linear(x, w, b, activation="silu", residual=r)
    for _ in range(2):
        for old, new in zip(tensors, layer(1024, 768, k, "cuda"), strict=True):
            old.copy_(new)
        graph.replay()
        assert_linear(y, *tensors, "silu")


@pytest.mark.gpu
@pytest.mark.parametrize("size", [64, 2048])
def test_a_kernel_waits_for_each_operand_that_the_one_before_it_writes(size):
    def chain(between):
        t = x
        for step in range(12):
            operands = [x, w, b, r]
            operands[step % 4] = t[-1] if step % 4 == 2 else t
            t = wg.linear(*operands[:3], activation="tanh", residual=operands[3])
            between()
        return t

    x, w, b, r = layer(size, size, size, "cuda")
    expected = chain(torch.cuda.synchronize)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        actual = chain(lambda: None)
    for _ in range(5):
        graph.replay()
        assert torch.equal(actual, expected)


@pytest.mark.gpu
def test_the_first_cuda_work_of_a_new_thread():
    x, w, b, _ = layer(256, 256, 256, "cuda")
    wg.linear(x, w, b)  # leaves a cached block, so that the thread's allocation makes no CUDA call
    with ThreadPoolExecutor(1) as pool:
        assert_linear(pool.submit(wg.linear, x, w, b).result(), x, w, b)


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_tensor_on_a_gpu_that_is_not_current():
    x, w, b, _ = layer(256, 256, 256, "cuda:1")
    assert_linear(wg.linear(x, w, b), x, w, b)


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.parametrize("size", [(4096, 4096, 512), (16, 4096, 4096), (768, 768, 16384)])
@pytest.mark.parametrize("free", [20, 33, 1000])
def test_a_grid_leaves_sms_free(size, free, tmp_path):
    x, w, _, _ = layer(*size, "cuda")
    with wg.leave_sms_free(free), torch.profiler.profile() as profiler:
        y = wg.linear(x, w)
        torch.cuda.synchronize()
    profiler.export_chrome_trace(str(tmp_path / "trace.json"))
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    (blocks,) = (event["args"]["grid"][0] for event in events if "HopperKernel" in event.get("name", ""))
    assert blocks <= max(torch.cuda.get_device_properties().multi_processor_count - free, 2)
    assert_linear(y, x, w)
