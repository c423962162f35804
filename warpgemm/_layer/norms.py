"""Runs a norm that was found in other people's code, on whatever tensors a call brings."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from warpgemm._linear.functional import has_subclass
from warpgemm._packed.modules import QuantizedLinear
from warpgemm._packed.weight import INPUT_FORMATS, attach_quantized
from warpgemm._runtime.parity import is_autocasting, product_dtype

# ruff: noqa: ANN401 - that code may pass anything

MOST_COLUMNS = 8192  # that the kernels take, in multiples of 8

_add_rms_norm = torch.ops.warpgemm.add_rms_norm.default
_add_layer_norm = torch.ops.warpgemm.add_layer_norm.default
_quantizing_norm = torch.ops.warpgemm._quantizing_norm.default


@dataclass(frozen=True)
class NormFormula:
    """What the code computes."""

    is_centered: bool
    eps: float
    weight_offset: float
    columns: int | None  # if the code names them
    keeps_layout: bool  # as element-wise code does. PyTorch's LayerNorm gives a contiguous result, like ours
    keeps_input: bool  # for its backward pass, so that the code around it cannot change that tensor in place
    # The result's dtype, by those of the input and of the parameters, and by whether CUDA's autocast is on.
    dtypes: dict[tuple[torch.dtype, torch.dtype, bool], torch.dtype] = field(compare=False)

    def __str__(self) -> str:
        return "LayerNorm" if self.is_centered else "RMSNorm"


def is_ordinary(value: Any) -> bool:
    """Whether it is a tensor that our ops take."""
    is_plain = type(value) is Tensor or (isinstance(value, Tensor) and not has_subclass(value))
    return is_plain and value.layout == torch.strided and not value.is_nested


def _is_row_major(x: Tensor) -> bool:
    if x.is_contiguous():
        return True
    strides = [stride for size, stride in zip(x.shape, x.stride(), strict=True) if size != 1]
    return all(strides[i] >= strides[i + 1] for i in range(len(strides) - 1))


def _obstacle(formula: NormFormula, x: Tensor, weight: Any, bias: Any) -> str | None:
    columns = x.shape[-1] if x.dim() else 0
    for parameter in (weight, bias):
        if parameter is not None and not (
            is_ordinary(parameter) and parameter.shape == (columns,) and parameter.device == x.device
        ):
            return "a parameter is a tensor subclass, is on another device, or has another width"
    if bias is not None and weight is not None and bias.dtype != weight.dtype:
        return "its weight and bias differ in dtype"
    if columns == 0 or formula.columns not in (None, columns):
        return "its input has another width"
    if x.is_cuda and (columns % 8 != 0 or columns > MOST_COLUMNS):
        return f"the kernels take multiples of 8 up to {MOST_COLUMNS} columns"
    return "its input is transposed" if formula.keeps_layout and not _is_row_major(x) else None


def _input_format(reader: QuantizedLinear, dtype: torch.dtype, *tensors: Any) -> tuple[int, bool] | None:
    """In which the norm's kernel is to give its result too. A tracer or a gradient would not follow that."""
    if reader._scheme not in INPUT_FORMATS or dtype != tensors[0].dtype or torch.compiler.is_compiling():
        return None
    needs_gradient = torch.is_grad_enabled() and any(one is not None and one.requires_grad for one in tensors)
    return None if needs_gradient else INPUT_FORMATS[reader._scheme]


def normalize(
    formula: NormFormula,
    feeds_products: bool,
    may_change: bool,
    x: Any,
    residual: Any,
    weight: Any,
    bias: Any,
    reader: Any,
) -> tuple[Tensor, Tensor] | str:
    """The norm of `x + residual`, and that sum; or why the original code must run.

    If only products read the norm, it is rounded at once to the dtype that autocast would give them. If later
    code may change `x` in place, as the original allows when it works on a wider copy, the kernel gets a copy too.
    `reader` is the first layer to read the norm, if only fused steps do. The kernel quantizes the input for it.
    """
    if not is_ordinary(x) or not (residual is None or is_ordinary(residual)):
        return "its input is not a plain tensor"
    if residual is not None and not (
        residual.shape == x.shape
        and (residual.dtype, residual.device) == (x.dtype, x.device)
        and x.is_contiguous()
        and residual.is_contiguous()
    ):
        x, residual = x + residual, None
    if reason := _obstacle(formula, x, weight, bias):
        return reason
    parameter = weight if weight is not None else x if bias is None else bias
    autocasts = is_autocasting(x)
    dtype = formula.dtypes.get((x.dtype, parameter.dtype, autocasts and x.is_cuda))
    if dtype is None:
        return "it is fused only in float32 and one 16-bit dtype"
    if feeds_products and autocasts and x.dtype in (torch.float32, narrow := product_dtype(x)):
        dtype = narrow
    if may_change and torch.is_grad_enabled() and (x.requires_grad or parameter.requires_grad):
        x = x if formula.keeps_input and not (autocasts and x.itemsize == 2) else x.clone()
    if type(reader) is QuantizedLinear and (input_format := _input_format(reader, dtype, x, residual, weight, bias)):
        constants = formula.eps, formula.weight_offset, formula.is_centered
        y, total, *quantized = _quantizing_norm(x, residual, weight, bias, *constants, *input_format)
        attach_quantized(y, input_format, *quantized)
        return y, x if residual is None else total
    op, parameters = (_add_layer_norm, (weight, bias)) if formula.is_centered else (_add_rms_norm, (weight,))
    y, total = op(x, residual, *parameters, eps=formula.eps, weight_offset=formula.weight_offset, out_dtype=dtype)
    return y, total
