"""Checkpoints that each format's own library has made, and the variants and faults that people meet in them."""

import copy
import hashlib
import json
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch
from support.oracle import relative_error

import warpgemm as wg

STORED = Path(__file__).parents[1] / "stored" / "checkpoints"
SCHEMES = {
    "gptq_int4": "int4_weight",
    "gptq_int4_act_order": "int4_weight",
    "gptq_int8": "int8_grouped_weight",
    "awq": "int4_weight",
    "compressed_int4": "int4_weight",
    "compressed_int4_experts": "int4_weight",
    "compressed_int8": "int8",
    "compressed_int8_weight": "int8_grouped_weight",
    "compressed_fp8": "fp8",
    "compressed_fp8_block": "fp8_block",
    "fp8_block": "fp8_block",
    "fp8_block_experts": "fp8_block",
}
DOWN, EXPERTS = "model.layers.0.mlp.down_proj", "model.layers.0.mlp.experts"


def dense_weights(model):
    """By the checkpoint's names of its layers."""
    weights = {}
    for key, tensor in wg.revert(copy.deepcopy(model)).state_dict().items():
        owner, _, name = key.rpartition(".")
        names = {"gate_up_proj": ["gate_proj", "up_proj"], "down_proj": ["down_proj"]}.get(name)
        for expert, matrix in enumerate(tensor if names else ()):
            weights.update(zip([f"{owner}.{expert}.{one}" for one in names], matrix.chunk(len(names)), strict=True))
        if name == "weight":
            weights[owner] = tensor
    return weights


def assert_decodes_as(name, model):
    weights, digests = dense_weights(model), json.loads((STORED / name / "decoded.json").read_text())
    assert len(digests) >= 5
    for layer, digest in digests.items():
        octets = (weights[layer] + 0.0).cpu().contiguous().view(torch.uint8).numpy().tobytes()
        assert hashlib.sha256(octets).hexdigest() == digest, layer


class Copy:
    """Of a stored checkpoint, whose settings and tensors a test changes."""

    def __init__(self, name, folder):
        self.folder, self.config = folder, json.loads((STORED / name / "config.json").read_text())
        self.settings = self.config["quantization_config"]
        self.tensors = safetensors.torch.load_file(STORED / name / "model.safetensors")

    def change(self, suffix, function):
        self.tensors.update(
            {key: function(one).contiguous() for key, one in self.tensors.items() if key.endswith(suffix)}
        )

    def load(self, **options):
        (self.folder / "config.json").write_text(json.dumps(self.config))
        safetensors.torch.save_file(self.tensors, self.folder / "model.safetensors", {"format": "pt"})
        return wg.from_pretrained(self.folder, **options)


@pytest.mark.parametrize("name", SCHEMES)
def test_the_weights_are_those_that_the_formats_library_decodes(device, name, tmp_path):
    model, info = wg.from_pretrained(STORED / name, device_map=device, output_loading_info=True)
    assert not any(info.values())
    assert_decodes_as(name, model)
    assert {one.scheme for one in model.modules() if isinstance(one, wg.QuantizedLinear)} == {SCHEMES[name]}
    assert {tensor.device.type for tensor in model.state_dict().values()} == {device}
    assert ("reorders" in wg.report(model)) == (name in ("gptq_int4_act_order", "compressed_int4"))

    tokens = torch.arange(3, 27, device=device).view(2, -1)
    with torch.no_grad():
        logits, exact = model(tokens).logits, wg.revert(copy.deepcopy(model)).float()(tokens).logits
        assert relative_error(logits, exact.double()) < (0.02 if SCHEMES[name].endswith("_weight") else 0.1)
        model.save_pretrained(tmp_path)
        assert torch.equal(type(model).from_pretrained(tmp_path, device_map=device)(tokens).logits, logits)


@pytest.mark.parametrize("name", ["gptq_int4_act_order", "fp8_block_experts"])
def test_a_layers_tensors_may_lie_in_different_shards(name, tmp_path):
    tensors = safetensors.torch.load_file(STORED / name / "model.safetensors")
    files = {key: f"model-{number % 3}.safetensors" for number, key in enumerate(sorted(tensors))}
    for file in set(files.values()):
        safetensors.torch.save_file({key: tensors[key] for key in files if files[key] == file}, tmp_path / file)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    shutil.copy(STORED / name / "config.json", tmp_path)
    assert_decodes_as(name, wg.from_pretrained(tmp_path))

    cut = tmp_path / "model-1.safetensors"
    cut.write_bytes(cut.read_bytes()[:-100])
    with pytest.raises(ValueError, match=r"model-1\.safetensors is cut short"):
        wg.from_pretrained(tmp_path)
    cut.unlink()
    with pytest.raises(ValueError, match=r"model-1\.safetensors is missing"):
        wg.from_pretrained(tmp_path)


def test_gptqs_second_format_and_a_mislabelled_one(tmp_path):
    own = Copy("gptq_int4", tmp_path)
    own.change("qzeros", lambda words: words + 0x11111111)
    with pytest.raises(ValueError, match=r"qzeros is off by one"):
        own.load()
    own.settings.update(checkpoint_format="gptq_v2", format="gptq_v2")
    assert_decodes_as("gptq_int4", own.load())


@pytest.mark.parametrize(("quantizer", "word"), [(["gptqmodel:7.6.0"], 0x0000001F - 0x00000010), (None, 0x0000001F)])
def test_a_zero_point_of_0_as_each_gptq_library_stores_it(tmp_path, quantizer, word):
    own = Copy("gptq_int4", tmp_path)
    own.settings.update(sym=False, meta={"quantizer": quantizer})
    own.change("qzeros", lambda words: torch.full_like(words, word))
    own.change("qweight", torch.zeros_like)
    own.change("scales", torch.ones_like)
    assert dense_weights(own.load())[DOWN][:8, 0].tolist() == [0, -2, -1, -1, -1, -1, -1, -1]


@pytest.mark.parametrize("group_size", [-1, 256])
def test_large_groups_idle_biases_and_settings_in_a_file_of_their_own(tmp_path, group_size):
    own = Copy("gptq_int4", tmp_path)
    own.change("scales", lambda scales: scales[:1].expand_as(scales))
    expected = dense_weights(own.load())
    for suffix in ("scales", "qzeros"):
        own.change(suffix, lambda tensor: tensor[:1])
    own.change("g_idx", torch.zeros_like)
    own.tensors[f"{DOWN}.bias"] = torch.zeros(128).half()
    del own.config["quantization_config"]
    text = json.dumps({"bits": 4, "group_size": group_size, "sym": True})
    (tmp_path / "quantize_config.json").write_text(text, encoding="utf-8-sig")
    torch.testing.assert_close(dense_weights(own.load()), expected, rtol=0, atol=0)


def test_gptqs_settings_for_single_layers(tmp_path):
    own, wide = Copy("gptq_int4", tmp_path), Copy("gptq_int8", tmp_path)
    own.tensors.update({key: tensor for key, tensor in wide.tensors.items() if key.startswith(DOWN)})
    own.settings["dynamic"] = {"-:.*lm_head": {}, r"+:.*\.down_proj": {"bits": 8}}
    weights = dense_weights(own.load())
    assert torch.equal(weights[DOWN], dense_weights(wide.load())[DOWN])


def test_awqs_settings_as_older_files_spell_them(tmp_path):
    own = Copy("awq", tmp_path)
    own.config["quantization_config"] = {"quant_method": "awq", "w_bit": 4, "q_group_size": 64, "version": "GEMM"}
    assert_decodes_as("awq", own.load())


def test_fp8_scales_that_are_powers_of_two_in_a_byte(tmp_path):
    own = Copy("fp8_block", tmp_path)
    own.change("scale_inv", lambda scales: scales.log2().ceil().exp2())
    expected = dense_weights(own.load())
    own.change("scale_inv", lambda scales: (scales.log2() + 127).byte())
    torch.testing.assert_close(dense_weights(own.load()), expected, rtol=0, atol=0)


def test_fp8_with_one_scale_for_a_weight_and_static_inputs(tmp_path):
    own = Copy("fp8_block", tmp_path)
    own.config["quantization_config"] = {"quant_method": "fp8", "activation_scheme": "static"}
    for key in [key for key in own.tensors if key.endswith("_inv")]:
        own.tensors[key.removesuffix("_inv")] = own.tensors.pop(key)[0, 0].clone()
        own.tensors[key.replace("weight_scale_inv", "input_scale")] = torch.tensor(0.1)
    expected = (own.tensors[f"{DOWN}.weight"].float() * own.tensors[f"{DOWN}.weight_scale"]).bfloat16()
    assert torch.equal(dense_weights(own.load())[DOWN], expected)


def test_fp8_experts_that_are_stored_stacked(tmp_path):
    own = Copy("fp8_block_experts", tmp_path)
    for name, parts in {"gate_up_proj": ["gate_proj", "up_proj"], "down_proj": ["down_proj"]}.items():
        for suffix in ("", "_scale_inv"):
            matrices = [
                torch.cat([own.tensors.pop(f"{EXPERTS}.{e}.{part}.weight{suffix}") for part in parts]) for e in (0, 1)
            ]
            own.tensors[f"{EXPERTS}.{name}{suffix}"] = torch.stack(matrices)
    assert_decodes_as("fp8_block_experts", own.load())


def test_experts_with_orders_of_their_own_under_mixtrals_names(device, tmp_path):
    own = Copy("compressed_int4_experts", tmp_path)
    plain = dense_weights(own.load())
    orders = {(expert, layer): torch.randperm(128) for expert in (0, 1) for layer in ("gate_proj", "down_proj")}
    for expert, layer in [(expert, layer) for expert in (0, 1) for layer in ("gate_proj", "up_proj", "down_proj")]:
        name, order = f"{EXPERTS}.{expert}.{layer}", orders[expert, layer.replace("up", "gate")]
        own.tensors[f"{name}.weight_g_idx"] = (order // 64).int()
        scales = own.tensors[f"{name}.weight_scale"].float()
        steps = (plain[name] / scales.repeat_interleave(64, 1)).round()
        plain[name] = (steps * scales[:, order // 64]).bfloat16()
    renames = {"mlp.": "block_sparse_moe.", "gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}
    for old, new in renames.items():
        own.tensors = {key.replace(old, new): one for key, one in own.tensors.items() if "_norm" not in key}
    own.config.update(model_type="mixtral", architectures=["MixtralForCausalLM"], intermediate_size=128)
    model = own.load(device_map=device)
    for name, weight in dense_weights(model).items():
        assert torch.equal(weight.cpu(), plain[name]), name
    experts, x = model.model.layers[0].mlp.experts, torch.randn(9, 128, device=device, dtype=torch.bfloat16)
    routing = torch.rand(9, 2, device=device).argsort(), torch.rand(9, 2, device=device)
    exact = wg.revert(copy.deepcopy(experts)).float()(x.float(), *routing)
    assert relative_error(experts(x, *routing), exact.double()) < 0.01


def test_a_quantized_head_is_untied_and_a_quantized_embedding_is_dense(tmp_path):
    own = Copy("compressed_fp8", tmp_path)
    own.config["tie_word_embeddings"] = True
    for layer in ("lm_head", "model.embed_tokens"):
        own.tensors[f"{layer}.weight"], own.tensors[f"{layer}.weight_scale"] = wg.quantize_rows(
            own.tensors[f"{layer}.weight"], torch.float8_e4m3fn
        )
    with pytest.warns(UserWarning, match=r"1 quantized weights were made dense.*embed_tokens"):
        model = own.load()
    model.tie_weights()
    for layer, weight in dense_weights(model).items():
        if layer in ("lm_head", "model.embed_tokens"):
            exact = own.tensors[f"{layer}.weight"].float() * own.tensors[f"{layer}.weight_scale"]
            assert torch.equal(weight, exact.bfloat16())
    assert model.lm_head.scheme == "fp8"


def test_a_head_stays_tied_to_a_quantized_embedding(tmp_path):
    own, key = Copy("compressed_fp8", tmp_path), "model.embed_tokens.weight"
    own.config["tie_word_embeddings"] = True
    del own.tensors["lm_head.weight"]
    own.tensors[key], own.tensors[f"{key}_scale"] = wg.quantize_rows(own.tensors[key], torch.float8_e4m3fn)
    with pytest.warns(UserWarning, match="made dense"):
        model = own.load()
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert model(torch.tensor([[3, 4]])).logits.isfinite().all()


def test_settings_that_config_json_lacks_come_from_gptqs_own_file(tmp_path):
    own = Copy("gptq_int4_act_order", tmp_path)
    own.change("qzeros", lambda words: words + 0x11111111)
    del own.settings["checkpoint_format"], own.settings["format"]
    (tmp_path / "quantize_config.json").write_text('{"bits": 4, "checkpoint_format": "gptq_v2"}')
    assert_decodes_as("gptq_int4_act_order", own.load())
    own.settings["checkpoint_format"] = "gptq"
    with pytest.raises(ValueError, match=r"is 'gptq' in config\.json, but 'gptq_v2' in quantize_config\.json"):
        own.load()


def test_a_missing_head_is_refused_however_the_architecture_is_spelled(tmp_path):
    own = Copy("gptq_int4", tmp_path)
    own.config["architectures"] = ["LLaMAForCausalLM"]
    del own.tensors["lm_head.weight"]
    with pytest.raises(ValueError, match=r"lm_head\.weight is missing"):
        own.load()


def test_keys_without_the_base_models_prefix(tmp_path):
    own = Copy("awq", tmp_path)
    own.tensors = {key.removeprefix("model."): tensor for key, tensor in own.tensors.items()}
    model, info = own.load(output_loading_info=True)
    assert not any(info.values())
    assert_decodes_as("awq", model)


def weights_of(settings):
    return settings["config_groups"]["group_0"]["weights"]


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("gptq_int4", lambda s: s.update(bits=3), r"config\.json: quantization_config\.bits is 3, but .* only 4 or 8"),
        ("gptq_int4", lambda s: s.update(quant_method="hqq"), r"quant_method is 'hqq'"),
        ("gptq_int4", lambda s: s.update(group_size=16), r"group_size is 16"),
        ("gptq_int4", lambda s: s.update(group_size=32), r"model\.safetensors: \S+qzeros has shape"),
        ("gptq_int4", lambda s: s.update(bits=8), r"qweight has shape"),
        ("gptq_int4", lambda s: s.update(checkpoint_format="marlin"), r"checkpoint_format is 'marlin'"),
        ("gptq_int4", lambda s: s.update(dynamic={"(": {}}), r"dynamic has the faulty pattern"),
        ("gptq_int4", lambda s: s.update(quant_method="awq", format=None), r"qweight has shape"),
        ("gptq_int4", lambda s: s.clear(), r"is quantized, but config\.json has no quantization_config"),
        ("fp8_block", lambda s: s.clear(), r"is quantized, but config\.json has no quantization_config"),
        ("fp8_block", lambda s: s.update(weight_block_size=[64, 64]), r"weight_block_size is \[64, 64\]"),
        ("awq", lambda s: s.update(version="gemv"), r"version is 'gemv'"),
        ("compressed_int4", lambda s: weights_of(s).update(num_bits=2), r"group_0\.weights\.num_bits is 2"),
        ("compressed_int4", lambda s: weights_of(s).update(type="float"), r"num_bits is 4"),
        ("compressed_int4", lambda s: s.update(transform_config={"config_groups": {"v": {}}}), r"transform_config is"),
        ("compressed_int4", lambda s: s.update(format="marlin-24"), r"format is 'marlin-24'"),
        ("compressed_int4", lambda s: s.update(config_groups=[]), r"config_groups is \[\]"),
        (
            "compressed_fp8",
            lambda s: s["config_groups"]["group_0"].update(input_activations=None),
            r"only by fp8 inputs",
        ),
    ],
)
def test_a_setting_that_cannot_run_is_named(tmp_path, name, change, message):
    own = Copy(name, tmp_path)
    change(own.settings)
    with pytest.raises(ValueError, match=message):
        own.load()


@pytest.mark.parametrize("name", SCHEMES)
def test_no_tensor_can_be_missing_or_misshapen(tmp_path, name):
    own = Copy(name, tmp_path)
    layer = f"{EXPERTS}.1.up_proj" if "experts" in name else DOWN
    keys = [key for key in own.tensors if key.startswith(layer) and not key.endswith("weight_shape")]
    for key in [*keys, "model.norm.weight"]:
        whole = own.tensors[key]
        own.tensors[key] = torch.cat([whole, whole])
        with pytest.raises(ValueError, match=rf"model\.safetensors: {key} has shape"):
            own.load()
        del own.tensors[key]
        if not key.endswith(".g_idx") or "act_order" in name:
            with pytest.raises(ValueError, match=rf"model\.safetensors: {key}\w* is missing"):
                own.load()
        own.tensors[key] = whole


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("awq", lambda own: own.change("scales", lambda scales: scales / 0), r"scales holds NaN or an infinity"),
        ("awq", lambda own: own.change("qweight", torch.Tensor.float), r"qweight is torch.float32, but must be"),
        (
            "awq",
            lambda own: own.tensors.update({"model.layers.0.mlp.act.scales": torch.ones(256)}),
            "divides an activation",
        ),
        ("gptq_int4", lambda own: own.change("g_idx", torch.zeros_like), r"g_idx does not put 64 columns in each"),
        ("gptq_int4", lambda own: own.tensors.update({f"{DOWN}.bias": torch.ones(128)}), r"bias is not zero"),
        ("fp8_block_experts", lambda own: own.config.update(num_local_experts=3), r"has shape|expert 2"),
        (
            "fp8_block_experts",
            lambda own: [own.tensors.pop(key) for key in list(own.tensors) if ".1.up_proj" in key],
            r"expert 1 of \S+gate_up_proj is missing",
        ),
        (
            "fp8_block_experts",
            lambda own: [own.tensors.pop(key) for key in list(own.tensors) if "down_proj" in key],
            r"experts\.down_proj is missing",
        ),
    ],
)
def test_a_damaged_tensor_is_named(tmp_path, name, change, message):
    own = Copy(name, tmp_path)
    change(own)
    with pytest.raises(ValueError, match=message):
        own.load()


def test_arguments_that_cannot_apply():
    with pytest.raises(ValueError, match="is quantized already"):
        wg.from_pretrained(STORED / "awq", quantize="fp8")
    with pytest.raises(ValueError, match="cannot name the meta device"):
        wg.from_pretrained(STORED / "awq", device_map="meta")
    with pytest.raises(ValueError, match="scheme 'int3' is unknown"):
        wg.from_pretrained(STORED / "awq", quantize="int3")
    with pytest.raises(TypeError, match="quantization_config cannot be given"):
        wg.from_pretrained(STORED / "awq", quantization_config={})
