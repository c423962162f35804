"""Frozen layers with low-rank adapters, forward and backward, in the kernels of the layers themselves.

With `narrow = x @ A.T`, an adapted layer is `x @ W.T + narrow @ B.T`: one more segment of the product's K. Layers that
share an input also share one thin product: their A's are stacked, and their B's make a block diagonal. Backward, the
adapters' share of the input's gradient is one more segment again.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from warpgemm._linear.functional import linear
from warpgemm._runtime import native
from warpgemm._runtime.parity import product_dtype

# ruff: noqa: ANN401 - autograd's context

_ops = torch.ops.warpgemm
_RANK_STEP = 8  # so that the rows of `narrow` are whole vectors

Maybe = Tensor | None


class Adapter(NamedTuple):
    """`scale * dropout(x) @ a.T @ b.T`."""

    a: Tensor
    b: Tensor
    scale: float
    dropout: nn.Module | None  # unless it is idle


class AdaptedLayer(NamedTuple):
    """Its weight and bias get no gradients."""

    weight: Tensor
    bias: Maybe
    adapters: list[Adapter]


class _Stack(NamedTuple):
    """The adapters of layers that share an input. Dropout gives each its own, so then `narrow` replaces `a`."""

    narrow: Maybe
    a: Maybe
    b: Tensor


def _joined(tensors: list[Tensor], dimension: int) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(tensors, dimension)


def _stack(layers: Sequence[AdaptedLayer], x: Maybe, dtype: torch.dtype) -> _Stack:
    adapters = [adapter for layer in layers for adapter in layer.adapters]
    rank = sum(adapter.a.shape[0] for adapter in adapters)
    padding = -rank % _RANK_STEP if rank else _RANK_STEP
    blocks = [_joined([one.b * one.scale for one in layer.adapters] or [layer.weight[:, :0]], 1) for layer in layers]
    b = (blocks[0] if len(blocks) == 1 else torch.block_diag(*blocks)).to(dtype)
    b = F.pad(b, (0, padding)) if padding else b
    if x is not None and has_dropout(layers):
        narrow = _joined([linear(one.dropout(x) if one.dropout else x, one.a) for one in adapters], -1)
        return _Stack(F.pad(narrow, (0, padding)) if padding else narrow, None, b)
    a = _joined([adapter.a for adapter in adapters] or [layers[0].weight[:0]], 0).to(dtype)
    return _Stack(None, F.pad(a, (0, 0, 0, padding)) if padding else a, b)


def has_dropout(layers: Sequence[AdaptedLayer]) -> bool:
    """On any of their adapters."""
    return any(adapter.dropout for layer in layers for adapter in layer.adapters)


@dataclass(frozen=True)
class _Block:
    """The frozen part of a call: one to three layers on one input, and in an MLP, the activation and any down layer."""

    weights: list[Tensor]
    biases: list[Maybe]
    layers: int  # that read the input; a further one is the down layer
    activation: int | None  # its code, in an MLP
    modes: tuple[int, bool]

    def multiply(self, *operands: Tensor, **epilogue: Any) -> tuple[Tensor, Tensor]:
        """The sum of `a @ b.T` over the pairs of operands, and the activation's argument if it `saves` that."""
        results: tuple[Tensor, Tensor] = _ops._gemm_terms.default(
            *operands, **epilogue, arch=self.modes[0], batch_invariant=self.modes[1]
        )
        return results

    def over_tokens(self, first: Tensor, second: Tensor) -> Tensor:
        """`first.T @ second`, which is an adapter's gradient."""
        columns = (tensor.reshape(-1, tensor.shape[-1]).mT for tensor in (first, second))
        gradient: Tensor = _ops._gemm_terms.default(*columns, arch=self.modes[0])[0]
        return gradient

    def forward(
        self, saves: bool, x: Tensor, narrow: Maybe, a: Maybe, b: Tensor, down_a: Maybe, down_b: Maybe, residual: Maybe
    ) -> tuple[tuple[Tensor, ...], tuple[Maybe, ...]]:
        """The results; and for backward, both narrow products and both pre-activations, as far as they exist."""
        if narrow is None:
            assert a is not None
            narrow = self.multiply(x, a)[0]
        weights, biases = self.weights[: self.layers], self.biases[: self.layers]
        if self.layers == 3:
            no_rotation = (None, None, None, None, 0.0, 0.0, False, 0, False)
            products = _ops._qkv.default(x, *weights, *biases, narrow, b, *no_rotation, *self.modes)
            return products[:3], (narrow, None, None, None)
        if self.activation is None:
            y = self.multiply(x, weights[0], narrow, b, bias=biases[0], residual=residual)[0]
            return (y,), (narrow, None, None, None)

        if self.layers == 2:
            hidden, gate, up = _ops._gated_adapted.default(
                x, *weights, *biases, narrow, *b.chunk(2), self.activation, saves, *self.modes
            )
        else:
            hidden, gate = self.multiply(
                x, weights[0], narrow, b, bias=biases[0], activation=self.activation, saves=saves
            )
            up = None
        if down_a is None or down_b is None:
            return (hidden,), (narrow, None, gate, up)
        down_narrow = self.multiply(hidden, down_a)[0]
        y = self.multiply(hidden, self.weights[-1], down_narrow, down_b, bias=self.biases[-1], residual=residual)[0]
        return (y,), (narrow, down_narrow, gate, up)


class _Adapted(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, block: _Block, *inputs: Any) -> tuple[Tensor, ...]:
        results, saved = block.forward(True, *inputs)
        ctx.block = block
        ctx.save_for_backward(*inputs[:-1], *saved, *block.weights)  # the weights, so that a change to them is noticed
        return results

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor) -> tuple[Maybe, ...]:
        x, given_narrow, a, b, down_a, down_b, narrow, down_narrow, gate, up, *weights = ctx.saved_tensors
        _, wants_x, _, wants_a, wants_b, wants_down_a, wants_down_b, wants_residual = ctx.needs_input_grad
        block: _Block = ctx.block
        of_residual = incoming[0] if wants_residual else None
        if torch.is_grad_enabled():
            return None, *_differentiable_gradients(ctx, (x, given_narrow, a, b, down_a, down_b), incoming), of_residual

        gradients, of_down_a, of_down_b = incoming, None, None
        if down_a is not None:
            of_narrow = block.multiply(incoming[0], down_b.mT)[0]
            *gradients, hidden = _ops._hidden_backward_adapted.default(
                incoming[0], weights[-1].mT, of_narrow, down_a.mT, gate, up, block.activation, *block.modes
            )
            of_down_a = block.over_tokens(of_narrow, hidden) if wants_down_a else None
            of_down_b = block.over_tokens(incoming[0], down_narrow) if wants_down_b else None
            del hidden
        elif block.activation is not None:
            gradients = _ops._hidden_backward.default(
                incoming[0], None, gate, up, block.activation, False, *block.modes
            )
        gradients, weights = gradients[: block.layers], weights[: block.layers]

        def terms(matrices: Sequence[Tensor]) -> list[Tensor]:
            return [one for gradient, matrix in zip(gradients, matrices, strict=True) for one in (gradient, matrix.mT)]

        of_narrow = block.multiply(*terms(b.split([weight.shape[0] for weight in weights])))[0]
        of_x = block.multiply(*terms(weights), *(() if a is None else (of_narrow, a.mT)))[0] if wants_x else None
        of_a = block.over_tokens(of_narrow, x) if wants_a else None
        of_b = _joined([block.over_tokens(gradient, narrow) for gradient in gradients], 0) if wants_b else None
        return None, of_x, of_narrow if a is None else None, of_a, of_b, of_down_a, of_down_b, of_residual


def _differentiable_gradients(ctx: Any, inputs: Sequence[Maybe], incoming: Sequence[Tensor]) -> list[Maybe]:
    """For higher derivatives, the forward pass runs again with autograd. Views keep the inputs' own links out of it."""
    needs = ctx.needs_input_grad[1:-1]
    views = [None if tensor is None else tensor.view_as(tensor) for tensor in inputs]
    wanted = [view for view, is_needed in zip(views, needs, strict=True) if view is not None and is_needed]
    results = ctx.block.forward(False, *views, None)[0]
    found = iter(torch.autograd.grad(results, wanted, incoming, create_graph=True) if wanted else ())
    return [next(found) if is_needed else None for is_needed in needs]


def _run(
    x: Tensor, layers: Sequence[AdaptedLayer], activation: int | None, down: AdaptedLayer | None, residual: Maybe
) -> tuple[Tensor, ...]:
    dtype, every = product_dtype(layers[0].weight), [*layers, down] if down else layers
    weights = [layer.weight.to(dtype) for layer in every]
    biases = [None if layer.bias is None else layer.bias.to(dtype) for layer in every]
    block = _Block(weights, biases, len(layers), activation, native.mode_codes())
    _, down_a, down_b = _stack([down], None, dtype) if down else (None, None, None)
    inputs = (x.to(dtype), *_stack(layers, x, dtype), down_a, down_b, residual)
    if torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in inputs):
        results: tuple[Tensor, ...] = _Adapted.apply(block, *inputs)  # type: ignore[no-untyped-call]
        return results
    return block.forward(False, *inputs)[0]


def linears(x: Tensor, layers: Sequence[AdaptedLayer], residual: Maybe = None) -> tuple[Tensor, ...]:
    """The results of three layers; or of one, which may add a residual of its result's shape and dtype."""
    return _run(x, layers, None, None, residual)


def feed_forward(
    x: Tensor, layers: Sequence[AdaptedLayer], activation: str | None, down: AdaptedLayer | None, residual: Maybe
) -> Tensor:
    """`down(activation(gate(x)) * up(x)) + residual`, where `layers` are the gate and any up layer."""
    code = native.activation_code(activation)
    if down is not None and has_dropout([down]):  # which needs the hidden values in autograd's graph
        return linears(_run(x, layers, code, None, None)[0], [down], residual)[0]
    return _run(x, layers, code, down, residual)[0]
