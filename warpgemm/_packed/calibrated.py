"""Checks the integers and scales that `QuantizedLinear.from_quantized` is given, and makes a weight of them."""

import torch
from torch import Tensor

from warpgemm._packed.quantization import (
    GROUP_SIZES,
    GROUPED_SCHEMES,
    LARGEST_ZERO_POINT,
    group_of,
    of_groups,
    of_scaled,
    stored_shapes,
)
from warpgemm._packed.weight import PackedWeight, first_true


def _check_range(tensor: Tensor, name: str, lowest: int, highest: int) -> None:
    if at := first_true((tensor < lowest) | (tensor > highest) | (tensor != tensor.floor())):
        raise ValueError(
            f"warpgemm.from_quantized: {name} is {tensor[tuple(at)].item():g} at {at}, "
            f"but must be a whole number from {lowest} to {highest}"
        )


def _in_groups(
    weight: Tensor, scale: Tensor, zero_point: Tensor, scheme: str, group: int | None, dtype: torch.dtype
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
    if scheme == "int4_weight":  # only the difference counts, so either may be signed
        lowest, count, shift = (-8, 16, 8) if first_true(numbers < 0) or first_true(zero_points < 0) else (0, 16, 0)
    else:
        lowest, count, shift = (
            (0, 256, -128) if first_true(numbers > 127) or first_true(zero_points > 127) else (-128, 256, 0)
        )
    _check_range(numbers, "weight", lowest, lowest + count - 1)
    _check_range(zero_points, "zero_point", lowest, lowest + max(count - 1, LARGEST_ZERO_POINT))
    return of_groups(numbers + shift, scale, zero_points + shift, dtype, scheme, group)


def calibrated(
    weight: Tensor,
    scale: Tensor | float,
    zero_point: Tensor | int | None,
    scheme: str,
    group_size: int | None,
    dtype: torch.dtype,
) -> PackedWeight:
    """The weight `(weight - zero_point) * scale`, in tensors of its own."""
    is_fp8 = scheme in ("fp8", "fp8_block")
    group = group_of(scheme, GROUP_SIZES[0] if group_size is None else group_size, "from_quantized")
    if not isinstance(weight, Tensor) or weight.dim() != 2:
        raise ValueError("warpgemm.from_quantized: weight must be a tensor of [out_features, in_features]")
    if weight.dtype != torch.float8_e4m3fn if is_fp8 else weight.is_floating_point():
        expected = "torch.float8_e4m3fn" if is_fp8 else "of integers"
        raise TypeError(f"warpgemm.from_quantized: weight is {weight.dtype}, but for {scheme} it must be {expected}")
    scale = torch.as_tensor(scale, dtype=torch.float32, device=weight.device).detach()
    zero_point = torch.as_tensor(0 if zero_point is None else zero_point, device=weight.device)
    if (at := first_true(~scale.isfinite())) is not None:
        raise ValueError(f"warpgemm.from_quantized: scale is {float(scale[tuple(at)])} at {at}")
    if scheme in GROUPED_SCHEMES:
        return _in_groups(weight, scale, zero_point, scheme, group_size, dtype)

    if first_true(zero_point != 0) is not None:
        raise ValueError(f"warpgemm.from_quantized: {scheme} is symmetric, so zero_point must be None or 0")
    shape = stored_shapes(scheme, weight.shape[0], weight.shape[1], group)[1]
    if scale.numel() != 1 and scale.shape not in (shape, (*shape, 1)):
        each = f"block of 128 x 128: {list(shape)}" if group else f"of {len(weight)} rows"
        raise ValueError(
            f"warpgemm.from_quantized: scale has shape {list(scale.shape)}, "
            f"but must have one element, or one for each {each}"
        )
    if not is_fp8:
        _check_range(weight.float(), "weight", -128, 127)
    values = weight.detach().to(weight.dtype if is_fp8 else torch.int8, copy=True).contiguous()
    scales = scale.reshape(() if scale.numel() == 1 else shape).expand(shape)
    return of_scaled(values, scales.clone(memory_format=torch.contiguous_format), dtype, scheme)
