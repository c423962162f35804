"""Norms and rotations in many spellings, and code that differs from them in one detail."""

import copy

import pytest
import torch
import torch.nn.functional as F
from support.oracle import our_ops
from torch import nn

import warpgemm as wg


def module(forward, base):
    return type("LlamaRMSNorm" if base is Vectors else "LlamaAttention", (base,), {"forward": forward})()


def assert_same(model, *inputs, tolerance=2e-4):
    """Returns the converted copy."""
    converted, results = wg.convert(copy.deepcopy(model), force=True), []
    for each in (converted, model):
        x = inputs[0].clone().requires_grad_()
        y = each(x, *inputs[1:])
        results.append((y, torch.autograd.grad(y.float().sin().sum(), [x, *each.parameters()], allow_unused=True)))
    torch.testing.assert_close(*results, rtol=tolerance, atol=tolerance)
    return converted


class Vectors(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain, self.shift, self.eps = nn.Parameter(torch.randn(8)), nn.Parameter(torch.randn(8)), 0.1


def mean_square(x):
    return x.pow(2).mean(-1, keepdim=True)


def centered(x):
    return x - x.mean(dim=-1, keepdim=True)


def by_hand(s, x):
    rows = centered(x)
    return s.shift + rows / torch.sqrt(mean_square(rows) + s.eps) * s.gain


def leaking(s, x):
    scale = torch.rsqrt(mean_square(x) + s.eps)
    return x * scale * s.gain + scale


@pytest.mark.filterwarnings("ignore:warpgemm.convert will change nothing")
@pytest.mark.parametrize(
    ("forward", "op"),
    [
        (lambda s, x: s.gain * (x * torch.rsqrt(mean_square(x) + s.eps)), "add_rms_norm"),
        (lambda s, x: x * torch.pow((x * x).mean(-1, True) + s.eps, -0.5) * (1 + s.gain), "add_rms_norm"),
        (lambda s, x: (x / mean_square(x.float()).sqrt()).type_as(x), "add_rms_norm"),
        (lambda s, x: F.rms_norm(x * 1e-4, (8,), s.gain), "add_rms_norm"),
        (lambda s, x: F.layer_norm(x, (8,), s.gain + 1, s.shift, s.eps), "add_layer_norm"),
        (lambda s, x: F.layer_norm(x + x.flip(0), (8,)), "add_layer_norm"),
        (by_hand, "add_layer_norm"),
        # What is extra stays.
        (lambda s, x: x * torch.rsqrt(mean_square(x) + s.eps) * (2 + s.gain), "add_rms_norm"),
        (lambda s, x: (x * torch.rsqrt(mean_square(x) + s.eps)).clamp(-1e3, 1e3) * s.gain, "add_rms_norm"),
        (lambda s, x: x * torch.rsqrt(mean_square(x) + s.eps) * s.gain + s.shift, "add_rms_norm"),
        # These are something else.
        (lambda s, x: x / (mean_square(x).sqrt() + 1e-8), None),
        (lambda s, x: x * torch.rsqrt(x.pow(2).sum(-1, keepdim=True) + s.eps), None),
        (lambda s, x: x * torch.rsqrt(x.pow(2).mean(1, keepdim=True) + s.eps), None),
        (lambda s, x: x * torch.rsqrt(mean_square(centered(x)) + s.eps), None),
        (lambda s, x: x * torch.rsqrt(mean_square(x).detach() + s.eps), None),
        (lambda s, x: x * torch.rsqrt(mean_square(x).clamp_min(1e-30)), None),
        (lambda s, x: F.layer_norm(x, (8, 8)), None),
        (leaking, None),
    ],
)
def test_a_norm_is_known_by_its_values(forward, op):
    x = torch.randn(8, 8, 8) + 1
    converted = assert_same(module(forward, Vectors), x)
    assert list(our_ops(lambda: converted(x))) == [op] * bool(op)
    assert (" left " in wg.report(converted)) == (op is None)


def llama(s, x):
    wide = x.to(torch.float32)
    return s.gain * (wide * torch.rsqrt(mean_square(wide) + s.eps)).to(x.dtype)


def gemma(s, x):
    return (x.float() * torch.rsqrt(mean_square(x.float()) + s.eps) * (1.0 + s.gain.float())).type_as(x)


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("weight_dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize(
    "forward",
    [llama, gemma, by_hand, lambda s, x: F.layer_norm(x, (8,)) * s.gain, lambda s, x: F.rms_norm(x, (8,)) * s.gain],
)
def test_a_norms_result_keeps_its_dtype(device, forward, dtype, weight_dtype, autocast):
    model, x = module(forward, Vectors).to(device, weight_dtype), torch.randn(5, 8, device=device).to(dtype)
    with torch.autocast(device, torch.bfloat16, enabled=autocast):
        torch.testing.assert_close(wg.convert(copy.deepcopy(model), force=True)(x), model(x), rtol=0.05, atol=0.05)


@pytest.mark.parametrize(
    ("x", "reason"),
    [
        (torch.randn(8, 5).T, "its input is transposed"),
        (torch.randn(5, 1), "has another width"),
        (torch.randn(5, 8).double(), "fused only in float32 and one 16-bit dtype"),
    ],
)
def test_a_call_that_a_step_cannot_serve_runs_the_original_and_shows(x, reason):
    model = module(llama, Vectors)
    converted = wg.convert(copy.deepcopy(model))
    assert torch.equal(converted(x), model(x))
    assert converted(x).stride() == model(x).stride()
    assert reason in wg.report(converted)
    converted(torch.randn(5, 8))
    assert "latest call" not in wg.report(converted)


class Projections(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.norm = nn.Linear(8, 32), nn.Linear(8, 32), nn.Linear(8, 32), nn.RMSNorm(8, 0.1)
        self.other_norm = nn.RMSNorm(8, 0.2)


def halves(x):
    first, second = x.chunk(2, dim=-1)
    return torch.cat((-second, first), dim=-1)


def adjacent(x):
    return torch.stack((-x[..., 1::2], x[..., ::2]), dim=-1).flatten(-2)


def backwards(x):
    return torch.cat((x[..., 4:], -x[..., :4]), dim=-1)


def unchanged(s, x):
    return x


def attention(turn, before=unchanged, before_keys=None, axis=1):
    """The tracer follows no closure, so the choices are the module's attributes."""

    def forward(s, x, cos, sin):
        shape = (x.shape[0], x.shape[1], -1, 8)
        q, k, v = s.before(s, s.q(x).view(shape)), s.before_keys(s, s.k(x).view(shape)), s.v(x).view(shape)
        if s.axis == 1:
            q, k = q.transpose(1, 2), k.transpose(1, 2)
        cos, sin = cos.unsqueeze(s.table_axis), sin.unsqueeze(s.table_axis)
        return (q * cos + s.turn(q) * sin) * (sin * s.turn(k) + cos * k) + v

    model = module(forward, Projections)
    vars(model).update(turn=turn, before=before, before_keys=before_keys or before, axis=axis, table_axis=axis)
    return model


@pytest.mark.parametrize(
    ("model", "formula"),
    [
        (attention(halves), "in one product, with the rotary embedding"),
        (attention(adjacent), "in one product, with the rotary embedding"),
        (attention(halves, axis=2), "in one product, with the rotary embedding"),
        (attention(halves, lambda s, x: s.norm(x)), "with a norm for each head and the rotary embedding"),
        (attention(backwards, lambda s, x: s.norm(x)), "in one product, with a norm for each head\n"),
        (attention(backwards), "q, k, v in one product\n"),
        (attention(halves, lambda s, x: x.clamp(-1, 1)), "in one product; the rotary embedding"),
        (
            attention(halves, lambda s, x: s.norm(x), lambda s, x: s.other_norm(x)),
            "in one product; the rotary embedding; RMSNorm",
        ),
    ],
)
def test_attention_loses_only_the_fusion_in_which_it_differs(model, formula):
    report = wg.report(assert_same(model, torch.randn(2, 4, 8), *torch.randn(2, 2, 4, 8)))
    assert formula in report
    assert "latest call" not in report


@pytest.mark.parametrize(
    ("shape", "table_axis", "dtype", "reason"),
    [
        ((2, 4, 8), 2, torch.float32, "differ from head to head"),  # there are as many heads as tokens
        ((4, 8), 1, torch.float32, "differ from head to head"),
        ((2, 4, 1), 1, torch.float32, "another width"),
        ((2, 4, 8), 1, torch.float64, "would widen"),
    ],
)
def test_tables_that_broadcast_in_another_way_keep_their_meaning(shape, table_axis, dtype, reason):
    model = attention(halves)
    model.table_axis = table_axis
    assert reason in wg.report(assert_same(model, torch.randn(2, 4, 8), *torch.randn(2, *shape, dtype=dtype)))


class Scaling(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(8, 8)

    def forward(self, x, scale=None, **kwargs):
        return self.layer(x if scale is None else x * scale)


@pytest.mark.parametrize("keywords", [{}, {"unused": 1}, {"scale": 3.0}], ids=str)
def test_keywords_that_are_passed_on_reach_the_childs_parameters(keywords):
    model, x = module(lambda s, x, **kwargs: x + s.child(x, **kwargs), nn.Module), torch.randn(3, 8)
    model.child = Scaling()
    converted = wg.convert(copy.deepcopy(model))
    torch.testing.assert_close(converted(x, **keywords), model(x, **keywords))
    assert ("+ residual" in wg.report(converted)) == ("scale" not in keywords)


def replaced_argument(s, x, store, shift=None):
    shift = store.get("shift")
    return s.q(x).relu() if shift is None else s.q(x).relu() * shift


def reads_keywords(s, x, store, **kwargs):
    return s.q(x).relu() * kwargs.get("shift", 2)


@pytest.mark.parametrize("store", [{}, {"shift": 3.0}], ids=str)
@pytest.mark.parametrize("forward", [replaced_argument, reads_keywords])
def test_what_only_a_call_can_know_is_not_assumed(forward, store):
    model, x = module(forward, Projections), torch.randn(3, 8)
    torch.testing.assert_close(wg.convert(copy.deepcopy(model))(x, store, **store), model(x, store, **store))


class Child(nn.Module):
    """Its parent cannot follow it, since it has a hook."""

    def __init__(self, forward):
        super().__init__()
        self.inner = module(forward, Vectors)
        self.inner.register_forward_hook(lambda *_: None)


def adds_in_place(s, x):
    x = x * 2
    x += s.inner(x)
    return x


def adds_in_place_beside_the_norm(s, x):
    x = x.bfloat16()
    x += llama(s, x).bfloat16()
    return x.float()


def test_a_residual_may_be_added_in_place_where_the_original_norm_allows_it():
    assert_same(module(adds_in_place_beside_the_norm, Vectors), torch.randn(4, 8), tolerance=0.1)
    model = type("Block", (Child,), {"forward": adds_in_place})(llama)
    assert "RMSNorm" in wg.report(assert_same(model.bfloat16(), torch.randn(4, 8).bfloat16(), tolerance=0.1))


def test_a_sum_that_is_returned_stays_an_ancestor_of_its_norm():
    def forward(s, x, shift):
        total = x + shift
        return total, F.layer_norm(total, (8,), s.gain)

    model, x = module(forward, Vectors), torch.randn(4, 8, requires_grad=True)
    results = [each(x, x.detach().flip(0)) for each in (wg.convert(copy.deepcopy(model)), model)]
    torch.testing.assert_close(*(torch.autograd.grad(y.sin().sum(), total) for total, y in results))


def partly_rotated(x, cos, sin):
    turned = x[..., :4]
    return torch.cat((turned * cos + halves(turned) * sin, x[..., 4:]), -1)


def as_heads(y):
    return y.view(2, 5, 4, 8).transpose(1, 2)


def rotated_heads(s, x, cos, sin):
    q, k, v = as_heads(s.q(x)), as_heads(s.k(x)), as_heads(s.v(x))
    cos, sin = cos.unsqueeze(1), sin.unsqueeze(1)
    return partly_rotated(q, cos, sin), partly_rotated(k, cos, sin), v


def scales_through_a_view(s, x, cos, sin):
    q, k, v = rotated_heads(s, x, cos, sin)
    q.view(-1, 8).mul_(0.125)
    return (q + k).view(-1, 8) + v.reshape(-1, 8)


def test_heads_are_contiguous_where_the_code_relies_on_it():
    model = module(scales_through_a_view, Projections)
    assert "rotary" in wg.report(assert_same(model, torch.randn(2, 5, 8), *torch.randn(2, 2, 5, 4)))


def test_results_that_never_meet_keep_their_own_gradients():
    model = wg.convert(module(rotated_heads, Projections))
    q, _, v = model(torch.randn(2, 5, 8), *torch.randn(2, 2, 5, 4))
    assert q.is_contiguous()
    assert "the rotary embedding" in wg.report(model)
    assert "one product" not in wg.report(model)
    q.sum().backward()
    assert (model.k.weight.grad, model.v.weight.grad) == (None, None)
    v.sum().backward()


def test_a_frozen_layers_result_needs_no_gradient():
    q, k, v = (torch.randn(8, 8, requires_grad=is_trained) for is_trained in (True, False, False))
    assert [one.requires_grad for one in wg.qkv_linear(torch.randn(3, 8), q, k, v)] == [True, False, False]


class Store(list):
    def add(self, value):
        self.append(value)

    def double(self, values):
        values.append(values[0] * 2)


def counts_after_adding(s, x, store):
    q, k, v = s.q(x), s.k(x), s.v(x)
    store.add(k)
    return (q + k + v) * len(store)


def passes_a_list(s, x, store):
    values = [s.q(x) + s.k(x) + s.v(x)]
    store.double(values)
    return torch.cat(values)


@pytest.mark.parametrize("forward", [counts_after_adding, passes_a_list])
def test_an_arguments_method_may_change_what_it_likes(forward):
    model, x = module(forward, Projections), torch.randn(3, 8)
    torch.testing.assert_close(wg.convert(copy.deepcopy(model))(x, Store()), model(x, Store()))


@pytest.mark.parametrize("keeps", [lambda m, _: not isinstance(m, nn.LayerNorm), lambda m, _: m.out_features > 4])
def test_a_filter_is_asked_about_norms_and_one_for_layers_alone_leaves_them(keeps):
    model = wg.convert(nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8)), filter=keeps, force=True)
    assert list(our_ops(lambda: model(torch.randn(3, 8)))) == ["linear"]
