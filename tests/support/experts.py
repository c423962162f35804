"""Grouped products and mixtures of experts in plain PyTorch, and a check of each of their kernels."""

import torch
import torch.nn.functional as F

import warpgemm as wg
from support.kernel_runner import DTYPES, forced
from support.layer import assert_near, assert_same_function
from support.oracle import among_nans, randn
from warpgemm import _C
from warpgemm._packed import quantization

KINDS = ("grouped",)
ACTIVATIONS = {
    None: lambda x: x,
    "silu": F.silu,
    "gelu": F.gelu,
    "sigmoid": torch.sigmoid,
    "relu2": lambda x: x.relu() ** 2,
}
SIZES = [0, 1, 130, 0, 0, 7, 257, 64, 15, 0]  # none of the later groups begins on a multiple of 8


def offsets_of(sizes, device):
    return torch.tensor(sizes, device=device).cumsum(0).int()


def grouped_linear(x, weight, offsets, bias=None, activation=None):
    parts, begin = [], 0
    for group, end in enumerate(offsets.tolist()):
        end = min(max(end, begin), len(x))
        parts.append(
            ACTIVATIONS[activation](F.linear(x[begin:end], weight[group], None if bias is None else bias[group]))
        )
        begin = end
    return torch.cat([*parts, x.new_zeros(len(x) - begin, weight.shape[1])])


def moe(x, expert_index, expert_weight, gate_weight, up_weight=None, down_weight=None, activation="silu"):
    gates, ups = gate_weight.chunk(2, 1) if up_weight is None else (gate_weight, up_weight)
    total = x.new_zeros(len(x), down_weight.shape[1])
    for expert, (gate, up, down) in enumerate(zip(gates, ups, down_weight, strict=True)):
        tokens, slots = torch.where(expert_index == expert)
        hidden = ACTIVATIONS[activation](x[tokens] @ gate.T) * (x[tokens] @ up.T)
        total = total.index_add(0, tokens, hidden @ down.T * expert_weight[tokens, slots, None])
    return total


def our_moe(x, expert_index, expert_weight, gate_weight, up_weight=None, down_weight=None, **options):
    return wg.moe(x, expert_index, expert_weight, gate_weight, up_weight, down_weight, **options)


def grouped_tensors(rows, groups, n, k, device, dtype, bias=True):
    shapes = {
        "x": ((rows, k), 1),
        "weight": ((groups, n, k), max(k, 1) ** -0.5),
        **({"bias": ((groups, n), 1)} if bias else {}),
    }
    return {name: randn(*shape, device=device, dtype=dtype, scale=scale) for name, (shape, scale) in shapes.items()}


def moe_tensors(tokens, slots, experts, width, hidden, device, dtype, is_joined=False):
    """And the index, which repeats experts, leaves the second unused, and names some that do not exist."""
    first = {"gate_weight": 2 * hidden} if is_joined else {"gate_weight": hidden, "up_weight": hidden}
    tensors = {
        "x": randn(tokens, width, device=device, dtype=dtype),
        "expert_weight": torch.rand(tokens, slots, device=device).to(dtype),
        **{
            name: randn(experts, rows, width, device=device, dtype=dtype, scale=width**-0.5)
            for name, rows in first.items()
        },
        "down_weight": randn(experts, width, hidden, device=device, dtype=dtype, scale=hidden**-0.5),
    }
    index = torch.randint(-1, experts + 1, (tokens, slots), device=device)
    return tensors, index.masked_fill(index == 1, 0)


def _as_tuple(function):
    return lambda **arguments: (function(**arguments),)


def check_grouped(tensors, offsets, **options):
    assert_same_function(_as_tuple(wg.grouped_linear), _as_tuple(grouped_linear), tensors, offsets=offsets, **options)


def check_moe(tensors, index, **options):
    """Several roundings lie between an input and a gradient."""
    assert_same_function(_as_tuple(our_moe), _as_tuple(moe), tensors, roundings=8, expert_index=index, **options)


def packed_moe(tensors, index, scheme, group_size=64, is_ordered=False):
    """Our result, and the exact one of the unpacked weights."""
    group = quantization.group_of(scheme, group_size, "test")
    dense = tensors["gate_weight"], tensors["down_weight"]
    first, down = (quantization.quantized(weight.flatten(0, 1), scheme, group, "test") for weight in dense)
    x, weights, experts = tensors["x"], tensors["expert_weight"], len(dense[0])
    codes = (experts, *first._arguments()[1:], "silu")
    for packed in (first, down) if is_ordered else ():
        packed._order = torch.rand(experts, packed.shape[1], device=x.device).argsort().int()
    orders = {"first_order": first._order, "down_order": down._order}
    ours = torch.ops.warpgemm._packed_experts(x, index, weights, *first._tensors(), *down._tensors(), *codes, **orders)
    unpacked = [packed._dense().double().view_as(weight) for packed, weight in zip((first, down), dense, strict=True)]
    return ours, moe(x.double(), index, weights.double(), unpacked[0], None, unpacked[1])


def check_packed_moe(tensors, index, scheme, **options):
    ours, exact = packed_moe(tensors, index, scheme, **options)
    if not scheme.endswith("_weight"):  # fp8's inputs have three bits
        errors, norms = (ours.double() - exact).norm(dim=1), exact.norm(dim=1)
        assert errors.norm() <= 0.07 * norms.norm()
        assert (errors <= 0.15 * norms).all()
    else:
        assert_near(scheme, ours, exact, 8, torch.bfloat16)


def check_kernel(index):
    """Results and gradients, with that kernel for the products that it serves. Odd numbers of tiles fill no cluster."""
    kernel = _C._kernels()[index]
    dtype = DTYPES[kernel.results]
    with forced(index):
        if kernel.packing != "dense" or kernel.epilogue == "row_scaled":
            tensors, choices = moe_tensors(350, 3, 5, 640, 320, "cuda", dtype, is_joined=True)
            of_rows = "int8" if kernel.dtype == "int8" else "fp8"
            check_packed_moe(tensors, choices, of_rows if kernel.packing == "dense" else kernel.packing)
        elif kernel.epilogue == "linear":
            tensors = grouped_tensors(sum(SIZES) + 21, len(SIZES), 568, 1032, "cuda", dtype)
            tensors["x"] = among_nans(tensors["x"])
            check_grouped(tensors, offsets_of(SIZES, "cuda"), activation="gelu")
        else:
            check_moe(*moe_tensors(350, 3, 5, 1032, 328, "cuda", dtype))
