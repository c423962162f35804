"""Logits that are computed when they are first read.

They are a tensor subclass with no memory, and with an ordinary autograd history. Scaling, capping, casting or
reshaping them gives another such tensor. `F.cross_entropy` of one runs `linear_cross_entropy` instead. Any other use
computes them, so the model's own code runs unchanged, and whatever it does gets the right values.
"""

import weakref
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode

from warpgemm._linear.functional import has_subclass, linear
from warpgemm._loss.formula import parse_cross_entropy
from warpgemm._loss.functional import linear_cross_entropy
from warpgemm._loss.recipe import PLAIN_NODES, Recipe, on_meta

# ruff: noqa: ANN401 - an op's arguments may be anything

_SAMPLED_ROWS = 16

# These reach a tensor's memory without passing the dispatcher.
_READERS = {"numpy", "tolist", "data_ptr", "untyped_storage", "storage", "share_memory_", "__array__", "__dlpack__"}
_READERS |= {"__reduce_ex__", "__deepcopy__", "__repr__", "__format__"}


class _Value:
    """One call of an op that waits. It refers to no deferred tensor, since autograd may save one that refers to it."""

    def __init__(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.call: tuple[Any, tuple[Any, ...], dict[str, Any]] | None = op, args, kwargs
        self.tensor: Tensor | None = None

    def compute(self) -> Tensor:
        if self.call:
            op, (first, *rest), kwargs = self.call
            self.tensor = op(first.compute() if isinstance(first, _Value) else first, *rest, **kwargs)
            self.call = None
        assert self.tensor is not None
        return self.tensor


class OutputLayerCall(TorchDispatchMode):
    """One call of an output layer, and all the deferred tensors that come of it."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.may_fuse = True
        self.has_fused = False
        self.reader: str | None = None  # what made it compute the logits
        self._values: weakref.WeakSet[_Value] = weakref.WeakSet()
        self._versions: list[tuple[Tensor, int]] = []

    def logits(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """Runs `linear`, with all its checks, casts and autograd, but without its product."""
        with self:
            logits = linear(x, weight, bias)
        self._node = logits.grad_fn
        return logits

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is not torch.ops.warpgemm._gemm.default:
            return op(*args, **(kwargs or {}))
        self._x: Tensor = args[0]
        self._weight: Tensor = args[1]
        self._sample = self._sampled_rows().clone()
        return self.defer(_Value(op, args, {}), op(*map(on_meta, args)), Recipe(bias=args[3]), args)

    def defer(self, value: _Value, like: Tensor, recipe: Recipe, operands: tuple[Any, ...]) -> Tensor:
        """A tensor with the layout of `like` that stands for the value."""
        self._values.add(value)
        self._versions += [
            (one, one._version) for one in operands if isinstance(one, Tensor) and not one.is_inference()
        ]
        tensor: DeferredLogits = Tensor._make_wrapper_subclass(
            DeferredLogits, like.shape, like.stride(), like.storage_offset(), dtype=like.dtype, device=self._x.device
        )
        tensor._call, tensor._value, tensor._recipe = self, value, recipe
        return tensor

    def _sampled_rows(self) -> Tensor:
        return self._weight.detach()[:: max(len(self._weight) // _SAMPLED_ROWS, 1)]

    def _has_changed(self) -> bool:
        """Writes through `.data`, fused optimizers and FSDP leave the version as it was, so some rows are compared."""
        if any(tensor._version != version for tensor, version in self._versions):
            return True
        if self._weight.untyped_storage().nbytes() < self._weight.nbytes and self._weight.is_contiguous():
            return True
        is_capturing = self._weight.is_cuda and torch.cuda.is_current_stream_capturing()
        return not (self.may_fuse or is_capturing or self._sampled_rows().allclose(self._sample, 0, 0, equal_nan=True))

    def compute(self, reader: str) -> None:
        """Computes every value that is still in use, since the reader may go on to change one in place."""
        if self.reader is not None:
            return
        with torch.no_grad(), torch.autocast(self._x.device.type, enabled=False):
            if self._has_changed():
                raise RuntimeError(
                    "warpgemm: with fuse_loss, the logits are computed when they are first read, but the output "
                    "layer's weight or input has since been changed or freed. Read them before the optimizer's step"
                )
            for value in list(self._values):
                value.compute()
        self.reader = reader

    def _has_plain_history(self, logits: Tensor) -> bool:
        node = logits.grad_fn
        while node is not self._node:
            if node is None or node.name().rstrip("0123456789").removesuffix("Backward") not in PLAIN_NODES:
                return False
            node = node.next_functions[0][0]
        return True

    def cross_entropy(self, logits: "DeferredLogits", target: Tensor, keywords: dict[str, Any]) -> Tensor | None:
        """The fused loss, if it would be the same."""
        is_ordinary = logits.dim() == 2 and not has_subclass(target) and target.dtype == torch.long
        if not (self.may_fuse and is_ordinary and self.reader is None and self._has_plain_history(logits)):
            return None
        if self._has_changed():
            return None
        x, recipe, device = self._x, logits._recipe, logits.device.type
        for op, *args in recipe.row_steps:
            x = op(x, *args)
        bias = None if recipe.bias is None else recipe.bias.reshape(-1).to(x.dtype)
        with torch.autocast(device, enabled=False):
            loss = linear_cross_entropy(x, self._weight, target, bias, **keywords, **recipe.scaling.keywords())
        self.has_fused = True
        return loss if torch.is_autocast_enabled(device) else loss.to(logits.dtype)


class DeferredLogits(Tensor):
    """Logits that have not been computed yet, or that were computed after they had been handed out."""

    _call: OutputLayerCall
    _value: _Value
    _recipe: Recipe

    def _computed(self, reader: str) -> Tensor:
        self._call.compute(reader)
        return self._value.compute()

    @classmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(function, "__name__", "")
        with torch._C.DisableTorchFunctionSubclass():
            parsed = parse_cross_entropy(args, kwargs) if function is F.cross_entropy else None
            if parsed and isinstance(parsed[0], cls) and (loss := parsed[0]._call.cross_entropy(*parsed)) is not None:
                return loss
            if name in _READERS and isinstance(args[0], cls):
                args = (args[0]._computed(name).detach().requires_grad_(args[0].requires_grad), *args[1:])
            return function(*args, **kwargs)

    @classmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        first, *rest = args
        with torch._C.DisableTorchFunctionSubclass():
            is_waiting = isinstance(first, cls) and first._call.reader is None
            if is_waiting and (recipe := first._recipe.after(op, first, tuple(rest), kwargs)):
                like = op(*map(on_meta, args), **{name: one for name, one in kwargs.items() if name != "device"})
                return first._call.defer(_Value(op, (first._value, *rest), kwargs), like, recipe, tuple(rest))
            if torch.Tag.inplace_view in op.tags:
                raise RuntimeError(f"warpgemm: with fuse_loss, the logits cannot be reshaped in place, as {op} would")
            args, kwargs = _pytree.tree_map_only(cls, lambda one: one._computed(str(op)), (args, kwargs))
            return op(*args, **kwargs)
