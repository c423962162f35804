"""Operator classes, `use_arch`, and the dtypes beyond 16 bits."""

import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from support.kernel_runner import DENSE_KINDS, kind_of
from support.oracle import assert_linear, assert_within, eager, expect, gpu_kernels, layer, profiled, relative_error

import warpgemm as wg
from warpgemm import _C

DTYPES = {"fp16": torch.half, "bf16": torch.bfloat16, "fp32": torch.float, "tf32": torch.float, "fp64": torch.double}
POLICIES = {"fma": "SimtPolicy", "wmma": "WmmaPolicy", "mma.sync": "MmaSyncPolicy", "wgmma": "HopperKernel"}
CLASSES = {"fma": "Simt", "wmma": "WmmaTensorOp", "mma.sync": "TensorOp", "wgmma": "TensorOp"}


def documented():
    """{(instruction, dtype): the first architecture that has it}, from the support table."""
    page = (Path(__file__).parents[2] / "docs" / "support.md").read_text(encoding="utf-8")
    header, *rows = (
        re.findall(r"[\w.-]+", line) for line in page.splitlines() if re.match(r"\| (Class|`\w+` \|)", line)
    )
    assert all(CLASSES[row[1]] == row[0] for row in rows)
    return {
        (row[1], dtype): wg.Arch[cell]
        for row in rows
        for dtype, cell in zip(header[2:], row[2:], strict=True)
        if cell != "-"
    }


def test_the_support_table_is_the_kernel_table():
    first = {}
    for kernel in sorted(_C._kernels(), key=lambda kernel: -kernel.arch):
        if kind_of(kernel) in DENSE_KINDS:
            first[kernel.instruction, kernel.dtype] = kernel.arch
    assert documented() == first


@pytest.mark.parametrize("enum", [wg.OpClass, wg.Arch])
def test_each_value_has_a_docstring_of_its_own(enum):
    assert len({value.__doc__ for value in enum} - {enum.__doc__, None}) == len(enum)


def integers(*shape, device):
    return torch.randint(-128, 128, shape, device=device, dtype=torch.int8)


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.parametrize("arch", [arch for arch in wg.Arch if arch <= wg.Arch.Sm90], ids=lambda arch: arch.name)
@pytest.mark.parametrize("dtype", [*DTYPES, "int8"])
@pytest.mark.parametrize("name", ["Simt", "WmmaTensorOp", "TensorOp"])
def test_every_cell_runs_the_named_kernel_or_is_refused(name, dtype, arch):
    if dtype == ("tf32" if name == "Simt" else "fp32"):
        dtype = "fp32" if name == "Simt" else "tf32"  # the class decides what float32 means
    able = [
        key[0] for key, first in documented().items() if CLASSES[key[0]] == name and key[1] == dtype and first <= arch
    ]
    if dtype == "int8":
        tensors, activation = [integers(rows, 133, device="cuda") for rows in (300, 203)], None
    else:
        tensors, activation = [t.requires_grad_() for t in layer(300, 203, 133, "cuda", DTYPES[dtype])[:3]], "gelu"
    options = {"activation": activation, "op_class": wg.OpClass[name]}
    if not able:
        with wg.use_arch(arch), pytest.raises(ValueError, match="These can: Simt"):
            wg.linear(*tensors, **options)
        return

    with profiled() as events:
        with wg.use_arch(arch):
            plan, y = wg.explain(*tensors, **options), wg.linear(*tensors, **options)
        gradient = None if dtype == "int8" else torch.randn(y.shape, dtype=y.dtype, device="cuda")
        gradients = [] if dtype == "int8" else torch.autograd.grad(y, tensors, gradient)
    assert (plan.op_class.name, plan.instruction in able, plan.arch <= arch) == (name, True, True)
    products = [kernel for kernel in gpu_kernels(events) if "warpgemm::mainloop::" in kernel]
    assert len(products) == (3 if gradients else 1)
    assert POLICIES[plan.instruction] in products[0]
    assert all(any(POLICIES[instruction] in kernel for instruction in able) for kernel in products)

    assert_within(y, expect(tensors[0], tensors[1].T, None, *tensors[2:], activation=activation, tf32=dtype == "tf32"))
    if gradients:
        wide = [t.detach().double().requires_grad_() for t in tensors]
        exact = torch.autograd.grad(eager(*wide, activation=activation), wide, gradient.double())
        epsilon = torch.finfo(torch.half if dtype == "tf32" else y.dtype).eps * (1 if y.itemsize == 2 else 4)
        assert all(relative_error(ours, want) < epsilon for ours, want in zip(gradients, exact, strict=True))


def test_int8_gives_exact_int32(device):
    a, b = integers(3, 70, 5000, device=device), integers(5000, 45, device=device)
    c, bias = integers(70, 45, device=device).int() * 2**20 + 1, integers(45, device=device).int()
    y = wg.gemm(a, b, c, alpha=3, beta=-2, bias=bias)
    assert y.dtype == torch.int32
    assert torch.equal(y.double(), 3 * (a.double() @ b.double()) - 2 * c + bias)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"alpha": 0.5}, "alpha and beta must be whole"),
        ({"activation": "relu"}, "activation must be None"),
        ({"bias": torch.ones(4)}, "bias is torch.float32, but must have the dtype of the results, torch.int32"),
        ({"out_dtype": torch.int8}, "out_dtype is torch.int8"),
    ],
)
def test_int8_refuses_what_it_cannot_do_exactly(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        wg.gemm(integers(4, 4, device="cpu"), integers(4, 4, device="cpu"), **options)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "allow",
    [
        lambda: setattr(torch.backends.cuda.matmul, "allow_tf32", True),
        lambda: torch.set_float32_matmul_precision("high"),
        lambda: setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32"),
    ],
    ids=["allow_tf32", "set_float32_matmul_precision", "fp32_precision"],
)
@pytest.mark.ampere
def test_fp32_uses_tf32_only_when_pytorch_allows_it(allow):
    x, w, _, _ = layer(256, 256, 256, "cuda", torch.float32)
    assert wg.explain(x, w).op_class == wg.OpClass.Simt
    assert_linear(wg.linear(x, w), x, w)
    try:
        allow()
        assert "tf32" in wg.explain(x, w).kernel
        assert 1e-5 < relative_error(wg.linear(x, w), x.double() @ w.double().T) < 1e-3
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.gpu
@pytest.mark.parametrize("op_class", [wg.OpClass.TensorOp, wg.OpClass.WmmaTensorOp])
@pytest.mark.parametrize("arch", [wg.Arch.Sm80, pytest.param(wg.Arch.Sm90, marks=pytest.mark.hopper)])
def test_tf32_operands_are_rounded_not_cut(op_class, arch):
    x = torch.full((8, 8), 1 + 0.75 * 2**-10, device="cuda")
    with wg.use_arch(arch):
        for a, b in [(x, torch.eye(8).cuda()), (torch.eye(8).cuda(), x)]:
            assert (wg.linear(a, b, op_class=op_class) == 1 + 2**-10).all()


class Recorder(torch.utils._python_dispatch.TorchDispatchMode):
    """Notes the architecture that each product is asked for."""

    def __init__(self):
        super().__init__()
        self.archs = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function is torch.ops.warpgemm._gemm.default:
            self.archs.append(args[-1])
        return function(*args, **(kwargs or {}))


def test_use_arch_nests_reaches_threads_and_direct_calls_and_is_kept_for_backward():
    def direct():
        with Recorder() as seen:
            torch.ops.warpgemm.linear(x, w)
        return seen.archs

    x, w, _, _ = layer(4, 8, 8, "cpu")
    with Recorder() as seen, ThreadPoolExecutor(1) as pool:
        with wg.use_arch(wg.Arch.Sm80):
            with pytest.raises(ValueError, match="features"), wg.use_arch(wg.Arch.Sm75):
                wg.linear(x[:, :1], w)
            y = wg.linear(x, w.requires_grad_())
            assert pool.submit(direct).result() == [80]
        y.sum().backward()
        wg.gemm(x, w)
    assert seen.archs == [80, 80, -1]
    with pytest.raises(TypeError, match="must be an Arch"), wg.use_arch("sm_80"):
        pass


@pytest.mark.gpu
@pytest.mark.hopper
def test_compiled_code_obeys_use_arch_forward_and_backward():
    x, w, _, _ = (t.requires_grad_() for t in layer(256, 256, 256, "cuda"))
    compiled = torch.compile(lambda x, w: wg.linear(x, w), fullgraph=True)
    for arch, family in [(wg.Arch.Sm90, "HopperKernel"), (wg.Arch.Sm70, "SimtPolicy"), (wg.Arch.Sm80, "MmaSyncPolicy")]:
        with profiled() as events:
            with wg.use_arch(arch):
                y = compiled(x, w)
            torch.autograd.grad(y, (x, w), y)
        assert [family in kernel for kernel in gpu_kernels(events) if "warpgemm::mainloop::" in kernel] == [True] * 3
