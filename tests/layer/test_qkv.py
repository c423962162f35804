"""`qkv_linear`, and the product of several terms that is its input's gradient."""

import pytest
import torch
from support import layer
from support.kernel_runner import each_kernel, kind_of
from support.layer import assert_near, assert_same_function, qkv, qkv_tensors, results_and_gradients
from support.oracle import HALVES, among_nans, assert_within, each_transform, expect, gpu_kernels, profiled

import warpgemm as wg

# The heads, their size, what follows the layers, and further options.
MODELS = {
    "llama": ((8, 2, 2), 64, {"angles": (1, 77, 64)}, {}),
    "qwen2": ((7, 1, 1), 64, {"biases": "qkv", "angles": (3, 77, 64)}, {}),
    "qwen3": ((4, 2, 2), 128, {"norms": True, "angles": (77, 128)}, {}),
    "gemma3": ((2, 1, 1), 256, {"norms": True, "angles": (3, 1, 256)}, {"weight_offset": 1.0}),
    "phi": ((5, 5, 5), 80, {"biases": "qkv", "angles": (1, 77, 32)}, {}),
    "cohere": ((4, 2, 2), 128, {"angles": (1, 77, 128)}, {"interleaved": True}),
    "norms alone": ((3, 1, 1), 64, {"norms": True}, {}),
    "whisper": ((6, 6, 6), 64, {"biases": "qv"}, {"head_dim": None}),
    "odd": ((3, 1, 2), 10, {"biases": "k", "norms": True, "angles": (6,)}, {}),
}


def arguments(model, device, dtype=torch.bfloat16, tokens=(3, 77), width=264):
    heads, head_dim, extras, options = MODELS[model]
    if "angles" in extras:
        *leading, columns = extras["angles"]
        extras = {
            **extras,
            "angles": (
                *(min(size, own) for size, own in zip(leading, tokens[2 - len(leading) :], strict=True)),
                columns,
            ),
        }
    return qkv_tensors(tokens, heads, head_dim, width, device, dtype, **extras), {"head_dim": head_dim, **options}


@pytest.mark.parametrize("dtype", [*HALVES, torch.float32])
@pytest.mark.parametrize("model", MODELS)
def test_results_and_gradients(device, model, dtype):
    for tokens in [(3, 77), (1, 1), (3, 1)]:
        tensors, options = arguments(model, device, dtype, tokens)
        assert_same_function(wg.qkv_linear, qkv, tensors, **options)


@pytest.mark.gpu
@pytest.mark.parametrize("model", ["llama", "qwen3", "phi"])
def test_many_waves_give_the_same_bits_on_every_run(model):
    heads, head_dim, extras, _ = MODELS[model]
    extras = {**extras, "angles": (1, 3001, extras["angles"][-1])}
    tensors = qkv_tensors((4, 3001), heads, head_dim, 512, "cuda", torch.bfloat16, **extras)
    assert_same_function(wg.qkv_linear, qkv, tensors, head_dim=head_dim)
    first, second = (results_and_gradients(wg.qkv_linear, tensors, head_dim=head_dim) for _ in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@pytest.mark.parametrize("layout", [{}, {"offset": 1}, {"transposed": True}], ids=str)
def test_any_strides(device, layout):
    tensors, options = arguments("qwen3", device)
    moved = {
        name: among_nans(tensor, **(layout if tensor.dim() > 1 else {"offset": 1})) for name, tensor in tensors.items()
    }
    assert_same_function(wg.qkv_linear, qkv, moved, **options)


def test_autocast_keeps_float32_angles_and_norm_weights(device):
    tensors, options = arguments("qwen3", device)
    tensors = {name: tensor.float() for name, tensor in tensors.items()}
    under_autocast = torch.autocast(device, torch.bfloat16)(wg.qkv_linear)
    assert_same_function(under_autocast, qkv, tensors, torch.bfloat16, **options)
    assert {result.dtype for result in under_autocast(**tensors, **options)} == {torch.bfloat16}


def test_norm_weights_of_zero_and_float16_values_near_their_limit(device):
    tensors, options = arguments("qwen3", device, torch.float16)
    tensors["q_norm_weight"][::2] = 0
    tensors["x"] = tensors["x"] * 6000
    tensors["v_weight"] = tensors["v_weight"] / 64
    got, want = (
        f(**{n: t.to(d) for n, t in tensors.items()}, **options)
        for f, d in [(wg.qkv_linear, torch.half), (qkv, torch.double)]
    )
    for name, result, exact in zip("qkv", got, want, strict=True):
        assert_near(name, result, exact, 4, torch.float16)


@pytest.mark.parametrize("trained", ["x", "k_weight", "q_bias", "k_norm_weight", "sin"])
def test_any_one_tensor_may_be_trained_from_any_one_result(device, trained):
    tensors = qkv_tensors((2, 5), (2, 1, 1), 16, 24, device, torch.float32, "qkv", True, (5, 16))
    tensors[trained].requires_grad_()
    number = 0 if trained.startswith("q") else 1
    got, want = (
        torch.autograd.grad(f(**tensors, head_dim=16)[number].sin().sum(), tensors[trained])
        for f in (wg.qkv_linear, qkv)
    )
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("norms", [False, True])
def test_first_and_second_derivatives(norms):
    tensors = qkv_tensors((2,), (2, 1, 1), 4, 3, "cpu", torch.float64, "q", norms, (2, 2))
    angles = {name: tensors.pop(name) for name in ("cos", "sin")}

    def function(*values):
        return wg.qkv_linear(**dict(zip(tensors, values, strict=True)), **angles, head_dim=4)

    inputs = [tensor.requires_grad_() for tensor in tensors.values()]
    assert torch.autograd.gradcheck(function, inputs, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(function, inputs)


@each_transform
def test_torch_func(device, transform):
    tensors = qkv_tensors((3,), (2, 1, 1), 4, 8, device, torch.float32, "", True, (4,))
    x = tensors.pop("x")
    got, want = (transform(lambda x, f=f: f(x, **tensors, head_dim=4)[0].sin(), x) for f in (wg.qkv_linear, qkv))
    torch.testing.assert_close(got, want, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("model", ["llama", "qwen3", "whisper"])
def test_it_compiles(device, model):
    tensors, options = arguments(model, device)
    compiled = torch.compile(lambda **given: wg.qkv_linear(**given, **options), backend="aot_eager", fullgraph=True)
    torch._dynamo.mark_dynamic(tensors["x"], 0)
    torch.testing.assert_close(
        results_and_gradients(compiled, tensors), results_and_gradients(wg.qkv_linear, tensors, **options)
    )


def test_a_token_gets_the_same_bits_in_any_batch(device):
    tensors = qkv_tensors(
        (300,), (4, 2, 2), 128, 2048 if device == "cuda" else 16, device, torch.bfloat16, "", True, (128,)
    )
    with wg.batch_invariant():
        whole, alone = (
            wg.qkv_linear(**{**tensors, "x": x}, head_dim=128) for x in (tensors["x"], tensors["x"][290:291])
        )
    assert all(torch.equal(one[290:291], other) for one, other in zip(whole, alone, strict=True))


def test_no_tokens(device):
    tensors = qkv_tensors((0,), (2, 1, 1), 64, 16, device, torch.bfloat16, "", True, (64,))
    results = results_and_gradients(wg.qkv_linear, tensors, head_dim=64)
    assert results["result 0"].shape == (0, 2, 64)
    assert not results["q_weight"].any()
    assert not results["k_norm_weight"].any()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"head_dim": 48}, "q_weight has 512 rows, which head_dim, 48, does not divide"),
        ({"head_dim": None}, "head_dim is needed"),
        ({"head_dim": 0}, "head_dim must be positive"),
        ({"sin": None}, "cos and sin must be given together"),
        ({"k_norm_weight": None}, "q_norm_weight and k_norm_weight must be given together"),
        (dict.fromkeys(["cos", "sin"], torch.ones(7)), "cos has 7 columns"),
        (dict.fromkeys(["cos", "sin"], torch.ones(76, 128)), r"cos has shape \[76, 128\]"),
    ],
)
def test_an_error_names_the_argument(change, message):
    tensors, options = arguments("qwen3", "cpu")
    with pytest.raises(ValueError, match=f"qkv_linear: {message}"):
        wg.qkv_linear(**{**tensors, **options, **change})


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.parametrize(("model", "kernels"), [("llama", 1), ("qwen2", 1), ("qwen3", 1), ("whisper", 1), ("phi", 2)])
def test_forward_is_one_launch_and_the_inputs_gradient_one_product(model, kernels):
    tensors, options = arguments(model, "cuda")
    x = tensors["x"].requires_grad_()
    with profiled() as forward:
        results = wg.qkv_linear(**tensors, **options)
    with profiled() as backward:
        torch.autograd.grad(results, x, results)
    assert len(gpu_kernels(forward)) == kernels
    assert len(gpu_kernels(backward)) == 1 + ("cos" in tensors)


@pytest.mark.gpu
@pytest.mark.ampere
def test_without_wgmma_the_layers_are_products_of_their_own():
    tensors, options = arguments("qwen3", "cuda")
    with wg.use_arch(wg.Arch.Sm80):
        assert_same_function(wg.qkv_linear, qkv, tensors, **options)


@pytest.mark.gpu
@each_kernel(lambda kernel: kind_of(kernel) == "qkv")
def test_each_kernel(run):
    for split in (1, 3, 4) if run.kernel.can_split_in_cluster else (1,):
        layer.check_kernel(run.index, run.dtype, split)


def takes_terms(kernel):
    is_plain = kernel.instruction == "wgmma" and not (kernel.fewest_rows or kernel.has_limits)
    return is_plain and kind_of(kernel) == "linear" and kernel.a_is_k_major and kernel.dtype == "bf16"


@pytest.mark.gpu
@each_kernel(takes_terms)
def test_each_kernel_adds_up_four_products(run):
    pairs = [run.operands(333, 520, k) for k in (520, 64, 8, 200)]
    residual = run.values(333, 520)
    exact = expect(torch.cat([a for a, _ in pairs], 1), torch.cat([b for _, b in pairs], 1).T, residual=residual)
    for _ in run.each_split():
        y, _ = run.op("_gemm_terms", *(operand for pair in pairs for operand in pair), None, residual)
        assert_within(y, exact)
