"""Runs that ff8405c wrote behave as they did then, through what the manual shows. See `fixtures/released.md`."""

import json
from pathlib import Path

import pytest
from released_runs import SCANS, predictions_in
from stored_runs import metrics_of, unpack
from support import bt

from bundle_trainer import api

# What the voxels of a near-tie, which another processor may round the other way, can move a score or a volume by.
NEAR_TIE = {"rel": 0.01, "abs": 0.005}


@pytest.fixture(params=SCANS)
def released(request, tmp_path):
    """A stored run's folder, the table of its cases, and what ff8405c gave."""
    home = unpack(request.param, tmp_path / "stored")
    table = SCANS[request.param](home / "scans")
    return home / "run", table, json.loads((home / "expected.json").read_text())


def assert_holds(now, then, where="", **tolerance):
    """Everything of `then` is in `now`, which may have gained keys."""
    if isinstance(then, dict):
        assert then.keys() <= now.keys(), where
        for key in then:
            assert_holds(now[key], then[key], f"{where}/{key}", **tolerance)
    elif isinstance(then, list):
        assert len(now) == len(then), where
        for place, pair in enumerate(zip(now, then, strict=True)):
            assert_holds(*pair, f"{where}/{place}", **tolerance)
    else:
        assert now == (pytest.approx(then, **tolerance) if isinstance(then, float) else then), where


def test_a_released_run_is_listed_as_it_was_and_reported(released):
    run, _, expected = released
    assert_holds(api.runs(run), expected["runs"])
    api.report(run)
    assert expected["runs"][0]["best"]["metric"] in (run / "report.html").read_text()
    assert (run / "report.md").read_text()


def test_a_released_run_predicts_as_it_did(released):
    run, table, expected = released
    api.predict(run / expected["model"], table, out="predicted")
    masks, rows = predictions_in(Path("predicted"))
    assert masks.keys() == expected["masks"].keys()
    for name, then in expected["masks"].items():
        assert_holds(masks[name]["affine"], then["affine"], name)
        assert masks[name]["shape"] == then["shape"]
        assert sum(a != b for a, b in zip(masks[name]["voxels"].split(), then["voxels"].split(), strict=True)) <= 2
    assert_holds(rows, expected["rows"], **(NEAR_TIE if masks else {"abs": 1e-3}))


@pytest.mark.long
def test_a_released_run_scores_as_it_did(released):
    run, _, expected = released
    api.evaluate(run / expected["model"], out="scores")
    assert_holds(json.loads(Path("scores/scores.json").read_text()), expected["scores"], **NEAR_TIE)


@pytest.mark.long
def test_a_released_run_resumes_as_it_did(released):
    run, _, expected = released
    assert "interrupted" in [row["status"] for row in api.runs(run)]
    bt("resume", run)
    assert {row["status"] for row in api.runs(run)} == {"finished"}
    resumed = metrics_of(run)
    assert_holds(resumed, expected["resumed"], **NEAR_TIE)
    for name, rows in expected["resumed"].items():
        assert [row["train_loss"] for row in resumed[name]] == pytest.approx([r["train_loss"] for r in rows], rel=2e-3)
        assert [row["lr"] for row in resumed[name]] == pytest.approx([row["lr"] for row in rows])


@pytest.mark.long
@pytest.mark.parametrize("released", ["format2_sweep"], indirect=True)
def test_the_trials_of_a_released_sweep_compare_as_they_did(released):
    run, _, expected = released
    bt("resume", run)
    now, then = json.loads(bt("compare", run, "--json").stdout)["pairs"][0], expected["comparison"]
    assert [Path(now[side]).name for side in "ab"] == ["trial_0", "trial_1"]
    assert_holds(now, then, **NEAR_TIE)
    assert json.loads((run / "sweep.json").read_text())["best"]["values"] == expected["best"]
