"""What a feed-forward block saves and runs in backward, and PyTorch's transforms of it."""

import contextlib

import pytest
import torch
from support.blocks import GATED_MLP, MLP, each_block, each_mlp, step
from support.oracle import ACTIVATIONS, HALVES, each_transform, gpu_kernels, profiled, relative_error
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import warpgemm as wg


def positional(function, names, **options):
    return lambda *tensors: function(**dict(zip(names, tensors, strict=True)), **options)


@contextlib.contextmanager
def recording_saved():
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        yield saved


@each_block
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_first_second_and_forward_derivatives(device, block, activation):
    tensors = block.tensors((2, 2), 4, 3, device, torch.float64, grad=True)
    function, leaves = positional(block.ours, tensors, activation=activation), list(tensors.values())
    assert torch.autograd.gradcheck(
        function, leaves, check_forward_ad=True, check_batched_grad=True, fast_mode=activation != "silu"
    )
    assert torch.autograd.gradgradcheck(function, leaves, check_fwd_over_rev=True, fast_mode=activation != "silu")


@pytest.mark.parametrize("op", ["_gated", "_gemm_saving"])
def test_the_private_forward_ops_differentiate_every_result(device, op):
    x, gate, bias, up, *_ = GATED_MLP.tensors(3, 4, 5, device, torch.float64, grad=True).values()
    gelu, float64 = 3, 7

    def function(x, gate, up, bias):
        if op == "_gated":
            return torch.ops.warpgemm._gated(x, gate, up, bias, None, gelu, True, -1)
        return torch.ops.warpgemm._gemm_saving(x, gate, None, bias, None, 1.0, 1.0, gelu, float64, -1, -1)

    assert "CppNode" in function(x, gate, up, bias)[0].grad_fn.name()
    assert torch.autograd.gradcheck(function, (x, gate, up, bias))
    assert torch.autograd.gradgradcheck(function, (x, gate, up, bias))


@each_mlp
def test_derivatives_where_the_residual_is_the_input(device, block):
    tensors = block.tensors(3, 4, 3, device, torch.float64, grad=True)
    del tensors["residual"]
    function = positional(lambda x, **rest: block.ours(x=x, residual=x, **rest), tensors)
    assert torch.autograd.gradcheck(function, list(tensors.values()))
    assert torch.autograd.gradgradcheck(function, list(tensors.values()))


@each_block
def test_any_one_tensor_may_be_the_only_one_trained(device, block):
    tensors = block.tensors(16, 24, 40, device, torch.float32)
    for (name, tensor), want in zip(tensors.items(), step(block.eager, tensors)[1:], strict=True):
        leaf = tensor.clone().requires_grad_()
        block.ours(**{**tensors, name: leaf}).sum().backward()
        torch.testing.assert_close(leaf.grad, want, rtol=1e-4, atol=1e-4)


@each_block
def test_no_gradient_gives_none_and_not_zeros(device, block):
    class Stop(torch.autograd.Function):
        forward = staticmethod(lambda context, y: y.clone())
        backward = staticmethod(lambda context, gradient: None)

    tensors = block.tensors(4, 8, 8, device, grad=True)
    Stop.apply(block.ours(**tensors)).sum().backward()
    assert [tensor.grad for tensor in tensors.values()] == [None] * len(tensors)


@each_mlp
def test_it_keeps_half_of_what_eager_pytorch_keeps(device, block):
    tensors = block.tensors(64, 96, 40, device, grad=True)

    def bytes_kept(function):
        with recording_saved() as saved:
            function(**tensors)
        storages = {t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in saved}
        return sum(size for at, size in storages.items() if at not in {t.data_ptr() for t in tensors.values()})

    assert bytes_kept(block.ours) == (1 + block.is_gated) * 64 * 96 * 2 == bytes_kept(block.eager) / 2


@pytest.mark.gpu
@each_mlp
def test_the_hidden_values_are_freed_after_the_forward_pass(block):
    tensors = block.tensors(1024, 2048, 256, "cuda", grad=True)
    before = torch.cuda.memory_allocated()
    y = block.ours(**tensors)
    assert torch.cuda.memory_allocated() - before == y.nbytes + (1 + block.is_gated) * 1024 * 2048 * 2


@pytest.mark.parametrize(
    ("block", "trained", "shapes", "products"),
    [
        (MLP, "x", [(24, 40), (16, 24), (40, 24)], 2),
        (MLP, "w1", [(16, 40), (16, 24), (40, 24)], 2),
        (MLP, "w2", [(16, 24)], 1),
        (MLP, "b2", [], 0),
        (GATED_MLP, "x", [(24, 40), (24, 40), (16, 24), (16, 24), (40, 24)], 2),
        (GATED_MLP, "up_weight", [(16, 40), (16, 24), (16, 24), (40, 24)], 2),
        (GATED_MLP, "down_weight", [(16, 24)], 1),
        (GATED_MLP, "residual", [], 0),
    ],
)
def test_only_what_is_needed_is_saved_and_computed(device, block, trained, shapes, products):
    tensors = block.tensors(16, 24, 40, device)
    tensors[trained].requires_grad_()
    with recording_saved() as saved:
        with torch.no_grad():
            block.ours(**tensors)
        y = block.ours(**tensors)
    assert [tensor.shape for tensor in saved] == shapes
    with profiled() as events:
        y.sum().backward()
    assert len({e.id for e in events if e.name.startswith(("warpgemm::_gemm", "warpgemm::_hidden"))}) == products


@pytest.mark.gpu
@each_mlp
@pytest.mark.parametrize("arch", [pytest.param(wg.Arch.Sm90, marks=pytest.mark.hopper), wg.Arch.Sm80])
def test_a_training_step_runs_only_our_products(block, arch):
    tensors = block.tensors((2, 256), 4096, 2048, "cuda", grad=True)
    gradient = tensors.pop("residual").detach()
    with wg.use_arch(arch), profiled() as events:
        block.ours(**tensors, residual=tensors["x"]).backward(gradient)
    kernels = gpu_kernels(events)
    assert len(kernels) == 6 + block.is_gated, kernels
    assert all(("HopperKernel" if arch == wg.Arch.Sm90 else "MultistageKernel") in name for name in kernels), kernels


@pytest.mark.gpu
@each_block
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
def test_every_dtype_and_size_stays_on_our_kernels(block, dtype):
    tensors = block.tensors(333, 201, 77, "cuda", dtype, grad=True)
    gradient = torch.randn_like(block.eager(**tensors))
    with profiled() as events:
        torch.autograd.grad(block.ours(**tensors), list(tensors.values()), gradient)
    assert {"warpgemm::" in name for name in gpu_kernels(events)} == {True}


@pytest.mark.gpu
@each_mlp
def test_two_runs_give_the_same_bits_where_k_is_split(block):
    tensors = block.tensors(65536, 768, 768, "cuda")
    first, second = (step(block.ours, tensors, tensors["residual"]) for _ in range(2))
    assert all(map(torch.equal, first, second))
    for ours, exact in zip(first, step(block.eager, tensors, tensors["residual"], torch.float32), strict=True):
        assert relative_error(ours, exact.double()) < 6e-3


@each_block
@pytest.mark.parametrize(
    "use",
    [torch.sum, lambda y: y[:, 1:, 3::2].sum(), lambda y: y.add_(1).sum(), lambda y: y.sigmoid_().sum()],
    ids=["sum", "slice", "add_", "sigmoid_"],
)
def test_what_models_do_with_the_output(device, block, use):
    tensors = block.tensors((2, 150), 72, 40, device, torch.float16, grad=True)
    ours, theirs = (torch.autograd.grad(use(f(**tensors)), list(tensors.values())) for f in (block.ours, block.eager))
    for our, their in zip(ours, theirs, strict=True):
        assert relative_error(our, their.double()) < 5e-3


@each_block
@pytest.mark.parametrize("dtype", HALVES)
def test_autocast_gives_eagers_dtypes(device, block, dtype):
    tensors = block.tensors(64, 72, 80, device, torch.float32)
    with torch.autocast(device, dtype):
        ours, theirs = step(block.ours, tensors), step(block.eager, tensors)
    assert ours[0].dtype == (torch.float32 if block.has_down else dtype)
    for our, their in zip(ours, theirs, strict=True):
        assert our.dtype == their.dtype
        assert relative_error(our, their.double()) < 2 * torch.finfo(dtype).eps


@each_block
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(device, block, reentrant):
    tensors = block.tensors(32, 24, 40, device, grad=True)
    y = checkpoint(positional(block.ours, tensors), *tensors.values(), use_reentrant=reentrant)
    y.backward(torch.ones_like(y))
    assert all(map(torch.equal, (t.grad for t in tensors.values()), step(block.ours, tensors)[1:]))


@each_block
@each_transform
def test_torch_func(device, block, transform):
    tensors = block.tensors(5, 6, 8, device, torch.float32, grad=True)
    x = tensors.pop("x").detach()
    tensors.pop("residual", None)
    ours, theirs = (transform(lambda x, f=f: f(x=x, **tensors), x) for f in (block.ours, block.eager))
    torch.testing.assert_close(ours, theirs)


@each_block
def test_any_one_tensor_may_be_dual_while_all_are_trained(device, block):
    tensors = block.tensors(5, 6, 8, device, torch.float32, grad=True)
    with forward_ad.dual_level():
        for name, tensor in tensors.items():
            dual = {**tensors, name: forward_ad.make_dual(tensor, torch.randn_like(tensor))}
            torch.testing.assert_close(*(forward_ad.unpack_dual(f(**dual)).tangent for f in (block.ours, block.eager)))


@each_block
def test_inference_mode_gives_the_bits_of_training(device, block):
    tensors = block.tensors(50, 72, 40, device, grad=True)
    with torch.inference_mode():
        y = block.ours(**tensors)
    assert torch.equal(y, block.ours(**tensors))


@pytest.mark.gpu
@each_mlp
def test_a_captured_step_sees_tensors_that_changed_in_place(block):
    tensors = block.tensors(8192, 256, 128, "cuda")
    step(block.ours, tensors)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = step(block.ours, tensors)
    for _ in range(2):
        for tensor, new in zip(tensors.values(), block.tensors(8192, 256, 128, "cuda").values(), strict=True):
            tensor.copy_(new)
        graph.replay()
        assert all(map(torch.equal, captured, step(block.ours, tensors)))
