"""Operands for tests, float64 references, and the error that a result may have."""

import contextlib
import math
from collections import Counter

import pytest
import torch
import torch.nn.functional as F

HALVES = [torch.float16, torch.bfloat16]

ACTIVATIONS = {
    None: lambda x: x,
    "relu": F.relu,
    "relu2": lambda x: F.relu(x).square(),
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "silu": F.silu,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
}

# What torch.func and its kin do to a function `f` of `x`.
each_transform = pytest.mark.parametrize(
    "transform",
    [
        lambda f, x: torch.func.grad(lambda x: f(x).sum())(x),
        lambda f, x: torch.vmap(f)(x),
        lambda f, x: torch.vmap(torch.func.grad(lambda x: f(x).sum()))(x),
        lambda f, x: torch.func.jvp(f, (x,), (x,))[1],
        lambda f, x: torch.func.hessian(lambda x: f(x).sum())(x[0]),
        lambda f, x: torch.autograd.functional.jacobian(f, x, vectorize=True),
    ],
    ids=["grad", "vmap", "per sample", "jvp", "hessian", "batched gradients"],
)


def randn(*shape, device, dtype=torch.bfloat16, scale=1.0):
    return (torch.randn(shape, device=device) * scale).to(dtype)


def layer(m, n, k, device, dtype=torch.bfloat16):
    """x, weight, bias and residual; `m` is a number of rows, or the leading dimensions."""
    leading = m if isinstance(m, tuple) else (m,)
    shapes = [((*leading, k), 1), ((n, k), max(k, 1) ** -0.5), ((n,), 1), ((*leading, n), 1)]
    return [randn(*shape, device=device, dtype=dtype, scale=scale) for shape, scale in shapes]


def among_nans(values, *, transposed=False, offset=0):
    """The same values framed in memory by NaN, or by 99. Rows are 16-byte aligned, and then moved by `offset`."""
    if transposed:
        return among_nans(values.mT, offset=offset).mT
    if values.dim() == 1:
        return among_nans(values[None], offset=offset)[0]
    *batch, rows, columns = values.shape
    frame = values.new_full(
        (*batch, rows + 2, (columns + 47) // 16 * 16), math.nan if values.is_floating_point() else 99
    )
    return frame[..., 1:-1, 16 + offset : 16 + offset + columns].copy_(values)


def restrided(tensor, stride):
    """With `stride` for each dimension of size one."""
    strides = [stride if size == 1 else own for size, own in zip(tensor.shape, tensor.stride(), strict=True)]
    return tensor.as_strided(tensor.shape, strides)


def expect(a, b, c=None, bias=None, residual=None, alpha=1.0, beta=1.0, activation=None, tf32=False, sums=None):
    """act(alpha a @ b + beta c + bias) + residual in float64, and each element's allowance before output rounding."""
    epsilon = torch.finfo(sums or torch.promote_types(a.dtype, torch.float32)).eps if a.is_floating_point() else 0
    a, b = a.detach().double(), b.detach().double()
    total, size = alpha * (a @ b), abs(alpha) * (a.abs() @ b.abs())
    for addend, scale in ((c, beta), (bias, 1)):
        if addend is not None and scale != 0:
            total, size = total + scale * addend.detach().double(), size + (scale * addend.detach().double()).abs()
    allowance = (4 * math.sqrt(a.shape[-1] + 1) * epsilon + tf32 * 2**-10) * size  # each tf32 operand is off by 2^-11
    if activation is not None:
        allowance = allowance * (2 * total.abs() + 1 if activation == "relu2" else 1.2) + 12 * epsilon
    result = ACTIVATIONS[activation](total)
    if residual is not None:
        allowance = allowance + epsilon * result.abs()
        result = result + residual.detach().double()
    return result, allowance


def assert_within(actual, expected):
    """Element by element, so that one bad row cannot hide in a norm."""
    exact, allowance = expected
    assert actual.shape == exact.shape
    if not actual.is_floating_point():
        assert torch.equal(actual.double(), exact)
        return
    info = torch.finfo(actual.dtype)
    bound = allowance + (exact.abs() + allowance + info.smallest_normal) * info.eps / 2
    wrong = ~((actual.detach().double() - exact).abs() <= bound)
    if wrong.any():
        at = tuple(wrong.nonzero()[0].tolist())
        raise AssertionError(f"{wrong.sum()} of {wrong.numel()} wrong; at {at}: {actual[at]}, not {exact[at]}")


def expect_gated(x, gate, up, gate_bias=None, up_bias=None, activation="silu"):
    """The product of two values, each with its allowance."""
    (first, off_first), (second, off_second) = (
        expect(x, gate.t(), bias=gate_bias, activation=activation),
        expect(x, up.t(), bias=up_bias),
    )
    return first * second, off_first * (second.abs() + off_second) + off_second * first.abs()


def assert_linear(y, x, weight, bias=None, residual=None, activation=None):
    assert_within(y, expect(x, weight.t(), bias=bias, residual=residual, activation=activation))


def eager(x, weight, bias=None, residual=None, activation=None):
    y = ACTIVATIONS[activation](F.linear(x, weight, bias))
    return y if residual is None else y + residual


def relative_error(actual, exact):
    return ((actual.double() - exact).norm() / exact.norm()).item()


@contextlib.contextmanager
def profiled():
    """Yields a list that afterwards holds the profiler's events."""
    events = []
    with torch.profiler.profile(acc_events=True) as profiler:
        yield events
        if torch.cuda.is_available():
            torch.cuda.synchronize()
    events.extend(profiler.events())


def gpu_kernels(events):
    return [event.name for event in events if event.device_type == torch.autograd.DeviceType.CUDA]


def our_ops(work):
    """How often `work` calls each public op."""
    with profiled() as events:
        work()
    calls = [event for event in events if event.name.startswith("warpgemm::") and "::_" not in event.name]
    outermost = [event for event in calls if event.cpu_parent is None or event.cpu_parent.name != event.name]
    return Counter(event.name.removeprefix("warpgemm::") for event in outermost if "<" not in event.name)


def vendor_products(events):
    """The products that ATen ran, and so cuBLAS."""
    return [event.name for event in events if event.name in ("aten::mm", "aten::addmm") or "nvjet" in event.name]


def assert_llama_step_on_our_kernels(events):
    """Of two layers and a head. The rotary embedding's outer product is no layer, and may stay with ATen."""
    assert sum("warpgemm::mainloop::" in name for name in gpu_kernels(events)) == 2 * (5 + 3 + 7) + 3
    assert sum(name.startswith("aten::") for name in vendor_products(events)) <= 1
