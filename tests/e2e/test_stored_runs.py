"""Runs that earlier versions wrote behave as they did then. `fixtures/README.md` says how to add one."""

import json
import re
from pydoc import locate

import pytest
from stored_runs import FIXTURES, SCANS, describe_mask, metrics_of, unpack
from support import snapshot, weights, write_scans

from bundle_trainer import api
from bundle_trainer.runs.folds import CrossValidation

STORED_NAMES = {
    "runtime.attach.attach",
    "runtime.process.prepare",
    "runtime.process.import_from",
    "runtime.process.require_needs",
    "runtime.seeding.seed_networks",
    "runtime.migrations.apply",
    "runtime.migrations.accept_whole_labels",
    "components.loading.LoadScansd",
    "components.patients.PatientDice",
    "components.patients.patients_of_run",
    "components.maps.SignedDistanceMapd",
    "components.losses.BoundaryLoss",
    "components.losses.LossSum",
    "components.steps.RouteBatch",
    "components.steps.RouteOutputs",
    "components.steps.RouteLoss",
    "components.updates.Updates",
}


@pytest.fixture
def stored(tmp_path):
    """The run of format 1, with its bundle and scans, as if it had been written here."""
    home = unpack("format1", tmp_path / "stored")
    write_scans(home / "scans", count=5)
    return home


@pytest.fixture(params=SCANS)
def each_stored(request, tmp_path):
    """A stored run's folder, its images, and the results of the version that wrote it."""
    home = unpack(request.param, tmp_path / "stored")
    images = SCANS[request.param](home / "scans")
    return home / "run", images, json.loads((home / "expected.json").read_text())


def test_a_run_of_format_1_reports_resumes_and_exports(stored):
    assert "val_mean_dice" in api.report(stored / "run").read_text()
    run = api.resume(stored / "run")
    unbroken = [json.loads(line) for line in (stored / "unbroken.jsonl").read_text().splitlines()]
    for name in ("epoch", "lr", "train_loss"):
        assert [row[name] for row in run.metrics] == pytest.approx([row[name] for row in unbroken], rel=2e-3)
    assert api.resume(run, epochs=4).record.epochs_done == 4
    api.export(run, "exported", check=False)
    assert weights("exported/models/model.pt") == weights(run.model)


def test_the_configs_of_format_1_hold_every_stored_name_and_each_can_be_imported():
    configs = "".join(file.read_text() for file in FIXTURES.glob("format1*/run/**/config.json"))
    assert set(re.findall(r"\bbundle_trainer\.([\w.]+)", configs)) == STORED_NAMES
    assert [name for name in STORED_NAMES if not callable(locate(f"bundle_trainer.{name}"))] == []


def test_a_stored_run_resumes_to_the_metrics_of_the_unbroken_one(each_stored):
    run, _, expected = each_stored
    assert "interrupted" in [row["status"] for row in api.runs(run)]
    if folds := CrossValidation.find(run):
        api.resume(folds)
    else:
        api.resume(run)
    assert {row["status"] for row in api.runs(run)} == {"finished"}
    resumed = metrics_of(run)
    for name, unbroken in expected["unbroken"].items():
        for row, then in zip(resumed[name], unbroken, strict=True):
            assert row["train_loss"] == pytest.approx(then["train_loss"], rel=2e-3)
            assert row["lr"] == pytest.approx(then["lr"])
            assert row["val_mean_dice"] == pytest.approx(then["val_mean_dice"], abs=0.005)


def test_a_stored_run_predicts_as_before_and_stays_unchanged(each_stored):
    run, images, expected = each_stored
    before = {file: digest for file, digest in snapshot(run).items() if file.name != ".lock"}
    masks = {file.name: describe_mask(file) for file in api.predict(run, images, out="masks").files}
    assert masks.keys() == expected["masks"].keys()
    for name, then in expected["masks"].items():
        assert masks[name]["shape"] == then["shape"]
        assert masks[name]["positions"].keys() == then["positions"].keys()
        for value, positions in then["positions"].items():
            # Another processor may round a near-tie the other way.
            assert len(set(masks[name]["positions"][value]) ^ set(positions)) <= 1
    assert {file: digest for file, digest in snapshot(run).items() if file.name != ".lock"} == before


def test_a_stored_run_scores_as_before(each_stored):
    run, _, expected = each_stored
    scores = api.evaluate(run, out="scores").scores
    for case, then in zip(scores["cases"], expected["scores"]["cases"], strict=True):
        assert case["case"] == then["case"]
        assert case["dice"] == pytest.approx(then["dice"], abs=0.005)
    for name, value in expected["scores"]["mean"].items():
        assert scores["mean"][name] == pytest.approx(value, rel=0.01), name
