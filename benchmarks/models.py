"""Suite models: whole Hugging Face models with random weights, converted against unconverted."""

import contextlib
import copy
import gc
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import peft
import torch
import transformers
from torch import Tensor, nn

import warpgemm as wg
from benchmarks.measure import Result
from warpgemm._cli.timing import Work, captured, peak_mib, race

Step = Callable[[], Tensor]
Inputs = dict[str, Any]

LLAMA_1B: Inputs = {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "tie_word_embeddings": True,
}
LLAMA_8B: Inputs = LLAMA_1B | {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "tie_word_embeddings": False,
}
QWEN3_SMALLEST: Inputs = LLAMA_1B | {
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "head_dim": 128,
    "vocab_size": 151936,
}
QWEN3_MOE: Inputs = {  # the first layers of Qwen3-30B-A3B
    "hidden_size": 2048,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "num_hidden_layers": 4,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "vocab_size": 151936,
}
GEMMA3_1B: Inputs = LLAMA_1B | {
    "hidden_size": 1152,
    "intermediate_size": 6912,
    "num_hidden_layers": 26,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "head_dim": 256,
    "sliding_window": 512,
    "vocab_size": 262144,
}
QWEN25_SMALL: Inputs = LLAMA_1B | {
    "hidden_size": 1536,
    "intermediate_size": 8960,
    "num_hidden_layers": 28,
    "num_attention_heads": 12,
    "num_key_value_heads": 2,
    "vocab_size": 151936,
}
SMOLLM2_LARGEST: Inputs = LLAMA_1B | {"num_hidden_layers": 24, "num_key_value_heads": 32, "vocab_size": 49152}
PROMPT_TOKENS, CACHE_TOKENS = 128, 256


def _bert() -> tuple[nn.Module, Inputs]:
    config = transformers.BertConfig()
    return transformers.BertModel(config), {"input_ids": torch.randint(config.vocab_size, (64, 512))}


def _vit() -> tuple[nn.Module, Inputs]:
    images = torch.randn(128, 3, 224, 224, dtype=torch.bfloat16)
    return transformers.ViTModel(transformers.ViTConfig()), {"pixel_values": images}


def _decoder(config: Any, sequences: int = 4, tokens: int = 2048) -> tuple[nn.Module, Inputs]:  # noqa: ANN401
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    return model, {"input_ids": torch.randint(config.vocab_size, (sequences, tokens)), "use_cache": False}


_BUILDERS: dict[str, Callable[[], tuple[nn.Module, Inputs]]] = {
    "BERT-base": _bert,
    "ViT-B/16": _vit,
    "Llama-3.2-1B": lambda: _decoder(transformers.LlamaConfig(**LLAMA_1B)),
    "Llama-3-8B": lambda: _decoder(transformers.LlamaConfig(**LLAMA_8B), 1, 4096),
    "Qwen3-0.6B": lambda: _decoder(transformers.Qwen3Config(**QWEN3_SMALLEST)),
    "Qwen3-MoE, 4 layers": lambda: _decoder(transformers.Qwen3MoeConfig(**QWEN3_MOE)),
    "Gemma-3-1B": lambda: _decoder(transformers.Gemma3TextConfig(**GEMMA3_1B), 2),
    "Qwen2.5-1.5B": lambda: _decoder(transformers.Qwen2Config(**QWEN25_SMALL)),
    "SmolLM2-1.7B": lambda: _decoder(transformers.LlamaConfig(**SMOLLM2_LARGEST)),
}
HELD_OUT = ("Qwen2.5-1.5B", "SmolLM2-1.7B", "Gemma-3-1B")  # nothing is to be tuned on these
MODELS = ("BERT-base", "ViT-B/16", "Llama-3.2-1B")  # of this file's suites


def build(name: str) -> tuple[nn.Module, Inputs]:
    """The model in bf16, and a batch for it."""
    model, inputs = _BUILDERS[name]()
    return model.bfloat16(), inputs


def inference(model: nn.Module, inputs: Inputs) -> Step:
    """One forward pass."""
    model.eval()
    return torch.no_grad()(lambda: model(**inputs)[0])


def training(model: nn.Module, inputs: Inputs, precision: torch.autocast | None = None) -> Step:
    """Forward and backward, with the model's dropout. A language model has its own loss; an encoder, a stand-in."""
    has_loss = "use_cache" in inputs
    model.train()

    def step() -> Tensor:
        with precision or contextlib.nullcontext():
            loss: Tensor = (
                model(**inputs, labels=inputs["input_ids"])[0] if has_loss else model(**inputs)[0].abs().mean()
            )
        loss.backward()
        model.zero_grad()
        return loss.detach()

    return step


def _compiled(work: Callable[[nn.Module, Inputs], Step], model: nn.Module, inputs: Inputs) -> Step:
    model.compile(dynamic=False)
    return work(model, inputs)


def _lora(targets: str | list[str], model: Any, inputs: Inputs) -> Step:  # noqa: ANN401
    """With peft's defaults, which keep the adapters in fp32."""
    return training(peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules=targets)), inputs)


@torch.no_grad()
def decode(batch: int, model: Any, inputs: Inputs) -> Step:  # noqa: ANN401
    """One token's step on a static cache, as a CUDA graph."""
    tokens = inputs["input_ids"].view(batch, -1)
    cache: Any = transformers.StaticCache(model.config, max_cache_len=CACHE_TOKENS)
    model.eval().forward(tokens[:, :PROMPT_TOKENS], past_key_values=cache)  # which is never compiled
    token, logits = tokens[:, PROMPT_TOKENS, None].clone(), []

    def step() -> None:
        logits.append(model(token, past_key_values=cache)[0])
        torch._foreach_sub_([layer.cumulative_length for layer in cache.layers], 1)  # so every step is the same one

    replay = captured(step)
    return lambda: (replay(), step, logits[-1])[-1]  # `step` keeps the graph's inputs alive


@dataclass
class ModelCase:
    """One row of the results."""

    work: str
    model: str
    step: Callable[[nn.Module, Inputs], Step]
    suite: str = "models"
    size: str = ""

    def prepare(self) -> dict[str, Work]:
        """Both contenders, compiled if they are to be, and checked against each other."""
        gc.collect()
        torch.cuda.empty_cache()
        with torch.device("cuda"):
            original, inputs = build(self.model)
        converted = wg.convert(copy.deepcopy(original))
        steps = {"warpgemm": self.step(converted, inputs), "original": self.step(original, inputs)}
        ours, theirs = (step().flatten()[: 2**24].float() for step in steps.values())
        if not (error := float((ours - theirs).norm() / theirs.norm())) < 0.05:
            raise RuntimeError(f"the converted {self.model} is wrong in {self.work}: relative error {error:.1e}")
        return dict(steps)

    def measure(self, steps: dict[str, Work]) -> Result:
        """Eager steps are timed as they run, with whatever the host costs them."""
        microseconds = {name: seconds * 1e6 for name, seconds in race(steps).items()}
        peaks = {name: peak_mib(step) for name, step in steps.items()}
        ratio = microseconds["original"] / microseconds["warpgemm"]
        return Result(self.suite, self.work, self.size or self.model, microseconds, ratio, peaks)


def cases(suite: str) -> Iterator[ModelCase]:
    """Of suite models, or of suite compiled, which spends minutes compiling."""
    for name in MODELS:
        if suite == "compiled":
            yield ModelCase("inference", name, partial(_compiled, inference), suite)
            yield ModelCase("training step", name, partial(_compiled, training), suite)
            continue
        yield ModelCase("inference", name, inference)
        yield ModelCase("training step", name, training)
        yield ModelCase("LoRA step, every layer", name, partial(_lora, "all-linear"))
        attention = ["query", "value"] if name == "BERT-base" else ["q_proj", "v_proj"]
        yield ModelCase("LoRA step, queries and values", name, partial(_lora, attention))
    for batch in (1, 16) if suite == "models" else ():
        yield ModelCase("decode", "Llama-3.2-1B", partial(decode, batch), size=f"Llama-3.2-1B, batch {batch}")
