"""Loads the compiled code, which registers the ops, or says how to build it."""

import re
import warnings
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

import torch

_ADVICE = "To rebuild it in a checkout, run `make clean build` or `pip install --no-build-isolation .`."


def _build_record() -> list[str]:
    try:
        return (Path(__file__).parents[1] / "_built_for.txt").read_text(encoding="utf-8").split()
    except FileNotFoundError:
        return []


BUILT_FOR, SOURCE_DIGEST, *_ = [*_build_record(), None, None]


def mismatch(built_for: str, found: str) -> str | None:
    """What to do if a library for one version of torch, such as "2.11.0+cu130", cannot load beside the other.

    PyTorch's C++ interface changes with each minor release, and CUDA's runtime with each major one.
    """

    def parts(version: str) -> tuple[str, str]:
        number, _, build = version.partition("+")
        return ".".join(number.split(".")[:2]), build if re.fullmatch(r"cu\d+|cpu", build) else ""

    (release, cuda), (own_release, own_cuda) = parts(built_for), parts(found)
    if release == own_release and (not (cuda and own_cuda) or cuda[:-1] == own_cuda[:-1]):
        return None
    build = f", in its build for CUDA {cuda[2:-1]}.{cuda[-1]}" if cuda else ""
    return (
        f"warpgemm was built for torch {built_for}, but this is torch {found}. Install that torch{build}: "
        f"pip install 'torch=={release}.*'. Or install a warpgemm wheel that is tagged +torch{own_release}. {_ADVICE}"
    )


if BUILT_FOR is not None and (_fault := mismatch(BUILT_FOR, torch.__version__)):
    raise ImportError(_fault)

if (_selection := " ".join(_build_record()[2:])) and (_selection != "none" or torch.cuda.device_count()):
    warnings.warn(
        f"warpgemm is a development build, with only the kernels of WARPGEMM_KERNELS={_selection!r}. "
        "PyTorch's kernels run in the place of the others.",
        stacklevel=2,
    )

try:
    from warpgemm._C import _ACTIVATIONS as ACTIVATIONS
    from warpgemm._C import Arch, OpClass, Plan, _products
    from warpgemm._C import _call_layer as call_layer
    from warpgemm._C import _explain as explain
    from warpgemm._C import _explain_packed as explain_packed
    from warpgemm._C import _mode_codes as mode_codes
    from warpgemm._C import _routes_on as routes_on
    from warpgemm._C import _set_modes as set_modes
except ImportError as error:
    raise ImportError(
        f"warpgemm's compiled library is missing, or cannot be loaded beside torch {torch.__version__}. {_ADVICE} "
        f"The loader said: {error}"
    ) from error


def activation_code(name: str | None) -> int:
    """As the private ops take it."""
    return 0 if name is None else 1 + ACTIVATIONS.index(name)


class Product(NamedTuple):
    """A matrix product that a private op computes, by the positions of its operands among the op's arguments."""

    a: int  # [..., K]
    b: int  # [..., N, K]; if that is None in a call, there is no product
    bias: int | None
    only_if: int | None  # a flag without which the op leaves this product out


def _products_by_op() -> dict[Any, list[Product]]:
    products = defaultdict(list)
    for name, a, b, *optional in _products():
        op = getattr(torch.ops.warpgemm, name.removeprefix("warpgemm::")).default
        names = [argument.name for argument in op._schema.arguments]
        bias, only_if = (names.index(one) if one else None for one in optional)
        products[op].append(Product(names.index(a), names.index(b), bias, only_if))
    return dict(products)


PRODUCTS = _products_by_op()

__all__ = [
    "ACTIVATIONS",
    "BUILT_FOR",
    "PRODUCTS",
    "SOURCE_DIGEST",
    "Arch",
    "OpClass",
    "Plan",
    "Product",
    "activation_code",
    "call_layer",
    "explain",
    "explain_packed",
    "mode_codes",
    "routes_on",
    "set_modes",
]
