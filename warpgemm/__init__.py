"""Matrix products with fused epilogues for PyTorch."""

from warpgemm import _backend, _pickling
from warpgemm._checkpoints import registration as _registration
from warpgemm._checkpoints.loading import from_pretrained
from warpgemm._convert.conversion import convert, revert
from warpgemm._convert.report import report
from warpgemm._epilogue.functional import epilogue
from warpgemm._experts.functional import grouped_linear, moe
from warpgemm._layer.functional import add_layer_norm, add_rms_norm, qkv_linear
from warpgemm._linear.functional import explain, gemm, linear
from warpgemm._linear.modules import FusedLinear, Linear
from warpgemm._loss.functional import linear_cross_entropy, linear_log_probs
from warpgemm._mlp.functional import gated_linear, gated_mlp, mlp
from warpgemm._mlp.modules import MLP, GatedMLP
from warpgemm._packed.modules import QuantizedLinear, SparseLinear
from warpgemm._packed.scaled import quantize_rows, scaled_linear
from warpgemm._packed.sparsity import SparseWeight, compress, decompress, prune, sparse_linear
from warpgemm._runtime import flops as _flops  # noqa: F401 - it registers with PyTorch
from warpgemm._runtime import profile as _profile
from warpgemm._runtime.headers import include_dir
from warpgemm._runtime.modes import batch_invariant, leave_sms_free, use_arch, use_aten_products
from warpgemm._runtime.native import Arch, OpClass, Plan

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
    "add_layer_norm",
    "add_rms_norm",
    "batch_invariant",
    "compress",
    "convert",
    "decompress",
    "epilogue",
    "explain",
    "from_pretrained",
    "gated_linear",
    "gated_mlp",
    "gemm",
    "grouped_linear",
    "include_dir",
    "leave_sms_free",
    "linear",
    "linear_cross_entropy",
    "linear_log_probs",
    "mlp",
    "moe",
    "prune",
    "qkv_linear",
    "quantize_rows",
    "report",
    "revert",
    "scaled_linear",
    "sparse_linear",
    "use_arch",
    "use_aten_products",
]
__version__ = "0.1.0"
_backend.add_to_cache_keys(__version__)
_registration.register_with_transformers()
_profile.load()

_pickling.fix_names(__name__, [globals()[name] for name in __all__])
