"""The values of `linear`."""

import math

import pytest
import torch
import torch.nn.functional as F
from support.oracle import ACTIVATIONS, HALVES, assert_linear, eager, layer, randn, relative_error

import warpgemm as wg
from warpgemm import _C


def test_every_activation_has_a_reference():
    assert (None, *_C._ACTIVATIONS) == tuple(ACTIVATIONS)


@pytest.mark.parametrize("dtype", [*HALVES, torch.float32, torch.float64])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_matches_float64(device, dtype, activation):
    x, w, b, r = layer((3, 45), 200, 136, device, dtype)
    y = wg.linear(x, w, b, activation=activation, residual=r)
    assert y.dtype == dtype
    assert y.is_contiguous()
    assert_linear(y, x, w, b, r, activation)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_error_is_no_larger_than_eager_pytorchs(device, dtype, activation):
    x, w, b, _ = layer(256, 384, 512, device, dtype)
    exact = eager(x.double(), w.double(), b.double(), activation=activation)
    ours = relative_error(wg.linear(x, w, b, activation=activation), exact)
    assert ours <= 1.1 * relative_error(eager(x, w, b, activation=activation), exact)


@pytest.mark.ampere
def test_the_op_does_all_that_the_wrapper_does(device):
    x, w, b, r = layer(20, 24, 32, device)
    direct = torch.ops.warpgemm.linear(x, w, b, activation="gelu", residual=r, op_class=wg.OpClass.TensorOp)
    assert torch.equal(direct, wg.linear(x, w, b, activation="gelu", residual=r))


@pytest.mark.parametrize("dtype", HALVES)
def test_fp32_output_is_not_rounded_on_the_way(device, dtype):
    x, w, b, _ = layer(70, 72, 256, device, dtype)
    y = wg.linear(x, w, b, out_dtype=torch.float32)
    assert y.dtype == torch.float32
    assert_linear(y, x, w, b)


@pytest.mark.parametrize("dtype", [*HALVES, torch.float32])
@pytest.mark.parametrize("residual_dtype", [*HALVES, torch.float32])
@pytest.mark.parametrize("shape", [(2, 9, 24), (9, 24), (2, 1, 24), (9, 1), ()])
def test_the_residual_broadcasts_and_promotes_as_in_eager(device, dtype, residual_dtype, shape):
    x, w, b, _ = layer((2, 9), 24, 40, device, dtype)
    r = randn(*shape, device=device, dtype=residual_dtype)
    y = wg.linear(x, w, b, residual=r)
    assert y.dtype == eager(x, w, b, r).dtype
    assert_linear(y, x, w, b, r.to(y.dtype))


@pytest.mark.parametrize("shape", [(), (1,), (1, 24), (9, 24), (9, 1)])
def test_takes_any_bias_that_f_linear_takes(device, shape):
    x, w, _, _ = layer(9, 24, 40, device)
    b = randn(*shape, device=device)
    assert_linear(wg.linear(x, w, b, activation="relu"), x, w, b, activation="relu")


@pytest.mark.parametrize("leading", [(), (5,), (2, 5)])
def test_a_vector_weight_drops_the_last_dimension(device, leading):
    x, w, _, r = layer(leading, 1, 40, device)
    y = wg.linear(x, w[0], residual=r[..., 0])
    assert y.shape == F.linear(x, w[0]).shape
    assert_linear(y, x, w[0], residual=r[..., 0])


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("columns", [8, 7])
def test_nan_infinities_and_large_values_pass_as_in_pytorch(device, activation, columns):
    b = torch.tensor([math.nan, math.inf, -math.inf, 1e4, -1e4, 0, 1e30, -1e30][:columns], device=device).bfloat16()
    x, w = b.new_zeros(3, 8), b.new_zeros(columns, 8)
    expected = ACTIVATIONS[activation](b.float().expand(3, -1).contiguous()).bfloat16()
    torch.testing.assert_close(wg.linear(x, w, b, activation=activation), expected, equal_nan=True, rtol=0, atol=0)


def test_fp16_sums_may_pass_the_largest_value_and_come_back(device):
    x = torch.full((4, 512), 100.0, device=device, dtype=torch.float16)
    w = torch.cat([x[:, :256], -x[:, :256]], dim=1)
    assert torch.equal(wg.linear(x, w, x.new_ones(4), activation="relu"), x.new_ones(4, 4))


def test_complex_dtypes_go_through_aten(device):
    x, w = (torch.randn(n, 8, dtype=torch.complex64, device=device, requires_grad=True) for n in (5, 6))
    ours, theirs = (torch.autograd.grad(f(x, w).abs().sum(), (x, w)) for f in (wg.linear, F.linear))
    torch.testing.assert_close(ours, theirs)
    assert wg.explain(x, w).instruction == "ATen"


def test_meta_tensors_give_the_shape_and_dtype():
    x, w, b, r = layer((3, 5), 24, 40, "meta")
    y = wg.linear(x, w, b, activation="gelu", residual=r.float())
    assert (y.shape, y.dtype, y.device.type) == ((3, 5, 24), torch.float32, "meta")


def test_a_jagged_tensor_works_forward_and_backward(device):
    _, w, b, _ = (t.requires_grad_() for t in layer(1, 24, 16, device, torch.float32))
    rows = [torch.randn(n, 16, device=device) for n in (3, 5)]
    x = torch.nested.nested_tensor(rows, layout=torch.jagged)
    ours, theirs = wg.linear(x, w, b, activation="gelu").values(), eager(torch.cat(rows), w, b, activation="gelu")
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), (w, b)) for y in (ours, theirs)))


def test_a_subclass_gets_its_own_f_linear():
    class Doubling(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            with torch._C.DisableTorchFunctionSubclass():
                return function(*args, **(kwargs or {})) * (2 if function is F.linear else 1)

    x, w, b, r = layer(4, 6, 8, "cpu", torch.float32)
    y = wg.linear(x, w.as_subclass(Doubling), b, activation="tanh", residual=r)
    torch.testing.assert_close(y, torch.tanh(2 * F.linear(x, w, b)) + r)
    with pytest.raises(TypeError, match=r"out_dtype is torch\.int8"):
        wg.linear(x, w.as_subclass(Doubling), out_dtype=torch.int8)
    assert "subclass" in wg.explain(x, w.as_subclass(Doubling)).reason
