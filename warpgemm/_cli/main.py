"""`python -m warpgemm`: converts a model and compares it with the original. Its other commands: `info`, `tune`."""

import argparse
import sys
from collections.abc import Sequence

import torch

from warpgemm._cli.demo import demo
from warpgemm._cli.demo_models import DEFAULT_MODEL, DemoError
from warpgemm._cli.info import info
from warpgemm._cli.tune import tune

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
        help=f"a Hugging Face model's name or folder (default: {DEFAULT_MODEL}); or `info`, for what a bug report "
        "needs; or `tune`, which measures this GPU",
    )
    parser.add_argument("--batch", type=_positive, help="sequences or images (default: 8 on a GPU, else 2)")
    parser.add_argument("--tokens", type=_positive, help="tokens a sequence (default: 1024 on a GPU, else 64)")
    parser.add_argument("--dtype", choices=_DTYPES, help="(default: bf16 on a GPU, else fp32)")
    return parser.parse_args(arguments)


def _run(options: argparse.Namespace) -> str | None:
    """Returns why it failed, if it did."""
    if options.model == "info":
        print(info())
        return None
    if options.model == "tune":
        return tune()
    on_gpu = torch.cuda.is_available()
    size = (options.batch or (8 if on_gpu else 2), options.tokens or (1024 if on_gpu else 64))
    dtype = _DTYPES[options.dtype or ("bf16" if on_gpu else "fp32")]
    try:
        demo(options.model, size, torch.device("cuda" if on_gpu else "cpu"), dtype)
    except DemoError as error:
        return str(error)
    except torch.OutOfMemoryError:
        return "the GPU ran out of memory; try a smaller --batch or --tokens"
    return None


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns the exit status."""
    if fault := _run(_parse(arguments)):
        print(f"warpgemm: {fault}", file=sys.stderr)
    return 1 if fault else 0
