"""`add_rms_norm` and `add_layer_norm`."""

import functools

import pytest
import torch
from support.layer import assert_near, assert_same_function, norm, results_and_gradients
from support.oracle import HALVES, among_nans, each_transform, gpu_kernels, profiled, randn

import warpgemm as wg


def ours(x, residual=None, weight=None, bias=None, *, centered=False, eps=1e-6, **options):
    if centered:
        return wg.add_layer_norm(x, residual, weight, bias, eps=eps, **options)
    return wg.add_rms_norm(x, residual, weight, eps=eps, **options)


def exact(x, residual=None, out_dtype=None, **options):
    return norm(x, residual, **options)


def operands(rows, columns, device, dtype, names=("residual", "weight", "bias"), parameter_dtype=None):
    tensors = {
        name: randn(*rows, columns, device=device, dtype=dtype) for name in ("x", *names) if name in ("x", "residual")
    }
    return tensors | {
        name: randn(columns, device=device, dtype=parameter_dtype or dtype) for name in names if name != "residual"
    }


each_norm = pytest.mark.parametrize(
    ("centered", "names"),
    [
        (False, ("weight",)),
        (False, ("residual",)),
        (True, ()),
        (True, ("bias",)),
        (True, ("residual", "weight", "bias")),
    ],
    ids=str,
)


@each_norm
@pytest.mark.parametrize("columns", [8, 24, 100, 128, 768, 1160, 2560, 5120, 8192, 8200])
def test_results_and_gradients_at_any_width(device, columns, centered, names):
    for rows in [(), (3, 7), (2500,) if device == "cuda" else (40,)]:
        assert_same_function(ours, exact, operands(rows, columns, device, torch.bfloat16, names), centered=centered)


@pytest.mark.parametrize("centered", [False, True])
@pytest.mark.parametrize("half", HALVES)
@pytest.mark.parametrize("wide", ["", "x", "weight", "y", "x weight", "weight y", "x weight y"])
def test_float32_may_stand_anywhere(device, half, wide, centered):
    own, of_parameters, out_dtype = (torch.float32 if name in wide.split() else half for name in ("x", "weight", "y"))
    tensors = operands((300,), 512, device, own, ("residual", "weight", "bias")[: 2 + centered], of_parameters)
    options = {"centered": centered, "out_dtype": out_dtype, "weight_offset": 1.0}
    assert_same_function(ours, exact, tensors, torch.float32 if wide == "x weight y" else half, **options)
    assert [result.dtype for result in ours(**tensors, **options)] == [out_dtype, own]


@pytest.mark.parametrize("centered", [False, True])
def test_weights_of_zero_and_float16_values_near_their_limit(device, centered):
    tensors = operands((64,), 1024, device, torch.float16, ("weight",))
    tensors["x"] = tensors["x"].clamp(-4, 4) * 500 + 30000
    tensors["weight"][::3] = 0
    assert_same_function(ours, exact, tensors, centered=centered)


@pytest.mark.parametrize("layout", [{}, {"offset": 1}, {"transposed": True}], ids=str)
def test_any_strides(device, layout):
    tensors = operands((5, 33), 256, device, torch.bfloat16)
    moved = {
        name: among_nans(tensor, **(layout if tensor.dim() > 1 else {"offset": 1})) for name, tensor in tensors.items()
    }
    want = results_and_gradients(ours, tensors, centered=True)
    torch.testing.assert_close(results_and_gradients(ours, moved, centered=True), want, rtol=0.01, atol=1e-3)


def test_a_row_gets_the_same_bits_in_any_batch_and_keeps_its_nan_to_itself(device):
    tensors = operands((700,), 2048, device, torch.bfloat16, ("weight",))
    tensors["x"][1, 5] = torch.nan
    whole = ours(**tensors)[0]
    assert whole.isnan().any(-1).nonzero().tolist() == [[1]]
    assert torch.equal(ours(tensors["x"][600:601], weight=tensors["weight"])[0], whole[600:601])


def test_a_residual_broadcasts_and_promotes(device):
    x, residual = randn(6, 64, device=device), torch.randn(64, device=device)
    y, total = wg.add_rms_norm(x, residual)
    assert torch.equal(total, x + residual)
    assert_near("y", y, norm(total.double(), None)[0], 2, torch.float32)


@pytest.mark.parametrize("shape", [(0, 16), (4, 0)])
def test_no_elements(device, shape):
    x, weight = (torch.ones(size, device=device, requires_grad=True) for size in (shape, shape[1:]))
    wg.add_layer_norm(x, None, weight)[0].sum().backward()
    assert x.grad.shape == shape
    assert not weight.grad.any()


@each_norm
def test_first_and_second_derivatives(centered, names):
    tensors = operands((2, 3), 8, "cpu", torch.float64, names)

    def function(*values):
        y, total = ours(**dict(zip(tensors, values, strict=True)), centered=centered, weight_offset=1.0)
        return y * total

    inputs = [tensor.requires_grad_() for tensor in tensors.values()]
    assert torch.autograd.gradcheck(function, inputs, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(function, inputs)


@each_transform
def test_torch_func(device, transform):
    x, weight = torch.randn(3, 8, device=device), torch.randn(8, device=device)
    got, want = (transform(lambda x, f=f: f(x, weight=weight)[0].sin(), x) for f in (ours, exact))
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("names", [("weight",), ("residual", "weight", "bias")], ids=str)
def test_it_compiles(device, names):
    tensors = operands((4, 9), 64, device, torch.bfloat16, names)
    compiled = torch.compile(ours, backend="aot_eager", fullgraph=True, dynamic=True)
    results = (results_and_gradients(f, tensors, centered=True) for f in (compiled, ours))
    torch.testing.assert_close(*results, rtol=0.02, atol=0.02)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"weight": torch.ones(7)}, ValueError, r"weight has shape \[7\], but must have \[8\]"),
        ({"eps": -1.0}, ValueError, "eps is -1"),
        ({"out_dtype": torch.int32}, TypeError, "out_dtype is torch.int32"),
        ({"x": torch.tensor(1.0)}, ValueError, "x must have at least one dimension"),
        ({"residual": torch.ones(3, 8)}, ValueError, r"residual has shape \[3, 8\]"),
    ],
)
def test_an_error_names_the_argument(arguments, error, message):
    with pytest.raises(error, match=f"add_rms_norm: {message}"):
        wg.add_rms_norm(**{"x": torch.ones(2, 8), "residual": None, **arguments})


@pytest.mark.gpu
def test_the_gradient_that_goes_round_the_norm_is_added_in_its_kernel():
    tensors = operands((512,), 1024, "cuda", torch.bfloat16, ("weight",))
    x, weight = (tensor.requires_grad_() for tensor in tensors.values())
    incoming = [torch.randn_like(x)] * 2
    with profiled() as events:
        torch.autograd.grad(wg.add_rms_norm(x, None, weight), (x, weight), incoming)
    assert ["warpgemm" in name for name in gpu_kernels(events)] == [True] * 3  # the last adds up the weight's gradient
    run = functools.partial(results_and_gradients, ours, tensors)
    torch.testing.assert_close(run(), run(), rtol=0, atol=0)
