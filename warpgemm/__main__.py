"""`python -m warpgemm`: converts a model, runs it both ways, and reports the kernels, the error and the speed-up."""

import argparse
import copy
import sys
from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor, nn

import warpgemm as wg
from warpgemm import _timing
from warpgemm._demo_models import DemoError, Workload, built_in, hugging_face

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


def _positive(text: str) -> int:
    if not text.strip().isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def _parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m warpgemm", description=__doc__)
    parser.add_argument("model", nargs="?", help="a Hugging Face model's name or folder (default: a built-in one)")
    parser.add_argument("--batch", type=_positive, help="sequences or images (default: 32 on a GPU, else 2)")
    parser.add_argument("--tokens", type=_positive, help="tokens a sequence (default: 512 on a GPU, else 64)")
    parser.add_argument("--dtype", choices=_DTYPES, default="bf16", help="(default: bf16)")
    return parser.parse_args(arguments)


def _run_noting_plans(workload: Workload, model: nn.Module) -> tuple[Tensor, Counter[tuple[int, int, int, str | None]]]:
    """The output, and how many layers ran at each (M, N, K, kernel)."""
    seen: Counter[tuple[int, int, int, str | None]] = Counter()

    def note(layer: wg.Linear, inputs: tuple[Tensor, ...], keywords: dict[str, Tensor]) -> None:
        x = inputs[0] if inputs else keywords["input"]
        plan = wg.explain(x, layer.weight, layer.bias)
        seen[x.shape[:-1].numel(), layer.out_features, layer.in_features, plan.kernel or plan.reason] += 1

    layers = (module for module in model.modules() if isinstance(module, wg.Linear))
    hooks = [layer.register_forward_pre_hook(note, with_kwargs=True) for layer in layers]
    output = workload.run(model)
    for hook in hooks:
        hook.remove()
    return output, seen


def _compare(workload: Workload, on_gpu: bool) -> None:
    converted = wg.convert(copy.deepcopy(workload.model), force=True)
    expected = workload.run(workload.model).double()
    actual, seen = _run_noting_plans(workload, converted)
    if not seen:
        raise DemoError("this model calls no nn.Linear, so there is nothing to convert")

    print(f"\n{'calls':>6} {'M':>7} {'N':>7} {'K':>7}  kernel")
    for (m, n, k, kernel), count in seen.items():
        print(f"{count:>6} {m:>7} {n:>7} {k:>7}  {kernel}")
    difference = actual.double() - expected
    print(
        f"\nerror against the original: {difference.norm() / expected.norm():.1e} of its norm, "
        f"at most {difference.abs().max():.1e} in an element"
    )

    contenders = {"original": lambda: workload.run(workload.model), "converted": lambda: workload.run(converted)}
    seconds = _timing.race(contenders, on_gpu=on_gpu, rounds=9 if on_gpu else 3)
    print(
        f"forward pass: original {seconds['original'] * 1e3:.2f} ms, converted {seconds['converted'] * 1e3:.2f} ms, "
        f"speed-up {seconds['original'] / seconds['converted']:.2f}x"
    )
    if not on_gpu:
        print("No GPU was found, so no warpgemm kernel ran: both models used PyTorch's CPU code.")


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns the exit status."""
    options = _parse(arguments)
    on_gpu = torch.cuda.is_available()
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
    except DemoError as error:
        print(f"warpgemm: {error}", file=sys.stderr)
        return 1
    except torch.OutOfMemoryError:
        print("warpgemm: the GPU ran out of memory; try a smaller --batch or --tokens", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
