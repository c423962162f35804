"""One product on any kernel of the table, of whatever kind, against float64."""

from support import experts, formulas, layer, loss, packed_runner
from support.kernel_runner import DTYPES, Runner, kind_of
from warpgemm import _C


def check_kernel(index, is_aligned=True, split=1):
    """Three tiles each way with ragged edges, and enough of K to go round the stages."""
    kernel = _C._kernels()[index]
    if kernel.is_grouped:
        experts.check_kernel(index)
        return
    if kind_of(kernel) in formulas.KINDS:
        formulas.check_kernel(index, is_aligned, split)
        return
    if kernel.has_limits:
        loss.check_kernel(index, is_aligned)
        return
    if kind_of(kernel) in layer.KINDS:
        layer.check_kernel(index, DTYPES[kernel.dtype], split)
        return
    rows, columns, depth = (max(size, 16) for size in kernel.tile)
    m, n, k = 3 * rows - 1, 3 * columns - (8 if is_aligned else 1), (kernel.stages + 2) * depth - 16
    if kind_of(kernel) in packed_runner.KINDS:
        product = packed_runner.Product(index, m, n, k)
        product.check(bias=product.values(n), residual=product.values(m, n), activation="gelu", split=split)
        return
    run = Runner(index)
    run.options = {"cluster_splits": split}
    if kind_of(kernel) == "linear":
        run.check(*run.operands(m, n, k), bias=run.values(n), residual=run.values(m, n), activation="gelu")
    elif kind_of(kernel) == "gated":
        run.check_gated(m, n, k)
    else:
        run.check_backward(m, n // 8 * 8, k)  # other widths take a pass of their own
