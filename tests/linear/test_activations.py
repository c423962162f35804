"""`activation=` as PyTorch's users write it."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import warpgemm as wg

SPELLINGS = [
    *(nn.ReLU(), nn.ReLU(inplace=True), nn.GELU(), nn.GELU("tanh"), nn.SiLU(), nn.Sigmoid(), nn.Tanh(), nn.Identity()),
    *(F.relu, F.gelu, F.silu, F.sigmoid, F.tanh, torch.relu, torch.sigmoid, torch.tanh),
    functools.partial(F.gelu, approximate="tanh"),
]


def uses(x, w):
    """Each function and module that takes an activation, with what it computes from the activation `f`."""
    z, sparse = x @ w.T, wg.compress(w)
    (a, a_scale), (b, b_scale) = (wg.quantize_rows(one, torch.int8) for one in (x, w))

    def module(kind):
        def run(activation):
            made = kind(8, 8, bias=False, activation=activation)
            assert [name for name, _ in made.named_modules() if "activation" in name] == []
            for parameter in made.parameters():
                parameter.data = w
            return made(x)

        return run

    return [
        (functools.partial(wg.linear, x, w), lambda f: f(z.clone())),
        (functools.partial(wg.gemm, x, w.T), lambda f: f(z.clone())),
        (functools.partial(wg.sparse_linear, x, sparse), lambda f: f(z.clone())),
        (
            functools.partial(wg.scaled_linear, a, b, a_scale, b_scale, out_dtype=x.dtype),
            lambda f: f((a * a_scale) @ (b * b_scale).T),
        ),
        (functools.partial(wg.gated_linear, x, w, w), lambda f: f(z.clone()) * z),
        (functools.partial(wg.mlp, x, w, w), lambda f: f(z.clone()) @ w.T),
        (functools.partial(wg.gated_mlp, x, w, w, w), lambda f: f(z.clone()) * z @ w.T),
        (module(wg.FusedLinear), lambda f: f(z.clone())),
        (module(wg.MLP), lambda f: f(z.clone()) @ w.T),
        (module(wg.GatedMLP), lambda f: f(z.clone()) * z @ w.T),
    ]


@pytest.mark.parametrize("activation", SPELLINGS, ids=lambda one: getattr(one, "__name__", type(one).__name__))
def test_a_module_or_a_function_means_what_it_computes(activation):
    x, w = torch.randn(5, 8), wg.prune(torch.randn(8, 8))
    for ours, theirs in uses(x, w):
        torch.testing.assert_close(ours(activation=activation), theirs(activation), rtol=1e-5, atol=1e-5)
    assert wg.explain(x, w, activation=activation).instruction == "ATen"


class Shifted(nn.ReLU):
    def forward(self, x):
        return super().forward(x) + 1


@pytest.mark.parametrize("activation", [nn.ELU(), F.softplus, Shifted(), nn.GELU, lambda x: x, 3, ["relu"]])
def test_anything_else_gets_the_choices(activation):
    for ours, _ in uses(torch.randn(5, 8), wg.prune(torch.randn(8, 8))):
        with pytest.raises(
            ValueError, match=r"activation .* is unknown; use None or one of relu, .*nn\.GELU\(\).*F\.silu"
        ):
            ours(activation=activation)


@pytest.mark.parametrize("activation", [nn.GELU("tanh"), F.silu, torch.tanh])
def test_it_compiles_whole(activation):
    torch.compiler.reset()
    x, w = torch.randn(5, 8), torch.randn(8, 8)
    compiled = torch.compile(lambda: wg.linear(x, w, activation=activation), backend="eager", fullgraph=True)
    torch.testing.assert_close(compiled(), activation(x @ w.T))
