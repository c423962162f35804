"""Dense checkpoints that are quantized as they load, and our own through transformers' saving and loading."""

import copy
import json
import subprocess
import sys

import peft
import pytest
import safetensors.torch
import torch
import transformers
from support.packed import packing
from torch import nn

import warpgemm as wg

SIZES = {
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "vocab_size": 96,
}
EXPERTS = {"num_key_value_heads": 1, "num_experts_per_tok": 2}
CONFIGS = {
    "tied": lambda: transformers.LlamaConfig(**SIZES, tie_word_embeddings=True),
    "untied": lambda: transformers.Qwen2Config(**SIZES, num_key_value_heads=1),
    "transposed": lambda: transformers.GPT2Config(n_embd=128, n_layer=1, n_head=2, vocab_size=96),
    "renamed": lambda: transformers.GPTNeoXConfig(**SIZES),
    "renamed experts": lambda: transformers.MixtralConfig(**SIZES, **EXPERTS, num_local_experts=3),
    "shared experts": lambda: transformers.DeepseekV3Config(
        **SIZES, moe_intermediate_size=128, n_routed_experts=4, num_experts_per_tok=2, n_group=1, topk_group=1,
        first_k_dense_replace=0, q_lora_rank=32, kv_lora_rank=32, num_key_value_heads=2,
    ),
    "encoder and decoder": lambda: transformers.T5Config(d_model=128, d_ff=256, num_layers=1, vocab_size=96),
    "images": lambda: transformers.ViTConfig(**SIZES, image_size=32),
}  # fmt: skip
each_model = pytest.mark.parametrize("name", CONFIGS)


def build(name):
    kinds = {"encoder and decoder": "AutoModelForSeq2SeqLM", "images": "AutoModelForImageClassification"}
    return getattr(transformers, kinds.get(name, "AutoModelForCausalLM")).from_config(CONFIGS[name]()).eval()


@torch.no_grad()
def logits_of(model):
    tokens = torch.arange(3, 19).view(2, -1)
    if model.main_input_name == "pixel_values":
        return model(torch.linspace(-1, 1, 3 * 32 * 32).view(1, 3, 32, 32).to(model.dtype)).logits
    return model(tokens, **{"decoder_input_ids": tokens} if model.config.is_encoder_decoder else {}).logits


def assert_same_model(loaded, model):
    assert [type(one).__name__ for one in loaded.modules()] == [type(one).__name__ for one in model.modules()]
    torch.testing.assert_close(dict(loaded.state_dict()), dict(model.state_dict()), rtol=0, atol=0)
    assert torch.equal(logits_of(loaded), logits_of(model))
    assert len(list(loaded.parameters())) == len(list(model.parameters()))  # so what was tied still is


@each_model
@pytest.mark.parametrize("scheme", ["int4_weight", "fp8_block", "sparse"])
def test_a_packed_model_round_trips_through_transformers(tmp_path, name, scheme):
    model = build(name)
    for layer in model.modules() if scheme == "sparse" else ():
        if isinstance(layer, nn.Linear):
            layer.weight.data = wg.prune(layer.weight)
        elif type(layer).__name__ == "Conv1D":
            layer.weight.data = wg.prune(layer.weight.T).T
    wg.convert(model, **packing(scheme)).save_pretrained(tmp_path, max_shard_size="100KB")
    assert_same_model(loaded := type(model).from_pretrained(tmp_path), model)
    assert_same_model(wg.from_pretrained(tmp_path), model)

    wg.revert(loaded).save_pretrained(tmp_path / "dense")
    assert "warpgemm" not in (tmp_path / "dense" / "config.json").read_text()
    assert_same_model(type(loaded).from_pretrained(tmp_path / "dense"), wg.revert(model))


@each_model
@pytest.mark.parametrize("scheme", [None, "int4_weight", "fp8"])
@pytest.mark.filterwarnings("ignore:warpgemm.convert will change nothing")
def test_a_dense_checkpoint_loads_as_if_it_were_converted_afterwards(tmp_path, name, scheme):
    (model := build(name)).save_pretrained(tmp_path)
    options = {"quantize": scheme, "group_size": 64, "filter": lambda _, name: "k_proj" not in name}
    expected = wg.convert(type(model).from_pretrained(tmp_path, dtype=torch.bfloat16), **options)
    assert_same_model(wg.from_pretrained(tmp_path, dtype=torch.bfloat16, **options), expected)


def test_keywords_reach_the_config_and_the_loader(tmp_path):
    build("tied").save_pretrained(tmp_path / "inner")
    options = {"subfolder": "inner", "attn_implementation": "eager", "rms_norm_eps": 0.5, "fuse_loss": True}
    model = wg.from_pretrained(tmp_path, quantize="int8", **options)
    assert (model.config._attn_implementation, model.model.norm.variance_epsilon) == ("eager", 0.5)
    assert "cross entropy" in wg.report(model)
    assert model.half().dtype == torch.float16  # which transformers refuses for its own quantized models


def test_a_loaded_model_takes_adapters_and_another_head(tmp_path):
    wg.convert(build("untied"), quantize="int4_weight").save_pretrained(tmp_path)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path, pad_token_id=0)
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_CLS", target_modules=["q_proj", "up_proj"]))
    model(torch.arange(3, 19).view(2, -1), labels=torch.tensor([0, 1])).loss.backward()
    assert all(one.grad.any() for name, one in model.named_parameters() if one.requires_grad and "lora_A" not in name)


def test_layers_that_a_float16_model_keeps_in_float32_stay_so(tmp_path):
    build("encoder and decoder").save_pretrained(tmp_path)
    model = wg.from_pretrained(tmp_path, quantize="int8_weight", dtype=torch.float16)
    model.save_pretrained(tmp_path / "packed")
    assert_same_model(loaded := type(model).from_pretrained(tmp_path / "packed"), model)
    for one in (model, loaded):
        assert one.encoder.block[0].layer[1].DenseReluDense.wo.weight.dtype == torch.float32


def test_a_packed_head_leaves_the_models_other_ties_and_another_task_may_lack_its_pooler(tmp_path):
    model = wg.convert(transformers.BertForMaskedLM(transformers.BertConfig(**SIZES)).eval(), quantize="int8")
    head = model.cls.predictions
    head.decoder = wg.QuantizedLinear.from_linear(head.decoder, "int8")
    head.decoder.bias = head.bias
    for _ in range(2):
        model.save_pretrained(tmp_path)
        loaded = wg.from_pretrained(tmp_path)
        loaded.tie_weights()
        assert torch.equal(logits_of(loaded), logits_of(model))
        model = loaded
    assert logits_of(transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path)).isfinite().all()


def test_a_dense_file_that_an_older_save_has_left_is_refused(tmp_path):
    (model := build("tied")).save_pretrained(tmp_path)
    wg.convert(model, quantize="int8").save_pretrained(tmp_path, max_shard_size="100KB")
    with pytest.raises(ValueError, match=r"model\.safetensors is dense, though config\.json says otherwise"):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path)


@pytest.mark.stored
def test_what_the_first_release_saved_still_loads(tmp_path):
    """It had int4 in the output layer too, and its config only refused."""
    model = build("untied")
    dense = copy.deepcopy(model)
    model.lm_head = wg.QuantizedLinear.from_linear(model.lm_head, "int4_weight", group_size=64)
    wg.convert(model, quantize="int4_weight", group_size=64).save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    del config["quantization_config"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert_same_model(wg.from_pretrained(tmp_path), model)

    assert wg.convert(dense, quantize="int4_weight", group_size=64).lm_head.scheme == "int8_weight"
    dense.load_state_dict(safetensors.torch.load_file(tmp_path / "model.safetensors"))
    assert_same_model(dense, model)


@pytest.mark.parametrize(
    ("part", "change", "message"),
    [
        ("weight_format", lambda numbers: numbers + torch.tensor([8, 0, 0, 0, 0]), "format version 9"),
        ("weight_format", lambda numbers: numbers + torch.tensor([0, 0, 1, 0, 0]), r"it is stored as int8 of \[129"),
        ("weight_metadata", lambda words: words | 0x7F800000, "its metadata is damaged"),
        ("weight_values", lambda values: values[1:], "its weight_values is"),
    ],
)
def test_our_own_checkpoint_is_checked_too(tmp_path, part, change, message):
    wg.convert(build("tied"), quantize="int8").save_pretrained(tmp_path)
    tensors, key = safetensors.torch.load_file(tmp_path / "model.safetensors"), f"model.layers.0.mlp.down_proj.{part}"
    safetensors.torch.save_file({**tensors, key: change(tensors[key])}, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=rf"model\.safetensors: \S+down_proj.*{message}"):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path)


def run_python(script, *arguments):
    done = subprocess.run([sys.executable, "-c", script, *map(str, arguments)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize(
    "imports",
    [
        "import warpgemm; assert 'transformers' not in sys.modules",
        pytest.param("import transformers.modeling_utils, warpgemm", marks=pytest.mark.exhaustive),
    ],
)
def test_importing_warpgemm_is_enough_in_either_order(tmp_path, imports):
    wg.convert(build("tied"), quantize="int8").save_pretrained(tmp_path)
    script = f"import sys; {imports}; import transformers; print(transformers.AutoModel.from_pretrained(sys.argv[1]))"
    assert "scheme='int8'" in run_python(script, tmp_path)


PEAK = """
import re, sys, torch, warpgemm as wg
def kib(field): return int(re.search(field + r":\\s+(\\d+)", open("/proc/self/status").read())[1])
wg.from_pretrained(sys.argv[1])  # which loads the libraries
open("/proc/self/clear_refs", "w").write("5")
before, model = kib("VmRSS"), wg.from_pretrained(sys.argv[2])
for tensor in model.state_dict().values():
    tensor.flatten()[::64].clone()  # a mapped tensor counts once it is read
print(1024 * (kib("VmHWM") - before))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_loading_needs_little_more_memory_than_the_checkpoint(tmp_path, monkeypatch):
    monkeypatch.setenv("MALLOC_MMAP_THRESHOLD_", "65536")  # or glibc keeps freed tensors, more in one run than another
    config = transformers.LlamaConfig(hidden_size=1024, intermediate_size=2048, num_hidden_layers=32, vocab_size=256)
    config.quantization_config = {"quant_method": "gptq", "bits": 4, "group_size": 128}
    config.dtype, config.architectures, tensors = torch.float16, ["LlamaForCausalLM"], {}
    with torch.device("meta"):
        shapes = {key: one.shape for key, one in transformers.LlamaForCausalLM(config).state_dict().items()}
    for key, shape in shapes.items():
        if key.endswith("proj.weight"):
            (rows, columns), layer = shape, key.removesuffix("weight")
            tensors[f"{layer}qweight"] = torch.ones(columns // 8, rows, dtype=torch.int32)
            tensors[f"{layer}qzeros"] = torch.ones(columns // 128, rows // 8, dtype=torch.int32)
            tensors[f"{layer}scales"] = torch.ones(columns // 128, rows).half()
        else:
            tensors[key] = torch.ones(shape).half()
    config.save_pretrained(tmp_path)
    safetensors.torch.save_file(tensors, tmp_path / "model.safetensors")
    wg.convert(build("tied"), quantize="int8").save_pretrained(tmp_path / "small")
    assert int(run_python(PEAK, tmp_path / "small", tmp_path)) < 1.3 * (tmp_path / "model.safetensors").stat().st_size
