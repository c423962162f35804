"""What `convert` recognises in a module's code, what it leaves, and what it notices afterwards."""

import copy
import math
import pickle
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from support.oracle import our_ops
from support.small_blocks import Gated, block, fusions
from torch import nn
from transformers.activations import ACT2FN

import warpgemm as wg

CALLS = []


def swish(x):
    return x * x.sigmoid()


def up_first(self, x):
    up = self.up_proj(x)
    return self.down_proj(up * swish(self.gate_proj(x)))


def in_place(self, x):
    y = self.down_proj(F.silu(self.gate_proj(x), inplace=True).mul_(self.up_proj(x)))
    y += x
    return y


def gate_last(self, x):
    up, gate = torch.chunk(self.packed(x), 2, dim=-1)
    return self.down_proj(F.gelu(gate) * up)


def by_flag(self, x):
    y = self.down_proj(self.act_fn(self.up_proj(x)))
    return y * 2 if self.is_doubled else y


@pytest.mark.parametrize(
    ("forward", "formula"),
    [
        (Gated.forward, "down_proj(silu(gate_proj(x)) * up_proj(x))"),
        (up_first, "down_proj(silu(gate_proj(x)) * up_proj(x))"),
        (in_place, "down_proj(silu(gate_proj(x)) * up_proj(x)) + residual"),
        (gate_last, "down_proj(gelu-gated halves of packed(x))"),
        (by_flag, "down_proj(silu(up_proj(x)))"),
        (lambda s, x: x + s.down_proj(s.dropout(F.relu(s.up_proj(x)) ** 2)), "down_proj(relu2(up_proj(x))) + residual"),
        (lambda s, x: s.down_proj(s.up_proj(x).tanh()) + s.shift, "down_proj(tanh(up_proj(x))) + residual"),
        (lambda s, x: s.down_proj(s.act_fn(s.narrow(x)) * s.up_proj(x)), "down_proj(silu(narrow(x)) * up_proj(x))"),
        (lambda s, x: s.narrow(x).sigmoid() + x, "sigmoid(narrow(x)) + residual"),
        # What is extra stays, and only the rest is fused.
        (
            lambda s, x: s.down_proj(s.act_fn(s.gate_proj(x)) * s.up_proj(x) * s.multiplier),
            "silu(gate_proj(x)) * up_proj(x)",
        ),
        (
            lambda s, x: s.down_proj(s.norm(s.act_fn(s.gate_proj(x)) * s.up_proj(x))),
            "silu(gate_proj(x)) * up_proj(x); LayerNorm",
        ),
        (lambda s, x: s.down_proj(s.act_fn(s.gate_proj(x)) * (s.up_proj(x) + 1)), "silu(gate_proj(x))"),
        (lambda s, x: s.down_proj(s.act_fn(s.gate_proj(x)) * s.up_proj(x * 2)), "silu(gate_proj(x))"),
        (lambda s, x: s.down_proj(F.relu(s.up_proj(x)) + 1e-12), "relu(up_proj(x))"),
        (lambda s, x: s.down_proj(F.dropout(F.gelu(s.up_proj(x)), 0.5)), "gelu(up_proj(x))"),
        (lambda s, x: torch.add(x, s.down_proj(F.gelu(s.up_proj(x))), alpha=2), "down_proj(gelu(up_proj(x)))"),
        (lambda s, x: x.add_(s.down_proj(F.gelu(s.up_proj(x * 1)))), "down_proj(gelu(up_proj(x)))"),
    ],
)
def test_a_block_is_fused_as_far_as_its_arithmetic_is_ours(forward, formula):
    model = block(forward)
    fusions(model)
    assert wg.report(wg.convert(model)).splitlines()[0].endswith(f"fused      {formula}")


def shared_sum(self, x):
    z = self.up_proj(x)
    return self.down_proj(F.gelu(z) * z.mean())


def overwritten(self, x):
    z = self.up_proj(x)
    z.relu_()
    return self.down_proj(z)


def changed_between(self, x):
    z = self.up_proj(x * 1)
    z.mul_(2)
    return self.down_proj(F.gelu(z))


def remembering(self, x):
    self.last = F.gelu(self.up_proj(x))
    return self.down_proj(self.last)


def logging(self, x):
    CALLS.append(1)
    return self.down_proj(F.gelu(self.up_proj(x)))


def without_grad(self, x):
    with torch.no_grad():
        hidden = F.gelu(self.up_proj(x))
    return self.down_proj(hidden)


@pytest.mark.parametrize(
    ("forward", "reason"),
    [
        (lambda s, x: s.down_proj(s.act_fn(s.gate_proj(x) * s.multiplier) * s.up_proj(x)), "no activation"),
        (lambda s, x: s.down_proj(s.act_fn(s.gate_proj(x).clamp(max=7)) * s.up_proj(x)), "no activation"),
        (lambda s, x: s.down_proj(F.leaky_relu(s.up_proj(x))), "no activation"),
        (shared_sum, "no activation"),
        (overwritten, "no activation"),
        (changed_between, "no activation"),
        (remembering, "stores a value"),
        (logging, "reads the global CALLS"),
        (without_grad, "has a `with`"),
        (lambda s, x: F.gelu(s.up_proj(x)) * (2 if x.sum() > 2 else 3), "branches"),
        (lambda s, x: F.gelu(s.up_proj(x)) * (2 if x.dtype is torch.float64 else 3), "with `is`"),
        (lambda s, x: F.gelu(s.up_proj(x)) * (2 if x.dtype in {torch.float64} else 3), "branches"),
        (
            lambda s, x: F.gelu(s.up_proj(x)) * (2 if hasattr(x, "other") else 3),
            "asks whether a value has an attribute",
        ),
    ],
)
def test_a_block_that_only_looks_like_one_is_left_with_the_reason(forward, reason):
    model = block(forward)
    kind = type(model)
    assert fusions(model) == {}
    CALLS.clear()
    line = wg.report(wg.convert(model)).splitlines()[0]
    assert (type(model), CALLS) == (kind, [])
    assert " left " in line
    assert reason in line


def test_an_input_that_changes_between_two_layers_is_read_as_it_was():
    def forward(self, x):
        gate = F.silu(self.gate_proj(x))
        x.mul_(2)
        return self.down_proj(gate * self.up_proj(x))

    model, x = block(forward), torch.randn(4, 8, dtype=torch.float64)
    with torch.no_grad():
        torch.testing.assert_close(wg.convert(copy.deepcopy(model))(x.clone()), model(x.clone()))


@pytest.mark.parametrize("name", sorted(set(ACT2FN) - {"xielu"}))
def test_every_activation_of_transformers_keeps_its_values(name):
    known = {"gelu", "gelu_fast", "gelu_new", "gelu_python", "gelu_pytorch_tanh", "gelu_python_tanh", "gelu_accurate"}
    known |= {"quick_gelu", "relu", "relu2", "sigmoid", "silu", "swish", "tanh"}
    model = nn.Sequential(nn.Linear(8, 12), ACT2FN[name], nn.Linear(12, 8)).double()
    assert fusions(model) == ({"mlp": 1} if name in known else {})


def test_a_long_sequential_fuses_every_activation_around_modules_that_it_calls():
    relu = nn.ReLU()
    layers = [
        nn.Linear(8, 8),
        relu,
        nn.Linear(8, 8),
        relu,
        nn.Linear(8, 8),
        Gated(),
        nn.Flatten(0, 1),
        nn.BatchNorm1d(8),
    ]
    model = nn.Sequential(*layers, nn.Linear(8, 8), nn.GELU("tanh")).double()
    assert fusions(model) == {"mlp": 1, "gated_mlp": 1}
    assert "relu(0(x)); 4(relu(2(x))); gelu_tanh(8(x))" in wg.report(wg.convert(model))
    assert fusions(wg.revert(copy.deepcopy(model))[:3], model[:3]) == {}  # a slice is another block


def test_a_childs_name_stays_a_name():
    model = nn.Sequential()
    for name, module in {'a") or print("': nn.Linear(8, 8), "class": nn.ReLU(), "é 1\n": nn.Linear(8, 8)}.items():
        model.add_module(name, module)
    assert fusions(model.double()) == {"mlp": 1}


def test_a_residual_keeps_its_layout_and_promotes_as_before():
    model = wg.convert(block(lambda s, x, r: r + s.down_proj(F.gelu(s.up_proj(x)))).float())
    original, x = wg.revert(copy.deepcopy(model)), torch.randn(5, 8)
    for residual in (torch.randn(8, 5).T, torch.randn(5, 8).double(), torch.randn(2, 5, 8), torch.tensor(1), 2.5):
        torch.testing.assert_close(model(x, r=residual), original(x, residual), check_stride=True)


def test_an_optional_argument_is_obeyed():
    def forward(self, x, mask=None):
        y = self.down_proj(F.gelu(self.up_proj(x)))
        return y if mask is None else y * mask

    model, x = wg.convert(block(forward)), torch.randn(5, 8, dtype=torch.float64)
    assert our_ops(lambda: model(x=x)) == {"mlp": 1}
    torch.testing.assert_close(model(x, mask=x), model(x) * x)


class Doubling(nn.Module):
    def forward(self, weight):
        return weight * 2


def replace_forward(model):
    inner = model.up_proj.forward
    model.up_proj.forward = lambda x: inner(x) + 1


CHANGES = {
    "a hook": lambda m: m.up_proj.register_forward_hook(lambda module, args, y: y * 2),
    "a pre-hook": lambda m: m.down_proj.register_forward_pre_hook(lambda module, args: args[0] + 1),
    "a hook on the activation": lambda m: m.act_fn.register_forward_hook(lambda module, args, y: y * 2),
    "a backward hook": lambda m: m.down_proj.register_full_backward_hook(lambda module, g, _: (g[0] * 2,)),
    "a parametrization": lambda m: nn.utils.parametrize.register_parametrization(m.up_proj, "weight", Doubling()),
    "a forward of its own": replace_forward,
    "another activation": lambda m: setattr(m, "act_fn", nn.Tanh()),
    "another layer": lambda m: setattr(m, "up_proj", nn.Sequential(m.up_proj, nn.Softplus())),
    "a flag": lambda m: setattr(m, "is_doubled", True),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_takes_effect_before_or_after_convert(change):
    model = block(by_flag)
    before, after = copy.deepcopy(model), wg.convert(copy.deepcopy(model))
    for each in (model, before, after):
        CHANGES[change](each)
    fusions(model, wg.convert(before))
    assert fusions(model, after) == {}
    assert "for now, since" in wg.report(after)


def test_a_block_fuses_again_once_its_hook_is_gone():
    model, calls = Gated().double(), []
    hook = model.up_proj.register_forward_hook(lambda *_: calls.append(1))
    converted = wg.convert(model)
    assert "up_proj has a hook" in wg.report(converted)
    hook.remove()
    assert fusions(wg.revert(copy.deepcopy(model)), converted) == {"gated_mlp": 1}
    with nn.modules.module.register_module_forward_hook(lambda module, *_: calls.append(module)):
        converted(torch.randn(2, 8).double())
    assert model.act_fn in calls


def test_a_class_that_is_patched_after_convert_takes_effect(monkeypatch):
    model = Gated().double()
    converted = wg.convert(copy.deepcopy(model))
    monkeypatch.setattr(nn.SiLU, "forward", lambda self, x: x.cos())
    assert fusions(model, converted) == {}
    monkeypatch.setattr(Gated, "forward", by_flag)
    assert fusions(model, converted) == {}


def test_dropout_keeps_its_place_in_any_mix_of_modes():
    model = block(lambda s, x: x + s.dropout(s.down_proj(s.dropout(s.act_fn(s.gate_proj(x)) * s.up_proj(x)))))
    converted = wg.convert(copy.deepcopy(model))
    for training, drops in [(False, False), (True, True), (False, True), (True, False)]:
        for each in (model, converted):
            each.train(training).dropout.train(drops)
        assert fusions(model, converted) == {"gated_linear" if drops else "gated_mlp": 1}


def test_a_power_under_autocast_keeps_its_dtype(device):
    model = nn.Sequential(nn.Linear(8, 8), ACT2FN["gelu_new"]).to(device)
    x = torch.randn(4, 8, device=device)
    with torch.autocast(device, torch.bfloat16):
        torch.testing.assert_close(wg.convert(copy.deepcopy(model), force=True)(x), model(x))


def test_the_filter_must_accept_a_block_and_its_layers():
    def converted(refused):
        model = wg.convert(nn.ModuleDict({"mlp": Gated()}), filter=lambda module, name: name != refused)
        return our_ops(lambda: model["mlp"](torch.randn(2, 8))), wg.report(model)

    assert converted("mlp.narrow")[0] == {"gated_mlp": 1}
    assert converted("mlp")[0] == {"linear": 3}
    assert converted("mlp.up_proj")[0] == {"linear": 2}
    assert converted("mlp.up_proj")[1].count("the filter refused it") == 2


def test_a_class_that_refuses_subclasses_leaves_the_model_as_it_was():
    class Final(Gated):
        def __init_subclass__(cls):
            raise TypeError("final")

    model = nn.ModuleList([Gated(), Final()])
    kinds = [type(module) for module in model.modules()]
    with pytest.raises(TypeError, match="final"):
        wg.convert(model)
    assert [type(module) for module in model.modules()] == kinds


def test_revert_reaches_under_a_class_that_was_put_on_top():
    model = wg.convert(Gated())
    for module, name in [(model, "shift"), (model.up_proj, "weight")]:
        nn.utils.parametrize.register_parametrization(module, name, Doubling())
    x = torch.randn(2, 8)
    expected = model(x)
    assert our_ops(lambda: torch.testing.assert_close(wg.revert(model)(x), expected)) == {}
    assert type(nn.utils.parametrize.remove_parametrizations(model, "shift")) is Gated


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no torch.jit.script")
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_fused_block_still_scripts():
    model, x = wg.convert(nn.Sequential(Gated(), nn.TransformerEncoderLayer(8, 2))).eval(), torch.randn(4, 8)
    torch.testing.assert_close(torch.jit.script(model)(x), model(x))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_block_is_fused_by_default_only_where_that_is_at_parity(device, dtype):
    is_at_parity = (dtype == torch.float32) == (device == "cpu")
    model, x = wg.convert(Gated()).to(device, dtype), torch.randn(2, 8).to(device, dtype)
    assert our_ops(lambda: model(x))["gated_mlp"] == is_at_parity
    assert ("not measured to be as fast" in wg.report(model)) != is_at_parity
    assert our_ops(lambda: wg.convert(model, force=True)(x)) == {"gated_mlp": 1}


@pytest.mark.stored
def test_a_pickle_of_format_1_opens_fused():
    with (Path(__file__).parents[1] / "stored" / "converted_v1.pickle").open("rb") as stored:
        model = pickle.load(stored)
    assert our_ops(lambda: model(torch.ones(2))) == {"mlp": 1}
    assert model(torch.ones(2)).item() == pytest.approx(3 * math.tanh(2 * 0.5 + 0.25) * 0.5 + 0.25)


def test_a_pickle_from_a_later_release_says_so():
    function, (version, *rest), _ = wg.convert(Gated()).__reduce_ex__(2)
    with pytest.raises(ValueError, match="pickled in format 2"):
        function(version + 1, *rest)
