"""Makes the stored tensors of a quantized weight: by rounding a dense one, or from another tool's integers.

All are integer tensors, the scales and fp8 too, so that no cast of a model changes them.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from warpgemm._packed.scaled import quantize_rows
from warpgemm._packed.weight import SCHEMES, PackedWeight, check_dense_weight, first_true

GROUP_SIZES = (128, 64, 32)
_BLOCK_COLUMNS = 32
_ZERO_POINT_MASK = 0xFF
_LARGEST_ZERO_POINT = 16  # GPTQ stores one less than the zero point, in four bits


def group_of(scheme: object, group_size: object, function: str) -> int:
    """The columns that share a scale, or 0 for a whole row. Raises if either argument is unknown."""
    if not isinstance(scheme, str) or scheme not in SCHEMES[1:]:
        raise ValueError(
            f"warpgemm.{function}: scheme {scheme!r} is unknown; use one of {', '.join(sorted(SCHEMES[1:]))}"
        )
    if type(group_size) is not int or group_size not in GROUP_SIZES:
        raise ValueError(f"warpgemm.{function}: group_size is {group_size!r}, but must be 32, 64 or 128")
    return group_size if scheme == "int4_weight" else 0


def values_dtype(scheme: str) -> torch.dtype:
    """As stored."""
    return torch.int8 if scheme.startswith("int8") else torch.uint8


def stored_shapes(rows: int, columns: int, group: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Of the values, and of the metadata."""
    if group == 0:
        return (rows, columns), (rows,)
    return (rows, -(-columns // _BLOCK_COLUMNS) * 16), (-(-columns // group), rows + -rows % 4)


def metadata_fault(metadata: Tensor, group: int) -> str | None:
    """Scales are finite, and zero points small."""
    is_wrong = ~metadata.view(torch.float32).isfinite()
    if (
        at := first_true(is_wrong | (metadata & _ZERO_POINT_MASK > _LARGEST_ZERO_POINT) if group else is_wrong)
    ) is None:
        return None
    return f"its metadata is damaged at row {at[-1]}" + (f", column {at[0] * group}" if group else "")


def _of_rows(values: Tensor, scales: Tensor, dtype: torch.dtype, scheme: str) -> PackedWeight:
    metadata = scales.flatten().view(torch.int32)
    return PackedWeight._of(values.view(values_dtype(scheme)), metadata, values.shape, dtype, scheme, 0)


def _of_groups(numbers: Tensor, scales: Tensor, zero_points: Tensor, dtype: torch.dtype, group: int) -> PackedWeight:
    rows, columns = numbers.shape
    blocks = -(-columns // _BLOCK_COLUMNS)
    nibbles = F.pad(numbers.byte(), (0, -columns % _BLOCK_COLUMNS)).reshape(rows, blocks, 4, 8).mT
    values = (nibbles[..., ::2] | nibbles[..., 1::2] << 4).flatten(1).contiguous()
    nearest = (scales.contiguous().view(torch.int32) + 0x80) & ~_ZERO_POINT_MASK
    metadata = F.pad((nearest | zero_points.int()).T, (0, -rows % 4)).contiguous()
    return PackedWeight._of(values, metadata, (rows, columns), dtype, "int4_weight", group)


def _rounded_to_int4(weight: Tensor, group: int) -> PackedWeight:
    """Each group's range, with zero, is cut into 15 steps. A step is rounded up to 8 bits, which fp16 and bf16 hold."""
    rows, columns = weight.shape
    groups = F.pad(weight.float(), (0, -columns % group)).reshape(rows, -(-columns // group), group)
    lowest, highest = groups.amin(-1).clamp(max=0), groups.amax(-1).clamp(min=0)
    # Halves cannot overflow. By the number 7.5, a GPU would round otherwise than a CPU.
    exact = (highest / 2 - lowest / 2) / lowest.new_full((), 7.5)
    scales = ((exact.contiguous().view(torch.int32) + 0xFFFF) & ~0xFFFF).view(torch.float32)
    if weight.dtype == torch.float16:  # whose smallest numbers have fewer than 8 bits
        scales = torch.where(scales < 2**-16, (scales * 2**24).ceil() / 2**24, scales)
    divisors = scales.masked_fill(scales == 0, 1)
    zero_points = (-lowest / divisors).round()
    largest = min(torch.finfo(weight.dtype).max, torch.finfo(torch.float32).max)
    most_steps = (divisors.new_full((), largest) / divisors).floor()[..., None]  # that are finite in the dtype
    steps = (groups / divisors[..., None]).round().clamp(-most_steps, most_steps)
    numbers = (steps + zero_points[..., None]).clamp(0, 15)
    return _of_groups(numbers.flatten(1)[:, :columns], scales, zero_points, weight.dtype, group)


def quantized(weight: Tensor, scheme: str, group: int, function: str) -> PackedWeight:
    """By rounding to nearest."""
    check_dense_weight(weight, function)
    weight = weight.detach()
    if at := first_true(~(weight.float() if weight.dtype == torch.float64 else weight).isfinite()):  # as scales are
        raise ValueError(f"warpgemm.{function}: weight is {float(weight[tuple(at)])} at row {at[0]}, column {at[1]}")
    if group:
        return _rounded_to_int4(weight, group)
    return _of_rows(
        *quantize_rows(weight, torch.float8_e4m3fn if scheme == "fp8" else torch.int8), weight.dtype, scheme
    )


def _check_range(tensor: Tensor, name: str, lowest: int, highest: int) -> None:
    if at := first_true((tensor < lowest) | (tensor > highest) | (tensor != tensor.floor())):
        raise ValueError(
            f"warpgemm.from_quantized: {name} is {tensor[tuple(at)].item():g} at {at}, "
            f"but must be a whole number from {lowest} to {highest}"
        )


def _calibrated_int4(
    weight: Tensor, scale: Tensor, zero_point: Tensor, group: int | None, dtype: torch.dtype
) -> PackedWeight:
    rows, columns = weight.shape
    if group is None:
        whole = (size for size in GROUP_SIZES if scale.shape == (rows, max(columns / size, 1)))
        if (group := next(whole, None)) is None:
            raise ValueError(
                f"warpgemm.from_quantized: scale has shape {list(scale.shape)}, which does not divide a weight of "
                f"{[rows, columns]} into groups of 32, 64 or 128 columns; if the last group is short, pass group_size"
            )
    elif scale.shape != (expected := (rows, -(-columns // group))):
        raise ValueError(
            f"warpgemm.from_quantized: scale has shape {list(scale.shape)}, but groups of {group} need {list(expected)}"
        )
    if zero_point.shape != scale.shape and zero_point.numel() != 1:
        raise ValueError(
            f"warpgemm.from_quantized: zero_point has shape {list(zero_point.shape)}, but scale has {list(scale.shape)}"
        )
    numbers, zero_points = weight.float(), zero_point.float().expand_as(scale)
    offset = 8 if first_true(numbers < 0) or first_true(zero_points < 0) else 0  # only the difference counts
    _check_range(numbers, "weight", -offset, 15 - offset)
    _check_range(zero_points, "zero_point", -offset, _LARGEST_ZERO_POINT - offset)
    return _of_groups(numbers + offset, scale, zero_points + offset, dtype, group)


def calibrated(
    weight: Tensor,
    scale: Tensor | float,
    zero_point: Tensor | int | None,
    scheme: str,
    group_size: int | None,
    dtype: torch.dtype,
) -> PackedWeight:
    """The weight `(weight - zero_point) * scale`, in tensors of its own."""
    group_of(scheme, GROUP_SIZES[0] if group_size is None else group_size, "from_quantized")
    if not isinstance(weight, Tensor) or weight.dim() != 2:
        raise ValueError("warpgemm.from_quantized: weight must be a tensor of [out_features, in_features]")
    if weight.dtype != torch.float8_e4m3fn if scheme == "fp8" else weight.is_floating_point():
        expected = "torch.float8_e4m3fn" if scheme == "fp8" else "of integers"
        raise TypeError(f"warpgemm.from_quantized: weight is {weight.dtype}, but for {scheme} it must be {expected}")
    scale = torch.as_tensor(scale, dtype=torch.float32, device=weight.device).detach()
    zero_point = torch.as_tensor(0 if zero_point is None else zero_point, device=weight.device)
    if (at := first_true(~scale.isfinite())) is not None:
        raise ValueError(f"warpgemm.from_quantized: scale is {float(scale[tuple(at)])} at {at}")
    if scheme == "int4_weight":
        return _calibrated_int4(weight, scale, zero_point, group_size, dtype)

    if first_true(zero_point != 0) is not None:
        raise ValueError(f"warpgemm.from_quantized: {scheme} is symmetric, so zero_point must be None or 0")
    if scale.numel() != 1 and scale.shape not in ((len(weight),), (len(weight), 1)):
        raise ValueError(
            f"warpgemm.from_quantized: scale has shape {list(scale.shape)}, "
            f"but must have one element, or one for each of {len(weight)} rows"
        )
    if scheme != "fp8":
        _check_range(weight.float(), "weight", -128, 127)
    values = weight.detach().to(weight.dtype if scheme == "fp8" else torch.int8, copy=True).contiguous()
    return _of_rows(
        values, scale.flatten().expand(len(weight)).clone(memory_format=torch.contiguous_format), dtype, scheme
    )
