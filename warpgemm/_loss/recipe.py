"""The ATen ops on logits that can wait, since the same can be done to the output layer's operands instead."""

from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from warpgemm._linear.functional import has_subclass
from warpgemm._loss.formula import Scaling, keeps_precision

# ruff: noqa: ANN401 - an op's arguments may be anything

_aten = torch.ops.aten
_COPIES = (_aten._to_copy.default, _aten.clone.default, _aten.alias.default, _aten.detach.default)
_RESHAPES = (_aten.view.default, _aten._unsafe_view.default)

# The autograd nodes that those ops make. Any other may change the gradient.
PLAIN_NODES = ("ToCopy", "Clone", "Alias", "View", "UnsafeView", "Slice", "Add", "Mul", "Div", "Tanh")


@dataclass(frozen=True)
class Recipe:
    """How to get some logits from the output layer's operands."""

    bias: Tensor | None
    scaling: Scaling = field(default_factory=Scaling)
    row_steps: tuple[tuple[Any, ...], ...] = ()  # each an op and its other arguments, to be applied to x

    def after(self, op: Any, before: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> "Recipe | None":
        """With one more op, if that can wait."""
        if op in _COPIES:
            is_same_device = kwargs.get("device") in (None, before.device)
            return self if is_same_device and keeps_precision(kwargs.get("dtype") or before.dtype) else None
        if op in _RESHAPES:
            shape = op(on_meta(before), *args).shape
            return self._with_step(_reshape_rows, shape[:-1]) if shape[-1:] == before.shape[-1:] else None
        if op is _aten.slice.Tensor:
            if args and args[0] % before.dim() == before.dim() - 1:
                return self if op(on_meta(before), *args).shape == before.shape else None
            return self._with_step(op, *args)
        if op is _aten.add.Tensor and not kwargs and self.bias is None and self.scaling == Scaling():
            return replace(self, bias=args[0]) if _is_bias(args[0], before) else None
        scaling = None if kwargs or op._schema.is_mutable else self.scaling.after(op.overloadpacket.__name__, *args[:1])
        return replace(self, scaling=scaling) if scaling else None

    def _with_step(self, *step: Any) -> "Recipe":
        return replace(self, row_steps=(*self.row_steps, step))


def _reshape_rows(x: Tensor, leading: torch.Size) -> Tensor:
    return x.reshape(*leading, x.shape[-1])


def on_meta(tensor: Any) -> Any:
    """With the same layout, and no memory. Anything but a tensor stays as it is."""
    if not isinstance(tensor, Tensor):
        return tensor
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _is_bias(addend: object, logits: Tensor) -> bool:
    if not isinstance(addend, Tensor) or has_subclass(addend) or not 0 < addend.dim() <= logits.dim():
        return False
    is_row = addend.numel() == addend.shape[-1] == logits.shape[-1]
    return is_row and (addend.dtype, addend.device) == (logits.dtype, logits.device)
