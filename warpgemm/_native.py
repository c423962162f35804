"""Loads the compiled code, which registers the ops, or says how to build it."""

from pathlib import Path

import torch

_ADVICE = "Rebuild it in a checkout, with `make clean build` or `pip install --no-build-isolation .`."


def _build_record() -> list[str]:
    try:
        return Path(__file__).with_name("_built_for.txt").read_text(encoding="utf-8").split()
    except FileNotFoundError:
        return []


BUILT_FOR, SOURCE_DIGEST, *_ = [*_build_record(), None, None]

# PyTorch's C++ interface changes with each minor release, and loading across that may crash.
if BUILT_FOR is not None and BUILT_FOR.split(".")[:2] != torch.__version__.split(".")[:2]:
    raise ImportError(f"warpgemm was built for torch {BUILT_FOR}, but this is torch {torch.__version__}. {_ADVICE}")

try:
    from warpgemm._C import _ACTIVATIONS as ACTIVATIONS
    from warpgemm._C import Arch, OpClass, Plan
    from warpgemm._C import _build_targets as build_targets
    from warpgemm._C import _explain as explain
    from warpgemm._C import _explain_packed as explain_packed
    from warpgemm._C import _set_modes as set_modes
except ImportError as error:
    raise ImportError(
        f"warpgemm's compiled library is missing, or cannot be loaded beside torch {torch.__version__}. {_ADVICE} "
        f"The loader said: {error}"
    ) from error

__all__ = [
    "ACTIVATIONS",
    "BUILT_FOR",
    "SOURCE_DIGEST",
    "Arch",
    "OpClass",
    "Plan",
    "build_targets",
    "explain",
    "explain_packed",
    "set_modes",
]
