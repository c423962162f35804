"""A short run of each family of kernels, and of each pass between products. `make sanitize` runs this file.

No case gives cuBLAS aligned 16-bit operands, because racecheck and initcheck cannot follow its Hopper kernels.
"""

import re
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from support import formulas, loss
from support.blocks import GATED_MLP, MLP
from support.devices import kernel_capability
from support.kernel_runner import each_kernel, kernel_params
from support.layer import assert_same_function, norm, qkv, qkv_tensors
from support.oracle import among_nans, assert_linear, assert_within, expect, layer, randn, relative_error
from support.packed import BEFORE_HOPPER, exact_weight, packed_layer
from support.table import check_kernel

import warpgemm as wg
from warpgemm import _C

pytestmark = pytest.mark.gpu


def family_of(kernel):
    """Kernels that differ only in their tile, or in which 16-bit type they take, share their code."""
    return re.sub("fp16|bf16", "half", re.sub(r"\d+x\d+", "tile", kernel.name, count=1)), kernel.is_lean


MEMBERS = {family_of(kernel): kernel.name for kernel in _C._kernels()}.values()


def products():
    for member in kernel_params(lambda kernel: kernel.name in MEMBERS):
        kernel = _C._kernels()[member.values[0]]
        for edges in ("aligned",) if kernel.is_lean else ("aligned", "unaligned"):
            is_staged = edges == "aligned" or kernel.epilogue.endswith("backward")
            by_tma = is_staged and kernel.instruction.startswith("wgmma") and kernel.results in ("fp16", "bf16")
            # These checks run other products beside the kernel's own.
            by_tma = by_tma or kernel.is_grouped or (kernel.has_limits and kernel.instruction == "wgmma")
            copies_part_of_a_vector = kernel.has_limits and edges == "unaligned"  # at the end of the logits' rows
            marks = [*member.marks, *[pytest.mark.misleads_initcheck] * (by_tma or copies_part_of_a_vector)]
            yield pytest.param(*member.values, edges == "aligned", id=f"{member.id}-{edges}", marks=marks)


@pytest.mark.parametrize(("index", "is_aligned"), list(products()))
def test_a_product(index, is_aligned):
    kernel, spare_sms = _C._kernels()[index], torch.cuda.get_device_properties().multi_processor_count - 4
    avoids_tma = kernel.has_limits and kernel.instruction == "mma.sync"  # in the loss's other products
    # With four SMs, a block takes several tiles.
    with wg.leave_sms_free(spare_sms), wg.use_arch(wg.Arch.Sm80) if avoids_tma else nullcontext():
        check_kernel(index, is_aligned)
    if kernel.can_split_in_cluster:
        check_kernel(index, is_aligned, split=3)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_realigning_and_an_epilogues_gradient(dtype):
    x, weight, bias, _ = (among_nans(tensor, offset=1) for tensor in layer(700, 1030, 515, "cuda", dtype))
    y = wg.linear(x, weight, bias.requires_grad_(), activation="relu")
    assert_linear(y, x, weight, bias, activation="relu")
    y.sum().backward()
    assert relative_error(bias.grad, (y > 0).sum(0).double()) < 0.006


@each_kernel(
    lambda kernel: (
        kernel.name in MEMBERS and kernel.can_split_in_workspace and kernel.dtype != "int8" and not kernel.has_limits
    )
)
def test_row_sums_and_a_split_k_workspace(run):
    run.options = {"workspace_splits": 3}
    a, b = run.operands(70, 40, 1100)
    y, sums = run.gemm(a, b, "_gemm_summing")
    assert_within(y, run.expect(a, b))
    assert_within(sums, expect(a, a.new_ones(1100)))


@pytest.mark.parametrize("block", [MLP, GATED_MLP], ids=lambda block: block.name)
def test_a_blocks_passes(block):
    tensors = block.tensors(70, 131, 77, "cuda", torch.float32)
    x = tensors["x"].requires_grad_()
    ours, theirs = (torch.autograd.grad(form(**tensors).sum(), x)[0] for form in (block.ours, block.eager))
    assert relative_error(ours, theirs.double()) < 1e-5


@pytest.mark.parametrize("k", [77, 2056, 9000], ids=["a warp for a row", "four warps", "a block"])
@pytest.mark.parametrize("scheme", [*BEFORE_HOPPER, pytest.param("fp8_block", marks=pytest.mark.misleads_initcheck)])
def test_quantizing_and_unpacking(scheme, k):
    packed, (x, *_) = packed_layer(scheme, 24, k, "cuda"), layer(5, 24, k, "cuda")
    avoids_tma = scheme in BEFORE_HOPPER and kernel_capability() == (9, 0)
    with wg.use_arch(wg.Arch.Sm89) if avoids_tma else nullcontext():
        packed(x.requires_grad_()).sum().backward()
    assert relative_error(x.grad, exact_weight(packed).sum(0).expand_as(x)) < 0.006


@pytest.mark.parametrize("columns", [24, 1160, 8192])
def test_a_norm_and_its_gradients(columns):
    shapes = {"x": (700, columns), "residual": (700, columns), "weight": (columns,), "bias": (columns,)}
    tensors = {name: randn(*shape, device="cuda", dtype=torch.bfloat16) for name, shape in shapes.items()}
    assert_same_function(wg.add_layer_norm, partial(norm, centered=True), tensors, eps=1e-5)


def test_rotating_heads_and_its_gradients():
    tensors = qkv_tensors((3, 37), (5, 2, 2), 80, 64, "cuda", torch.bfloat16, norms=True, angles=(37, 32))
    with wg.use_arch(wg.Arch.Sm80):  # without TMA
        assert_same_function(wg.qkv_linear, qkv, tensors, head_dim=80)


@pytest.mark.ampere
@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("words", [1000, pytest.param(1001, marks=pytest.mark.misleads_initcheck)])
def test_the_loss_around_pytorchs_products(reduction, words):
    x, weight, target, bias = loss.head(70, words, 73, "cuda", torch.bfloat16, ignored=0.4)
    if words % 8 == 0:  # their gradients' operands would be aligned
        weight, bias = weight.detach(), bias.detach()
    with wg.use_aten_products():
        ours = wg.linear_cross_entropy(x.requires_grad_(), weight, target, bias, reduction=reduction)
    theirs = loss.eager_loss(x.float(), weight.float(), target, bias.float(), reduction=reduction)
    assert relative_error(ours, theirs.double()) < 0.01
    gradient, expected = (torch.autograd.grad(one.sum(), x)[0] for one in (ours, theirs))
    assert relative_error(gradient, expected.double()) < 0.02


@pytest.mark.ampere
@pytest.mark.parametrize("width", [72, 77])
def test_a_formula_and_its_gradients_as_passes(width):
    with wg.use_aten_products():
        formulas.check(formulas.one_of_each, 1, formulas.operands((70,), width, 41, 1, "scrt", "cuda"), roundings=8)


def test_putting_columns_in_order():
    order, x = torch.randperm(136, device="cuda"), randn(70, 136, device="cuda")
    for rows in (x, x[:3], x[:, None, :].expand(70, 9, 136)):
        assert torch.equal(torch.ops.warpgemm._permute(rows, order.int()[None]), rows[..., order])


def test_appending_to_a_cache():
    keys, values = randn(2, 2, 3, 2, 16, device="cuda")
    caches, length = torch.zeros(2, 2, 3, 9, 16, device="cuda", dtype=keys.dtype), torch.tensor(7, device="cuda")
    torch.ops.warpgemm._append_to_cache(*caches, length, keys, values)
    assert (torch.equal(caches[..., 7:, :], torch.stack([keys, values])), length) == (True, 9)
