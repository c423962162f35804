"""The benchmark's drawn shapes, its suites on them and on thin shapes, its operands, and their report."""

import json
import statistics
from dataclasses import replace

import pytest
import torch

from benchmarks import __main__ as command
from benchmarks import cliffs, drawn, measure, operands, report, suites
from benchmarks.measure import Result, check
from benchmarks.operands import operand_sets
from benchmarks.shapes import BANDS, FITTING_SEEDS, PUBLISHED_SEED, draw


@pytest.fixture(autouse=True)
def small_pool(monkeypatch):
    monkeypatch.setattr(operands, "POOL_BYTES", 2**20)
    operands._pool.cache_clear()
    yield
    operands._pool.cache_clear()


def sizes(cases):
    return [case.size for case in cases]


def result(suite, work, rows, ratio, seed=None):
    return Result(suite, work, (rows, 64, 128), {"warpgemm": 1.0, "cuBLAS": ratio}, ratio, seed=seed)


@pytest.mark.parametrize("band", BANDS)
def test_rows_are_log_uniform_in_the_band_and_either_side_can_be_k(band):
    shapes, (fewest, most) = draw(band, 4000, 1), BANDS[band]
    rows = [m for m, _, _ in shapes]
    assert fewest <= min(rows) <= fewest * 1.02
    assert most * 0.98 <= max(rows) <= most
    assert statistics.median(rows) == pytest.approx((fewest * most) ** 0.5, rel=0.15)
    assert all(side % 64 == 0 and 128 <= side <= 40960 for _, *sides in shapes for side in sides)
    assert all(512 <= n <= 8192 or 512 <= k <= 8192 for _, n, k in shapes)
    assert sum(n > k for _, n, k in shapes) == pytest.approx(sum(n < k for _, n, k in shapes), rel=0.1)


def test_a_band_and_a_seed_select_one_sequence():
    assert draw("few_rows", 2, 1000) == [(1, 3264, 2240), (7, 1472, 2048)]
    assert draw("backward", 200, 1)[:7] == draw("backward", 7, 1)
    assert len({tuple(size[1:] for size in draw(band, 5, seed)) for band in BANDS for seed in (1, 2)}) == 8


def test_the_published_seed_is_not_a_fitting_seed():
    assert PUBLISHED_SEED not in FITTING_SEEDS


def test_an_unknown_band_or_a_negative_count_is_refused():
    with pytest.raises(ValueError, match="band 'huge' is unknown"):
        draw("huge", 1, 1)
    with pytest.raises(ValueError, match="count must not be negative"):
        draw("few_rows", -1, 1)


def test_the_drawn_suites_have_their_shapes():
    cases = {name: list(drawn.cases(name, 7)) for name in suites.DRAWN_NAMES}
    assert all((case.suite, case.seed) == (name, 7) for name in cases for case in cases[name])
    assert all(case.is_sustained == (name == "sustained") for name in cases for case in cases[name])
    for band in ("few_rows", "middle_rows", "many_rows"):
        assert sizes(cases[band]) == draw(band, 200, 7)
    assert sizes(cases["after_pytorch"]) == draw("middle_rows", 200, 7)
    assert sizes(cases["sustained"]) == draw("many_rows", 3, 7)
    assert sizes(cases["backward"][::2]) == sizes(cases["backward"][1::2]) == draw("backward", 200, 7)
    assert [case.work for case in cases["backward"][:2]] == ["input gradient", "weight gradient"]
    assert [m for m, _, _ in sizes(cases["random_train"])] == [m for m, _, _ in draw("many_rows", 12, 7)]
    blocks = [
        {(case.work, case.size[1:], len(case.operands)) for case in each}
        for each in (cases["random_train"], suites.cases("train"))
    ]
    assert blocks[0] == blocks[1]


def test_suite_rows_has_every_row_count():
    assert sizes(cliffs.cases("rows")) == [(m, 4096, 4096) for m in range(1, 2401)]


@pytest.mark.parametrize("suite", suites.DRAWN_NAMES)
def test_the_contenders_of_a_drawn_suite_agree(suite, monkeypatch):
    monkeypatch.setattr(drawn, "draw", lambda band, count, seed: [(37, 24, 40)] * count)
    monkeypatch.setattr(drawn, "GELU", [(0, 24, 40)])
    monkeypatch.setattr(drawn, "SWIGLU", [(0, 48, 16)])
    for case in drawn.cases(suite, 1, 4):
        check(case, {"warpgemm": case.ours}, operand_sets(case, 1, "cpu")[0])


def test_the_contenders_of_suite_thin_agree():
    for case in cliffs.cases("thin"):
        small = replace(case, operands=[(tuple(min(side, 600) for side in s), d) for s, d in case.operands])
        check(small, {"warpgemm": case.ours, **case.peers}, operand_sets(small, 1, "cpu")[0])


def test_both_contenders_run_after_a_pytorch_kernel():
    case, x, weight = next(drawn.cases("after_pytorch", 1)), torch.ones(2, 8), torch.ones(3, 8)
    for function in (case.ours, *case.peers.values()):
        assert torch.equal(function(x, weight), torch.full((2, 3), -8.0))


@pytest.mark.parametrize("product", range(3))
@pytest.mark.parametrize("wrong", [0, -1, slice(640, 648), (slice(None), -1)], ids=["first", "last", "tile", "column"])
def test_the_sampled_check_catches_wrong_rows_and_columns(product, wrong):
    case = list(suites.products("large", (16, 2001, 24) if product == 2 else (2001, 16, 24)))[product]
    (first,) = operand_sets(case, 1, "cpu")

    def broken(*operands):
        y = case.ours(*operands)
        y[wrong] = 0
        return y

    check(case, {"right": case.ours}, first)
    with pytest.raises(RuntimeError, match="broken is wrong"):
        check(case, {"broken": broken}, first)


@pytest.mark.parametrize("count", [3, 200], ids=["in the pool", "beyond the pool"])
@pytest.mark.parametrize("size", [(1, 7, 1001), (33, 1, 1001)])
def test_operands_are_aligned_disjoint_and_scaled(size, count, device):
    case = next(suites.products("odd", size))
    sets = operand_sets(case, count, device)
    assert len(sets) == count
    for column, (shape, deviation) in zip(zip(*sets, strict=True), case.operands, strict=True):
        assert {(each.shape, each.stride()) for each in column} == {(shape, torch.empty(shape).stride())}
        assert all(each.storage_offset() * each.itemsize % 256 == 0 for each in column)
        assert float(torch.stack(column).float().std()) == pytest.approx(deviation, rel=0.1)
    spans = sorted((each.data_ptr(), each.data_ptr() + each.nbytes) for one in sets for each in one)
    assert all(spans[i][1] <= spans[i + 1][0] for i in range(len(spans) - 1))


def test_a_large_result_bounds_the_number_of_sets(monkeypatch):
    monkeypatch.setattr(measure, "sets_to_exceed_l2", lambda size: 2**24 // size)
    forward, _, weight_gradient = suites.products("decode", (1, 512, 512))
    counts = [measure.set_count(case, operand_sets(case, 1, "cpu")[0]) for case in (forward, weight_gradient)]
    assert counts == [31, 256]


def test_the_summary_has_the_percentile_the_seed_and_the_whole_suite():
    works = ("input gradient", "weight gradient")
    results = [result("backward", works[m % 2], m, m / 100, PUBLISHED_SEED) for m in range(200, 0, -1)]
    text = report.summary([*results, result("few_rows", "forward", 3, 1.5, 1), result("mid", "forward", 128, 2.0)])
    assert f"| backward | all | 0.749 | 0.01 | (1, 64, 128) | 0.10 | 200 | {PUBLISHED_SEED} |" in text
    assert "| few_rows | forward | 1.500 | 1.50 | (3, 64, 128) | 1.50 | 1 | 1, a fitting seed |" in text
    assert "| mid | forward | 2.000 | 2.00 | (128, 64, 128) | 2.00 | 1 |  |" in text
    assert len(text.splitlines()) == 2 + 5


def test_a_long_suite_shows_its_worst_shapes_and_is_plotted(tmp_path):
    report.write([result("rows", "forward", m, 0.5 if m == 777 else 1.1) for m in range(1, 2401)], "a GPU", tmp_path)
    text = (tmp_path / "results.md").read_text(encoding="utf-8")
    assert "| (777, 64, 128) | 1.0 | 0.5 | 0.50 |" in text
    assert len(text.splitlines()) < 30
    assert len(json.loads((tmp_path / "results.json").read_text())["results"]) == 2400
    assert [path.name for path in tmp_path.glob("*.png")] == ["rows.png"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("few_rows --count 0", "--count: must be an integer of at least 1, but is '0'"),
        ("few_rows --count 2.5", "--count: must be an integer of at least 1, but is '2.5'"),
        ("few_rows --seed -1", "--seed: must be an integer of at least 0, but is '-1'"),
        ("thin rows --seed 0", "--seed and --count apply only to the suites few_rows"),
        ("some_rows", "suite 'some_rows' is unknown"),
    ],
)
def test_bad_options_are_refused(arguments, message, capsys):
    with pytest.raises(SystemExit):
        command.main(arguments.split())
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(("arguments", "seed", "count"), [("", PUBLISHED_SEED, 200), ("--seed 0 --count 5", 0, 5)])
def test_the_options_select_the_shapes(arguments, seed, count, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "a GPU")
    monkeypatch.setattr(command, "measure", lambda c: Result(c.suite, c.work, c.size, {}, 1.0, seed=c.seed))
    with torch._dynamo.config.patch(recompile_limit=8, accumulated_recompile_limit=256):  # restored on exit
        command.main(["few_rows", "--out", str(tmp_path), *arguments.split()])
    rows = json.loads((tmp_path / "results.json").read_text())["results"]
    assert [(tuple(row["size"]), row["seed"]) for row in rows] == [(s, seed) for s in draw("few_rows", count, seed)]
    assert len(capsys.readouterr().out.splitlines()) < 10


@pytest.mark.gpu
def test_a_sustained_time_is_near_the_interleaved_one_and_nothing_stays_allocated(monkeypatch):
    monkeypatch.setattr(measure, "SUSTAINED_SECONDS", 0.05)
    case = next(suites.products("sustained", (1576, 2048, 2048)))
    interleaved, allocated = measure.measure(case), torch.cuda.memory_allocated()
    sustained = measure.measure(replace(case, is_sustained=True))
    # Other tests may share the GPU, so this catches only a wrong unit or count.
    assert all(0.1 < time / interleaved.microseconds[name] < 10 for name, time in sustained.microseconds.items())
    assert torch.cuda.memory_allocated() <= allocated
