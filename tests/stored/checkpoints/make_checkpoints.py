"""Make a tiny quantized checkpoint with its format's own library, and record what that library decodes.

    python make_checkpoints.py NAME OUT_FOLDER [--decoded FILE]

The weights are slices of HuggingFaceTB/SmolLM2-135M-Instruct (Hugging Face, Apache-2.0). Calibration uses random
tokens. No GPU is needed. Each library needs its own environment, with Python 3.12 and torch==2.11.0:

    gptq_*        gptqmodel==7.6.0 transformers==5.27.1 torchvision==0.26.0
    awq           autoawq==0.2.9 transformers==4.51.3
    compressed_*  llmcompressor==0.13.0 compressed-tensors==0.18.0 transformers==5.14.1 torchvision==0.26.0
    fp8_*         transformers==5.17.0 accelerate==1.16.0

`decoded.json` maps each quantized module to the SHA-256 of its [out_features, in_features] weight, as the library
decodes it from the saved files, in the model's dtype and with -0.0 turned into 0.0.
"""

import argparse
import hashlib
import json
import os
import shutil
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

Tensors = dict[str, torch.Tensor]

SOURCE = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCAB, HIDDEN, HEAD = 64, 128, 64


def cut_model(folder: Path, dtype: torch.dtype, experts: bool) -> None:
    """Save a one-layer Llama, or a Qwen3-MoE with two experts, and a stand-in tokenizer."""
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer, models
    from transformers import LlamaConfig, PreTrainedTokenizerFast, Qwen3MoeConfig

    full = load_file(hf_hub_download(SOURCE, "model.safetensors"))
    layer = "model.layers.0."
    embedding = full["model.embed_tokens.weight"][:, :HIDDEN]
    cut = {"model.embed_tokens": embedding[1000:][:VOCAB], "lm_head": embedding[2000:][:VOCAB]}
    for name in ("model.norm", f"{layer}input_layernorm", f"{layer}post_attention_layernorm"):
        cut[name] = full[f"{name}.weight"][:HIDDEN]
    for part, rows in {"q": HIDDEN, "k": HEAD, "v": HEAD, "o": HIDDEN}.items():
        name = f"{layer}self_attn.{part}_proj"
        cut[name] = full[f"{name}.weight"][:rows, :HIDDEN]
    halves = {"mlp.experts.0": slice(128), "mlp.experts.1": slice(128, 256)}
    for mlp, units in (halves if experts else {"mlp": slice(256)}).items():
        cut[f"{layer}{mlp}.gate_proj"] = full[f"{layer}mlp.gate_proj.weight"][units, :HIDDEN]
        cut[f"{layer}{mlp}.up_proj"] = full[f"{layer}mlp.up_proj.weight"][units, :HIDDEN]
        cut[f"{layer}{mlp}.down_proj"] = full[f"{layer}mlp.down_proj.weight"][:HIDDEN, units]

    settings = {
        "vocab_size": VOCAB,
        "hidden_size": HIDDEN,
        "intermediate_size": 256,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "head_dim": HEAD,
        "max_position_embeddings": 128,
        "tie_word_embeddings": False,
        "torch_dtype": dtype,
    }
    if experts:
        cut[f"{layer}mlp.gate"] = full[f"{layer}mlp.gate_proj.weight"][256:258, :HIDDEN]
        cut[f"{layer}self_attn.q_norm"] = full["model.norm.weight"][HIDDEN:][:HEAD]
        cut[f"{layer}self_attn.k_norm"] = full["model.norm.weight"][HIDDEN + HEAD :][:HEAD]
        settings |= {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
        config = Qwen3MoeConfig(architectures=["Qwen3MoeForCausalLM"], **settings)
    else:
        config = LlamaConfig(architectures=["LlamaForCausalLM"], **settings)
    config.save_pretrained(folder)
    tensors = {f"{name}.weight": weight.to(dtype).contiguous().clone() for name, weight in cut.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    words = Tokenizer(models.WordLevel({f"t{i}": i for i in range(VOCAB)}, unk_token="t0"))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, pad_token="t0", bos_token="t1", eos_token="t2")
    tokenizer.save_pretrained(folder)


def calibration() -> list[dict[str, list[int]]]:
    """Return 16 sequences of 64 random tokens."""
    rows = torch.randint(3, VOCAB, (16, 64), generator=torch.Generator().manual_seed(0)).tolist()
    return [{"input_ids": row, "attention_mask": [1] * len(row)} for row in rows]


def gptq(source: Path, saved: Path, **settings: int) -> Tensors:
    """Quantize and save with GPTQModel, then load with its plain torch layers and decode."""
    os.environ.setdefault("GPTQMODEL_CPU_WORKERS", "2")  # Its default is too few to start on two cores.
    from gptqmodel import BACKEND, GPTQModel, QuantizeConfig
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear

    config = QuantizeConfig(device="cpu", offload_to_disk=False, **settings)
    model = GPTQModel.load(str(source), config, dtype=torch.float16)
    model.quantize(calibration(), backend=BACKEND.GPTQ_TORCH)
    model.save(str(saved))
    with torch.compiler.set_stance("force_eager"):
        model = GPTQModel.load(str(saved), device="cpu", backend=BACKEND.GPTQ_TORCH, dtype=torch.float16).model
        return {name: m.dequantize_weight().T for name, m in model.named_modules() if isinstance(m, TorchLinear)}


def awq(source: Path, saved: Path) -> Tensors:
    """Quantize and save with AutoAWQ, then decode the saved tensors with its `dequantize_gemm`."""
    from awq import AutoAWQForCausalLM
    from awq.utils.packing_utils import dequantize_gemm

    model = AutoAWQForCausalLM.from_pretrained(str(source), torch_dtype=torch.float16, device_map="cpu")
    config = {"w_bit": 4, "q_group_size": 64, "zero_point": True, "version": "GEMM"}
    model.quantize(quant_config=config, calib_data=[row["input_ids"] for row in calibration()], max_calib_seq_len=64)
    model.save_quantized(str(saved))
    stored = load_file(saved / "model.safetensors")
    names = [key.removesuffix(".qweight") for key in stored if key.endswith(".qweight")]
    return {n: dequantize_gemm(*(stored[f"{n}.{k}"] for k in ("qweight", "qzeros", "scales")), 4, 64).T for n in names}


def compressed(source: Path, saved: Path, preset: str, use_gptq: bool = False, **weights: object) -> Tensors:
    """Quantize and save with llmcompressor, then decode the saved tensors with compressed-tensors.

    `weights` overrides the preset's settings for weights. Without `use_gptq` they are rounded to nearest.
    """
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationArgs, QuantizationConfig, preset_name_to_scheme
    from compressed_tensors.quantization.lifecycle.forward import dequantize
    from datasets import Dataset
    from llmcompressor import oneshot
    from llmcompressor.modifiers.gptq import GPTQModifier
    from llmcompressor.modifiers.quantization import QuantizationModifier
    from llmcompressor.utils.dev import load_context
    from transformers import AutoModelForCausalLM

    scheme = preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = QuantizationArgs(**scheme.weights.model_dump() | weights)
    recipe = {"config_groups": {"group_0": scheme}, "ignore": ["lm_head", "re:.*mlp.gate$"]}
    with load_context():
        model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.bfloat16)
    if use_gptq:
        modifier = GPTQModifier(actorder=scheme.weights.actorder, **recipe)
        oneshot(model=model, recipe=modifier, dataset=Dataset.from_list(calibration()), num_calibration_samples=16)
    else:
        oneshot(model=model, recipe=QuantizationModifier(**recipe))
    model.save_pretrained(saved, save_compressed=True)

    config = QuantizationConfig.model_validate(json.loads((saved / "config.json").read_text())["quantization_config"])
    (scheme,) = config.config_groups.values()
    compressor = BaseCompressor.get_value_from_registry(config.format)
    modules: dict[str, Tensors] = {}
    for key, tensor in load_file(saved / "model.safetensors").items():
        name, _, part = key.rpartition(".")
        modules.setdefault(name, {})[part] = tensor
    modules = {name: m for name, m in modules.items() if "weight_scale" in m}
    if scheme.weights.strategy == "block":  # `decompress` guesses the strategy, and takes [2, 1] scales for channels.
        return {name: dequantize(m["weight"], m["weight_scale"], args=scheme.weights) for name, m in modules.items()}
    return {name: compressor.decompress(m, scheme)["weight"] for name, m in modules.items()}


def fp8(source: Path, saved: Path) -> Tensors:
    """Quantize and decode with transformers' own operations, called directly as its quantizer needs a GPU.

    `Fp8Quantize` skips a weight that is not whole blocks, so the key and value projections stay dense.
    """
    from transformers import AutoConfig, FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize
    from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

    config = AutoConfig.from_pretrained(source)
    quantizer = FineGrainedFP8HfQuantizer(FineGrainedFP8Config())
    stored = load_file(source / "model.safetensors")
    linear = [key.removesuffix(".weight") for key in stored if key.endswith(("_proj.weight", "gate.weight"))]
    stored |= Fp8Quantize(quantizer).convert({f"{name}.weight": stored[f"{name}.weight"] for name in linear})
    dense = [name for name in linear if f"{name}.weight_scale_inv" not in stored]
    config.quantization_config = FineGrainedFP8Config(modules_to_not_convert=["lm_head", *sorted(dense)])
    config.save_pretrained(saved)
    save_file(stored, saved / "model.safetensors", {"format": "pt"})
    decoded = Fp8Dequantize(quantizer).convert(load_file(saved / "model.safetensors"))
    return {name: decoded[f"{name}.weight"][0] for name in linear if name not in dense}


MAKERS = {
    "gptq_int4": partial(gptq, bits=4, group_size=64, sym=True, desc_act=False),
    "gptq_int4_act_order": partial(gptq, bits=4, group_size=32, sym=False, desc_act=True, act_group_aware=False),
    "gptq_int8": partial(gptq, bits=8, group_size=64, sym=True, desc_act=False),
    "awq": awq,
    "compressed_int4": partial(compressed, preset="W4A16_ASYM", use_gptq=True, group_size=64, actorder="group"),
    "compressed_int8": partial(compressed, preset="W8A8"),
    "compressed_int8_weight": partial(compressed, preset="W8A16"),
    "compressed_fp8": partial(compressed, preset="FP8_DYNAMIC"),
    "compressed_fp8_block": partial(compressed, preset="FP8_BLOCK"),
    "compressed_int4_experts": partial(compressed, preset="W4A16", group_size=64),
    "fp8_block": fp8,
    "fp8_block_experts": fp8,
}


def without_paths(settings: dict[str, Any]) -> dict[str, Any]:
    """Drop the entries of a JSON object that name local folders."""
    return {key: value for key, value in settings.items() if not (key.endswith("_path") and value)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("name", choices=MAKERS)
    parser.add_argument("out", type=Path)
    parser.add_argument("--decoded", type=Path, help="also save the decoded weights in this safetensors file")
    args = parser.parse_args()

    torch.manual_seed(0)
    dtype = torch.float16 if args.name.startswith(("gptq", "awq")) else torch.bfloat16
    with tempfile.TemporaryDirectory() as scratch:
        source, saved = Path(scratch, "source"), Path(scratch, "saved")
        cut_model(source, dtype, experts=args.name.endswith("_experts"))
        decoded = MAKERS[args.name](source, saved)
        args.out.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(saved / "model.safetensors", args.out / "model.safetensors")
        for path in (saved / "config.json", *saved.glob("quant*_config.json")):
            settings = json.loads(path.read_text(), object_hook=without_paths)
            (args.out / path.name).write_text(json.dumps(settings, indent=2) + "\n")

    decoded = {name: (weight.detach().to(dtype) + 0.0).contiguous() for name, weight in sorted(decoded.items())}
    digests = {name: hashlib.sha256(w.view(torch.uint8).numpy().tobytes()).hexdigest() for name, w in decoded.items()}
    (args.out / "decoded.json").write_text(json.dumps(digests, indent=2) + "\n")
    if args.decoded:
        save_file(decoded, args.decoded)


if __name__ == "__main__":
    main()
