"""Whole transformer layers under `convert`: what fuses, and that everything around them keeps working."""

import copy
from collections import Counter

import pytest
import torch
import transformers as hf
from support.families import DECODER, IMAGE, TEXT, forward, step
from support.oracle import gpu_kernels, our_ops, profiled, relative_error
from support.workflows import adapt, assert_as_accurate, assert_same_step, pretrained, rewritten

import warpgemm as wg
from warpgemm._convert.fusion import guards

ROTARY, HEAD_NORMS = "with the rotary embedding", "with a norm for each head and the rotary embedding"
WIDE = {**DECODER, "hidden_size": 256, "intermediate_size": 512, "head_dim": 64}

# For each family: how often two layers and what follows them run a norm, and what the report says of its attention.
DECODERS = {
    "llama": (5, ROTARY),
    "mistral": (5, ROTARY),
    "qwen2": (5, ROTARY),
    "qwen3": (5, HEAD_NORMS),
    "gemma": (5, ROTARY),
    "gemma2": (9, ROTARY),
    "gemma3_text": (9, HEAD_NORMS),
    "phi": (3, ROTARY),
    "phi3": (5, ROTARY),
    "olmo": (5, ROTARY),
    "olmo2": (9, "in one product; the rotary embedding"),
    "granite": (5, ROTARY),
}


def perturbed(model):
    """No norm's weight stays at one, and some are zero."""
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.dim() == 1:
                parameter.add_(torch.randn_like(parameter) / 5)[::7] = 0
    return model


def decoder(name, device, dtype=torch.float32, **settings):
    """A converted model, the original, and tokens for them."""
    original = hf.AutoModelForCausalLM.from_config(hf.AutoConfig.for_model(name, **WIDE | settings))
    original = perturbed(original).to(device, dtype).eval()
    return wg.convert(copy.deepcopy(original), force=True), original, torch.randint(3, 200, (3, 40), device=device)


@pytest.mark.parametrize("name", DECODERS)
def test_a_decoders_norms_and_attention_are_fused_and_as_accurate_as_before(device, name):
    ours, theirs, x = decoder(name, device, torch.bfloat16)
    assert_as_accurate(step(ours.train(), x), step(theirs.train(), x), step(copy.deepcopy(theirs).double(), x))
    ops, report = our_ops(lambda: ours(x)), wg.report(ours)
    assert (ops["add_rms_norm"] + ops["add_layer_norm"], ops["qkv_linear"]) == (DECODERS[name][0], 2)
    assert DECODERS[name][1] in report
    assert "latest call" not in report


ENCODERS = {
    "bert": (lambda: hf.BertModel(hf.BertConfig(**TEXT)), 5, 2),
    "vit": (lambda: hf.ViTModel(hf.ViTConfig(**IMAGE)), 5, 2),
    "gpt2": (lambda: hf.GPT2Model(hf.GPT2Config(n_embd=64, n_layer=2, n_head=4, vocab_size=200)), 5, 0),  # one layer
    "whisper": (
        lambda: (
            hf.WhisperModel(
                hf.WhisperConfig(
                    d_model=96, encoder_layers=2, decoder_layers=1, num_mel_bins=8, max_source_positions=20
                )
            ).encoder
        ),
        5,
        2,
    ),
}


@pytest.mark.parametrize("name", ENCODERS)
def test_an_encoders_norms_and_input_layers_are_fused(device, name):
    build, norms, projections = ENCODERS[name]
    theirs = perturbed(build()).to(device).train()
    ours = wg.convert(copy.deepcopy(theirs), force=True)
    x = {"vit": torch.randn(2, 3, 32, 32), "whisper": torch.randn(2, 8, 40)}.get(name, torch.randint(200, (2, 9))).to(
        device
    )
    assert_same_step(step(ours, x), step(theirs, x), 2e-3)
    ops = our_ops(lambda: ours(x))
    assert (ops["add_layer_norm"], ops["qkv_linear"]) == (norms, projections)


@pytest.mark.parametrize("name", ["llama", "qwen3"])
def test_float16_activations_near_their_limit(device, name):
    ours, theirs, x = decoder(name, device, torch.float16)
    for model in (ours, theirs):
        model.model.embed_tokens.weight.data[:, 5] = 30000
        model.model.embed_tokens.weight.data[:, 6:] *= 20000
    assert_as_accurate(step(ours, x), step(theirs, x), step(copy.deepcopy(theirs).double(), x))


@pytest.mark.parametrize("name", ["llama", "qwen3", "phi"])
def test_autocast_over_float32_weights(device, name):
    ours, theirs, x = decoder(name, device)
    exact = step(copy.deepcopy(theirs).double(), x)
    steps = [step(model, x, torch.autocast(device, torch.bfloat16)(model.__call__)) for model in (ours, theirs)]
    assert_as_accurate(*steps, exact)
    assert "latest call" not in wg.report(ours)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("name", ["llama", "gemma3_text", "phi3"])
@torch.no_grad()
def test_decoding_a_padded_batch(device, name, cache, dtype):
    ours, theirs, x = decoder(name, device, dtype, sliding_window=16)
    mask = torch.ones_like(x)
    mask[0, :7] = 0

    def decoded(model):
        past = (
            hf.StaticCache(model.config, max_cache_len=40)
            if cache == "static"
            else hf.DynamicCache(config=model.config)
        )
        spans = [(0, 30), (30, 31), (31, 32), (32, 39), (39, 40)]
        steps = [model(x[:, a:b], attention_mask=mask[:, :b], past_key_values=past).logits[:, -1] for a, b in spans]
        return torch.stack(steps).double()

    assert relative_error(decoded(ours), decoded(theirs)) < (1e-5 if dtype == torch.float32 else 0.03)


def test_hooks_hidden_states_and_attention_maps(device):
    ours, theirs, x = decoder("qwen3", device, attn_implementation="eager")
    seen = Counter()
    for name in ("input_layernorm", "self_attn.k_proj", "self_attn.q_norm"):
        ours.model.layers[0].get_submodule(name).register_forward_hook(lambda *_, name=name: seen.update([name]))
    got, want = (model(x, output_hidden_states=True, output_attentions=True) for model in (ours, theirs))
    torch.testing.assert_close(
        (got.hidden_states, got.attentions), (want.hidden_states, want.attentions), rtol=1e-4, atol=1e-4
    )
    assert list(seen.values()) == [1, 1, 1]
    assert our_ops(lambda: ours(x))["qkv_linear"] == 1  # the other layer's attention fuses by itself


def test_packed_sequences(device):
    ours, theirs, x = decoder("llama", device)
    positions = torch.cat([torch.arange(size, device=device) for size in (15, 25, 40, 7, 33)]).view(3, 40)
    steps = (step(m, x, lambda x, m=m: m(x, position_ids=positions, use_cache=False)) for m in (ours, theirs))
    assert_same_step(*steps, 1e-4)


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_checkpointing(device, is_reentrant):
    ours, theirs, x = decoder("qwen3", device, use_cache=False)
    for model in (ours, theirs):
        model.train().gradient_checkpointing_enable({"use_reentrant": is_reentrant})
        model(x, labels=x).loss.backward()
    assert_same_step(*({name: p.grad for name, p in model.named_parameters()} for model in (ours, theirs)), 1e-4)


def test_revert_restores_every_class_and_result():
    ours, theirs, x = decoder("gemma2", "cpu")
    assert [type(module) for module in wg.revert(ours).modules()] == [type(module) for module in theirs.modules()]
    assert torch.equal(forward(ours, x), forward(theirs, x))


def test_the_layers_share_one_class():
    assert len({type(layer) for layer in decoder("qwen3", "cpu")[0].model.layers}) == 1


@pytest.mark.parametrize("scheme", ["int8_weight", "int4_weight"])
@pytest.mark.parametrize("has_adapters", [False, True])
def test_quantized_layers_keep_the_norms_and_the_rotation(device, scheme, has_adapters):
    _, model, x = decoder("qwen3", device, torch.bfloat16)
    ours = wg.convert(model, quantize=scheme, force=True)
    theirs = wg.revert(copy.deepcopy(ours))
    ours, theirs = (adapt(ours), adapt(theirs)) if has_adapters else (ours, theirs)
    with profiled() as events:
        assert relative_error(forward(ours, x), forward(theirs, x).double()) < 0.05
    assert any(event.name == "warpgemm::_rotate_heads" for event in events)


@pytest.mark.parametrize("dropout", [0.0, 0.1])
@pytest.mark.parametrize("targets", ["all-linear", ["q_proj", "v_proj"], ["down_proj"]], ids=str)
@pytest.mark.parametrize("name", ["qwen3", "phi"])
def test_adapters_in_the_layers_own_kernels(device, name, targets, dropout):
    targets = ["fc2"] if (name, targets) == ("phi", ["down_proj"]) else targets
    dtype = torch.float32 if dropout else torch.bfloat16  # float64 would get other masks on a GPU
    ours, theirs, x = decoder(name, device, dtype)
    ours, theirs = (adapt(model, targets, lora_dropout=dropout).to(dtype).train() for model in (ours, theirs))
    if dropout:
        assert_same_step(step(ours, x), step(theirs, x), 1e-3)
    else:
        assert_as_accurate(step(ours, x), step(theirs, x), step(copy.deepcopy(theirs).double(), x))
    assert not our_ops(lambda: forward(ours, x))["gemm"]
    assert "; with LoRA" in wg.report(ours)


def test_second_derivatives_through_adapters():
    ours, theirs, x = decoder("llama", "cpu", attn_implementation="eager")
    results = []
    for model in (adapt(ours), adapt(theirs)):
        trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
        first = torch.autograd.grad(model(x, labels=x).loss, list(trained.values()), create_graph=True)
        second = torch.autograd.grad(sum(gradient.square().sum() for gradient in first), list(trained.values()))
        results.append(dict(zip(trained, second, strict=True)))
    assert_same_step(*results, 1e-3)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", ["llama", "qwen3", "phi3", "olmo2"])
def test_the_backend_makes_the_same_fusions(device, name, dynamic):
    ours, theirs, x = decoder(name, device, torch.bfloat16 if device == "cuda" else torch.float32, use_cache=False)
    torch.compiler.reset()
    compiled, _ = rewritten(theirs, dynamic=dynamic)
    assert_same_step(step(theirs, x, compiled), step(ours, x), 0.03 if device == "cuda" else 1e-4)
    with profiled() as events:
        compiled(x)
    assert {"warpgemm::add_rms_norm", "warpgemm::qkv_linear"} <= {event.name for event in events}
    assert not any(event.name in ("aten::rsqrt", "aten::neg") and not is_inside_ours(event) for event in events)


def is_inside_ours(event):
    return event is not None and (event.name.startswith("warpgemm::") or is_inside_ours(event.cpu_parent))


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.parametrize("tokens", [1, 64, 1000])
@pytest.mark.parametrize("name", ["llama", "qwen3"])
def test_a_layer_is_seven_kernels(name, tokens):
    model = decoder(name, "cuda", torch.bfloat16)[0].model
    x = torch.randn(1, tokens, 256, device="cuda", dtype=torch.bfloat16)
    angles = model.rotary_emb(x, torch.arange(tokens, device="cuda")[None])
    with profiled() as events:
        model.layers[0](x, position_embeddings=angles)
    assert len([name for name in gpu_kernels(events) if not name.startswith("Memset")]) == 7


@pytest.mark.gpu
def test_a_large_norms_result_is_computed_again_instead_of_kept():
    x = torch.randn(16384, 1024, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    gain, weight = (
        torch.randn(shape, device="cuda", dtype=torch.bfloat16, requires_grad=True) for shape in (1024, (8, 1024))
    )
    results = {}

    def run(copies):
        y = wg.add_rms_norm(x, None, gain)[0]
        y = y.clone() if copies else y
        total = (sum(wg.qkv_linear(y, weight, weight, weight)) + wg.gated_linear(y, weight, weight)).sum()
        del y
        held = torch.cuda.memory_allocated()
        results[copies] = torch.autograd.grad(total, (gain, weight))
        return held

    assert run(copies=True) - run(copies=False) > 0.9 * x.nbytes
    torch.testing.assert_close(results[False], results[True], rtol=0, atol=0)


def test_a_trained_model_keeps_its_perplexity(device):
    name = "HuggingFaceTB/SmolLM2-135M"
    model = pretrained(hf.AutoModelForCausalLM, name, dtype=torch.bfloat16).to(device)
    text = " ".join(hf.GenerationMixin.generate.__doc__.split())
    x = pretrained(hf.AutoTokenizer, name)(text, return_tensors="pt").input_ids[:, :256].to(device)
    with torch.no_grad():
        exact = copy.deepcopy(model).float()(x, labels=x).loss
        assert abs(wg.convert(model, force=True)(x, labels=x).loss - exact) < 0.02
    assert ROTARY in wg.report(model)


def test_a_layer_checks_one_programs_guards_once_it_has_met_its_kind_of_call(monkeypatch):
    model = wg.convert(hf.LlamaForCausalLM(hf.LlamaConfig(**DECODER)))
    tokens, checks, first_failed = torch.randint(50, (2, 5)), [], guards.first_failed
    monkeypatch.setattr(guards, "first_failed", lambda *args: checks.append(args[0]) or first_failed(*args))
    for use_cache in (False, True, False):
        model(tokens, use_cache=use_cache)
        checks.clear()
        model(tokens, use_cache=use_cache)
        assert len(checks) == len(set(checks)) == len(model.model.layers) + 1
