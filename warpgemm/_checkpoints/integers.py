"""What GPTQ, AWQ and compressed-tensors share: fields in 32-bit words, and a scale and zero point for each group."""

import warnings

import torch
from torch import Tensor

from warpgemm._checkpoints.files import StoredWeight
from warpgemm._packed import quantization
from warpgemm._packed.weight import PackedWeight

WORD = (torch.int32,)
_INDICES = (torch.int32, torch.int64)


def words_for(fields: int, bits: int) -> int:
    """That hold so many."""
    return -(-fields * bits // 32)


def group_count(columns: int, group: int) -> int:
    """Where a group of 0 is a whole row."""
    return -(-columns // group) if group else 1


def fields_of(words: Tensor, bits: int) -> Tensor:
    """Along the last dimension, lowest first, as uint8."""
    octets = words.contiguous().flatten().view(torch.uint8).view(*words.shape[:-1], -1)
    return octets if bits == 8 else torch.stack((octets & 15, octets >> 4), -1).flatten(-2)


def order_of(stored: StoredWeight, part: str, group: int) -> Tensor | None:
    """From each column's stored group: the order that brings each group together, unless they already are."""
    if not stored.has(part):
        return None
    columns = stored.shape[1]
    groups = stored.read(part, _INDICES, (columns,))
    usual = torch.arange(columns, device=groups.device) // (group or columns)
    if groups.eq(usual).all():
        return None
    rising, order = groups.sort(stable=True)
    if not rising.eq(usual).all():
        raise stored.error(part, f"does not put {group or columns} columns in each group")
    return order


def weight_of(
    stored: StoredWeight,
    numbers: Tensor,
    scales: Tensor,
    zero_points: Tensor,
    bits: int,
    group: int,
    order: Tensor | None,
) -> PackedWeight:
    """From unsigned `[N, K]` numbers, and `[N, groups]` scales and zero points. A large group becomes several."""
    own = next(size for size in quantization.GROUP_SIZES if group % size == 0)
    firsts = torch.arange(0, stored.shape[1], own, device=scales.device)
    scales, zero_points = (one[:, firsts // (group or stored.shape[1])] for one in (scales, zero_points))
    if (scales.contiguous().view(torch.int32) & quantization.ZERO_POINT_MASK).any():
        warnings.warn(
            f"warpgemm: {stored.files.folder} has float32 scales, which keep only 16 of their 24 bits", stacklevel=1
        )
    numbers = numbers if order is None else numbers[:, order]
    if bits == 8:
        numbers, zero_points = ((one ^ 0x80).view(torch.int8) for one in (numbers, zero_points))
    scheme = "int4_weight" if bits == 4 else "int8_grouped_weight"
    weight = quantization.of_groups(numbers, scales, zero_points, stored.dtype, scheme, own)
    weight._order = None if order is None else order.int()[None]
    return weight
