"""`python -m warpgemm`: converts a model, runs it both ways, and reports its fusions, kernels, error and speed-up."""

import argparse
import copy
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

import warpgemm as wg
from warpgemm._cli import timing
from warpgemm._cli.demo_models import DemoError, Workload, built_in, hugging_face
from warpgemm._cli.info import info
from warpgemm._cli.tune import tune
from warpgemm._runtime.parity import is_at_parity

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


def _positive(text: str) -> int:
    if not text.strip().isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def _parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m warpgemm", description=__doc__)
    parser.add_argument(
        "model",
        nargs="?",
        help="a Hugging Face model's name or folder (default: a built-in one); or `info`, for what a bug report needs; "
        "or `tune`, which measures this GPU",
    )
    parser.add_argument("--batch", type=_positive, help="sequences or images (default: 32 on a GPU, else 2)")
    parser.add_argument("--tokens", type=_positive, help="tokens a sequence (default: 512 on a GPU, else 64)")
    parser.add_argument("--dtype", choices=_DTYPES, help="(default: bf16 on a GPU, else fp32)")
    return parser.parse_args(arguments)


class _Products(TorchFunctionMode):
    """Counts the products of our ops. It watches the ops, since a hook on a layer would unfuse its block."""

    def __init__(self) -> None:
        self.counts: Counter[tuple[int, int, int, str, str]] = Counter()  # by M, N, K, epilogue and kernel

    def __torch_function__(
        self, func: Callable[..., object], types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> object:
        ops, kwargs = torch.ops.warpgemm, kwargs or {}
        activation = kwargs.get("activation")
        if func is ops.linear.default:
            x, weight, bias, residual = args
            self._note(x, weight, bias, activation, residual)
        elif func is ops.mlp.default:
            x, weight, down, bias, down_bias, residual = args
            self._note(x, weight, bias, activation, None)
            self._note(x.new_empty(*x.shape[:-1], len(weight)), down, down_bias, None, residual)
        elif func is ops.gated_linear.default:
            x, weight, _, bias, _ = args
            self._note(x, weight, bias, activation, None, is_gated=True)
        elif func is ops.gated_mlp.default:
            x, weight, _, down, bias, _, down_bias, residual = args
            self._note(x, weight, bias, activation, None, is_gated=True)
            self._note(x.new_empty(*x.shape[:-1], len(weight)), down, down_bias, None, residual)
        return func(*args, **kwargs)

    def _note(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        activation: str | None,
        residual: Tensor | None,
        is_gated: bool = False,
    ) -> None:
        plan = wg.explain(x, weight, bias, activation=activation, residual=residual)
        # `explain` plans one weight's product. A gated one uses the same instruction, but may take another tile.
        kernel = f"{plan.instruction}, gated" if is_gated and plan.kernel else plan.kernel or plan.reason
        steps = (bias is not None and "bias", activation, is_gated and "gate", residual is not None and "residual")
        epilogue = ", ".join(step for step in steps if step) or "-"
        self.counts[x.shape[:-1].numel(), len(weight), x.shape[-1], epilogue, kernel] += 1


def _print_products(products: _Products) -> None:
    width = max(len("epilogue"), *(len(epilogue) for *_, epilogue, _ in products.counts))
    print(f"\n{'calls':>6} {'M':>7} {'N':>7} {'K':>7}  {'epilogue':<{width}}  kernel")
    for (m, n, k, epilogue, kernel), count in products.counts.items():
        print(f"{count:>6} {m:>7} {n:>7} {k:>7}  {epilogue:<{width}}  {kernel}")


def _compare(workload: Workload, on_gpu: bool) -> None:
    converted = wg.convert(copy.deepcopy(workload.model), force=True)
    expected = workload.run(workload.model).double()
    products = _Products()
    with products:
        actual = workload.run(converted)
    if not products.counts:
        raise DemoError("this model calls no nn.Linear or Conv1D, so there is nothing to convert")

    print(f"\n{wg.report(converted)}")
    _print_products(products)
    difference = actual.double() - expected
    print(
        f"\nerror against the original: {difference.norm() / expected.norm():.1e} of its norm, "
        f"at most {difference.abs().max():.1e} in an element"
    )

    contenders = {"original": lambda: workload.run(workload.model), "converted": lambda: workload.run(converted)}
    seconds = timing.race(contenders, on_gpu=on_gpu, rounds=9 if on_gpu else 3)
    print(
        f"forward pass: original {seconds['original'] * 1e3:.2f} ms, converted {seconds['converted'] * 1e3:.2f} ms, "
        f"speed-up {seconds['original'] / seconds['converted']:.2f}x"
    )
    if not on_gpu:
        print("No GPU was found, so no warpgemm kernel ran: both models used PyTorch's CPU code.")


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns the exit status."""
    options = _parse(arguments)
    if options.model == "info":
        print(info())
        return 0
    if options.model == "tune":
        if fault := tune():
            print(f"warpgemm: {fault}", file=sys.stderr)
        return 1 if fault else 0
    on_gpu = torch.cuda.is_available()
    options.dtype = options.dtype or ("bf16" if on_gpu else "fp32")
    device, dtype = torch.device("cuda" if on_gpu else "cpu"), _DTYPES[options.dtype]
    size = (options.batch or (32 if on_gpu else 2), options.tokens or (512 if on_gpu else 64))
    torch.manual_seed(0)
    try:
        workload = (
            hugging_face(options.model, *size, device, dtype) if options.model else built_in(*size, device, dtype)
        )
        print(f"warpgemm {wg.__version__} on {torch.cuda.get_device_name() if on_gpu else 'the CPU'}, {options.dtype}")
        print(workload.description)
        with torch.no_grad():
            _compare(workload, on_gpu)
        if not is_at_parity(next(workload.model.parameters()).device, dtype, is_fused=True):
            print(f"The demo converts with force=True. Without it, no {options.dtype} block is fused on this device.")
    except DemoError as error:
        print(f"warpgemm: {error}", file=sys.stderr)
        return 1
    except torch.OutOfMemoryError:
        print("warpgemm: the GPU ran out of memory; try a smaller --batch or --tokens", file=sys.stderr)
        return 1
    return 0
