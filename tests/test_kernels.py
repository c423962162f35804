"""Every kernel of the table, whatever the planner would choose, against float64."""

import pytest
import torch
from oracle import ACTIVATIONS, among_nans, assert_within, expect, randn

from warpgemm import _C

pytestmark = pytest.mark.gpu

DTYPES = {
    "fp16": torch.half,
    "bf16": torch.bfloat16,
    "fp32": torch.float,
    "tf32": torch.float,
    "fp64": torch.double,
    "int8": torch.int8,
}


class Runner:
    def __init__(self, index):
        self.index, self.kernel = index, _C._kernels()[index]
        self.operand_dtype = DTYPES[self.kernel.dtype]
        self.is_integer = self.operand_dtype == torch.int8
        self.dtype = torch.int32 if self.is_integer else self.operand_dtype
        self.widest = torch.float32 if self.dtype.itemsize == 2 else self.dtype
        self.dtypes = {self.dtype, self.widest}

    def values(self, *shape, scale=1.0, dtype=None):
        return randn(*shape, device="cuda", dtype=dtype or self.dtype, scale=25 if self.is_integer else scale)

    def laid_out(self, a, b):
        offset = 1 if self.kernel.gathers else 0
        majors = (self.kernel.a_is_k_major, self.kernel.b_is_k_major)
        return [
            among_nans(x.to(self.operand_dtype), transposed=not along_k, offset=offset)
            for x, along_k in zip((a, b), majors, strict=True)
        ]

    def operands(self, m, n, k, batch=()):
        return self.laid_out(self.values(*batch, m, k), self.values(*batch, n, k, scale=max(k, 1) ** -0.5))

    def activation(self, name):
        return None if self.is_integer else name

    def check(self, a, b, out_dtype=None, saves=False, activation=None, **epilogue):
        activation, tf32 = self.activation(activation), self.kernel.dtype == "tf32"
        y, saved = _C._run_kernel(self.index, a, b, out_dtype=out_dtype, saves=saves, activation=activation, **epilogue)
        assert y.dtype == (out_dtype or self.dtype)
        assert_within(y, expect(a, b.mT, activation=activation, tf32=tf32, **epilogue))
        if saves:
            assert_within(saved, expect(a, b.mT, tf32=tf32, **{**epilogue, "residual": None}))


@pytest.fixture(
    params=[
        pytest.param(
            index, id=kernel.name, marks=[pytest.mark.hopper] * (kernel.arch == 90 or kernel.shared_bytes > 99 * 1024)
        )
        for index, kernel in enumerate(_C._kernels())
    ]
)
def run(request):
    return Runner(request.param)


def test_ragged_sizes(run):
    rows, columns, depth = run.kernel.tile
    deep = (2 * run.kernel.stages + 1) * depth
    sizes = [(2, 2, 2), (3, 5, 7), (rows, columns, depth), (rows + 1, columns + 8, depth + 1)]
    for m, n, k in [*sizes, (3 * rows - 1, 3 * columns - 1, deep - 3), (2500, 3000, 200)]:
        run.check(*run.operands(m, n, k), bias=among_nans(run.values(n)), residual=among_nans(run.values(m, n)))


@pytest.mark.parametrize("n", [392, 391], ids=["aligned", "unaligned"])
def test_each_activation(run, n):
    a, b = run.operands(300, n, 136)
    for activation in ACTIVATIONS:
        for out_dtype in run.dtypes:
            run.check(a, b, bias=run.values(n, scale=2), activation=activation, out_dtype=out_dtype)


def test_each_combination_of_epilogue_steps(run):
    m, n = 300, 392
    a, b = run.operands(m, n, 72)
    steps = {"alpha": -3, "bias": run.values(n), "c": run.values(m, n), "residual": run.values(m, n), "saves": True}
    for chosen in range(2 ** len(steps)):
        options = {name: value for bit, (name, value) in enumerate(steps.items()) if chosen >> bit & 1}
        for out_dtype in run.dtypes:
            run.check(a, b, beta=5, activation="silu", out_dtype=out_dtype, **options)


def test_epilogue_inputs_of_any_layout_and_width(run):
    m, n = 200, 264
    a, b = run.operands(m, n, 72)
    for dtype in run.dtypes:
        full = run.values(m, n, dtype=dtype)
        views = [full, among_nans(full, offset=1), among_nans(full, transposed=True), full[0], full[:, :1], full[0, 0]]
        for view in views:
            run.check(a, b, c=view, beta=-2.0, bias=run.values(2 * n + 1)[1::2])
            run.check(a, b, residual=view, activation="relu")


def test_a_kernel_with_one_layout_takes_copies_of_the_others(run):
    a, b = (among_nans(x, transposed=True) for x in run.operands(150, 200, 77, batch=(2,)))
    if run.kernel.takes_transposed_copies:
        run.check(a, b)
        run.check(among_nans(a, offset=1), among_nans(b, transposed=True, offset=1))
    else:
        siblings = [k for k in _C._kernels() if (k.instruction, k.dtype) == (run.kernel.instruction, run.kernel.dtype)]
        assert len({(k.a_is_k_major, k.b_is_k_major) for k in siblings}) == 4


def test_no_steps_of_k(run):
    if run.kernel.a_is_k_major and run.kernel.b_is_k_major:
        run.check(
            *(run.values(rows, 0, dtype=run.operand_dtype) for rows in (300, 392)),
            bias=run.values(392),
            activation="gelu",
        )
    else:
        with pytest.raises(ValueError, match="no kernel"):  # an empty operand counts as K-major
            run.check(run.values(300, 0), run.values(392, 0))


def test_batches(run):
    a, b = run.operands(150, 200, 72, batch=(5,))
    run.check(a, b, c=run.values(5, 150, 200), bias=run.values(200))
    run.check(a, b[:1].expand_as(b), residual=run.values(150, 200))
    run.check(a[:1].expand_as(a), b, c=run.values(5, 1, 200))


def test_small_integers_are_exact(run):
    a, b = run.laid_out(*(torch.randint(-3, 4, (rows, 1000), device="cuda").to(run.dtype) for rows in (333, 520)))
    exact = a.double() @ b.double().T
    assert torch.equal(_C._run_kernel(run.index, a, b, out_dtype=run.widest)[0].double(), exact)
    assert torch.equal(_C._run_kernel(run.index, a, b)[0], exact.to(run.dtype))


def test_the_same_inputs_give_the_same_bits(run):
    a, b = run.operands(3000, 2504, 520)
    residual = run.values(3000, 2504)
    first, *others = (
        _C._run_kernel(run.index, a, b, residual=residual, activation=run.activation("gelu"))[0] for _ in range(5)
    )
    assert all(torch.equal(first, other) for other in others)
