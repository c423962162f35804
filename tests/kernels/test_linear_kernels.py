"""Every kernel of the table that has the linear epilogue, against float64."""

import pytest
import torch
from support.kernel_runner import each_kernel, is_dot_product, kind_of
from support.oracle import ACTIVATIONS, among_nans, assert_within, expect, gpu_kernels, profiled

from warpgemm import _C

pytestmark = pytest.mark.gpu

linear = each_kernel(lambda kernel: kind_of(kernel) == "linear")
on_floats = each_kernel(lambda kernel: kind_of(kernel) == "linear" and kernel.dtype != "int8")


@linear
def test_ragged_sizes(run):
    for m, n, k in run.ragged_sizes():
        run.check(*run.operands(m, n, k), bias=among_nans(run.values(n)), residual=among_nans(run.values(m, n)))


@pytest.mark.parametrize("n", [392, 391], ids=["aligned", "unaligned"])
@linear
def test_each_activation(run, n):
    a, b = run.operands(300, n, 136)
    for activation in ACTIVATIONS:
        for out_dtype in run.dtypes:
            run.check(a, b, bias=run.values(n, scale=2), activation=activation, out_dtype=out_dtype)


@linear
def test_each_combination_of_epilogue_steps(run):
    m, n = 300, 392
    a, b = run.operands(m, n, 72)
    steps = {"alpha": -3, "bias": run.values(n), "c": run.values(m, n), "residual": run.values(m, n), "saves": True}
    for chosen in range(2 ** len(steps)):
        options = {name: value for bit, (name, value) in enumerate(steps.items()) if chosen >> bit & 1}
        for out_dtype in run.dtypes:
            run.check(a, b, beta=5, activation="silu", out_dtype=out_dtype, **options)


@linear
def test_epilogue_inputs_of_any_layout_and_width(run):
    m, n = 200, 264
    a, b = run.operands(m, n, 72)
    for dtype in run.dtypes:
        full = run.values(m, n, dtype=dtype)
        views = [full, among_nans(full, offset=1), among_nans(full, transposed=True), full[0], full[:, :1], full[0, 0]]
        for view in views:
            run.check(a, b, c=view, beta=-2.0, bias=run.values(2 * n + 1)[1::2])
            run.check(a, b, residual=view, activation="relu")


@linear
def test_a_kernel_with_one_layout_takes_copies_of_the_others(run):
    a, b = (among_nans(x, transposed=True) for x in run.operands(150, 200, 77, batch=(2,)))
    if run.kernel.takes_transposed_copies:
        run.check(a, b)
        run.check(among_nans(a, offset=1), among_nans(b, transposed=True, offset=1))
    else:
        siblings = [k for k in _C._kernels() if (k.instruction, k.dtype) == (run.kernel.instruction, run.kernel.dtype)]
        assert len({(k.a_is_k_major, k.b_is_k_major) for k in siblings}) == 4


@linear
def test_an_empty_k(run):
    if run.kernel.a_is_k_major and run.kernel.b_is_k_major:
        run.check(
            *(run.values(rows, 0, dtype=run.operand_dtype) for rows in (300, 392)),
            bias=run.values(392),
            activation="gelu",
        )
    else:
        with pytest.raises(ValueError, match="no kernel"):  # an empty operand counts as K-major
            run.check(run.values(300, 0), run.values(392, 0))


@linear
def test_batches(run):
    a, b = run.operands(150, 200, 72, batch=(5,))
    run.check(a, b, c=run.values(5, 150, 200), bias=run.values(200))
    run.check(a, b[:1].expand_as(b), residual=run.values(150, 200))
    run.check(a[:1].expand_as(a), b, c=run.values(5, 1, 200))


@linear
def test_small_integers_are_exact(run):
    a, b = run.laid_out(*(torch.randint(-3, 4, (rows, 1000), device="cuda").to(run.dtype) for rows in (333, 520)))
    exact = a.double() @ b.double().T
    assert run.kernel.is_lean or torch.equal(run.gemm(a, b, out_dtype=run.widest).double(), exact)
    assert torch.equal(run.gemm(a, b), exact.to(run.dtype))


@linear
def test_the_same_inputs_give_the_same_bits(run):
    a, b = run.operands(3000, 2504, 520)
    residual = run.values(3000, 2504)
    first, *others = (run.gemm(a, b, residual=residual, activation="gelu") for _ in range(5))
    assert all(torch.equal(first, other) for other in others)


@each_kernel(lambda kernel: kind_of(kernel) == "linear" and kernel.can_split_in_cluster)
def test_a_split_k_with_the_whole_epilogue(run):
    for _ in run.each_split():
        for m, n, k in [(3, 8, 7), (200, 264, 1100), (77, 131, 300)]:  # the first leaves most blocks no k-tile
            n = run.columns(n)
            a, b = run.operands(m, n, k, batch=(2,))
            run.check(a, b, bias=run.values(n), residual=run.values(m, n), activation="gelu", saves=True)
            assert torch.equal(run.gemm(a, b), run.gemm(a, b))


@on_floats
def test_a_pair_of_products(run):
    for _ in run.each_split():
        for m, n, k in [(5, 8, 7), (300, 392, 200), (130, run.columns(77), 520)]:
            (a, b), (a2, b2), residual = run.operands(m, n, k), run.operands(m, n, k), run.values(m, n)
            expected = run.expect(torch.cat([a, a2], 1), torch.cat([b, b2], 1), residual=residual)
            assert_within(run.op("_gemm_pair", a, b, a2, b2, residual, -1), expected)
            crooked = among_nans(a2, offset=1), among_nans(b2, transposed=run.kernel.b_is_k_major)
            assert_within(run.op("_gemm_pair", a, b, *crooked, residual, -1), expected)


@on_floats
def test_row_sums_and_a_split_k_workspace(run):
    splits = (
        [{}]
        + [{"cluster_splits": 3}] * run.kernel.can_split_in_cluster
        + [{"workspace_splits": 5}, {"workspace_splits": 40}] * run.kernel.can_split_in_workspace
    )
    for split in splits:
        run.options = split
        for m, n, k in [(3, 5, 7), (300, 40, 1100), (200, 3400, 333)]:
            a, b = run.operands(m, run.columns(n), k)
            y, sums = run.gemm(a, b, "_gemm_summing", alpha=2)
            assert_within(y, run.expect(a, b, alpha=2))
            assert_within(sums, expect(a, a.new_ones(k)))


@each_kernel(lambda kernel: kind_of(kernel) == "linear" and kernel.dtype != "int8" and kernel.can_split_in_workspace)
def test_a_split_k_workspace_with_the_whole_epilogue(run):
    run.options = {"workspace_splits": 7}
    for m, n, k in [(8, 8, 3000), (77, 131, 700)]:
        a, b = run.operands(m, n, k)
        run.check(a, b, alpha=2, bias=run.values(n))
        for dtype in run.dtypes:
            addends = {
                "c": run.values(m, 1, dtype=dtype),
                "residual": among_nans(run.values(m, n, dtype=dtype), offset=1),
            }
            run.check(a, b, dtype, saves=True, alpha=-3, beta=2, bias=run.values(n), activation="gelu", **addends)


@each_kernel(is_dot_product)
def test_dot_products_of_any_length_and_layout(run):
    for k in (1, 8, 31, 64, 136, 511, 512, 4100, 5000):
        a, b = run.values(2, 3, k), run.values(2, 37, k, scale=k**-0.5)
        for layout in ({}, {"offset": 1}, {"transposed": True}):
            run.check(among_nans(a, **layout), among_nans(b, **layout), bias=run.values(37))
            run.check(among_nans(b, **layout), a, residual=run.values(37, 3), activation="silu")


@each_kernel(lambda kernel: kernel.loads_words)
def test_word_aligned_operands_are_read_in_place(run):
    for m, n, k, pitch in [(100, 100, 5000, 100), (99, 2, 70, 102), (258, 386, 333, 390)]:
        storage = torch.full((2, k + 1, pitch), torch.nan, device="cuda", dtype=run.dtype)
        a, b = (storage[i, 1:, :rows].copy_(run.values(k, rows, scale=k**-0.25)).T for i, rows in enumerate((m, n)))
        run.check(a, b)
        with profiled() as events:
            run.gemm(a, b)
        assert len(gpu_kernels(events)) == 1
