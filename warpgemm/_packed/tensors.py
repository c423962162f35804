"""Protects a packed layer's integer tensors from tools that do arithmetic on a whole model's state.

Those integers are bit patterns, so a moving average or a model soup of them means something only if the models agree.
Even then floating-point rounding would change the bits. So the result of such arithmetic is accepted only if it is the
original tensor up to rounding, and then the original bits are used.
"""

import hashlib
from typing import Any

import torch
from torch import Tensor
from torch._functorch._aot_autograd import runtime_wrappers
from torch.utils import _pytree

# ruff: noqa: ANN401 - torch functions take anything

_COPIES = {
    "getitem",
    "zeros_like",
    "clone",
    "contiguous",
    "cpu",
    "cuda",
    "detach",
    "pin_memory",
    "to",
    "type",
    "type_as",
}
_CASTS = {"bfloat16", "byte", "char", "double", "float", "half", "int", "long"}
_ARITHMETIC = {
    "add",
    "div",
    "floor_divide",
    "floordiv",
    "lerp",
    "mean",
    "mul",
    "round",
    "stack",
    "sub",
    "sum",
    "true_divide",
}

ADVICE = "packed weights can be averaged only if they are identical; call warpgemm.revert on each model first"


def _as(kind: type[Tensor], tensor: Tensor) -> Any:
    """The same data and version counter, in an object of that class. No mode sees this, and the result is no view."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        return Tensor._make_subclass(kind, tensor)


def plain(tensor: Tensor) -> Tensor:
    """The same data as an ordinary tensor."""
    return _as(Tensor, tensor) if isinstance(tensor, PackedTensor) else tensor


def _is_rounding_of(value: Tensor, exact: Tensor) -> bool:
    if value.shape != exact.shape or value.is_meta or exact.is_meta:
        return False
    exact = exact.to(value.device)
    if not value.is_floating_point():
        return torch.equal(value, exact)
    return value.itemsize >= 4 and torch.allclose(value, exact.to(value.dtype), rtol=1e-5, atol=0)


def restored(value: Tensor, current: Tensor) -> Tensor | None:
    """What to store for `value` in a layer that now holds `current`. None if arithmetic has made it meaningless."""
    source, value = getattr(value, "_source", None), plain(value)
    if source is None and not value.is_floating_point():
        return value
    return next((one for one in (source, plain(current)) if one is not None and _is_rounding_of(value, one)), None)


def _tracked(tensor: Tensor, source: Tensor | None) -> "PackedTensor":
    result: PackedTensor = _as(PackedTensor, tensor)
    result._source = source
    return result


class PackedTensor(Tensor):
    """One of those tensors as `state_dict` gives it, or a result of arithmetic on one. It pickles as a plain tensor."""

    _source: Tensor | None = None  # what it was computed from

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(function, "__name__", "")
        stem = name.removeprefix("_foreach_").removeprefix("__r").strip("_")
        if name == "_foreach_copy_":
            return [target.copy_(value) for target, value in zip(args[0], args[1], strict=True)]
        with torch._C.DisableTorchFunctionSubclass():
            if stem not in _COPIES | _CASTS | _ARITHMETIC:
                return function(*args, **kwargs)
            packed = [one for one in _pytree.tree_leaves((args, kwargs)) if isinstance(one, PackedTensor)]
            first = packed[0]
            if name.endswith("_") and not name.endswith("__"):
                target = _pytree.tree_leaves(args[0])[0]
                if len(packed) > 1 and not target.is_floating_point():
                    raise TypeError(f"warpgemm: {name} would damage a sparse or quantized weight: {ADVICE}")
                result = function(*args, **kwargs)
                if type(result) is Tensor and not result.requires_grad:  # a plain accumulator
                    result.__class__ = PackedTensor
                    vars(result)["_source"] = plain(first) if first._source is None else first._source
                return result
            if stem == "add" and len(packed) > 1 and first is args[0] and not first.is_floating_point():
                args = (first.long(), *args[1:])  # so that the sum cannot overflow
            result = function(*args, **kwargs)
            if type(result) is not Tensor or result.requires_grad or (stem not in _ARITHMETIC and first is not args[0]):
                return result
            if first._source is None:
                is_exact = stem not in _ARITHMETIC and result.dtype == first.dtype
                return _tracked(result, None if is_exact else plain(first))
            if result.dtype == first._source.dtype != first.dtype and _is_rounding_of(plain(first), first._source):
                return _tracked(first._source.to(result.device, copy=True), None)  # a cast back would round down
            return _tracked(result, first._source)

    def _checked(self, other: Any) -> Any:
        """What to store for `other`. Raises if that is the result of arithmetic on different weights."""
        value = other if self._source is not None or not isinstance(other, Tensor) else restored(other, self)
        if value is None:
            raise ValueError(f"warpgemm: arithmetic has changed a sparse or quantized weight: {ADVICE}")
        return value

    def copy_(self, other: Tensor, non_blocking: bool = False) -> Tensor:
        """Changes nothing if it raises."""
        return super().copy_(self._checked(other), non_blocking)

    def __setitem__(self, index: Any, value: Any) -> None:
        super().__setitem__(index, _tracked(self, self._source)[index]._checked(value))  # type: ignore[attr-defined]

    @property
    def data(self) -> Tensor:
        """Older tools begin with this."""
        return _tracked(Tensor.data.__get__(self), self._source)  # type: ignore[attr-defined]

    @data.setter
    def data(self, value: Tensor) -> None:
        Tensor.data.__set__(self, self._checked(value))  # type: ignore[attr-defined]

    def __iadd__(self, other: Any) -> Tensor:  # type: ignore[misc]
        return self + other if isinstance(other, PackedTensor) else super().__iadd__(other)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        copied: PackedTensor = _as(type(self), plain(self).clone())
        copied._source = self._source
        return copied

    def __reduce_ex__(self, protocol: Any) -> Any:
        return plain(self).__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(plain(self))

    def __format__(self, specification: str) -> str:
        return format(plain(self), specification)


class PackedBuffer(PackedTensor):
    """One of those tensors in its layer. An op gets it at each call, so it does not intercept torch functions."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def detach(self) -> Tensor:
        """Keeps the class, as averaging tools and `nn.Parameter` need."""
        return as_buffer(Tensor.detach(self))

    def clone(self, **options: Any) -> Tensor:
        """A sum often begins with this."""
        return as_tracked(self).clone(**options)

    def to(self, *args: Any, **kwargs: Any) -> Tensor:
        """A cast is tracked, and a move is not."""
        result = Tensor.to(self, *args, **kwargs)
        return result if result.dtype == self.dtype else _tracked(result, plain(self))


def as_tracked(tensor: Tensor) -> Tensor:
    """A layer's buffer as `state_dict` gives it."""
    return _tracked(tensor, None) if isinstance(tensor, PackedBuffer) else tensor


def _track(method: str) -> None:
    setattr(PackedBuffer, method, lambda *args, **kwargs: getattr(Tensor, method)(*map(as_tracked, args), **kwargs))


for _name in ("add", "sub", "mul", "truediv"):
    _track(f"__{_name}__")
    _track(f"__r{_name}__")
for _name in ("add", "add_", "sub", "sub_", "mul", "div", "bfloat16", "double", "float", "half"):
    _track(_name)


def as_buffer(tensor: Tensor) -> Tensor:
    """Other libraries' subclasses, and the tensors of a tracer, stay as they are."""
    return _as(PackedBuffer, tensor) if type(tensor) in (Tensor, PackedTensor) else tensor


def note_contents(buffer: Tensor) -> None:
    """Reads a small buffer now, so that `are_known_equal` never has to wait for its device."""
    if type(buffer) is PackedBuffer and not (buffer.is_meta or buffer.is_inference()):
        digest = hashlib.sha256(str(plain(buffer).tolist()).encode()).digest()
        vars(buffer)["_contents"] = buffer._version, digest


def are_known_equal(first: Tensor, second: Tensor) -> bool:
    """Whether `note_contents` found the same in both, and neither has changed since."""
    one, other = vars(first).get("_contents"), vars(second).get("_contents")
    return bool(one and other and one[1] == other[1] and (one[0], other[0]) == (first._version, second._version))


# The first run of a compiled graph checks its ops. A torch that has this list refuses any other class of tensor.
if hasattr(runtime_wrappers, "HANDLED_TYPES"):
    runtime_wrappers.HANDLED_TYPES += (PackedTensor, PackedBuffer)
