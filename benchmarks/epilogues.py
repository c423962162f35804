"""Suite epilogue: formulas from published models, written with `warpgemm.epilogue`, at the shapes of suite gelu."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import warpgemm as wg
from benchmarks.measure import HOST_CALLS, Result
from benchmarks.suites import GELU, SWIGLU, Size
from warpgemm._cli.timing import Work, call_on_each, captured, race, sets_to_exceed_l2


def clamped_swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """Of gpt-oss."""
    gate = gate.clamp(max=7.0)
    return (up.clamp(-7.0, 7.0) + 1) * gate * torch.sigmoid(1.702 * gate)


def star_relu(y: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    """Of MetaFormer."""
    return scale * F.relu(y) ** 2 + shift


def xielu(y: Tensor, above: Tensor, below: Tensor) -> Tensor:
    """Of Apertus."""
    return torch.where(y > 0, above * y * y, (torch.expm1(y.clamp(max=-1e-6)) - y) * below) + 0.5 * y


def snake(y: Tensor, frequency: Tensor) -> Tensor:
    """Of BigVGAN."""
    return y + torch.sin(frequency * y) ** 2 / (frequency + 1e-9)


def layer_scale(y: Tensor, bias: Tensor, scale: Tensor, residual: Tensor) -> Tensor:
    """Of CaiT and DINOv2."""
    return residual + scale * (y + bias)


@dataclass(frozen=True)
class Formula:
    """With a letter for each tensor: a scalar, one value a column, or a whole tile. It may have a built-in twin."""

    fn: Callable[..., Tensor]
    products: int
    spans: str
    built_in: Callable[..., Tensor] | None = None

    def eager(self, x: Tensor, *operands: Tensor) -> Tensor:
        """As a model would have it."""
        return self.fn(*(F.linear(x, weight) for weight in operands[: self.products]), *operands[self.products :])

    def operands(self, size: Size, trains: bool) -> list[Tensor]:
        """In bf16. The scalars and vectors are positive."""
        (m, n, k), random = size, partial(torch.randn, device="cuda", dtype=torch.bfloat16)
        tensors = [
            random(m, n) if span == "t" else random((n,) if span == "c" else ()).abs() + 0.5 for span in self.spans
        ]
        weights = [random(n, k) * k**-0.5 for _ in range(self.products)]
        return [one.requires_grad_(trains) for one in (random(m, k), *weights, *tensors)]


PUBLISHED = {
    "clamped SwiGLU": Formula(clamped_swiglu, 2, ""),
    "StarReLU": Formula(star_relu, 1, "ss"),
    "xIELU": Formula(xielu, 1, "ss"),
    "Snake": Formula(snake, 1, "c"),
    "LayerScale": Formula(layer_scale, 1, "cct"),
}
TWINS = {
    "GELU": Formula(lambda y, bias: F.gelu(y + bias), 1, "c", partial(wg.linear, activation="gelu")),
    "SwiGLU": Formula(lambda gate, up: F.silu(gate) * up, 2, "", wg.gated_linear),
}


def _with_backward(function: Callable[..., Tensor], incoming: Tensor, *operands: Tensor) -> tuple[Tensor, ...]:
    return torch.autograd.grad(function(*operands), operands, incoming)


@dataclass
class EpilogueCase:
    """The ratio is against the built-in twin, or else the faster of eager and `torch.compile` with max-autotune."""

    name: str
    formula: Formula
    size: Size
    trains: bool = False
    times_host: bool = False
    suite: str = "epilogue"
    calls: int = 1  # in each contender's work, once it is prepared

    def prepare(self) -> dict[str, Work]:
        """The contenders, each checked against fp32."""
        formula, (m, n, k) = self.formula, self.size
        functions: dict[str, Callable[..., object]] = {"warpgemm": wg.epilogue(formula.fn, products=formula.products)}
        if formula.built_in:
            functions["built-in"] = formula.built_in
        else:
            functions["eager"] = formula.eager
            if not self.times_host:
                torch.compiler.reset()
                functions["compiled"] = torch.compile(formula.eager, mode="max-autotune-no-cudagraphs", dynamic=False)
        first = formula.operands(self.size, self.trains)
        exact = formula.eager(*(one.detach().float() for one in first))
        for name, function in functions.items():
            if not (error := float((function(*first).detach() - exact).norm() / exact.norm())) < 0.02:  # type: ignore[attr-defined]
                raise RuntimeError(f"{name} is wrong in {self.name} at {self.size}: relative error {error:.1e}")
        if self.times_host:
            self.calls = HOST_CALLS
            return {name: partial(call_on_each, one, [first] * HOST_CALLS) for name, one in functions.items()}
        if self.trains:
            incoming = torch.randn(m, n, device="cuda", dtype=torch.bfloat16)
            functions = {name: partial(_with_backward, one, incoming) for name, one in functions.items()}  # type: ignore[arg-type]
        self.calls = sets_to_exceed_l2(2 * (m + n) * k)
        sets = [formula.operands(self.size, self.trains) for _ in range(self.calls)]
        return {name: partial(call_on_each, one, sets) for name, one in functions.items()}

    def measure(self, works: dict[str, Work]) -> Result:
        """In CUDA graphs, unless it is the host's time."""
        pool = torch.cuda.graph_pool_handle()
        graphs = works if self.times_host else {name: captured(work, pool) for name, work in works.items()}
        seconds = race(graphs, on_gpu=not self.times_host)
        microseconds = {name: total * 1e6 / self.calls for name, total in seconds.items()}
        ratio = min(time for name, time in seconds.items() if name != "warpgemm") / seconds["warpgemm"]
        work = ("the host, " if self.times_host else "") + ("forward and backward" if self.trains else "forward")
        return Result(self.suite, f"{self.name}, {work}", self.size, microseconds, ratio)


def cases() -> Iterator[EpilogueCase]:
    """It spends minutes in max-autotune."""
    for (name, formula), sizes in zip(TWINS.items(), (GELU, SWIGLU), strict=True):
        yield from (EpilogueCase(name, formula, size) for size in sizes)
    for (name, formula), trains in itertools.product(PUBLISHED.items(), (False, True)):
        yield from (EpilogueCase(name, formula, size, trains) for size in GELU)
        yield EpilogueCase(name, formula, (8, 256, 256), trains, times_host=True)
