"""PEFT's LoRA, before and after `convert`."""

import copy
import statistics
from collections import Counter

import peft
import pytest
import torch
from support.families import build, forward, step
from support.oracle import our_ops, profiled, relative_error, vendor_products
from support.workflows import adapt, assert_same_step, pair
from torch import nn

import warpgemm as wg

pytestmark = pytest.mark.filterwarnings("ignore:fan_in_fan_out")


def adapted_products(work):
    """How often it runs each op that takes an adapter: as a segment of K, or as the addend `c` of `gemm`."""
    with profiled() as events:
        work()
    names = [event.name.removeprefix("warpgemm::") for event in events]
    return Counter(name for name in names if name in ("gemm", "_qkv", "_gated_adapted", "gated_mlp"))


@pytest.mark.parametrize("converts_first", [False, True])
@pytest.mark.parametrize(
    ("family", "ops"),
    [
        ("llama", {"_qkv", "_gated_adapted"}),
        ("phi3", {"gemm"}),  # for the halves of one layer
        ("gpt2", {"gemm"}),
        ("bert", {"_qkv"}),
        ("flan-t5", {"_gated_adapted"}),
    ],
)
def test_adapters_enter_the_kernels_and_train_as_before(device, family, ops, converts_first):
    ours, theirs, x = pair(family, device, converts_first, lora_dropout=0.1)
    assert_same_step(step(ours.train(), x), step(theirs.train(), x), 1e-4)
    assert set(adapted_products(lambda: forward(ours, x))) == ops


@pytest.mark.parametrize(
    ("targets", "op"),
    [
        (["q_proj", "v_proj"], "gated_mlp"),
        *(([name], "_gated_adapted") for name in ("down_proj", "gate_proj", "up_proj")),
    ],
)
def test_what_has_no_adapter_stays_fused(device, targets, op):
    ours, theirs, x = pair("llama", device, targets=targets)
    assert_same_step(step(ours, x), step(theirs, x), 1e-4)
    assert set(adapted_products(lambda: forward(ours, x))) == {"_qkv", op}


def test_a_layer_that_is_trained_beside_its_adapter_gets_its_gradient(device):
    ours, theirs, x = pair("llama", device)
    assert_same_step(step(ours.requires_grad_(), x), step(theirs.requires_grad_(), x), 1e-4)
    assert "the layers' own parameters are trained too" in wg.report(ours)


@pytest.mark.parametrize("autocast", [False, True])
def test_fp32_adapters_on_a_bf16_model(device, autocast):
    ours, theirs, x = pair("llama", device, dtype=torch.bfloat16)
    # At their full size, random adapters make attention so sharp that either model's errors are ten times as large,
    # and differ threefold from one input to the next.
    for name, parameter in [*ours.named_parameters(), *theirs.named_parameters()]:
        parameter.data /= 16 if "lora_B" in name else 1
    exact = step(copy.deepcopy(theirs).double(), x)
    with torch.autocast(device, torch.bfloat16, enabled=autocast):
        steps = step(ours, x), step(theirs, x)
        assert our_ops(lambda: forward(ours, x))["gemm"] == (0 if autocast else 14)
    assert [value.dtype for value in steps[0].values()] == [value.dtype for value in steps[1].values()]
    ratios = [relative_error(steps[0][key], want) / relative_error(steps[1][key], want) for key, want in exact.items()]
    assert statistics.mean(ratios) <= 1.25
    assert max(ratios) <= 2.5  # a rank-4 gradient has few elements, so its error varies


@pytest.mark.parametrize("settings", [{"use_dora": True}, {"lora_bias": True}, {"use_rslora": True}], ids=str)
def test_variants_keep_their_own_arithmetic(settings):
    ours, theirs, x = pair("gpt2", "cpu", **settings)
    assert_same_step(step(ours, x), step(theirs, x), 1e-4)
    assert ("more than a plain layer" in wg.report(ours)) == ("use_rslora" not in settings)


def test_merging_disabling_and_switching_adapters(device):
    ours, theirs, x = pair("llama", device)

    def check(fused):
        torch.testing.assert_close(forward(ours, x), forward(theirs, x))
        assert our_ops(lambda: forward(ours, x))["gated_mlp"] == (2 if fused else 0)

    with ours.disable_adapter(), theirs.disable_adapter():
        check(fused=True)
    for model in (ours, theirs):
        torch.manual_seed(4)
        model.add_adapter("second", peft.LoraConfig(r=2, target_modules=["gate_proj"], init_lora_weights=False))
        model.base_model.set_adapter(["default", "second"])
    check(fused=False)
    for model in (ours, theirs):
        model.merge_adapter()
    check(fused=True)
    with ours.disable_adapter(), theirs.disable_adapter():  # which unmerges, at each layer's next call
        check(fused=True)
    ours, theirs = ours.merge_and_unload(), theirs.merge_and_unload()
    check(fused=True)


def test_a_batch_that_mixes_adapters():
    ours, theirs, x = pair("llama", "cpu")
    names = ["default", "__base__", "default"]
    torch.testing.assert_close(ours.eval()(x, adapter_names=names)[0], theirs.eval()(x, adapter_names=names)[0])


def test_an_adapter_inside_another_still_counts():
    ours, theirs, x = pair("llama", "cpu", targets=["up_proj"])
    for model in (ours, theirs):
        layer = model.base_model.model.model.layers[0].mlp.up_proj
        layer.base_layer = copy.deepcopy(layer)
    assert_same_step(step(ours, x), step(theirs, x), 1e-4)


def test_our_own_blocks_take_adapters(device):
    ours, x = adapt(nn.Sequential(wg.GatedMLP(16, 40), wg.MLP(16, 24)).to(device)), torch.randn(9, 16, device=device)
    theirs = copy.deepcopy(ours)
    for module in theirs.modules():
        module.register_forward_hook(lambda *_: None)  # so that every layer is called
    assert (set(adapted_products(lambda: ours(x))), set(adapted_products(lambda: theirs(x)))) == (
        {"_gated_adapted"},
        set(),
    )
    assert_same_step(step(ours, x), step(theirs, x), 1e-4)


@pytest.mark.gpu
@pytest.mark.hopper
def test_only_float32_adapters_own_products_run_on_cublas():
    model, x = build("llama", "cuda", torch.bfloat16)
    model = adapt(wg.convert(model))
    with profiled() as events:
        forward(model, x)
    assert sum(name.startswith("aten::") for name in vendor_products(events)) == 2 * 2 * 7
