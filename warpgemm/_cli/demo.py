"""The demo: converts a model, prints the report, and compares a training step and generated text."""

import copy
import itertools
import os
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

import warpgemm as wg
from warpgemm._cli import timing
from warpgemm._cli.demo_models import DemoError, Workload, choose
from warpgemm._convert.coverage import is_linear_layer
from warpgemm._runtime.parity import is_at_parity

_NEW_TOKENS = 24


def _peak_mib(work: timing.Work, on_gpu: bool) -> float:
    if on_gpu:
        return timing.peak_mib(work)
    os.environ.setdefault("KINETO_LOG_LEVEL", "5")  # or the profiler logs the lack of a GPU as an error
    with torch.profiler.profile(profile_memory=True, acc_events=True) as profiler:
        work()
    events = profiler.profiler.kineto_results.events()
    changes = sorted((event.start_ns(), event.nbytes()) for event in events if event.name() == "[memory]")
    return float(max(itertools.accumulate(size for _, size in changes), default=0)) / 2**20


def _print_costs(work: Callable[[nn.Module], object], original: nn.Module, converted: nn.Module, on_gpu: bool) -> None:
    works = {"original": partial(work, original), "converted": partial(work, converted)}
    before, after = timing.race(works, on_gpu=on_gpu, rounds=5 if on_gpu else 1).values()
    print(f"  time: {before * 1e3:.1f} ms, converted {after * 1e3:.1f} ms, speed-up {before / after:.2f}x")
    before, after = (_peak_mib(one, on_gpu) for one in works.values())
    print(f"  peak memory beyond the weights: {before:.0f} MiB, converted {after:.0f} MiB")


def _training_step(workload: Workload, model: nn.Module) -> tuple[Tensor, tuple[Tensor, ...]]:
    """The loss and every gradient. The model is in eval mode, so that no dropout differs."""
    loss = workload.loss(model)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return loss.detach(), torch.autograd.grad(loss, trained, materialize_grads=True)


def _compare_training(workload: Workload, converted: nn.Module, on_gpu: bool) -> None:
    (loss, gradients), (our_loss, ours) = (_training_step(workload, model) for model in (workload.model, converted))
    error = torch.nn.utils.get_total_norm(one.float() - other for one, other in zip(ours, gradients, strict=True))
    share = error / torch.nn.utils.get_total_norm(one.float() for one in gradients)
    print(f"\nA training step on {workload.size}")
    print(f"  loss: {loss:.4f}, converted {our_loss:.4f}; the gradients differ by {share:.1e} of their norm")
    del gradients, ours
    _print_costs(partial(_training_step, workload), workload.model, converted, on_gpu)


def _compare_generating(workload: Workload, prompt: Tensor, converted: nn.Module, on_gpu: bool) -> None:
    def generate(model: nn.Module) -> list[int]:
        settings = {"min_new_tokens": _NEW_TOKENS, "max_new_tokens": _NEW_TOKENS, "do_sample": False, "pad_token_id": 0}
        tokens = model.generate(prompt, attention_mask=torch.ones_like(prompt), **settings)  # type: ignore[operator]
        return list(tokens[0].tolist())

    theirs, ours = generate(workload.model), generate(converted)
    shared = len(list(itertools.takewhile(bool, map(int.__eq__, theirs, ours)))) - prompt.shape[1]
    print(f"\nGenerating {_NEW_TOKENS} tokens, of which the first {shared} agree")
    print(f"  original:  {workload.decode(theirs)!r}\n  converted: {workload.decode(ours)!r}")
    _print_costs(generate, workload.model, converted, on_gpu)


def demo(name: str | None, size: tuple[int, int], device: torch.device, dtype: torch.dtype) -> None:
    """`size` is the batch and the tokens of the training step."""
    on_gpu = device.type == "cuda"
    torch.manual_seed(0)
    print(f"warpgemm {wg.__version__} on {torch.cuda.get_device_name() if on_gpu else 'the CPU'}, in {dtype}")
    workload = choose(name, size, device, dtype)
    print(workload.description)
    if not any(map(is_linear_layer, workload.model.modules())):
        raise DemoError("this model has no nn.Linear or Conv1D, so there is nothing to convert")

    converted = wg.convert(copy.deepcopy(workload.model), force=True, fuse_loss=workload.prompt is not None)
    print(f"\n{wg.report(converted)}")
    _compare_training(workload, converted, on_gpu)
    if workload.prompt is not None:
        _compare_generating(workload, workload.prompt, converted, on_gpu)
    if not on_gpu:
        print("\nNo GPU was found, so no warpgemm kernel ran: both models used PyTorch's CPU code.")
    if not is_at_parity(next(converted.parameters()).device, dtype, is_fused=True):
        print(f"The demo converts with force=True. Without it, no {dtype} block is fused on this device.")
