import enum
from collections.abc import Callable, Sequence

import torch

class OpClass(enum.IntEnum):
    Simt = 0
    TensorOp = 1
    WmmaTensorOp = 2
    SparseTensorOp = 3

class Arch(enum.IntEnum):
    Sm50 = 50
    Sm60 = 60
    Sm61 = 61
    Sm70 = 70
    Sm72 = 72
    Sm75 = 75
    Sm80 = 80
    Sm86 = 86
    Sm89 = 89
    Sm90 = 90
    Sm100 = 100
    Sm120 = 120

class Plan:
    @property
    def kernel(self) -> str | None: ...
    @property
    def op_class(self) -> OpClass | None: ...
    @property
    def arch(self) -> Arch | None: ...
    @property
    def tile(self) -> tuple[int, int, int] | None: ...
    @property
    def instruction(self) -> str: ...
    @property
    def reason(self) -> str: ...
    @property
    def source(self) -> str | None: ...

class _Kernel:
    name: str
    dtype: str
    instruction: str
    epilogue: str
    packing: str
    results: str
    tile: tuple[int, int, int]
    a_is_k_major: bool
    b_is_k_major: bool

    def runs_on(self, capability: int, shared_bytes: int, /) -> bool: ...

_PRODUCT_KINDS: tuple[str, ...]
_BAND_ROWS: tuple[int, ...]
_ACTIVATIONS: tuple[str, ...]

def _explain(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    residual: torch.Tensor | None,
    activation: str | None,
    out_dtype: torch.dtype | None,
    op_class: int | None,
    has_subclass: bool,
) -> Plan: ...
def _explain_packed(
    x: torch.Tensor,
    values: torch.Tensor,
    metadata: torch.Tensor,
    bias: torch.Tensor | None,
    residual: torch.Tensor | None,
    in_features: int,
    scheme: int,
    group: int,
    activation: str | None,
    out_dtype: torch.dtype | None,
    /,
) -> Plan: ...
def _mode_codes() -> tuple[int, bool]: ...
def _set_modes(arch: int | None, batch_invariant: bool, /) -> None: ...
def _kernels() -> list[_Kernel]: ...
def _rates() -> dict[str, float]: ...
def _estimates(
    size: tuple[int, int, int],
    like: int,
    is_activated: bool,
    extra_tiles: int,
    sums_rows: bool,
    code: tuple[int, int, int, bool],
    rates: dict[str, float],
    /,
) -> dict[tuple[int, int, int, int, int, int], float]: ...
def _force_kernel(
    index: int | None,
    cluster_splits: int = 1,
    workspace_splits: int = 1,
    rows: int = 0,
    cluster_m: int = 1,
    cluster_n: int = 1,
) -> None: ...
def _products() -> list[tuple[str, str, str, str | None, str | None]]: ...
def _build_targets() -> list[tuple[int, bool]]: ...
def _assume_architecture(capability: int | None, /) -> None: ...
def _set_profile(profile: tuple[str, dict[str, float], dict[str, int]] | None, /) -> None: ...
def _describe_gpu(index: int, /) -> tuple[str, tuple[int, int, int, bool] | None]: ...
def _routes_on(index: int, /) -> tuple[bool, bool]: ...
def _call_layer(x: object, parameters: object, is_converted: bool, /) -> torch.Tensor | None: ...
def _with_source(plan: Plan | None, reason: str, source: str | None, /) -> Plan: ...

_TENSOR_MAP_ALIGNMENT: int
_Slots = Sequence[tuple[int, bool]]
_Tensors = Sequence[torch.Tensor]

class _CompiledFormula:
    def __init__(
        self, inputs: _Slots, outputs: _Slots, is_long: bool, compiler: Callable[[int, int], bytes], /
    ) -> None: ...
    def multiply(
        self, x: torch.Tensor, weights: _Tensors, tensors: _Tensors, saves: bool, arch: int, batch_invariant: bool, /
    ) -> list[torch.Tensor] | None: ...
    def explain(
        self, x: torch.Tensor, weights: _Tensors, tensors: _Tensors, saves: bool, arch: int, batch_invariant: bool, /
    ) -> Plan: ...
    def apply(self, inputs: Sequence[torch.Tensor | None], dtype: torch.dtype, /) -> list[torch.Tensor]: ...
