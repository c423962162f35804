"""The suites of sparse and quantized weights. Each is against bf16 cuBLAS, and PyTorch's op of its kind."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import warpgemm as wg
from benchmarks.suites import LAYERS, Case, Function, Size
from warpgemm._packed.tensors import plain
from warpgemm._packed.weight import INPUT_FORMATS

# ruff: noqa: ANN401 - each suite prepares operands of its own

ROWS = (16, 512, 8192)
GROUP = 128


def _cases(suite: str, work: str, rows: tuple[int, ...], shrinks: int, **contest: Any) -> Iterator[Case]:
    """On the last three Llama layers. `prepare` returns dense operands with the packed ones' values, and then those."""
    for m in rows:
        for n, k in LAYERS[1:4]:
            size: Size = (m, n, k)
            peers: dict[str, Function] = {"cuBLAS": lambda x, w, *_: F.linear(x, w)}
            yield Case(suite, work, size, (((m, k), 1.0), ((n, k), k**-0.5)), peers=peers, shrinks=shrinks, **contest)


def _sparse(x: Tensor, weight: Tensor) -> list[Any]:
    weight = wg.prune(weight)
    return [x, weight, wg.compress(weight), torch._cslt_compress(weight)]


def _cusparselt(transposes: bool) -> Function:
    """With the algorithm that its own search finds. A row-major result is its option, or else a copy."""
    found: dict[object, dict[str, int]] = {}

    def call(x: Tensor, weight: Tensor, _: Any, packed: Tensor) -> Tensor:
        if (key := (x.shape, weight.shape)) not in found:
            search = torch._C._cusparselt.mm_search(packed, x.T, None, None, None, transposes)  # type: ignore[attr-defined]
            found[key] = dict(zip(("alg_id", "split_k", "split_k_mode"), search, strict=False))
        y = torch._cslt_sparse_mm(packed, x.T, transpose_result=transposes, **found[key])  # type: ignore[arg-type]
        return y if transposes else y.T.contiguous()

    return call


def _scaled(scheme: str, x: Tensor, weight: Tensor) -> list[Any]:
    dtype = torch.float8_e4m3fn if scheme == "fp8" else torch.int8
    (a, a_scale), (b, b_scale) = wg.quantize_rows(x, dtype), wg.quantize_rows(weight, dtype)
    dense = [(values.float() * scale).to(x.dtype) for values, scale in ((a, a_scale), (b, b_scale))]
    padded = F.pad(a.view(torch.int8), (0, 0, 0, max(32 - len(a), 0)))  # `_int_mm` refuses 16 rows
    return [
        *dense,
        a,
        b,
        a_scale,
        b_scale,
        padded,
        x,
        wg.QuantizedLinear.from_quantized(b, b_scale, scheme, dtype=x.dtype),
    ]


def _scaled_mm(_x: Tensor, _w: Tensor, a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, *_: Any) -> Tensor:
    return torch._scaled_mm(a, b.T, a_scale, b_scale.T, out_dtype=torch.bfloat16, use_fast_accum=False)


def _block_scaled(x: Tensor, weight: Tensor) -> list[Any]:
    layer = wg.QuantizedLinear.from_linear(_as_layer(weight), "fp8_block")
    a, a_scales = torch.ops.warpgemm._quantize_rows(x, *INPUT_FORMATS["fp8_block"])
    rounded = (a.float() * a_scales.T.repeat_interleave(GROUP, 1)).to(x.dtype)
    b, b_scales = plain(layer.weight_values).view(a.dtype), plain(layer.weight_metadata).view(torch.float32)
    return [rounded, layer.dequantize(), a, b, a_scales, b_scales, x, layer]


def _as_layer(weight: Tensor) -> nn.Linear:
    layer = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    layer.weight = nn.Parameter(weight)
    return layer


def _block_scaled_product(
    _x: Tensor, _w: Tensor, a: Tensor, b: Tensor, a_scales: Tensor, b_scales: Tensor, *rest: Any
) -> Any:
    x, layer = rest
    return torch.ops.warpgemm._packed_linear(
        x, b, b_scales, None, None, *layer.weight._arguments(), x_values=a, x_scales=a_scales
    )


def _block_scaled_mm(
    _x: Tensor, _w: Tensor, a: Tensor, b: Tensor, a_scales: Tensor, b_scales: Tensor, *_: Any
) -> Tensor:
    return torch._scaled_mm(a, b.T, a_scales.T, b_scales.T, out_dtype=torch.bfloat16)


def _int8_groups(x: Tensor, weight: Tensor) -> list[Any]:
    layer = wg.QuantizedLinear.from_linear(_as_layer(weight), "int8_grouped_weight")
    return [x, layer.dequantize(), layer]


def _int8_weight(x: Tensor, weight: Tensor) -> list[Any]:
    layer = wg.QuantizedLinear.from_quantized(*wg.quantize_rows(weight, torch.int8), "int8_weight", dtype=x.dtype)
    return [x, layer.dequantize(), layer]


def _int4(x: Tensor, weight: Tensor) -> list[Any]:
    groups = weight.unflatten(1, (-1, GROUP))
    scales = groups.abs().amax(-1) / 7
    numbers = ((groups / scales[..., None]).round() + 8).flatten(1).byte()
    layer = wg.QuantizedLinear.from_quantized(numbers, scales, "int4_weight", zero_point=8)
    theirs = torch._convert_weight_to_int4pack(numbers[:, ::2] << 4 | numbers[:, 1::2], 8)
    return [x, layer.dequantize(), layer, theirs, torch.stack([scales.T, torch.zeros_like(scales.T)], -1)]


def _act_order(x: Tensor, weight: Tensor) -> list[Any]:
    """Last comes the same layer without the order, whose result is another."""
    layer = _int4(x, weight)[2]
    ordered = layer.weight
    ordered._order = torch.randperm(weight.shape[1], device=x.device, dtype=torch.int32)[None]
    return [x, ordered._dense(), partial(F.linear, weight=ordered), layer]


def _layer(x: Tensor, _: Tensor, layer: nn.Module, *_others: Any) -> Any:
    return layer(x)


def cases(suite: str) -> Iterator[Case]:
    """Of one of `PACKED_NAMES`."""
    rivals: dict[str, Function]
    if suite == "sparse":
        rivals = {"cuSPARSELt": _cusparselt(True), "cuSPARSELt, then a copy": _cusparselt(False)}
        for m in ROWS:
            ours: Function = lambda x, _w, weight, _: wg.sparse_linear(x, weight)  # noqa: E731
            yield from _cases(suite, f"{m} rows", (m,), 2, ours=ours, prepare=_sparse, rivals=rivals)
    elif suite in ("fp8", "int8"):
        prepare = partial(_scaled, suite)
        rivals = {"_scaled_mm": _scaled_mm} if suite == "fp8" else {"_int_mm": lambda *t: torch._int_mm(t[6], t[3].T)}
        ours = lambda *t: wg.scaled_linear(*t[2:6], out_dtype=torch.bfloat16)  # noqa: E731
        yield from _cases(suite, "product", ROWS, 2, ours=ours, prepare=prepare, rivals=rivals, inexact=("_int_mm",))
        yield from _cases(suite, "whole layer", ROWS, 2, ours=lambda *t: t[8](t[7]), prepare=prepare)
    elif suite == "fp8_block":
        rivals = {"_scaled_mm": _block_scaled_mm}
        for m in ROWS:
            yield from _cases(
                suite, f"{m} rows", (m,), 2, ours=_block_scaled_product, prepare=_block_scaled, rivals=rivals
            )
        yield from _cases(suite, "whole layer", ROWS, 2, ours=lambda *t: t[7](t[6]), prepare=_block_scaled)
    elif prepare_layer := {"int8_weight": _int8_weight, "int8_grouped_weight": _int8_groups}.get(suite):
        for m in ROWS:
            yield from _cases(suite, f"{m} rows", (m,), 2, ours=_layer, prepare=prepare_layer)
    elif suite == "act_order":
        rivals = {"without it": lambda x, _w, _, layer: layer(x)}
        for m in (1, *ROWS):
            work = f"{m} rows" if m > 1 else "1 row"
            yield from _cases(
                suite, work, (m,), 4, ours=_layer, prepare=_act_order, rivals=rivals, inexact=tuple(rivals)
            )
    else:
        rivals = {
            "_weight_int4pack_mm": lambda x, _w, _, packed, scales: torch._weight_int4pack_mm(x, packed, GROUP, scales)
        }
        yield from _cases(suite, "1 and 16 rows", (1, 16), 4, ours=_layer, prepare=_int4, rivals=rivals)
        yield from _cases(suite, "64 rows", (64,), 4, ours=_layer, prepare=_int4, rivals=rivals)
        for m in ROWS[1:]:
            yield from _cases(suite, f"{m} rows", (m,), 4, ours=_layer, prepare=_int4)
