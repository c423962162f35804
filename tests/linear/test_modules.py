"""The modules, and `convert`."""

import copy
import inspect
import pickle

import pytest
import torch
from support.oracle import assert_linear, gpu_kernels, profiled, randn
from torch import nn

import warpgemm as wg


def small_model(**keywords):
    return nn.Sequential(nn.Linear(16, 32, **keywords), nn.GELU(), nn.Sequential(nn.Linear(32, 16, False, **keywords)))


def kinds(model):
    return [type(module) for module in model.modules() if isinstance(module, nn.Linear)]


def test_linear_is_an_nn_linear_with_its_constructor(device):
    layer, x = wg.Linear(16, 24, device=device, dtype=torch.bfloat16), randn(5, 16, device=device)
    assert isinstance(layer, nn.Linear)
    assert inspect.signature(wg.Linear) == inspect.signature(nn.Linear)
    assert_linear(layer(input=x), x, layer.weight, layer.bias)


@pytest.mark.parametrize("bias", [False, True])
def test_fused_linear_has_nn_linears_parameters_but_is_not_one(device, bias):
    fused = wg.FusedLinear(16, 24, bias, device, torch.bfloat16, activation="silu")
    torch.manual_seed(0)
    torch.testing.assert_close(fused.state_dict(), nn.Linear(16, 24, bias, device, torch.bfloat16).state_dict())
    assert not isinstance(fused, nn.Linear)
    assert "activation='silu'" in repr(fused)
    x, r = randn(5, 16, device=device), randn(5, 24, device=device)
    assert_linear(fused(x, r), x, fused.weight, fused.bias, r, "silu")


def test_fused_linear_refuses_an_unknown_activation_at_once():
    with pytest.raises(ValueError, match="activation 'swish' is unknown"):
        wg.FusedLinear(4, 4, activation="swish")


def test_convert_keeps_parameters_ties_hooks_and_the_optimizer(device):
    model, calls = small_model(device=device), []
    model.append(nn.Linear(16, 32, device=device))[-1].weight = model[0].weight
    model[0].register_forward_hook(lambda *_: calls.append(1))
    optimizer, before = torch.optim.SGD(model.parameters(), lr=1), list(model.parameters())
    x = torch.randn(4, 16, device=device)
    expected = model(x)

    assert wg.convert(model) is model
    assert kinds(model) == [wg.Linear] * 3
    assert [id(p) for p in model.parameters()] == [id(p) for p in before]
    assert model[-1].weight is model[0].weight
    y = model(x)
    assert torch.equal(y, expected)
    assert len(calls) == 2
    y.sum().backward()
    optimizer.step()
    assert not torch.equal(model(x), expected)


def test_convert_leaves_subclasses_and_parametrized_layers_alone():
    class Theirs(nn.Linear):
        pass

    model = nn.Sequential(Theirs(4, 4), nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)))
    before = kinds(model)
    assert kinds(wg.convert(model)) == before


def test_a_parametrization_added_after_convert_takes_effect():
    layer, x = nn.utils.parametrizations.orthogonal(wg.convert(nn.Linear(4, 4, bias=False))), torch.randn(3, 4)
    torch.testing.assert_close(layer(x).norm(dim=1), x.norm(dim=1))


def test_a_converted_model_still_traces():
    model, x = wg.convert(small_model()), torch.randn(4, 16)
    assert torch.equal(torch.fx.symbolic_trace(model)(x), model(x))


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no torch.jit.script")
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_converted_model_still_scripts():
    model, x = wg.convert(small_model()), torch.randn(4, 16)
    assert torch.equal(torch.jit.script(model)(x), model(x))


def test_the_filter_chooses_by_module_and_name():
    assert kinds(wg.convert(small_model(), filter=lambda module, name: name == "2.0")) == [nn.Linear, wg.Linear]


def test_a_filter_that_raises_converts_nothing():
    model = small_model()
    with pytest.raises(AttributeError):
        wg.convert(model, filter=lambda module, name: module.bias.numel() > 0)
    assert kinds(model) == [nn.Linear] * 2


def test_convert_names_a_bad_argument():
    with pytest.raises(TypeError, match=r"model must be an nn\.Module, not OrderedDict"):
        wg.convert(small_model().state_dict())
    with pytest.raises(TypeError, match="filter must be a function"):
        wg.convert(small_model(), filter="0")


def test_revert_undoes_only_what_convert_did():
    model = small_model().append(wg.Linear(16, 4))
    attributes = set(vars(model[0]))
    assert wg.revert(wg.convert(wg.convert(model), force=True)) is model
    assert kinds(model) == [nn.Linear, nn.Linear, wg.Linear]
    assert set(vars(model[0])) == attributes


def test_a_converted_model_is_copied_pickled_and_loaded_like_the_original():
    model, x = wg.convert(small_model()), torch.randn(4, 16)
    plain, from_meta = small_model(), wg.convert(small_model(device="meta"))
    plain.load_state_dict(model.state_dict())
    from_meta.load_state_dict(model.state_dict(), assign=True)
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), plain, from_meta):
        assert torch.equal(other(x), model(x))


@pytest.mark.parametrize(
    "value", [wg.Linear(2, 2), wg.FusedLinear(2, 2), wg.MLP(2, 2), wg.GatedMLP(2, 2), wg.OpClass.TensorOp, wg.Arch.Sm90]
)
def test_pickles_name_nothing_private(value):
    stored = pickle.dumps(value)
    assert b"warpgemm._" not in stored
    assert type(pickle.loads(stored)) is type(value)


@pytest.mark.gpu
@pytest.mark.hopper
def test_a_converted_layer_uses_our_ops_only_where_they_are_at_parity_or_forced():
    def runs_our_op(layer, dtype):
        with profiled() as events:
            layer(torch.randn(4, 16, device="cuda", dtype=dtype))
        assert gpu_kernels(events)
        return any(event.name == "warpgemm::linear" for event in events)

    layer = wg.convert(nn.Linear(16, 16, device="cuda"))
    assert not runs_our_op(layer, torch.float32)
    with torch.autocast("cuda", torch.bfloat16):
        assert runs_our_op(layer, torch.float32)
    assert runs_our_op(layer.half(), torch.float16)
    assert runs_our_op(wg.convert(layer.float(), force=True), torch.float32)
