"""The benchmark harness."""

import json

import pytest
import torch

from benchmarks import report, suites
from benchmarks.measure import Result, check, measure


def test_the_suites_have_their_shapes():
    counts = {name: len(list(suites.cases(name))) for name in suites.NAMES}
    assert counts == {
        "decode": 63,
        "mid": 84,
        "large": 63,
        "odd": 15,
        "dtypes": 12,
        "families": 2,
        "long": 3,
        "invariant": 70,
        "gelu": 6,
        "swiglu": 3,
        "train": 6,
        "host": 2,
    }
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
