"""Names the activations that PyTorch's users write."""

import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from warpgemm._runtime.native import ACTIVATIONS

Activation = str | Callable[[Tensor], Tensor] | None

_MODULES = ((nn.Identity, None), (nn.ReLU, "relu"), (nn.SiLU, "silu"), (nn.Sigmoid, "sigmoid"), (nn.Tanh, "tanh"))
_FUNCTIONS = (
    (F.relu, "relu"),
    (torch.relu, "relu"),
    (F.gelu, "gelu"),
    (F.silu, "silu"),
    (F.sigmoid, "sigmoid"),
    (torch.sigmoid, "sigmoid"),
    (F.tanh, "tanh"),
    (torch.tanh, "tanh"),
)
_GELUS = {"none": "gelu", "tanh": "gelu_tanh"}
_CHOICES = (
    f"use None or one of {', '.join(ACTIVATIONS)}; or nn.ReLU(), nn.GELU(), nn.GELU('tanh'), nn.SiLU(), nn.Sigmoid(), "
    "nn.Tanh() or nn.Identity(); or F.relu, F.gelu, F.silu, torch.relu, torch.sigmoid or torch.tanh"
)


def _approximation(activation: object) -> object:
    """The `approximate` of a GELU."""
    if type(activation) is nn.GELU:
        return activation.approximate
    is_bound = isinstance(activation, functools.partial) and activation.func is F.gelu and not activation.args
    return activation.keywords.get("approximate", "none") if is_bound else None  # type: ignore[attr-defined]


def activation_name(activation: Activation, function: str) -> str | None:
    """As the ops take it. A subclass of a module may compute anything, and so is refused."""
    if activation is None or (isinstance(activation, str) and activation in ACTIVATIONS):
        return activation
    for kind, name in _MODULES:
        if type(activation) is kind:
            return name
    for known, name in _FUNCTIONS:
        if activation is known:
            return name
    if (approximation := _approximation(activation)) in _GELUS:
        return _GELUS[str(approximation)]
    raise ValueError(f"warpgemm.{function}: activation {activation!r} is unknown; {_CHOICES}")
