"""Runs the input layers and the rotary embedding of an attention block that was found in other people's code."""

from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn

from warpgemm._layer.norms import NormFormula, is_ordinary
from warpgemm._linear.functional import has_subclass
from warpgemm._linear.layers import Operands, has_adapters, operands_of
from warpgemm._lora import products as lora
from warpgemm._lora.layers import adapted_layers
from warpgemm._packed import fused
from warpgemm._runtime import modes
from warpgemm._runtime.parity import is_autocasting, product_dtype

# ruff: noqa: ANN401 - that code may pass anything

_qkv_linear = torch.ops.warpgemm.qkv_linear.default
_rotate_heads = torch.ops.warpgemm._rotate_heads.default

LARGEST_HEAD = 256  # that the kernels take, in multiples of 8; of which they rotate a multiple of 16

Layout = Literal["any", "contiguous", "as before"]  # that the code after a step needs of one of its results


@dataclass(frozen=True)
class RotaryFormula:
    """What the code computes from four-dimensional heads: `x * cos + turned * sin`, on some first columns or all."""

    is_interleaved: bool
    columns: int | None  # that are rotated, if the code that turns them names the number
    heads_axis: int | None  # if the code gives the tables that dimension; else they have it already
    cast: torch.dtype | Literal["as before"] | None  # of the result


@dataclass(frozen=True)
class HeadsFormula:
    """What follows attention's three input layers, once they are divided into heads."""

    norm: NormFormula | None  # of the queries and keys
    rotary: RotaryFormula | None
    are_transposed: tuple[bool, ...]  # for each result: whether its heads come before its tokens
    are_copied: tuple[bool, ...]  # and whether the code after it needs it contiguous


def _tables(
    formula: RotaryFormula, axis: int, heads: tuple[int, ...], like: Tensor, cos: Any, sin: Any, columns: Any
) -> tuple[Tensor, Tensor] | str:
    """As our ops take them, for heads of `[sequences, tokens, head_dim]` that lie along `axis` in the code."""
    if not (is_ordinary(cos) and is_ordinary(sin)) or (cos.shape, cos.dtype) != (sin.shape, sin.dtype):
        return "cos and sin are not two plain tensors of one shape and dtype"
    if formula.heads_axis is None and cos.dim() == 4 and cos.shape[axis] == 1:
        cos, sin = cos.squeeze(axis), sin.squeeze(axis)
    elif not (cos.dim() == 3 and axis == formula.heads_axis) and (cos.dim(), axis, formula.heads_axis) != (2, 1, None):
        return "cos and sin differ from head to head"
    sequences, tokens, head_dim = heads
    own_sequences, own_tokens, rotated = [1, *cos.shape][-3:]
    if (
        own_sequences not in (1, sequences)
        or own_tokens not in (1, tokens)
        or not like.device == cos.device == sin.device
    ):
        return "cos and sin are not those of its tokens"
    if rotated != (head_dim if columns is None else columns) or formula.columns not in (None, rotated):
        return "cos and sin have another width"
    if not 0 < rotated <= head_dim or rotated % (16 if like.is_cuda else 2) != 0:
        return "the kernels rotate multiples of 16 columns"
    dtype = product_dtype(like)
    result = torch.promote_types(dtype, cos.dtype) if formula.cast is None else formula.cast
    if not cos.is_floating_point() or not (result in (dtype, "as before") or is_autocasting(like)):
        return "cos and sin would widen the queries and keys"
    return cos, sin


def _head_obstacle(head_dim: int, like: Tensor) -> str | None:
    if like.is_cuda and (head_dim % 8 != 0 or head_dim > LARGEST_HEAD):
        return f"the kernels take heads of a multiple of 8 up to {LARGEST_HEAD} columns"
    return None


def _laid_out(result: Tensor, layout: Layout, before: Tensor) -> Tensor:
    if layout == "as before" and result.stride() != before.stride():
        return torch.empty_like(before).copy_(result)
    return result.contiguous() if layout == "contiguous" else result


def rotate(
    formula: RotaryFormula, layouts: tuple[Layout, Layout], q: Any, k: Any, cos: Any, sin: Any, columns: Any
) -> tuple[Tensor, ...] | str:
    """The rotated queries and keys; or why the original code must run."""
    if not all(is_ordinary(x) and x.dim() == 4 and x.dtype == product_dtype(q) for x in (q, k)) or q.device != k.device:
        return "the queries and keys are not plain tensors of four dimensions, in the products' dtype"
    if not q.is_floating_point() or (q.is_cuda and q.itemsize != 2):
        return "the kernels take 16-bit floats"
    axis = formula.heads_axis or (2 if is_ordinary(cos) and cos.dim() == 4 and cos.shape[1] != 1 else 1)
    before = q, k
    if axis == 1:
        q, k = q.transpose(1, 2), k.transpose(1, 2)
    if (heads := (*q.shape[:2], q.shape[3])) != (*k.shape[:2], k.shape[3]):
        return "the queries and keys differ in more than their number of heads"
    tables = _head_obstacle(q.shape[3], q) or _tables(formula, axis, heads, q, cos, sin, columns)
    if isinstance(tables, str):
        return tables
    q, k = _rotate_heads(q, k, None, None, *tables, 0.0, 0.0, formula.is_interleaved)
    if axis == 1:
        q, k = q.transpose(1, 2), k.transpose(1, 2)
    return _laid_out(q, layouts[0], before[0]), _laid_out(k, layouts[1], before[1])


def _head_dim(x: Tensor, features: list[int], shapes: tuple[tuple[int, ...], ...]) -> int | None:
    """If each view only divides its layer's features into heads, all of one size."""
    if x.dim() != 3 or x.numel() == 0:
        return None
    sequences, tokens, _ = x.shape
    head_dim = shapes[0][3] if shapes[0][3] > 0 else features[0] // max(shapes[0][2], 1)
    for count, shape in zip(features, shapes, strict=True):
        if head_dim == 0 or count % head_dim != 0 or shape[0] not in (sequences, -1) or shape[1] not in (tokens, -1):
            return None
        if shape[2] not in (count // head_dim, -1) or shape[3] not in (head_dim, -1):
            return None
    return head_dim


def _norms_obstacle(formula: NormFormula, head_dim: int, x: Tensor, weights: tuple[Any, ...]) -> str | None:
    dtype = product_dtype(x)
    for weight in weights:
        if not is_ordinary(weight) or weight.shape != (head_dim,) or weight.device != x.device:
            return "a norm's weight is a tensor subclass, is on another device, or has another width"
        if formula.dtypes.get((dtype, weight.dtype, False)) != dtype and not is_autocasting(x):
            return "the heads' norms would change their dtype"
    return None if formula.columns in (None, head_dim) else "the heads' norms have another width"


def _is_dense_matrix(operands: Operands) -> bool:
    weight, bias = operands.weight, operands.bias
    return not has_subclass(weight) and weight.dim() == 2 and (bias is None or bias.shape == weight.shape[:1])


class _InputLayers:
    """Three layers, or one that is cut in three at `cuts`. Each is a module, or a weight and a bias."""

    def __init__(self, layers: tuple[Any, ...], cuts: tuple[int, int] | None) -> None:
        self._layers = layers
        self._bare = [operands_of(layer) if isinstance(layer, nn.Module) else Operands(*layer) for layer in layers]
        self.features = [operands.weight.shape[0] for operands in self._bare]
        if cuts is not None:
            self.features = [cuts[0], cuts[1] - cuts[0], self.features[0] - cuts[1]]
        self._has_adapters = any(map(has_adapters, layers))
        self._are_dense = not self._has_adapters and all(map(_is_dense_matrix, self._bare))

    def parameters(self) -> tuple[Tensor | None, ...] | None:
        """The three weights and then the biases, if that is all there is to the layers."""
        if not self._are_dense:
            return None
        if len(self._bare) == 3:
            q, k, v = self._bare
            return q.weight, k.weight, v.weight, q.bias, k.bias, v.bias
        weight, bias = self._bare[0].weight, self._bare[0].bias
        return *weight.split(self.features), *((None,) * 3 if bias is None else bias.split(self.features))

    def __call__(self, x: Tensor, may_be_views: bool) -> tuple[Tensor, ...]:
        """For layers that have adapters or packed weights."""
        weights, biases, _ = zip(*self._bare, strict=True)
        if not self._has_adapters and fused.are_alike(weights):
            products = tuple(fused.linears(x, weights, biases, may_be_views))
        elif not isinstance(self._layers[0], nn.Module):
            products = tuple(operands.apply(x, None) for operands in self._bare)
        elif adapted := adapted_layers(self._layers, x):
            products = lora.linears(x, adapted)
        else:
            products = tuple(operands_of(layer, x).apply(x, None) for layer in self._layers)
        if len(products) == 3:
            return products
        first, second = self.features[0], self.features[0] + self.features[1]  # `split` would forbid changes in place
        return products[0][..., :first], products[0][..., first:second], products[0][..., second:]


def project(x: Any, layers: tuple[Any, ...]) -> tuple[Tensor, ...] | str:
    """Three layers' results on one input; or why the original code must run."""
    if not is_ordinary(x) or not x.is_floating_point() or x.dim() == 0:
        return "its input is not a plain tensor of real floats"
    three = _InputLayers(layers, None)
    parameters = three.parameters()
    return three(x, may_be_views=False) if parameters is None else _qkv_linear(x, *parameters, **modes.keywords)


def project_heads(
    formula: HeadsFormula,
    x: Any,
    layers: tuple[Any, ...],
    cuts: tuple[int, int] | None,
    shapes: tuple[tuple[int, ...], ...],
    norm_weights: tuple[Any, Any],
    angles: tuple[Any, Any, Any],
) -> tuple[Tensor, ...] | str:
    """The queries, keys and values; or why the original code must run.

    `shapes` are those of the code's three views. `angles` are cos, sin and the rotated columns, unless all are.
    """
    if not is_ordinary(x) or not x.is_floating_point():
        return "its input is not a plain tensor of real floats"
    three, norm, rotary = _InputLayers(layers, cuts), formula.norm, formula.rotary
    if min(three.features) <= 0 or (head_dim := _head_dim(x, three.features, shapes)) is None:
        return "its views do more than divide each token's features into heads of one size"
    if reason := _head_obstacle(head_dim, x) or (norm and _norms_obstacle(norm, head_dim, x, norm_weights)):
        return reason
    axis = 1 if formula.are_transposed[0] else 2
    tables = _tables(rotary, axis, (*x.shape[:2], head_dim), x, *angles) if rotary else (None, None)
    if isinstance(tables, str):
        return tables

    eps, offset = (norm.eps, norm.weight_offset) if norm else (0.0, 0.0)
    interleaved = rotary is not None and rotary.is_interleaved
    if (parameters := three.parameters()) is not None:
        options = {"head_dim": head_dim, "eps": eps, "weight_offset": offset, "interleaved": interleaved}
        q, k, v = _qkv_linear(x, *parameters, *norm_weights, *tables, **options, **modes.keywords)
    else:
        q, k, v = (product.unflatten(-1, (-1, head_dim)) for product in three(x, may_be_views=True))
        if norm or rotary:
            q, k = _rotate_heads(q, k, *norm_weights, *tables, eps, offset, interleaved)
    results = [
        heads.transpose(1, 2) if is_transposed else heads
        for heads, is_transposed in zip((q, k, v), formula.are_transposed, strict=True)
    ]
    return tuple(
        heads.contiguous() if is_copied else heads for heads, is_copied in zip(results, formula.are_copied, strict=True)
    )
