"""Converted models under plain `torch.compile`, `torch.export`, AOTInductor and `FlopCounterMode`."""

import copy
import io

import pytest
import torch
from support.families import FAMILIES, build, forward, step
from support.oracle import assert_llama_step_on_our_kernels, gpu_kernels, profiled, relative_error, vendor_products
from support.workflows import assert_same_step, pair
from torch import nn
from torch.utils.flop_counter import FlopCounterMode
from transformers.activations import ACT2FN

import warpgemm as wg

FIRST_OP = {"mlp": "warpgemm::_gemm_saving", "gated_mlp": "warpgemm::_gated"}


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize("training", [pytest.param(False, marks=pytest.mark.exhaustive), True])
@pytest.mark.parametrize("family", ["llama", "gemma", "phi3", "gpt2", "bert", "clip", "flan-t5", "timm", "sequential"])
def test_a_step_compiles_whole_and_stays_fused(family, training):
    model, x = build(family)
    compiled = torch.compile(wg.convert(model).train(training), backend="aot_eager", fullgraph=True)
    assert_same_step(step(model, x, compiled), step(model, x), 1e-4)
    with profiled() as events:
        forward(compiled, x)
    assert sum(event.name == FIRST_OP[FAMILIES[family].op] for event in events) >= 2


@pytest.mark.parametrize("name", ["gelu_python", "gelu_python_tanh", "gelu_accurate"])
def test_activations_that_are_methods_compile_too(name):
    model, x = wg.convert(nn.Sequential(nn.Linear(8, 8), ACT2FN[name])), torch.randn(4, 8)
    assert torch.equal(torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=True)(x), model(x))


def test_lora_compiles_whole():
    model, _, x = pair("llama", "cpu")
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    assert_same_step(step(model, x, compiled), step(model, x), 1e-4)


def test_a_child_that_is_replaced_after_compiling_takes_effect():
    model, x = build("sequential")
    compiled = torch.compile(wg.convert(model), backend="aot_eager", fullgraph=True)
    before = compiled(x)
    model[1] = nn.Tanh()
    torch.testing.assert_close(compiled(x), model(x))
    assert not torch.allclose(compiled(x), before)


def test_blocks_that_are_compiled_one_by_one_share_their_code():
    model, x = build("llama")
    first, second = (layer.mlp for layer in wg.convert(model).model.layers)
    x = torch.randn(4, 64)
    torch.compile(first, backend="aot_eager", fullgraph=True)(x)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert torch.equal(torch.compile(second, backend="aot_eager", fullgraph=True)(x), second(x))


@pytest.mark.parametrize("family", ["llama", pytest.param("bert", marks=pytest.mark.exhaustive)])
def test_one_graph_serves_every_batch_and_length(device, family):
    model, x = build(family, device)
    compiled = torch.compile(wg.convert(model, force=True), backend="aot_eager", fullgraph=True, dynamic=True)
    for call, tokens in enumerate([x, x[:2, :23].clone(), x.repeat(3, 2)]):
        with torch.compiler.set_stance("fail_on_recompile" if call > 0 else "default"):
            assert_same_step(step(model, tokens, compiled), step(model, tokens), 1e-4)


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_inductor_trains_on_our_kernels(mode):
    model, x = build("llama", "cuda", torch.bfloat16)
    expected = step(model, x)
    compiled = torch.compile(wg.convert(model), mode=mode, fullgraph=True)
    for _ in range(4):
        torch.compiler.cudagraph_mark_step_begin()
        with profiled() as events:
            results = step(model, x, compiled)
        assert all(relative_error(results[name], want) < 0.03 for name, want in expected.items())
    assert any("GraphLaunch" in event.name for event in events) == (mode == "reduce-overhead")
    assert_llama_step_on_our_kernels(events)


class Logits(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        return self.model(x, use_cache=False)[0]


def exported(family, device, strict=False):
    model, x = build(family, device, torch.bfloat16 if device == "cuda" else torch.float32)
    model = wg.convert(Logits(model), force=True)
    program = torch.export.export(model, (x,), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},), strict=strict)
    return model, program, x.repeat(2, 1)


@pytest.mark.parametrize(("family", "strict"), [("llama", False), ("llama", True), ("gpt2", False), ("bert", False)])
def test_an_exported_model_saves_and_loads(device, family, strict):
    model, program, x = exported(family, device, strict)
    torch.export.save(program, stored := io.BytesIO())
    loaded = torch.export.load(stored)
    assert str(loaded.graph).count(f"warpgemm.{FAMILIES[family].op}.") == 2
    with profiled() as events:
        y = loaded.module()(x)
    assert relative_error(y, model(x)) < (
        0.01 if device == "cuda" else 1e-6
    )  # a traced mask changes attention's kernel
    assert device == "cpu" or not [name for name in vendor_products(events) if name.startswith("aten::")]


@pytest.mark.ampere
def test_an_aotinductor_package_runs(device, tmp_path):
    model, x = build("sequential", device, torch.bfloat16 if device == "cuda" else torch.float32)
    model = wg.convert(model.append(wg.GatedMLP(64, 96).to(x)), force=True)
    with torch.no_grad():
        program = torch.export.export(model, (x,), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
        path = torch._inductor.aoti_compile_and_package(program, package_path=str(tmp_path / "model.pt2"))
    packaged, x = torch._inductor.aoti_load_package(path), x.repeat(2, 1, 1)
    with profiled() as events:
        y = packaged(x)
    assert relative_error(y, model(x)) < (0.02 if device == "cuda" else 1e-5)
    assert any(event.name == "warpgemm::_gated" for event in events)
    assert device == "cpu" or sum("warpgemm::" in name for name in gpu_kernels(events)) == 7  # six products and a norm


def flops(work):
    with FlopCounterMode(display=False) as counter:
        work()
    return counter.get_total_flops()


@pytest.mark.parametrize("family", ["llama", "gpt2", "bert"])
def test_a_converted_model_has_the_originals_flops(family):
    original, x = build(family)
    converted = wg.convert(copy.deepcopy(original))
    counts = [flops(lambda model=model: forward(model, x).sum().backward()) for model in (converted, original)]
    assert counts[0] == counts[1] > 0


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_each_function_counts_its_products(device, mode):
    x, w, v, b = (torch.randn(s, device=device, requires_grad=True) for s in [(2, 5, 8), (12, 8), (8, 12), (12,)])
    for function, products in [
        (lambda: wg.linear(x, w, b, activation="gelu"), 1),
        (lambda: wg.gemm(x, v.expand(2, 8, 12)), 1),
        (lambda: wg.gated_linear(x, w, w, b), 2),
        (lambda: wg.mlp(x, w, v, b, residual=x), 2),
        (lambda: wg.gated_mlp(x, w, w, v), 3),
    ]:
        with mode():
            assert flops(function) == products * 2 * 10 * 8 * 12
        assert flops(lambda function=function: function().sum().backward()) == 3 * products * 2 * 10 * 8 * 12
