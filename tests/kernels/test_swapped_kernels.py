"""The kernels that put the tokens along wgmma's N, at every height of tile and in every shape of cluster."""

import pytest
import torch
from support.kernel_runner import each_kernel, kind_of

import warpgemm as wg
from warpgemm import _C

CLUSTERS = [(1, 1), (2, 1), (1, 2), (2, 2), (4, 2)]


@pytest.mark.gpu
@pytest.mark.parametrize("cluster", CLUSTERS, ids=str)
@each_kernel(lambda kernel: kernel.row_step > 0)
def test_every_tile(run, cluster):
    for rows in run.each_tile(cluster):
        m, n, k = 3 * rows - 5, 600, 200
        if kind_of(run.kernel) == "linear":
            epilogue = {"bias": run.values(n), "residual": run.values(m, n), "activation": "gelu", "saves": True}
            run.check(*run.operands(m, n, k), **epilogue)
        elif kind_of(run.kernel) == "gated":
            run.check_gated(m, n, k)
        else:
            run.check_backward(m, n, k)


def test_a_tile_that_a_kernel_does_not_have_is_refused():
    index, kernel = next((i, kernel) for i, kernel in enumerate(_C._kernels()) if kernel.row_step > 0)
    for tile in ({"rows": kernel.tile[0] + 32}, {"rows": 100}, {"rows": 128, "cluster_m": 3}):
        with pytest.raises(ValueError, match="does not take that tile"):
            _C._force_kernel(index, **tile)


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.parametrize(("n", "k"), [(4096, 512), (1216, 1088)])
def test_small_integers_are_exact_at_every_row_count(n, k):
    shapes = (2400, k), (n, k), (2400, n)
    x, w, dy = (torch.randint(-2, 3, shape, device="cuda").bfloat16() for shape in shapes)
    y, dx = (x.double() @ w.double().T).bfloat16(), (dy.double() @ w.double()).bfloat16()
    dw, wrong = torch.zeros(n, k, device="cuda"), []
    for m in range(1, 2401):
        dw.addcmul_(dy[m - 1, :, None], x[m - 1])
        pairs = (wg.linear(x[:m], w), y[:m]), (wg.gemm(dy[:m], w), dx[:m]), (wg.gemm(dy[:m].T, x[:m]), dw.bfloat16())
        wrong.append(torch.stack([(got != want).any() for got, want in pairs]))
    assert torch.stack(wrong).nonzero().tolist() == []


@pytest.mark.gpu
@pytest.mark.hopper
def test_a_row_has_the_same_bits_at_every_row_count():
    x, w = (torch.randn(rows, 1088, device="cuda").bfloat16() for rows in (2400, 3136))
    with wg.batch_invariant():
        y = wg.linear(x, w, activation="gelu")
        wrong = [(wg.linear(x[:m], w, activation="gelu") != y[:m]).any() for m in range(1, 2401)]
    assert torch.stack(wrong).nonzero().tolist() == []
