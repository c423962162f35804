"""Real models, converted, against their originals."""

import copy
import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from support.families import FAMILIES, build, forward, step
from support.oracle import gpu_kernels, our_ops, profiled, relative_error, vendor_products
from support.workflows import assert_same_step, pretrained
from torch import nn

import warpgemm as wg

each_family = pytest.mark.parametrize("family", FAMILIES)

# A folder may stand in for the hub, on a machine with no network.
MINILM = os.environ.get("WARPGEMM_TEST_MINILM", "sentence-transformers/all-MiniLM-L6-v2")


@each_family
def test_each_block_runs_as_one_op(device, family):
    model, x = build(family, device)
    report = wg.report(wg.convert(model, force=True))
    assert our_ops(lambda: forward(model, x))[FAMILIES[family].op] == 2
    assert f"({FAMILIES[family].activation}" in report
    assert int(report.splitlines()[-1].split()[0]) >= 2
    assert not any(type(module) is nn.Linear for module in model.modules())


@each_family
@pytest.mark.parametrize("training", [False, True])
def test_outputs_and_gradients_match_with_the_same_dropout(device, family, training):
    original, x = build(family, device)
    converted = wg.convert(copy.deepcopy(original), force=True)
    assert_same_step(step(converted.train(training), x), step(original.train(training), x), 1e-4)
    assert FAMILIES[family].activation in wg.report(converted)
    assert int(wg.report(converted).splitlines()[-1].split()[0]) >= 2


@each_family
def test_in_bf16_it_is_as_close_to_fp64_as_the_original(device, family):
    original, x = build(family, device, torch.bfloat16)
    converted, precise = wg.convert(copy.deepcopy(original), force=True), copy.deepcopy(original).double()
    steps = step(converted, x), step(original, x), step(precise, x.double() if x.is_floating_point() else x)
    ours, theirs, exact = ([one["output"], torch.cat([g.flatten() for g in list(one.values())[1:]])] for one in steps)
    for got, original_got, want in zip(ours, theirs, exact, strict=True):
        assert relative_error(got, want) <= 1.25 * relative_error(original_got, want)


@pytest.mark.parametrize("family", ["llama", "gpt2", "bert", "flan-t5", "timm"])
def test_under_autocast_it_gives_the_originals_dtypes(device, family):
    original, x = build(family, device)
    converted = wg.convert(copy.deepcopy(original), force=True)
    with torch.autocast(device, torch.bfloat16):
        ours, theirs = step(converted, x), step(original, x)
    assert [value.dtype for value in ours.values()] == [value.dtype for value in theirs.values()]
    assert relative_error(ours["output"], theirs["output"]) < 0.03


@each_family
def test_nothing_that_is_stored_changes(family):
    model, x = build(family)
    before = {name: (module, type(module), set(vars(module))) for name, module in model.named_modules()}
    parameters, keys, text, expected = list(model.parameters()), list(model.state_dict()), str(model), forward(model, x)
    report = wg.report(wg.convert(model))
    assert [id(parameter) for parameter in model.parameters()] == [id(parameter) for parameter in parameters]
    assert (list(model.state_dict()), str(model)) == (keys, text)
    assert all(isinstance(module, kind) for module, kind, _ in before.values())

    kinds = [type(module) for module in model.modules()]
    assert [type(module) for module in wg.convert(model).modules()] == kinds
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert wg.report(other) == report
        assert torch.equal(forward(other, x), forward(model, x))

    wg.revert(model)
    assert {name: (module, type(module), set(vars(module))) for name, module in model.named_modules()} == before
    assert torch.equal(forward(model, x), expected)


@pytest.mark.parametrize(("family", "assign"), [("llama", True), ("bert", True), ("t5", True), ("llama", False)])
def test_a_model_is_converted_on_the_meta_device_and_loaded_later(family, assign):
    source, x = build(family)
    with torch.device("meta"):
        model = wg.convert(FAMILIES[family].build().eval())
    (model if assign else model.to_empty(device="cpu")).load_state_dict(source.state_dict(), assign=assign)
    for name, buffer in source.named_buffers():  # those that a state dict leaves out
        owner, _, key = name.rpartition(".")
        setattr(model.get_submodule(owner), key, buffer)
    assert our_ops(lambda: forward(model, x))[FAMILIES[family].op] == 2
    torch.testing.assert_close(forward(model, x), forward(source, x))


@pytest.mark.parametrize("training", [False, True])  # where dropout keeps that layer out of the fusion
def test_t5_keeps_its_cast_to_an_fp32_output_layer(device, training):
    original, x = build("flan-t5", device, torch.float16)
    for name, module in original.train(training).named_modules():
        if name.endswith(".wo"):
            module.float()
    converted = wg.convert(copy.deepcopy(original), force=True)
    assert "a mix of dtypes" in wg.report(converted)
    outputs = []
    for model in (converted, original):
        torch.manual_seed(1)
        outputs.append(forward(model, x))
    torch.testing.assert_close(*outputs, rtol=0.02, atol=0.05)


def test_berts_feed_forward_still_runs_in_chunks():
    original = transformers.BertModel(transformers.BertConfig(hidden_size=24, num_hidden_layers=1)).eval()
    original.encoder.layer[0].chunk_size_feed_forward = 4
    converted, x = wg.convert(copy.deepcopy(original)), torch.randint(99, (2, 12))
    assert our_ops(lambda: converted(x))["mlp"] == 3
    torch.testing.assert_close(converted(x)[0], original(x)[0])


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("family", ["llama", "bert"])
def test_gradient_checkpointing(device, family, reentrant):
    original, x = build(family, device)
    converted = wg.convert(copy.deepcopy(original), force=True)
    converted.gradient_checkpointing_enable({"use_reentrant": reentrant})

    def gradients(model):
        torch.manual_seed(1)
        model.train()(x, labels=x).loss.backward()
        return {name: parameter.grad for name, parameter in model.named_parameters()}

    assert_same_step(gradients(converted), gradients(original), 1e-4)
    assert our_ops(lambda: gradients(converted))[FAMILIES[family].op] == 4


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_generate_with_a_static_cache(device, family):
    model, x = build(family, device)
    settings = {"min_new_tokens": 6, "max_new_tokens": 6, "cache_implementation": "static", "disable_compile": True}
    expected = model.generate(x, **settings)
    wg.convert(model, force=True)
    assert our_ops(lambda: model.generate(x, **settings))[FAMILIES[family].op] == 2 * 6
    assert torch.equal(model.generate(x, **settings), expected)


def test_what_save_pretrained_writes_loads_without_warpgemm(tmp_path):
    model, x = build("gpt2")
    torch.save((x, forward(model, x)), tmp_path / "expected.pt")
    wg.convert(model).save_pretrained(tmp_path)
    script = """if True:
        import sys, torch, transformers
        sys.modules["warpgemm"] = None
        x, expected = torch.load("expected.pt")
        torch.testing.assert_close(transformers.AutoModelForCausalLM.from_pretrained(".")(x)[0], expected)"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


def test_the_model_libraries_stay_optional():
    script = """if True:
        import sys
        sys.modules.update(dict.fromkeys(["transformers", "timm", "peft", "accelerate"]))
        import torch, warpgemm as wg
        model = wg.convert(torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.ReLU()))
        model(torch.ones(4))
        assert "1 fused" in wg.report(model)"""
    subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[2], check=True)


@pytest.mark.parametrize("converts_first", [False, True])
@pytest.mark.parametrize("how", ["cpu", "disk", "device map"])
def test_accelerates_offloading(device, tmp_path, how, converts_first):
    import accelerate

    model, x = build("llama", device)
    expected = forward(model, x)
    model = wg.convert(model, force=True) if converts_first else model
    if how == "cpu":
        accelerate.cpu_offload(model, execution_device=device)
    elif how == "disk":
        accelerate.disk_offload(model, tmp_path, execution_device=device)
    else:
        here = dict.fromkeys(
            ["model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head"], x.device
        )
        here = {name: place.index if place.type == "cuda" else "cpu" for name, place in here.items()}
        accelerate.dispatch_model(model, {**here, "model.layers.1": "disk"}, offload_dir=tmp_path)
    wg.convert(model, force=True)
    with torch.no_grad():
        torch.testing.assert_close(forward(model, x), expected)
        ops = our_ops(lambda: forward(model, x))
        assert ops["linear"] + 3 * (ops["gated_mlp"] + ops["qkv_linear"]) == 15
        layers = ops["gated_mlp"]  # each of which also has two norms and an output layer
        assert f"{ops['add_rms_norm'] - layers} fused, {ops['linear'] - layers} converted" in wg.report(model)
        assert not our_ops(lambda: forward(wg.revert(model), x))


def test_a_model_with_accelerates_hooks_can_be_quantized():
    import accelerate

    model, x = build("llama")
    expected = forward(wg.convert(copy.deepcopy(model), quantize="int8"), x)
    accelerate.hooks.attach_execution_device_hook(model, "cpu")
    assert torch.equal(forward(wg.convert(model, quantize="int8"), x), expected)


def test_the_class_that_fsdp_finds_by_name_matches_every_layer_of_a_partly_converted_model():
    from transformers.trainer_pt_utils import get_module_class_from_name

    model, _ = build("bert")
    wg.convert(model, filter=lambda module, name: "layer.1" not in name)
    kind = get_module_class_from_name(model, "BertLayer")
    assert type(model.bert.encoder.layer[0]) is kind is not type(model.bert.encoder.layer[1])
    assert [module for module in model.modules() if isinstance(module, kind)] == list(model.bert.encoder.layer)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("kind", "dynamo"), [("converted", True), ("converted", False), ("built", True)])
def test_onnx_export_gives_standard_operators(tmp_path, kind, dynamo):
    import onnx.reference

    layers = [nn.Linear(8, 16), nn.GELU(), transformers.pytorch_utils.Conv1D(8, 16), nn.LayerNorm(8), nn.Linear(8, 8)]
    own = [wg.FusedLinear(8, 8, activation="relu2"), wg.GatedMLP(8, 16), wg.MLP(8, 16)]
    model, x = wg.convert(nn.Sequential(*(layers if kind == "converted" else own)).eval()), torch.randn(3, 8)
    torch.onnx.export(model, (x,), tmp_path / "model.onnx", input_names=["x"], dynamo=dynamo)
    stored = onnx.load(tmp_path / "model.onnx")
    assert {node.domain for node in stored.graph.node} == {""}
    (y,) = onnx.reference.ReferenceEvaluator(stored).run(None, {"x": x.numpy()})
    torch.testing.assert_close(torch.from_numpy(y), model(x))


@pytest.mark.gpu
@pytest.mark.hopper
@each_family
def test_by_default_no_product_of_a_bf16_step_runs_on_cublas(family):
    model, x = build(family, "cuda", torch.bfloat16)
    wg.convert(model).train()
    with profiled() as events:
        step(model, x)
    assert any("warpgemm::" in name for name in gpu_kernels(events))
    assert [name for name in vendor_products(events) if name.startswith("aten::")] == []


@pytest.mark.parametrize(
    ("kind", "name", "op", "blocks"),
    [
        ("AutoModelForCausalLM", "distilbert/distilgpt2", "mlp", 6),
        ("AutoModelForMaskedLM", "google-bert/bert-base-uncased", "mlp", 12),
        ("AutoModelForImageClassification", "google/vit-base-patch16-224", "mlp", 12),
        ("AutoModelForSeq2SeqLM", "google/flan-t5-small", "gated_mlp", 16),
    ],
)
def test_pretrained_models_keep_their_outputs_and_gradients(kind, name, op, blocks):
    model = pretrained(getattr(transformers, kind), name, dtype=torch.float32)
    if "vit" in name:
        x = torch.rand(1, 3, 224, 224) * 2 - 1
    else:
        tokenizer = pretrained(transformers.AutoTokenizer, name)
        x = tokenizer(["The quick brown fox jumps over the lazy dog."], return_tensors="pt").input_ids
    expected = step(model, x)
    wg.convert(model)
    assert our_ops(lambda: forward(model, x))[op] == blocks
    assert_same_step(step(model, x), expected, 1e-3)


def test_pretrained_minilm_gives_the_same_sentence_embeddings(device):
    tokenizer = pretrained(transformers.AutoTokenizer, MINILM)
    model = pretrained(transformers.AutoModel, MINILM, dtype=torch.bfloat16).to(device)
    sentences = ["A cat sleeps on the sofa.", "The kitten is napping on a couch.", "Interest rates rose again in May."]
    batch = tokenizer(sentences, padding=True, return_tensors="pt").to(device)

    @torch.no_grad()
    def embed():
        return nn.functional.normalize((model(**batch)[0].float() * batch["attention_mask"][..., None]).sum(1))

    before = embed()
    wg.convert(model, force=True)
    after = embed()
    assert (before * after).sum(1).min() > 0.999
    assert after[0] @ after[1] > after[0] @ after[2] + 0.3


def test_reverting_an_offloaded_model():
    import accelerate

    model, x = build("llama")
    expected = forward(model, x)
    accelerate.cpu_offload(wg.convert(model), "cpu")
    wg.revert(model)
    assert not our_ops(lambda: torch.testing.assert_close(forward(model, x), expected))


def test_converting_again_frees_a_block_that_no_longer_fuses():
    model = wg.convert(torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.ReLU()))
    model[1] = torch.nn.Softplus()
    assert type(wg.convert(model)) is torch.nn.Sequential
