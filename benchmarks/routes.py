"""Suites passes and layer_host: our stand-alone passes beside a copy, and what a converted layer costs the host."""

import contextlib
import copy
import itertools
import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

import warpgemm as wg
from benchmarks.measure import HOST_CALLS, Result
from warpgemm._cli.timing import Work, call_on_each, race

TOKENS, WIDTH, HIDDEN, WORDS, HEAD = 32768, 4096, 8192, 128256, 128
LOSS_TOKENS, SLOTS, EXPERTS = 4096, 2, 8
REPEATS = 5


def _random(*shape: int) -> Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16).requires_grad_()


def _step(function: Callable[..., Tensor | tuple[Tensor, ...]], *shapes: tuple[int, ...]) -> Work:
    """Forward and backward, with PyTorch's products."""
    operands = [_random(*shape) for shape in shapes]

    def step() -> None:
        with wg.use_aten_products():
            results = function(*operands)
        results = results if isinstance(results, tuple) else (results,)
        torch.autograd.grad(results, operands, [torch.ones_like(result) for result in results])

    return step


def _linear(activation: str | None, has_residual: bool) -> Work:
    shapes = [(TOKENS, 256), (HIDDEN, 256), *[(TOKENS, HIDDEN)] * has_residual]
    return _step(lambda x, w, r=None: wg.linear(x, w, activation=activation, residual=r), *shapes)


def _gated() -> Work:
    return _step(wg.gated_mlp, (TOKENS, 256), (HIDDEN, 256), (HIDDEN, 256), (256, HIDDEN))


def _norm() -> Work:
    return _step(wg.add_rms_norm, (TOKENS, WIDTH), (TOKENS, WIDTH), (WIDTH,))


def _rotation() -> Work:
    cos, sin = (_random(2048, HEAD).detach() for _ in range(2))
    rotate = partial(wg.qkv_linear, head_dim=HEAD, cos=cos, sin=sin)
    return _step(rotate, (TOKENS // 2048, 2048, 256), (WIDTH, 256), (WIDTH // 4, 256), (WIDTH // 4, 256))


def _loss(reduction: str) -> Work:
    target = torch.randint(WORDS, (LOSS_TOKENS,), device="cuda")
    return _step(partial(wg.linear_cross_entropy, target=target, reduction=reduction), (LOSS_TOKENS, 256), (WORDS, 256))


def _experts() -> Work:
    index = torch.rand(TOKENS, EXPERTS, device="cuda").topk(SLOTS).indices
    shapes = (TOKENS, WIDTH), (TOKENS, SLOTS), (EXPERTS, 4096, WIDTH), (EXPERTS, WIDTH, 2048)
    return _step(lambda x, factors, first, down: wg.moe(x, index, factors, first, None, down), *shapes)


def _kernel_microseconds(work: Work, name: str) -> float:
    """Of the kernels with that in their name. Each counts from the end of the one before, since ours start early."""
    totals = []
    for _ in range(REPEATS):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
            work()
            torch.cuda.synchronize()
        kernels = [event for event in profiler.events() if event.device_type.name == "CUDA"]
        kernels.sort(key=lambda event: event.time_range.end)
        ends = [0, *(event.time_range.end for event in kernels)]
        pairs = [(event.time_range, end) for event, end in zip(kernels, ends, strict=False) if name in event.name]
        totals.append(sum(span.end - max(span.start, end) for span, end in pairs))
    if not (median := statistics.median(totals)):
        raise RuntimeError(f"no kernel named {name} ran")
    return float(median)


@dataclass
class PassCase:
    """One pass of a step. The ratio is the time of a copy that moves as many bytes, over the pass's."""

    work: str
    step: Callable[[], Work]
    kernel: str  # a part of its name
    elements: int  # of two bytes, that it must read or write
    suite: str = "passes"

    def prepare(self) -> dict[str, Work]:
        """The step, and the copy."""
        source = torch.empty(self.elements // 2, device="cuda", dtype=torch.bfloat16).normal_()
        return {"warpgemm": self.step(), "copy": partial(torch.empty_like(source).copy_, source)}

    def measure(self, works: dict[str, Work]) -> Result:
        """The pass is timed where it runs, after its product."""
        ours, theirs = _kernel_microseconds(works["warpgemm"], self.kernel), race({"": works["copy"]})[""] * 1e6
        size = f"{self.elements * 2 / 2**20:.0f} MiB"
        return Result(self.suite, self.work, size, {"warpgemm": ours, "copy": theirs}, theirs / ours)


@dataclass
class HostCase:
    """A converted `nn.Linear` beside the original, on so few rows that the GPU waits for the host."""

    work: str
    dtype: torch.dtype
    with_grad: bool
    mode: Callable[[], contextlib.AbstractContextManager[object]] = contextlib.nullcontext
    suite: str = "layer_host"

    def prepare(self) -> dict[str, Work]:
        """Many calls of each layer."""
        original = nn.Linear(256, 256, device="cuda", dtype=torch.bfloat16)
        layers = {"warpgemm": wg.convert(copy.deepcopy(original)), "original": original}
        sets = [[torch.randn(2, 4, 256, device="cuda", dtype=self.dtype, requires_grad=True)]] * HOST_CALLS
        return {name: partial(call_on_each, layer.to(self.dtype), sets) for name, layer in layers.items()}

    def measure(self, works: dict[str, Work]) -> Result:
        """The host's time for a forward call."""
        with self.mode(), torch.set_grad_enabled(self.with_grad):
            seconds = race(works, on_gpu=False, rounds=45)
        microseconds = {name: total * 1e6 / HOST_CALLS for name, total in seconds.items()}
        size = "with grad" if self.with_grad else "without grad"
        return Result(self.suite, self.work, size, microseconds, seconds["original"] / seconds["warpgemm"])


def cases(suite: str) -> Iterator[PassCase | HostCase]:
    """Of either suite."""
    if suite == "layer_host":
        for with_grad in (False, True):
            yield HostCase("bf16", torch.bfloat16, with_grad)
            yield HostCase("bf16, with PyTorch's product", torch.bfloat16, with_grad, wg.use_aten_products)
            yield HostCase("fp32, which is left to F.linear", torch.float32, with_grad)
        return
    hidden, rows, heads, logits = TOKENS * HIDDEN, TOKENS * WIDTH, TOKENS * WIDTH * 5 // 4, LOSS_TOKENS * WORDS
    experts_hidden = TOKENS * SLOTS * 2048
    yield from itertools.starmap(
        PassCase,
        [
            ("residual", partial(_linear, None, True), "EpiloguePass", 3 * hidden),
            ("GELU", partial(_linear, "gelu", False), "EpiloguePass", 2 * hidden),
            ("GELU, backward", partial(_linear, "gelu", False), "BiasActivationBackward", 3 * hidden),
            ("gate", _gated, "epilogue::Gated", 3 * hidden),
            ("gate, backward", _gated, "epilogue::ActivationBackward", 6 * hidden),
            ("RMSNorm with the residual", _norm, "NormKernel", 4 * rows),
            ("RMSNorm, backward", _norm, "NormBackwardKernel", 4 * rows),
            ("rotary embedding", _rotation, "RotateHeadsKernel<__nv_bfloat16, false", 2 * heads),
            ("rotary embedding, backward", _rotation, "RotateHeadsKernel<__nv_bfloat16, true", 2 * heads),
            ("softmax statistics", partial(_loss, "none"), "SoftmaxRows", logits),
            ("softmax statistics, then exponentials", partial(_loss, "mean"), "SoftmaxRows", 3 * logits),
            ("logits' gradient", partial(_loss, "none"), "epilogue::LogitGradient", 2 * logits),
            ("routing: gather", _experts, "CopyToPairs", 3 * (1 + SLOTS) * rows),
            ("routing: combine", _experts, "SumOverPairs", 2 * (1 + SLOTS) * rows),
            ("experts' gate, backward", _experts, "epilogue::ExpertBackward", 6 * experts_hidden),
        ],
    )
