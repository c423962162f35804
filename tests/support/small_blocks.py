"""Small modules with a `forward` of a test's choosing, and what `convert` fuses in them."""

import copy

import torch
from torch import nn

import warpgemm as wg
from support.oracle import our_ops


class Layers(nn.Module):
    """The usual children, for each test to write a `forward` on."""

    def __init__(self):
        super().__init__()
        self.gate_proj, self.up_proj, self.down_proj = nn.Linear(8, 12), nn.Linear(8, 12), nn.Linear(12, 8)
        self.act_fn, self.norm, self.dropout = nn.SiLU(), nn.LayerNorm(12), nn.Dropout(0.5)
        self.narrow, self.packed = nn.Linear(8, 1), nn.Linear(8, 24)
        self.multiplier, self.shift, self.is_doubled = 1.5, nn.Parameter(torch.randn(8)), False


class Gated(Layers):
    def forward(self, x):
        return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x))


def block(forward):
    return type("LlamaMLP", (Layers,), {"forward": forward})().double().eval()


def results(model, x):
    """The output, the gradients, and the input afterwards."""
    torch.manual_seed(1)
    leaf = x.clone().requires_grad_()
    y = model(x := leaf.clone())
    return y, x, torch.autograd.grad(y.sin().sum(), [leaf, *model.parameters()], allow_unused=True)


def fusions(model, converted=None, x=None):
    """Checks the converted model against the original, and counts the ops that it runs beside bare products."""
    x = torch.randn(3, 5, 8, dtype=torch.float64) * 3 if x is None else x
    converted = converted or wg.convert(copy.deepcopy(model))
    torch.testing.assert_close(results(converted, x), results(model, x), rtol=1e-8, atol=1e-8)
    return {op: count for op, count in our_ops(lambda: converted(x.clone())).items() if op != "linear"}
