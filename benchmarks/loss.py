"""Suite loss: a language model's output layer with its loss, forward and backward, in time and in memory."""

import gc
import importlib.util
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial

import torch
import torch.nn.functional as F
from torch import Tensor

import warpgemm as wg
from benchmarks.measure import Result
from benchmarks.suites import Size
from warpgemm._cli.timing import Work, peak_mib, race

Loss = Callable[[Tensor, Tensor, Tensor], Tensor]

TOKENS, WORDS, WIDTHS = 8192, 128256, (2048, 4096)
BARE = "bare cuBLAS"


def _eager(x: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    return F.cross_entropy(F.linear(x, weight).float(), target)


def _by_log_probs(x: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    return -wg.linear_log_probs(x, weight, target).mean()


@cache
def _peers() -> dict[str, Loss]:
    """Liger is among them if it is installed."""
    peers: dict[str, Loss] = {"eager": _eager, "torch.compile": torch.compile(_eager, dynamic=False)}
    if importlib.util.find_spec("liger_kernel"):
        liger = importlib.import_module("liger_kernel.transformers.functional")
        peers["Liger"] = liger.liger_fused_linear_cross_entropy
    return peers


def _step(loss: Loss, x: Tensor, weight: Tensor, target: Tensor) -> tuple[Tensor, ...]:
    value = loss(x, weight, target)
    return value.detach(), *torch.autograd.grad(value, (x, weight))


@torch.no_grad()
def _bare_products(x: Tensor, weight: Tensor, gradient: Tensor) -> tuple[Tensor, ...]:
    """The logits' gradient is given: the power drawn, and so the clock, follows the data."""
    return F.linear(x, weight), gradient @ weight, gradient.T @ x


@dataclass
class LossCase:
    """One row of the results. The ratio is against the fastest peer, and a second one against the bare products."""

    work: str
    size: Size  # tokens, words and width
    ours: Loss = wg.linear_cross_entropy
    ignored: float = 0
    suite: str = "loss"

    def prepare(self) -> dict[str, Work]:
        """The contenders, checked against eager."""
        gc.collect()
        torch.cuda.empty_cache()
        tokens, words, width = self.size
        x = torch.randn(tokens, width, device="cuda", dtype=torch.bfloat16).requires_grad_()
        weight = torch.randn(words, width, device="cuda", dtype=torch.bfloat16).mul_(width**-0.5).requires_grad_()
        target = torch.randint(words, (tokens,), device="cuda")
        target[torch.rand(tokens, device="cuda") < self.ignored] = -100
        steps = {name: partial(_step, f, x, weight, target) for name, f in {"warpgemm": self.ours, **_peers()}.items()}
        expected = steps["eager"]()
        for name, step in steps.items():
            for got, want in zip(step(), expected, strict=True):
                if not (error := float((got - want).norm() / want.norm())) < 0.05:
                    raise RuntimeError(f"{name} is wrong at {self.size}, {self.work}: relative error {error:.1e}")

        logits = F.linear(x.detach(), weight.detach()).requires_grad_()
        (gradient,) = torch.autograd.grad(F.cross_entropy(logits.float(), target), logits)
        return {**steps, BARE: partial(_bare_products, x, weight, gradient)}

    def measure(self, steps: dict[str, Work]) -> Result:
        """The memory is that beyond the operands and their gradients."""
        tokens, words, width = self.size
        microseconds = {name: seconds * 1e6 for name, seconds in race(steps).items()}
        peaks = {name: peak_mib(step) - 2 * (tokens + words) * width / 2**20 for name, step in steps.items()}
        ratio = min(microseconds[name] for name in _peers()) / microseconds["warpgemm"]
        return Result(self.suite, self.work, self.size, microseconds, ratio, peaks, rivals=(BARE,))


def cases() -> Iterator[LossCase]:
    """At each width."""
    for size in ((TOKENS, WORDS, width) for width in WIDTHS):
        yield LossCase("cross entropy", size)
        yield LossCase("half of the tokens ignored", size, ignored=0.5)
        yield LossCase("log-probabilities", size, _by_log_probs)
