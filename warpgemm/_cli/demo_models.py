"""The models that `python -m warpgemm` runs: a built-in transformer, or one from Hugging Face."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class DemoError(Exception):
    """A fault in what the user asked for; its message is all they need to see."""


@dataclass
class Workload:
    """A model, and how to run one like it on a fixed random input."""

    model: nn.Module
    description: str
    run: Callable[[nn.Module], Tensor]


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


def built_in(batch: int, tokens: int, device: torch.device, dtype: torch.dtype) -> Workload:
    """An encoder of BERT-base's size, with random weights; on the CPU, only two layers of it."""
    layers, width = (12 if device.type == "cuda" else 2), 768
    model = nn.Sequential(*(_Block(width, heads=12) for _ in range(layers))).to(device, dtype).eval()
    x = torch.randn(batch, tokens, width, device=device, dtype=dtype)
    return Workload(model, f"built-in transformer, {layers} layers, input {batch} x {tokens} tokens", lambda m: m(x))


def _load(name: str, dtype: torch.dtype) -> nn.Module:
    try:
        import transformers
    except ImportError as error:
        raise DemoError("running a Hugging Face model needs transformers: pip install transformers") from error
    folder = Path(name).expanduser()
    if folder.is_file():
        raise DemoError(f"model {name!r} is a file; give the folder that holds config.json")
    if folder.is_dir() and not (folder / "config.json").is_file():
        raise DemoError(f"model folder {name!r} has no config.json")
    if not folder.is_dir() and (folder.is_absolute() or name.startswith(".")):
        raise DemoError(f"model folder {name!r} does not exist")
    try:
        source = str(folder) if folder.is_dir() else name
        model: nn.Module = transformers.AutoModel.from_pretrained(source, dtype=dtype, trust_remote_code=False)
    except Exception as error:  # the hub, json and safetensors each have their own types
        raise DemoError(f"cannot load model {name!r}: {error}") from error
    return model


def _random_inputs(model: Any, batch: int, tokens: int) -> tuple[dict[str, Any], str]:  # noqa: ANN401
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


def hugging_face(name: str, batch: int, tokens: int, device: torch.device, dtype: torch.dtype) -> Workload:
    """A pretrained model, by its name on the hub or its folder. Its first output is what gets compared."""
    model = _load(name, dtype).to(device).eval()
    inputs, size = _random_inputs(model, batch, tokens)
    return Workload(model, f"{name} ({type(model).__name__}), input {size}", lambda m: m(**inputs)[0])
