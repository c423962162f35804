"""`gated_linear`, `mlp` and `gated_mlp`: values, shapes and errors."""

import contextlib
import math

import pytest
import torch
from support.blocks import GATED_LINEAR, GATED_MLP, MLP, each_block, each_mlp, step
from support.oracle import (
    ACTIVATIONS,
    HALVES,
    among_nans,
    assert_within,
    expect_gated,
    gpu_kernels,
    profiled,
    relative_error,
)

import warpgemm as wg


def assert_as_close_as_eager(block, tensors, activation="gelu", mode=contextlib.nullcontext):
    gradient = torch.randn_like(block.eager(**tensors))
    exact = step(block.eager, tensors, gradient, torch.float64, activation=activation)
    theirs = step(block.eager, tensors, gradient, activation=activation)
    with mode():
        ours = step(block.ours, tensors, gradient, activation=activation)
    for name, our, their, want in zip(["output", *tensors], ours, theirs, exact, strict=True):
        epsilon = torch.finfo(our.dtype).eps * (1 if our.dtype in HALVES else 16)
        assert (our.dtype, our.shape) == (their.dtype, their.shape), name
        noise = 1.1 if our.numel() > 2000 else 1.5  # the norm of a few errors is itself a matter of chance
        assert relative_error(our, want) <= noise * max(relative_error(their, want), epsilon / 2), name
        assert (our - want).abs().max() <= 3 * max((their - want).abs().max(), epsilon * want.abs().max()), name


@each_block
@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("size", [((3, 100), 264, 136), (333, 201, 77)], ids=["aligned", "ragged"])
def test_values_and_gradients_are_as_close_to_float64_as_eager_pytorchs(device, block, dtype, activation, size):
    assert_as_close_as_eager(block, block.tensors(*size, device, dtype), activation)


@pytest.mark.gpu
@each_block
@pytest.mark.parametrize("dtype", [*HALVES, torch.float32])
@pytest.mark.parametrize("arch", [wg.Arch.Sm70, wg.Arch.Sm75, wg.Arch.Sm80])
def test_older_architectures(block, dtype, arch):
    assert_as_close_as_eager(block, block.tensors(700, 264, 136, "cuda", dtype), mode=lambda: wg.use_arch(arch))


@pytest.mark.gpu
@each_block
@pytest.mark.parametrize("size", [(1, 3072, 768), (48, 2730, 1024), (4096, 1536, 576), (40000, 256, 128)])
def test_sizes_of_real_models(block, size):
    assert_as_close_as_eager(block, block.tensors(*size, "cuda"), "silu")


@pytest.mark.parametrize("dtype", [*HALVES, torch.float32, torch.float64])
def test_a_gated_value_is_rounded_once(device, dtype):
    tensors = GATED_LINEAR.tensors(50, 72, 40, device, dtype)
    order = ("x", "gate_weight", "up_weight", "gate_bias", "up_bias")
    assert_within(wg.gated_linear(**tensors), expect_gated(*(tensors[name] for name in order)))


@pytest.mark.ampere
def test_gate_and_up_may_be_the_halves_of_one_weight(device):
    x, gate, _, up, _ = GATED_LINEAR.tensors(50, 72, 40, device).values()
    packed = torch.cat([gate, up]).requires_grad_()
    with profiled() as events:
        y = wg.gated_linear(x, *packed.chunk(2))
    assert len(gpu_kernels(events)) == (device == "cuda")
    ours = step(wg.gated_linear, {"x": x, "gate_weight": gate, "up_weight": up})
    assert torch.equal(y, ours[0])
    assert torch.equal(torch.autograd.grad(y, packed, torch.ones_like(y))[0], torch.cat(ours[2:]))


@each_block
@pytest.mark.parametrize("layout", [{"offset": 1}, {"transposed": True}], ids=["one element in", "transposed"])
def test_each_tensor_may_be_a_view_among_nans(device, block, layout):
    tensors = block.tensors(150, 72, 40, device)
    for name, tensor in tensors.items():
        if tensor.dim() > 1 or "offset" in layout:
            assert_as_close_as_eager(block, {**tensors, name: among_nans(tensor, **layout)})


@each_block
@pytest.mark.parametrize("leading", [(), (2, 3, 5), (2, 130)])
def test_any_number_of_dimensions_in_any_order(device, block, leading):
    tensors = block.tensors(leading, 200, 136, device, torch.float32 if len(leading) != 2 else torch.bfloat16)
    if leading:
        tensors["x"] = tensors["x"].transpose(0, 1).contiguous().transpose(0, 1)
    assert_as_close_as_eager(block, tensors)


@each_block
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("size", [(0, 8, 16), ((2, 0), 8, 16), (5, 0, 16), (5, 8, 0), (1, 1, 1)])
def test_empty_and_tiny_sizes(device, block, dtype, size):
    tensors = block.tensors(*size, device, dtype)
    torch.testing.assert_close(step(block.ours, tensors), step(block.eager, tensors), rtol=0.03, atol=0.02)


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("block", [GATED_LINEAR, GATED_MLP, MLP], ids=lambda block: block.name)
def test_nan_infinities_and_large_values_pass_as_in_pytorch(device, block, activation):
    for value in (math.nan, math.inf, -math.inf, 1e4, -1e4):
        tensors = {name: torch.ones_like(tensor) for name, tensor in block.tensors(8, 8, 8, device).items()}
        tensors[block.weights[0]].zero_()
        tensors[block.biases[0]][0] = value
        ours = step(block.ours, tensors, activation=activation)
        theirs = step(block.eager, tensors, dtype=torch.float32, activation=activation)
        torch.testing.assert_close(ours, theirs, rtol=0.03, atol=0.01, equal_nan=True, check_dtype=False)


def test_fp16_sums_may_pass_the_largest_value_midway(device):
    x = torch.full((4, 256), 200.0, device=device, dtype=torch.half)
    weight = torch.cat([x[:1, :128], -x[:1, :128]], 1).repeat(8, 1)
    bias = torch.ones(8, device=device, dtype=torch.half)
    assert torch.equal(wg.gated_linear(x, weight, weight, bias, bias, activation="relu"), bias.expand(4, 8))


@each_mlp
def test_what_f_linear_also_takes_is_computed_layer_by_layer(device, block):
    tensors = block.tensors((2, 5), 8, 16, device, torch.float32)
    rows = {**tensors, block.biases[0]: tensors[block.biases[0]].repeat(5, 1)}
    torch.testing.assert_close(step(block.ours, rows), step(block.eager, rows))

    del tensors["residual"]
    tensors["x"] = torch.nested.as_nested_tensor([tensors["x"][0], tensors["x"][1, :2]], layout=torch.jagged)
    weight = tensors[block.weights[0]].requires_grad_()
    ours, theirs = (function(**tensors).values() for function in (block.ours, block.eager))
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), weight) for y in (ours, theirs)))


@each_block
def test_the_op_does_all_that_the_function_does(device, block):
    tensors = block.tensors(9, 8, 16, device, torch.float32)
    with torch.autocast(device, torch.bfloat16):
        direct, wrapped = (step(getattr(owner, block.name), tensors) for owner in (torch.ops.warpgemm, wg))
    assert all(map(torch.equal, direct, wrapped))


@each_block
@pytest.mark.parametrize(
    ("spoil", "error"),
    [(lambda t: t[..., :-1], ValueError), (torch.Tensor.half, TypeError), (lambda t: t.to("meta"), RuntimeError)],
    ids=["shape", "dtype", "device"],
)
def test_an_error_names_the_argument(device, block, spoil, error):
    tensors = block.tensors(5, 8, 16, device)
    for name, tensor in tensors.items():
        if name != "residual" or error is not TypeError:  # which promotes
            with pytest.raises(error, match=rf"warpgemm\.{block.name}: .*\b{name}\b"):
                block.ours(**{**tensors, name: spoil(tensor)})


@each_block
def test_other_faults(device, block):
    tensors = block.tensors(5, 8, 16, device)
    with pytest.raises(ValueError, match=f"{block.name}: activation 'swish' is unknown"):
        block.ours("swish", **tensors)
    with pytest.raises(TypeError, match=r"x is torch\.int8, but its dtype must be float16"):
        block.ours(**{name: tensor.to(torch.int8) for name, tensor in tensors.items()})


@pytest.mark.parametrize("way", ["fused", "bias with rows", "subclass"])
def test_an_up_weight_does_not_broadcast(device, way):
    x, gate, bias, up, _ = GATED_LINEAR.tensors(5, 8, 16, device).values()
    x = x.as_subclass(type("Subclass", (torch.Tensor,), {})) if way == "subclass" else x
    with pytest.raises(ValueError, match=r"up_weight has shape \[1, 16\], but gate_weight has \[8, 16\]"):
        wg.gated_linear(x, gate, up[:1], bias.expand(5, 8) if way == "bias with rows" else bias)
