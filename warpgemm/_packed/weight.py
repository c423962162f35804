"""What sparse and quantized weights share. docs/formats.md describes their tensors."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from warpgemm._packed.tensors import are_known_equal, plain
from warpgemm._runtime import (
    modes,
    native,  # noqa: F401 - it registers the ops
)

# Files hold a scheme as its index here.
SCHEMES = ("sparse", "int8_weight", "int4_weight", "int8", "fp8", "fp8_block", "int8_grouped_weight")
FORMAT_VERSION = 2  # the latest

# Of the schemes that quantize their input too: its dtype's code, and whether it has a scale for each 128 columns.
INPUT_FORMATS = {"int8": (1, False), "fp8": (24, False), "fp8_block": (24, True)}

# As the private ops take them.
_DTYPE_CODES = {torch.float16: 5, torch.float32: 6, torch.float64: 7, torch.bfloat16: 15}

_packed_linear: Callable[..., Tensor] = torch.ops.warpgemm._packed_linear.default
_unpack: Callable[..., Tensor] = torch.ops.warpgemm._unpack.default
_permute: Callable[..., Tensor] = torch.ops.warpgemm._permute.default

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
    """The index of the first true element, if any. A tensor on the meta device has none."""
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


def attach_quantized(x: Tensor, input_format: tuple[int, bool], values: Tensor, scales: Tensor) -> None:
    """Gives the layers that will read `x` its quantized form. Nothing may change `x` afterwards."""
    vars(x)["_warpgemm_quantized"] = input_format, values, scales


def quantized_input_of(x: Tensor, weight: "PackedWeight") -> tuple[Tensor, ...]:
    """The values and scales that `attach_quantized` has given `x`, if they suit that weight; else nothing."""
    attached = None if torch.compiler.is_compiling() else x.__dict__.get("_warpgemm_quantized")
    suits = attached is not None and attached[0] == INPUT_FORMATS.get(weight._scheme) and weight._order is None
    return attached[1:] if attached and suits else ()


def _is_under_tracing_mode() -> bool:
    """PyTorch's tracing modes refuse subclasses."""
    return not torch.compiler.is_dynamo_compiling() and bool(torch._C._len_torch_dispatch_stack())


class PackedWeight:
    """A weight that is not stored dense. It is no tensor, but `F.linear`, `linear` and the blocks take it."""

    values: Tensor
    metadata: Tensor
    shape: torch.Size
    dtype: torch.dtype  # of the dense weight
    _scheme: str
    _group: int  # the columns that a word of metadata describes, or 0
    _order: Tensor | None = None  # the model's column for each stored one: [1, K], or a row for each expert
    _is_hf_initialized = True  # so that transformers does not try to initialise it

    @classmethod
    def _of(
        cls: type[Weight],
        values: Tensor,
        metadata: Tensor,
        shape: tuple[int, ...],
        dtype: torch.dtype,
        scheme: str,
        group: int,
        order: Tensor | None = None,
    ) -> Weight:
        """With no check."""
        weight = object.__new__(cls)
        weight.values, weight.metadata, weight.shape, weight.dtype = values, metadata, torch.Size(shape), dtype
        weight._scheme, weight._group, weight._order = scheme, group, order
        return weight

    @property
    def device(self) -> torch.device:
        """Of its tensors."""
        return self.values.device

    @property
    def nbytes(self) -> int:
        """Of its tensors."""
        return self.values.nbytes + self.metadata.nbytes + (0 if self._order is None else self._order.nbytes)

    # A layer makes its weight anew for each read, so a value that was set on it would be lost.
    data, grad, requires_grad = _refused("data"), _refused("grad"), _refused("requires_grad")

    if not TYPE_CHECKING:  # where it would make every name valid

        def __getattr__(self, name: str) -> NoReturn:
            raise AttributeError(not_a_tensor(f"has no attribute {name!r}"))

    def __matmul__(self, _other: object) -> NoReturn:
        raise TypeError(not_a_tensor("cannot be an operand of @"))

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
        arguments = (*self._tensors(), bias, residual, *self._arguments(), activation, out_dtype)
        if quantized := quantized_input_of(x, self):
            return _packed_linear(x, *arguments, x_values=quantized[0], x_scales=quantized[1], **modes.keywords)
        return _packed_linear(self._in_own_order(x), *arguments, **modes.keywords)

    def _tensors(self) -> tuple[Tensor, Tensor]:
        return (plain(self.values), plain(self.metadata)) if _is_under_tracing_mode() else (self.values, self.metadata)

    def _plain_order(self) -> Tensor | None:
        return plain(self._order) if self._order is not None and _is_under_tracing_mode() else self._order

    def _in_own_order(self, x: Tensor) -> Tensor:
        return x if self._order is None else _permute(x, self._plain_order())

    def _has_order_of(self, other: "PackedWeight") -> bool:
        """If that is known without reading them."""
        if self._order is None or other._order is None:
            return self._order is None and other._order is None
        return not torch.compiler.is_compiling() and are_known_equal(self._order, other._order)

    def _dense(self) -> Tensor:
        (values, metadata), (columns, scheme, group) = self._tensors(), self._arguments()
        if self._scheme.startswith("fp8"):  # a layer keeps the bits of floats as integers
            values = values.view(torch.float8_e4m3fn)
        if group == 0 or self._scheme == "fp8_block":
            metadata = metadata.view(torch.float32)
        stored = _unpack(values, metadata, scheme, group, columns, _DTYPE_CODES[self.dtype])
        if (order := self._plain_order()) is None:
            return stored
        runs = stored.unflatten(0, (len(order), -1))
        return torch.gather(runs, 2, order.argsort().unsqueeze(1).expand_as(runs)).flatten(0, 1)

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
