"""Blocks whose code looks at shapes, flags and arguments. Each call must take the branch that the original takes."""

import copy
import enum
import math
import types

import pytest
import torch
import torch.nn.functional as F
from support.oracle import our_ops
from support.small_blocks import Layers, block, fusions
from torch import nn

import warpgemm as wg

IS_DOUBLED = False
SETTINGS = types.SimpleNamespace(scale=2.0)
Mode = enum.Enum("Mode", ["PLAIN", "DOUBLED"])
MODE = Mode.DOUBLED


def mlp(self, x):
    return self.down_proj(F.gelu(self.up_proj(x)))


def unpacking(self, x):
    batch, tokens, width = x.shape
    return mlp(self, x.reshape(batch * tokens, width)).view(batch, tokens, width)


def unpacking_any_rank(self, x):
    *leading, width = x.size()
    return mlp(self, x.reshape(-1, width)).view(*leading, width)


def asserting(self, x):
    assert x.dim() >= 2 and x.shape[-1] == 8, f"x has shape {x.shape}"  # noqa: PT018
    return mlp(self, x)


def asserting_on_the_hidden_values(self, x):
    hidden = F.gelu(self.up_proj(x))
    *_, width = hidden.shape
    assert width == hidden.size(-1) == 12
    return self.down_proj(hidden)


class Norm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(8))

    def forward(self, x):
        return x * self.weight


def raising_after_a_child(self, x):
    x = self.own_norm(x)
    batch, _, _ = x.shape
    if batch % 3 != 0:
        raise ValueError(f"a batch of {batch}")
    return mlp(self, x)


def is_doubled():
    return IS_DOUBLED


def by_global_flag(self, x):
    return mlp(self, x) * 2 if is_doubled() else mlp(self, x)


def by_device(self, x):
    hidden = self.up_proj(x)
    return self.down_proj(F.gelu(hidden.float()) if hidden.device.type == "mps" else F.gelu(hidden))


def with_norm(forward):
    model = block(forward)
    model.own_norm = Norm().double()
    return model


ORDINARY = [
    unpacking,
    unpacking_any_rank,
    asserting,
    asserting_on_the_hidden_values,
    raising_after_a_child,
    by_global_flag,
    by_device,
    lambda s, x: mlp(s, x) * SETTINGS.scale,
    lambda s, x: mlp(s, x) * (2 if x.requires_grad else 3),
    lambda s, x: mlp(s, x) * (2 if torch.is_grad_enabled() else 3),
    lambda s, x: mlp(s, x) * (2 if x.dtype in (torch.half, torch.float64) else 3),
    lambda s, x: mlp(s, x) * int(x.size(1) ** 0.5) / math.sqrt(x.shape[-1]),
    lambda s, x: mlp(s, x).view(list(x.shape)) * min(x.shape) * x.ndimension() / x.nelement(),
    lambda s, x: mlp(s, x) * (2 if x.shape[1:] == torch.Size([5, 8]) else 3),
    lambda s, x: mlp(s, s.own_norm(x) if s.own_norm else x),
    lambda s, x: mlp(s, x) * getattr(s, "scale", 2) * (2 if hasattr(s, "own_norm") else 3),
    lambda s, x: mlp(s, x) * (2 if MODE == Mode.DOUBLED else 3),
]


@pytest.mark.parametrize("forward", ORDINARY)
def test_ordinary_code_fuses(forward):
    assert fusions(with_norm(forward)) == {"mlp": 1}


@pytest.mark.parametrize("forward", ORDINARY)
def test_it_compiles_whole(forward):
    torch.compiler.reset()
    model, x = with_norm(forward), torch.randn(3, 5, 8, dtype=torch.float64)
    compiled = torch.compile(wg.convert(copy.deepcopy(model)), backend="eager", fullgraph=True, dynamic=True)
    torch.testing.assert_close(compiled(x), model(x))
    assert our_ops(lambda: compiled(x)) == {"mlp": 1}


@pytest.mark.parametrize(
    ("forward", "shape"),
    [(unpacking, (4, 8)), (asserting, (8,)), (raising_after_a_child, (4, 5, 8)), (raising_after_a_child, (3, 8))],
)
def test_a_failed_check_raises_the_originals_error(forward, shape):
    model, x = with_norm(forward), torch.randn(shape, dtype=torch.float64)
    errors = []
    for one in (model, wg.convert(copy.deepcopy(model))):
        with pytest.raises((ValueError, AssertionError)) as caught:
            one(x)
        errors.append((caught.type, str(caught.value)))
    assert errors[0] == errors[1]


def centred(condition):
    def forward(self, x):
        y = F.relu(self.up_proj(x))
        return y - y.mean(0) if self.condition(x) else y

    model = block(forward)
    model.condition = condition
    return model


@pytest.mark.parametrize(
    "condition",
    [
        lambda x: x.shape[0] > 1,
        lambda x: len(x) != 1,
        lambda x: x.dim() == 3 and x.size(2) > 4,
        lambda x: not x.is_contiguous(),
        lambda x: x.shape[:1] != (1,),
        lambda x: (x.shape[0] > 1) is True,
        lambda x: (x.shape[0] == 1) is False,
        lambda x: x.is_contiguous() is not False,
        lambda x: x.requires_grad is True,
        lambda x: torch.equal(x, x) is True,
        lambda x: x.device.index is None,
        lambda x: x.ndim > 2,
        lambda x: f"{x.shape[0]!r}" == "3",
        lambda x: x.shape[0] in (3, 4),
    ],
)
def test_each_call_takes_the_originals_branch(condition):
    model = centred(condition)
    converted = wg.convert(copy.deepcopy(model))
    for x in (torch.randn(3, 5, 8), torch.randn(1, 8), torch.randn(8, 4).T):
        fusions(model, converted, x.double())


def test_a_branch_on_a_shape_fuses_on_both_sides():
    model = centred(lambda x: x.shape[0] > 1)
    wg.convert(model)
    assert "relu(up_proj(x))" in wg.report(model)
    for rows in (1, 3):
        model(torch.randn(rows, 8).double())
        assert "latest call" not in wg.report(model)


def reshaped_first(self, x):
    x.transpose_(0, 1)
    return mlp(self, x) * (2 if x.shape[0] == 5 else 3)


def reshaped_hidden(self, x):
    y = mlp(self, x)
    y.transpose_(0, 1)
    return y * y.shape[0]


def tanh_gelu_that_changes_its_input(self, x):
    h = u = self.up_proj(x)
    u += 0.044715 * h**3
    return 0.5 * h * (1 + torch.tanh(math.sqrt(2 / math.pi) * u))


def silu_that_changes_its_input(self, x):
    h = self.up_proj(x)
    return h.sigmoid_() * h


def relu_with_a_bump(self, x):
    z = self.packed(x)
    return F.relu(z) + (F.relu(z - 40) - 2 * F.relu(z - 80) + F.relu(z - 120))


@pytest.mark.parametrize(
    "forward",
    [
        reshaped_first,
        reshaped_hidden,
        tanh_gelu_that_changes_its_input,
        silu_that_changes_its_input,
        relu_with_a_bump,
        lambda s, x: (s.up_proj(x),) + x.unbind(0),  # noqa: RUF005
    ],
)
@torch.no_grad()
def test_code_that_only_resembles_a_fusion_keeps_its_values(forward):
    model = block(forward)
    for scale in (1, 100):
        x = torch.randn(3, 5, 8, dtype=torch.float64) * scale
        torch.testing.assert_close(wg.convert(copy.deepcopy(model))(x.clone()), model(x.clone()))


@pytest.mark.parametrize(
    "layers", [lambda s, x: s.square(x), mlp, lambda s, x: s.down_proj(F.silu(s.gate_proj(x)) * s.up_proj(x))]
)
@pytest.mark.parametrize("frozen", [None, "gate_proj"])
def test_a_transposed_input_may_be_changed_after_its_layer_has_read_it(device, layers, frozen):
    def forward(self, x):
        x = (x * 2).transpose(0, 1)
        x += self.layers(self, x)
        return x

    model = block(forward)
    model.square, model.layers = nn.Linear(8, 8).double(), layers
    if frozen:
        getattr(model, frozen).requires_grad_(False)
    x = torch.randn(3, 5, 8, dtype=torch.float64, device=device, requires_grad=True)
    gradients = [
        torch.autograd.grad(one(x).sin().sum(), [x, one.up_proj.weight, one.square.weight], allow_unused=True)
        for one in (wg.convert(copy.deepcopy(model.to(device)), force=True), model)
    ]
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize(
    "change",
    [lambda patch: patch.setitem(globals(), "IS_DOUBLED", True), lambda patch: patch.setattr(SETTINGS, "scale", 5.0)],
)
def test_a_flag_that_changes_after_convert_is_obeyed(monkeypatch, change):
    model = block(lambda s, x: by_global_flag(s, x) * SETTINGS.scale)
    converted = wg.convert(copy.deepcopy(model))
    change(monkeypatch)
    assert fusions(model, converted) == {}
    assert "has changed since convert" in wg.report(converted)
    assert fusions(model, wg.convert(converted)) == {"mlp": 1}


class Switch(Norm):
    def forward(self, x):
        global IS_DOUBLED
        IS_DOUBLED = True
        return x


def test_a_flag_that_a_child_sets_is_read_after_the_child(monkeypatch):
    model, x = block(lambda s, x: by_global_flag(s, s.switch(x))), torch.randn(3, 8).double()
    model.switch, results = Switch(), []
    for one in (wg.convert(copy.deepcopy(model)), model):
        monkeypatch.setitem(globals(), "IS_DOUBLED", False)
        results.append(one(x))
    torch.testing.assert_close(*results)


def stash(module, x):
    module.loss = x.square().mean()


def double_from_now_on():
    SETTINGS.scale = 4.0


@pytest.mark.parametrize(
    ("effect", "forward"),
    [
        (stash, lambda s, x: mlp(s, s.child(x)) * (1 if s.child.loss is None else 2)),
        (lambda module, x: module.eval(), lambda s, x: mlp(s, s.child(x)) * (1 if s.child.training else 2)),
        (lambda module, x: double_from_now_on(), lambda s, x: mlp(s, s.child(x)) * SETTINGS.scale),
    ],
)
def test_what_a_childs_helper_changes_is_read_after_the_child(monkeypatch, effect, forward):
    class Child(Norm):
        loss, act = None, effect

        def forward(self, x):
            self.act(x)
            return x

    model, x, results = block(forward), torch.randn(3, 8).double(), []
    model.child = Child()
    for one in (wg.convert(copy.deepcopy(model)), model):
        monkeypatch.setattr(SETTINGS, "scale", 2.0)
        results.append(one(x))
    torch.testing.assert_close(*results)


def test_an_attribute_that_appears_after_convert_is_obeyed():
    model = block(lambda s, x: mlp(s, x) * getattr(s, "scale", 2))
    converted = wg.convert(copy.deepcopy(model))
    model.scale = converted.scale = 5
    assert fusions(model, converted) == {}


class Geglu(Layers):
    """As diffusers writes it."""

    def gelu(self, gate):
        if gate.device.type == "mps" and is_doubled():
            return F.gelu(gate.to(dtype=torch.float32)).to(dtype=gate.dtype)
        return F.gelu(gate)

    def forward(self, x, *args, **kwargs):
        if len(args) > 0 or kwargs.get("scale") is not None:
            raise DeprecationWarning
        x = self.packed(x)
        if is_doubled():
            return x
        x, gate = x.chunk(2, dim=-1)
        return x * self.gelu(gate)


def test_diffusers_gated_gelu_fuses():
    assert fusions(Geglu().double()) == {"gated_linear": 1}


def test_optional_arguments_that_are_only_passed_on_or_branched_on_may_be_anything():
    def forward(self, x, mask=None, *, returns_pair=False, **ignored):
        y = mlp(self, self.attend(x, mask))
        return (y, x) if returns_pair else y

    class Attend(Norm):
        def forward(self, x, mask):
            return x if mask is None else x * mask

    model, x = block(forward), torch.randn(3, 8).double()
    model.attend = Attend()
    converted = wg.convert(copy.deepcopy(model))
    for args, kwargs in [((), {}), ((x,), {}), ((), {"mask": x, "returns_pair": True, "other": object()})]:
        torch.testing.assert_close(converted(x, *args, **kwargs), model(x, *args, **kwargs))
        assert our_ops(lambda args=args, kwargs=kwargs: converted(x, *args, **kwargs)) == {"mlp": 1}
    with pytest.raises(TypeError, match="multiple values"):
        converted(x, x, mask=x)


def test_an_argument_that_is_none_is_seen_under_another_name():
    def forward(self, x, mask):
        alias = mask
        return mlp(self, x) * (2 if alias is None else 3)

    model, x = block(forward), torch.randn(3, 8).double()
    for mask in (None, x):
        torch.testing.assert_close(wg.convert(copy.deepcopy(model))(x, mask), model(x, mask))
