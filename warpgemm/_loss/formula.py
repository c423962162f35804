"""Turns what a model does to its logits, and its call of `F.cross_entropy`, into `linear_cross_entropy`'s arguments.

`convert` sees those steps as they run, and the compile backend in a graph.
"""

import inspect
import math
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F

# ruff: noqa: ANN401 - the arguments may be tensors, or a graph's nodes

_CROSS_ENTROPY = inspect.signature(F.cross_entropy)


@dataclass(frozen=True)
class Scaling:
    """The logits are `inner * y`, or once there is an `outer`, `outer * tanh(inner * y)`."""

    inner: float = 1.0
    outer: float | None = None

    def after(self, operation: str, operand: object = None) -> "Scaling | None":
        """With one more step, if that is a first "tanh", or a "mul" or "div" by a positive number."""
        if operation == "tanh":
            return Scaling(self.inner, 1.0) if self.outer is None else None
        if operation not in ("mul", "div", "truediv") or not isinstance(operand, (int, float)):
            return None
        if not 0 < operand < math.inf:
            return None
        factor = operand if operation == "mul" else 1 / operand
        return Scaling(self.inner * factor) if self.outer is None else Scaling(self.inner, self.outer * factor)

    def keywords(self) -> dict[str, Any]:
        """Of `linear_cross_entropy`."""
        return {"logit_scale": self.inner * (self.outer or 1), "softcap": self.outer}


def keeps_precision(dtype: torch.dtype) -> bool:
    """Whether a cast of the logits to it may be left out. One to fewer than 16 bits is meant to change them."""
    return dtype.is_floating_point and dtype.itemsize >= 2


def parse_cross_entropy(args: Any, kwargs: Any) -> tuple[Any, Any, dict[str, Any]] | None:
    """The logits, the target and our keywords, unless the call weights the words or uses the legacy reductions."""
    bound = _CROSS_ENTROPY.bind(*args, **kwargs)
    bound.apply_defaults()
    given = bound.arguments
    if any(given[name] is not None for name in ("weight", "size_average", "reduce")):
        return None
    if given["reduction"] not in ("mean", "sum", "none") or isinstance(given["label_smoothing"], torch.Tensor):
        return None
    keywords = {name: given[name] for name in ("ignore_index", "reduction", "label_smoothing")}
    return given["input"], given["target"], keywords
