"""PyTorch's settings for cuBLAS, and the GPUs on which cuBLAS multiplies for us."""

import pytest
import torch
from support.oracle import HALVES, assert_within, expect, layer, profiled, randn
from support.packed import SCHEMES, expect_layer, packed_layer
from support.small_blocks import Gated

import warpgemm as wg
from warpgemm import _C

pytestmark = [pytest.mark.gpu, pytest.mark.hopper]


@pytest.mark.parametrize(("dtype", "name"), [(torch.half, "fp16"), (torch.bfloat16, "bf16")])
def test_the_switch_that_forbids_split_k_is_obeyed(dtype, name):
    x, w, _, _ = layer(16, 768, 8192, "cuda", dtype)
    setting, settings = f"allow_{name}_reduced_precision_reduction", torch.backends.cuda.matmul
    split = wg.linear(x, w)
    with wg.batch_invariant():
        whole = wg.linear(x, w)
    assert "K split" in wg.explain(x, w).reason
    try:
        setattr(settings, setting, (False, False))
        assert "K split" not in wg.explain(x, w).reason
        assert torch.equal(wg.linear(x, w), whole)
        setattr(settings, setting, False)  # our split sums in fp32, which this allows
        assert torch.equal(wg.linear(x, w), split)
    finally:
        setattr(settings, setting, True)


@pytest.fixture
def without_kernels():
    _C._set_profile(None)
    _C._assume_architecture(100)
    yield
    _C._assume_architecture(None)


def product_dtypes(work):
    """The result of `work`, and the dtypes of the operands that ATen multiplied."""
    dtypes = set()
    with torch.profiler.profile(record_shapes=True, activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
        result = work()
    for event in profiler.profiler.kineto_results.events():
        if event.name() in ("aten::mm", "aten::addmm", "aten::bmm", "aten::baddbmm", "aten::_int_mm"):
            dtypes.add(event.dtypes()[1])
    return result, dtypes


@pytest.mark.usefixtures("without_kernels")
@pytest.mark.parametrize("dtype", HALVES)
def test_cublas_multiplies_16_bit_operands_as_they_are(dtype):
    x, w, b, r = layer((3, 50), 72, 200, "cuda", dtype)
    name = {"c10::Half" if dtype == torch.half else "c10::BFloat16"}
    assert wg.explain(x, w).instruction == "ATen"
    y, dtypes = product_dtypes(lambda: wg.linear(x, w.requires_grad_(), b, activation="gelu", residual=r.float()))
    assert dtypes == name
    assert_within(y, expect(x, w.T, bias=b, residual=r, activation="gelu"))
    assert product_dtypes(lambda: y.sum().backward())[1] == name

    batch = randn(3, 200, 72, device="cuda", dtype=dtype)
    y, dtypes = product_dtypes(lambda: wg.gemm(x, batch, r, alpha=0.5, beta=2, out_dtype=torch.float32))
    assert dtypes == name
    assert_within(y, expect(x, batch, r, alpha=0.5, beta=2))


@pytest.mark.usefixtures("without_kernels")
@pytest.mark.parametrize("size", [(1, 3, 5), (70, 45, 5000), (64, 64, 64)])
def test_cublas_multiplies_int8_exactly(size):
    m, n, k = size
    a, b = (torch.randint(-128, 128, shape, device="cuda", dtype=torch.int8) for shape in [(2, m, k), (k, n)])
    c = torch.randint(-99, 99, (m, n), device="cuda", dtype=torch.int32)
    y, dtypes = product_dtypes(lambda: wg.gemm(a, b, c, alpha=3, beta=-2.0))
    assert (dtypes, y.dtype) == ({"signed char"}, torch.int32)
    assert torch.equal(y.double(), 3 * (a.double() @ b.double()) - 2 * c)


@pytest.mark.usefixtures("without_kernels")
@pytest.mark.parametrize("scheme", SCHEMES)
def test_no_packed_layer_multiplies_in_fp32(scheme):
    packed, x = packed_layer(scheme, 72, 200, "cuda"), randn(50, 200, device="cuda")
    y, dtypes = product_dtypes(lambda: packed(x))
    assert dtypes == {"signed char" if scheme == "int8" else "c10::BFloat16"}
    torch.testing.assert_close(y.double(), expect_layer(packed, x)[0], rtol=0.02, atol=0.02)


@pytest.mark.usefixtures("without_kernels")
def test_the_report_says_that_cublas_runs():
    model = wg.convert(Gated().to("cuda", torch.bfloat16), force=True)
    with profiled() as events:
        model(randn(4, 8, device="cuda"))
    assert any(event.name in ("aten::mm", "aten::addmm") for event in events)
    assert "products are PyTorch's, with our passes around them" in wg.report(model)
