"""The norms and attention's input layers in plain PyTorch, and a way to hold ours to them."""

import torch
import torch.nn.functional as F

import warpgemm as wg
from support.kernel_runner import forced
from support.oracle import among_nans, randn

KINDS = ("qkv",)


def norm(x, residual, weight=None, bias=None, *, centered=False, eps=1e-6, weight_offset=0.0):
    total = x if residual is None else x + residual
    rows = total - total.mean(-1, keepdim=True) if centered else total
    y = rows * (rows.square().mean(-1, keepdim=True) + eps).rsqrt()
    y = y if weight is None else y * (weight_offset + weight)
    return (y if bias is None else y + bias), total


def rotated(heads, cos, sin, interleaved=False):
    first, rest = heads[..., : cos.shape[-1]], heads[..., cos.shape[-1] :]
    a, b = (first[..., 0::2], first[..., 1::2]) if interleaved else first.chunk(2, -1)
    turned = torch.stack((-b, a), -1).flatten(-2) if interleaved else torch.cat((-b, a), -1)
    return torch.cat((first * cos[..., None, :] + turned * sin[..., None, :], rest), -1)


def qkv(x, head_dim=None, cos=None, sin=None, interleaved=False, eps=1e-6, weight_offset=0.0, **parameters):
    results = []
    for name in "qkv":
        y = F.linear(x, parameters[f"{name}_weight"], parameters.get(f"{name}_bias"))
        y = y if head_dim is None else y.unflatten(-1, (-1, head_dim))
        if (weight := parameters.get(f"{name}_norm_weight")) is not None:
            y = norm(y, None, weight, eps=eps, weight_offset=weight_offset)[0]
        results.append(y if cos is None or name == "v" else rotated(y, cos, sin, interleaved))
    return tuple(results)


def qkv_tensors(tokens, heads, head_dim, width, device, dtype, biases="", norms=False, angles=None):
    """`angles` is the shape of cos and sin. Their two halves differ, as the formula allows."""
    shapes = {f"{name}_weight": (count * head_dim, width) for name, count in zip("qkv", heads, strict=True)}
    shapes |= {f"{name}_bias": shapes[f"{name}_weight"][:1] for name in biases}
    shapes |= dict.fromkeys(["q_norm_weight", "k_norm_weight"] * norms, (head_dim,))
    shapes |= dict.fromkeys(["cos", "sin"] * bool(angles), angles)
    return {
        name: randn(*shape, device=device, dtype=dtype, scale=width**-0.5 if name[1:] == "_weight" else 1)
        for name, shape in {"x": (*tokens, width), **shapes}.items()
    }


def results_and_gradients(function, tensors, dtype=None, **options):
    """Each result gets its own fixed gradient, whatever the dtype."""
    leaves = {
        name: tensor.detach().to(dtype or tensor.dtype).requires_grad_(name not in ("cos", "sin"))
        for name, tensor in tensors.items()
    }
    results = function(**leaves, **options)
    generator = torch.Generator().manual_seed(1)
    incoming = [torch.randint(-8, 9, result.shape, generator=generator).to(result) / 8 for result in results]
    trained = {name: leaf for name, leaf in leaves.items() if leaf.requires_grad}
    gradients = torch.autograd.grad(results, list(trained.values()), incoming)
    return {
        **{f"result {i}": result.detach() for i, result in enumerate(results)},
        **dict(zip(trained, gradients, strict=True)),
    }


def assert_near(name, actual, exact, roundings, dtype):
    """Element by element: each may be off by a few roundings of itself, or of a typical element."""
    assert actual.shape == exact.shape, name
    bound = roundings * max(torch.finfo(dtype).eps, 2e-6) * (exact.abs() + exact.square().mean().sqrt())
    wrong = ~((actual.double() - exact).abs() <= bound)
    assert not wrong.any(), f"{name}: {int(wrong.sum())} of {wrong.numel()} wrong, from {wrong.nonzero()[0].tolist()}"


def assert_same_function(ours, exact, tensors, dtype=None, roundings=4, **options):
    dtype = dtype or tensors["x"].dtype
    got, want = (
        results_and_gradients(ours, tensors, **options),
        results_and_gradients(exact, tensors, torch.float64, **options),
    )
    for name, value in want.items():
        assert_near(name, got[name], value, roundings, dtype)


def check_kernel(index, dtype, split=1):
    """Ragged rows, layers that end inside a tile, and both sizes of head."""
    for head_dim, heads, tokens in [(64, (5, 3, 1), (3, 199)), (128, (3, 1, 2), (5, 1))]:
        tensors = qkv_tensors(tokens, heads, head_dim, 1016, "cuda", dtype, "qkv", True, (*tokens, head_dim))
        tensors = {name: among_nans(tensor) if tensor.dim() < 3 else tensor for name, tensor in tensors.items()}
        with forced(index, cluster_splits=split):
            results = wg.qkv_linear(**tensors, head_dim=head_dim, weight_offset=1.0)
        exact = qkv(**{name: tensor.double() for name, tensor in tensors.items()}, head_dim=head_dim, weight_offset=1.0)
        for name, result, want in zip("qkv", results, exact, strict=True):
            assert_near(name, result, want, 0.6, dtype)
