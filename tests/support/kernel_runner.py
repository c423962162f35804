"""Runs the private ops on one kernel of the table, whatever the planner would choose."""

import contextlib

import pytest
import torch

from support.oracle import ACTIVATIONS, among_nans, assert_within, expect, expect_gated, randn
from warpgemm import _C

# As the private ops take them.
ACTIVATION_CODES = {name: code for code, name in enumerate(ACTIVATIONS)}
DTYPE_CODES = {torch.int32: 3, torch.half: 5, torch.float: 6, torch.double: 7, torch.bfloat16: 15}

DTYPES = {
    "fp16": torch.half,
    "bf16": torch.bfloat16,
    "fp32": torch.float,
    "tf32": torch.float,
    "fp64": torch.double,
    "int8": torch.int8,
}

DENSE_KINDS = ("linear", "gated", "activation_backward", "gated_backward")
RARE_ACTIVATIONS = ("relu2", "sigmoid", "tanh")


def kind_of(kernel):
    """Its packing, or for a dense one its epilogue. Grouped kernels and the loss's linear ones are other kinds."""
    if kernel.is_grouped:
        return "grouped"
    if kernel.has_limits and kernel.epilogue == "linear":
        return "limited_linear"
    return kernel.epilogue if kernel.packing == "dense" else kernel.packing


def is_dot_product(kernel):
    return kernel.tile[:2] == (1, 1)


def columns_for(kernel, n):
    """The nearest number of output columns that the kernel takes."""
    return (n + 7) // 8 * 8 if kernel.is_lean else n


def refuses(kernel, n, dtype, activation=None, c=None, residual=None, **_):
    """Whether it is a lean kernel, and the call is not one of the common ones that such a kernel serves."""

    def can_use_tma(tile):
        strides_are_aligned = all(stride % 8 == 0 for stride in tile.stride()[:-1])
        has_rows = tile.shape[-1:] == (n,) and tile.stride(-1) == 1 and strides_are_aligned
        return has_rows and tile.dtype == dtype and tile.data_ptr() % 16 == 0

    are_tiles_aligned = n % 8 == 0 and all(can_use_tma(tile) for tile in (c, residual) if tile is not None)
    return kernel.is_lean and not (are_tiles_aligned and dtype.itemsize == 2 and activation not in RARE_ACTIVATIONS)


def expecting(is_refused):
    """A block that must raise if, and only if, the call is refused."""
    return pytest.raises(ValueError, match="no kernel") if is_refused else contextlib.nullcontext()


class Runner:
    def __init__(self, index):
        self.index, self.kernel = index, _C._kernels()[index]
        self.options = {}
        self.operand_dtype = DTYPES[self.kernel.dtype]
        self.is_integer = self.operand_dtype == torch.int8
        self.dtype = torch.int32 if self.is_integer else self.operand_dtype
        self.widest = torch.float32 if self.dtype.itemsize == 2 else self.dtype
        self.dtypes = {self.dtype, self.widest}

    def values(self, *shape, scale=1.0, dtype=None):
        return randn(*shape, device="cuda", dtype=dtype or self.dtype, scale=25 if self.is_integer else scale)

    def laid_out(self, a, b):
        offset = 1 if self.kernel.loads_unaligned else 0
        majors = (self.kernel.a_is_k_major, self.kernel.b_is_k_major)
        return [
            among_nans(x.to(self.operand_dtype), transposed=not along_k, offset=offset)
            for x, along_k in zip((a, b), majors, strict=True)
        ]

    def operands(self, m, n, k, batch=()):
        return self.laid_out(self.values(*batch, m, k), self.values(*batch, n, k, scale=max(k, 1) ** -0.5))

    def activation(self, name):
        return name if self.kernel.has_activations and not self.is_integer else None

    def op(self, name, *arguments):
        with forced(self.index, **self.options):
            return getattr(torch.ops.warpgemm, name)(*arguments)

    def gemm(
        self, a, b, op="_gemm", out_dtype=None, activation=None, c=None, bias=None, residual=None, alpha=1, beta=1
    ):
        codes = (ACTIVATION_CODES[self.activation(activation)], DTYPE_CODES[out_dtype or self.dtype], -1, -1)
        return self.op(op, a, b, c, bias, residual, alpha, beta, *codes)

    def expect(self, a, b, activation=None, **epilogue):
        return expect(a, b.mT, activation=self.activation(activation), tf32=self.kernel.dtype == "tf32", **epilogue)

    def check(self, a, b, out_dtype=None, saves=False, **epilogue):
        as_run = {**epilogue, "activation": self.activation(epilogue.get("activation"))}
        with expecting(is_refused := refuses(self.kernel, b.shape[-2], out_dtype or self.dtype, **as_run)):
            y = self.gemm(a, b, "_gemm_saving" if saves else "_gemm", out_dtype, **epilogue)
        if is_refused:
            return
        if saves:
            y, saved = y
            assert_within(saved, self.expect(a, b, **{**epilogue, "activation": None, "residual": None}))
        assert y.dtype == (out_dtype or self.dtype)
        assert_within(y, self.expect(a, b, **epilogue))

    def check_gated(self, m, n, k, activation="silu", biases=(True, True), saves=True):
        (x, gate), (_, up) = self.operands(m, n, k), self.operands(m, n, k)
        gate_bias, up_bias = (among_nans(self.values(n)) if present else None for present in biases)
        with expecting(is_refused := refuses(self.kernel, n, self.dtype, activation)):
            y, z, u = self.op("_gated", x, gate, up, gate_bias, up_bias, ACTIVATION_CODES[activation], saves, -1)
        if is_refused:
            return
        assert_within(y, expect_gated(x, gate, up, gate_bias, up_bias, activation))
        if saves:
            assert_within(z, expect(x, gate.T, bias=gate_bias))
            assert_within(u, expect(x, up.T, bias=up_bias))

    def check_backward(self, m, n, k, activation="gelu", wants_hidden=True):
        grad_output, b = self.operands(m, n, k)
        z = among_nans(self.values(m, n, scale=2))
        u = among_nans(self.values(m, n)) if self.kernel.epilogue == "gated_backward" else None
        with expecting(is_refused := refuses(self.kernel, n, self.dtype, activation)):
            of_z, of_u, hidden = self.op(
                "_hidden_backward", grad_output, b, z, u, ACTIVATION_CODES[activation], wants_hidden, -1
            )
        if is_refused:
            return

        exact = z.double().requires_grad_()
        value = ACTIVATIONS[activation](exact)
        (slope,) = torch.autograd.grad(value.sum(), exact)
        value, up = value.detach(), torch.ones_like(slope) if u is None else u.double()
        product, allowance = expect(grad_output, b.T)
        approximation = 4e-6 * (1 + exact.detach().abs())  # of a function or its slope, by docs/numerics.md
        assert_within(
            of_z, (product * slope * up, (allowance * slope.abs() + product.abs() * approximation) * up.abs())
        )
        if u is not None:
            assert_within(of_u, (product * value, allowance * value.abs() + product.abs() * approximation))
        if wants_hidden:
            assert_within(hidden, (value * up, approximation * up.abs()))
        else:
            assert hidden.numel() == 0

    def columns(self, n):
        return columns_for(self.kernel, n)

    def ragged_sizes(self):
        rows, columns, depth = (max(size, 16) for size in self.kernel.tile)
        deep = (2 * self.kernel.stages + 1) * depth
        sizes = [(2, 2, 2), (3, 5, 7), (rows, columns, depth), (rows + 1, columns + 8, depth + 1)]
        sizes += [(3 * rows - 1, 3 * columns - 1, deep - 3), (2500, 3000, 200)]
        return [(m, self.columns(n), k) for m, n, k in sizes]

    def each_tile(self, cluster):
        """Every height of a run-time tile."""
        for rows in range(self.kernel.fewest_rows, self.kernel.tile[0] + 1, self.kernel.row_step):
            self.options = {"rows": rows, "cluster_m": cluster[0], "cluster_n": cluster[1]}
            yield rows

    def each_split(self):
        for split in (1, 2, 3, 8) if self.kernel.can_split_in_cluster else (1,):
            self.options = {"cluster_splits": split}
            yield


@contextlib.contextmanager
def forced(index, **options):
    _C._force_kernel(index, **options)
    try:
        yield
    finally:
        _C._force_kernel(None)


def marks_for(kernel):
    if kernel.arch >= 89 or kernel.shared_bytes > 99 * 1024:
        return [pytest.mark.hopper]
    return [pytest.mark.ampere] if kernel.arch >= 80 or kernel.shared_bytes > 64 * 1024 else []


def kernel_params(wanted):
    return [
        pytest.param(index, id=kernel.name, marks=marks_for(kernel))
        for index, kernel in enumerate(_C._kernels())
        if wanted(kernel)
    ]


def each_kernel(wanted):
    """Gives a test's `run` a Runner for each kernel that is wanted."""
    return pytest.mark.parametrize("run", kernel_params(wanted), indirect=True)
