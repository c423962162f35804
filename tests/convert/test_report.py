"""`report` against what really runs, the warning of `convert`, and `batch_invariant()` on partly covered models."""

import copy
import functools
import re
import warnings

import accelerate
import pytest
import torch
import torch.nn.functional as F
import transformers
from support.families import DECODER, TEXT, build, forward
from support.oracle import our_ops
from support.small_blocks import Gated, block
from support.workflows import adapt
from torch import nn

import warpgemm as wg
from warpgemm._runtime import parity


def counts(model):
    return {status: int(count) for count, status in re.findall(r"(\d+) (\w+)", wg.report(model).splitlines()[-1])}


def share(model):
    return int(re.search(r"serve (\d+)% of the weights", wg.report(model))[1])


def line_of(model, name):
    (line,) = (line for line in wg.report(model).splitlines() if name in line.split()[0])
    return line


def deep_llama():
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**{**DECODER, "num_hidden_layers": 30}))


def mixtral():
    return transformers.MixtralForCausalLM(transformers.MixtralConfig(**DECODER, num_local_experts=4))


@pytest.mark.parametrize(
    "prepare", [wg.convert, lambda m: adapt(wg.convert(m)), lambda m: wg.convert(adapt(m), quantize="int8")]
)
def test_thirty_layers_take_a_few_lines(prepare):
    model = prepare(deep_llama())
    assert len(wg.report(model).splitlines()) <= 12
    assert counts(model)["fused"] == 31
    assert "layers.[0-29] " in wg.report(model)


def test_a_layer_that_differs_keeps_a_line_of_its_own():
    model = wg.convert(deep_llama())
    model.model.layers[3].mlp.up_proj.register_forward_hook(lambda *_: None)
    assert " fused " in line_of(model, "layers.[0-2,4-29]")
    assert re.search(r"layers\.3\.mlp +left .* up_proj has a hook", wg.report(model))


def test_the_share_counts_each_weight_once():
    model = nn.Sequential(nn.Embedding(100, 10), nn.Linear(10, 200, False), nn.Linear(200, 5, False))
    assert share(model) == 0
    assert share(wg.convert(model, filter=lambda module, name: name != "2")) == 50
    assert "25% are embeddings" in wg.report(model)
    assert share(wg.convert(model, quantize="int4_weight")) == 75


def test_experts_count_in_the_share_once_they_are_converted():
    model = wg.convert(mixtral(), filter=lambda _module, name: "experts" not in name)
    experts = sum(p.numel() for name, p in model.named_parameters() if ".experts." in name) / model.num_parameters()
    before = share(model)
    assert share(wg.convert(model)) - before == pytest.approx(100 * experts, abs=1)


def test_experts_that_declare_no_form_are_named_with_their_share():
    config = transformers.Llama4TextConfig(**DECODER, num_local_experts=4, intermediate_size_mlp=64)
    model = wg.convert(transformers.Llama4ForCausalLM(config))
    experts = sum(p.numel() for name, p in model.named_parameters() if ".experts." in name) / model.num_parameters()
    assert f" left       its own weights, {experts:.1%} of the model's" in line_of(model, ".experts")
    assert share(model) < 100 * (1 - experts)


def test_adapters_say_whose_kernels_they_use():
    model = adapt(wg.convert(build("llama")[0]))
    assert "; with LoRA" in wg.report(model)
    assert "(adapters)" not in wg.report(model)
    assert " left " in line_of(model.requires_grad_(), "(adapters)")
    assert "its LoRA adapters are products of their own" in wg.report(model)
    assert " converted " in line_of(wg.convert(model), "(adapters)")
    with model.disable_adapter():
        assert "LoRA" not in wg.report(model)


def test_mpnet_fuses_as_its_report_says():
    model = wg.convert(transformers.MPNetModel(transformers.MPNetConfig(**TEXT)).eval())
    assert "layer.[0-1]  " in next(line for line in wg.report(model).splitlines() if "gelu" in line)
    assert our_ops(lambda: model(torch.randint(3, 200, (2, 8))))["mlp"] == 2


def test_a_call_that_stays_unfused_shows():
    def forward(self, x, mask=None):
        y = self.down_proj(F.gelu(self.up_proj(x)))
        return y if mask is None or not mask.any() else y * mask

    model, x = wg.convert(block(forward)), torch.randn(2, 8).double()
    assert "only in calls that take this branch" in line_of(model, "(the")
    model(x, x)
    assert "left       for now, since its latest call passed an argument" in line_of(model, "(the")
    model(x)
    assert " fused " in line_of(model, "(the")


@pytest.mark.parametrize(("training", "batch_first"), [(False, True), (False, False), (True, True)])
@torch.no_grad()
def test_an_encoders_fast_path_shows(training, batch_first):
    model = wg.convert(nn.TransformerEncoderLayer(16, 2, 32, dropout=0, batch_first=batch_first)).train(training)
    is_fused = bool(our_ops(lambda: model(torch.randn(2, 5, 16))))
    assert is_fused == (training or not batch_first)
    assert (counts(model)["fused"] > 0, share(model) > 0, "fast path" not in wg.report(model)) == (is_fused,) * 3
    assert "never calls it" in line_of(model, "out_proj")


def test_the_autocast_that_a_trainer_puts_around_forward_counts(device):
    """16 bits fuse on an H100 and fp32 on the CPU, so the answer changes on both."""
    model, x = build("llama", device)
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    prepared = accelerate.Accelerator(mixed_precision="bf16", cpu=device == "cpu").prepare(model)
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    wg.convert(prepared)
    expected = 2 if device == "cuda" and parity.is_at_parity(x.device, torch.bfloat16, True) else 0
    assert our_ops(lambda: forward(prepared, x))["gated_mlp"] == expected
    assert counts(prepared)["fused"] == expected + bool(expected)  # and the last norm


def test_our_own_block_is_left_while_a_layer_is_hooked():
    model = wg.MLP(8, 8)
    assert counts(model) == {"fused": 1, "converted": 0, "left": 0}
    model.fc1.register_forward_hook(lambda *_: None)
    assert counts(model) == {"fused": 0, "converted": 2, "left": 1}


def test_a_name_stays_on_its_line():
    model = nn.ModuleDict({"a\nb\x1b": nn.Linear(2, 2)})
    assert wg.report(model).startswith("a\\nb\\x1b  left")


def warnings_of(work):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        work()
    return [str(one.message) for one in caught if "warpgemm" in str(one.message)]


def test_a_convert_that_changes_nothing_warns_once(device):
    if device == "cpu" and torch.cuda.is_available():
        assert not warnings_of(lambda: wg.convert(Gated().bfloat16()))  # it may yet move to the GPU
        return
    model = Gated().to(device, torch.float32 if device == "cuda" else torch.bfloat16)
    (message,) = warnings_of(lambda: wg.convert(wg.convert(copy.deepcopy(model))))
    assert re.search("will change nothing: .*force=True", message)
    assert not warnings_of(lambda: wg.convert(copy.deepcopy(model), force=True))
    assert not warnings_of(lambda: wg.convert(copy.deepcopy(model), quantize="int8"))


def test_a_model_without_layers_warns():
    assert not warnings_of(lambda: wg.convert(Gated()))
    for work in (lambda: wg.convert(nn.Conv2d(1, 1, 1)), lambda: wg.convert(Gated(), filter=lambda *_: False)):
        assert ["has no plain nn.Linear" in message for message in warnings_of(work)] == [True]


def own_forward(layer):
    layer.forward = functools.wraps(layer.forward)(lambda x: F.linear(x, layer.weight, layer.bias))
    return layer


class Theirs(nn.Linear):
    pass


class ReadsWeight(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(8, 8)

    def forward(self, x):
        return x @ self.layer.weight.T


UNCOVERED = {
    "a subclass": lambda: wg.convert(nn.Sequential(nn.Linear(8, 8), Theirs(8, 8))),
    "a filter": lambda: wg.convert(Gated(), filter=lambda module, name: name != "up_proj"),
    "a forward of its own": lambda: wg.convert(nn.Sequential(own_forward(nn.Linear(8, 8)))),
    "a parent that reads the weight": lambda: wg.convert(ReadsWeight()),
    "attention": lambda: wg.convert(nn.TransformerEncoderLayer(8, 2, 16)),
    "the fast path": lambda: wg.convert(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()),
    "later adapters": lambda: adapt(wg.convert(Gated()), ["up_proj"], lora_bias=True),
}


@pytest.mark.parametrize("cause", UNCOVERED)
@torch.no_grad()
def test_batch_invariant_raises_for_what_the_report_says_is_left(cause):
    model, x = copy.deepcopy(UNCOVERED[cause]()), torch.randn(2, 5, 8)
    assert share(model) < 100
    with wg.batch_invariant(), pytest.raises(ValueError, match=r"batch_invariant\(\) cannot be kept for"):
        model(x)
    assert model(x).shape == x.shape
    assert not nn.modules.module._global_forward_pre_hooks | nn.modules.module._global_forward_hooks


def project(x, weight):
    return F.linear(x, weight.double().t().float())


class OwnCode(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.table = nn.Linear(8, 8), nn.Embedding(8, 8)
        self.experts, self.positions = nn.ParameterList([torch.randn(8, 8)]), nn.Parameter(torch.randn(5, 8))


def own_code(forward):
    return wg.convert(type("Model", (OwnCode,), {"forward": forward})())


@pytest.mark.parametrize(
    "forward",
    [
        lambda s, x: F.linear(s.layer(x), s.table.weight, bias=s.layer.bias),
        lambda s, x: project(F.relu(s.layer(x)), s.layer.weight),
    ],
)
def test_batch_invariant_computes_the_codes_own_linear_function(forward):
    model, x = own_code(forward), torch.randn(40, 8)
    with wg.batch_invariant():
        y = model(x)
        assert torch.equal(y[7], model(x[7]))
        assert our_ops(lambda: model(x)) == {"linear": 2}
    torch.testing.assert_close(y, model(x))


@pytest.mark.parametrize(
    "forward",
    [
        lambda s, x: F.linear(s.table.weight, s.layer(x)[0]),
        lambda s, x: F.relu(s.layer(x)) @ s.layer.weight.double().t().float(),
        lambda s, x: sum(s.layer(x) @ weight for weight in s.experts),
    ],
)
def test_batch_invariant_sees_code_multiply_by_a_weight(forward):
    model = own_code(forward)
    assert re.search(r"\(the model\) +left +its own", wg.report(model))
    with wg.batch_invariant():
        with pytest.raises(ValueError, match="cannot be kept for Model: it multiplies by its weights"):
            model(torch.randn(2, 5, 8))
        assert not torch.overrides._get_current_function_mode_stack()


def test_batch_invariant_accepts_attention_beside_a_table_of_positions():
    def forward(self, x):
        query = self.layer(x + self.positions)
        return query @ query.mT

    model, x = own_code(forward), torch.randn(2, 5, 8)
    with wg.batch_invariant():
        y = model(x)
    torch.testing.assert_close(y, model(x))


def test_batch_invariant_sees_a_direct_forward_and_a_layer_that_is_added_meanwhile():
    x = torch.randn(2, 8)
    with wg.batch_invariant():
        with pytest.raises(ValueError, match="cannot be kept for up_proj"):
            UNCOVERED["a filter"]().forward(x)
        model = wg.convert(nn.Sequential(nn.Linear(8, 8)))
        model(x)
        with pytest.raises(ValueError, match="cannot be kept for 1"):
            model.append(nn.Linear(8, 8))(x)


@torch.no_grad()
def test_our_backend_keeps_invariance_for_a_layer_that_another_backend_refuses():
    torch.compiler.reset()
    model, x = UNCOVERED["a subclass"](), torch.randn(9, 8)
    with wg.batch_invariant():
        with pytest.raises(ValueError, match="cannot be kept for"):
            torch.compile(model, backend="eager")(x)
        compiled = torch.compile(model, backend="warpgemm", fullgraph=True)
        assert torch.equal(compiled(x)[:1], compiled(x[:1]))


def test_batch_invariant_raises_for_experts_that_were_left():
    model = wg.convert(mixtral(), filter=lambda _module, name: "experts" not in name)
    with wg.batch_invariant(), pytest.raises(ValueError, match=r"cannot be kept for model\.layers\.0\.mlp\.experts"):
        model(torch.randint(3, 200, (2, 8)))


@pytest.mark.parametrize("compile_", [torch.compile, lambda model, **options: model.compile(**options) or model])
def test_compiled_code_raises_too(compile_):
    torch.compiler.reset()
    covered, uncovered = (compile_(model, backend="eager") for model in (wg.convert(Gated()), UNCOVERED["a filter"]()))
    with wg.batch_invariant(), warnings.catch_warnings(record=True) as caught:
        covered(torch.randn(2, 8))
        assert our_ops(lambda: covered(torch.randn(2, 8))) == {"gated_mlp": 1}
        with pytest.raises(ValueError, match="cannot be kept for"):
            uncovered(torch.randn(2, 8))
    assert not [one for one in caught if "global hooks" in str(one.message)]


def test_the_mode_leaves_other_models_and_unused_layers_alone():
    model, x = wg.convert(Gated(), filter=lambda module, name: name != "narrow"), torch.randn(9, 8)
    with wg.batch_invariant():
        torch.testing.assert_close(wg.revert(copy.deepcopy(model))(x), model(x))
        assert torch.equal(model(x)[3], model(x[3]))
        assert our_ops(lambda: model(x)) == {"gated_mlp": 1}
