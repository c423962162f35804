"""Matrix products with fused epilogues for PyTorch."""

from warpgemm import _backend, _flops  # noqa: F401 - they register with PyTorch
from warpgemm._block_modules import MLP, GatedMLP
from warpgemm._blocks import gated_linear, gated_mlp, mlp
from warpgemm._convert import convert, revert
from warpgemm._functional import explain, gemm, linear
from warpgemm._headers import include_dir
from warpgemm._modes import batch_invariant, leave_sms_free, use_arch
from warpgemm._modules import FusedLinear, Linear
from warpgemm._native import Arch, OpClass, Plan
from warpgemm._packed_modules import QuantizedLinear, SparseLinear
from warpgemm._report import report
from warpgemm._scaled import quantize_rows, scaled_linear
from warpgemm._sparse import SparseWeight, compress, decompress, prune, sparse_linear

__all__ = [
    "MLP",
    "Arch",
    "FusedLinear",
    "GatedMLP",
    "Linear",
    "OpClass",
    "Plan",
    "QuantizedLinear",
    "SparseLinear",
    "SparseWeight",
    "batch_invariant",
    "compress",
    "convert",
    "decompress",
    "explain",
    "gated_linear",
    "gated_mlp",
    "gemm",
    "include_dir",
    "leave_sms_free",
    "linear",
    "mlp",
    "prune",
    "quantize_rows",
    "report",
    "revert",
    "scaled_linear",
    "sparse_linear",
    "use_arch",
]
__version__ = "0.1.0"
_backend.add_to_cache_keys(__version__)

# Pickles then name `warpgemm.Linear`, whichever private file comes to hold it.
for _public in (MLP, Arch, FusedLinear, GatedMLP, Linear, OpClass, Plan, QuantizedLinear, SparseLinear, SparseWeight):
    _public.__module__ = __name__
