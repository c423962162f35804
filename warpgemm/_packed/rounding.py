"""Rounds a weight to integers in groups of columns, with no data but the weight itself.

Each function gives the `[N, K]` numbers, and the `[N, groups]` scales and zero points.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

_STRETCHES = tuple(percent / 100 for percent in range(85, 116, 2))  # of the step that just covers a group's range
_IMPORTANCE_POWER = 6
_IMPORTANCE_LIMIT = 30  # a guess must not outweigh the rest of its group
_CHUNK_ELEMENTS = 2**24


def _importances(chunks: tuple[Tensor, ...]) -> Tensor:
    """Guesses how large each column's inputs are, from how heavy its tails are.

    A few inputs of a trained transformer's layers are far larger than the rest. Their columns can be large or small,
    but tend to hold a few large weights among many small ones, so their mean square is high for their mean magnitude.
    """
    sums = squares = chunks[0].new_zeros(chunks[0].shape[1], dtype=torch.float32)
    for chunk in chunks:
        sizes = chunk.float().abs()
        sizes = (sizes / sizes.amax(1, keepdim=True)).nan_to_num(0)  # so that squares cannot overflow
        sizes = F.normalize(sizes, dim=1)  # or a large row would look like a tail of every column
        sums, squares = sums + sizes.sum(0), squares + sizes.square().sum(0)
    tails = squares / sums.square()  # NaN for a column of zeros
    return ((tails / tails.nanmedian()) ** _IMPORTANCE_POWER).nan_to_num(1).clamp(max=_IMPORTANCE_LIMIT)


def _storable(scales: Tensor, dtype: torch.dtype) -> Tensor:
    """Rounded up to 8 bits, which fp16 and bf16 hold."""
    scales = ((scales.contiguous().view(torch.int32) + 0xFFFF) & ~0xFFFF).view(torch.float32)
    if dtype == torch.float16:  # whose smallest numbers have fewer than 8 bits
        return torch.where(scales < 2**-16, (scales * 2**24).ceil() / 2**24, scales)
    return scales


def _divisors(scales: Tensor) -> Tensor:
    return scales.masked_fill(scales == 0, 1)


def _most_steps(divisors: Tensor, dtype: torch.dtype) -> Tensor:
    return (divisors.new_full((), min(torch.finfo(dtype).max, torch.finfo(torch.float32).max)) / divisors).floor()


def _steps(groups: Tensor, scales: Tensor, zero_points: Tensor, dtype: torch.dtype) -> Tensor:
    """The nearest numbers, less the zero point, whose weights are finite in the dtype."""
    divisors = _divisors(scales)
    most = _most_steps(divisors, dtype)
    return (groups / divisors).round().clamp(-zero_points.minimum(most), (15 - zero_points).minimum(most))


def _best_stretch(values: Tensor, importances: Tensor) -> tuple[Tensor, Tensor]:
    """The step and zero point of the grid that fits best, for values whose range is about 15.

    A finer grid clips the ends to serve the many values between them, and any grid may happen to pass through the
    important ones. Least squares gives both the best step for a grid's numbers and how much of the values it explains.
    """
    middle = (values.amin(-1, keepdim=True).clamp(max=0) + values.amax(-1, keepdim=True).clamp(min=0)) / 2
    weighted = values * importances
    best = best_step = best_zero_point = torch.zeros_like(middle)
    for stretch in _STRETCHES:
        zero_point = (7.5 - middle * (1 / stretch)).round().clamp(0, 15)  # not 16, so that zeros stay zeros
        steps = (values * (1 / stretch)).round_().clamp_(-zero_point, 15 - zero_point)
        overlap = (steps * weighted).sum(-1, keepdim=True)
        step = overlap / steps.square_().mul_(importances).sum(-1, keepdim=True)
        explained = overlap * step
        wins = explained > best  # never for the NaN of a group of zeros
        best, best_step = explained.where(wins, best), step.where(wins, best_step)
        best_zero_point = zero_point.where(wins, best_zero_point)
    return best_step, best_zero_point


def _search_rows(rows: Tensor, importances: Tensor, group: int) -> tuple[Tensor, Tensor, Tensor]:
    """A group keeps the min/max grid unless the searched one is better as stored, so exact weights stay exact."""
    columns, dtype = rows.shape[1], rows.dtype
    groups = F.pad(rows.float(), (0, -columns % group)).unflatten(1, (-1, group))
    importances = F.pad(importances, (0, -columns % group)).view(-1, group)
    lowest, highest = groups.amin(-1, keepdim=True).clamp(max=0), groups.amax(-1, keepdim=True).clamp(min=0)
    # Halves cannot overflow. By the number 7.5, a GPU would round otherwise than a CPU.
    plain_scales = _storable((highest / 2 - lowest / 2) / lowest.new_full((), 7.5), dtype)
    unit = _divisors(plain_scales)  # in which no square overflows or vanishes
    plain_zero_points = (-lowest / unit).round()
    step, zero_points = _best_stretch(groups / unit, importances)
    scales = _storable(step * plain_scales, dtype)

    def error(scales: Tensor, zero_points: Tensor) -> Tensor:
        restored = (_steps(groups, scales, zero_points, dtype) * scales).to(dtype).float()
        return torch.sum(((restored - groups) / unit).square() * importances, -1, keepdim=True)

    wins = error(scales, zero_points) < error(plain_scales, plain_zero_points)
    scales, zero_points = scales.where(wins, plain_scales), zero_points.where(wins, plain_zero_points)
    numbers = _steps(groups, scales, zero_points, dtype) + zero_points
    return numbers.flatten(1)[:, :columns].byte(), scales[..., 0], zero_points[..., 0].byte()


def to_int4(weight: Tensor, group: int) -> tuple[Tensor, Tensor, Tensor]:
    """Numbers [N, K] in uint8, scales [N, G] in float32 and zero points [N, G] in uint8, for a finite weight [N, K].

    The weight is about `(numbers - zero_points) * scales`. Rows are taken in chunks, which bounds the working memory.
    """
    rows, columns = weight.shape
    if weight.numel() == 0 or weight.is_meta:
        scales = weight.new_zeros((rows, -(-columns // group)), dtype=torch.float32)
        return weight.new_zeros((rows, columns), dtype=torch.uint8), scales, scales.byte()
    chunks = weight.detach().split(max(_CHUNK_ELEMENTS // columns, 1))
    importances = _importances(chunks)
    found = [_search_rows(chunk, importances, group) for chunk in chunks]
    numbers, scales, zero_points = map(torch.cat, zip(*found, strict=True))
    return numbers, scales, zero_points


def to_int8(weight: Tensor, group: int) -> tuple[Tensor, Tensor, Tensor]:
    """A group's largest magnitude becomes about 127, and its zero point is 0."""
    rows, columns = weight.shape
    groups = F.pad(weight.float(), (0, -columns % group)).reshape(rows, -(-columns // group), group)
    scales = _storable(groups.abs().amax(-1, keepdim=True) / groups.new_full((), 127), weight.dtype)
    most = _most_steps(_divisors(scales), weight.dtype).clamp(max=127)
    numbers = (groups / _divisors(scales)).round().clamp(-most, most)
    return numbers.flatten(1)[:, :columns], scales[..., 0], torch.zeros_like(scales[..., 0])
