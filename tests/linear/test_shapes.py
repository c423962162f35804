"""Sizes, strides and alignments that break matrix libraries."""

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support.oracle import (
    ACTIVATIONS,
    among_nans,
    assert_linear,
    assert_within,
    eager,
    expect,
    gpu_kernels,
    layer,
    profiled,
    restrided,
)

import warpgemm as wg


def shifted(tensor):
    """The same values, one element into their storage."""
    return tensor.new_empty(tensor.numel() + 1)[1:].view_as(tensor).copy_(tensor)


def check_both_ways(x, w, b, r, gradient=None):
    """The output, and the gradients of the same layer without its activation."""
    assert_linear(wg.linear(x, w, b, activation="gelu", residual=r), x, w, b, r, "gelu")
    leaves = [t.detach().requires_grad_() for t in (x, w, b)]
    y = wg.linear(*leaves, residual=r)
    gradient = torch.randn_like(y) if gradient is None else gradient
    dx, dw, db = torch.autograd.grad(y, leaves, gradient)
    rows = gradient[None].flatten(0, -2)
    assert_within(dx, expect(gradient, w))
    assert_within(dw, expect(rows.T, x[None].flatten(0, -2)))
    assert_within(db, expect(rows.T, rows.new_ones(len(rows))))


@pytest.mark.parametrize("which", ["x", "weight", "bias", "residual", "gradient"])
@pytest.mark.parametrize("size", [(40, 48, 56), (1024, 768, 512)], ids=["small", "large"])
def test_a_view_one_element_into_its_storage(device, which, size):
    tensors = dict(zip(["x", "weight", "bias", "residual"], layer(*size, device), strict=True))
    tensors["gradient"] = torch.randn_like(tensors["residual"])
    tensors[which] = shifted(tensors[which])
    check_both_ways(*tensors.values())


@pytest.mark.parametrize(
    "size", [(37, 1, 64), (37, 3, 64), (37, 64, 1), (37, 64, 3), (1, 1, 1), (70, 50257, 64), (70, 64, 50257)]
)
def test_tiny_and_odd_sizes(device, size):
    check_both_ways(*layer(*size, device))


@pytest.mark.parametrize("size", [(1, 64, 64), (64, 1, 64), (64, 64, 1)])
@pytest.mark.parametrize("stride", [0, 3, 2**40 + 1])
def test_a_dimension_of_size_one_may_have_any_stride(device, size, stride):
    if device == "cpu" and stride >= 2**31:
        stride = 2**20 + 1  # the CPU's BLAS takes 32-bit strides
    check_both_ways(*(restrided(tensor, stride) for tensor in layer(*size, device)))


@pytest.mark.parametrize("leading", [(), (2, 3, 5), (2, 1, 5, 1)])
def test_any_number_of_dimensions(device, leading):
    check_both_ways(*layer(leading, 24, 40, device))


VIEWS = {
    "transposed": lambda t: t.mT.contiguous().mT,
    "rows sliced": lambda t: t.repeat_interleave(2, dim=-2)[..., ::2, :],
    "columns cut": lambda t: torch.cat([t, t], dim=-1)[..., : t.shape[-1]],
    "rows cut": lambda t: torch.cat([t, t], dim=-2)[..., : t.shape[-2], :],
    "first expanded": lambda t: t[:1].expand_as(t),
    "leading swapped": lambda t: t.transpose(0, 1).contiguous().transpose(0, 1),
}
UNALIGNED_VIEWS = {
    "columns sliced": lambda t: t.repeat_interleave(2, dim=-1)[..., ::2],
    "columns expanded": lambda t: t[..., :1].expand_as(t),
    "all expanded": lambda t: t.flatten()[0].expand_as(t),
}


@pytest.mark.parametrize("view", [*VIEWS, *UNALIGNED_VIEWS])
@pytest.mark.parametrize("leading", [(40,), (3, 5), (3, 256)])
def test_views(device, view, leading):
    make = {**VIEWS, **UNALIGNED_VIEWS}[view]
    x, w, b, r = layer(leading, 136, 264, device)
    check_both_ways(make(x), make(w), b, make(r), make(torch.randn_like(r)))


@pytest.mark.gpu
@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("leading", [(512,), (3, 256)])
@pytest.mark.ampere
def test_aligned_views_are_not_copied(view, leading):
    x, w, b, r = layer(leading, 256, 512, "cuda")
    x, w, r = map(VIEWS[view], (x, w, r))
    with profiled() as events:
        wg.linear(x, w, b, activation="gelu", residual=r)
    (kernel,) = gpu_kernels(events)
    assert "warpgemm::mainloop::" in kernel


@pytest.mark.parametrize("size", [(0, 8, 16), (5, 0, 16), (5, 8, 0), (0, 0, 0), ((3, 0), 8, 16), (300, 520, 0)])
@pytest.mark.parametrize("activation", [None, "gelu"])
def test_empty_sizes(device, size, activation):
    x, w, b, r = leaves = [t.requires_grad_() for t in layer(*size, device)]
    torch.full((2**20,), torch.nan, device=device)  # leaves NaN for the allocator to hand out
    y = wg.linear(x, w, b, activation=activation, residual=r)
    assert_linear(y, x, w, b, r, activation)
    ours, theirs = (torch.autograd.grad(out.sum(), leaves) for out in (y, eager(x, w, b, r, activation)))
    torch.testing.assert_close(ours, theirs)


@settings(
    max_examples=150, deadline=None, derandomize=True, suppress_health_check=[HealthCheck.function_scoped_fixture]
)
@given(
    size=st.tuples(*[st.integers(1, 300)] * 3),
    places=st.lists(st.tuples(st.booleans(), st.sampled_from([0, 0, 1, 4])), min_size=4, max_size=4),
    activation=st.sampled_from(list(ACTIVATIONS)),
    dtype=st.sampled_from([torch.float16, torch.bfloat16]),
)
def test_nan_past_a_ragged_edge_never_reaches_the_output(device, size, places, activation, dtype):
    x, w, b, r = (
        among_nans(t, transposed=transposed and t.dim() > 1, offset=offset)
        for t, (transposed, offset) in zip(layer(*size, device, dtype), places, strict=True)
    )
    assert_linear(wg.linear(x, w, b, activation=activation, residual=r), x, w, b, r, activation)
