"""Suite models: whole Hugging Face models with random weights, converted against unconverted."""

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
from benchmarks.measure import Result, peak_mib
from warpgemm._cli.timing import Work, captured, race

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
PROMPT_TOKENS, CACHE_TOKENS = 128, 256


def _bert() -> tuple[nn.Module, Inputs]:
    config = transformers.BertConfig()
    return transformers.BertModel(config), {"input_ids": torch.randint(config.vocab_size, (64, 512))}


def _vit() -> tuple[nn.Module, Inputs]:
    images = torch.randn(128, 3, 224, 224, dtype=torch.bfloat16)
    return transformers.ViTModel(transformers.ViTConfig()), {"pixel_values": images}


def _llama() -> tuple[nn.Module, Inputs]:
    config = transformers.LlamaConfig(**LLAMA_1B)
    tokens = torch.randint(config.vocab_size, (4, 2048))
    return transformers.LlamaForCausalLM(config), {"input_ids": tokens, "use_cache": False}


MODELS = {"BERT-base": _bert, "ViT-B/16": _vit, "Llama-3.2-1B": _llama}


def _inference(model: nn.Module, inputs: Inputs) -> Step:
    model.eval()
    return torch.no_grad()(lambda: model(**inputs)[0])


def _training(model: nn.Module, inputs: Inputs) -> Step:
    """Forward and backward, with the model's dropout. A language model has its own loss; an encoder, a stand-in."""
    has_loss = "use_cache" in inputs
    model.train()

    def step() -> Tensor:
        loss: Tensor = model(**inputs, labels=inputs["input_ids"])[0] if has_loss else model(**inputs)[0].abs().mean()
        loss.backward()
        model.zero_grad()
        return loss.detach()

    return step


def _compiled(work: Callable[[nn.Module, Inputs], Step], model: nn.Module, inputs: Inputs) -> Step:
    model.compile(dynamic=False)
    return work(model, inputs)


def _lora(targets: str | list[str], model: Any, inputs: Inputs) -> Step:  # noqa: ANN401
    """With peft's defaults, which keep the adapters in fp32."""
    return _training(peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules=targets)), inputs)


@torch.no_grad()
def _decode(batch: int, model: Any, inputs: Inputs) -> Step:  # noqa: ANN401
    """One token's step on a static cache, as a CUDA graph."""
    tokens = inputs["input_ids"].view(batch, -1)
    cache: Any = transformers.StaticCache(model.config, max_cache_len=CACHE_TOKENS)
    model.eval()(tokens[:, :PROMPT_TOKENS], past_key_values=cache)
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
            original, inputs = MODELS[self.model]()
        converted = wg.convert(copy.deepcopy(original.bfloat16()))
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
            yield ModelCase("inference", name, partial(_compiled, _inference), suite)
            yield ModelCase("training step", name, partial(_compiled, _training), suite)
            continue
        yield ModelCase("inference", name, _inference)
        yield ModelCase("training step", name, _training)
        yield ModelCase("LoRA step, every layer", name, partial(_lora, "all-linear"))
        attention = ["query", "value"] if name == "BERT-base" else ["q_proj", "v_proj"]
        yield ModelCase("LoRA step, queries and values", name, partial(_lora, attention))
    for batch in (1, 16) if suite == "models" else ():
        yield ModelCase("decode", "Llama-3.2-1B", partial(_decode, batch), size=f"Llama-3.2-1B, batch {batch}")
