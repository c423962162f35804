"""Every op, the private ones too, refuses each argument that is wrong, and works afterwards."""

import re

import pytest
import torch
from support.kernel_runner import DTYPE_CODES
from support.oracle import randn
from support.packed import packed_layer

import warpgemm as wg
from warpgemm._epilogue import tracing

ROWS, COLUMNS, DEPTH = 5, 72, 136
OPS = {
    schema.name.removeprefix("warpgemm::"): schema
    for schema in torch._C._jit_get_all_schemas()
    if schema.name.startswith("warpgemm::")
}

CODES = ("activation", "dtype", "out_dtype", "parameter_dtype", "op_class", "arch", "scheme", "group")
SIZES = ("in_features", "columns")
OF_ANY_SIZE = {("warpgemm::_rescale", "values"), ("warpgemm::_grouped_outer", "offsets")}
WITHOUT_INPUT_ROWS = {"_activate", "_append_to_cache", "_keep", "_unpack"}  # ATen's, or of a cache or a weight


def layer_arguments(name, x, weight, bias):
    """For the norms, attention's inputs and the adapters."""
    heads, narrow, cache = x.view(ROWS, -1, 8), x[:, :16], x.new_zeros(1, 2, 9, 8)
    return {
        **{"eps": 1e-6, "weight_offset": 0.0, "centered": True, "interleaved": False, "head_dim": 8},
        **dict.fromkeys(["q", "k", "incoming_q", "incoming_k"], heads),
        **dict.fromkeys(["q_weight", "k_weight", "v_weight", "b3", "b4"], weight),
        **dict.fromkeys(["q_bias", "k_bias", "v_bias"], bias),
        **dict.fromkeys(["q_norm_weight", "k_norm_weight"], bias[:8]),
        **dict.fromkeys(["cos", "sin"], x[:, :8]),
        **dict.fromkeys(["widening", "gate_widening", "up_widening"], weight[:, :16]),
        **{"a3": x, "a4": x, "narrow": narrow, "wants_weights": True, "parameter_rows": 2, "parameter_dtype": 6},
        **{"key_cache": cache, "value_cache": cache.clone(), "length": x.new_zeros((), dtype=torch.int64)},
        **(dict.fromkeys(["keys", "values"], cache[:, :, :1].clone()) if "cache" in name else {}),
        **({"widening": weight[:, :16].repeat(3, 1)} if name == "_qkv" else {}),
        **({"incoming": x} if name == "_hidden_backward_adapted" else {}),
        **({"weight": x[0], "bias": x[1], "residual": x, "incoming": x, "passed": x} if "norm" in name else {}),
    }


def experts_arguments(name, x, y, weight, down, bias):
    """For two groups, or two experts."""
    weights, downs, biases = (torch.stack([one, one.flip(0)]) for one in (weight, down, bias))
    if "grouped" in name:
        return {"weight": weights, "bias": biases, "b": y, "offsets": x.new_tensor([3, ROWS], dtype=torch.int32)}
    first, second = (
        packed_layer("int4_weight", 2 * rows, columns, x.device).weight
        for rows, columns in [(2 * COLUMNS, DEPTH), (DEPTH, COLUMNS)]
    )
    return {
        **{
            "expert_index": (x[:, :1] > 0).long(),
            "expert_weight": x[:, :1],
            "incoming": x,
            "preactivations": y.repeat(1, 2),
        },
        **{"gate_weight": weights, "up_weight": weights, "down_weight": downs, "wanted": 31},
        **{"first_values": first.values, "first_metadata": first.metadata, "experts": 2, "group": first._group},
        **{"down_values": second.values, "down_metadata": second.metadata, "scheme": first._arguments()[1]},
    }


def quantized_block_arguments(name, x, y):
    """For the steps that quantized layers share."""
    weight = packed_layer("int4_weight", 128, DEPTH, x.device).weight
    tensors = {"values": weight.values, "metadata": weight.metadata}
    known = {"scheme": weight._arguments()[1], "group": weight._group, "in_blocks": False, "may_be_views": True}
    return {
        "_gate": {"gate": y, "up": y},
        "_permute": {"order": torch.randperm(DEPTH, device=x.device).int()[None]},
        "_quantizing_norm": {"dtype": 1, "in_blocks": False},
        "_packed_stack": known
        | {f"{nth}_{key}": tensors[key] for nth in ("first", "second", "third") for key in tensors},
        "_packed_linears": known | {"biases": [None] * 2} | {key: [tensor] * 2 for key, tensor in tensors.items()},
        "_packed_down": {"gate": x, "up": x},
    }.get(name, {})


def formula_arguments(name, weight, bias):
    """For a user's epilogue."""
    program = tracing.trace(lambda y, bias: 2 * y + bias, 1, [False]).text()
    known = {"weights": [weight], "tensors": [bias], "program": program, "is_wide": False}
    return known | ({"products": [], "wanted": [0, 1], "dtype": torch.bfloat16} if "backward" in name else {})


def right_arguments(name, device):
    """Every tensor is present, and every dimension is tied to another argument's, unless the op has one tensor."""
    x, y, weight, down, bias = (
        randn(*shape, device=device)
        for shape in [(ROWS, DEPTH), (ROWS, COLUMNS), (COLUMNS, DEPTH), (DEPTH, COLUMNS), (COLUMNS,)]
    )
    statistics = torch.rand(ROWS, 4, device=device)
    sparse = packed_layer("sparse", COLUMNS, DEPTH, device).weight
    packed = {"values": sparse.values.detach(), "metadata": sparse.metadata, "scheme": 0, "group": 64}
    known = {
        **dict.fromkeys(["x", "a", "a2"], x),
        **dict.fromkeys(["weight", "b", "b2", "w1", "gate_weight", "up_weight", "dense"], weight),
        **dict.fromkeys(["bias", "b1", "gate_bias", "up_bias"], bias),
        **dict.fromkeys(["c", "residual", "incoming", "preactivation", "up_preactivation"], y),
        **dict.fromkeys(["saves", "wants_gradient", "wants_bias_gradient", "wants_hidden"], True),
        **dict.fromkeys(["averages", "wants_x", "wants_weight", "wants_bias", "wants_sum"], True),
        **dict.fromkeys(SIZES, DEPTH),
        **{"target": torch.arange(ROWS, device=device), "statistics": statistics, "factor": statistics[0, 0]},
        **{"ignore_index": -100, "scale": 1.0, "softcap": 30.0, "label_smoothing": 0.0, "z_loss": 0.0},
        **{"alpha": 1, "beta": 1, "a_scale": None, **packed},
    }
    if name.startswith("_") and name not in (
        "_activate",
        "_packed_linear",
        "_packed_linears",
        "_packed_down",
        "_packed_experts",
    ):
        known |= {"activation": 1, "op_class": -1, "arch": -1, "batch_invariant": False}
        known |= dict.fromkeys(["dtype", "out_dtype"], DTYPE_CODES[torch.bfloat16])
    else:
        known["activation"] = "relu"
    (narrow, scale), (narrow_weight, weight_scale) = (wg.quantize_rows(t, torch.int8) for t in (x, weight))
    known |= {
        "gemm": {"b": weight.T},
        "mlp": {"w2": down, "b2": x[0], "residual": x},
        "gated_mlp": {"down_weight": down, "down_bias": x[0], "residual": x},
        "_hidden_backward": {"incoming": x},
        "_logit_statistics_backward": {"incoming": statistics},
        "_rescale": {"values": x},
        "quantize_rows": {"dtype": torch.int8},
        "_quantize_rows": {"dtype": 1},
        "scaled_linear": {
            **{"x": narrow, "x_scale": scale, "weight": narrow_weight, "weight_scale": weight_scale},
            "out_dtype": torch.bfloat16,
        },
    }.get(name, {})
    known |= layer_arguments(name, x, weight, bias)
    known |= quantized_block_arguments(name, x, y)
    if re.search("grouped|moe|experts", name):
        known |= experts_arguments(name, x, y, weight, down, bias)
    if "formula" in name:
        known |= formula_arguments(name, weight, bias)
    return {argument.name: known.get(argument.name, argument.default_value) for argument in OPS[name].arguments}


def faults(schema, arguments):
    """For each: what is wrong, and the one argument that makes it so."""
    dtypes = {argument.name for argument in schema.arguments if "ScalarType" in str(argument.real_type)}
    tensors = {name: value for name, value in arguments.items() if isinstance(value, torch.Tensor)}
    for name, tensor in tensors.items():
        yield "dtype", name, tensor.float() if name in ("target", "length", "expert_index") else tensor.long()
        if len(tensors) > 1:
            if (schema.name, name) not in OF_ANY_SIZE:
                yield "shape", name, tensor.new_zeros([2 * size + 64 for size in tensor.shape] or [2])
            yield "device", name, tensor.to("meta")
            if tensor.is_cuda:
                yield "device", name, tensor.cpu()
    for name, value in arguments.items():
        if name in dtypes:
            yield "dtype", name, torch.int64
        elif name in CODES:
            yield "code", name, "other" if isinstance(value, str) else 99
        if isinstance(value, list) and value and isinstance(first := value[0], torch.Tensor):
            yield "dtype", name, [first.long(), *value[1:]]
            yield "shape", name, [first.new_zeros([2 * size + 64 for size in first.shape]), *value[1:]]
            yield "device", name, [first.to("meta"), *value[1:]]
            yield "length", name, value[1:]
        if name in SIZES:
            yield "size", name, 10 * value
            yield "size", name, -1


def call(name, arguments):
    return getattr(torch.ops.warpgemm, name)(**arguments)


def is_refused(name, arguments):
    try:
        call(name, arguments)
    except (ValueError, TypeError, RuntimeError) as error:
        return str(error).startswith("warpgemm")
    return False


@pytest.mark.parametrize("name", sorted(OPS))
def test_each_wrong_argument_is_refused(device, name):
    right = right_arguments(name, device)
    before = call(name, right)
    wrong = list(faults(OPS[name], right))
    assert wrong
    assert [(kind, key) for kind, key, value in wrong if not is_refused(name, {**right, key: value})] == []
    torch.testing.assert_close(call(name, right), before, rtol=0, atol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("name", sorted(set(OPS) - WITHOUT_INPUT_ROWS))
def test_rows_past_the_limit_are_refused(name):
    arguments = right_arguments(name, "cuda")
    for key, value in arguments.items():
        if isinstance(value, torch.Tensor) and value.shape[:1] == (ROWS,):
            arguments[key] = value[:1].expand(2**31, *value.shape[1:])
    with pytest.raises(ValueError, match="2147483648 rows, but the limit is 2147482624"):
        call(name, arguments)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["_keep", "_unpack"])
def test_a_weight_past_the_limit_is_refused(name):
    arguments = right_arguments(name, "cuda")
    for key, dimension in {"dense": 0, "values": 0, "metadata": 1}.items():
        if (tensor := arguments.get(key)) is not None:
            sizes = [*tensor.shape[:dimension], 2**31, -1]
            arguments[key] = tensor.narrow(dimension, 0, 1).expand(sizes)
    with pytest.raises(ValueError, match="2147483648 columns, but the limit is 2147482624"):
        call(name, arguments)
