"""The values of `gemm`."""

import math

import pytest
import torch
from support.oracle import HALVES, assert_within, expect, randn

import warpgemm as wg

SHAPES = [
    ((33, 40), (40, 24)),
    ((40,), (40, 24)),
    ((33, 40), (40,)),
    ((40,), (40,)),
    ((40,), (3, 40, 24)),
    ((3, 33, 40), (40,)),
    ((3, 33, 40), (40, 24)),
    ((33, 40), (3, 40, 24)),
    ((3, 33, 40), (3, 40, 24)),
    ((2, 3, 33, 40), (2, 3, 40, 24)),
    ((2, 1, 33, 40), (1, 3, 40, 24)),
    ((0, 33, 40), (1, 40, 24)),
    ((3, 33, 0), (3, 0, 24)),
]


@pytest.mark.parametrize("dtype", [*HALVES, torch.float32])
@pytest.mark.parametrize(("a_shape", "b_shape"), SHAPES)
def test_broadcasts_as_matmul(device, dtype, a_shape, b_shape):
    a, b = (randn(*shape, device=device, dtype=dtype, scale=0.4) for shape in (a_shape, b_shape))
    c = randn(*(a @ b).shape, device=device, dtype=dtype)
    bias = randn(*b_shape[1:][-1:], device=device, dtype=dtype)
    options = {"alpha": 0.5, "beta": -2.0, "bias": bias, "activation": "gelu"}
    assert_within(wg.gemm(a, b, c, **options), expect(a, b, c, **options))


@pytest.mark.parametrize(("a_shape", "b_shape"), SHAPES)
def test_gradients_follow_the_broadcast(device, a_shape, b_shape):
    def gradients(function, dtype):
        torch.manual_seed(1)
        shapes = (a_shape, b_shape, b_shape[1:][-1:])
        leaves = [torch.randint(-1, 2, shape, device=device).to(dtype).requires_grad_() for shape in shapes]
        y = function(*leaves)
        return [g.double() for g in torch.autograd.grad(y, leaves, torch.randint(-1, 2, y.shape, device=device).to(y))]

    ours = gradients(lambda a, b, c: wg.gemm(a, b, c, alpha=2.0, beta=-0.5), torch.float16)
    torch.testing.assert_close(ours, gradients(lambda a, b, c: 2 * a @ b - 0.5 * c, torch.float64), rtol=0, atol=0)


def test_beta_zero_ignores_nan_in_c(device):
    a, b = randn(20, 16, device=device), randn(16, 24, device=device)
    assert_within(wg.gemm(a, b, a.new_full((20, 24), math.nan), beta=0.0), expect(a, b))


def test_alpha_zero_ignores_nan_in_the_operands(device):
    a, c = torch.full((24, 24), math.nan, device=device, dtype=torch.half), randn(24, 24, device=device).half()
    assert torch.equal(wg.gemm(a, a, c, alpha=0), c)


@pytest.mark.parametrize(
    "transform", [lambda f: f, lambda f: lambda a: torch.func.vjp(f, a)[0]], ids=["kernel", "ATen"]
)
def test_alpha_scales_an_fp16_sum_before_it_is_rounded(device, transform):
    a = torch.full((2, 8, 64), 40.0, device=device, dtype=torch.half)
    assert (transform(lambda a: wg.gemm(a, a.mT, alpha=0.125))(a) == 12800).all()


def test_accumulates_into_fp32(device):
    a, b, c = randn(70, 64, device=device), randn(64, 72, device=device), torch.randn(70, 72, device=device)
    y = wg.gemm(a, b, c, out_dtype=torch.float32)
    assert y.dtype == torch.float32
    assert_within(y, expect(a, b, c))


def test_a_gradient_has_its_operands_layout(device):
    a = randn(70, 64, device=device)
    for b in (randn(64, 72, device=device), randn(72, 64, device=device).T):
        (gradient,) = torch.autograd.grad(wg.gemm(a, b.requires_grad_()).sum(), b)
        assert gradient.stride() == b.stride()
