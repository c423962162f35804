"""`python -m warpgemm tune`, and the profile that it stores."""

import itertools
import json
import warnings
from contextlib import nullcontext
from dataclasses import replace

import peft
import pytest
import torch
import transformers as hf
from support.families import DECODER
from support.oracle import layer, our_ops, randn, relative_error
from torch import nn

import warpgemm as wg
from warpgemm import _C
from warpgemm._cli import tune
from warpgemm._cli.main import main
from warpgemm._runtime import profile
from warpgemm._runtime.profile import BANDS, Profile
from warpgemm._tuning import comparison, fitting, sweep

A100 = (108, 163 * 1024, 80, False)


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("WARPGEMM_CACHE", str(tmp_path / "cache"))
    yield
    _C._set_profile(None)


@pytest.fixture
def applied(monkeypatch):
    profiles = []
    monkeypatch.setattr(Profile, "apply", lambda one: profiles.append(one))
    return profiles


def stored():
    (own := Profile.winning_everywhere("Some GPU", _C._rates())).store()
    return own, json.loads(profile.path().read_bytes())


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_stored_profile_is_read_back(applied, encoding):
    own, record = stored()
    profile.path().write_text(json.dumps(record, indent=2), encoding=encoding, newline="\r\n")
    profile.load()
    assert applied == [own]
    assert [path.name for path in profile.path().parent.iterdir()] == ["profile.json"]


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda record: b"", "Expecting value"),
        (lambda record: json.dumps(record).encode()[:200], "line 1"),
        (lambda record: b"\xff\xfe\xfd", "decode"),
        (lambda record: [record], "lacks"),
        (lambda record: record | {"format": 2}, "its format is 2"),
        (lambda record: record | {"library": "0123"}, "another build"),
        (lambda record: record | {"gpu": None}, "lacks"),
        (lambda record: record | {"rates": {}}, "is None"),
        (lambda record: record | {"rates": record["rates"] | {"memory": 0}}, "memory is 0"),
        (lambda record: record | {"rates": record["rates"] | {"tma": float("nan")}}, "tma is nan"),
        (lambda record: record | {"wins": record["wins"] | {"loss": [True]}}, "for loss"),
    ],
)
def test_a_damaged_profile_is_ignored_with_one_warning(applied, damage, cause):
    contents = damage(stored()[1])
    profile.path().write_bytes(contents if isinstance(contents, bytes) else json.dumps(contents).encode())
    with pytest.warns(UserWarning, match=f"ignores the profile .*{cause}") as caught:
        profile.load()
    assert (len(caught), applied) == (1, [])


def test_no_profile_is_no_fault(applied):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        profile.load()
    assert not applied


def test_without_a_gpu_it_says_so(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert main(["tune"]) == 1
    assert "none was found" in capsys.readouterr().err


def test_a_kind_wins_only_if_no_shape_loses_much():
    ratios = {(kind, band): [1.2, 1.0] for kind in comparison.BANDED for band in range(BANDS)}
    ratios |= {("forward", 1): [2.0, 0.8], ("forward", 2): [0.99, 1.0]}
    ratios |= {("loss", None): [0.7], ("experts", None): [1.5], ("wide types", None): [0.9]}
    wins = tune.wins_of(ratios)
    assert wins["forward"] == [True, False, False, True, True, True]
    assert (wins["loss"], wins["experts"]) == ([False] * BANDS, [True] * BANDS)
    assert tune.table(ratios).splitlines()[2].split() == ["forward", "1.10*", "1.26", "0.99", *["1.10*"] * 3]


def test_the_fit_follows_the_timings_of_another_multistage_gpu():
    other = _C._rates() | {"multistage_l2_b": 8, "multistage_wait": 2500}
    timed = []
    for problem in tune._problems()[::3]:
        cycles = problem.estimates(A100, other)
        assert {_C._kernels()[index].instruction for index, *_ in cycles} == {"mma.sync"}
        timed.append(fitting.Timed(problem, {way: c / fitting.CYCLES_A_MICROSECOND for way, c in cycles.items()}, A100))
    assert fitting.mean_regret(timed, fitting.fit(timed)) < 0.01 < fitting.mean_regret(timed, _C._rates())
    assert fitting.fit(timed, deadline=0) == _C._rates()


def own_profile(**wins):
    everywhere = Profile.winning_everywhere(_C._describe_gpu(0)[0], _C._rates())
    return replace(everywhere, wins=everywhere.wins | wins)


@pytest.mark.gpu
def test_the_planner_and_convert_follow_the_profile():
    own_profile(forward=[True, False, True, False, False, False]).apply()
    converted = wg.convert(nn.Linear(64, 64, device="cuda", dtype=torch.half))
    for rows, is_ours in [(16, True), (17, False), (64, False), (65, True), (5000, False)]:
        x = randn(rows, 64, device="cuda", dtype=torch.half)
        assert (wg.explain(x, converted.weight).kernel is not None) == is_ours
        assert bool(our_ops(lambda x=x: converted(x))) == is_ours
        assert wg.explain(x, converted.weight, activation="gelu").kernel
    assert "products of 17 to 64, 257 to 1024, 1025 to 4096, over 4096 rows are PyTorch's" in wg.report(converted)


def loss_and_gradients(model, tokens):
    with torch.autocast("cuda", torch.bfloat16):
        loss = model(tokens, labels=tokens).loss
    gradients = torch.autograd.grad(loss, [one for one in model.parameters() if one.requires_grad])
    return loss, torch.cat([one.flatten() for one in gradients])


@pytest.mark.gpu
@pytest.mark.ampere
@pytest.mark.parametrize("mode", [nullcontext, wg.batch_invariant])
@pytest.mark.parametrize("family", ["dense", "adapted", "experts"])
def test_a_model_trains_whichever_kinds_of_product_are_ours(family, mode):
    config = hf.MixtralConfig(**DECODER, num_local_experts=2) if family == "experts" else hf.LlamaConfig(**DECODER)
    model = hf.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).cuda()
    if family == "adapted":
        model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear"))
    tokens = torch.randint(200, (3, 40), device="cuda")
    expected = loss_and_gradients(model, tokens)
    wg.convert(model, fuse_loss=True)
    for kind, wins in itertools.product([None, *_C._PRODUCT_KINDS], (False, True)):
        own_profile(**{one: [(one == kind) == wins] * BANDS for one in _C._PRODUCT_KINDS}).apply()
        with mode():
            for ours, theirs in zip(loss_and_gradients(model, tokens), expected, strict=True):
                assert relative_error(ours, theirs.double()) < 0.03, (kind, wins)


@pytest.mark.gpu
def test_another_gpus_profile_is_ignored_with_one_warning():
    x, weight, _, _ = layer(8, 64, 64, "cuda", torch.half)
    _C._set_profile(None)
    usual = str(wg.explain(x, weight))
    replace(own_profile(forward=[False] * BANDS), gpu="NVIDIA Other").apply()
    with pytest.warns(UserWarning, match="ignores its profile, which is of NVIDIA Other") as caught:
        assert [str(wg.explain(x, weight)) for _ in range(3)] == [usual] * 3
    assert len(caught) == 1


@pytest.mark.gpu
@pytest.mark.ampere
def test_batch_invariant_results_do_not_depend_on_it():
    odd = {name: rate * (9 if number % 2 else 0.2) for number, (name, rate) in enumerate(_C._rates().items())}
    layers, results = [layer(rows, 1024, 2048, "cuda")[:2] for rows in (3, 100, 900)], []
    for apply in (lambda: _C._set_profile(None), replace(own_profile(forward=[False] * BANDS), rates=odd).apply):
        apply()
        with wg.batch_invariant():
            results.append([(wg.explain(*one).kernel, wg.linear(*one).tolist()) for one in layers])
    assert results[0] == results[1]


@pytest.mark.gpu
def test_tune_stores_a_profile_that_is_then_used(monkeypatch, capsys):
    monkeypatch.setattr(comparison, "LAYERS", ((256, 512),))
    monkeypatch.setattr(tune, "_problems", lambda: [sweep.Problem("forward", 40, n, 512, n > 300) for n in (256, 512)])
    assert main(["tune"]) == 0
    assert "weight gradient" in capsys.readouterr().out
    wins = json.loads(profile.path().read_bytes())["wins"]
    x, weight, _, _ = layer(8, 64, 64, "cuda", torch.half)
    assert (wg.explain(x, weight).kernel is not None) == wins["forward"][0]


@pytest.mark.gpu
def test_a_folder_that_cannot_be_written_is_named_before_measuring(tmp_path, capsys):
    (tmp_path / "cache").write_text("a file")
    assert main(["tune"]) == 1
    printed = capsys.readouterr()
    assert ("Set WARPGEMM_CACHE" in printed.err, printed.out) == (True, "")
