"""Tensors of more than 2^31 elements, and long batches. Small integers make the dense results exact."""

import pytest
import torch
from support.kernel_runner import DTYPE_CODES, forced, kind_of
from support.oracle import assert_within
from support.packed import SCHEMES, expect_layer, packed_layer

import warpgemm as wg
from warpgemm import _C

pytestmark = pytest.mark.gpu

each_loop = pytest.mark.parametrize("arch", [-1, wg.Arch.Sm80], ids=["native", "Sm80"])


@pytest.fixture(autouse=True)
def room():
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 36 * 2**30:
        pytest.skip("needs 36 GiB of free GPU memory")
    yield
    torch.cuda.empty_cache()


def integers(*shape):
    return torch.empty(shape, device="cuda", dtype=torch.bfloat16).random_(-1, 2)


def product(a, b, arch, bias=None, residual=None):
    return torch.ops.warpgemm._gemm(a, b, None, bias, residual, 1.0, 1.0, 0, DTYPE_CODES[a.dtype], -1, arch)


@pytest.mark.parametrize(("n", "k"), [(8, 136), (136, 8), (129, 8), (8, 129)])
@each_loop
def test_more_than_2_to_the_31_elements(arch, n, k):
    m = 2**24 + 1
    x, w, b, r = integers(m, k), integers(n, k), integers(n), integers(m, n)
    y = product(x, w, arch, b, r)
    for x_part, r_part, y_part in zip(*(t.split(2**21) for t in (x, r, y)), strict=True):
        assert torch.equal(y_part.float(), x_part.float() @ w.float().T + b + r_part)


@each_loop
def test_gradients_over_more_than_2_to_the_31_elements(arch):
    m = 2**24 + 1
    x, w, b = integers(m, 8), integers(136, 8).requires_grad_(), integers(136).requires_grad_()
    gradient = x.new_zeros(m, 136)
    gradient[-100:] = integers(100, 136)
    dw, db = torch.autograd.grad(product(x, w, arch, b), (w, b), gradient)
    assert torch.equal(dw, gradient[-100:].T @ x[-100:])
    assert torch.equal(db, gradient[-100:].sum(0))


@each_loop
def test_a_block_with_more_than_2_to_the_31_hidden_values(arch):
    m = 2**24 + 1
    x, gate, up, down = (integers(*shape) for shape in [(m, 8), (136, 8), (136, 8), (8, 136)])
    gradient = x.new_zeros(m, 8)
    gradient[-100:] = integers(100, 8)

    def step(x, gradient):
        leaves = [tensor.detach().requires_grad_() for tensor in (x, gate, up, down)]
        y = torch.ops.warpgemm.gated_mlp(*leaves, activation="relu", arch=arch)
        of_x, *of_weights = torch.autograd.grad(y, leaves, gradient)
        return y[-100:], of_x[-100:], *of_weights

    assert all(map(torch.equal, step(x, gradient), step(x[-100:], gradient[-100:])))


@each_loop
def test_a_batch_above_65535(arch):
    a, b = integers(70000, 5, 16), integers(70000, 8, 16)
    assert torch.equal(product(a, b, arch).float(), a.float() @ b.float().mT)


@pytest.mark.hopper
def test_tiles_past_the_limit_are_refused():
    """Two tiles for each of 2^30 matrices. The kernel with the fewest rows keeps the output within memory."""
    kernels = _C._kernels()
    dense = [i for i, kernel in enumerate(kernels) if (kernel.dtype, kind_of(kernel)) == ("bf16", "linear")]
    along_k = [i for i in dense if kernels[i].a_is_k_major and kernels[i].b_is_k_major and not kernels[i].is_lean]
    index = min((i for i in along_k if kernels[i].instruction != "fma"), key=lambda i: kernels[i].tile[0])
    a, b = integers(1, kernels[index].tile[0] + 1, 16), integers(1, 1, 16)
    with forced(index):
        with pytest.raises(ValueError, match="2147483648 tiles, but the limit is 2147482624"):
            product(a.expand(2**30, -1, -1), b.expand(2**30, -1, -1), -1)
        assert torch.equal(product(a, b, -1).float(), a.float() @ b.float().mT)


@pytest.mark.parametrize(("n", "k"), [(8, 144), (136, 16)])
@pytest.mark.parametrize("scheme", SCHEMES)
@torch.no_grad()
def test_a_packed_layer_with_more_than_2_to_the_31_elements(scheme, n, k):
    layer, x = packed_layer(scheme, n, k, "cuda"), integers(2**24 + 1, k)
    for x_part, y_part in zip(x.split(2**19), layer(x).split(2**19), strict=True):
        assert_within(y_part, expect_layer(layer, x_part))
