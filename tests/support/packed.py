"""Sparse and quantized weights with known values, and what a product with one should give."""

import itertools

import torch
from torch import nn

import warpgemm as wg
from support.oracle import expect, randn

QUANTIZED = ["fp8", "int8", "int8_weight", "int4_weight"]
SCHEMES = ["sparse", *QUANTIZED]
EIGHT_BITS = {"fp8": torch.float8_e4m3fn, "int8": torch.int8}

# Which of four columns are not zero: the six pairs, and everything with fewer.
PATTERNS = torch.tensor([bits for bits in itertools.product([0, 1], repeat=4) if sum(bits) <= 2])


def sparsified(weight):
    rows, columns = weight.shape
    mask = PATTERNS.to(weight.device)[torch.randint(len(PATTERNS), (rows, -(-columns // 4)), device=weight.device)]
    return weight * mask.flatten(1)[:, :columns]


def packed_layer(scheme, n, k, device, dtype=torch.bfloat16, bias=True, **keywords):
    dense = torch.nn.utils.skip_init(torch.nn.Linear, k, n, bias, device=device, dtype=dtype)
    with torch.no_grad():
        weight = randn(n, k, device=device, dtype=dtype, scale=max(k, 1) ** -0.5)
        dense.weight.copy_(sparsified(weight) if scheme == "sparse" else weight)
        if bias:
            dense.bias.normal_()
    if scheme == "sparse":
        return wg.SparseLinear.from_linear(dense)
    return wg.QuantizedLinear.from_linear(dense, scheme, **keywords)


def exact_weight(layer):
    """In float64, from the stored tensors as docs/formats.md describes them, and with none of the package's code."""
    state, rows, columns = layer.state_dict(), layer.out_features, layer.in_features
    values, metadata = state["weight_values"], state["weight_metadata"]
    _, scheme, _, _, group = state["weight_format"].tolist()
    k = torch.arange(columns, device=values.device)
    if scheme == 0:
        places = metadata[k // 64, :rows, k % 64 // 8].T.long() >> k % 8 // 4 * 4
        first, second = (values[:, k // 4 * 2 + i].double() * ((places >> 2 * i & 3) == k % 4) for i in (0, 1))
        return first + second
    if scheme == 2:
        words = values.view(torch.int32)[:, k // 32 * 4 + k % 8 // 2] if columns else values.int()
        numbers, parameters = words >> k % 32 // 8 * 4 + k % 2 * 16 & 15, metadata[k // group, :rows].T.contiguous()
        scales = (parameters & ~255).view(torch.float32).to(layer.weight.dtype)
        return ((numbers - (parameters & 255)) * scales.double()).to(layer.weight.dtype).double()
    return (values.view(torch.float8_e4m3fn) if scheme == 4 else values).double() * metadata.view(torch.float32)[
        :, None
    ]


def expect_scaled(x, weight, is_fp8, **epilogue):
    """Of dequantized operands in float64, summed in fp32. Between promotions, fp8's sums keep only 13 bits or so."""
    exact, allowance = expect(x, weight.T, sums=torch.float32, **epilogue)
    argument, _ = expect(x, weight.T, **{**epilogue, "activation": None, "residual": None})
    steepness = 2 * argument.abs() + 1 if epilogue.get("activation") == "relu2" else 1.2
    return exact, allowance + is_fp8 * x.is_cuda * steepness * 2**-12 * (x.abs() @ weight.abs().T)


def expect_layer(layer, x, **epilogue):
    scheme, x = getattr(layer, "scheme", "sparse"), x.detach()
    if scheme in EIGHT_BITS:
        values, scales = wg.quantize_rows(x, EIGHT_BITS[scheme])
        x = values.double() * scales
    return expect_scaled(x.double(), exact_weight(layer), scheme == "fp8", **{"bias": layer.bias, **epilogue})


def packing(scheme):
    return {"sparse": True} if scheme == "sparse" else {"quantize": scheme}


def packed_block(scheme, bias=True, device="cpu", dtype=torch.float32):
    model = nn.Sequential(nn.Linear(64, 128, bias), nn.GELU(), nn.Linear(128, 64, bias)).to(device, dtype)
    for layer in model[::2]:
        layer.weight.data = wg.prune(layer.weight)
    return wg.convert(model, **packing(scheme))
