"""The ops under torch.library.opcheck, torch.compile and torch.export."""

import io
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support.oracle import gpu_kernels, layer, profiled, randn
from torch import nn

import warpgemm as wg

BFLOAT16, FLOAT32, GELU = 15, 6, 3  # the private ops' codes


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def samples(device):
    x, w, b, r = (t.requires_grad_() for t in layer((3, 5), 24, 16, device))
    strided = randn(16, 5, 3, device=device).permute(2, 1, 0).requires_grad_()
    batch, up, down = (randn(*shape, device=device).requires_grad_() for shape in [(3, 16, 24), (24, 16), (16, 24)])
    return [
        ("linear", (x, w), {}),
        ("linear", (strided, w, b, r), {"activation": "gelu"}),
        ("linear", (x, w.detach(), b), {"activation": "relu2", "out_dtype": torch.float32}),
        ("gemm", (strided, batch, r, b), {"alpha": 0.5, "beta": 2.0, "activation": "silu"}),
        ("_gemm", (strided, w, None, b, r, 1.0, 1.0, GELU, BFLOAT16, -1, -1), {}),
        ("_gemm_saving", (strided.detach(), w.detach(), None, None, None, 1.0, 1.0, GELU, FLOAT32, -1, -1), {}),
        ("_epilogue_backward", (strided.detach(), x.detach(), GELU, BFLOAT16, True, True), {}),
        ("_epilogue_backward", (strided.detach().float(), None, 0, BFLOAT16, False, True), {}),
        ("gated_linear", (strided, w, up, None, b), {}),
        ("mlp", (x, w, down, b, None, x), {"batch_invariant": True}),
        ("gated_mlp", (strided, w, up, down, b, None, None, x), {"activation": "gelu"}),
        ("_gemm_summing", (w.detach().T, up.detach().T, None, None, None, 1.0, 1.0, 0, BFLOAT16, -1, -1), {}),
        ("_gemm_pair", (*(t.detach() for t in (strided, w, x, up, r)), -1), {}),
        ("_gated", (*(t.detach() for t in (strided, w, up, b)), None, GELU, True, -1), {}),
        ("_gated", (*(t.detach() for t in (strided, w, up)), None, None, 0, False, -1), {}),
        ("_hidden_backward", (*(t.detach() for t in (strided, down.T, r, r)), GELU, True, -1), {}),
        ("_hidden_backward", (strided.detach(), None, x.detach(), None, 0, True, -1), {}),
    ]


@pytest.mark.parametrize("index", range(len(samples("meta"))))
def test_opcheck(device, index):
    name, arguments, keywords = samples(device)[index]
    results = torch.library.opcheck(getattr(torch.ops.warpgemm, name).default, arguments, keywords)
    assert set(results.values()) == {"SUCCESS"}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = wg.FusedLinear(32, 64, activation="gelu"), wg.FusedLinear(64, 32)
        self.plain, self.gated = wg.MLP(32, 64), wg.GatedMLP(32, 48)
        self.head = wg.convert(nn.Linear(32, 16))

    def forward(self, x):
        y = self.down(self.up(x), residual=x)
        y = self.head(self.gated(self.plain(y, residual=y)))
        return wg.gemm(y, self.head.weight, alpha=0.5, op_class=wg.OpClass.TensorOp)


def step(model, x):
    y = model(x)
    return y, *torch.autograd.grad(y, [x, *model.parameters()], torch.ones_like(y))


@pytest.mark.ampere
def test_one_compiled_graph_serves_every_batch_forward_and_backward(device):
    model = Block().to(device, torch.bfloat16)
    compiled = torch.compile(model, fullgraph=True, dynamic=True)
    for call, leading in enumerate([(3, 5), (7, 5), (200, 9), (2, 300)]):
        x = randn(*leading, 32, device=device).requires_grad_()
        with torch.compiler.set_stance("fail_on_recompile" if call > 0 else "default"):
            torch.testing.assert_close(step(compiled, x), step(model, x))


@pytest.mark.ampere
def test_an_alpha_that_follows_the_batch_does_not_recompile(device):
    def covariance(a):
        return wg.gemm(a.T, a, alpha=1 / a.shape[0])

    compiled = torch.compile(covariance, fullgraph=True, dynamic=True)
    for call, rows in enumerate([5, 9, 300]):
        a = randn(rows, 16, device=device).requires_grad_()
        with torch.compiler.set_stance("fail_on_recompile" if call > 0 else "default"):
            ours, theirs = compiled(a), covariance(a)
        torch.testing.assert_close(ours, theirs)
        torch.testing.assert_close(*(torch.autograd.grad(y.sum(), a) for y in (ours, theirs)))


@torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True)
def test_a_batch_that_depends_on_data(device):
    def selected(x, mask):
        z = x[mask]
        return wg.gemm(z, z.mT)

    x, mask = randn(4, 8, 16, device=device), torch.tensor([True, False, True, True], device=device)
    assert torch.equal(torch.compile(selected, backend="aot_eager", fullgraph=True)(x, mask), selected(x, mask))


@pytest.mark.ampere
def test_compiles_under_autocast(device):
    model, x = Block().to(device), torch.randn(9, 32, device=device, requires_grad=True)
    with torch.autocast(device, torch.bfloat16):
        ours, theirs = torch.compile(model, backend="aot_eager", fullgraph=True)(x), model(x)
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in (ours, theirs)))


@pytest.mark.hopper
@pytest.mark.gpu
def test_compiled_code_runs_our_kernels():
    compiled = torch.compile(Block().to("cuda", torch.bfloat16), fullgraph=True, dynamic=True)
    x = randn(4, 100, 32, device="cuda").requires_grad_()
    step(compiled, x)
    with profiled() as events:
        step(compiled, x)
    assert sum("warpgemm::mainloop::" in name for name in gpu_kernels(events)) == 12 + 6 + 7


@pytest.mark.parametrize("decomposed", [False, True])
@pytest.mark.ampere
def test_an_exported_program_saves_and_loads(device, decomposed):
    model, x = Block().to(device, torch.bfloat16), randn(9, 32, device=device)
    program = torch.export.export(model, (x,), dynamic_shapes=({0: torch.export.Dim("rows")},))
    stored = io.BytesIO()
    torch.export.save(program.run_decompositions() if decomposed else program, stored)
    loaded = torch.export.load(stored)
    assert str(loaded.graph).count("torch.ops.warpgemm.") == (8 if decomposed else 6)
    other = randn(50, 32, device=device)
    with profiled() as events:
        y = loaded.module()(other)
    assert torch.equal(y, model(other))
    assert sum(event.name.startswith(("warpgemm::_gemm", "warpgemm::_gated")) for event in events) >= 8
    assert {"warpgemm::" in name for name in gpu_kernels(events)} == ({True} if device == "cuda" else set())


def test_a_new_version_does_not_reuse_cached_graphs(tmp_path):
    script = """if True:
        import torch, warpgemm as wg
        from torch._dynamo.utils import counters
        for version in (wg.__version__, wg.__version__, "99"):
            if version != wg.__version__:
                wg._backend.add_to_cache_keys(version)
            torch.compiler.reset()
            counters.clear()
            torch.compile(wg.linear)(*(torch.ones(2, 2, requires_grad=True) for _ in range(2))).sum().backward()
            print(counters["aot_autograd"]["autograd_cache_hit"] + counters["inductor"]["fxgraph_cache_hit"] > 0)"""
    caches = {
        "TORCHINDUCTOR_FX_GRAPH_CACHE": "1",
        "TORCHINDUCTOR_AUTOGRAD_CACHE": "1",
        "TORCHINDUCTOR_CACHE_DIR": str(tmp_path),
    }
    run = subprocess.run(
        [sys.executable, "-c", script],
        cwd=Path(__file__).parents[2],
        env={**os.environ, **caches},
        capture_output=True,
        text=True,
    )
    assert run.stdout.split() == ["False", "True", "False"], run.stderr
    assert wg.__version__ in torch._inductor.config.unsafe_marked_cacheable_functions["warpgemm"]
