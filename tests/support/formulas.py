"""Formulas for `warpgemm.epilogue`, drawn from a seed, and their comparison with float64."""

import random

import torch
import torch.nn.functional as F

import warpgemm as wg
from support.kernel_runner import DTYPES, forced
from support.oracle import randn
from warpgemm import _C

KINDS = ("formula", "gated_formula")

# Each keeps values of order one, and has a continuous derivative, so that rounding a product changes no branch.
UNARY = [
    *(torch.tanh, torch.sigmoid, torch.erf, torch.sin, torch.cos, torch.atan, torch.neg, F.silu, F.gelu, F.mish, F.elu),
    *(F.softplus, F.logsigmoid, F.softsign, F.tanhshrink),
    lambda x: F.gelu(x, approximate="tanh"),
    lambda x: F.relu(x) ** 2 / 4,
    lambda x: x * x.abs() / 4,
    lambda x: torch.exp(-x * x),
    lambda x: torch.log1p(x.square()),
    lambda x: torch.rsqrt(1 + x**2),
    lambda x: (2 + x.sin()) ** 1.3 - 2,
    lambda x: torch.where(x > 0, x, torch.expm1(x.clamp(max=0))),
    lambda x: 0.7 * x - 0.25,
]
BINARY = [
    *(torch.add, torch.sub, torch.logaddexp),
    lambda a, b: a * b.tanh(),
    lambda a, b: a / (1 + b * b),
    lambda a, b: torch.lerp(a, b, 0.3),
    lambda a, b: torch.addcmul(a, a.sigmoid(), b, value=0.5),
    lambda a, b: torch.where(a < b, (a - b) ** 2, 0.0).tanh() + a,
]


def drawn(seed):
    """A function that uses all its arguments, its number of products, and a letter for each tensor's span."""
    rng = random.Random(seed)
    products, spans = rng.choice([1, 1, 2]), "".join(rng.choices("scrt", k=rng.randint(0, 4)))
    steps = [(rng.choice(UNARY), rng.choice(BINARY), rng.random() < 0.5) for _ in range(products + len(spans))]

    def fn(*values):
        result = values[0]
        for (unary, binary, swaps), other in zip(steps, [*values[1:], values[0]], strict=True):
            result = binary(other, unary(result)) if swaps else binary(unary(result), other)
        return result

    return fn, products, spans


def operands(leading, n, k, products, spans, device, dtype=torch.bfloat16):
    """A capital letter makes that tensor fp32."""
    shapes = {"s": (), "c": (n,), "r": (*leading, 1), "t": (*leading, n), "b": (leading[0], *[1] * len(leading[1:]), n)}
    tensors = [randn(*shapes[s.lower()], device=device, dtype=torch.float32 if s.isupper() else dtype) for s in spans]
    weights = [randn(n, k, device=device, dtype=dtype, scale=max(k, 1) ** -0.5) for _ in range(products)]
    return [one.requires_grad_() for one in (randn(*leading, k, device=device, dtype=dtype), *weights, *tensors)]


def as_written(fn, products):
    return lambda x, *rest: fn(*(F.linear(x, weight) for weight in rest[:products]), *rest[products:])


def check(fn, products, tensors, ours=None, roundings=1):
    """The result element by element. A gradient may be off by what rounding its terms would do."""
    wide = [
        one.detach().double().requires_grad_(one.requires_grad) if one.is_floating_point() else one for one in tensors
    ]
    got, exact = (ours or wg.epilogue(fn, products=products))(*tensors), as_written(fn, products)(*wide)
    eps = torch.finfo(tensors[0].dtype).eps
    bound = roundings * eps * (exact.abs() + (0.02 if roundings == 1 else 1))
    assert got.shape == exact.shape
    assert ((got.double() - exact).abs() <= bound).all(), float(((got.double() - exact).abs() / bound).max())

    incoming = torch.randn_like(got)
    trained = [[one for one in each if one.requires_grad] for each in (tensors, wide)]
    if not trained[0]:
        return
    gradients = torch.autograd.grad(got, trained[0], incoming, materialize_grads=True)
    wanted = torch.autograd.grad(exact, trained[1], incoming.double(), materialize_grads=True)
    for number, (gradient, want) in enumerate(zip(gradients, wanted, strict=True)):
        assert gradient.dtype == trained[0][number].dtype
        allowance = 2 * eps * (want.norm() + 0.5 * incoming.double().norm())  # a sum may cancel, but its errors do not
        assert (gradient.double() - want).norm() <= allowance, number


def one_of_each(y, scalar, column, row, tile):
    return tile + column * torch.tanh(y * scalar) * row


def check_kernel(index, is_aligned=True, split=1):
    """Three tiles each way with ragged edges, with a tile input and without."""
    kernel = _C._kernels()[index]
    products, (rows, columns, depth) = 1 + (kernel.epilogue == "gated_formula"), kernel.tile
    size = (3 * rows - 1,), 3 * columns - (8 if is_aligned or kernel.is_lean else 1), (kernel.stages + 2) * depth - 16
    functions = {
        "crt": lambda *v: v[-1] + v[-3] * torch.tanh(v[0]) * v[-2] - v[products - 1],
        "S": lambda *v: F.gelu(v[0] * v[-1]) * v[products - 1],
    }
    for spans, fn in functions.items():
        tensors = [one.detach() for one in operands(*size, products, spans, "cuda", DTYPES[kernel.dtype])]
        with forced(index, cluster_splits=split):
            check(fn, products, tensors)
