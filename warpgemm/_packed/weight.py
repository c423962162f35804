"""What sparse and quantized weights share. docs/formats.md describes their tensors."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from warpgemm._packed.tensors import plain
from warpgemm._runtime import (
    modes,
    native,  # noqa: F401 - it registers the ops
)

# Files hold a scheme as its place here.
SCHEMES = ("sparse", "int8_weight", "int4_weight", "int8", "fp8")
FORMAT_VERSION = 1

# As the private ops take them.
_DTYPE_CODES = {torch.float16: 5, torch.float32: 6, torch.float64: 7, torch.bfloat16: 15}

_packed_linear: Callable[..., Tensor] = torch.ops.warpgemm._packed_linear.default
_unpack: Callable[..., Tensor] = torch.ops.warpgemm._unpack.default

Weight = TypeVar("Weight", bound="PackedWeight")


def check_dense_weight(weight: object, function: str) -> None:
    """Raises unless it is a plain matrix of real floats."""
    if not isinstance(weight, Tensor) or weight.layout != torch.strided or weight.dtype not in _DTYPE_CODES:
        found = f"a {weight.layout} tensor of {weight.dtype}" if isinstance(weight, Tensor) else type(weight).__name__
        raise TypeError(
            f"warpgemm.{function}: weight must be a dense tensor of float16, bfloat16, float32 or float64, not {found}"
        )
    if weight.dim() != 2:
        raise ValueError(
            f"warpgemm.{function}: weight has shape {list(weight.shape)}, but must be [out_features, in_features]"
        )


def check_dtype(dtype: object, function: str) -> None:
    """Raises unless a dense weight can have it."""
    if dtype not in _DTYPE_CODES:
        raise TypeError(f"warpgemm.{function}: dtype is {dtype!r}, but must be float16, bfloat16, float32 or float64")


def first_true(mask: Tensor) -> list[int] | None:
    """Its place. A tensor on the meta device has none."""
    if mask.is_meta or not mask.any():
        return None
    return [int(index) for index in torch.unravel_index(mask.flatten().byte().argmax(), mask.shape)]


def version_fault(version: object) -> str | None:
    """Why this release cannot read that format."""
    if version in range(1, FORMAT_VERSION + 1):
        return None
    return (
        f"it is stored in format version {version}, but this release reads only 1 to {FORMAT_VERSION}: "
        "upgrade warpgemm, unless the file is damaged"
    )


def not_a_tensor(consequence: str) -> str:
    """The message for any use of a packed weight that only a tensor has."""
    return (
        f"warpgemm: a sparse or quantized weight is no tensor, and {consequence}; "
        "warpgemm.revert makes its layer dense, and convert's filter can leave it so"
    )


def _refused(name: str) -> property:
    def refuse(*_: object) -> NoReturn:
        raise AttributeError(not_a_tensor(f"has no attribute {name!r}"))

    return property(refuse, refuse)


def _on_rows(x: Any, function: Callable[[Tensor], Tensor]) -> Tensor:  # noqa: ANN401
    """Applies a function of rows to all the rows of a nested tensor at once."""
    if x.layout == torch.jagged:
        return torch.nested.nested_tensor_from_jagged(function(x.values()), x.offsets(), x.lengths(), x._ragged_idx)
    parts = x.unbind()
    results = function(torch.cat([part.reshape(-1, part.shape[-1]) for part in parts]))
    pieces = results.split([part.shape[:-1].numel() for part in parts])
    return torch.nested.as_nested_tensor(
        [piece.view(*part.shape[:-1], results.shape[-1]) for piece, part in zip(pieces, parts, strict=True)]
    )


class PackedWeight:
    """A weight that is not stored dense. It is no tensor, but `F.linear`, `linear` and the blocks take it."""

    values: Tensor
    metadata: Tensor
    shape: torch.Size
    dtype: torch.dtype  # of the dense weight
    _scheme: str
    _group: int  # the columns that a word of metadata describes, or 0

    @classmethod
    def _of(
        cls: type[Weight],
        values: Tensor,
        metadata: Tensor,
        shape: tuple[int, ...],
        dtype: torch.dtype,
        scheme: str,
        group: int,
    ) -> Weight:
        """With no check."""
        weight = object.__new__(cls)
        weight.values, weight.metadata, weight.shape, weight.dtype = values, metadata, torch.Size(shape), dtype
        weight._scheme, weight._group = scheme, group
        return weight

    @property
    def device(self) -> torch.device:
        """Of its tensors."""
        return self.values.device

    @property
    def nbytes(self) -> int:
        """Of its tensors."""
        return self.values.nbytes + self.metadata.nbytes

    # A layer makes its weight anew for each read, so a value that was set on it would be lost.
    data, grad, requires_grad = _refused("data"), _refused("grad"), _refused("requires_grad")

    if not TYPE_CHECKING:  # where it would make every name valid

        def __getattr__(self, name: str) -> NoReturn:
            raise AttributeError(not_a_tensor(f"has no attribute {name!r}"))

    def _arguments(self) -> tuple[int, int, int]:
        return self.shape[1], SCHEMES.index(self._scheme), self._group

    def _linear(
        self,
        x: Tensor,
        bias: Tensor | None,
        activation: str | None = None,
        residual: Tensor | None = None,
        out_dtype: torch.dtype | None = None,
    ) -> Tensor:
        if x.is_nested:
            y = _on_rows(x, lambda rows: self._linear(rows, bias, activation, None, out_dtype))
            return y if residual is None else y + residual
        values, metadata = self.values, self.metadata
        if not torch.compiler.is_dynamo_compiling() and torch._C._len_torch_dispatch_stack():
            values, metadata = plain(values), plain(metadata)  # PyTorch's tracing modes refuse subclasses
        return _packed_linear(
            x, values, metadata, bias, residual, *self._arguments(), activation, out_dtype, **modes.keywords
        )

    def _typed_tensors(self) -> tuple[Tensor, Tensor]:
        """Its values and metadata as the private ops take them. A layer keeps the bits of both as integers."""
        values, metadata = self.values, self.metadata
        if not torch.compiler.is_dynamo_compiling() and torch._C._len_torch_dispatch_stack():
            values, metadata = plain(values), plain(metadata)
        if self._group != 0:
            return values, metadata
        return values.view(torch.float8_e4m3fn if self._scheme == "fp8" else torch.int8), metadata.view(torch.float32)

    def _dense(self) -> Tensor:
        columns, scheme, group = self._arguments()
        return _unpack(*self._typed_tensors(), scheme, group, columns, _DTYPE_CODES[self.dtype])

    @classmethod
    def __torch_function__(
        cls, function: object, types: object, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:  # noqa: ANN401
        given = dict(zip(("input", "weight", "bias"), args, strict=False), **(kwargs or {}))
        if function is not F.linear or not isinstance(given["weight"], PackedWeight):
            raise TypeError(not_a_tensor(f"cannot be this argument of {getattr(function, '__name__', function)}"))
        return given["weight"]._linear(given["input"], given.get("bias"))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._scheme}, {list(self.shape)}, {self.dtype}, on {self.device})"
