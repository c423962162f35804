"""2:4 sparse weights: at most two of each four columns of a row are not zero."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils import _pytree

from warpgemm._linear.activations import Activation, activation_name
from warpgemm._packed.weight import PackedWeight, check_dense_weight, first_true, version_fault
from warpgemm._runtime import modes

_PICKLE_VERSION = 1
WORD_COLUMNS = 64
FIRST_TWO = 0x44  # the metadata's byte for two groups that each keep their first two columns

_sparse_linear: Callable[..., Tensor] = torch.ops.warpgemm.sparse_linear.default
_keep: Callable[[Tensor, Tensor], Tensor] = torch.ops.warpgemm._keep.default


def stored_shapes(rows: int, columns: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Of the values, and of the metadata."""
    return (rows, -(-columns // 16) * 8), (-(-columns // WORD_COLUMNS), rows + rows % 2, 8)


def metadata_fault(metadata: Tensor) -> str | None:
    """A group must name two columns, in rising order."""
    halves = torch.stack([metadata & 15, metadata >> 4], -1).flatten(2)
    if (at := first_true(halves & 3 >= halves >> 2)) is None:
        return None
    word, row, group = at
    return f"its metadata is damaged at row {row}, column {word * WORD_COLUMNS + group * 4}"


class SparseWeight(PackedWeight):
    """What `compress` returns: the `values` and `metadata` of a 2:4 sparse weight, and its dense `shape`.

    The constructor takes those back, as from a file, and checks them.
    """

    def __init__(self, values: Tensor, metadata: Tensor, shape: Sequence[int]) -> None:
        check_dense_weight(values, "SparseWeight")
        if len(shape) != 2 or min(shape) < 0:
            raise ValueError(f"warpgemm.SparseWeight: shape is {list(shape)}, but must be [out_features, in_features]")
        if not isinstance(metadata, Tensor) or metadata.dtype != torch.uint8 or metadata.device != values.device:
            raise TypeError(f"warpgemm.SparseWeight: metadata must be a tensor of torch.uint8 on {values.device}")
        for name, tensor, expected in zip(
            ("values", "metadata"), (values, metadata), stored_shapes(*shape), strict=True
        ):
            if tensor.shape != expected:
                raise ValueError(
                    f"warpgemm.SparseWeight: {name} has shape {list(tensor.shape)}, "
                    f"but a weight of {list(shape)} has {list(expected)}"
                )
        if fault := metadata_fault(metadata):
            raise ValueError(f"warpgemm.SparseWeight: {fault}")
        vars(self).update(vars(unchecked(values, metadata, shape)))

    def to(self, *args: Any, **kwargs: Any) -> "SparseWeight":  # noqa: ANN401
        """On another device, or with values of another float dtype, as `Tensor.to`."""
        values = self.values.to(*args, **kwargs)
        check_dense_weight(values, "SparseWeight.to")
        return unchecked(values, self.metadata.to(values.device), self.shape)

    def __getstate__(self) -> tuple[object, ...]:
        return _PICKLE_VERSION, self.values, self.metadata, tuple(self.shape)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        if fault := version_fault(state[0]):
            raise ValueError(f"warpgemm.SparseWeight: {fault}")
        SparseWeight.__init__(self, *state[1:])


def unchecked(values: Tensor, metadata: Tensor, shape: Sequence[int]) -> SparseWeight:
    """Of tensors that are known to be right, or whose contents cannot be read while they are traced."""
    return SparseWeight._of(values, metadata, tuple(shape), values.dtype, "sparse", WORD_COLUMNS)


torch.serialization.add_safe_globals([(SparseWeight, "warpgemm.SparseWeight")])
_pytree.register_pytree_node(
    SparseWeight,
    lambda weight: ([weight.values, weight.metadata], list(weight.shape)),
    lambda tensors, shape: unchecked(*[*tensors, shape]),
    serialized_type_name="warpgemm.SparseWeight",
    flatten_with_keys_fn=lambda weight: (
        [(_pytree.GetAttrKey(name), getattr(weight, name)) for name in ("values", "metadata")],
        list(weight.shape),
    ),
)


def _groups(weight: Tensor, multiple: int) -> Tensor:
    """`[rows, groups, 4]`, with zeros up to a multiple of columns."""
    padded = F.pad(weight.detach(), (0, -weight.shape[1] % multiple))
    return padded.reshape(len(padded), padded.shape[1] // 4, 4)


def prune(weight: Tensor) -> Tensor:
    """A copy of `weight` that keeps the two largest magnitudes of each four columns; of equal ones, the first."""
    check_dense_weight(weight, "prune")
    sizes = _groups(weight, 4).abs().nan_to_num(torch.inf, torch.inf)
    places = torch.arange(4, device=weight.device)
    own, other = sizes[..., None], sizes[..., None, :]
    beaten = ((other > own) | ((other == own) & (places < places[:, None]))).sum(-1, dtype=torch.uint8)
    return weight.masked_fill(beaten.flatten(1)[:, : weight.shape[1]] >= 2, 0)


def _places(pattern: int) -> int:
    """The metadata of a group, from a bit for each non-zero. The first zeros make up the two."""
    first, second = sorted(sorted(range(4), key=lambda place: not pattern >> place & 1)[:2])
    return first | second << 2


def compress(weight: Tensor) -> SparseWeight:
    """Packs a weight that is already 2:4 sparse, and raises if it is not. Gradients reach the kept places."""
    check_dense_weight(weight, "compress")
    is_nonzero = (_groups(weight, WORD_COLUMNS) != 0).byte()
    if at := first_true(is_nonzero.sum(-1, dtype=torch.uint8) > 2):
        row, column = at[0], at[1] * 4
        raise ValueError(
            f"warpgemm.compress: weight is not 2:4 sparse: at row {row}, column {column}, a group of four has "
            f"{int(is_nonzero[tuple(at)].sum())} non-zeros; warpgemm.prune makes it so"
        )
    patterns = (is_nonzero << torch.arange(4, dtype=torch.uint8, device=weight.device)).sum(-1, dtype=torch.int32)
    groups = torch.tensor([_places(pattern) for pattern in range(16)], dtype=torch.uint8, device=weight.device)[
        patterns
    ]
    pairs = groups[:, ::2] | groups[:, 1::2] << 4
    words = pairs.unflatten(1, (pairs.shape[1] // 8, 8)).transpose(0, 1)
    metadata = F.pad(words, (0, 0, 0, len(weight) % 2), value=FIRST_TWO).contiguous()
    return unchecked(_keep(weight, metadata), metadata, weight.shape)


def _check_is_sparse(weight: object, function: str) -> None:
    if not isinstance(weight, SparseWeight):
        raise TypeError(
            f"warpgemm.{function}: weight must be the SparseWeight that compress returns, not {type(weight).__name__}"
        )


def decompress(weight: SparseWeight) -> Tensor:
    """The dense weight, differentiably."""
    _check_is_sparse(weight, "decompress")
    return weight._dense()


def sparse_linear(
    x: Tensor,
    weight: SparseWeight,
    bias: Tensor | None = None,
    *,
    activation: Activation = None,
    residual: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`linear` on the sparse tensor cores. Gradients reach `x`, the addends and `weight.values`."""
    _check_is_sparse(weight, "sparse_linear")
    activation = activation_name(activation, "sparse_linear")
    tensors = (x, weight.values, weight.metadata, bias, residual)
    return _sparse_linear(
        *tensors, in_features=weight.shape[1], activation=activation, out_dtype=out_dtype, **modes.keywords
    )
