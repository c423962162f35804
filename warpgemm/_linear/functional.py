"""The functions: thin typed wrappers on the ops in `torch.ops.warpgemm`."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor

from warpgemm._linear.activations import Activation, activation_name
from warpgemm._packed.weight import PackedWeight
from warpgemm._runtime import modes, native
from warpgemm._runtime.native import OpClass, Plan

_linear: Callable[..., Tensor] = torch.ops.warpgemm.linear.default
_gemm: Callable[..., Tensor] = torch.ops.warpgemm.gemm.default
_activate: Callable[[Tensor, str, bool], Tensor] = torch.ops.warpgemm._activate.default

# Any subclass but these knows F.linear, but not our ops.
_PLAIN: tuple[type, ...] = (Tensor, torch.nn.Parameter, type(None))
_STAND_INS: tuple[type, ...] = (FakeTensor, FunctionalTensor)  # plain tensors, as tracing presents them

if torch.distributed.is_available():
    from torch.distributed._functional_collectives import AsyncCollectiveTensor

    from warpgemm._runtime import sharding

    _PLAIN += (AsyncCollectiveTensor,)  # a collective's result, which waits for it and then is a plain tensor


def check_plain(function: str, *tensors: Tensor | None) -> None:
    """Raises for a tensor subclass."""
    if has_subclass(*tensors):
        kind = next(type(tensor).__name__ for tensor in tensors if has_subclass(tensor))
        raise TypeError(f"warpgemm.{function}: an argument is a {kind}, but only plain tensors are taken")


def is_exporting_to_onnx() -> bool:
    """ONNX has no operator for our ops, so PyTorch's must be traced. The first two tests are the cheap ones."""
    return bool(torch.compiler.is_exporting() or torch._C._is_tracing()) and torch.onnx.is_in_onnx_export()


def has_subclass(*tensors: Tensor | PackedWeight | None) -> bool:
    """Whether a block must go layer by layer: for a packed weight, DTensor, or a tensor that is left to `F.linear`."""
    for tensor in tensors:
        if (
            type(tensor) not in _PLAIN
            and isinstance(tensor, (Tensor, PackedWeight))
            and (type(tensor) not in _STAND_INS or is_exporting_to_onnx())
        ):
            return True
    return False


def _code(op_class: OpClass | None) -> int | None:
    """A traced graph holds a plain int. Anything but an OpClass is left for the op to refuse by name."""
    return int(op_class) if isinstance(op_class, OpClass) else op_class


def activate(x: Tensor, activation: Activation) -> Tensor:
    """The activation alone, in ATen's ops."""
    name = activation_name(activation, "linear")
    return x if name is None else _activate(x, name, modes.is_batch_invariant())


def _check_packed_op_class(weight: PackedWeight, op_class: OpClass | None) -> None:
    own = OpClass.SparseTensorOp if weight._scheme == "sparse" else OpClass.TensorOp
    if op_class not in (None, own):
        raise ValueError(f"warpgemm.linear: op_class must be None or {own.name} for a {weight._scheme} weight")


def _linear_by_subclass(
    x: Tensor,
    weight: Tensor | PackedWeight,
    bias: Tensor | None,
    activation: str | None,
    residual: Tensor | None,
    out_dtype: torch.dtype | None,
    op_class: OpClass | None,
) -> Tensor:
    if isinstance(weight, PackedWeight):
        _check_packed_op_class(weight, op_class)
        return weight._linear(x, bias, activation, residual, out_dtype)
    is_distributed = torch.distributed.is_available() and sharding.are_distributed(x, weight, bias, residual)
    if op_class is not None and x.is_cuda and not is_distributed:
        raise ValueError("warpgemm.linear: no op_class multiplies tensor subclasses; leave it as None")
    if modes.is_batch_invariant():
        raise ValueError(
            "warpgemm: batch_invariant() cannot be kept for tensor subclasses, since F.linear would multiply or a "
            "collective would add; make this call outside it"
        )
    if not is_distributed:
        y = F.linear(x, weight, bias)
    elif sharding.divides_sums(weight):  # the rest must wait for the reduction
        y = _linear(x, weight, bias, op_class=_code(op_class), **modes.keywords)
    else:
        keywords = {"activation": activation, "out_dtype": out_dtype, "op_class": _code(op_class), **modes.keywords}
        return _linear(x, weight, bias, residual, **keywords)
    if out_dtype not in (None, y.dtype, torch.promote_types(y.dtype, torch.float32)):
        raise TypeError(f"warpgemm.linear: out_dtype is {out_dtype}, but the product is {y.dtype}")
    y = activate(y, activation)
    y = y if residual is None else y + residual
    return y if out_dtype is None else y.to(out_dtype)


def linear(
    x: Tensor,
    weight: Tensor | PackedWeight,
    bias: Tensor | None = None,
    *,
    activation: Activation = None,
    residual: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    op_class: OpClass | None = None,
) -> Tensor:
    """Computes `activation(x @ weight.T + bias) + residual` in one kernel, differentiably.

    Args:
        x: `[..., in_features]`, with any strides.
        weight: `[out_features, in_features]`, of the dtype of `x`; or that of a sparse or quantized layer.
        bias: `[out_features]`, or whatever else `F.linear` would broadcast.
        activation: None, "relu", "relu2", "gelu", "gelu_tanh", "quick_gelu", "silu", "sigmoid" or "tanh"; or PyTorch's
            own module or function for one, such as `nn.GELU()` or `F.silu`.
        residual: Broadcasts to the result. A float32 one promotes a 16-bit result, as `+` does.
        out_dtype: The dtype of `x`, or float32 beside 16-bit operands.
        op_class: Insists on a family of GPU kernels, and raises if none of them can run.
    """
    if activation is not None and type(activation) is not str:  # the op checks a name
        activation = activation_name(activation, "linear")
    if has_subclass(x, weight, bias, residual):
        return _linear_by_subclass(x, weight, bias, activation, residual, out_dtype, op_class)
    if activation is None and out_dtype is None and op_class is None and not modes.keywords:
        return _linear(x, weight, bias, residual)  # keywords are the slow way into the dispatcher
    return _linear(
        x,
        weight,
        bias,
        residual,
        activation=activation,
        out_dtype=out_dtype,
        op_class=_code(op_class),
        **modes.keywords,
    )


def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    bias: Tensor | None = None,
    activation: Activation = None,
    out_dtype: torch.dtype | None = None,
    op_class: OpClass | None = None,
) -> Tensor:
    """Computes `activation(alpha * a @ b + beta * c + bias)`, batched and broadcast as `torch.matmul`.

    `c` broadcasts to the result, may be float32 beside 16-bit operands, and is ignored, NaN included, if `beta` is 0.
    `bias` has one element for each column. The other arguments are as for `linear`.
    """
    return _gemm(
        a,
        b,
        c,
        bias,
        alpha=alpha,
        beta=beta,
        activation=activation_name(activation, "gemm"),
        out_dtype=out_dtype,
        op_class=_code(op_class),
        **modes.keywords,
    )


def explain(
    x: Tensor,
    weight: Tensor | PackedWeight,
    bias: Tensor | None = None,
    *,
    activation: Activation = None,
    residual: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    op_class: OpClass | None = None,
) -> Plan:
    """Says which kernel `linear` runs for these arguments under the current autocast state, and why."""
    activation = activation_name(activation, "linear")
    if isinstance(weight, PackedWeight):
        _check_packed_op_class(weight, op_class)
        tensors = (weight._in_own_order(x), weight.values, weight.metadata, bias, residual)
        return native.explain_packed(*tensors, *weight._arguments(), activation, out_dtype)
    if torch.distributed.is_available() and sharding.are_distributed(x, weight, bias, residual):
        activation = None if sharding.divides_sums(weight) else activation
        return explain(
            *sharding.local_operands(x, weight), activation=activation, out_dtype=out_dtype, op_class=op_class
        )
    by_subclass = has_subclass(x, weight, bias, residual)
    return native.explain(x, weight, bias, residual, activation, out_dtype, _code(op_class), by_subclass)
