"""Matrix products with fused epilogues for PyTorch."""

from warpgemm._convert import convert, revert
from warpgemm._functional import explain, gemm, linear
from warpgemm._headers import include_dir
from warpgemm._modes import use_arch
from warpgemm._modules import FusedLinear, Linear
from warpgemm._native import Arch, OpClass, Plan

__all__ = [
    "Arch",
    "FusedLinear",
    "Linear",
    "OpClass",
    "Plan",
    "convert",
    "explain",
    "gemm",
    "include_dir",
    "linear",
    "revert",
    "use_arch",
]
__version__ = "0.1.0"

# Pickles then name `warpgemm.Linear`, whichever private file comes to hold it.
for _public in (Arch, FusedLinear, Linear, OpClass, Plan):
    _public.__module__ = __name__
