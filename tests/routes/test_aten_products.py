"""Our passes around PyTorch's products: under `use_aten_products`, and by default on a GPU that was not measured."""

import copy
import io

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from support import experts, loss
from support.families import DECODER, build, step
from support.layer import assert_same_function, qkv, qkv_tensors
from support.oracle import ACTIVATIONS, HALVES, among_nans, gpu_kernels, layer, our_ops, profiled, randn
from support.packed import SCHEMES, expect_layer, packed_layer
from support.workflows import adapt, assert_as_accurate
from torch import nn
from torch.utils.checkpoint import checkpoint

import warpgemm as wg
from warpgemm import _C

pytestmark = [pytest.mark.gpu, pytest.mark.ampere]


def kernels_of(work):
    """How many of our products, and of our passes, it launches."""
    with profiled() as events:
        work()
    ours = [name for name in gpu_kernels(events) if "warpgemm::" in name]
    products = sum("warpgemm::pass::" not in name for name in ours)
    return products, len(ours) - products


@pytest.fixture
def on_atens():
    """Fails the test if one of our products runs."""
    with profiled() as events, wg.use_aten_products():
        yield
    assert not [name for name in gpu_kernels(events) if "warpgemm::" in name and "warpgemm::pass::" not in name]


def alone(function):
    return lambda **arguments: (function(**arguments),)


def plain_linear(x, weight, bias=None, residual=None, activation=None):
    y = ACTIVATIONS[activation](F.linear(x, weight, bias))
    return y if residual is None else y + residual


@pytest.mark.usefixtures("on_atens")
@pytest.mark.parametrize("dtype", [*HALVES, torch.float32], ids=str)
@pytest.mark.parametrize("size", [((3, 50), 72, 200), (77, 101, 33), (1, 8, 8)], ids=str)
def test_a_layer_with_each_epilogue(size, dtype):
    x, weight, bias, residual = layer(*size, "cuda", dtype)
    for activation in (None, "gelu", "silu", "tanh"):
        for more in (
            {},
            {"bias": bias},
            {"residual": among_nans(residual, offset=1)},
            {"bias": bias, "residual": bias},
        ):
            tensors = {"x": x, "weight": weight, **more}
            roundings = 64 if dtype == torch.float32 else 6
            assert_same_function(
                alone(wg.linear), alone(plain_linear), tensors, roundings=roundings, activation=activation
            )


@pytest.mark.usefixtures("on_atens")
@pytest.mark.parametrize("out_dtype", [None, torch.float32])
@pytest.mark.parametrize("batch", [(), (3,)])
def test_a_general_product(batch, out_dtype):
    a, b, c, bias = (randn(*shape, device="cuda") for shape in [(3, 50, 40), (*batch, 40, 72), (50, 72), (72,)])
    y = wg.gemm(a, b, c, alpha=0.125, beta=2, bias=bias, activation="gelu", out_dtype=out_dtype)
    exact = F.gelu(0.125 * a.double() @ b.double() + 2 * c.double() + bias.double())
    assert y.dtype == (out_dtype or torch.bfloat16)
    torch.testing.assert_close(y.double(), exact, **dict.fromkeys(["rtol", "atol"], 1e-4 if out_dtype else 0.03))
    assert torch.equal(wg.gemm(a, b, out_dtype=out_dtype, alpha=2), 2 * wg.gemm(a, b, out_dtype=out_dtype))
    assert wg.gemm(a[:, :0], b).shape == (3, 0, 72)


def gated_mlp(x, gate_weight, up_weight, down_weight, residual, **biases):
    hidden = F.silu(F.linear(x, gate_weight, biases.get("gate_bias"))) * F.linear(x, up_weight, biases.get("up_bias"))
    return F.linear(hidden, down_weight) + residual


@pytest.mark.usefixtures("on_atens")
@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize(("width", "hidden"), [(64, 200), (50, 99)])
def test_a_gated_block(width, hidden, dtype):
    (x, gate, gate_bias, _), (_, up, up_bias, _) = (layer((3, 40), hidden, width, "cuda", dtype) for _ in range(2))
    _, down, _, residual = layer((3, 40), width, hidden, "cuda", dtype)
    tensors = {"x": x, "gate_weight": gate, "up_weight": up, "down_weight": down, "residual": residual}
    for biases in ({}, {"gate_bias": gate_bias, "up_bias": up_bias}):
        assert_same_function(alone(wg.gated_mlp), alone(gated_mlp), tensors | biases, roundings=8)


def test_each_product_gets_one_pass_at_most():
    x, weight, bias, residual = layer(64, 256, 256, "cuda")
    with wg.use_aten_products():
        assert kernels_of(lambda: wg.linear(x, weight, bias)) == (0, 0)
        assert kernels_of(lambda: wg.linear(x, weight, bias, activation="gelu", residual=residual)) == (0, 1)
        assert kernels_of(lambda: wg.gated_mlp(x, weight, weight, weight, residual=residual)) == (0, 2)
        assert kernels_of(lambda: wg.linear(x, weight, op_class=wg.OpClass.TensorOp)) == (1, 0)
        assert "use_aten_products" in wg.explain(x, weight).reason
        with wg.use_arch(wg.Arch.Sm80):
            assert wg.explain(x, weight).instruction == "mma.sync"
        with wg.batch_invariant(), pytest.raises(ValueError, match="cannot be kept under use_aten_products"):
            wg.linear(x, weight)


@pytest.mark.usefixtures("on_atens")
def test_attentions_inputs():
    tensors = qkv_tensors((2, 40), (4, 2, 2), 64, 128, "cuda", torch.bfloat16, biases="qv", norms=True, angles=(40, 64))
    assert_same_function(wg.qkv_linear, qkv, tensors, roundings=8, head_dim=64)


@pytest.mark.usefixtures("on_atens")
@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize(
    "options", [{}, {"softcap": 3.0}, {"label_smoothing": 0.2, "z_loss": 0.01, "logit_scale": 1.5}], ids=str
)
@pytest.mark.parametrize("words", [1003, 40000])
def test_the_loss(words, options, dtype):
    for reduction in ("mean", "none"):
        tensors = loss.head((3, 111), words, 72, "cuda", dtype)
        loss.check_loss(tensors, 256.0 if reduction == "mean" else 1.0, reduction=reduction, **options)
    tensors = loss.head(200, words, 72, "cuda", dtype, ignored=0)
    loss.assert_as_good_as_eager(wg.linear_log_probs, loss.eager_log_probs, tensors, entropy=True)


@pytest.mark.usefixtures("on_atens")
def test_the_loss_with_masked_words_vast_logits_and_no_other_word():
    x, weight, target, bias = loss.head(130, 500, 64, "cuda", spread=40.0)
    bias = bias.detach().index_fill(0, torch.arange(400, 500, device="cuda"), -torch.inf)
    loss.check_loss((x, weight, target.clamp_max(399), bias))
    assert all(
        (one == 0).all() for one in loss.results(wg.linear_cross_entropy, loss.head(9, 1, 16, "cuda", ignored=0))
    )


@pytest.mark.usefixtures("on_atens")
@pytest.mark.parametrize(("tokens", "reduction"), [(9000, "mean"), (21000, "sum"), (9000, "none")])
def test_the_loss_in_several_chunks(tokens, reduction):
    """The second adds the weight's gradient up in fp32. The reference takes a thousand tokens at a time."""
    tensors, options = loss.head(tokens, 128256, 64, "cuda"), {"reduction": reduction, "label_smoothing": 0.1}
    got = loss.results(wg.linear_cross_entropy, tensors, **options)
    exact = [torch.zeros_like(one, dtype=torch.float32) for one in got[1:]]
    x, weight, target, bias = tensors
    waves = torch.arange(tokens, device="cuda").cos() if reduction == "none" else torch.ones(tokens, device="cuda")
    waves = waves / (target != -100).sum() if reduction == "mean" else waves
    for rows in torch.arange(tokens, device="cuda").split(1000):
        own = [one.detach().float().requires_grad_() for one in (x, weight, bias)]
        losses = loss.eager_loss(own[0][rows], own[1], target[rows], own[2], reduction="none", label_smoothing=0.1)
        torch._foreach_add_(exact, torch.autograd.grad(losses, own, waves[rows]))
    for ours, want in zip(got[1:], exact, strict=True):
        assert (ours.float() - want).norm() < 0.02 * want.norm()


@pytest.mark.usefixtures("on_atens")
@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("sides", [(72, 40), (50, 33)])
def test_grouped_layers(sides, dtype):
    tensors = experts.grouped_tensors(sum(experts.SIZES) + 21, len(experts.SIZES), *sides, "cuda", dtype)
    offsets = experts.offsets_of(experts.SIZES, "cuda")
    experts.check_grouped(tensors, offsets, activation="sigmoid")
    experts.check_grouped(tensors, torch.tensor([5, -3, 2, 90, 90, 40, 200, 9999, 7, 0], device="cuda").int())


@pytest.mark.usefixtures("on_atens")
@pytest.mark.parametrize("is_joined", [False, True])
@pytest.mark.parametrize(
    ("sides", "dtype"), [((136, 200), torch.bfloat16), ((50, 33), torch.bfloat16), ((64, 64), torch.half)]
)
def test_experts(sides, dtype, is_joined):
    experts.check_moe(*experts.moe_tensors(150, 3, 5, *sides, "cuda", dtype, is_joined))


@pytest.mark.usefixtures("on_atens")
@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_packed_layer_is_unpacked(scheme):
    packed, x = packed_layer(scheme, 72, 200, "cuda"), randn(50, 200, device="cuda")
    torch.testing.assert_close(packed(x).double(), expect_layer(packed, x)[0], rtol=0.02, atol=0.02)


@pytest.mark.usefixtures("on_atens")
@pytest.mark.parametrize("has_lora", [False, True])
@pytest.mark.parametrize("family", ["llama", "bert", "gpt2"])
def test_a_converted_model(family, has_lora):
    model, x = build(family, "cuda", torch.bfloat16)
    model = adapt(model).bfloat16() if has_lora else model
    for name, parameter in model.named_parameters():
        if "lora_B" in name:  # at their full size, eager's own gradients are off by 7 to 60%
            parameter.data /= 10
    ours = wg.convert(copy.deepcopy(model))
    assert_as_accurate(step(ours, x), step(model, x), step(model.double(), x))
    assert "are PyTorch's, with our passes around them: use_aten_products" in wg.report(ours)


def test_backward_a_checkpoint_and_an_exported_program_keep_the_mode():
    x = randn(64, 256, device="cuda")
    block = wg.MLP(256, 256, device="cuda", dtype=torch.bfloat16)
    with wg.use_aten_products():
        y = checkpoint(block, x.requires_grad_(), use_reentrant=False)
        torch.export.save(torch.export.export(block, (x,)), stored := io.BytesIO())
    assert kernels_of(lambda: y.backward(y))[0] == 0
    assert kernels_of(lambda: torch.export.load(io.BytesIO(stored.getvalue())).module()(x)) == (0, 1)


@pytest.fixture(params=[80, 89, 100])
def unmeasured(request):
    _C._set_profile(None)
    _C._assume_architecture(request.param)
    yield
    _C._assume_architecture(None)


@pytest.mark.hopper
@pytest.mark.usefixtures("unmeasured")
def test_convert_pays_at_once_on_a_gpu_that_was_not_measured():
    model = hf.LlamaForCausalLM(hf.LlamaConfig(**DECODER)).to("cuda", torch.bfloat16)
    ours, tokens = wg.convert(copy.deepcopy(model), fuse_loss=True), torch.randint(200, (3, 40), device="cuda")
    products, passes = kernels_of(lambda: ours(tokens, labels=tokens).loss.backward())
    assert (products, passes > 20) == (0, True)
    torch.testing.assert_close(*(one(tokens, labels=tokens).loss for one in (ours, model)), rtol=0.01, atol=0)
    assert "have not been measured" in wg.report(ours)
    assert our_ops(lambda: ours(tokens))["gated_mlp"] == 2


@pytest.mark.hopper
@pytest.mark.usefixtures("unmeasured")
def test_what_has_nothing_to_gain_there_stays_pytorchs():
    x, plain = randn(4, 64, device="cuda"), nn.Linear(64, 64, device="cuda", dtype=torch.bfloat16)
    block = wg.convert(nn.Sequential(plain, nn.GELU(), copy.deepcopy(plain)))
    assert not our_ops(lambda: plain(x))
    assert our_ops(lambda: block(x)) == {"mlp": 1}
    torch.compiler.reset()
    assert not our_ops(lambda: torch.compile(block, backend="eager", fullgraph=True)(x))
    with wg.batch_invariant():
        assert kernels_of(lambda: plain(x)) == (1, 0)
