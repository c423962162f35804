"""`moe`, and the op of packed experts."""

import pytest
import torch
from support.experts import check_moe, check_packed_moe, moe, moe_tensors, our_moe, packed_moe
from support.layer import results_and_gradients
from support.oracle import HALVES, gpu_kernels, profiled, relative_error
from support.packed import GROUPED, QUANTIZED
from torch.utils.flop_counter import FlopCounterMode

import warpgemm as wg


def arguments(device, dtype=torch.bfloat16, tokens=150, width=136, hidden=72, **options):
    return moe_tensors(tokens, 3, 6, width, hidden, device, dtype, **options)


def step(tensors, index, function=our_moe):
    return results_and_gradients(lambda **given: (function(**given),), tensors, expert_index=index)


@pytest.mark.parametrize("dtype", [*HALVES, torch.float32])
@pytest.mark.parametrize("is_joined", [False, True])
@pytest.mark.parametrize(("tokens", "width", "hidden"), [(150, 136, 200), (1, 64, 64), (33, 45, 37)])
def test_results_and_gradients(device, tokens, width, hidden, is_joined, dtype):
    tensors, index = arguments(device, dtype, tokens, width, hidden, is_joined=is_joined)
    index[0, 0] = 2
    check_moe(tensors, index)


@pytest.mark.parametrize("activation", [None, "gelu", "relu2"])
def test_activations(device, activation):
    check_moe(*arguments(device), activation=activation)


@pytest.mark.parametrize(("tokens", "slots", "experts"), [(5000, 8, 4), (16, 8, 300), (700, 1, 1)])
def test_many_tokens_or_many_experts(device, tokens, slots, experts):
    check_moe(*moe_tensors(tokens, slots, experts, 64, 64, device, torch.bfloat16))


def test_wide_experts_which_read_a_gathered_copy(device):
    check_moe(*moe_tensors(250, 2, 3, 64, 2056, device, torch.bfloat16))


def test_an_int32_index_an_fp32_weight_and_any_strides(device):
    tensors, index = arguments(device)
    tensors["expert_weight"] = tensors["expert_weight"].float()
    check_moe({name: one.mT.contiguous().mT for name, one in tensors.items()}, index.int().T.contiguous().T)


def test_what_has_no_expert_contributes_nothing_even_beside_nan(device):
    tensors, index = arguments(device)
    index[7], index[9, 0] = torch.tensor([6, -(2**40), 2**32 + 2]), 6
    want = step(tensors, index)
    tensors["x"][7] = tensors["expert_weight"][7] = tensors["expert_weight"][9, 0] = torch.nan
    tensors["gate_weight"][1] = tensors["down_weight"][1] = torch.nan  # which no token chose
    got = step(tensors, index)
    torch.testing.assert_close(got, want, rtol=0, atol=0)
    assert not any(
        got[name][row].any() for name, row in [("result 0", 7), ("x", 7), ("expert_weight", 7), ("down_weight", 1)]
    )


def test_a_routing_weight_of_zero_has_a_gradient(device):
    tensors, index = arguments(device)
    tensors["expert_weight"][::2] = 0
    check_moe(tensors, index)


@pytest.mark.parametrize("trained", ["x", "expert_weight", "gate_weight", "up_weight", "down_weight"])
def test_any_one_tensor_may_be_trained(device, trained):
    tensors, index = arguments(device)
    leaf = tensors[trained].detach().requires_grad_()
    exact = {name: one.double().requires_grad_() for name, one in tensors.items()}
    (got,) = torch.autograd.grad(our_moe(**tensors | {trained: leaf}, expert_index=index).sum(), leaf)
    assert relative_error(got, torch.autograd.grad(moe(**exact, expert_index=index).sum(), exact[trained])[0]) < 0.02


@pytest.mark.parametrize("halves", [lambda both: both.chunk(2, 1), lambda both: (both[:, :72], both[:, 72:])])
def test_the_halves_of_one_parameter_get_one_gradient(device, halves):
    tensors, index = arguments(device, is_joined=True)
    x, weights, both, down = tensors.values()
    y = wg.moe(x, index, weights, *halves(both.requires_grad_()), down)
    assert [node.variable is both for node, _ in y.grad_fn.next_functions if node is not None] == [True]
    want = torch.autograd.grad(wg.moe(x, index, weights, both, None, down).sum(), both)
    torch.testing.assert_close(torch.autograd.grad(y.sum(), both), want, rtol=0, atol=0)


@pytest.mark.parametrize("is_swapped", [False, True])
def test_halves_that_are_watched_or_swapped_keep_their_own_gradients(is_swapped):
    tensors, index = arguments("cpu", torch.float64, is_joined=True)
    x, weights, both, down = tensors.values()
    gate, up = both.requires_grad_().chunk(2, 1)[:: -1 if is_swapped else 1]
    if not is_swapped:
        gate.retain_grad()
    got, want = (torch.autograd.grad(f(x, index, weights, gate, up, down).sum(), [gate, both]) for f in (wg.moe, moe))
    torch.testing.assert_close(got, want)


def test_it_keeps_only_its_arguments_and_the_preactivations(device):
    tensors, index = arguments(device)
    given, kept = {one.requires_grad_().data_ptr() for one in tensors.values()} | {index.data_ptr()}, []
    with torch.autograd.graph.saved_tensors_hooks(lambda one: kept.append(one) or one, lambda one: one):
        our_moe(**tensors, expert_index=index)
    assert [one.shape for one in kept if one.data_ptr() not in given] == [(150 * 3, 2 * 72)]


@pytest.mark.parametrize("is_joined", [False, True])
def test_first_second_and_forward_derivatives(is_joined):
    tensors, index = moe_tensors(4, 2, 3, 3, 2, "cpu", torch.float64, is_joined)

    def function(*values):
        return our_moe(**dict(zip(tensors, values, strict=True)), expert_index=index)

    inputs = [one.requires_grad_() for one in tensors.values()]
    assert torch.autograd.gradcheck(function, inputs, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(function, inputs)


def test_torch_func(device):
    tensors, index = arguments(device, torch.float32)
    x = tensors.pop("x")
    got, want = (torch.func.grad(lambda x, f=f: f(x, index, **tensors).sin().sum())(x) for f in (our_moe, moe))
    torch.testing.assert_close(got, want, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(("tokens", "slots"), [(0, 2), (3, 0)])
def test_no_pairs(device, tokens, slots):
    tensors, index = moe_tensors(tokens, slots, 4, 16, 8, device, torch.bfloat16)
    results = step(tensors, index)
    assert results["result 0"].shape == (tokens, 16)
    assert not any(value.any() for value in results.values())


def test_one_compiled_graph_serves_any_number_of_tokens(device):
    compiled = torch.compile(our_moe, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in (150, 31):
        tensors, index = arguments(device, tokens=tokens)
        with torch.compiler.set_stance("fail_on_recompile" if tokens == 31 else "default"):
            torch.testing.assert_close(step(tensors, index, compiled), step(tensors, index), rtol=0, atol=0)


def test_autocast_and_flops(device):
    tensors, index = arguments(device, torch.float32)
    with torch.autocast(device, torch.bfloat16), FlopCounterMode(display=False) as counter:
        results = step(tensors, index)
    assert [value.dtype for value in results.values()] == [torch.bfloat16, *[torch.float32] * 5]
    assert counter.get_total_flops() == 3 * 2 * 150 * 3 * 3 * 136 * 72


def test_a_token_gets_the_same_bits_in_any_batch(device):
    tensors, index = arguments(device, tokens=900 if device == "cuda" else 20)
    x, weights, *layers = tensors.values()
    with wg.batch_invariant():
        whole = wg.moe(x, index, weights, *layers)
        for rows in (slice(5, 6), slice(3, 17)):
            assert torch.equal(wg.moe(x[rows], index[rows], weights[rows], *layers), whole[rows])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: {"expert_index": t["expert_index"].float()}, "expert_index is torch.float32"),
        (lambda t: {"expert_index": t["expert_index"][1:]}, "expert_index has shape"),
        (lambda t: {"expert_weight": t["expert_weight"][:, 1:]}, "expert_weight has shape"),
        (lambda t: {"up_weight": None}, "gate_weight has shape"),
        (lambda t: {"up_weight": t["up_weight"].half()}, "up_weight is torch.float16"),
        (lambda t: {"down_weight": t["down_weight"][0]}, "down_weight has shape"),
        (lambda t: {"activation": "swish"}, "activation 'swish' is unknown"),
    ],
)
def test_an_error_names_the_argument(change, message):
    tensors, index = arguments("cpu")
    tensors["expert_index"] = index
    with pytest.raises((TypeError, ValueError), match=f"warpgemm.moe: {message}"):
        wg.moe(**tensors | change(tensors))


@pytest.mark.parametrize("scheme", QUANTIZED)
@pytest.mark.parametrize(("tokens", "width", "hidden"), [(150, 192, 80), (2, 128, 64), (9, 50, 21), (70, 256, 192)])
def test_packed_experts(device, scheme, tokens, width, hidden):
    check_packed_moe(*arguments(device, torch.bfloat16, tokens, width, hidden, is_joined=True), scheme)


@pytest.mark.parametrize("scheme", GROUPED)
@pytest.mark.parametrize("tokens", [2, 150])
def test_each_expert_may_order_its_columns(device, scheme, tokens):
    check_packed_moe(*arguments(device, torch.bfloat16, tokens, 192, 80, is_joined=True), scheme, is_ordered=True)


@pytest.mark.parametrize("scheme", ["int4_weight", "fp8", "fp8_block"])
def test_packed_experts_have_the_gradients_of_their_unpacked_weights(device, scheme):
    tensors, index = arguments(device, is_joined=True)
    trained = [tensors[name].requires_grad_() for name in ("x", "expert_weight")]
    for got, want in zip(
        *(
            torch.autograd.grad(y.sum(), trained)
            for y in packed_moe(tensors, index, scheme, is_ordered=scheme in GROUPED)
        ),
        strict=True,
    ):
        assert relative_error(got, want.double()) < 0.02


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.parametrize("tokens", [4, 4000])
def test_forward_is_four_kernels(tokens):
    tensors, index = arguments("cuda", tokens=tokens)
    with profiled() as events:
        our_moe(**tensors, expert_index=index)
    assert ["warpgemm::" in name for name in gpu_kernels(events)] == [True] * 4


@pytest.mark.gpu
@pytest.mark.ampere
@pytest.mark.parametrize("arch", [None, wg.Arch.Sm80])
def test_a_captured_step_follows_new_choices_and_repeats_its_bits(arch):
    tensors, index = arguments("cuda", tokens=3000)
    leaves, graph = [one.requires_grad_() for one in tensors.values()], torch.cuda.CUDAGraph()

    def work():
        y = torch.ops.warpgemm.moe(leaves[0], index, *leaves[1:], arch=arch and int(arch))
        return [y.detach(), *torch.autograd.grad(y, leaves, y.detach())]

    with torch.cuda.stream(stream := torch.cuda.Stream()):
        stream.wait_stream(torch.cuda.default_stream())
        work()
        with torch.cuda.graph(graph, stream=stream):
            captured = work()
        for _ in range(3):
            index.random_(0, 7)[::2, 0] = 3
            graph.replay()
            torch.testing.assert_close(captured, work(), rtol=0, atol=0)
