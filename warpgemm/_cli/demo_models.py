"""The models that the demo runs: one from Hugging Face, or a random stand-in for it."""

import importlib.util
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M"
_DEFAULT_SIZES: dict[str, Any] = {
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "vocab_size": 49152,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": True,
}
_PROMPT = "Gravity is the force that"

# ruff: noqa: ANN401 - transformers' models


class DemoError(Exception):
    """A fault in what the user asked for; its message is all they need to see."""


@dataclass
class Workload:
    """A model, and the loss of one like it on a fixed random batch. Only a language model has a prompt."""

    model: nn.Module
    description: str
    size: str
    loss: Callable[[nn.Module], Tensor]
    prompt: Tensor | None = None
    decode: Callable[[list[int]], object] = list


def _stand_in_loss(output: Tensor) -> Tensor:
    """For a model without one of its own. A mean square would be constant after a norm."""
    return output.float().sin().mean()


class _Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        qkv = self.qkv(self.attention_norm(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        q, k, v = qkv[0], qkv[1], qkv[2]  # `convert` cannot follow the unpacking of a tensor
        x = x + self.out(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))
        y: Tensor = x + self.down(F.gelu(self.up(self.mlp_norm(x))))
        return y


def _built_in(batch: int, tokens: int, device: torch.device, dtype: torch.dtype) -> Workload:
    """An encoder of BERT-base's size; on the CPU, only two layers of it."""
    layers, width = (12 if device.type == "cuda" else 2), 768
    model = nn.Sequential(*(_Block(width, heads=12) for _ in range(layers))).to(device, dtype).eval()
    x = torch.randn(batch, tokens, width, device=device, dtype=dtype)
    description = f"transformers is not installed, so a random encoder of {layers} layers stands in for {DEFAULT_MODEL}"
    return Workload(model, description, f"{batch} x {tokens} tokens", lambda one: _stand_in_loss(one(x)))


def _load(name: str, dtype: torch.dtype) -> tuple[Any, Any]:
    """The model; and if it is a language model, any tokenizer that it has."""
    import transformers

    folder = Path(name).expanduser()
    if folder.is_file():
        raise DemoError(f"model {name!r} is a file; give the folder that holds config.json")
    if folder.is_dir() and not (folder / "config.json").is_file():
        raise DemoError(f"model folder {name!r} has no config.json")
    if not folder.is_dir() and (folder.is_absolute() or name.startswith(".")):
        raise DemoError(f"model folder {name!r} does not exist")
    try:
        source = str(folder) if folder.is_dir() else name
        config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
        is_causal = any(kind.endswith(("ForCausalLM", "LMHeadModel")) for kind in config.architectures or ())
        kind = transformers.AutoModelForCausalLM if is_causal else transformers.AutoModel
        model = kind.from_pretrained(source, dtype=dtype, trust_remote_code=False)
        if not is_causal or (folder.is_dir() and not any(folder.glob("tokenizer*"))):
            return model, None
        return model, transformers.AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    except Exception as error:  # the hub, json and safetensors each have their own types
        raise DemoError(f"cannot load model {name!r}: {error}") from error


def _load_default(dtype: torch.dtype) -> tuple[Any, Any, str]:
    import transformers

    try:
        return *_load(DEFAULT_MODEL, dtype), DEFAULT_MODEL
    except DemoError:
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**_DEFAULT_SIZES)).to(dtype)
        return model, None, f"{DEFAULT_MODEL} cannot be downloaded, so a random model of its sizes stands in"


def _random_inputs(model: Any, batch: int, tokens: int) -> tuple[dict[str, Any], str]:
    config, accepts = model.config, inspect.signature(model.forward).parameters
    inputs: dict[str, Any] = {"use_cache": False} if "use_cache" in accepts else {}
    if model.main_input_name == "pixel_values" and isinstance(side := getattr(config, "image_size", None), int):
        shape = (batch, getattr(config, "num_channels", 3), side, side)
        return {"pixel_values": torch.randn(shape, device=model.device, dtype=model.dtype)}, f"{batch} images"
    if model.main_input_name != "input_ids" or not hasattr(config, "vocab_size"):
        raise DemoError(f"{type(model).__name__} needs more than tokens alone or images alone, which the demo makes")
    # Some models reserve their first two positions.
    limit = getattr(config, "max_position_embeddings", tokens) - (2 if "roberta" in config.model_type else 0)
    tokens = min(tokens, limit) if limit > 0 else tokens
    inputs["input_ids"] = torch.randint(config.vocab_size, (batch, tokens), device=model.device)
    if getattr(config, "is_encoder_decoder", False):
        inputs["decoder_input_ids"] = inputs["input_ids"]
    return inputs, f"{batch} x {tokens} tokens"


def choose(name: str | None, size: tuple[int, int], device: torch.device, dtype: torch.dtype) -> Workload:
    """A pretrained model, by its name on the hub or its folder; or else the default, or what can stand in for that."""
    if importlib.util.find_spec("transformers") is None:
        if name is None:
            return _built_in(*size, device, dtype)
        raise DemoError("running a Hugging Face model needs transformers: pip install transformers")
    model, tokenizer, description = _load_default(dtype) if name is None else (*_load(name, dtype), name)
    inputs, shown_size = _random_inputs(model.to(device).eval(), *size)
    description += f" ({type(model).__name__})"
    if not model.can_generate():
        return Workload(model, description, shown_size, lambda one: _stand_in_loss(one(**inputs)[0]))
    tokens = inputs["input_ids"]
    prompt = tokenizer(_PROMPT, return_tensors="pt").input_ids.to(device) if tokenizer else tokens[:1, :4]
    decode = tokenizer.decode if tokenizer else list
    return Workload(model, description, shown_size, lambda one: one(**inputs, labels=tokens).loss, prompt, decode)
