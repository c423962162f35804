"""The three feed-forward functions behind one signature, each beside its eager form."""

from dataclasses import dataclass

import pytest
import torch

import warpgemm as wg
from support.oracle import eager, randn


@dataclass(frozen=True)
class Block:
    name: str
    weights: tuple[str, ...]
    biases: tuple[str, ...]
    is_gated: bool
    has_down: bool

    def tensors(self, m, hidden, k, device, dtype=torch.bfloat16, grad=False):
        """Its arguments by name; `m` is a number of rows, or the leading dimensions."""
        leading = m if isinstance(m, tuple) else (m,)
        layers = [(hidden, k)] * (1 + self.is_gated) + [(k, hidden)] * self.has_down
        shapes = {"x": ((*leading, k), 1)}
        for weight, bias, shape in zip(self.weights, self.biases, layers, strict=True):
            shapes |= {weight: (shape, max(shape[1], 1) ** -0.5), bias: (shape[:1], 1)}
        if self.has_down:
            shapes["residual"] = shapes["x"]
        return {
            name: randn(*shape, device=device, dtype=dtype, scale=scale).requires_grad_(grad)
            for name, (shape, scale) in shapes.items()
        }

    def ours(self, activation="gelu", **tensors):
        return getattr(wg, self.name)(**tensors, activation=activation)

    def eager(self, x, activation="gelu", residual=None, **tensors):
        layers = [(tensors[weight], tensors.get(bias)) for weight, bias in zip(self.weights, self.biases, strict=True)]
        y = eager(x, *layers[0], activation=activation)
        y = y * eager(x, *layers[1]) if self.is_gated else y
        return eager(y, *layers[-1], residual) if self.has_down else y


GATED_LINEAR = Block("gated_linear", ("gate_weight", "up_weight"), ("gate_bias", "up_bias"), True, False)
MLP = Block("mlp", ("w1", "w2"), ("b1", "b2"), False, True)
GATED_MLP = Block("gated_mlp", (*GATED_LINEAR.weights, "down_weight"), (*GATED_LINEAR.biases, "down_bias"), True, True)

each_block = pytest.mark.parametrize("block", [GATED_LINEAR, MLP, GATED_MLP], ids=lambda block: block.name)
each_mlp = pytest.mark.parametrize("block", [MLP, GATED_MLP], ids=lambda block: block.name)


def step(function, tensors, gradient=None, dtype=None, **options):
    """The output, and every gradient."""
    leaves = {name: tensor.detach().to(dtype).requires_grad_() for name, tensor in tensors.items()}
    y = function(**leaves, **options)
    gradient = torch.ones_like(y) if gradient is None else gradient.to(y.dtype)
    return y.detach(), *torch.autograd.grad(y, list(leaves.values()), gradient)
