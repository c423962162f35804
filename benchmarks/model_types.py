"""Converts a small random model of each of transformers' types, checks it, and lists what fused."""

import argparse
import copy
import sys
import warnings
from collections import Counter
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.models.auto import modeling_auto

import warpgemm as wg

# ruff: noqa: ANN401 - transformers' models

MOST_PARAMETERS = 40_000_000
TOLERANCE = 2e-3  # in float32, of each tensor's norm
SMALL = {
    **dict.fromkeys(["hidden_size", "d_model", "n_embd", "embed_dim", "dim", "embedding_size"], 64),
    **dict.fromkeys(
        ["intermediate_size", "ffn_dim", "moe_intermediate_size", "decoder_ffn_dim", "encoder_ffn_dim"], 96
    ),
    **dict.fromkeys(["num_hidden_layers", "decoder_layers", "encoder_layers", "n_layer"], 4),
    **dict.fromkeys(["num_attention_heads", "decoder_attention_heads", "encoder_attention_heads", "n_head"], 4),
    **dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts"], 4),
    **dict.fromkeys(["n_group", "topk_group"], 1),
    **dict.fromkeys(["mamba_chunk_size", "mamba_d_state"], 16),  # or a scan in PyTorch takes tens of GiB
    **{"num_key_value_heads": 2, "num_experts_per_tok": 2, "head_dim": 16, "rotary_dim": 8, "vocab_size": 256},
    **{"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "image_size": 64},
}
KINDS: dict[str, tuple[Any, Any]] = {
    "decoder": (modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, transformers.AutoModelForCausalLM),
    "encoder": (modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES, transformers.AutoModelForMaskedLM),
    "vision": (
        modeling_auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES,
        transformers.AutoModelForImageClassification,
    ),
}
FUSIONS = {
    "norms": "Norm",
    "QKV": "in one product",
    "rotary": "the rotary embedding",
    "head norms": "for each head",
    "experts": "experts of",
}


def _small_model(model_type: str, kind: str) -> Any:
    default = transformers.AutoConfig.for_model(model_type).to_dict()
    sizes = {
        name: size for name, size in SMALL.items() if name in default and not isinstance(default[name], (list, tuple))
    }
    if "kv_lora_rank" in default:  # latent attention has no shared heads, and sizes of its own
        sizes = {**{name: size for name, size in sizes.items() if name != "head_dim"}, "num_key_value_heads": 4}
    config, builder = transformers.AutoConfig.for_model(model_type, **sizes), KINDS[kind][1]
    with torch.device("meta"):
        if builder.from_config(config).num_parameters() > MOST_PARAMETERS:
            raise ValueError("too large")
    model = builder.from_config(config).float()
    for parameter in model.parameters():
        if parameter.dim() == 1:
            parameter.data.add_(torch.randn_like(parameter) / 10)
    return model


def _results(model: Any, x: Tensor, decodes: bool) -> dict[str, Tensor]:
    """A training step's logits and gradients, and in eval mode the logits, of a step on a cache if it has one."""
    torch.manual_seed(1)
    logits = model.train()(x).logits
    trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    gradients = torch.autograd.grad(logits, list(trained.values()), torch.randn(logits.shape), materialize_grads=True)
    with torch.no_grad():
        output = model.eval()(x)
        if decodes and (cache := getattr(output, "past_key_values", None)) is not None:
            output = model(x[:, :1], past_key_values=cache)
    return {"training": logits.detach(), "eval": output.logits, **dict(zip(trained, gradients, strict=True))}


def check(model_type: str, kind: str) -> tuple[str, list[str]]:
    """The verdict, and the fusions."""
    torch.manual_seed(0)
    x = torch.randn(2, 3, 64, 64) if kind == "vision" else torch.randint(3, 200, (2, 12))
    try:
        model = _small_model(model_type, kind)
        converted = copy.deepcopy(model)
        expected = _results(model, x, kind == "decoder")
    except Exception:  # the original fails at these sizes, in whatever way
        return "not built", []
    if not all(value.isfinite().all() for value in expected.values()):
        return "not built", []
    results = _results(wg.convert(converted), x, kind == "decoder")
    floor = 1e-3 * max(value.norm() for value in expected.values())
    wrong = [
        name
        for name, want in expected.items()
        if not (results[name] - want).norm() <= TOLERANCE * max(want.norm(), floor)
    ]
    fused = "\n".join(
        line.partition(" fused  ")[2].partition("its latest call")[0] for line in wg.report(converted).splitlines()
    )
    return f"WRONG in {wrong[0]}" if wrong else "right", [name for name, words in FUSIONS.items() if words in fused]


def main() -> None:
    """Exits with an error if any model is wrong."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.model_types", description=__doc__)
    parser.add_argument(
        "types", nargs="*", help="such as llama (default: all decoders, encoders and image classifiers)"
    )
    kinds = {name: kind for kind, (names, _) in reversed(KINDS.items()) for name in names}
    kinds |= dict.fromkeys(KINDS["encoder"][0], "encoder")
    chosen = parser.parse_args().types or sorted(kinds)
    if unknown := [name for name in chosen if name not in kinds]:
        parser.error(f"{unknown[0]!r} is no type of decoder, encoder or image classifier in transformers")
    transformers.logging.set_verbosity_error()
    warnings.simplefilter("ignore")
    totals = Counter[str]()
    for name in chosen:
        try:
            verdict, fusions = check(name, kinds[name])
        except Exception as error:  # which the original did not raise
            verdict, fusions = f"WRONG with {error!r}", []
        totals.update([verdict.partition(" with ")[0].partition(" in ")[0], *fusions])
        print(f"{name:<28}{verdict:<11}{', '.join(fusions)}", flush=True)
    print(", ".join(f"{count} {what}" for what, count in totals.items()))
    sys.exit(bool(totals["WRONG"]))


if __name__ == "__main__":
    main()
