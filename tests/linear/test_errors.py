"""Bad arguments raise errors that name them, and leave the device usable."""

import pytest
import torch
from support.oracle import assert_linear, layer, randn

import warpgemm as wg

LINEAR_FAULTS = [
    ("x", lambda x: x[:, :7], ValueError, r"x \[5, 7\] has 7 features, but weight \[6, 8\] expects 8"),
    ("x", lambda x: x[0, 0], ValueError, "x must have at least one dimension"),
    ("x", lambda x: x.long(), TypeError, "x is torch.int64"),
    ("x", lambda x: x.to(torch.float8_e4m3fn), TypeError, "x is torch.float8_e4m3fn"),
    ("x", lambda x: x.tolist(), RuntimeError, "'x'"),
    ("weight", lambda w: w[None], ValueError, r"weight has shape \[1, 6, 8\]"),
    ("weight", lambda w: w.half(), TypeError, "weight is torch.float16, but must have the dtype of x, torch.bfloat16"),
    ("weight", lambda w: w.to("meta"), RuntimeError, "weight is on device meta"),
    ("bias", lambda b: b[:5], ValueError, r"bias has shape \[5\]"),
    ("bias", lambda b: b.expand(4, 6), ValueError, r"bias has shape \[4, 6\]"),
    ("bias", lambda b: b.float(), TypeError, "bias is torch.float32"),
    ("bias", lambda b: b.to("meta"), RuntimeError, "bias is on device meta"),
    ("residual", lambda r: r[:4], ValueError, r"residual has shape \[4, 6\], which does not broadcast"),
    ("residual", lambda r: r.expand(2, 5, 6), ValueError, r"residual has shape \[2, 5, 6\]"),
    ("residual", lambda r: r.int(), TypeError, "residual is torch.int32"),
    ("residual", lambda r: r.double(), TypeError, "residual is torch.float64"),
    ("activation", lambda _: "GELU", ValueError, "activation 'GELU' is unknown; use None or one of relu, relu2, gelu"),
    ("activation", lambda _: "none", ValueError, "activation 'none' is unknown"),
    ("activation", lambda _: torch.nn.ELU(), ValueError, "activation ELU.* is unknown"),
    ("out_dtype", lambda _: torch.float16, TypeError, "out_dtype is torch.float16"),
    ("op_class", lambda _: 9, ValueError, "op_class 9 is unknown"),
    ("op_class", lambda _: "Simt", RuntimeError, "'op_class'"),
    ("op_class", lambda _: wg.OpClass.SparseTensorOp, ValueError, "op_class SparseTensorOp .* use TensorOp"),
]


@pytest.mark.parametrize(("name", "spoil", "error", "message"), LINEAR_FAULTS)
def test_linear_names_the_argument(device, name, spoil, error, message):
    good = dict(zip(["x", "weight", "bias", "residual"], layer(5, 6, 8, device), strict=True))
    with pytest.raises(error, match=message):
        wg.linear(**{**good, name: spoil(good.get(name))})
    assert_linear(wg.linear(**good), **good)


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({"b": (2, 7, 6)}, r"a \[2, 5, 8\] has 8 columns, but b \[2, 7, 6\] has 7 rows"),
        ({"b": (3, 8, 6)}, r"batch dimensions of a, \[2\], and of b, \[3\]"),
        ({"b": ()}, "b must have at least one dimension"),
        ({"c": (5, 7)}, r"c has shape \[5, 7\]"),
        ({"bias": (5, 6)}, r"bias has shape \[5, 6\]"),
    ],
)
def test_gemm_names_the_argument(device, shapes, message):
    shapes = {"a": (2, 5, 8), "b": (2, 8, 6), **shapes}
    with pytest.raises(ValueError, match=message):
        wg.gemm(**{name: randn(*shape, device=device) for name, shape in shapes.items()})


@pytest.mark.parametrize("alpha", [1j, torch.tensor(2.0, requires_grad=True), "2"])
def test_alpha_must_be_a_real_number(alpha):
    with pytest.raises((TypeError, RuntimeError), match="alpha"):
        wg.gemm(torch.ones(2, 2), torch.ones(2, 2), alpha=alpha)


def test_private_ops_check_their_arguments_too(device):
    x, w, b, r = layer(5, 6, 8, device)
    ops, bfloat16 = torch.ops.warpgemm, 15
    with pytest.raises(ValueError, match="has 8 features"):
        ops._gemm(x, r, None, b, None, 1.0, 1.0, 0, bfloat16, -1, -1)
    with pytest.raises(ValueError, match="activation code 99"):
        ops._gemm_saving(x, w, None, b, None, 1.0, 1.0, 99, bfloat16, -1, -1)
    with pytest.raises(ValueError, match="preactivation has shape"):
        ops._epilogue_backward(r, x, 1, bfloat16, True, True)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["weight", "bias", "residual"])
def test_a_tensor_left_on_the_cpu_is_named(name):
    tensors = dict(zip(["x", "weight", "bias", "residual"], layer(5, 6, 8, "cuda"), strict=True))
    with pytest.raises(RuntimeError, match=f"{name} is on device cpu, but x is on cuda:0"):
        wg.linear(**{**tensors, name: tensors[name].cpu()})


@pytest.mark.gpu
def test_a_forced_class_that_cannot_run_names_those_that_can():
    x, w, _, _ = layer(5, 6, 8, "cuda")
    with (
        wg.use_arch(wg.Arch.Sm70),
        pytest.raises(ValueError, match=r"op_class TensorOp for arch Sm70 .* These can: Simt"),
    ):
        wg.linear(x, w, op_class=wg.OpClass.TensorOp)
