"""Suite experts: one of transformers' expert modules, converted, beside its grouped path and that path compiled."""

import copy
import gc
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

import warpgemm as wg
from benchmarks.measure import Result
from warpgemm._cli.timing import Work, captured, peak_mib, race

# The experts, those of each token, the width and the hidden width. The first is Qwen3-30B-A3B's.
LAYERS = {"Qwen3": (128, 8, 2048, 768), "Mixtral": (8, 2, 4096, 14336), "OLMoE": (64, 8, 2048, 1024)}
TOKENS, DECODED_TOKENS = 8192, 16
FORWARD, TRAINING, DECODING = "forward", "forward and backward", "16 tokens, in a graph"

Experts = Callable[[Tensor, Tensor, Tensor], Tensor]


def _routing(tokens: int, experts: int, slots: int, is_skewed: bool) -> tuple[Tensor, Tensor]:
    """A skewed router sends half of the tokens to its first expert, and the rest of their choices evenly."""
    logits = torch.randn(tokens, experts, device="cuda")
    if is_skewed:
        logits[:, 0] = torch.where(torch.rand(tokens, device="cuda") < 0.5, 9.0, -9.0)
    chosen, index = logits.topk(slots)
    return index, chosen.softmax(1).bfloat16()


def _step(experts: Experts, leaves: list[Tensor], index: Tensor, incoming: Tensor | None) -> list[Tensor]:
    with torch.set_grad_enabled(incoming is not None):
        y = experts(leaves[0], index, leaves[1])
    return [y] if incoming is None else [y.detach(), *torch.autograd.grad(y, leaves, incoming)]


@dataclass
class ExpertsCase:
    """One row of the results. The ratio is against the faster peer."""

    work: str
    layer: str
    is_skewed: bool = False
    suite: str = "experts"

    def prepare(self) -> dict[str, Work]:
        """The contenders, which share their weights, checked against transformers."""
        gc.collect()
        torch.cuda.empty_cache()
        experts, slots, width, hidden = LAYERS[self.layer]
        sizes: dict[str, Any] = {"num_experts": experts, "hidden_size": width, "moe_intermediate_size": hidden}
        config = transformers.Qwen3MoeConfig(**sizes)
        config._experts_implementation = "grouped_mm"
        with torch.device("cuda"):
            original = Qwen3MoeExperts(config).bfloat16()
        for weight in original.parameters():
            weight.data.normal_(0, weight.shape[2] ** -0.5)
        tokens = DECODED_TOKENS if self.work == DECODING else TOKENS
        x, incoming = (torch.randn(tokens, width, device="cuda", dtype=torch.bfloat16) for _ in range(2))
        index, weights = _routing(tokens, experts, slots, self.is_skewed)
        leaves = [x.requires_grad_(), weights.requires_grad_(), *original.parameters()]

        contenders: dict[str, Experts] = {
            "warpgemm": wg.convert(copy.copy(original)),
            "transformers": original,
            "compiled": torch.compile(original, dynamic=False),
        }
        given = incoming if self.work == TRAINING else None
        steps = {name: partial(_step, one, leaves, index, given) for name, one in contenders.items()}
        exact = steps["transformers"]()
        for name, step in steps.items():
            for got, want in zip(step(), exact, strict=True):
                if not (error := float((got - want).norm(dtype=torch.float32) / want.norm(dtype=torch.float32))) < 0.02:
                    raise RuntimeError(f"{name} is wrong in {self.layer}'s {self.work}: relative error {error:.1e}")
        return dict(steps)

    def measure(self, steps: dict[str, Work]) -> Result:
        """The larger cases are timed as they run, with whatever the host costs them."""
        timed = {name: captured(step) for name, step in steps.items()} if self.work == DECODING else steps
        microseconds = {name: seconds * 1e6 for name, seconds in race(timed).items()}
        ratio = min(time for name, time in microseconds.items() if name != "warpgemm") / microseconds["warpgemm"]
        peaks = {name: peak_mib(step) for name, step in steps.items()}
        return Result(self.suite, self.work, self.layer + ", skewed" * self.is_skewed, microseconds, ratio, peaks)


def cases() -> Iterator[ExpertsCase]:
    """Nothing is to be tuned on OLMoE's layer."""
    for layer in LAYERS:
        for work in (FORWARD, TRAINING):
            yield from (ExpertsCase(work, layer, is_skewed) for is_skewed in (False, True))
        yield ExpertsCase(DECODING, layer)
