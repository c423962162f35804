"""What a packed layer stores, and the checks on it. docs/formats.md describes the tensors."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from warpgemm._packed import quantization, sparsity
from warpgemm._packed.weight import SCHEMES, PackedWeight, first_true, version_fault

NAMES = ("weight_format", "weight_metadata", "weight_values", "weight_order")

_SCHEMES_OF_VERSION_1 = SCHEMES[:5]


class Format(NamedTuple):
    """Of one weight."""

    scheme: str
    rows: int
    columns: int
    group: int
    orders: int = 0  # of its columns: none, one, or one for each expert

    @classmethod
    def of(cls, weight: PackedWeight) -> "Format":
        """As a layer would store it."""
        rows, columns = weight.shape
        return cls(weight._scheme, rows, columns, weight._group, 0 if weight._order is None else len(weight._order))

    @classmethod
    def parse(cls, stored: Any) -> "Format | None":  # noqa: ANN401
        """From a `weight_format`, if it has the numbers of one."""
        if (
            not isinstance(stored, Tensor)
            or stored.is_meta
            or stored.is_floating_point()
            or stored.numel() not in (5, 6)
        ):
            return None
        _, code, *sizes = stored.flatten().tolist()
        return cls(SCHEMES[code] if 0 <= code < len(SCHEMES) else f"unknown scheme {code}", *sizes)

    @property
    def version(self) -> int:
        """The earliest that has this format, so that as many releases as possible can read it."""
        return 1 if self.scheme in _SCHEMES_OF_VERSION_1 and not self.orders else 2

    def numbers(self) -> list[int]:
        """Those of `weight_format`."""
        first = [self.version, SCHEMES.index(self.scheme), self.rows, self.columns, self.group]
        return first if self.version == 1 else [*first, self.orders]

    def is_possible(self) -> bool:
        """Whether its scheme has such groups and orders."""
        if self.scheme == "sparse":
            return self.group == sparsity.WORD_COLUMNS and not self.orders
        has_group = self.scheme in SCHEMES and self.group in quantization.groups_of(self.scheme)
        return has_group and (not self.orders or (self.orders > 0 and self.rows % self.orders == 0))

    def empty(self, dtype: torch.dtype, device: torch.device | str | int | None) -> PackedWeight:
        """A weight whose tensors hold anything."""
        if self.scheme == "sparse":
            shapes, dtypes = sparsity.stored_shapes(self.rows, self.columns), (dtype, torch.uint8)
        else:
            shapes = quantization.stored_shapes(self.scheme, self.rows, self.columns, self.group)
            dtypes = quantization.values_dtype(self.scheme), torch.int32
        values, metadata = (
            torch.empty(size, dtype=kind, device=device) for size, kind in zip(shapes, dtypes, strict=True)
        )
        order = torch.empty(self.orders, self.columns, dtype=torch.int32, device=device) if self.orders else None
        return PackedWeight._of(values, metadata, (self.rows, self.columns), dtype, self.scheme, self.group, order)

    def fault(self, state: Mapping[str, Any], prefix: str, dtype: torch.dtype) -> str | None:
        """Why the tensors under that prefix are not a weight of this format."""
        like = self.empty(dtype, "meta")
        expected = (torch.tensor(self.numbers(), device="meta"), like.metadata, like.values, like._order)
        for name, own in zip(NAMES, expected, strict=True):
            if own is None:
                continue
            if not isinstance(tensor := state.get(prefix + name), Tensor):
                return f"its {name} is missing"
            if name == "weight_format" and not tensor.is_meta:
                if fault := version_fault(next(iter(tensor.flatten().tolist()), None)):
                    return fault
                if (stored := Format.parse(tensor)) not in (None, self):
                    return f"it is stored as {stored}, but the layer is {self}"
            are_floats = tensor.is_floating_point() and own.is_floating_point()
            if tensor.shape != own.shape or not (are_floats or tensor.dtype == own.dtype):
                return f"its {name} is {tensor.dtype} {list(tensor.shape)}, but must be {own.dtype} {list(own.shape)}"
        metadata = state[prefix + "weight_metadata"]
        if self.scheme == "sparse":
            return sparsity.metadata_fault(metadata)
        if self.orders and _is_damaged(state[prefix + "weight_order"]):
            return "its weight_order does not name each column once"
        return quantization.metadata_fault(metadata, self.scheme, self.group)

    def __str__(self) -> str:
        has_choice = self.scheme in quantization.GROUPED_SCHEMES
        return (
            f"{self.scheme} of [{self.rows}, {self.columns}]"
            + (f" with group_size={self.group}" if has_choice else "")
            + (" in an order of its own" if self.orders else "")
        )


def _is_damaged(order: Tensor) -> bool:
    return first_true(order.sort().values != torch.arange(order.shape[1], device=order.device)) is not None
