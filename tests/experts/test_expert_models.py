"""transformers' mixtures of experts under `convert`."""

import copy
import pickle

import accelerate
import peft
import pytest
import safetensors.torch
import torch
import transformers as hf
from support.families import DECODER, forward, step
from support.oracle import our_ops, relative_error
from support.workflows import assert_same_step, rewritten
from torch import nn

import warpgemm as wg

SIZES = {**DECODER, "num_experts_per_tok": 2}
LATENT = {
    "kv_lora_rank": 16,
    "q_lora_rank": 16,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 8,
    "v_head_dim": 8,
    "head_dim": 8,
}
MODELS = {
    "qwen3_moe": {"num_experts": 6, "moe_intermediate_size": 64},
    "mixtral": {"num_local_experts": 4},
    "olmoe": {"num_experts": 6},
    "deepseek_v3": {
        "n_routed_experts": 6,
        "moe_intermediate_size": 64,
        "n_group": 1,
        "topk_group": 1,
        "first_k_dense_replace": 0,
        "num_key_value_heads": 4,
        **LATENT,
    },
    "gpt_oss": {"num_local_experts": 4},
}


def pair(name, device="cpu", dtype=torch.float32, **options):
    original = hf.AutoModelForCausalLM.from_config(hf.AutoConfig.for_model(name, **SIZES | MODELS[name]))
    for key, parameter in original.named_parameters():
        if ".experts." in key:
            parameter.data.normal_(0, 0.1)
    original = original.to(device, dtype).eval()
    return (
        wg.convert(copy.deepcopy(original), force=True, **options),
        original,
        torch.randint(3, 200, (3, 20), device=device),
    )


def experts_of(model):
    return model.model.layers[0].mlp.experts


def routed(device="cpu", dtype=torch.float32):
    return (
        torch.randn(50, 64).to(device, dtype),
        torch.randint(4, (50, 2), device=device),
        torch.rand(50, 2).to(device, dtype),
    )


def line_of_experts(model):
    return next(line for line in wg.report(model).splitlines() if ".experts " in line)


@pytest.mark.parametrize("name", MODELS)
def test_outputs_and_gradients_are_the_originals(device, name):
    ours, theirs, x = pair(name, device)
    assert_same_step(step(ours, x), step(theirs, x), 1e-4)
    ops = our_ops(lambda: forward(ours, x))
    assert (ops["moe"], ops["grouped_linear"]) == ((0, 4) if name == "gpt_oss" else (2, 0))
    assert ("two grouped products" if name == "gpt_oss" else "down(silu(gate(x)) * up(x))") in line_of_experts(ours)
    assert list(ours.state_dict()) == list(theirs.state_dict())


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("name", ["mixtral", "gpt_oss"])
def test_in_16_bits_they_are_as_accurate_as_the_originals(device, name, autocast):
    """A whole model's errors would be those of the tokens whose choice of experts flips."""
    ours, theirs = map(experts_of, pair(name, device, torch.bfloat16)[:2])
    x, index, weights = routed(device, torch.float32 if autocast else torch.bfloat16)
    exact = copy.deepcopy(theirs).double()
    exact.config._experts_implementation = "eager"
    exact = exact(x.double(), index, weights.double())
    with torch.autocast(device, torch.bfloat16, enabled=autocast):
        got, want = ours(x, index, weights), theirs(x, index, weights)
    assert got.dtype == want.dtype
    assert relative_error(got, exact) <= 1.2 * relative_error(want, exact)


@pytest.mark.parametrize("change", ["hook", "activation", "gate"])
def test_a_change_to_the_gate_takes_effect_and_shows(change):
    ours, theirs, x = pair("mixtral")
    for model in (ours, theirs):
        for layer in model.model.layers:
            experts = layer.mlp.experts
            if change == "hook":
                experts.act_fn.register_forward_hook(lambda _module, _inputs, y: y * 2)
            elif change == "activation":
                experts.act_fn = nn.Softplus()
            else:
                experts._apply_gate = lambda both: both[:, ::2].clamp(max=0.1)
    assert_same_step(step(ours, x), step(theirs, x), 1e-4)
    assert "two grouped products" in line_of_experts(ours)


def test_another_implementation_that_was_asked_for_stays(monkeypatch):
    ours, _, x = pair("mixtral")
    monkeypatch.setitem(hf.integrations.moe.ExpertsInterface._global_mapping, "own", lambda _module, x, *_: x)
    ours.config._experts_implementation = "own"
    assert not our_ops(lambda: forward(ours, x))["moe"]
    assert "asks for the implementation 'own'" in line_of_experts(ours)


def test_a_filter_can_leave_them():
    ours, _, x = pair("mixtral", filter=lambda _module, name: "experts" not in name)
    assert not our_ops(lambda: forward(ours, x))["moe"]
    assert "the filter refused it" in line_of_experts(ours)


@pytest.mark.parametrize("quantize", [None, "int4_weight", "fp8"])
def test_they_compile_pickle_load_and_revert(device, quantize):
    ours, theirs, x = pair("qwen3_moe", device, quantize=quantize)
    want = forward(ours, x)
    torch.testing.assert_close(
        forward(torch.compile(ours, fullgraph=True, backend="aot_eager"), x), want, rtol=1e-3, atol=1e-3
    )
    assert torch.equal(forward(pickle.loads(pickle.dumps(ours)), x), want)
    other = pair("qwen3_moe", device, quantize=quantize)[0]
    other.load_state_dict(ours.state_dict())
    assert torch.equal(forward(other, x), want)
    wg.revert(ours)
    assert [type(module) for module in ours.modules()] == [type(module) for module in theirs.modules()]
    assert [(key, one.shape) for key, one in ours.state_dict().items()] == [
        (key, one.shape) for key, one in theirs.state_dict().items()
    ]


def test_they_stay_fused_when_compiled(device):
    ours, _, x = pair("mixtral", device)
    compiled, ops = rewritten(ours)
    assert_same_step(step(ours, x, compiled), step(ours, x), 1e-4)
    assert ops["moe"] == 2


@pytest.mark.parametrize("is_hooked", [False, True])
@pytest.mark.parametrize(("scheme", "tolerance"), [("int4_weight", 0.01), ("fp8", 0.07)])
def test_quantized_experts_compute_with_their_rounded_weights(device, scheme, tolerance, is_hooked):
    ours, theirs, _ = pair("qwen3_moe", device, torch.bfloat16, quantize=scheme, group_size=32)
    assert sum(one.nbytes for one in experts_of(ours).state_dict().values()) < 0.6 * sum(
        one.nbytes for one in experts_of(theirs).parameters()
    )
    assert f"quantized to {scheme}" in wg.report(ours)
    if is_hooked:
        experts_of(ours).act_fn.register_forward_hook(lambda *_: None)
    inputs = routed(device, torch.bfloat16)
    got = experts_of(ours)(*inputs)
    assert relative_error(got, experts_of(wg.revert(ours))(*inputs).double()) < tolerance
    assert relative_error(got, experts_of(theirs)(*inputs).double()) < 0.25


def test_the_report_says_why_experts_stay_dense():
    assert "only plain gated experts" in line_of_experts(pair("gpt_oss", quantize="fp8")[0])


def test_experts_that_cannot_be_packed_leave_the_model_unchanged():
    _, model, _ = pair("mixtral")
    model.model.layers[1].mlp.experts.down_proj.data[1, 2, 3] = torch.inf
    kinds = [type(module) for module in model.modules()]
    with pytest.raises(ValueError, match=r"model\.layers\.1\.mlp\.experts: "):
        wg.convert(model, quantize="int4_weight")
    assert [type(module) for module in model.modules()] == kinds


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_checkpointing(device, is_reentrant):
    ours, theirs, x = pair("qwen3_moe", device)
    ours.gradient_checkpointing_enable({"use_reentrant": is_reentrant})
    for model in (ours, theirs):
        model.train()(x, labels=x, use_cache=False).loss.backward()
    torch.testing.assert_close(
        [one.grad for one in ours.parameters()], [one.grad for one in theirs.parameters()], rtol=1e-3, atol=1e-5
    )


@pytest.mark.parametrize("name", MODELS)
def test_under_batch_invariant_a_token_gets_the_same_bits_from_the_router_and_its_experts(device, name):
    ours = pair(name, device, torch.bfloat16)[0].model.layers[0].mlp
    x = torch.randn(1, 300 if device == "cuda" else 30, 64).to(device, torch.bfloat16)
    with wg.batch_invariant():
        whole, part = (ours(rows) for rows in (x, x[:, 5:8]))
    whole, part = (one[0] if isinstance(one, tuple) else one for one in (whole, part))
    assert torch.equal(whole[:, 5:8], part)


def test_adapters_on_the_parameters_train_and_merge():
    ours, theirs, x = pair("qwen3_moe")
    targets = {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
    adapted = []
    for model in (ours, theirs):
        torch.manual_seed(0)
        adapted.append(peft.get_peft_model(model, peft.LoraConfig(r=4, init_lora_weights=False, **targets)))
    assert_same_step(step(adapted[0], x), step(adapted[1], x), 1e-4)
    assert our_ops(lambda: forward(adapted[0], x))["moe"] == 2
    want = forward(adapted[1], x)
    torch.testing.assert_close(forward(adapted[0].merge_and_unload(), x), want, rtol=1e-4, atol=1e-5)


def test_an_adapter_on_quantized_experts_is_refused_with_advice_that_works():
    ours, _, x = pair("qwen3_moe", quantize="int4_weight")
    want = forward(ours, x)
    excluding = peft.LoraConfig(target_modules="all-linear", exclude_modules=r".*\.experts\..*")
    torch.testing.assert_close(forward(peft.get_peft_model(copy.deepcopy(ours), excluding), x), want)

    adapted = peft.get_peft_model(ours, peft.LoraConfig(target_modules="all-linear"))
    with pytest.raises(TypeError, match="quantized experts take no adapters") as error:
        adapted(x)
    assert excluding.exclude_modules in str(error.value)
    assert "it will raise" in line_of_experts(adapted)
    torch.testing.assert_close(forward(wg.revert(adapted), x), want, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("quantize", ["int4_weight", "fp8"])
@pytest.mark.parametrize("name", ["mixtral", "qwen3_moe"])
def test_what_save_pretrained_stores_of_quantized_experts_loads_into_an_empty_model(tmp_path, name, quantize):
    saved, _, x = pair(name, quantize=quantize)
    saved.save_pretrained(tmp_path)
    with accelerate.init_empty_weights():
        loaded = hf.AutoModelForCausalLM.from_config(hf.AutoConfig.from_pretrained(tmp_path))
    wg.convert(loaded.eval(), force=True, quantize=quantize)
    loaded.load_state_dict(safetensors.torch.load_file(tmp_path / "model.safetensors"), assign=True)
    assert torch.equal(forward(loaded, x), forward(saved, x))


@pytest.mark.parametrize(("scheme", "tolerance"), [("int4_weight", 0.02), ("fp8", 0.07)])
def test_a_cast_keeps_quantized_experts(device, scheme, tolerance):
    experts = experts_of(pair("qwen3_moe", device, quantize=scheme)[0])
    x, index, weights = routed(device)
    want = experts(x, index, weights)
    assert relative_error(experts.bfloat16()(x.bfloat16(), index, weights), want.double()) < tolerance
    assert torch.equal(experts.float()(x, index, weights), want)
