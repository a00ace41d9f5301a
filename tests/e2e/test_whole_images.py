"""Classes, findings and measurements of whole images, from the table to the export."""

import json
from pathlib import Path

import numpy as np
import pytest
import yaml
from support import bt, record, write_bundle
from whole_image_files import read_rows, save_rows, whole_image_config, write_table

from bundle_trainer import api
from bundle_trainer.errors import InputError

SHAPES = pytest.mark.parametrize("shape", [(20, 16), (20, 16, 6)], ids=["2D", "3D"])
SHORT = ("--epochs", 2, "--set", "steps_per_epoch=50", "--set", "block_inplanes=[8,8,16,16]", "--val-split", 0.34)
FINDINGS = ("--labels", "spot", "--labels", "band")


def trained(forked, table, *options):
    output = forked("train", "--data", table, *options, *SHORT, "--out", "run", code=0).output
    assert "Prediction agrees with validation" in output and "Warning" not in output
    assert '"agrees"' in forked("export", "run", "shipped", "--json", code=0).output
    return api.evaluate("run").scores


def predicted(model, table, out="out"):
    rows = read_rows(api.predict(model, table.parent / "images", out=out).files[0])
    return {Path(row["image"]).name: row for row in rows}


def truths(table):
    return {Path(row["image"]).name: row for row in read_rows(table)}


def own_bundle(outputs, loss, metric):
    bundle = write_bundle(Path("own").absolute(), whole_image_config(outputs, loss, metric))
    (bundle / "configs" / "metadata.json").write_text("{}")
    return bundle


@SHAPES
@pytest.mark.long
def test_a_class_is_learned_without_a_bundle_and_scored_by_patient_too(forked, shape):
    table = write_table("scans", shape)
    scores = trained(forked, table, "--labels", "kind")
    assert scores["mean"]["auc"] == pytest.approx(record("run")["best"]["value"]) == 1
    assert len(scores["by_patient"]["cases"]) == len(scores["cases"]) / 2
    rows, true = predicted("run", table), truths(table)
    assert np.mean([row["predicted"] == true[name]["kind"] for name, row in rows.items()]) > 0.9
    assert all(title in Path("run/report.html").read_text() for title in ("ROC", "Calibration", "Patients"))


@pytest.mark.long
def test_the_folds_of_a_measurement_are_averaged_in_an_export_and_in_onnx(heard):
    table, small = write_table("scans", count=16), {"steps_per_epoch": 5, "block_inplanes": [8, 8, 8, 8]}
    folds = api.cross_validate(data=table, labels="width_mm", folds=2, epochs=1, set=small, out="cv")
    api.export(folds, "shipped", onnx=True, on_event=heard)
    assert "ONNX matches the network" in heard.text and "So does models/model.onnx in 100.00%" in heard.text
    rows, *own = (predicted(model, table, model.folder.name + "_out") for model in (folds, *folds.runs))
    for name, row in rows.items():
        values = [float(each[name]["predicted_width_mm"]) for each in own]
        assert float(row["predicted_width_mm"]) == pytest.approx(np.mean(values), rel=1e-4)
        assert float(row["disagreement"]) == pytest.approx(np.std(values, ddof=1), rel=1e-2, abs=1e-4)


@SHAPES
@pytest.mark.long
def test_findings_keep_their_names_and_validations_thresholds_up_to_the_export(forked, shape):
    table = write_table("scans", shape, blanks=True)
    scores = trained(forked, table, *FINDINGS)
    assert scores["mean"]["auc"] == pytest.approx(record("run")["best"]["value"]) and scores["mean"]["auc"] > 0.95
    assert scores["classes"]["band"]["cases"] < scores["classes"]["spot"]["cases"] == len(scores["cases"])
    assert scores["thresholds"] == pytest.approx(json.loads(Path("run/validation.json").read_text())["thresholds"])
    rows, true = predicted("run", table), truths(table)
    assert np.mean([("spot" in row["predicted"]) == (true[name]["spot"] == "1") for name, row in rows.items()]) > 0.9
    assert predicted("shipped", table, "again") == rows

    turned = api.evaluate("run", data=table, labels=["band", "spot"]).scores
    assert turned["classes"] == api.evaluate("shipped", data=table).scores["classes"]
    assert turned["thresholds"] == pytest.approx(scores["thresholds"])


@SHAPES
@pytest.mark.long
def test_a_measurement_in_whole_numbers_is_predicted_in_its_units(forked, shape):
    table = write_table("scans", shape)
    scores = trained(forked, table, "--labels", "width_mm")
    assert scores["mean"]["mae"] == pytest.approx(record("run")["best"]["value"], abs=0.001)
    rows, true = predicted("run", table), truths(table)
    errors = {name: float(row["predicted_width_mm"]) - float(true[name]["width_mm"]) for name, row in rows.items()}
    validated = [errors[Path(case["image"]).name] for case in json.loads(Path("run/split.json").read_text())["val"]]
    assert scores["mean"]["mae"] == pytest.approx(np.abs(validated).mean(), abs=0.01)
    assert scores["mean"]["bias"] == pytest.approx(np.mean(validated), abs=0.01)
    assert scores["mean"]["mae"] < 12  # The mean would be off by 17.
    assert "Predicted against True" in Path("run/report.html").read_text()


def test_a_rare_class_is_drawn_as_often_as_a_common_one():
    table = write_table("scans")
    save_rows(
        table, [row | {"kind": "rare" if number < 6 else "common"} for number, row in enumerate(read_rows(table))]
    )
    config = api.new("auto", "b", data=table, labels="kind") / "configs" / "train.yaml"
    assert yaml.safe_load(config.read_text())["balanced"] is True


def test_a_bundle_of_ones_own_learns_findings_and_leaves_blank_cells_out(heard):
    table = write_table("scans", blanks=True)
    metric = {"val_auc": {"_target_": "ROCAUC", "output_transform": "$monai.handlers.from_engine(['pred', 'label'])"}}
    bundle = own_bundle(2, "torch.nn.BCEWithLogitsLoss", metric)
    run = api.train(bundle, data=table, labels=["spot", "band"], val_split=0.34, out="run", on_event=heard)
    assert "the AUC of the known ones takes their place" in heard.text
    scores = api.evaluate(run).scores
    assert list(scores["classes"]) == ["spot", "band"]
    assert scores["mean"]["auc"] == pytest.approx(record("run")["best"]["value"]) and scores["mean"]["auc"] > 0.95


def test_a_bundle_of_ones_own_holds_each_measurement_against_its_own_label():
    table = write_table("scans")
    save_rows(table, [row | {"width_mm": int(row["width_mm"]) / 20 - 7.25} for row in read_rows(table)])
    taken = "$monai.handlers.from_engine(['pred', 'label'])"
    bundle = own_bundle(
        1, "torch.nn.MSELoss", {"val_mae": {"_target_": "MeanAbsoluteError", "output_transform": taken}}
    )
    scores = api.evaluate(api.train(bundle, data=table, labels="width_mm", out="run")).scores
    assert (
        scores["mean"]["mae"] == pytest.approx(record("run")["best"]["value"], abs=1e-4) and scores["mean"]["r2"] > 0.7
    )


def test_findings_are_refused_for_a_bundle_that_chooses_one_class_or_has_other_outputs():
    table = write_table("scans", count=8)
    with pytest.raises(InputError, match="the bundle chooses one class"):
        api.train(api.new("classify2d", "b"), data=table, labels=["spot", "band"])
    with pytest.raises(InputError, match="2 columns, but the network has 3 outputs"):
        api.train(own_bundle(3, "torch.nn.BCEWithLogitsLoss", None), data=table, labels=["spot", "band"])


@pytest.mark.long
def test_mapped_findings_train_on_two_ranks_with_an_odd_number_of_cases_and_keep_their_cache():
    table = write_table("scans", count=16)
    save_rows(table, [row | {"spot": -int(row["spot"])} for row in read_rows(table)])
    data = ("--data", table, *FINDINGS, "--label-map=-1=1", "--val-split", 0.44, "--group-by", "none")
    bt("new", "auto", "b", *data)
    options = ("b", *data, "--epochs", 1, "--set", "steps_per_epoch=4")
    bt("train", *options, "--procs", 2, "--out", "run")
    scores = api.evaluate("run").scores
    assert len(scores["cases"]) == 7 and scores["mean"]["auc"] == pytest.approx(record("run")["best"]["value"])
    assert "built again" not in bt("train", *options).stderr
