"""Entering and leaving the modes: across threads, and under torch.compile."""

import pytest
import torch
from support.oracle import layer

import warpgemm as wg
from warpgemm._linear import modules

carve_out = torch._C._get_sm_carveout_experimental


def library_is_invariant():
    """Only the mode makes a sparse input an error."""
    try:
        torch.ops.warpgemm.linear(torch.ones(2, 2).to_sparse(), torch.ones(2, 2))
    except ValueError:
        return True
    return False


def test_blocks_may_end_out_of_order_as_those_of_two_threads_do():
    first, second = [(wg.batch_invariant(), wg.leave_sms_free(count)) for count in (4, 8)]
    for mode in (*first, *second):
        mode.__enter__()
    for blocks, expected in [(first, (True, 8)), (second, (False, None))]:
        for mode in blocks:
            mode.__exit__(None, None, None)
        assert (library_is_invariant(), carve_out()) == expected


def test_leaving_sms_free_restores_the_carve_out_that_was_set():
    torch._C._set_sm_carveout_experimental(3)
    with wg.leave_sms_free(8):
        with wg.leave_sms_free(0), wg.batch_invariant():
            assert carve_out() is None
        assert carve_out() == 8
    assert carve_out() == 3
    torch._C._set_sm_carveout_experimental(None)


@pytest.mark.parametrize(
    ("count", "error"), [(-1, ValueError), (2**40, ValueError), (1.5, TypeError), (True, TypeError)]
)
def test_a_bad_count_is_named(count, error):
    with pytest.raises(error, match="leave_sms_free: count must"), wg.leave_sms_free(count):
        pass


def test_a_mode_inside_compiled_code_goes_into_the_graph():
    def inside(x, w):
        with wg.batch_invariant():
            return wg.linear(x, w)

    x, w, _, _ = layer(16, 64, 512, "cpu", torch.float32)
    torch.compiler.reset()
    assert torch.equal(torch.compile(inside, backend="aot_eager", fullgraph=True)(x, w), inside(x, w))
    assert not torch.equal(wg.linear(x, w), inside(x, w))


def test_modes_around_a_graph_break_reach_the_library():
    look = torch.compiler.disable(lambda: (library_is_invariant(), carve_out()))

    def inside(x):
        with wg.batch_invariant(), wg.leave_sms_free(4):
            return x + 1, look()

    def whole(x):
        with wg.leave_sms_free(4):
            return x + 1

    torch.compiler.reset()
    assert torch.compile(inside, backend="aot_eager")(torch.ones(2))[1] == (True, 4)
    assert look() == (False, None)
    with pytest.raises(Exception, match="leave_sms_free cannot be part of a graph"):
        torch.compile(whole, backend="aot_eager", fullgraph=True)(torch.ones(2))


def test_a_converted_layer_obeys_a_mode_where_it_would_call_pytorch(monkeypatch):
    monkeypatch.setattr(modules, "costs_speed", lambda weight: True)
    converted, x = wg.convert(torch.nn.Linear(512, 64)), torch.randn(16, 512)
    with wg.batch_invariant():
        assert torch.equal(converted(x)[3], converted(x[3]))


def test_a_block_that_calls_its_layers_keeps_invariance_or_raises():
    block, x = wg.GatedMLP(16, 37, activation="gelu_tanh"), torch.randn(64, 16)
    block.up_proj.register_forward_hook(lambda *_: None)
    with wg.batch_invariant():
        assert torch.equal(block(x), torch.stack([block(row) for row in x]))
        block.gate_proj = torch.nn.Linear(16, 37)
        with pytest.raises(ValueError, match="cannot be kept for gate_proj"):
            block(x)
