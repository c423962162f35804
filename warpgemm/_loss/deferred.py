"""Logits that are computed when they are first read.

They are a tensor subclass with no memory, and with an ordinary autograd history. Scaling, capping, casting or
reshaping them gives another such tensor. `F.cross_entropy` of one runs `linear_cross_entropy` instead. Any other use
computes them, so the model's own code runs unchanged, and whatever it does gets the right values.
"""

import warnings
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
_SET_DATA = vars(torch._C.TensorBase)["data"].__set__

# These reach a tensor's memory without passing the dispatcher.
_READERS = {"numpy", "tolist", "data_ptr", "untyped_storage", "storage", "share_memory_", "__array__", "__dlpack__"}
_READERS |= {"__reduce_ex__", "__deepcopy__", "__repr__", "__format__"}

# For code that goes round both, as another extension's kernel may.
_NO_MEMORY = "warpgemm: with fuse_loss, the logits have no memory of their own. Pass `logits + 0` instead"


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


def _is_visibly_out_of_range(target: Tensor, words: int, ignore_index: int) -> bool:
    """On the CPU, looking waits for nothing, and PyTorch's own loss then raises a clear error."""
    has_values = target.is_cpu and type(target) is Tensor
    return has_values and bool((((target < 0) | (target >= words)) & (target != ignore_index)).any())


class OutputLayerCall(TorchDispatchMode):
    """One call of an output layer, and all the deferred tensors that come of it."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.may_fuse = True
        self.has_fused = False
        self.reader: str | None = None  # what made it compute the logits
        self._is_inference = torch.is_inference_mode_enabled()
        self._values: weakref.WeakSet[_Value] = weakref.WeakSet()
        self._versions: list[tuple[Tensor, int]] = []

    def logits(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """Runs `linear`, with all its checks, casts and autograd, but without its product."""
        with self:
            logits = linear(x, weight, bias)
        self._node = logits.grad_fn
        return logits

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is torch.ops.warpgemm.linear.default:  # in inference mode, composite ops arrive whole
            with self:
                return op.decompose(*args, **(kwargs or {}))
        if op is not torch.ops.warpgemm._gemm.default:
            return op(*args, **(kwargs or {}))
        self._x: Tensor = args[0]
        self._weight: Tensor = args[1]
        self._bias: Tensor | None = args[3]
        self._sample = self._sampled_parameters()
        return self.defer(_Value(op, args, {}), op(*map(on_meta, args)), Recipe(self._bias), args)

    def defer(self, value: _Value, like: Tensor, recipe: Recipe, operands: tuple[Any, ...]) -> Tensor:
        """A tensor with the layout of `like` that stands for the value."""
        self._values.add(value)
        self._versions += [
            (one, one._version) for one in operands if isinstance(one, Tensor) and not one.is_inference()
        ]
        with torch.inference_mode(self._is_inference):  # a view must be of the same kind as its base
            tensor: DeferredLogits = Tensor._make_wrapper_subclass(
                DeferredLogits,
                like.shape,
                like.stride(),
                like.storage_offset(),
                dtype=like.dtype,
                device=self._x.device,
            )
        with torch._C.DisableTorchFunctionSubclass():
            torch._C._set_storage_data_ptr_access_error_msg(tensor.untyped_storage()._cdata, _NO_MEMORY)
        tensor._call, tensor._value, tensor._recipe = self, value, recipe
        return tensor

    def _sampled_parameters(self) -> Tensor:
        """Something of each of the weight's rows and columns, and the whole bias."""
        parts = self._weight[:: max(len(self._weight) // _SAMPLED_ROWS, 1)], self._weight[:, :1], self._bias
        return torch.cat([part.detach().flatten() for part in parts if part is not None])

    def _has_changed(self) -> bool:
        """Writes through `.data`, fused optimizers and FSDP leave the version as it was, so a sample is compared."""
        if any(tensor._version != version for tensor, version in self._versions):
            return True
        if self._weight.untyped_storage().nbytes() < self._weight.nbytes and self._weight.is_contiguous():
            return True
        if (self._weight.dtype, self._weight.device) != (self._x.dtype, self._x.device):
            return True
        if self.may_fuse or (self._weight.is_cuda and torch.cuda.is_current_stream_capturing()):
            return False
        return not self._sampled_parameters().allclose(self._sample, 0, 0, equal_nan=True)

    def compute(self, reader: str) -> None:
        """Computes every value that is still in use, since the reader may go on to change one in place."""
        if self.reader is not None:
            return
        with (
            torch.inference_mode(self._is_inference),
            torch.no_grad(),
            torch.autocast(self._x.device.type, enabled=False),
        ):
            if self._has_changed():
                raise RuntimeError(
                    "warpgemm: with fuse_loss, the logits are computed when they are first read, but the output "
                    "layer's weight or input has since been changed or freed. Read them before the optimizer's step"
                )
            for value in list(self._values):
                value.compute()
        self.reader = reader

    def note_gradient_hook(self, name: str, hook: object = None) -> None:
        """The fused loss's gradient does not pass through the logits. FSDP hooks every output, and needs only one."""
        owner = getattr(getattr(hook, "func", hook), "__module__", None) or ""
        if self.may_fuse and not self.has_fused:
            self.compute(name)
        elif self.has_fused and not owner.startswith("torch.distributed"):
            message = f"warpgemm: with fuse_loss, {name} on the logits does not see the gradient of the model's loss"
            warnings.warn(message, stacklevel=3)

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
        if self._has_changed() or _is_visibly_out_of_range(target, logits.shape[1], keywords["ignore_index"]):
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
            if name in ("register_hook", "retain_grad"):
                args[0]._call.note_gradient_hook(name, *args[1:], *kwargs.values())
            if function == _SET_DATA:
                raise RuntimeError("warpgemm: with fuse_loss, the logits' `data` cannot be assigned. Use `copy_`")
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
            if is_waiting and (result := op.decompose(*args, **kwargs)) is not NotImplemented:  # in inference mode
                return result
            # A caller's copy is a read. That which DDP makes of each output, for its own autograd node, is not.
            if is_waiting and op is torch.ops.aten.clone.default:
                is_waiting = first._call.may_fuse or first.requires_grad
            if is_waiting and (recipe := first._recipe.after(op, first, tuple(rest), kwargs)):
                like = op(*map(on_meta, args), **{name: one for name, one in kwargs.items() if name != "device"})
                return first._call.defer(_Value(op, (first._value, *rest), kwargs), like, recipe, tuple(rest))
            if torch.Tag.inplace_view in op.tags:
                raise RuntimeError(f"warpgemm: with fuse_loss, the logits cannot be reshaped in place, as {op} would")
            args, kwargs = _pytree.tree_map_only(cls, lambda one: one._computed(str(op)), (args, kwargs))
            return op(*args, **kwargs)
