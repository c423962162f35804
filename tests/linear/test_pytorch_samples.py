"""Our ops on PyTorch's own sample inputs, which take seconds to import, so each test does that itself.

PyTorch has no error inputs for these ops.
"""

import pytest
import torch
from support.oracle import assert_within, expect

import warpgemm as wg

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
CLASSES = [None, wg.OpClass.Simt, wg.OpClass.WmmaTensorOp, wg.OpClass.TensorOp]


def as_gemm(name, first, *args, **kwargs):
    """The operands and the epilogue of that op's arguments."""
    if name in ("addmm", "baddbmm"):
        return *args, {"c": first, **kwargs}
    if name == "nn.functional.linear":
        return first, args[0].t(), {"bias": args[1] if len(args) > 1 else None}
    return first, args[0], {}


def ours(name, sample, op_class=None):
    if name == "nn.functional.linear":
        return wg.linear(sample.input, *sample.args, op_class=op_class)
    a, b, epilogue = as_gemm(name, sample.input, *sample.args, **sample.kwargs)
    return wg.gemm(a, b, **epilogue, op_class=op_class)


def infos(name):
    from torch.testing._internal.common_methods_invocations import op_db

    return [info for info in op_db if info.name == name]


each_op = pytest.mark.parametrize("name", ["nn.functional.linear", "addmm", "mm", "bmm", "baddbmm", "matmul"])


# Of the integers only int8 is ours, and PyTorch's products of it wrap in 8 bits: it has tests of its own.
@each_op
@pytest.mark.ampere
def test_samples_give_pytorchs_values_and_gradients(device, name):
    count = 0
    for info in infos(name):
        for dtype in [*FLOATS, torch.complex64, torch.complex128]:
            for plain in info.sample_inputs(device, dtype, requires_grad=True):
                for sample in (plain, plain.noncontiguous()):
                    for op_class in CLASSES if device == "cuda" and not dtype.is_complex else [None]:
                        check(info, name, sample, op_class)
                        count += 1
    assert count >= 12


def check(info, name, sample, op_class):
    # Some of PyTorch's samples ignore the request for gradients.
    leaves = [tensor.requires_grad_() for tensor in (sample.input, *sample.args) if isinstance(tensor, torch.Tensor)]
    dtype = leaves[0].dtype
    wide = [leaf.detach().to(torch.promote_types(dtype, torch.float64)).requires_grad_() for leaf in leaves]
    y, exact = ours(name, sample, op_class), info.op(*wide, **sample.kwargs)
    is_tf32 = dtype == torch.float32 and op_class not in (None, wg.OpClass.Simt)
    assert (y.shape, y.dtype) == (exact.shape, dtype)
    if not dtype.is_complex and y.is_cuda:
        a, b, epilogue = as_gemm(name, *leaves, **sample.kwargs)
        assert_within(y, expect(a, b, tf32=is_tf32, **epilogue))
    incoming = torch.randn_like(y)
    gradients = torch.autograd.grad(y, leaves, incoming, materialize_grads=True)
    expected = torch.autograd.grad(exact, wide, incoming.to(exact.dtype), materialize_grads=True)
    epsilon = 2**-10 if is_tf32 else torch.finfo(dtype).eps
    for actual, want in zip((y, *gradients), (exact, *expected), strict=True):
        assert (actual - want).norm() <= 8 * epsilon * (want.norm() + 81 * want.numel() ** 0.5)  # samples reach 9


@pytest.mark.parametrize("dtype", FLOATS)
def test_the_module_matches_on_pytorchs_module_inputs(device, dtype):
    from torch.testing._internal.common_modules import module_db

    (info,) = (info for info in module_db if info.module_cls is torch.nn.Linear)
    cases = info.module_inputs_func(info, device=device, dtype=dtype, requires_grad=False, training=False)
    assert cases
    for case in cases:
        layer = wg.Linear(*case.constructor_input.args, **case.constructor_input.kwargs).to(device, dtype)
        (x,) = *case.forward_input.args, *case.forward_input.kwargs.values()
        y = layer(*case.forward_input.args, **case.forward_input.kwargs)
        assert_within(y, expect(x, layer.weight.T, bias=layer.bias))
