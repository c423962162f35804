"""Sparse and quantized weights with known values, and what a product with one should give."""

import itertools

import torch
from torch import nn

import warpgemm as wg
from support.devices import kernel_capability
from support.oracle import expect, randn

QUANTIZED = ["fp8", "int8", "int8_weight", "int4_weight", "fp8_block", "int8_grouped_weight"]
GROUPED = ("int4_weight", "int8_grouped_weight")
SCHEMES = ["sparse", *QUANTIZED]
BEFORE_HOPPER = [scheme for scheme in SCHEMES if scheme != "fp8_block"]  # those that have mma.sync kernels too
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
    _, scheme, _, _, group, *orders = state["weight_format"].tolist()
    if orders not in ([], [0]):
        stored = _stored_weight(values, metadata, scheme, rows, columns, group, layer.weight.dtype)
        order = state["weight_order"].long().repeat_interleave(rows // orders[0], 0)
        return stored.scatter(1, order, stored)
    return _stored_weight(values, metadata, scheme, rows, columns, group, layer.weight.dtype)


def _stored_weight(values, metadata, scheme, rows, columns, group, dtype):
    k = torch.arange(columns, device=values.device)
    if scheme == 0:
        places = metadata[k // 64, :rows, k % 64 // 8].T.long() >> k % 8 // 4 * 4
        first, second = (values[:, k // 4 * 2 + i].double() * ((places >> 2 * i & 3) == k % 4) for i in (0, 1))
        return first + second
    if scheme == 5:
        scales = metadata.view(torch.float32)[torch.arange(rows, device=k.device) // 128][:, k // 128]
        return values.view(torch.float8_e4m3fn).double() * scales
    if scheme == 6:
        parameters = metadata[k // group, :rows].T.contiguous()
        scales = (parameters & ~255).view(torch.float32).to(dtype)
        return ((values - (parameters << 24 >> 24)) * scales.double()).to(dtype).double()
    if scheme == 2:
        words = values.view(torch.int32)[:, k // 32 * 4 + k % 8 // 2] if columns else values.int()
        numbers, parameters = words >> k % 32 // 8 * 4 + k % 2 * 16 & 15, metadata[k // group, :rows].T.contiguous()
        scales = (parameters & ~255).view(torch.float32).to(dtype)
        return ((numbers - (parameters & 255)) * scales.double()).to(dtype).double()
    return (values.view(torch.float8_e4m3fn) if scheme == 4 else values).double() * metadata.view(torch.float32)[
        :, None
    ]


def expect_scaled(x, weight, is_fp8, **epilogue):
    """Of dequantized operands in float64, summed in fp32. Between promotions, fp8's sums keep only 13 bits or so."""
    exact, allowance = expect(x, weight.T, sums=torch.float32, **epilogue)
    argument, _ = expect(x, weight.T, **{**epilogue, "activation": None, "residual": None})
    steepness = 2 * argument.abs() + 1 if epilogue.get("activation") == "relu2" else 1.2
    return exact, allowance + is_fp8 * x.is_cuda * steepness * 2**-12 * (x.abs() @ weight.abs().T)


def quantized_in_blocks(x):
    """The values, the scales as the ops take them, and what the two stand for. Each block is quantized as a row."""
    columns = x.shape[-1]
    blocks = torch.nn.functional.pad(x, (0, -columns % 128)).unflatten(-1, (-(-columns // 128), 128))
    values, scales = wg.quantize_rows(blocks, torch.float8_e4m3fn)
    exact = (values.double() * scales).flatten(-2)[..., :columns]
    return values.flatten(-2)[..., :columns].contiguous(), scales[..., 0].movedim(-1, 0).contiguous(), exact


def in_random_order(layer, orders=1):
    """The same stored tensors, which now stand for shuffled columns."""
    state, device = layer.state_dict(), layer.weight.device
    state["weight_format"] = torch.tensor([2, *state["weight_format"].tolist()[1:5], orders])
    state["weight_order"] = torch.rand(orders, layer.in_features, device=device).argsort().int()
    layer.load_state_dict(state)
    return layer


def expect_layer(layer, x, **epilogue):
    scheme, x = getattr(layer, "scheme", "sparse"), x.detach()
    if scheme in EIGHT_BITS:
        values, scales = wg.quantize_rows(x, EIGHT_BITS[scheme])
        x = values.double() * scales
    weight, dtype = exact_weight(layer), layer.weight.dtype
    if scheme == "fp8_block":
        x = quantized_in_blocks(x)[2]
    exact, allowance = expect_scaled(x.double(), weight, scheme.startswith("fp8"), **{"bias": layer.bias, **epilogue})
    if scheme == "fp8_block" and not (x.is_cuda and kernel_capability() == (9, 0)):
        # Without a kernel, both operands are rounded to the layer's dtype.
        steepness = 2 * (x @ weight.T).abs() + 4 if epilogue.get("activation") == "relu2" else 1.2
        allowance = allowance + steepness * torch.finfo(dtype).eps * (x.abs() @ weight.abs().T)
    return exact, allowance


def packing(scheme):
    return {"sparse": True} if scheme == "sparse" else {"quantize": scheme}


def packed_block(scheme, bias=True, device="cpu", dtype=torch.float32):
    model = nn.Sequential(nn.Linear(64, 128, bias), nn.GELU(), nn.Linear(128, 64, bias)).to(device, dtype)
    for layer in model[::2]:
        layer.weight.data = wg.prune(layer.weight)
    return wg.convert(model, **packing(scheme))
