"""Makes the stored tensors of a quantized weight, from its numbers or by rounding a dense one.

All are integer tensors, the scales and fp8 too, so that no cast of a model changes them.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from warpgemm._packed import rounding
from warpgemm._packed.scaled import quantize_rows
from warpgemm._packed.weight import SCHEMES, PackedWeight, check_dense_weight, first_true

GROUP_SIZES = (128, 64, 32)
GROUPED_SCHEMES = ("int4_weight", "int8_grouped_weight")
SCALED_BLOCK = 128  # the rows and the columns that share a scale in fp8_block
ZERO_POINT_MASK = 0xFF
_BLOCK_COLUMNS = 32
LARGEST_ZERO_POINT = 16  # of int4: GPTQ stores one less than the zero point, in four bits


def groups_of(scheme: str) -> tuple[int, ...]:
    """The numbers of columns that can share a scale, where 0 is a whole row."""
    return GROUP_SIZES if scheme in GROUPED_SCHEMES else (SCALED_BLOCK if scheme == "fp8_block" else 0,)


def group_of(scheme: object, group_size: object, function: str) -> int:
    """The one that these arguments ask for. Raises if either is unknown."""
    if not isinstance(scheme, str) or scheme not in SCHEMES[1:]:
        raise ValueError(
            f"warpgemm.{function}: scheme {scheme!r} is unknown; use one of {', '.join(sorted(SCHEMES[1:]))}"
        )
    if type(group_size) is not int or group_size not in GROUP_SIZES:
        raise ValueError(f"warpgemm.{function}: group_size is {group_size!r}, but must be 32, 64 or 128")
    return group_size if scheme in GROUPED_SCHEMES else groups_of(scheme)[0]


def values_dtype(scheme: str) -> torch.dtype:
    """As stored."""
    return torch.int8 if scheme.startswith("int8") else torch.uint8


def stored_shapes(scheme: str, rows: int, columns: int, group: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Of the values, and of the metadata."""
    values = rows, -(-columns // _BLOCK_COLUMNS) * 16 if scheme == "int4_weight" else columns
    if scheme in GROUPED_SCHEMES:
        return values, (-(-columns // group), rows + -rows % 4)
    return values, (-(-rows // group), -(-columns // group)) if group else (rows,)


def metadata_fault(metadata: Tensor, scheme: str, group: int) -> str | None:
    """Scales are finite, and int4's zero points small."""
    is_wrong = ~metadata.view(torch.float32).isfinite()
    if scheme == "int4_weight":
        is_wrong |= metadata & ZERO_POINT_MASK > LARGEST_ZERO_POINT
    if (at := first_true(is_wrong)) is None:
        return None
    if scheme == "fp8_block":
        return f"its metadata is damaged at row {at[0] * group}, column {at[1] * group}"
    return f"its metadata is damaged at row {at[-1]}" + (f", column {at[0] * group}" if group else "")


def of_scaled(values: Tensor, scales: Tensor, dtype: torch.dtype, scheme: str) -> PackedWeight:
    """Of 8-bit values, and a float32 scale for each row or each block."""
    group = groups_of(scheme)[0]
    metadata = (scales if group else scales.flatten()).contiguous().view(torch.int32)
    return PackedWeight._of(values.view(values_dtype(scheme)), metadata, values.shape, dtype, scheme, group)


def of_groups(
    numbers: Tensor, scales: Tensor, zero_points: Tensor, dtype: torch.dtype, scheme: str, group: int
) -> PackedWeight:
    """Of `[N, K]` numbers, and `[N, groups]` float32 scales and zero points. Only int8's are signed."""
    rows, columns = numbers.shape
    if scheme == "int4_weight":
        blocks = -(-columns // _BLOCK_COLUMNS)
        nibbles = F.pad(numbers.byte(), (0, -columns % _BLOCK_COLUMNS)).reshape(rows, blocks, 4, 8).mT
        values = (nibbles[..., ::2] | nibbles[..., 1::2] << 4).flatten(1).contiguous()
    else:
        values = numbers.to(torch.int8, copy=True).contiguous()
    nearest = (scales.contiguous().view(torch.int32) + 0x80) & ~ZERO_POINT_MASK
    metadata = F.pad((nearest | zero_points.int() & ZERO_POINT_MASK).T, (0, -rows % 4)).contiguous()
    return PackedWeight._of(values, metadata, (rows, columns), dtype, scheme, group)


def _rounded_in_blocks(weight: Tensor) -> PackedWeight:
    """Each block is quantized as a row would be."""
    rows, columns = weight.shape
    padded = F.pad(weight, (0, -columns % SCALED_BLOCK, 0, -rows % SCALED_BLOCK))
    down, across = (size // SCALED_BLOCK for size in padded.shape)
    blocks = padded.reshape(down, SCALED_BLOCK, across, SCALED_BLOCK).transpose(1, 2)
    values, scales = quantize_rows(blocks.flatten(2), torch.float8_e4m3fn)
    values = values.view(blocks.shape).transpose(1, 2).reshape(padded.shape)[:rows, :columns]
    return of_scaled(values.contiguous(), scales[..., 0], weight.dtype, "fp8_block")


def quantized(weight: Tensor, scheme: str, group: int, function: str) -> PackedWeight:
    """With no calibration data."""
    check_dense_weight(weight, function)
    weight = weight.detach()
    if at := first_true(~(weight.float() if weight.dtype == torch.float64 else weight).isfinite()):  # as scales are
        raise ValueError(f"warpgemm.{function}: weight is {float(weight[tuple(at)])} at row {at[0]}, column {at[1]}")
    if scheme in GROUPED_SCHEMES:
        rounded = rounding.to_int4 if scheme == "int4_weight" else rounding.to_int8
        return of_groups(*rounded(weight, group), weight.dtype, scheme, group)
    if scheme == "fp8_block":
        return _rounded_in_blocks(weight)
    return of_scaled(
        *quantize_rows(weight, torch.float8_e4m3fn if scheme == "fp8" else torch.int8), weight.dtype, scheme
    )


def stacked(parts: Sequence[PackedWeight]) -> PackedWeight:
    """The rows of one after another's, without their orders. They have one scheme, group and width."""
    first, rows = parts[0], sum(part.shape[0] for part in parts)
    if first._scheme in GROUPED_SCHEMES:
        metadata = F.pad(torch.cat([part.metadata[:, : part.shape[0]] for part in parts], 1), (0, -rows % 4))
    elif first._group and any(part.shape[0] % first._group for part in parts[:-1]):
        raise ValueError(f"its parts have {first.shape[0]} rows, so their blocks of {first._group} cannot be joined")
    else:
        metadata = torch.cat([part.metadata for part in parts])
    values = torch.cat([part.values for part in parts])
    return PackedWeight._of(values, metadata, (rows, first.shape[1]), first.dtype, first._scheme, first._group)
