"""`warpgemm.epilogue` as users call it, against float64."""

import contextlib
import io
import math
import pickle
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from support.formulas import as_written, check, drawn, one_of_each, operands
from support.oracle import among_nans, each_transform, gpu_kernels, profiled, randn
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import warpgemm as wg
from benchmarks.epilogues import PUBLISHED
from warpgemm._epilogue import ops
from warpgemm._epilogue.program import FUNCTIONS
from warpgemm._epilogue.tracing import trace

pytestmark = pytest.mark.ampere
ROUTES = {
    "default": contextlib.nullcontext,
    "mma.sync": lambda: wg.use_arch(wg.Arch.Sm86),
    "ATen": wg.use_aten_products,
}


@wg.epilogue
def scaled_branch(y, scale, residual):
    return residual + scale * torch.tanh(y / 30)


@pytest.mark.parametrize("seed", range(30))
def test_a_drawn_formula(device, seed):
    fn, products, spans = drawn(seed)
    size = [((3, 50), 72, 200), ((300,), 264, 64), ((5,), 101, 33)][seed % 3]
    route, dtype = list(ROUTES)[seed // 3 % 3], (torch.bfloat16, torch.half)[seed % 2]
    tensors = operands(*size, products, spans.capitalize() if seed % 5 == 0 else spans, device, dtype)
    with ROUTES[route]():
        check(fn, products, tensors, roundings=3 if route == "ATen" else 1)


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_formula(device, name):
    formula = PUBLISHED[name]
    tensors = operands((700,), 520, 136, formula.products, formula.spans, device)
    with torch.no_grad():
        for tensor in tensors[1 + formula.products :]:
            tensor.abs_().add_(0.5)
    check(formula.fn, formula.products, tensors)


@pytest.mark.gpu
@pytest.mark.parametrize("name", [name for name, (count, _) in FUNCTIONS.items() if count < 3])
def test_each_step_is_accurate_over_the_range_of_bf16(name):
    count, function = FUNCTIONS[name]
    values = torch.arange(-(2**15), 2**15, device="cuda").short().view(torch.bfloat16).view(256, 256)
    is_usual = (values == 0) | ~(values.abs() < 1e-15) & ~((values.abs() > 1e4) & values.isfinite())
    values = values.where(is_usual, 1.5)
    others = (torch.randn(256, 256, device="cuda") * 3).round(decimals=1).bfloat16()
    inputs = [values, others][:count] if "backward" not in name else [others, values]
    text = f'[1,1,{count},[["{name}",{list(range(1, count + 1))}]],{count + 2},[{",".join(["null"] * (count + 1))}]]'
    x = randn(256, 8, device="cuda")
    (got,) = ops.formula_op(x, [x], inputs, text, True, False, 0, False)
    exact = function(*(one.double() for one in inputs))
    is_compared = exact.isfinite() & values.isfinite() & (exact.abs() < 1e37)
    near_zeros = 3e-6 if name in ("sin", "cos") or "gelu" in name or "backward" in name else 1e-30
    torch.testing.assert_close(got[is_compared].double(), exact[is_compared], rtol=2e-4, atol=near_zeros)
    assert torch.equal(got.isnan()[values.isnan()], exact.isnan()[values.isnan()])


@pytest.mark.parametrize("spans", ["scrt", "SCRT", "scrb"])
@pytest.mark.parametrize("route", ROUTES)
def test_each_span_and_dtype(device, route, spans):
    tensors = operands((2, 130), 136, 72, 1, spans, device)
    with ROUTES[route]():
        check(one_of_each, 1, tensors, roundings=8 if route == "ATen" else 1)
        assert wg.epilogue(one_of_each)(*tensors).dtype == (torch.float32 if spans.isupper() else torch.bfloat16)


def test_any_layout_a_mask_and_a_scalar_on_the_cpu(device):
    x, weight, column, tile = (one.detach() for one in operands((77,), 40, 24, 1, "ct", device))
    tensors = [among_nans(x, offset=1), among_nans(weight, transposed=True), column.repeat_interleave(2)[::2]]
    tensors = [
        *(one.requires_grad_() for one in tensors),
        among_nans(tile, transposed=True),
        tile > 0,
        torch.tensor(0.5),
    ]
    check(lambda y, column, tile, mask, half: torch.where(mask, y * column, tile * half), 1, tensors)


@pytest.mark.parametrize("size", [((0,), 8, 8), ((4,), 0, 8), ((4,), 8, 0), ((1,), 1, 8), ((2, 1), 8, 8)], ids=str)
def test_empty_and_single_sizes(device, size):
    check(one_of_each, 1, operands(*size, 1, "scrt", device))


@pytest.mark.parametrize("frozen", ["x", "weights", "all but one"])
def test_any_operand_may_be_frozen_or_unused(device, frozen):
    x, first, second, _, unused = tensors = operands((40,), 24, 16, 2, "cr", device)
    for tensor in {"x": [x], "weights": [first, second], "all but one": [x, first, second, unused]}[frozen]:
        tensor.requires_grad_(False)
    check(lambda gate, up, scale, unused: F.silu(gate) * scale, 2, tensors)


@pytest.mark.gpu
def test_forward_is_one_kernel_and_backward_one_pass_beside_the_products():
    tensors = operands((512,), 256, 128, 1, "ct", "cuda")
    incoming = torch.randn_like(scaled_branch(*tensors))
    with profiled() as forward:
        y = scaled_branch(*tensors)
    with profiled() as backward:
        gradients = torch.autograd.grad(y, tensors, incoming)
    assert gpu_kernels(forward) == ["warpgemm_formula_product"]
    assert gpu_kernels(backward).count("warpgemm_formula_pass") == 1
    assert gradients[-1] is incoming
    plan = scaled_branch.explain(*tensors)
    assert ("formula" in plan.kernel, "tanh(" in plan.source) == (True, True)
    with wg.use_aten_products():
        assert "use_aten_products" in scaled_branch.explain(*tensors).reason
    assert "runs as it is written" in scaled_branch.explain(*(one.float() for one in tensors)).reason


def test_autocast(device):
    tensors = operands((40,), 24, 16, 1, "ct", device, torch.float32)
    with torch.autocast(device, torch.bfloat16):
        y = scaled_branch(*tensors)
        assert wg.epilogue(F.mish)(*tensors[:2]).dtype == torch.bfloat16
    rounded = [one.bfloat16().float() for one in tensors[:2]]
    torch.testing.assert_close(y, scaled_branch(*rounded, *tensors[2:]), rtol=1e-4, atol=1e-4)
    assert all(one.dtype == torch.float32 for one in torch.autograd.grad(y.sum(), tensors))


CAP = 2.0


@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_captured_number_that_changes_is_followed(device, is_compiled, monkeypatch):
    factor = 1.0
    capped = wg.epilogue(lambda y: factor * y.clamp(max=CAP))
    call = torch.compile(capped, backend="aot_eager", fullgraph=True) if is_compiled else capped
    x = torch.ones(8, 8, device=device, dtype=torch.half)
    assert call(x, x).unique().item() == 2
    monkeypatch.setitem(globals(), "CAP", 3.0)
    assert call(x, x).unique().item() == 3
    factor = -1.0
    assert call(x, x).unique().item() == -3


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_torch_compile_with_any_number_of_rows(device, backend):
    torch.compiler.reset()
    compiled = torch.compile(wg.epilogue(one_of_each), backend=backend, fullgraph=True, dynamic=True)
    for rows in (40, 72):
        check(one_of_each, 1, operands((2, rows), 24, 16, 1, "scrt", device), compiled)


def test_two_epilogues_in_one_graph(device):
    first, second = wg.epilogue(torch.tanh), wg.epilogue(F.mish)

    def both(x):
        return second(first(x, x), x)

    x = randn(16, 16, device=device)
    assert torch.equal(torch.compile(both, backend="aot_eager", fullgraph=True)(x), both(x))


@pytest.mark.parametrize("saves", [False, True])
def test_the_ops_keep_pytorchs_contract(device, saves):
    fn, products, spans = (lambda gate, up, *rest: one_of_each(gate * up, *rest)), 2, "scRt"
    text, tensors = trace(fn, products, [False] * 4).text(), operands((3, 5), 16, 8, products, spans, device)

    def arguments(x, first, second, *rest):
        return x, [first, second], list(rest), text, True, saves, -1, False

    torch.library.opcheck(ops.formula_op, arguments(*tensors))
    check(fn, products, tensors, lambda *each: ops.formula_op(*arguments(*each))[0])
    with FlopCounterMode(display=False) as counter:
        ops.formula_op(*arguments(*tensors))
    assert counter.get_total_flops() == 2 * 2 * 15 * 16 * 8
    with pytest.raises(TypeError, match="16-bit dtype"):
        ops.formula_op(*arguments(*(one.float() for one in tensors)))


@pytest.mark.stored
def test_a_stored_program_keeps_its_meaning(device):
    text = (Path(__file__).parents[1] / "stored" / "formula_1.json").read_text(encoding="utf-8")

    def stored(x, weight, *rest):
        return ops.formula_op(x, [weight], list(rest), text, False, True, -1, False)[0]

    check(one_of_each, 1, operands((9,), 16, 8, 1, "scrt", device), stored)


class Branch(nn.Module):
    def __init__(self, tensors):
        super().__init__()
        self.weight, self.scale = (nn.Parameter(one.detach()) for one in tensors[1:3])
        self.function = scaled_branch

    def forward(self, x, residual):
        return self.function(x, self.weight, self.scale, residual)


def test_export_pickling_and_checkpointing(device):
    x, _, _, residual = tensors = operands((40,), 24, 16, 1, "ct", device)
    y = (branch := Branch(tensors))(x, residual)
    torch.export.save(torch.export.export(branch, (x, residual)), stored := io.BytesIO())
    assert torch.equal(torch.export.load(io.BytesIO(stored.getvalue())).module()(x, residual), y)
    assert torch.equal(pickle.loads(pickle.dumps(branch))(x, residual), y)
    again = checkpoint(wg.epilogue(lambda y, s, r: r + s * torch.tanh(y / 30)), *tensors, use_reentrant=False)
    assert torch.equal(*(torch.autograd.grad(one.sum(), x)[0] for one in (y, again)))


@pytest.mark.gpu
def test_a_cuda_graph_after_a_warm_up():
    tensors, graph = operands((64,), 128, 64, 1, "ct", "cuda"), torch.cuda.CUDAGraph()

    def step():
        y = scaled_branch(*tensors)
        return y.detach(), *torch.autograd.grad(y, tensors, y.detach())

    with torch.cuda.stream(torch.cuda.Stream()):
        step()
    with torch.cuda.graph(graph):
        replayed = step()
    tensors[0].detach().mul_(-3)
    graph.replay()
    assert all(map(torch.equal, replayed, step()))


@pytest.mark.gpu
def test_batch_invariance():
    x, weight, scale, residual = (one.detach() for one in operands((2000,), 1024, 1024, 1, "ct", "cuda"))
    with wg.batch_invariant():
        whole = scaled_branch(x, weight * 30, scale, residual)
        assert all(torch.equal(scaled_branch(x[:m], weight * 30, scale, residual[:m]), whole[:m]) for m in (1, 100))


def test_a_second_derivative(device):
    tensors, results = operands((20,), 16, 8, 1, "scrt", device, torch.half), []
    for function, own in [
        (wg.epilogue(one_of_each), tensors),
        (as_written(one_of_each, 1), [t.double() for t in tensors]),
    ]:
        (gradient,) = torch.autograd.grad(function(*own).sum(), own[0], create_graph=True)
        results.append(torch.autograd.grad(gradient.square().sum(), own[1])[0].double())
    assert (results[0] - results[1]).norm() < 0.01 * results[1].norm()


@each_transform
def test_torch_func(device, transform):
    x, weight = (one.detach() for one in operands((3,), 8, 8, 1, "", device, torch.float64))
    torch.testing.assert_close(
        *(transform(lambda x, f=f: f(x, weight), x) for f in (wg.epilogue(F.mish), as_written(F.mish, 1)))
    )


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda x, w, s, r: (x,), TypeError, "takes x and 1 weights"),
        (lambda x, w, s, r: (x, w.T, s, r), ValueError, r"weight has shape \[16, 24\]"),
        (lambda x, w, s, r: (x, w.float(), s, r), TypeError, "is torch.float32, but must have the dtype of x"),
        (lambda x, w, s, r: (x, w, s[:5], r), ValueError, r"tensor 0 has shape \[5\], which does not broadcast"),
        (lambda x, w, s, r: (x, w, s, r[None]), ValueError, "tensor 1 has shape"),
        (lambda x, w, s, r: (x, w, s.long(), r), TypeError, "tensor 0 is torch.int64"),
        (lambda x, w, s, r: (x, w, 2.0, r), TypeError, "is a float; fn must capture its numbers"),
        (lambda x, w, s, r: (x, w, s.to("meta"), r), RuntimeError, "tensor 0 is on device meta"),
        (lambda x, w, s, r: (x, w, s), TypeError, "missing 1 required positional argument: 'residual'"),
        (lambda x, w, s, r: (x, w, *[s] * 5), ValueError, "5 of them for each column"),
    ],
)
def test_bad_arguments_are_named(device, change, error, message):
    with pytest.raises(error, match=message):
        scaled_branch(*change(*operands((4,), 24, 16, 1, "ct", device)))


@pytest.mark.parametrize("products", [0, 3, True, math.nan])
def test_one_or_two_products(products):
    with pytest.raises(ValueError, match="products must be 1 or 2"):
        wg.epilogue(torch.tanh, products=products)


class Tails(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.scale = nn.Linear(32, 64), nn.Linear(64, 32), nn.Parameter(torch.randn(32))

    def forward(self, x):
        y = self.second(F.mish(self.first(x)))
        return (x + self.scale * torch.where(x > 0, y, 0.1 * y)).softmax(-1)


@pytest.mark.gpu
@pytest.mark.parametrize("autocasts", [False, True])
def test_the_compile_backend_can_make_epilogues_of_tails(autocasts):
    model, x = Tails().cuda().bfloat16(), randn(3, 50, 32, device="cuda")
    model, x = (model.float(), x.float()) if autocasts else (model, x)
    for option in (True, False):
        torch.compiler.reset()
        compiled = torch.compile(model, backend="warpgemm", options={"warpgemm.epilogues": option}, fullgraph=True)
        with torch.autocast("cuda", torch.bfloat16, enabled=autocasts):
            y, want = compiled(x), model(x)
            with profiled() as events:
                compiled(x)
        assert gpu_kernels(events).count("warpgemm_formula_product") == 2 * option
        gradients = [torch.autograd.grad(one.square().sum(), model.first.weight)[0] for one in (y, want)]
        for ours, theirs in [(y, want), gradients]:
            assert (ours.dtype, bool((ours - theirs).norm() < 0.04 * theirs.norm())) == (theirs.dtype, True)
