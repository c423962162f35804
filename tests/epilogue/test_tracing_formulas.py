"""From a Python function to a program and to source, with no GPU."""

import json
import math
import os
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from support import formulas
from torch import fx, nn
from torch._subclasses import FakeTensor, FakeTensorMode

import warpgemm as wg
from buildsupport import toolkit
from warpgemm._epilogue import compiler, kernels, source
from warpgemm._epilogue.program import FUNCTIONS, parse
from warpgemm._epilogue.source import Slot, Span
from warpgemm._epilogue.tails import fuse_tails
from warpgemm._epilogue.tracing import trace


class StraightThrough(torch.autograd.Function):
    forward = staticmethod(lambda context, x: x.round())
    backward = staticmethod(lambda context, gradient: 3 * gradient)


OF_ONE = {
    **{
        name: getattr(torch, name)
        for name in ["abs", "ceil", "cosh", "exp", "exp2", "expm1", "floor", "log", "log10", "log1p", "log2", "logit"]
    },
    **{
        name: getattr(torch, name)
        for name in ["nan_to_num", "reciprocal", "round", "rsqrt", "sign", "sinh", "sqrt", "tan", "trunc"]
    },
    **{
        name: getattr(F, name)
        for name in ["celu", "hardshrink", "hardsigmoid", "hardswish", "hardtanh", "leaky_relu", "relu"]
    },
    **{name: getattr(F, name) for name in ["relu6", "selu", "softshrink"]},
    **{f"drawn {number}": fn for number, fn in enumerate(formulas.UNARY)},
    "in place": lambda y: F.relu(y.mul_(2).add_(0.5), inplace=True),
    "in place through an alias": lambda y: (y.detach().mul_(2), y + 1)[1],
    "modules": nn.Sequential(nn.SiLU(inplace=True), nn.Dropout(0.5).eval(), nn.Threshold(0.1, -2.0)),
    "powers": lambda y: y**3 - y**-2 + 2**y + y**0 + y.abs() ** 0.5 + y**9,
    "truth values": lambda y: ((y > 0) & ~(y >= 1) | (y == -2) ^ (y != 3)) * y + ((y < 0) + (y <= -1)).float(),
    "masks": lambda y: y.masked_fill(y.isnan() | y.isinf() | (y < -1), -math.inf) + torch.ones_like(y),
    "casts": lambda y: y.to(torch.bfloat16).float() + y.int() + y.bool() + y.double().float(),
    "detach": lambda y: y + (y.round() - y).detach(),
    "own derivative": StraightThrough.apply,
    "own tensor": lambda y: torch.maximum(y, torch.tensor(0.5)) + torch.full_like(y, 2) - (1 - y),
}
OF_TWO = {
    **{name: getattr(torch, name) for name in ["div", "maximum", "minimum", "pow", "xlogy"]},
    **{f"drawn {number}": fn for number, fn in enumerate(formulas.BINARY)},
    "bounds": lambda y, bound: y.clamp(-bound.abs(), bound.abs()),
    "alpha": lambda y, other: torch.sub(y, other, alpha=3) + torch.addcdiv(y, y, other),
}


@pytest.mark.parametrize(
    ("fn", "count"),
    [*((fn, 1) for fn in OF_ONE.values()), *((fn, 2) for fn in OF_TWO.values())],
    ids=[*OF_ONE, *(f"{name} of two" for name in OF_TWO)],
)
def test_a_program_has_the_functions_values_and_autograds_gradients(fn, count):
    program = parse(trace(fn, 1, [False] * (count - 1)).text())
    inputs = [(torch.randn(500, dtype=torch.float64) * 2).requires_grad_() for _ in range(count)]
    incoming, exact = torch.randn(500, dtype=torch.float64), fn(*(one.clone() for one in inputs))
    gradients = torch.autograd.grad(exact, inputs, incoming.to(exact.dtype), materialize_grads=True)
    got = program.evaluate([*inputs, incoming], [program.result, *program.gradients])
    for ours, want in zip(got, [exact, *gradients], strict=True):
        torch.testing.assert_close(ours.expand(500), want.double(), rtol=1e-5, atol=1e-6, equal_nan=True)


def many_steps(y):
    for _ in range(97):
        y = y.tanh()
    return y


def clear_first_rows(y):
    y[:8] = 0
    return y


CAPTURED = torch.ones(())


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda y: y.softmax(-1), "uses softmax, which is not element-wise"),
        (lambda y: y - y.mean(-1, keepdim=True), "uses mean, which is not element-wise"),
        (lambda y: y.sum(), "uses sum, which is not element-wise"),
        (lambda y: y @ y, "uses mm, which is not element-wise"),
        (lambda y: y.cumsum(1), "uses cumsum"),
        (lambda y, scale: y * scale[:, None], "uses (slice|unsqueeze)"),
        (lambda y: y[..., :8], "uses slice, which is not element-wise"),
        (clear_first_rows, "uses slice, which is not element-wise"),
        (lambda y: F.layer_norm(y, (4,)), "uses layer_norm"),
        (lambda y: F.dropout(y, 0.5), "uses bernoulli"),
        (lambda y: y + torch.rand_like(y), "uses rand_like"),
        (torch.special.digamma, "uses digamma, which is not supported"),
        (lambda y: torch.div(y, 2, rounding_mode="floor"), "rounding_mode='floor', which is not supported"),
        (lambda y: y / math.sqrt(y.shape[-1]), "reads a tensor's shape"),
        (lambda y: y * len(y), "reads a tensor's __len__"),
        (lambda y, flag: y if flag else -y, "calls __bool__"),
        (lambda y: y * CAPTURED, "captures a tensor"),
        (nn.PReLU(), "captures a tensor"),
        (lambda y, residual: residual.add_(y), "changes one of its tensors in place"),
        (lambda y: (y, y), "returns tuple"),
        (many_steps, "'many_steps' has 97 steps, but the limit is 96"),
        (lambda y, a, b, c, d, e, f, g, h, i: y, "takes 9 tensors, but the limit is 8"),
    ],
)
def test_what_no_epilogue_can_do_is_refused_at_once(fn, message):
    x = torch.ones(2, 2)
    with pytest.raises(ValueError, match=message):
        wg.epilogue(fn)(x, x) if fn is torch.special.digamma else wg.epilogue(fn)


@pytest.mark.parametrize(
    "damage",
    [
        lambda fields: fields[3].append(["exit(1); tanh", [0]]),
        lambda fields: fields[3].append("1.0F; exit(1)"),
        lambda fields: fields[3].append(["tanh", ["0"]]),
        lambda fields: fields[3].append(["tanh", [99]]),
        lambda fields: fields[3].append(["add", [0]]),
        lambda fields: fields.__setitem__(4, 1),
        lambda fields: fields.__setitem__(1, 3),
        lambda fields: fields.pop(),
    ],
)
def test_a_damaged_program_is_refused(damage):
    damage(fields := json.loads(trace(torch.tanh, 1, []).text()))
    with pytest.raises(ValueError, match="not the text of a formula"):
        parse(json.dumps(fields))


def test_a_later_format_is_named():
    with pytest.raises(ValueError, match="has format 2, but this release reads only 1"):
        parse("[2]")


def test_the_users_names_and_numbers_reach_the_source_only_as_data():
    class Sly(float):
        __repr__ = __str__ = lambda self: "exit(1)"
        __format__ = lambda self, _: "exit(1)"  # noqa: E731

    def fn(y, sly_argument):
        return torch.where(y > Sly(0.5), y * 1e300, math.nan) - sly_argument

    fn.__name__ = "*/ exit(1); /*"
    x = torch.ones(2, 2, dtype=torch.half)
    text = wg.epilogue(fn).explain(x, x, x[0]).source
    assert not re.search("exit|sly", text)
    assert all(part in text for part in ("5.000000000e-01F", "INFINITY", "NAN", "{Span::Column, false}"))


def test_a_captured_number_need_not_be_set_when_the_function_is_decorated(monkeypatch):
    x, cap = torch.ones(2, 2, dtype=torch.half), None
    late = wg.epilogue(lambda y: (y if cap is None else y.clamp(max=cap)) * factor + SHIFT)  # noqa: F821
    compiled = torch.compile(late, backend="eager", fullgraph=True)
    for numbers in [(None, 3.0, 4.0), (1.5, 3.0, 4.0), (1.5, 5.0, 4.0), (1.5, 5.0, 6.0), (None, 5.0, 6.0)]:
        cap, factor, shift = numbers
        monkeypatch.setitem(globals(), "SHIFT", shift)
        constants = re.findall(r"= (\S+)F;", late.explain(x, x).source)
        assert list(map(float, constants)) == [number for number in numbers if number is not None]
        assert compiled(x, x).unique().item() == (cap or 2) * factor + shift


@pytest.mark.parametrize(("method", "device", "trains"), [("cpu", "cpu", True), ("detach", "cuda:0", False)])
def test_the_backend_fuses_no_step_that_leaves_the_gpu_or_autograd(method, device, trains):
    graph = fx.Graph()
    x = graph.placeholder("x")
    layer = graph.call_function(torch.ops.warpgemm.linear.default, (x, x, None, None), {"activation": None})
    step = graph.call_function(F.mish, (layer,))
    graph.output(last := graph.call_method(method, (step,)))
    mode, meta = FakeTensorMode(), torch.empty(8, 8, dtype=torch.half, device="meta")
    for node in (x, layer, step):
        node.meta["example_value"] = FakeTensor(mode, meta, torch.device("cuda:0")).requires_grad_()
    last.meta["example_value"] = FakeTensor(mode, meta, torch.device(device)).requires_grad_(trains)
    layer.meta["is_mlp"] = True
    fuse_tails(graph)
    assert list(graph.nodes)[-2] is last
    assert last.args[0].args[0].target is torch.ops.warpgemm._formula.default


def every_step():
    """A program that uses each of them."""
    steps = [[name, list(range(count))] for name, (count, _) in FUNCTIONS.items()]
    steps += [["add", [4 + i, 3 + len(FUNCTIONS) + i]] for i in range(len(FUNCTIONS) - 1)]
    return json.dumps([1, 1, 2, steps, 3 + len(steps), [None] * 3])


def test_the_gpu_has_each_step():
    form = kernels.Form(every_step(), torch.half, (Slot(Span.Row, True), Slot(Span.Tile, False)), False)
    assert all(f" {name}(" in kernels.forward_functor(form) for name in FUNCTIONS)
    for capability in (75, 90):
        assert compiler.compile_source(source.kernel(kernels.forward_functor(form), 1, source.PASS), capability)


@pytest.mark.parametrize("seed", range(8))
def test_a_drawn_formula_compiles_into_each_kernel(seed):
    fn, products, spans = formulas.drawn(seed)
    dtype = (torch.half, torch.bfloat16)[seed % 2]
    tensors = formulas.operands((3,), 8, 8, products, spans.capitalize(), "cpu", dtype)[1 + products :]
    form = kernels.form_of(trace(fn, products, [False] * len(spans)).text(), dtype, tensors, is_wide=seed == 3)
    number = seed if products == 1 or seed != 2 else 3
    capability = {6: 80, 7: 120}.get(number, 90)
    backward, *_ = kernels.backward_functor(form, range(products + len(spans)))
    for functor, kernel in [(kernels.forward_functor(form), number), (backward, source.PASS)]:
        assert compiler.compile_source(source.kernel(functor, products, kernel), capability).startswith(b"\x7fELF")


def test_the_shown_source_is_c_plus_plus_that_nvcc_takes(tmp_path):
    x = torch.ones(2, 2, dtype=torch.bfloat16)
    (tmp_path / "shown.cu").write_text(wg.epilogue(F.mish).explain(x, x).source)
    nvcc = [toolkit.require() / "bin" / "nvcc", "-std=c++20", "-ptx", f"-I{wg.include_dir()}"]
    subprocess.run([*nvcc, tmp_path / "shown.cu", "-o", tmp_path / "out"], check=True)


@pytest.fixture
def compilations(tmp_path, monkeypatch):
    monkeypatch.setenv("WARPGEMM_CACHE", str(tmp_path / "cache"))
    made = []
    monkeypatch.setattr(compiler, "compile_source", lambda *given: made.append(given) or repr(given).encode() * 9999)
    return made


def test_the_cache_is_by_source_architecture_and_library(compilations, monkeypatch):
    for given in [("a", 90), ("a", 90), ("b", 90), ("a", 80), ("b", 90)]:
        assert compiler.machine_code(*given) == repr(given).encode() * 9999
    monkeypatch.setattr(compiler, "SOURCE_DIGEST", "another")
    compiler.machine_code("a", 90)
    assert compilations == [("a", 90), ("b", 90), ("a", 80), ("a", 90)]


@pytest.mark.parametrize(
    "damage", [lambda entry: b"", lambda entry: entry[:-1], lambda entry: entry[:99] + b"x" + entry[100:]]
)
def test_a_damaged_entry_is_compiled_again(compilations, tmp_path, damage):
    code = compiler.machine_code("a", 90)
    (entry,) = (tmp_path / "cache" / "kernels").iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert [compiler.machine_code("a", 90) for _ in range(2)] == [code] * 2
    assert len(compilations) == 2


def test_a_cache_that_cannot_be_written_does_no_harm(compilations, tmp_path):
    (tmp_path / "cache").write_text("a file")
    assert compiler.machine_code("a", 90) == compiler.machine_code("a", 90)
    assert len(compilations) == 2


def test_writers_of_one_entry_do_not_disturb_each_other(compilations, tmp_path):
    with ThreadPoolExecutor(8) as threads:
        assert len(set(threads.map(lambda _: compiler.machine_code("a", 90), range(64)))) == 1
    assert len(os.listdir(tmp_path / "cache" / "kernels")) == 1
