"""Runs a sparse or quantized product on one kernel of the table, whatever the planner would choose."""

import torch

import warpgemm as wg
from support.kernel_runner import ACTIVATION_CODES, DTYPE_CODES, DTYPES, expecting, forced, kind_of, refuses
from support.oracle import among_nans, assert_within, randn
from support.packed import exact_weight, expect_scaled, packed_layer, quantized_in_blocks
from warpgemm import _C
from warpgemm._packed.weight import SCHEMES

KINDS = ("sparse", "int8_weight", "int4_weight", "row_scaled", "fp8_block", "int8_grouped_weight")
NARROW = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2, "int8": torch.int8}


def framed(tensor, **layout):
    """8-bit values are framed by 99."""
    return (
        among_nans(tensor.view(torch.int8), **layout).view(tensor.dtype)
        if tensor.itemsize == 1
        else among_nans(tensor, **layout)
    )


class Product:
    """Operands for one kernel, each with poison past its edges."""

    def __init__(self, index, m, n, k, group=128, **layout):
        self.index, self.kernel = index, _C._kernels()[index]
        self.dtype, is_scaled = DTYPES[self.kernel.results], kind_of(self.kernel) == "row_scaled"
        self.scheme = kind_of(self.kernel) if not is_scaled else "int8" if self.kernel.dtype == "int8" else "fp8"
        self.is_fp8 = self.scheme.startswith("fp8")
        layer = packed_layer(self.scheme, n, k, "cuda", self.dtype, group_size=group)
        if self.scheme == "int8_grouped_weight":  # rounding leaves every zero point at 0
            layer.weight_metadata |= torch.randint_like(layer.weight_metadata, -40, 40) & 255
        elif self.scheme == "fp8_block":  # and gives every block much the same scale
            layer.weight_metadata += torch.randint_like(layer.weight_metadata, -2, 2) << 23
        self.x, self.x_scale = self.values(*m if isinstance(m, tuple) else (m,), k), None
        self.exact = self.x.double(), exact_weight(layer)
        if is_scaled:
            self.x, self.x_scale = wg.quantize_rows(self.x * self.x[..., :1].float().exp(), NARROW[self.kernel.dtype])
            self.exact = self.x.double() * self.x_scale, self.exact[1]
        elif self.scheme == "fp8_block":
            self.x, self.x_scale, exact = quantized_in_blocks(self.x * self.x[..., :1].float().exp())
            self.exact = exact, self.exact[1]
        values, metadata, self.group = layer.weight_values.detach(), layer.weight_metadata, layer.weight._group
        values = values.view(torch.float8_e4m3fn) if self.is_fp8 else values
        self.x, self.weight = framed(self.x, **layout), framed(values, **layout)
        self.metadata = metadata if self.group and not self.is_fp8 else among_nans(metadata.view(torch.float32))

    def values(self, *shape, dtype=None):
        return randn(*shape, device="cuda", dtype=dtype or self.dtype)

    def run(self, activation=None, c=None, bias=None, residual=None, saves=False, out_dtype=None, split=1):
        weight = (self.weight, self.metadata, SCHEMES.index(self.scheme), self.group)
        codes = ACTIVATION_CODES[activation], DTYPE_CODES[out_dtype or self.dtype]
        with forced(self.index, cluster_splits=split):
            return torch.ops.warpgemm._packed(self.x, *weight, self.x_scale, c, bias, residual, *codes, saves, -1)

    def check(self, saves=False, out_dtype=None, split=1, **epilogue):
        with expecting(is_refused := refuses(self.kernel, len(self.weight), out_dtype or self.dtype, **epilogue)):
            y, saved = self.run(saves=saves, out_dtype=out_dtype, split=split, **epilogue)
        if is_refused:
            return
        assert y.dtype == (out_dtype or self.dtype)
        assert_within(y, expect_scaled(*self.exact, self.is_fp8, **epilogue))
        if saves:
            before = {**epilogue, "activation": None, "residual": None}
            assert_within(saved, expect_scaled(*self.exact, self.is_fp8, **before))
