"""Quantized layers inside a converted block: the passes that serve them, and the launches that they share."""

import copy

import pytest
import torch
import torch.nn.functional as F
import transformers
from support.oracle import ACTIVATIONS, among_nans, assert_within, randn, relative_error
from support.packed import (
    GROUPED,
    QUANTIZED,
    exact_weight,
    expect_layer,
    in_random_order,
    packed_layer,
    quantized_in_blocks,
)
from torch.utils._python_dispatch import TorchDispatchMode

import warpgemm as wg
from warpgemm._packed import fused
from warpgemm._packed.weight import INPUT_FORMATS

ops = torch.ops.warpgemm
each_format = pytest.mark.parametrize("input_format", INPUT_FORMATS.values(), ids=INPUT_FORMATS)
each_half = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)


def assert_same_bits(ours, theirs):
    for one, other in zip(ours, theirs, strict=True):
        assert (one.shape, one.dtype) == (other.shape, other.dtype)
        assert torch.equal(one.flatten().view(torch.uint8), other.flatten().view(torch.uint8))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("shape", [(1, 1), (3, 5, 129), (37, 1000), (2, 20000), (0, 128), (5, 0)], ids=str)
def test_each_block_is_quantized_as_a_row_would_be(device, dtype, shape):
    x = randn(*shape, device=device, dtype=dtype) * randn(shape[-1], device=device, dtype=dtype).exp()
    for given in (x, among_nans(x, offset=1)):
        assert_same_bits(ops._quantize_rows(given, *INPUT_FORMATS["fp8_block"]), quantized_in_blocks(x)[:2])


@each_format
@each_half
@pytest.mark.parametrize("columns", [77, 1024, 4096, 14336, 20008])
def test_gating_inside_the_quantizing_pass_changes_no_bit(device, dtype, input_format, columns):
    gates, ups = randn(3, 5, 2 * columns, device=device, dtype=dtype).chunk(2, -1)
    for code, activation in enumerate([None, *wg._C._ACTIVATIONS]):
        apart = ops._quantize_rows(fused.gate(gates, ups, activation), *input_format)
        assert_same_bits(ops._quantize_rows(gates, *input_format, ups, code), apart)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_the_gate_and_its_gradients(device, activation):
    gates, ups, incoming = (randn(9, 136, device=device, dtype=torch.bfloat16).requires_grad_() for _ in range(3))
    wide = [one.detach().double().requires_grad_() for one in (gates, ups)]
    ours, exact = fused.gate(gates, ups, activation), ACTIVATIONS[activation](wide[0]) * wide[1]
    assert torch.equal(ours, fused.gate(gates.detach(), ups.detach(), activation))
    gradients = torch.autograd.grad(ours, (gates, ups), incoming), torch.autograd.grad(exact, wide, incoming.double())
    for got, want in [(ours, exact), *zip(*gradients, strict=True)]:
        assert relative_error(got, want) < 0.008


@each_format
@each_half
@pytest.mark.parametrize("columns", [24, 256, 512, 1160, 8192])
@pytest.mark.parametrize("is_centered", [False, True])
def test_quantizing_inside_the_norm_changes_no_bit(device, dtype, input_format, columns, is_centered):
    x, residual = (randn(3, 15, columns, device=device, dtype=dtype) for _ in range(2))
    weight, bias = (randn(columns, device=device, dtype=torch.float32 if is_centered else dtype) for _ in range(2))
    y, total = (
        wg.add_layer_norm(x, residual, weight, bias) if is_centered else wg.add_rms_norm(x, residual, weight, eps=1e-5)
    )
    together = ops._quantizing_norm(
        x, residual, weight, bias if is_centered else None, 1e-5, 0.0, is_centered, *input_format
    )
    assert_same_bits(together, (y, total, *ops._quantize_rows(y, *input_format)))


@pytest.mark.parametrize("shape", [(1, 4096), (2, 3, 77), (301, 1032), (35, 14336), (17, 20000), (0, 64)], ids=str)
def test_reordering_columns(device, shape):
    x, order = randn(*shape, device=device, dtype=torch.bfloat16), torch.randperm(shape[-1], device=device)
    for given in (x, among_nans(x), among_nans(x, offset=1)):
        assert torch.equal(ops._permute(given, order.int()[None]), x[..., order])
    damaged = (order.int() - 5) * 1000
    assert ops._permute(among_nans(x), damaged[None]).isfinite().all()


@pytest.mark.parametrize("scheme", GROUPED)
def test_a_layer_with_an_order_of_its_own(device, scheme):
    layer = in_random_order(packed_layer(scheme, 136, 200, device, group_size=32))
    x = randn(2, 9, 200, device=device, dtype=torch.bfloat16).requires_grad_()
    assert torch.equal(layer.dequantize().double(), exact_weight(layer))
    for call in (layer, torch.compile(layer, backend="aot_eager", fullgraph=True), copy.deepcopy(layer)):
        assert_within(y := call(x), expect_layer(layer, x))
        assert relative_error(torch.autograd.grad(y.sum(), x)[0], exact_weight(layer).sum(0).expand_as(x)) < 0.006
    with pytest.raises(ValueError, match="199 features"):
        layer(x[..., 1:])


def test_layers_share_a_launch_only_while_their_orders_are_known_to_be_equal():
    first = in_random_order(packed_layer("int4_weight", 128, 128, "cpu"))
    second = copy.deepcopy(first)
    assert fused.are_alike([first.weight, second.weight])
    second.state_dict()["weight_order"].copy_(first.weight_order.flip(1))
    assert not fused.are_alike([first.weight, second.weight])
    assert not fused.are_alike([first.weight, in_random_order(second).weight])
    assert not fused.are_alike([first.weight, packed_layer("int4_weight", 128, 128, "cpu").weight])


@pytest.mark.gpu
@pytest.mark.ampere
@pytest.mark.parametrize("scheme", GROUPED)
def test_a_weight_is_unpacked_once_for_many_rows(scheme):
    layers = [packed_layer(scheme, rows, 520, "cuda", bias=False) for rows in (256, 128)]
    x = randn(2, 4100, 520, device="cuda", dtype=torch.bfloat16)
    assert "so many rows" in wg.explain(x, layers[0].weight).reason
    with wg.batch_invariant():
        assert "so many rows" not in wg.explain(x, layers[0].weight).reason
    together = fused.linears(x, [layer.weight for layer in layers], [None, None], may_be_views=True)
    for layer, y in zip(layers, together, strict=True):
        assert_within(y, expect_layer(layer, x))
        assert_within(layer(x), expect_layer(layer, x))


@pytest.mark.gpu
@pytest.mark.ampere
@pytest.mark.parametrize("scheme", GROUPED)
def test_without_wgmma_each_layer_of_a_stack_writes_its_own_columns(scheme):
    layers = [packed_layer(scheme, rows, 520, "cuda", bias=False) for rows in (256, 128, 128)]
    x = among_nans(randn(2, 150, 520, device="cuda"))
    with wg.use_arch(wg.Arch.Sm80):
        together = fused.linears(x, [layer.weight for layer in layers], [None] * 3, may_be_views=True)
    for layer, y in zip(layers, together, strict=True):
        assert_within(y, expect_layer(layer, x))


class PrivateOps(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "warpgemm":
            self.names.append(op._opname)
        return op(*args, **(kwargs or {}))


def quantized_model(family, scheme, device):
    sizes = {"hidden_size": 512, "intermediate_size": 640, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model(family, num_hidden_layers=1, vocab_size=96, pad_token_id=0, **sizes)
    model = transformers.AutoModel.from_config(config).to(device, torch.bfloat16).eval()
    return wg.convert(model, quantize=scheme, force=True)


@pytest.mark.parametrize(
    ("scheme", "expected"),
    [
        ("int4_weight", "_norm _packed_stack _rotate_heads _packed _norm _packed_stack _gate _packed _norm"),
        *(
            (
                scheme,
                "_quantizing_norm _packed _packed _packed _rotate_heads _packed "
                "_quantizing_norm _packed _packed _quantize_rows _packed _norm",
            )
            for scheme in INPUT_FORMATS
        ),
    ],
)
def test_the_steps_of_a_llama_layer(device, scheme, expected):
    model, tokens = quantized_model("llama", scheme, device), torch.randint(96, (2, 9), device=device)
    with torch.no_grad(), PrivateOps() as seen:
        model(tokens, use_cache=False)
    assert seen.names == expected.split()


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3", "phi3", "gpt_neox"])
@pytest.mark.parametrize("scheme", [*QUANTIZED, "act-order"])
def test_a_fused_model_is_its_layers_one_by_one(device, family, scheme):
    model = quantized_model(family, "int4_weight" if scheme == "act-order" else scheme, device)
    layers = [module for module in model.modules() if isinstance(module, wg.QuantizedLinear)]
    for layer in layers if scheme == "act-order" else ():
        torch.manual_seed(layer.in_features)  # as in GPTQ, layers with one input have one order
        in_random_order(layer)
    x = randn(2, 9, 512, device=device, dtype=torch.bfloat16).requires_grad_()

    def run():
        with torch.no_grad():
            inferred = model(inputs_embeds=x)[0]
        trained = model(inputs_embeds=x)[0]
        return inferred, trained, torch.autograd.grad(F.softplus(trained).sum(), x)[0]

    ours = run()
    assert relative_error(ours[0], ours[1].double()) < 0.02
    for layer in layers:
        layer.register_forward_hook(lambda *_: None)  # which keeps it out of every fusion
    for got, want in zip(ours, run(), strict=True):
        assert relative_error(got, want.double()) < (0.06 if scheme in INPUT_FORMATS else 0.025)


@pytest.mark.parametrize("scheme", QUANTIZED)
def test_a_gradient_changes_no_bit_under_batch_invariant(device, scheme):
    block = quantized_model("llama", scheme, device).layers[0].mlp
    x = randn(5, 512, device=device, dtype=torch.bfloat16)
    with wg.batch_invariant():
        assert torch.equal(block(x)[2:3], block(x[2:3].clone().requires_grad_()))
