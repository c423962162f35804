"""Each kind of activation checkpointing recomputes no more products after `convert` than before it."""

import copy
import functools

import pytest
import torch
import torch._functorch.config
from support.oracle import profiled
from support.small_blocks import Gated
from torch import nn
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import warpgemm as wg

aten = torch.ops.aten


def mlp():
    return nn.Sequential(nn.Linear(8, 32), nn.GELU(), nn.Linear(32, 8))


MODELS = {
    "layer": lambda: nn.Linear(8, 8),
    "mlp": mlp,
    "gated": Gated,
    "stack": lambda: nn.Sequential(mlp(), Gated(), mlp()),
}
each_model = pytest.mark.parametrize("kind", MODELS)


def pair(kind, **options):
    original = MODELS[kind]()
    converted = wg.convert(copy.deepcopy(original), **options)
    return converted, wg.revert(copy.deepcopy(converted)).requires_grad_(not options) if options else original


def backward(run, model):
    """The gradients, and the number of products that backward runs. On the CPU each of ours is one of ATen's."""
    x = torch.randn(4, 16, 8, generator=torch.Generator().manual_seed(1), requires_grad=True)
    y = run(x).sum()
    with profiled() as events:
        y.backward()
    gradients = [x.grad, *(parameter.grad for parameter in model.parameters() if parameter.dim() == 2)]
    calls = [event for event in events if event.name in ("aten::mm", "aten::addmm")]
    return gradients, sum(
        not any(child.name == event.name for child in event.cpu_children) and bool(event.cpu_children)
        for event in calls
    )


def assert_no_more_products(runner, converted, original):
    (ours, our_count), (theirs, their_count) = (backward(runner(model), model) for model in (converted, original))
    torch.testing.assert_close(ours, theirs[: len(ours)], rtol=1e-4, atol=1e-4)
    assert 0 < our_count <= their_count
    return our_count


@pytest.mark.parametrize("options", [{}, {"quantize": "int4_weight"}], ids=["dense", "packed"])
@each_model
def test_a_checkpoint_stops_before_its_last_product(kind, options):
    assert_no_more_products(
        lambda model: functools.partial(checkpoint, model, use_reentrant=False), *pair(kind, **options)
    )


def save_products(context, op, *args, **kwargs):
    return (
        CheckpointPolicy.MUST_SAVE if op in (aten.mm.default, aten.addmm.default) else CheckpointPolicy.PREFER_RECOMPUTE
    )


def selectively(policy):
    contexts = functools.partial(create_selective_checkpoint_contexts, policy)
    return lambda model: lambda x: checkpoint(model, x, use_reentrant=False, context_fn=contexts)


@pytest.mark.parametrize("policy", [save_products, [aten.mm.default, aten.addmm.default]], ids=["function", "list"])
@pytest.mark.parametrize("options", [{}, {"quantize": "int4_weight"}], ids=["dense", "packed"])
@each_model
def test_a_policy_that_saves_atens_products_saves_ours(kind, options, policy):
    converted, original = pair(kind, **options)
    count = assert_no_more_products(selectively(policy), converted, original)
    assert count == backward(converted, converted)[1]


def test_a_policy_that_saves_nothing_still_recomputes():
    converted, _ = pair("stack")
    assert backward(selectively([])(converted), converted)[1] > backward(converted, converted)[1]


def compiled(function, backend="aot_eager"):
    torch.compiler.reset()
    return torch.compile(function, backend=backend, fullgraph=True)


def test_the_policy_holds_under_compile():
    assert_no_more_products(lambda model: compiled(selectively(save_products)(model)), *pair("stack"))


@pytest.mark.parametrize("budget", [0.2, 0.5, 0.9])
@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("warpgemm", marks=pytest.mark.exhaustive)])
def test_a_memory_budget(budget, backend):
    converted, original = pair("stack")
    with torch._functorch.config.patch(activation_memory_budget=budget):
        if backend == "aot_eager":
            assert_no_more_products(compiled, converted, original)
        else:
            runner = lambda model: compiled(model, "inductor" if model is original else backend)  # noqa: E731
            assert_no_more_products(runner, wg.revert(converted), original)
