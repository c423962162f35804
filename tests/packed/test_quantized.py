"""`quantize_rows`, `scaled_linear`, and how a `QuantizedLinear` gets its numbers."""

import pytest
import torch
from support.oracle import HALVES, among_nans, assert_within, gpu_kernels, layer, profiled, randn, relative_error
from support.packed import QUANTIZED, exact_weight, expect_layer, expect_scaled, packed_layer
from torch import nn

import warpgemm as wg

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
LARGEST = {torch.int8: 127, E4M3: 448, E5M2: 57344}


def bits(tensor):
    return tensor.view(torch.uint8).cpu()


@pytest.mark.parametrize("narrow", LARGEST)
@pytest.mark.parametrize("dtype", [*HALVES, torch.float32, torch.float64])
def test_each_row_is_divided_by_its_own_scale_and_rounded_to_nearest(device, dtype, narrow):
    for shape in [(1, 1), (7,), (5, 131), (2, 33, 1024), (3, 1025), (9, 14336)]:
        x = randn(*shape, device=device, dtype=dtype) * randn(*shape[:-1], 1, device=device, dtype=dtype).exp()
        scale = x.cpu().float().abs().amax(-1, keepdim=True) / LARGEST[narrow]
        scaled = x.cpu().float() / scale
        for view in (x, among_nans(x, offset=1), among_nans(x, transposed=x.dim() > 1)):
            values, scales = wg.quantize_rows(view, narrow)
            assert torch.equal(scales.cpu(), scale)
            assert torch.equal(bits(values), bits((scaled.round() if narrow == torch.int8 else scaled).to(narrow)))
    for shape in [(0, 8), (3, 0)]:
        values, scales = wg.quantize_rows(torch.ones(shape, device=device, dtype=dtype), narrow)
        assert (values.shape, scales.shape) == (shape, (shape[0], 1))
        assert scales.isfinite().all()


@pytest.mark.gpu
def test_quantizing_is_one_kernel():
    x = randn(64, 4096, device="cuda")
    with profiled() as events:
        wg.quantize_rows(x, E4M3)
    assert len(gpu_kernels(events)) == 1


@pytest.mark.parametrize("scheme", QUANTIZED)
def test_zeros_and_outliers_stay_finite_and_nan_stays_in_its_row(device, scheme):
    dense = nn.Linear(300, 40, bias=False, device=device, dtype=torch.bfloat16).requires_grad_(False)
    dense.weight[3], dense.weight[4, :128], dense.weight[5, 7], dense.weight[6] = 0, 0, 1e6, 1e-39
    x = randn(6, 300, device=device)
    x[0], x[1, 5], x[2], x[4, 9], x[5, 9] = 0, 1e20, 1e-39, torch.nan, torch.inf
    y = wg.QuantizedLinear.from_linear(dense, scheme)(x)
    assert y[:4].isfinite().all()
    assert not y[0].any()
    assert not y[:4, 3].any()
    assert not y[4:].isfinite().any()


@pytest.mark.parametrize("out_dtype", [*HALVES, torch.float32])
@pytest.mark.parametrize("narrow", LARGEST)
def test_scaled_linear_at_any_size(device, narrow, out_dtype):
    for size in [
        (1, 1, 1),
        (1, 768, 300),
        ((2, 35), 131, 77),
        ((), 8, 64),
        (300, 520, 264),
        (0, 5, 8),
        (5, 0, 8),
        (5, 8, 0),
    ]:
        x, weight, bias, residual = layer(*size, device, out_dtype)
        (a, a_scale), (b, b_scale) = (
            wg.quantize_rows(x, narrow),
            wg.quantize_rows(weight, E4M3 if narrow == E5M2 else narrow),
        )
        single = torch.tensor([0.5 / LARGEST[narrow]], device=device)
        for scales in ((a_scale, b_scale), (single, b_scale), (a_scale, 2**-10)):
            y = wg.scaled_linear(a, b, *scales, bias, out_dtype=out_dtype, activation="silu", residual=residual)
            exact = a.double() * scales[0], b.double() * scales[1]
            assert y.dtype == out_dtype
            assert_within(
                y, expect_scaled(*exact, narrow != torch.int8, bias=bias, residual=residual, activation="silu")
            )


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.parametrize("arch", [wg.Arch.Sm90, wg.Arch.Sm89])
@pytest.mark.parametrize("rows", [16, 2048])
@pytest.mark.parametrize("mean", [0, 1], ids=["signed", "positive"])
def test_fp8_sums_are_as_accurate_as_pytorchs_without_fast_accumulation(arch, rows, mean):
    a, b = ((torch.randn(count, 16384, device="cuda") + mean).to(E4M3) for count in (rows, 1024))
    one, exact = torch.ones((), device="cuda"), a.double() @ b.double().T
    with wg.use_arch(arch):
        ours = relative_error(wg.scaled_linear(a, b, one, one, out_dtype=torch.float32), exact)
    slow, fast = (
        relative_error(torch._scaled_mm(a, b.T, one, one, out_dtype=torch.float32, use_fast_accum=flag), exact)
        for flag in (False, True)
    )
    assert ours <= 1.05 * slow < fast


def test_scaled_linear_passes_gradients_to_its_scales_and_addends(device):
    x, weight, bias, residual = layer(20, 24, 40, device, torch.float32)
    (a, a_scale), (b, b_scale) = wg.quantize_rows(x, torch.int8), wg.quantize_rows(weight, torch.int8)
    for trained in ([bias, residual], [a_scale, b_scale, bias, residual]):
        trained = [tensor.requires_grad_() for tensor in trained]
        ours = wg.scaled_linear(
            a, b, a_scale, b_scale, bias, out_dtype=torch.float32, activation="tanh", residual=residual
        )
        theirs = ((a * a_scale) @ (b * b_scale).T + bias).tanh() + residual
        torch.testing.assert_close(
            *(torch.autograd.grad(y.square().sum(), trained) for y in (ours, theirs)), rtol=1e-3, atol=1e-3
        )


@pytest.mark.parametrize(
    ("scheme", "group", "error", "size"),
    [
        ("fp8", 128, 0.03, 8.04),
        ("int8", 128, 0.01, 8.04),
        ("int8_weight", 128, 0.01, 8.04),
        ("fp8_block", 128, 0.03, 8.003),
        ("int8_grouped_weight", 64, 0.007, 8.5),
        ("int4_weight", 128, 0.098, 4.25),  # where each group's range, cut into 15 steps, gives 0.101
        ("int4_weight", 32, 0.078, 5),  # and 0.081
    ],
)
def test_a_scheme_has_its_error_and_its_size_on_every_device(device, scheme, group, error, size):
    dense = nn.Linear(1024, 200, device=device, dtype=torch.bfloat16)
    nn.init.normal_(dense.weight)
    ours = wg.QuantizedLinear.from_linear(dense, scheme, group_size=group)
    assert error / 2 < relative_error(ours.dequantize(), dense.weight) < error
    assert size - 0.01 < ours.weight.nbytes * 8 / dense.weight.numel() <= size
    on_cpu = wg.QuantizedLinear.from_linear(dense.cpu(), scheme, group_size=group)
    if scheme == "int4_weight":  # whose search adds floats, so a near tie may fall either way
        assert (ours.dequantize().cpu() != on_cpu.dequantize()).float().mean() < 0.01
    else:
        torch.testing.assert_close(ours.state_dict(), on_cpu.state_dict(), rtol=0, atol=0, check_device=False)
        assert torch.equal(ours.dequantize().cpu(), on_cpu.dequantize())


@pytest.mark.parametrize("group", [32, 64, 128])
@pytest.mark.parametrize("lowest", [0, -8], ids=["unsigned", "signed"])
def test_another_tools_int4_is_taken_as_it_is(device, group, lowest):
    groups = -(-300 // group)
    numbers, zero_points = (torch.randint(lowest, lowest + 16, (9, count), device=device) for count in (300, groups))
    scales = randn(9, groups, device=device, dtype=torch.half)
    ours = wg.QuantizedLinear.from_quantized(numbers, scales, "int4_weight", zero_point=zero_points, group_size=group)
    of_columns = torch.arange(300) // group
    assert torch.equal(ours.dequantize(), (numbers - zero_points[:, of_columns]).half() * scales[:, of_columns])
    x = randn(5, 300, device=device, dtype=torch.half)
    assert_within(ours(x), expect_layer(ours, x))


@pytest.mark.parametrize("scheme", ["fp8", "int8", "int8_weight"])
def test_another_tools_8_bits_are_taken_as_they_are(device, scheme):
    numbers = torch.randint(-128, 128, (9, 50), device=device).to(E4M3 if scheme == "fp8" else torch.int16)
    for scale in (torch.rand(9, 1, device=device), torch.rand(9, device=device), 0.25):
        ours = wg.QuantizedLinear.from_quantized(numbers, scale, scheme, bias=torch.ones(9).bfloat16())
        assert ours.weight.dtype == torch.bfloat16
        assert torch.equal(exact_weight(ours), numbers.double() * torch.as_tensor(scale, device=device).view(-1, 1))


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.parametrize(
    ("scheme", "first", "before"),
    [
        ("fp8", "Sm89", "Sm86"),
        ("int8", "Sm75", "Sm72"),
        ("int8_weight", "Sm80", "Sm75"),
        ("int4_weight", "Sm80", "Sm75"),
    ],
)
def test_each_scheme_starts_at_its_architecture_and_never_unpacks_to_memory(scheme, first, before):
    ours = packed_layer(scheme, 1024, 2048, "cuda")
    for arch, instruction in ((wg.Arch[first], "mma.sync"), (wg.Arch.Sm90, "wgmma")):
        for x in (randn(rows, 2048, device="cuda") for rows in (1, 64, 2000)):
            with wg.use_arch(arch), torch.no_grad():
                assert wg.explain(x, ours.weight).instruction == instruction
                with profiled() as events:
                    y = ours(x)
            assert len(gpu_kernels(events)) == (1 if scheme.endswith("weight") else 2)
            assert_within(y, expect_layer(ours, x))
    with wg.use_arch(wg.Arch[before]), pytest.raises(ValueError, match="These can: TensorOp"):
        ours(x)


def scaled(x, w, x_scale=1.0, weight_scale=1.0, out_dtype=torch.half):
    return wg.scaled_linear(x, w, x_scale, weight_scale, out_dtype=out_dtype)


def with_nan(device):
    dense = nn.Linear(8, 4, device=device).requires_grad_(False)
    dense.weight[2, 5] = torch.nan
    return dense


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x, w: scaled(x.half(), w), TypeError, "x is torch.float16 and weight is torch.int8"),
        (lambda x, w: scaled(x.to(E4M3), w), TypeError, "both must be int8"),
        (lambda x, w: scaled(x.to(E4M3), w.to(E5M2)), TypeError, "weight is torch.float8_e5m2"),
        (lambda x, w: scaled(x[:, :7], w), ValueError, "has 7 features, but weight expects 40"),
        (lambda x, w: scaled(x, w, x[:, 0].float()), ValueError, r"x_scale has shape \[4\], .* \[4, 1\]"),
        (lambda x, w: scaled(x, w, 1.0, w[:, :1].half()), TypeError, "weight_scale is torch.float16"),
        (lambda x, w: scaled(x, w, torch.ones(1, device="meta")), RuntimeError, "x_scale is on device meta"),
        (lambda x, w: scaled(x, w, out_dtype=torch.int32), TypeError, "out_dtype is torch.int32"),
        (lambda x, w: scaled(*[x[:1, :1].expand(1, 2**17)] * 2), ValueError, "more than 131071 could overflow"),
        (lambda x, w: wg.quantize_rows(x, torch.int8), TypeError, "x is torch.int8"),
        (lambda x, w: wg.quantize_rows(x.half(), torch.uint8), TypeError, "dtype is torch.uint8"),
        (lambda x, w: wg.QuantizedLinear(4, 4, scheme="int4"), ValueError, "scheme 'int4' is unknown; use one of fp8,"),
        (lambda x, w: wg.QuantizedLinear(4, 4, scheme="int4_weight", group_size=16), ValueError, "group_size is 16"),
        (lambda x, w: wg.QuantizedLinear.from_linear(w, "int8"), TypeError, "layer must be an nn.Linear"),
        (lambda x, w: wg.QuantizedLinear.from_linear(with_nan(x.device), "int8"), ValueError, "nan at row 2, column 5"),
        (lambda x, w: wg.QuantizedLinear.from_quantized(w.half(), 1.0, "int8"), TypeError, "must be of integers"),
        (lambda x, w: wg.QuantizedLinear.from_quantized(w.int() * 200, 1.0, "int8"), ValueError, "weight is 200 at"),
        (lambda x, w: wg.QuantizedLinear.from_quantized(w, x[0], "int8"), ValueError, r"scale has shape \[40\]"),
        (lambda x, w: wg.QuantizedLinear.from_quantized(w, torch.inf, "int8"), ValueError, "scale is inf"),
        (lambda x, w: wg.QuantizedLinear.from_quantized(w, 1.0, "int8", zero_point=3), ValueError, "is symmetric"),
        (
            lambda x, w: wg.QuantizedLinear.from_quantized(w, 1.0, "int8", bias=x[0].half()),
            ValueError,
            "bias has shape",
        ),
        (lambda x, w: wg.QuantizedLinear.from_quantized(w, w[:, :2], "int4_weight"), ValueError, "does not divide"),
        (
            lambda x, w: wg.QuantizedLinear.from_quantized(w, w[:, :2], "int4_weight", group_size=64),
            ValueError,
            r"need \[6, 1\]",
        ),
        (lambda x, w: wg.QuantizedLinear.from_quantized(w * 16, w[:, :1], "int4_weight"), ValueError, "from 0 to 15"),
        (
            lambda x, w: wg.QuantizedLinear.from_quantized(w, w[:, :1], "int4_weight", zero_point=7.5),
            ValueError,
            "zero_point is 7.5",
        ),
    ],
)
def test_bad_arguments_are_named(device, call, error, message):
    with pytest.raises(error, match=message):
        call(*(torch.ones(rows, 40, device=device, dtype=torch.int8) for rows in (4, 6)))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_int4_keeps_the_largest_weights_finite(dtype):
    layer, largest = torch.nn.Linear(2, 3, dtype=dtype), torch.finfo(dtype).max
    layer.weight.data = torch.tensor([[largest, 0], [-largest, 0], [largest, -largest]], dtype=dtype)
    dense = wg.QuantizedLinear.from_linear(layer, "int4_weight").dequantize()
    torch.testing.assert_close(dense.double(), layer.weight.double(), rtol=0.14, atol=0)


def test_a_weight_beyond_float32_is_named():
    layer = torch.nn.Linear(2, 3, dtype=torch.float64)
    layer.weight.data[2, 1] = 1e60
    with pytest.raises(ValueError, match=r"weight is 1e\+60 at row 2, column 1"):
        wg.QuantizedLinear.from_linear(layer, "int8")


def test_dtype_is_the_inputs_and_not_the_weights():
    with pytest.raises(TypeError, match=r"QuantizedLinear: dtype is torch\.int8, but must be float16"):
        wg.QuantizedLinear(8, 8, bias=False, dtype=torch.int8, scheme="int8")
    with pytest.raises(TypeError, match=r"from_quantized: dtype is torch\.int8, but must be float16"):
        wg.QuantizedLinear.from_quantized(torch.ones(8, 8, dtype=torch.int8), 1.0, "int8", dtype=torch.int8)
