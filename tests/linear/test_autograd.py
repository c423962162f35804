"""Gradients, autocast and PyTorch's other transforms."""

import pytest
import torch
import torch.nn.functional as F
from support.oracle import ACTIVATIONS, HALVES, each_transform, eager, gpu_kernels, layer, profiled, relative_error
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import warpgemm as wg


def fused(x, w, b=None, r=None, activation=None):
    return wg.linear(x, w, b, activation=activation, residual=r)


def leaves(*arguments, **keywords):
    return [t.requires_grad_() for t in layer(*arguments, **keywords)]


def gradients(function, tensors, gradient, activation, dtype=None):
    tensors = [t.detach().to(dtype).requires_grad_() for t in tensors]
    y = function(*tensors, activation)
    return torch.autograd.grad(y, tensors, gradient.to(y.dtype))


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("size", [((3, 200), 264, 136), (333, 201, 77)], ids=["aligned", "ragged"])
def test_gradients_are_as_close_widen64_as_eager_pytorchs(device, dtype, activation, size):
    tensors = layer(*size, device, dtype)
    gradient = torch.randn_like(tensors[3])
    exact = gradients(eager, tensors, gradient, activation, torch.float64)
    theirs = gradients(eager, tensors, gradient, activation)
    for ours, their, want in zip(gradients(fused, tensors, gradient, activation), theirs, exact, strict=True):
        assert ours.dtype == dtype
        assert relative_error(ours, want) <= 1.1 * max(relative_error(their, want), torch.finfo(dtype).eps / 2)
        assert (ours - want).abs().max() <= 3 * max((their - want).abs().max(), torch.finfo(dtype).eps)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_first_second_and_forward_derivatives(device, activation):
    tensors = leaves((2, 3), 4, 5, device, torch.float64)
    function = lambda *t: fused(*t, activation)  # noqa: E731
    assert torch.autograd.gradcheck(function, tensors, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(function, tensors, check_fwd_over_rev=True)


def test_gemm_derivatives(device):
    shapes = [(2, 3, 4), (2, 4, 5), (3, 1), (5,)]
    tensors = [torch.randn(s, device=device, dtype=torch.float64, requires_grad=True) for s in shapes]
    function = lambda a, b, c, bias: wg.gemm(a, b, c, alpha=0.5, beta=3.0, bias=bias, activation="silu")  # noqa: E731
    assert torch.autograd.gradcheck(function, tensors)
    assert torch.autograd.gradgradcheck(function, tensors)


def test_a_gradient_penalty_in_16_bits(device):
    def penalty_gradient(function, dtype):
        x, w, b = (t.detach().to(dtype).requires_grad_() for t in tensors[:3])
        (dx,) = torch.autograd.grad(function(x, w, b, None, "tanh").sum(), x, create_graph=True)
        return torch.autograd.grad(dx.square().sum(), w)[0]

    tensors = layer(64, 72, 80, device)
    assert relative_error(penalty_gradient(fused, torch.bfloat16), penalty_gradient(eager, torch.float64)) < 0.02


@pytest.mark.parametrize("activation", [None, "gelu"])
@pytest.mark.parametrize(
    "use",
    [torch.sum, lambda y: y[:, 1:, 3::2].sum(), lambda y: y.add_(1).sum(), lambda y: y.relu_().sum()],
    ids=["sum", "slice", "add_", "relu_"],
)
def test_what_models_do_with_the_output(device, activation, use):
    tensors = leaves((2, 300), 72, 40, device, torch.float16)
    ours, theirs = (torch.autograd.grad(use(f(*tensors[:3], None, activation)), tensors[:3]) for f in (fused, eager))
    for our, their in zip(ours, theirs, strict=True):
        assert relative_error(our, their.double()) < 5e-3


@pytest.mark.parametrize("activation", [None, "gelu"])
@pytest.mark.parametrize("trained", range(4), ids=["x", "weight", "bias", "residual"])
def test_only_what_is_needed_is_saved_and_computed(device, activation, trained):
    tensors = layer(16, 24, 40, device)
    tensors[trained].requires_grad_()
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.shape) or t, lambda t: t):
        y = fused(*tensors, activation)
    assert saved == [[(24, 40)], [(16, 40)], [], []][trained] + [(16, 24)] * (activation is not None and trained != 3)
    with profiled() as events:
        y.sum().backward()
    assert len({e.id for e in events if e.name.startswith("warpgemm::_gemm")}) == (1 if trained < 2 else 0)
    assert tensors[trained].grad.shape == tensors[trained].shape


def test_an_absent_bias_does_not_shift_the_other_gradients(device):
    x, w, _, r = leaves(8, 16, 24, device)
    (dr,) = torch.autograd.grad(fused(x, w, None, r, "relu").sum(), r)
    assert torch.equal(dr, torch.ones_like(r))


@pytest.mark.gpu
@pytest.mark.parametrize("activation", [None, "gelu"])
@pytest.mark.parametrize("out_dtype", [None, torch.float32])
@pytest.mark.parametrize("size", [((4, 512), 768, 256), (1000, 1001, 515)], ids=["aligned", "ragged"])
def test_forward_and_backward_run_only_our_kernels(activation, out_dtype, size):
    x, w, b, r = leaves(*size, "cuda")
    gradient = torch.randn_like(r, dtype=out_dtype)
    with profiled() as events:
        wg.linear(x, w, b, activation=activation, out_dtype=out_dtype).backward(gradient)
    kernels = gpu_kernels(events)
    assert sum("warpgemm::mainloop::" in name for name in kernels) == 3
    assert all("warpgemm::" in name for name in kernels), kernels


@pytest.mark.gpu
@pytest.mark.ampere
def test_backward_keeps_the_forwards_architecture():
    x, w, b, r = tensors = leaves(300, 264, 136, "cuda")
    gelu, bfloat16 = 3, 15
    with profiled() as events:
        y = torch.ops.warpgemm._gemm(x, w, None, b, r, 1.0, 1.0, gelu, bfloat16, -1, wg.Arch.Sm80)
        ours = torch.autograd.grad(y, tensors, r)
    assert sum("MultistageKernel" in name for name in gpu_kernels(events)) == 3
    for our, want in zip(ours, gradients(eager, tensors, r, "gelu", torch.float64), strict=True):
        assert relative_error(our, want) < 4e-3


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("with_residual", [False, True])
def test_autocast_gives_eagers_dtypes(device, dtype, with_residual):
    tensors = leaves(64, 72, 80, device, torch.float32)[: 4 if with_residual else 3]
    with torch.autocast(device, dtype):
        ours, theirs = (f(*tensors, activation="gelu") for f in (fused, eager))
        assert wg.gemm(tensors[0], tensors[1].T).dtype == dtype
        our_gradients = torch.autograd.grad(ours.sum(), tensors)
    assert ours.dtype == theirs.dtype == (torch.float32 if with_residual else dtype)
    for our, their in zip((ours, *our_gradients), (theirs, *torch.autograd.grad(theirs.sum(), tensors)), strict=True):
        assert our.dtype == their.dtype
        assert relative_error(our, their.double()) < 2 * torch.finfo(dtype).eps


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(device, reentrant):
    tensors = leaves(32, 24, 40, device)
    checkpoint(fused, *tensors, "gelu", use_reentrant=reentrant).sum().backward()
    plain = torch.autograd.grad(fused(*tensors, "gelu").sum(), tensors)
    assert all(torch.equal(t.grad, g) for t, g in zip(tensors, plain, strict=True))


@each_transform
def test_torch_func(device, transform):
    x, w, b, _ = leaves(5, 6, 8, device, torch.float32)
    ours, theirs = (transform(lambda x, f=f: f(x, w, b, None, "gelu"), x.detach()) for f in (fused, eager))
    torch.testing.assert_close(ours, theirs)


def test_dual_tensors(device):
    x, w, b, _ = layer(5, 6, 8, device)
    with forward_ad.dual_level():
        tangent = forward_ad.unpack_dual(wg.linear(forward_ad.make_dual(x, x), w, b)).tangent
    torch.testing.assert_close(tangent, F.linear(x, w))


def test_inference_mode(device):
    tensors = leaves(5, 6, 8, device)
    with torch.inference_mode():
        y = fused(*tensors, "gelu")
    assert y.is_inference()
    assert torch.equal(y, fused(*tensors, "gelu"))
