"""`--task instances` through every command, and the objects of an ordinary segmentation."""

import shutil
from dataclasses import replace
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
from object_files import cells, write_cells, write_object_files
from scan_files import save
from scipy import ndimage
from scipy.spatial.distance import pdist
from support import last_weights
from whole_image_files import read_rows

from bundle_trainer import api
from bundle_trainer.data.formats.scans import read_mask
from bundle_trainer.errors import InputError
from bundle_trainer.runs import Run

QUICK = {"epochs": 2, "workers": 0, "lr": 0.02}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    data = write_object_files((folder := tmp_path_factory.mktemp("cells")) / "data")
    return api.train(data=data, task="instances", set={"steps_per_epoch": 40}, out=folder / "run", **QUICK)


def test_objects_that_touch_are_scored_apart(run):
    scores = api.evaluate(run, data=write_cells("numbered", 14)).scores
    assert (run.record.best.metric, run.record.best.value) == ("val_object_f1", 1)
    assert scores["task"] == "instances" and scores["mean"]["object_f1"] == 1 and scores["mean"]["pq"] > 0.8
    objects = scores["objects"]["object"]
    assert objects["true"] == objects["found"] == 55 and objects["froc"][-1]["sensitivity"] == 1
    page = api.report(run).read_text()
    assert all(text in page for text in ("Object F1 1.000", "False objects per case", "8 to 16", "the nearest core"))


def test_a_prediction_numbers_and_lists_them_in_files_and_in_python(run):
    data = write_cells("data", 3)
    result = api.predict(run, data / "images", out="out")
    assert [file.name for file in result.files] == ["c0.png", "c1.png", "c2.png", "objects.csv"]
    assert [row["objects"] for row in read_rows("out/volumes.csv")] == ["3", "4", "5"]
    mask, rows = (
        read_mask("out/c2.png")[0].array[0],
        [row for row in read_rows("out/objects.csv") if row["case"] == "c2"],
    )
    assert [int(row["volume"]) for row in rows] == np.bincount(mask.ravel())[1:].tolist()
    assert all(mask[round(float(row["i"])), round(float(row["j"]))] == int(row["object"]) for row in rows)
    assert all(8 < float(row["diameter"]) < 12 and float(row["confidence"]) > 0.8 for row in rows)
    loaded = api.load(run).predict(cells(2)[0].T.astype(np.uint8))
    assert np.array_equal(loaded.mask.T, mask) and loaded.count == 5 and loaded.probabilities.shape == (2, 40, 48)
    assert all(loaded.mask[tuple(map(round, one.centre))] == one.number for one in loaded.objects)
    with pytest.raises(InputError, match="not numbered objects"):
        api.predict(run, data / "images", out="other", format="seg.nrrd")

    with pytest.raises(InputError, match="Add --task instances"):
        api.evaluate("out", data=data)
    of_files = api.evaluate("out", data=data, task="instances").scores
    assert of_files["mean"]["pq"] == api.evaluate(run, data=data).scores["mean"]["pq"]
    pairs = api.compare(run, "out", data=data)["pairs"]
    assert pairs[0]["metric"] == "object_f1" and not any(pair["difference"] for pair in pairs)


def test_the_table_of_objects_follows_the_masks_of_its_folder(run):
    data = write_cells("data", 2)
    Path("out").mkdir(), Path("out/objects.csv").write_text("mine")
    with pytest.raises(InputError, match="has not written it"):
        api.predict(run, data / "images", out="out")
    Path("out/objects.csv").unlink()
    for number in (1, 0):
        api.predict(run, data / f"images/c{number}.png", out="out")
    assert [row["case"] for row in read_rows("out/objects.csv")] == ["c0"] * 3 + ["c1"] * 4
    save("data/images/c0.png", cells(2)[0])
    api.predict(run, data / "images/c0.png", out="out", overwrite=True)
    assert [row["case"] for row in read_rows("out/objects.csv")] == ["c0"] * 5 + ["c1"] * 4


@pytest.mark.long
def test_the_export_numbers_them_under_stock_monai_and_trains_on(run, heard):
    api.export(run, "shipped", onnx=True, on_event=heard)
    assert "agrees with `bt predict` in 100.00%" in heard.text and "The export has no predict.py" in heard.text
    data = write_cells("data")
    for start in ("shipped", run.folder):
        further = api.train(start, data=data, set={"steps_per_epoch": 1}, epochs=1, workers=0, lr=1e-5)
        assert api.evaluate(further).scores["mean"]["object_f1"] == 1


@pytest.mark.long
def test_volumes_resume_as_if_unbroken_and_fold_into_an_ensemble(heard):
    options = {
        "data": write_cells("data", 8, (48, 40, 12)),
        "task": "instances",
        "set": {"steps_per_epoch": 25},
    } | QUICK
    folds = api.cross_validate(**options, folds=2, out="folds")
    assert api.evaluate(folds).scores["mean"]["object_f1"] > 0.9
    api.predict(folds, "data/images/c2.nii.gz", out="out")
    written, rows = nib.load("out/c2.nii.gz"), read_rows("out/objects.csv")
    centres = ndimage.center_of_mass(np.ones(written.shape), written.get_fdata(), range(1, 6))
    places = [[float(row[axis]) for axis in "xyz"] for row in rows]
    assert np.allclose(places, nib.affines.apply_affine(written.affine, centres), atol=1e-3)
    api.export(folds, "shipped", on_event=heard)
    assert "agrees with `bt predict`" in heard.text

    fold = folds.runs[0]
    shutil.copytree(fold.folder, "broken")
    max(Path("broken/checkpoints").iterdir()).unlink()
    Run(Path("broken").absolute()).update(status="running")
    resumed = api.resume("broken")
    assert last_weights(resumed.folder) == last_weights(fold.folder)


def test_only_a_bundle_that_was_planned_for_instances_finds_them(nested, scans, run):
    with pytest.raises(InputError, match="does not fit this bundle"):
        api.train(nested, data=scans, task="instances")
    with pytest.raises(InputError, match="does not fit this bundle"):
        api.train(run.record.bundle, data=scans, task="segmentation")


def write_lesions(root, numbers):
    """Each scan has two lesions and three specks as bright, which are none."""
    for number in numbers:
        mask, specks = np.zeros((2, 24, 20, 12), np.uint8)
        mask[2:8, 2 : 8 + number % 3, 2:8] = mask[14:20, 10:16, 4:10] = 1
        specks[[3, 11, 20], [15, 3, 3], 3 + number % 4] = 1
        noise = np.random.default_rng(number).random(mask.shape)
        save(f"{root}/images/c{number}.nii.gz", 10.0 * (mask | specks) + noise, np.diag([-2, 2, 3, 1]))
        save(f"{root}/labels/c{number}.nii.gz", mask | specks * (root == "marked"), np.diag([-2, 2, 3, 1]))
    return Path(root).absolute()


def test_a_least_size_is_chosen_where_specks_are_false_and_reaches_predictions_and_the_export(heard):
    """Training marks the specks, so that the network finds them for certain."""
    options = {"val_data": write_lesions("val", range(6, 10)), "set": {"steps_per_epoch": 50}} | QUICK
    run = api.train(data=write_lesions("marked", range(6)), out="run", **options)
    before = api.evaluate(run).scores
    assert before["mean"]["false_objects"] == 3 and before["objects"]["class_1"]["froc"][-1]["sensitivity"] == 1
    scan = nib.load("val/images/c6.nii.gz").get_fdata()
    save("finer.nii.gz", scan.repeat(2, 1).transpose(2, 0, 1), np.diag([-2, 1, 3, 1])[:, [2, 0, 1, 3]])
    api.predict(run, ["finer.nii.gz", "val/images/c6.nii.gz"], out="all", objects=True, probabilities=True)
    for name in ("finer", "c6"):
        rows = [row for row in read_rows("all/objects.csv") if row["case"] == name]
        maps = nib.load(f"all/{name}_probabilities.nii.gz").get_fdata()[..., 1]
        pieces, count = ndimage.label(nib.load(f"all/{name}.nii.gz").get_fdata())
        means = ndimage.mean(maps, pieces, range(1, count + 1))
        assert count > 1 and [float(row["confidence"]) for row in rows] == pytest.approx(means, 1e-4)
        places = nib.affines.apply_affine(nib.load(f"all/{name}.nii.gz").affine, np.argwhere(pieces == 1))
        sizes = len(places) * (0.006 if name == "finer" else 0.012), pdist(places).max()
        assert (float(rows[0]["volume"]), float(rows[0]["diameter"])) == pytest.approx(sizes, 1e-4)
    api.predict(run, "val/images/c7.nii.gz", out="all", on_event=heard)
    assert "objects.csv leaves out c7" in heard.text

    after = api.evaluate(run, choose_postprocessing=True).scores
    assert after["mean"]["object_f1"] == 1 and run.kept_components.least_sizes == {"class_1": 20}
    assert api.evaluate(run).scores["mean"] == after["mean"]
    for model in (run, api.export(run, "shipped", check=False)):
        api.predict(model, "val/images/c6.nii.gz", out="kept", objects=True, overwrite=True)
        assert len(read_rows("kept/objects.csv")) == 2
    run.store_components(replace(run.kept_components, least_sizes={"class_1": 1e6}))
    emptied = api.predict(run, "val/images/c6.nii.gz", out="emptied")
    assert "Postprocessing removed 100% of a class." in emptied.flags["c6"] and emptied.confidence["c6"] < 0.5
    assert "class_1 of at least 20 mm³" in Path("shipped/docs/README.md").read_text()
