"""Code around a block that a trace could get wrong: Python's own rules, state, and later patches."""

import copy
import enum
import functools

import pytest
import torch
import torch.nn.functional as F
from support.small_blocks import Gated, Layers, fusions
from support.workflows import rewritten
from torch import nn
from transformers.pytorch_utils import Conv1D

import warpgemm as wg


class Kind(enum.Enum):
    PLAIN = 1


class Block(Layers):
    PLAIN = Kind.PLAIN

    def __init__(self):
        super().__init__()
        self.kind, self.tied, self.attention = Kind.PLAIN, self.up_proj, nn.MultiheadAttention(8, 2)

    def mlp(self, x):
        return self.down_proj(F.gelu(self.up_proj(x)))


def block(forward, base=Block):
    return type("Block", (base,), {"forward": forward})().double()


def counting(self, x):
    rows = count = x.shape[0]
    count += 1
    return self.mlp(x) * rows / count


def earlier_shape(self, x):
    y = self.mlp(x) * 2
    shape = y.shape
    return y.transpose_(0, 1).reshape(shape)


def fewer_chunks(self, x):
    total = 0
    for part in x.chunk(4, 1):
        total = total + self.mlp(part).sum(1)
    return total


def absent_result(self, x):
    attended = self.attention(x, x, x, need_weights=False)
    return self.mlp(attended[0]) * (2 if attended[1] is None else 3)


@pytest.mark.filterwarnings("ignore:This overload of add is deprecated")
@pytest.mark.parametrize(
    "forward",
    [
        counting,
        earlier_shape,
        fewer_chunks,
        absent_result,
        lambda s, x: s.mlp(x) * (-1) ** x.shape[2],
        lambda s, x: torch.add(x, 2, s.mlp(x)),
        lambda s, x: s.mlp(x) * (2 if s.kind is s.PLAIN else 3),
        lambda s, x: s.mlp(x) * (2 if s.tied is s.up_proj else 3),
    ],
)
def test_the_code_around_a_block_keeps_its_meaning(forward):
    assert fusions(block(forward))["mlp"] > 0


def test_one_tensor_may_be_two_arguments():
    model, x = block(lambda s, x, y: s.mlp(x) * (2 if x is y else 3)), torch.randn(4, 8).double()
    torch.testing.assert_close(wg.convert(copy.deepcopy(model))(x, x), model(x, x))


class Router(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.loss, self.state = nn.Parameter(torch.randn(8)), 0.0, torch.zeros(8)

    def forward(self, x):
        self.loss, self.state = (x * self.weight).mean(), x.detach()
        return x * self.weight


class Stateful(Block):
    def __init__(self):
        super().__init__()
        self.router, self.watched, self.features = Router(), nn.LayerNorm(8), None
        self.watched.register_forward_hook(self.keep)

    def keep(self, module, args, output):
        self.features = output

    @property
    def noise(self):
        return torch.randn(8)


def hooked_features(self, x):
    y = self.mlp(self.watched(x))
    return y if self.features is None else y * self.features


@pytest.mark.parametrize(
    "forward",
    [
        lambda s, x: s.mlp(s.router(x)) + s.router.loss,
        lambda s, x: s.router.state + s.mlp(s.router(x)),
        hooked_features,
        lambda s, x: s.mlp(x * s.noise) * s.noise,
    ],
)
def test_a_value_that_changes_during_the_call_is_read_when_the_code_reads_it(forward):
    assert fusions(block(forward, Stateful)) == {"mlp": 1}


def test_a_parametrization_that_comes_later_runs_once_for_each_read():
    model = block(lambda s, x: s.mlp(x) + s.shift)
    converted = wg.convert(copy.deepcopy(model))
    for each in (model, converted):
        nn.utils.parametrize.register_parametrization(each, "shift", nn.Dropout(0.5))
    fusions(model, converted)


def activation(x):
    return F.gelu(x)


def softsign(x):
    return F.softsign(x)


PATCHES = {
    "a global": lambda patch: patch.setitem(globals(), "activation", softsign),
    "code, as a notebook reloads it": lambda patch: patch.setattr(activation, "__code__", softsign.__code__),
    "a function of PyTorch's": lambda patch: patch.setattr(F, "gelu", functools.wraps(F.gelu)(lambda x: x.sin())),
}


@pytest.mark.parametrize("patch", PATCHES)
def test_a_patched_function_takes_effect_before_or_after_convert(monkeypatch, patch):
    model = block(lambda s, x: s.down_proj(activation(s.up_proj(x))), Layers)
    converted = wg.convert(copy.deepcopy(model))
    assert fusions(model, converted) == {"mlp": 1}
    PATCHES[patch](monkeypatch)
    assert fusions(model, converted) == fusions(model) == {}
    assert "has changed since convert" in wg.report(converted)


def doubled(forward):
    return functools.wraps(forward)(lambda self, x: forward(self, x) * 2)


def put_class_on_top(module):
    module.__class__ = type("Top", (type(module),), {"forward": doubled(type(module).forward)})


def test_a_class_on_top_of_a_converted_one_takes_effect_and_is_copied():
    model = nn.Sequential(Conv1D(8, 8), nn.ReLU()).double()
    converted = wg.convert(copy.deepcopy(model))
    for each in (model, converted):
        put_class_on_top(each[0])
    assert fusions(model, converted) == fusions(model, copy.deepcopy(converted)) == {}


@pytest.mark.parametrize("on_top", [False, True])
def test_a_parent_notices_a_new_forward_for_its_childs_converted_class(monkeypatch, on_top):
    model = block(lambda s, x: x + s.inner(x), nn.Module)
    model.inner = Gated().double()
    converted = wg.convert(copy.deepcopy(model))
    assert "+ residual" in wg.report(converted)
    model.inner.register_forward_hook(lambda module, args, y: y * 2)
    if on_top:
        put_class_on_top(converted.inner)
    else:
        monkeypatch.setattr(type(converted.inner), "forward", doubled(type(converted.inner).forward))
    fusions(model, converted)
    fusions(model, wg.convert(converted) if on_top else converted)


def test_the_backend_leaves_another_librarys_op_of_a_familiar_name():
    with torch.library._scoped_library("elsewhere", "DEF") as library:
        library.define("relu(Tensor x) -> Tensor")
        library.impl("relu", lambda x: x.clamp(0, 1), "CompositeImplicitAutograd")
        x, weight = torch.randn(4, 8), torch.randn(8, 8)
        compiled, _ = rewritten(lambda: torch.ops.elsewhere.relu(F.linear(x, weight)))
        torch.testing.assert_close(compiled(), F.linear(x, weight).clamp(0, 1))


def test_a_child_whose_hook_refers_to_its_block_can_be_copied():
    model = block(lambda s, x: s.down_proj(F.gelu(s.up_proj(s.encoder(x)))), Stateful)
    model._modules = {"encoder": nn.Sequential(nn.Linear(8, 8)).double(), **model._modules}
    model.encoder.register_forward_hook(model.keep)
    x = torch.randn(4, 8).double()
    torch.testing.assert_close(copy.deepcopy(wg.convert(model).encoder)(x), model.encoder(x))
