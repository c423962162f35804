"""Suite layers: whole converted models with random weights, beside eager, the best `torch.compile`, and Liger."""

import copy
import gc
import importlib.util
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from unittest import mock

import peft
import torch
import transformers
from torch import Tensor, nn

import warpgemm as wg
from benchmarks import models
from benchmarks.measure import Result
from benchmarks.models import Inputs, Step
from warpgemm._cli.timing import Work, peak_mib, race

# ruff: noqa: ANN401 - transformers' models

GENERATED_TOKENS = 64
EAGER, WHOLE, BY_LAYER = "eager", "compiled whole", "compiled by layer"
AROUND_ATEN = "warpgemm with PyTorch's products"


def _sharing_weights(model: Any) -> Any:
    """So that five contenders of eight billion parameters fit on one GPU."""
    return copy.deepcopy(model, {id(parameter): parameter for parameter in model.parameters()})


def _compiled_whole(model: Any) -> Any:
    model.compile(dynamic=False)
    return model


def _compiled_by_layer(model: Any) -> Any:
    for module in model.modules():
        if isinstance(module, transformers.GradientCheckpointingLayer):
            module.compile(dynamic=False)
        elif isinstance(module, transformers.PreTrainedModel) and module.can_generate():
            module.loss_function = torch.compile(module.loss_function, dynamic=False)
            module.model.norm.compile(dynamic=False)
    return model


def _with_liger(model: Any, work: Callable[[nn.Module], Step]) -> Step:
    """Liger also patches the model's Python module, which the other contenders share. That lasts only for its steps."""
    inner = model.get_base_model() if isinstance(model, peft.PeftModel) else model
    source = vars(sys.modules[type(inner).__module__])
    with mock.patch.dict(source):
        importlib.import_module("liger_kernel.transformers")._apply_liger_kernel_to_instance(model=inner)
        patched = dict(source)
    step: Step = mock.patch.dict(source, patched)(work(model))
    return step


def _under_autocast(model: nn.Module, inputs: Inputs) -> Step:
    return models.training(model, inputs, torch.autocast("cuda", torch.bfloat16))


def _prefill(model: nn.Module, inputs: Inputs) -> Step:
    """As `generate` does it: it fills a cache, and takes only the last token's logits."""
    return models.inference(model, {**inputs, "use_cache": True, "logits_to_keep": 1})


def _generate(model: Any, inputs: Inputs) -> Step:
    """Random weights leave the likeliest tokens nearly tied, so the result to compare is the first token's logits."""
    prompt = inputs["input_ids"][:1, : models.PROMPT_TOKENS]
    lengths = {"min_new_tokens": GENERATED_TOKENS, "max_new_tokens": GENERATED_TOKENS}
    generate = partial(model.eval().generate, prompt, do_sample=False, pad_token_id=0, **lengths)
    return lambda: generate(output_logits=True, return_dict_in_generate=True).logits[0]


@dataclass
class LayerCase:
    """One row of the results. The ratio is against eager, and a second one against the faster way to compile."""

    work: str
    model: str
    step: Callable[[nn.Module, Inputs], Step]
    compilers: Mapping[str, Callable[[Any], Any]] = field(default_factory=dict)
    has_loss: bool = False
    has_adapters: bool = False
    quantize: str | None = None  # then the dense peers get the dequantized weights
    shows_others: bool = True  # with a loss: Liger, and without adapters also our passes around PyTorch's products
    suite: str = "layers"

    def contenders(self) -> dict[str, Callable[[], Step]]:
        """For each, the function that sets it up."""
        with torch.device("cuda"):
            original, inputs = models.build(self.model)
        if self.has_adapters:
            settings = peft.LoraConfig(r=16, target_modules="all-linear")
            original = peft.get_peft_model(original, settings)

        def set_up(change: Callable[[Any], Any]) -> Step:
            return self.step(change(_sharing_weights(original)), inputs)

        changes: dict[str, Callable[[Any], Any]] = {
            "warpgemm": partial(wg.convert, fuse_loss=self.has_loss),
            EAGER: lambda model: model,
            **self.compilers,
        }
        contenders: dict[str, Callable[[], Step]] = {name: partial(set_up, change) for name, change in changes.items()}
        if self.shows_others and self.has_loss and not self.has_adapters:
            contenders[AROUND_ATEN] = lambda: wg.use_aten_products()(set_up(changes["warpgemm"]))
        if self.quantize:
            quantized = wg.convert(_sharing_weights(original), quantize=self.quantize)
            original = wg.revert(copy.deepcopy(quantized))
            contenders |= {
                "converted, dense": contenders["warpgemm"],
                "warpgemm": partial(self.step, quantized, inputs),
            }
        if self.shows_others and self.has_loss and importlib.util.find_spec("liger_kernel"):
            contenders["Liger"] = lambda: _with_liger(_sharing_weights(original), lambda one: self.step(one, inputs))
        return contenders

    def prepare(self) -> dict[str, Work]:
        """The contenders, compiled if they are to be, and checked against eager."""
        gc.collect()
        torch.cuda.empty_cache()
        torch.compiler.reset()
        steps = {name: set_up() for name, set_up in self.contenders().items()}
        results: dict[str, Tensor] = {name: step().float() for name, step in steps.items()}
        for name, result in results.items():
            if not (error := float((result - results[EAGER]).norm() / results[EAGER].norm())) < 0.1:
                raise RuntimeError(f"{name} is wrong in {self.model}'s {self.work}: relative error {error:.1e}")
        return dict(steps)

    def measure(self, steps: dict[str, Work]) -> Result:
        """Eager steps are timed as they run, with whatever the host costs them."""
        microseconds = {name: seconds * 1e6 for name, seconds in race(steps, rounds=5).items()}
        peaks = {name: peak_mib(step) for name, step in steps.items()}
        ratio = microseconds[EAGER] / microseconds["warpgemm"]
        return Result(self.suite, self.work, self.model, microseconds, ratio, peaks, tuple(self.compilers))


def cases() -> Iterator[LayerCase]:
    """It spends a quarter of an hour compiling."""
    whole = {WHOLE: _compiled_whole}
    both = {**whole, BY_LAYER: _compiled_by_layer}
    for name in ("Llama-3.2-1B", "Qwen3-0.6B", "Llama-3-8B", *models.HELD_OUT):
        yield LayerCase("training step", name, models.training, both, has_loss=True)
    yield LayerCase("LoRA step", "Llama-3.2-1B", _under_autocast, both, has_loss=True, has_adapters=True)
    yield LayerCase("prefill", "Llama-3.2-1B", _prefill, both)
    yield LayerCase("decode step", "Llama-3.2-1B", partial(models.decode, 1), whole)
    yield LayerCase("decode step", "Llama-3-8B", partial(models.decode, 1))
    yield LayerCase("generate", "Llama-3.2-1B", _generate)
    yield LayerCase("int4 decode step", "Llama-3-8B", partial(models.decode, 1), quantize="int4_weight")
    yield LayerCase("int4 generate", "Llama-3.2-1B", _generate, quantize="int4_weight")
    for name in ("BERT-base", "ViT-B/16"):
        yield LayerCase("training step", name, models.training, both)
    yield LayerCase("training step", "Qwen3-MoE, 4 layers", models.training, has_loss=True)
