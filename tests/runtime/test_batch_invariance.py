"""Under `batch_invariant()`, a row has the same bits in any batch."""

import contextlib

import pytest
import torch
from support.blocks import each_block, step
from support.kernel_runner import DENSE_KINDS, RARE_ACTIVATIONS, Runner, is_dot_product, kind_of
from support.oracle import ACTIVATIONS, among_nans, assert_linear, layer
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import warpgemm as wg
from warpgemm import _C

ROWS = {"cpu": [1, 2, 7, 33], "cuda": [1, 2, 7, 16, 17, 63, 64, 65, 128, 200, 256, 512, 1000, 2048, 4096, 8192]}


def each_batch(device):
    """Slices of the largest batch, which start at different places."""
    most = ROWS[device][-1]
    return [slice(start, start + rows) for rows in ROWS[device] for start in {0, (most - rows) // 3, most - rows}]


def sliced(tensors, rows):
    return {name: tensor[rows] if name in ("x", "residual") else tensor for name, tensor in tensors.items()}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
@pytest.mark.parametrize("size", [(768, 3072), (1001, 515)], ids=["aligned", "ragged"])
@pytest.mark.parametrize("arch", [None, wg.Arch.Sm80])
def test_linear(device, dtype, size, arch):
    x, w, b, r = layer(ROWS[device][-1], *(size if device == "cuda" else (size[0] // 7, size[1] // 3)), device, dtype)
    with wg.batch_invariant(), wg.use_arch(arch) if arch else contextlib.nullcontext():
        bare, fused = wg.linear(x, w), wg.linear(x, w, b, activation="gelu", residual=r)
        for rows in each_batch(device):
            assert torch.equal(wg.linear(x[rows], w), bare[rows]), rows
            assert torch.equal(wg.linear(x[rows], w, b, activation="gelu", residual=r[rows]), fused[rows]), rows
    assert_linear(fused, x, w, b, r, "gelu")


@pytest.mark.gpu
def test_without_the_mode_the_bits_do_depend_on_the_batch():
    x, w, _, _ = layer(8192, 768, 8192, "cuda", torch.half)
    assert not torch.equal(wg.linear(x[:16], w), wg.linear(x, w)[:16])


@each_block
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("size", [(1536, 576), (1365, 515)], ids=["aligned", "ragged"])
def test_blocks_and_their_input_gradients(device, block, dtype, size):
    tensors = block.tensors(ROWS[device][-1], *(size if device == "cuda" else (size[0] // 9, 67)), device, dtype)
    gradient = torch.randn_like(block.eager(**tensors))
    with wg.batch_invariant():
        y, of_x, *_ = step(block.ours, tensors, gradient)
        for rows in each_batch(device):
            part = sliced(tensors, rows)
            assert torch.equal(block.ours(**part), y[rows]), rows
            assert all(map(torch.equal, step(block.ours, part, gradient[rows])[:2], (y[rows], of_x[rows]))), rows


@pytest.mark.parametrize("layout", [{"offset": 1}, {"transposed": True}], ids=["one element in", "transposed"])
@pytest.mark.parametrize("rows", [3, 33])
@each_block
def test_however_a_tensor_lies_in_memory(device, block, layout, rows):
    tensors = block.tensors(rows, 264, 136, device, torch.half)
    with wg.batch_invariant():
        y = block.ours(**tensors)
        for name, tensor in tensors.items():
            if tensor.dim() > 1 or "offset" in layout:
                assert torch.equal(block.ours(**{**tensors, name: among_nans(tensor, **layout)}), y), name


DENSE = {k: i for i, k in enumerate(_C._kernels()) if kind_of(k) in DENSE_KINDS and not is_dot_product(k)}


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.parametrize("family", sorted({(k.instruction, int(k.arch), k.dtype) for k in DENSE}), ids=str)
def test_the_kernels_of_one_instruction_give_the_same_bits(family):
    runs = [Runner(i) for k, i in DENSE.items() if (k.instruction, k.arch, k.dtype) == family]
    first = runs[0]
    a, b, up = first.values(200, 1000), *(first.values(264, 1000, scale=0.05) for _ in range(2))
    bias, residual = first.values(264), first.values(200, 264)

    def results(run, code, activation):
        if (run.kernel.is_lean and activation in RARE_ACTIVATIONS) or (activation and not run.kernel.has_activations):
            return []
        if kind_of(run.kernel) == "gated":
            return [
                run.op("_gated", a, b[:n], up[:n], bias[:n], bias[:n], code, False, -1)[0][:, :263]
                for n in {264, run.columns(263)}
            ]
        sources = [residual] if run.kernel.is_lean else [residual, among_nans(residual, offset=1)]  # staged, and direct
        return [run.gemm(*run.laid_out(a, b), bias=bias, activation=activation, residual=r) for r in sources]

    for code, activation in enumerate(ACTIVATIONS):
        for kind in ("linear", "gated"):
            named = [
                (run.kernel.name, y)
                for run in runs
                if kind_of(run.kernel) == kind
                for y in results(run, code, activation)
            ]
            assert [name for name, y in named if not torch.equal(y, named[0][1])] == [], activation


def long_sum(device):
    """Sizes at which the mode changes the bits."""
    return layer(16, 768, 8192, device, torch.half) if device == "cuda" else layer(16, 64, 512, device, torch.float32)


def test_compiled_code_and_direct_calls_obey_it(device):
    x, w, _, _ = long_sum(device)
    torch.compiler.reset()
    compiled = torch.compile(wg.linear, fullgraph=True, dynamic=True)
    free = compiled(x, w)
    with wg.batch_invariant():
        kept = wg.linear(x, w)
        assert not torch.equal(kept, free)
        for other in (compiled(x, w), torch.ops.warpgemm.linear(x, w), wg.gemm(x, w.T)):
            assert torch.equal(other, kept)
    assert torch.equal(compiled(x, w), free)
    assert torch.equal(torch.ops.warpgemm.linear(x, w, batch_invariant=True), kept)


def test_backward_keeps_the_forwards_mode(device):
    gradient, w, _, x = long_sum(device)
    with wg.batch_invariant():
        y = wg.linear(x.requires_grad_(), w.T)
        kept = wg.linear(gradient, w)
    assert torch.equal(torch.autograd.grad(y, x, gradient)[0], kept)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_is_recomputed_in_the_forwards_mode(device, reentrant):
    x, w, _, _ = long_sum(device)
    seen = {"before": [], "inside": [], "after": []}

    def function(x, name):
        seen[name].append(wg.linear(x, w))
        return seen[name][-1].sin()  # so that a node of PyTorch's asks for the recomputation

    def loss(name):
        return checkpoint(function, x.requires_grad_(), name, use_reentrant=reentrant).sum()

    total = loss("before")
    with wg.batch_invariant():
        total = total + loss("inside")
    (total + loss("after")).backward()
    assert all(torch.equal(first, again) for first, again in seen.values())
    assert not torch.equal(seen["before"][0], seen["inside"][0])


class Subclass(torch.Tensor):
    pass


def with_tangent(x, w):
    with forward_ad.dual_level():
        return wg.linear(forward_ad.make_dual(x, x), w)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda x, w: wg.linear(x.as_subclass(Subclass), w), "tensor subclasses"),
        (lambda x, w: wg.mlp(x, w.as_subclass(Subclass), w.T), "tensor subclasses"),
        (lambda x, w: wg.linear(x.to_sparse(), w), "sparse or nested"),
        (lambda x, w: torch.vmap(lambda row: wg.gated_linear(row, w, w))(x), "torch.func"),
        pytest.param(lambda x, w: wg.linear(x.cfloat().cuda(), w.cfloat().cuda()), "complex", marks=pytest.mark.gpu),
        pytest.param(lambda x, w: with_tangent(x.cuda(), w.cuda()), "forward-mode", marks=pytest.mark.gpu),
    ],
)
def test_a_call_that_cannot_keep_the_promise_raises(call, cause):
    x, w, _, _ = layer(4, 8, 16, "cpu", torch.float32)
    with wg.batch_invariant(), pytest.raises(ValueError, match=rf"batch_invariant\(\) cannot be kept .*{cause}"):
        call(x, w)
    assert_linear(wg.linear(x.as_subclass(Subclass), w), x, w)
