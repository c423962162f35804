"""Products whose last wave gets a launch of its own."""

import math

import pytest
import torch
from support.kernel_runner import ACTIVATION_CODES, DTYPE_CODES
from support.oracle import gpu_kernels, profiled
from support.planning import plan

import warpgemm as wg
from benchmarks.shapes import draw

SIZES = [size for size in draw("middle_rows", 300, 1) + draw("many_rows", 600, 1) if math.prod(size) < 2e11]


def reason(*size, **request):
    return plan(*size, **request).reason


def sizes_cut_along(side, transposed=(False, False)):
    return [size for size in SIZES if f"{side} would leave a wave mostly idle" in reason(*size, transposed=transposed)]


def test_only_a_long_product_with_a_ragged_last_wave_is_cut():
    assert "second launch" in reason(305, 16960, 3648)
    assert "second launch" not in reason(305, 16960, 256)
    assert "second launch" not in reason(4096, 4096, 4096)
    assert "second launch" not in reason(305, 16960, 3647)  # the operands are copied first
    assert all(0 < len(sizes_cut_along(side)) < len(SIZES) / 4 for side in ("rows", "columns"))


def integers(*shape):
    return torch.randint(-2, 3, shape, device="cuda").bfloat16()


def exact(a, b):
    return a.float() @ b.float().T  # every sum is far below 2^24


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.parametrize("side", ["rows", "columns"])
def test_each_operand_of_the_epilogue_follows_the_cut(side):
    sizes = sizes_cut_along(side)[:6]
    assert sizes
    for m, n, k in sizes:
        x, w, bias, residual = integers(m, k), integers(n, k), integers(n), integers(m, n)
        with profiled() as events:
            y = wg.linear(x, w)
        assert len(gpu_kernels(events)) >= 2
        assert torch.equal(y, exact(x, w).bfloat16())
        want = (exact(x, w) + bias).relu() + residual
        assert torch.equal(wg.linear(x, w, bias, activation="relu", residual=residual), want.bfloat16())


@pytest.mark.gpu
@pytest.mark.hopper
def test_fused_products_are_exact_whether_or_not_they_are_cut():
    ops, relu, bf16 = torch.ops.warpgemm, ACTIVATION_CODES["relu"], DTYPE_CODES[torch.bfloat16]
    layouts = (False, False), (False, True), (True, True)
    cut = [size for side in ("rows", "columns") for layout in layouts for size in sizes_cut_along(side, layout)[:4]]
    for m, n, k in cut + [(m, n // 128 * 64, k) for m, n, k in cut]:  # a gated tile has half the columns
        a, a2, b, b2, z = integers(m, k), integers(m, k), integers(n, k), integers(n, k), integers(m, n)
        a_t, b_t, b2_t = (tensor.T.contiguous().T for tensor in (a, b, b2))
        first, second = exact(a, b), exact(a, b2)
        assert torch.equal(wg.gated_linear(a, b, b2, activation="relu"), (first.relu() * second).bfloat16())
        assert torch.equal(ops._gemm_pair(a, b_t, a2, b2_t, z, -1), (first + exact(a2, b2) + z).bfloat16())
        assert torch.equal(ops._hidden_backward(a, b_t, z, None, relu, False, -1)[0], (first * (z > 0)).bfloat16())
        y, sums = ops._gemm_summing(a_t, b_t, None, None, None, 1, 1, 0, bf16, -1, -1)
        assert torch.equal(y, first.bfloat16())
        assert torch.equal(sums, a.float().sum(1).bfloat16())


@pytest.mark.gpu
@pytest.mark.hopper
def test_a_cut_keeps_batch_invariance():
    sizes = [size for size in SIZES if "second launch" in reason(*size, batch_invariant=True)][:6]
    assert sizes
    for m, n, k in sizes:
        x, w = (torch.randn(rows, k, device="cuda").bfloat16() for rows in (m, n))
        with wg.batch_invariant():
            assert torch.equal(wg.linear(x, w)[-3:], wg.linear(x[-3:], w))
