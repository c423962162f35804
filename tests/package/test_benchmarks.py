"""The benchmark harness."""

import json

import pytest
import torch

from benchmarks import experts, fit, layers, models, packed, published, report, suites, sweep
from benchmarks.measure import Result, check, measure
from warpgemm import _C
from warpgemm._tuning import fitting


def test_the_suites_have_their_shapes():
    counts = {name: len(list(suites.cases(name))) for name in suites.NAMES}
    assert counts == {
        "decode": 63,
        "mid": 84,
        "large": 63,
        "odd": 15,
        "dtypes": 12,
        "families": 9,
        "long": 3,
        "invariant": 70,
        "gelu": 6,
        "swiglu": 3,
        "train": 12,
        "host": 2,
    }
    assert {name: len(list(models.cases(name))) for name in suites.MODEL_NAMES} == {"models": 14, "compiled": 6}
    assert (len(list(layers.cases())), len(list(experts.cases()))) == (16, 15)
    assert [len(list(packed.cases(name))) for name in suites.PACKED_NAMES] == [9, 18, 18, 9, 15, 12, 9, 18]
    with pytest.raises(ValueError, match="suite 'huge' is unknown"):
        list(suites.cases("huge"))


def test_a_wrong_contender_is_caught_before_it_is_timed():
    case = next(suites.cases("host"))
    operands = [(torch.randn(shape) * deviation).bfloat16() for shape, deviation in case.operands]
    check(case, {"right": case.ours}, operands)
    with pytest.raises(RuntimeError, match="no bias is wrong"):
        check(case, {"no bias": lambda x, w, b: case.ours(x, w, None)}, operands)


def test_results_are_written_as_json_a_table_and_a_plot(tmp_path):
    results = [
        Result("large", "forward", (m, 2, 3), {"warpgemm": 1.0, "cuBLAS": r}, r) for m, r in [(1, 8.0), (2, 0.5)]
    ]
    report.write(results, "a GPU", tmp_path)
    assert [row["ratio"] for row in json.loads((tmp_path / "results.json").read_text())["results"]] == [8.0, 0.5]
    assert "| large | forward | 2.000 | 0.50 | (2, 2, 3) |" in (tmp_path / "results.md").read_text(encoding="utf-8")
    assert (tmp_path / "results.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.gpu
def test_the_ratio_is_the_peers_time_over_ours():
    result = measure(next(suites.cases("mid")))
    assert result.ratio == result.microseconds["cuBLAS"] / result.microseconds["warpgemm"]
    assert result.microseconds["warpgemm"] > 5  # its weight alone takes longer than that to read


def test_the_planner_is_checked_on_shapes_that_it_was_not_fitted_to():
    fitted, held_out = ({(p.m, p.n, p.k) for p in sweep.problems() if p.is_held_out == kind} for kind in (False, True))
    assert fitted
    assert held_out
    assert not fitted & held_out


def test_the_fit_follows_another_gpus_timings(tmp_path):
    other = {**_C._rates(), "l2_b": _C._rates()["l2_b"] / 3, "cluster_split": _C._rates()["cluster_split"] * 4}
    code = (114, 227 * 1024, 90, False)
    names, rows = [kernel.name for kernel in _C._kernels()], []
    for problem in list(sweep.problems())[::17]:
        ways = problem.estimates(code, other).items()
        timings = [(names[i], split, cycles / fitting.CYCLES_A_MICROSECOND) for (i, *split), cycles in ways]
        rows.append({**vars(problem), "timings": timings})
    (tmp_path / "sweep.json").write_text(json.dumps({"code": code, "problems": rows}))
    timed = fit.read(tmp_path / "sweep.json")
    rates = fitting.fit(timed)
    before, after = (fitting.mean_regret(timed, each) for each in (_C._rates(), rates))
    assert after < 0.01 < before


@pytest.mark.gpu
@pytest.mark.hopper
def test_the_sweep_times_several_kernels_and_splits():
    noise = torch.randn(2**28, device="cuda", dtype=torch.bfloat16)
    problem = sweep.Problem("forward", 16, 768, 3072)
    timings = sweep.measure(problem.dense_call(), sweep.likeliest(problem, _C._describe_gpu(0)[1], 16), noise)
    assert len({kernel for kernel, *_ in timings}) > 1
    assert len({split for _, split, *_ in timings}) > 1
    assert min(timings.values()) > 1.5  # its weight takes that long to read


def test_every_published_ratio_of_a_suite_or_a_model_has_its_benchmark():
    figures = published.figures(published.PAGE.read_text(encoding="utf-8"))
    assert {figure.suite for figure in figures} >= {"layers", "few_rows", "backward", *suites.PACKED_NAMES}
    assert sum(figure.suite == "layers" for figure in figures) == len(list(layers.cases()))
    with pytest.raises(ValueError, match="no benchmark measures few_rows: sideways"):
        published.figures("| Suite | Work | Geometric mean |\n|---|---|---|\n| few_rows | sideways | 1.2 |\n")


@pytest.mark.parametrize(("ratio", "fallen"), [(2.5, 0), (1.9, 0), (1.8, 1), (float("nan"), 1)])
def test_a_figure_that_has_fallen_is_counted_and_named(monkeypatch, capsys, ratio, fallen):
    monkeypatch.setattr(published.Figure, "measured", lambda _: ratio)
    figures = published.figures("| Suite | Work | Geometric mean |\n|---|---|---|\n| few_rows | forward | 2.0 |\n")
    assert published.count_fallen(figures) == fallen
    assert ("few_rows, forward" in (text := capsys.readouterr().out), "FALLEN" in text) == (True, bool(fallen))
