"""Every kernel of the table with a sparse or quantized weight, against float64."""

import pytest
import torch
from support.kernel_runner import DTYPES, columns_for, forced, kernel_params, kind_of
from support.oracle import ACTIVATIONS, among_nans, randn
from support.packed import GROUPED, packed_layer, sparsified
from support.packed_runner import KINDS, Product

import warpgemm as wg
from warpgemm import _C
from warpgemm._packed import fused

pytestmark = pytest.mark.gpu


def each_kernel(wanted=lambda kernel: True):
    return pytest.mark.parametrize("index", kernel_params(lambda kernel: kind_of(kernel) in KINDS and wanted(kernel)))


@each_kernel()
def test_ragged_sizes_and_each_size_of_group(index):
    kernel = _C._kernels()[index]
    rows, columns, depth = kernel.tile
    sizes = [(1, 1, 1), (3, 5, 7), (5, 8, 0), (rows, columns, depth), (rows + 1, columns + 8, depth + 1)]
    sizes += [(3 * rows - 1, 3 * columns - 1, (2 * kernel.stages + 1) * depth - 3), (2500, 3000, 200)]
    for m, n, k in sizes:
        n = columns_for(kernel, n)
        for group in (32, 64, 128) if kind_of(kernel) in GROUPED else (128,):
            product = Product(index, m, n, k, group)
            product.check(bias=among_nans(product.values(n)), residual=among_nans(product.values(m, n)))


@each_kernel()
def test_each_activation_and_combination_of_steps(index):
    for m, n in [(300, 392), (77, 131)]:
        product = Product(index, m, n, 136)
        for activation in ACTIVATIONS:
            product.check(bias=product.values(n), activation=activation)
        steps = {"bias": product.values(n), "c": product.values(m, n), "residual": product.values(m, n), "saves": True}
        for chosen in range(2 ** len(steps)):
            product.check(
                activation="silu",
                **{name: value for bit, (name, value) in enumerate(steps.items()) if chosen >> bit & 1},
            )


@each_kernel()
def test_any_layout_and_fp32_results(index):
    for layout in ({"offset": 1}, {"transposed": True}):
        product = Product(index, 200, 264, 72, **layout)
        full = product.values(200, 264)
        for view in (among_nans(full, **layout), full[0], full[:, :1]):
            product.check(residual=view, bias=product.values(2 * 264)[1::2])
    if kind_of(product.kernel) != "fp8_block" and (product.x_scale is None or product.dtype == torch.bfloat16):
        is_scaled = product.x_scale is not None
        bias = product.values(264, dtype=torch.float32 if is_scaled else None)
        product.check(bias=bias, residual=full.float(), activation="gelu", saves=True, out_dtype=torch.float32)
    batched = Product(index, (3, 150), 200, 72)  # framed, so the batch does not merge with the rows
    batched.check(bias=batched.values(200), residual=batched.values(3, 150, 200))


@each_kernel(lambda kernel: kernel.can_split_in_cluster)
def test_a_split_k_with_the_whole_epilogue(index):
    for m, n, k in [(3, 8, 7), (200, 264, 1100), (77, columns_for(_C._kernels()[index], 131), 700)]:
        product = Product(index, m, n, k, group=64 if m == 77 else 128)
        for split in (2, 3, 8):
            epilogue = {"bias": product.values(n), "residual": product.values(m, n), "activation": "gelu"}
            product.check(split=split, saves=True, **epilogue)
            assert torch.equal(product.run(split=split)[0], product.run(split=split)[0])


@each_kernel(lambda kernel: kind_of(kernel) not in ("row_scaled", "fp8_block"))
def test_small_integers_are_exact(index):
    kernel = _C._kernels()[index]
    dtype, top = DTYPES[kernel.results], {"sparse": 4, "int4_weight": 8}.get(kind_of(kernel), 128)
    x, numbers = (
        torch.randint(-3, 4, (333, 1024), device="cuda").to(dtype),
        torch.randint(-top, top, (520, 1024), device="cuda"),
    )
    if kind_of(kernel) == "sparse":
        weight = wg.compress((numbers := sparsified(numbers)).to(dtype))
    else:
        scale = torch.ones(520, 8 if kind_of(kernel) in GROUPED else 1)
        weight = wg.QuantizedLinear.from_quantized(numbers, scale, kind_of(kernel), dtype=dtype).weight
    out_dtype = dtype if kernel.is_lean else torch.float32
    with forced(index):
        assert torch.equal(wg.linear(x, weight, out_dtype=out_dtype), (x.double() @ numbers.double().T).to(out_dtype))


def family_of(kernel):
    return kernel.instruction, int(kernel.arch), kind_of(kernel), kernel.dtype, kernel.results


@pytest.mark.hopper
@pytest.mark.parametrize("family", sorted({family_of(k) for k in _C._kernels() if kind_of(k) in KINDS}), ids=str)
def test_the_kernels_of_one_instruction_give_the_same_bits(family):
    indices = [index for index, kernel in enumerate(_C._kernels()) if family_of(kernel) == family]
    product = Product(indices[0], 200, 264, 1000)
    bias, residual, results = product.values(264), product.values(200, 264), []
    for product.index in indices:
        unaligned = [] if _C._kernels()[product.index].is_lean else [among_nans(residual, offset=1)]
        for source in (residual, *unaligned):  # the second takes the direct form of the epilogue
            results.append(product.run("gelu", bias=bias, residual=source)[0])
    assert all(torch.equal(result, results[0]) for result in results)


@each_kernel(lambda kernel: kind_of(kernel) in GROUPED and kernel.instruction == "wgmma")
@pytest.mark.parametrize("rows", [(768, 384), (1536, 768, 256)], ids=str)
def test_a_stack_gives_each_layers_own_bits(index, rows):
    kernel = _C._kernels()[index]
    layers = [packed_layer(kind_of(kernel), n, 720, "cuda", DTYPES[kernel.results], False, group_size=64) for n in rows]
    x, weights = randn(150, 720, device="cuda", dtype=DTYPES[kernel.results]), [layer.weight for layer in layers]
    with forced(index):
        for together, layer in zip(fused.linears(x, weights, [None] * len(rows), True), layers, strict=True):
            assert together._is_view()
            assert torch.equal(together, layer(x))
