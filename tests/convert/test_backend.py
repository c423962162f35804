"""`torch.compile(backend="warpgemm")` on models that were not converted."""

import copy
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch._inductor.config
import torch.nn.functional as F
from support.devices import kernel_capability
from support.families import FAMILIES, build, step
from support.oracle import assert_llama_step_on_our_kernels, gpu_kernels, profiled, relative_error
from support.workflows import assert_same_step, rewritten, settings
from torch import nn
from torch.utils.checkpoint import checkpoint

import warpgemm as wg

ROOT = Path(__file__).parents[2]


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize("family", sorted(set(FAMILIES) - {"mistral", "qwen2", "qwen3", "gemma2", "distilbert"}))
def test_it_finds_each_familys_blocks(family):
    model, x = build(family)
    compiled, ops = rewritten(model, dynamic=family in ("llama", "gpt2"))
    assert_same_step(step(model, x, compiled), step(model, x), 1e-4)
    assert ops[FAMILIES[family].op] == 2


def reused_sum(x, w, b, v, r):
    z = F.linear(x, w, b)
    return F.gelu(z) + z.exp()


def gated_halves(z):
    gate, up = z.chunk(2, -1)
    return F.silu(gate) * up


def reused_hidden(x, w, b, v, r):
    hidden = F.gelu(F.linear(x, w, b))
    return F.linear(hidden, v) * hidden.sum()


def changed_input(x, w, b, v, r):
    x = x.detach().clone()
    z = F.linear(x, w.detach())
    x.zero_()
    return F.relu(z) * b + x.sum()


def partly_autocast(x, w, b, v, r):
    with torch.autocast("cpu", torch.bfloat16):
        z = F.linear(x, w)
    return F.linear(F.relu(z).float(), v)


@pytest.mark.parametrize(
    ("function", "expected", "is_all_fused"),
    [
        (lambda x, w, b, v, r: F.linear(F.gelu(F.linear(x, w, bias=b)), v) + r, {"mlp": 1}, True),
        (lambda x, w, b, v, r: r + torch.relu(x @ w.T + b) @ v.t(), {"mlp": 1}, True),
        (lambda x, w, b, v, r: F.silu(F.linear(x, w)) * F.linear(x, v.T, b), {"gated_linear": 1}, True),
        (
            lambda x, w, b, v, r: F.silu(F.linear(x, w)) * F.linear(x, torch.ops.aten.numpy_T(v)),
            {"gated_linear": 1},
            True,
        ),
        (lambda x, w, b, v, r: torch.addmm(b, x.view(-1, 8), w.T).view(3, 5, 12).tanh(), {"linear": 1}, True),
        (
            lambda x, w, b, v, r: checkpoint(lambda: F.linear(F.linear(x, w).relu(), v), use_reentrant=False),
            {"mlp": 1},
            True,
        ),
        (lambda x, w, b, v, r: F.linear(x[0], w).relu() + (r @ v), {"linear": 2}, False),
        (lambda x, w, b, v, r: F.linear(F.linear(x, w).relu(), v) + r.double(), {"mlp": 1}, False),
        (lambda x, w, b, v, r: F.linear(x, w[:1]).sigmoid() * F.linear(x, w), {"linear": 2}, False),
        (lambda x, w, b, v, r: torch.addmm(b, x[0], w.T, alpha=2).relu(), {}, False),
        (lambda x, w, b, v, r: torch.addmm(b, x.view(-1, 8), w.T).view(3, 10, 6).tanh(), {"linear": 1}, False),
        (lambda x, w, b, v, r: F.linear(torch.reshape(input=x, shape=(-1, 8)), w).view(3, 5, 12), {"linear": 1}, False),
        (lambda x, w, b, v, r: gated_halves(F.linear(x, w[:3])), {"linear": 1}, False),
        (lambda x, w, b, v, r: gated_halves(F.linear(x, w, b[:1])), {"linear": 1}, False),
        (reused_sum, {"linear": 1}, False),
        (reused_hidden, {"linear": 2}, False),
        (changed_input, {"linear": 1}, False),
        (partly_autocast, {"linear": 1}, False),
    ],
)
def test_it_fuses_only_what_keeps_every_value(function, expected, is_all_fused):
    shapes = [(3, 5, 8), (12, 8), (12,), (8, 12), (3, 5, 8)]
    operands = [torch.randn(shape, requires_grad=True) for shape in shapes]
    compiled, ops = rewritten(function)
    results = [
        (y := f(*operands), torch.autograd.grad(y.sum(), operands, allow_unused=True)) for f in (compiled, function)
    ]
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)
    assert ops == expected
    with profiled() as events:
        compiled(*operands)
    outermost = [event for event in events if event.name.startswith("aten::") and "warpgemm" not in ancestry(event)]
    assert ({event.name for event in outermost} <= VIEWS) == is_all_fused


def between_views(before=lambda x, rows: None, after=lambda x, y: None):
    def function(x, w):
        x = x.detach() * 1
        rows = x.view(-1, 16)
        before(x, rows)
        y = F.linear(rows, w)
        after(x, y)
        return y.view(4, 4, -1).relu()

    return function


def view_without_grad(x, w):
    with torch.no_grad():
        rows = x.view(-1, 16)
    return F.linear(rows, w).view(4, 4, -1)


def result_without_grad(x, w):
    y = F.linear(x.view(-1, 16), w)
    with torch.no_grad():
        y = y.reshape(4, 4, -1) * 1
    return y + x.sum()


def activation_without_grad(x, w):
    y = F.linear(x, w)
    with torch.no_grad():
        y = y.relu()
    return y + x.sum()


def copy_then_change(x, w):
    x = (x * 1).transpose(0, 1)
    rows = x.reshape(-1, 16)
    x.mul_(2)
    return F.linear(rows, w).view(4, 4, -1)


def residual_reshaped_later(x, w):
    residual = x[None] * 1
    y = F.linear(x, w) + residual
    residual.squeeze_(0)
    return y


def input_reshaped_later(x, w):
    x = x.view(2, 8, 16) * 1
    y = F.linear(x.view(-1, 16), w.detach()).view(8, 2, 16)
    x.transpose_(0, 1)
    return y


@pytest.mark.parametrize(
    "function",
    [
        between_views(before=lambda x, rows: x.transpose_(0, 1)),
        between_views(before=lambda x, rows: rows.t_()),
        between_views(before=lambda x, rows: rows.mul_(2)),
        between_views(before=lambda x, rows: x.unsqueeze_(0)),
        view_without_grad,
        result_without_grad,
        activation_without_grad,
        copy_then_change,
        residual_reshaped_later,
        input_reshaped_later,
    ],
)
def test_no_read_moves_past_a_change_of_a_tensor_or_of_the_grad_mode(function):
    operands = [torch.randn(shape, requires_grad=True) for shape in [(4, 4, 16), (16, 16)]]
    compiled, ops = rewritten(function)
    results = [
        (y := f(*operands), torch.autograd.grad(y.sin().sum(), operands, allow_unused=True))
        for f in (compiled, function)
    ]
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)
    assert ops == {"linear": 1}


VIEWS = {
    f"aten::{name}"
    for name in ("t", "numpy_T", "permute", "transpose", "as_strided", "empty", "detach", "to", "lift_fresh", "detach_")
}


def ancestry(event):
    return event.name + (ancestry(event.cpu_parent) if event.cpu_parent else "")


def test_a_formula_is_found_through_inductor_with_dynamic_floats():
    model, x = build("gpt2")[0].transformer.h[0].mlp, torch.randn(3, 5, 64)
    compiled = torch.compile(model, backend="warpgemm", dynamic=True)
    with torch.no_grad():
        torch.testing.assert_close(compiled(x), model(x))
    with torch.no_grad(), profiled() as events:
        compiled(x)
    assert any(event.name == "aten::gelu" and "warpgemm" in ancestry(event) for event in events)


@pytest.mark.ampere
def test_it_trains_through_inductor_and_changes_no_setting(device):
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    model, x = build("llama", device, dtype)
    before = settings()
    compiled = torch.compile(model, backend="warpgemm", fullgraph=True, options={"epilogue_fusion": False})
    ours, theirs = step(model, x, compiled), step(model, x)
    for name, want in theirs.items():
        assert relative_error(ours[name], want) < (0.03 if device == "cuda" else 1e-4), name
    assert settings() == before
    if device == "cpu" or kernel_capability() == (9, 0):
        with profiled() as events:
            step(model, x, compiled)
        assert sum(event.name == "warpgemm::_hidden_backward" for event in events) >= 2
        if device == "cuda":
            assert_llama_step_on_our_kernels(events)


@pytest.mark.gpu
@pytest.mark.hopper
def test_it_takes_inductors_modes():
    model, x = build("sequential", "cuda", torch.bfloat16)
    compiled = torch.compile(model, backend="warpgemm", mode="reduce-overhead")
    with torch.no_grad():
        for _ in range(3):
            with profiled() as events:
                y = compiled(x)
        assert relative_error(y, model(x)) < 0.02
    assert any("GraphLaunch" in event.name for event in events)
    assert sum("warpgemm::" in name for name in gpu_kernels(events)) == 5  # four layers and a norm


def test_a_mode_that_is_entered_later_is_obeyed():
    model, x = nn.Sequential(nn.Linear(300, 64), nn.GELU()), torch.randn(40, 300)
    compiled = torch.compile(model, backend="warpgemm")
    with torch.no_grad():
        outside = compiled(x)
        with wg.batch_invariant():
            expected = wg.convert(copy.deepcopy(model))(x)
            assert torch.equal(compiled(x), expected)
        assert not torch.equal(outside, expected)
        assert torch.equal(compiled(x), outside)


def test_an_installed_package_is_found_with_no_import(tmp_path):
    group, entry = re.search(r"entry-points\.(\w+)]\n(.*)", (ROOT / "pyproject.toml").read_text()).groups()
    (metadata := tmp_path / "warpgemm-0.dist-info").mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: warpgemm\nVersion: 0\n")
    (metadata / "entry_points.txt").write_text(f"[{group}]\n" + entry.replace('"', ""))
    script = "import torch; print(torch._dynamo.lookup_backend('warpgemm').__module__)"
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, [tmp_path, ROOT]))}
    run = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert run.stdout.strip() == "warpgemm._backend", run.stderr
