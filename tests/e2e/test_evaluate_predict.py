import csv
import json
import shutil

import nibabel as nib
import numpy as np
import pytest
import torch
from PIL import Image
from support import nested_config, write_bundle
from tuned import OBLIQUE, relabel, resampling_config, voxels, write_pictures

from bundle_trainer import api
from bundle_trainer.data.formats.scans import read_image
from bundle_trainer.data.layouts.tree import find_scans
from bundle_trainer.errors import InputError, TrainingError


@pytest.fixture(scope="module")
def tuned(tmp_path_factory, scans):
    """A run on flipped, anisotropic scans with the values 0, 1 and 9, which the bundle resamples."""
    folder = tmp_path_factory.mktemp("tuned")
    data = relabel(scans, folder / "data", affine=OBLIQUE)
    bundle = write_bundle(folder / "bundle", resampling_config())
    return api.train(bundle, data=data, classes="auto", epochs=12, out=folder / "run"), data.parent


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    folder = tmp_path_factory.mktemp("classifier")
    pictures = write_pictures(folder / "pictures")
    options = {"classes": "auto", "epochs": 8, "batch_size": 4, "val_split": 0.3, "set": {"image_size": [32, 32]}}
    return api.train(api.new("classify2d", folder / "bundle"), data=pictures, out=folder / "run", **options), pictures


def table(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def test_the_validation_cases_repeat_the_best_value(nested, scans):
    run = api.train(nested, data=scans, epochs=3)
    result = api.evaluate(run)
    assert result.scores["mean"]["dice"] == pytest.approx(run.record.best.value, abs=1e-6)
    assert "agrees with the run's best" in result.scores["versus_training"] and not result.scores["notes"]
    assert [float(row["dice_box"]) for row in table(result.folder / "scores.csv")] == [
        row["dice"]["box"] for row in result.scores["cases"]
    ]


def test_scores_are_those_of_the_written_masks_and_a_difference_is_explained(tuned):
    run, data = tuned
    scores = api.evaluate(run).scores
    assert scores["bundle_metrics"]["val_mean_dice"] == pytest.approx(run.record.best.value, abs=1e-6)
    assert "scored on each image's own grid" in scores["versus_training"]
    row = scores["cases"][0]
    image = data / f"{row['case']}.nii.gz"
    found = voxels(api.predict(run, image, out="masks").files[0]) == 9
    true = voxels(str(image).replace("_image", "_label")) == 9
    assert row["dice"]["rim"] == pytest.approx(2 * (found & true).sum() / (found.sum() + true.sum()))
    assert row["dice"]["rim"] > 0.5
    assert row["true_volume"]["rim"] == pytest.approx(true.sum() * abs(np.linalg.det(OBLIQUE)) / 1000)


def test_the_loss_does_not_depend_on_how_the_cases_fall_into_batches(scans, tmp_path):
    run = api.train(bundle := write_bundle(tmp_path / "b", nested_config()), data=scans, max_iterations=1)
    losses = [
        api.evaluate(bundle, data=scans, weights=run.model, set={"validate#dataloader#batch_size": size}, out="e")
        for size in (1, 7)
    ]
    assert losses[0].scores["mean"]["loss"] == pytest.approx(losses[1].scores["mean"]["loss"], rel=1e-5)


def test_other_cases_get_the_runs_label_map_and_groups_and_masks_get_the_users_values(nested, scans, tmp_path, heard):
    data = relabel(scans, tmp_path / "data", names={"255": "box"}, values={1: 255, 9: 255})
    run = api.train(nested, data=data, label_map="255=1", group_by=r"case(\d)", epochs=3)
    scores = api.evaluate(run, data=data, on_event=heard).scores
    assert [row["group"] for row in scores["cases"]] == list("0123456789")
    assert scores["mean"]["dice"] > 0.3
    assert "trained on 8 cases among these" in heard.text
    assert set(np.unique(voxels(api.predict(run, data.parent / "case0_image.nii.gz", out="m").files[0]))) == {0, 255}


def test_a_mask_has_its_images_grid_and_a_bad_image_costs_no_other(tuned, tmp_path):
    run, data = tuned
    for name in ("a/scan.nii.gz", "c/scan.nii.gz"):
        (tmp_path / "new" / name).parent.mkdir(parents=True)
        shutil.copy(data / "case0_image.nii.gz", tmp_path / "new" / name)
    (tmp_path / "new" / "b.nii.gz").write_bytes((data / "case0_image.nii.gz").read_bytes()[:900])
    result = api.predict(run, "new", out="masks")
    assert result.files == [tmp_path / "masks" / name / "scan.nii.gz" for name in "ac"]
    assert "truncated or damaged" in result.failed["b"]
    mask, image = nib.load(result.files[0]), nib.load(data / "case0_image.nii.gz")
    assert mask.shape == image.shape
    np.testing.assert_array_equal(mask.affine, image.affine)
    assert set(np.unique(mask.dataobj)) == {0, 1, 9}


def test_no_file_is_replaced_unasked_and_no_image_ever(tuned):
    run, data = tuned
    image = data / "case0_image.nii.gz"
    with pytest.raises(InputError, match="would replace your own file"):
        api.predict(run, image, out=data, overwrite=True)
    api.predict(run, image, out="masks")
    shutil.rmtree("masks/.bt")
    with pytest.raises(InputError, match="--overwrite"):
        api.predict(run, image, out="masks")


FLIPPING = {
    "validate#evaluator#inferer#roi_size": [12, 12, 12],
    "train#augment#1": {"_target_": "RandAxisFlipd", "keys": ["image", "label"]},
}


def test_a_mirrored_prediction_of_a_flipped_image_is_the_flipped_prediction(nested, scans, tmp_path):
    run = api.train(nested, data=scans, set=FLIPPING)
    image = voxels(scans.parent / "case0_image.nii.gz")
    for name, array in (("a", image), ("b", image[::-1])):
        nib.save(nib.Nifti1Image(array, np.eye(4)), tmp_path / f"{name}.nii.gz")
    for mirror in (True, False):
        a, b = map(voxels, api.predict(run, ["a.nii.gz", "b.nii.gz"], out=f"m{mirror}", mirror=mirror).files)
        assert np.array_equal(a, b[::-1]) == mirror


def test_folds_score_their_own_cases_and_predict_together(nested, scans):
    folds = api.cross_validate(nested, data=scans, folds=2, epochs=3)
    scores = api.evaluate(folds).scores
    assert len(scores["cases"]) == 10
    assert scores["mean"]["dice"] == pytest.approx(folds.summary()["mean"], abs=1e-5)
    image = scans.parent / "case0_image.nii.gz"
    both, one, other = (
        voxels(api.predict(target, image, out=f"m{at}").files[0]) for at, target in enumerate([folds, *folds.runs])
    )
    assert np.array_equal(both[one == other], one[one == other])
    assert not np.array_equal(both, one)
    assert not np.array_equal(both, other)


def test_a_classifier_gives_a_confusion_matrix_and_a_table_without_formulas(classifier):
    run, pictures = classifier
    scores = api.evaluate(run).scores
    assert scores["mean"]["accuracy"] == pytest.approx(run.record.best.value)
    assert scores["confusion"] == run.read("validation.json")["confusion"] == [[3, 0, 0], [0, 3, 0], [0, 0, 3]]
    rows = table(api.predict(run, pictures / "=rows", out="out").files[0])
    assert [row["predicted"] for row in rows] == ["'=rows"] * 10


def test_classes_are_matched_by_name_when_some_are_missing(classifier, tmp_path):
    run, pictures = classifier
    for name in ("columns", "plain"):
        shutil.copytree(pictures / name, tmp_path / "some" / name)
    scores = api.evaluate(run, data="some").scores
    assert scores["confusion"] == [[0, 0, 0], [0, 10, 0], [0, 0, 10]]
    (tmp_path / "some" / "plain").rename(tmp_path / "some" / "dots")
    with pytest.raises(InputError, match="does not know dots"):
        api.evaluate(run, data="some")


def test_a_picture_gets_a_png_of_its_own_size(tmp_path):
    config = json.loads(json.dumps(nested_config()).replace("[8, 8, 8]", "[8, 8]"))
    config["network_def"]["spatial_dims"] = 2
    random = np.random.default_rng(0)
    for number in range(5):
        mask = np.zeros((12, 20), np.uint8)
        mask[1:6, 4 + number : 14] = 1
        for folder, array in (("images", mask * 150 + random.integers(0, 50, mask.shape)), ("labels", mask)):
            (tmp_path / "data" / folder).mkdir(parents=True, exist_ok=True)
            Image.fromarray(array.astype(np.uint8)).save(tmp_path / "data" / folder / f"{number}.png")
    run = api.train(write_bundle(tmp_path / "b", config), data="data", epochs=15)
    found = np.asarray(Image.open(api.predict(run, "data/images/4.png", out="out").files[0]))
    assert (found == mask).mean() > 0.9
    assert api.evaluate(run).scores["units"]["hd95"] == "px"


def test_a_bundle_without_weights_or_with_others_is_refused(nested, scans, tmp_path):
    with pytest.raises(InputError, match="give --weights"):
        api.evaluate(nested, data=scans)
    torch.save({"other": torch.zeros(1)}, tmp_path / "other.pt")
    with pytest.raises(InputError, match="does not fit the network"):
        api.predict(nested, scans.parent, weights="other.pt", out="out")


def test_the_starter_passes_on_mednist(real_data):
    run = api.train(api.new("classify2d", "b"), data=real_data / "mednist", epochs=4)
    assert run.record.best.value > 0.97
    assert "HeadCT" in run.read("validation.json")["classes"]


def test_a_dicom_series_gets_a_mask_on_its_grid(nested, scans, real_data):
    source = real_data / "formats" / "dicom_seg_dcmqi"
    run = api.train(nested, data=scans, max_iterations=1, set={"validate#evaluator#inferer#roi_size": [-1, -1, 8]})
    series = next(entry.path for entry in find_scans(source) if entry.series and not entry.segments)
    mask, image = nib.load(api.predict(run, series, out="out").files[0]), read_image(series)
    assert mask.shape == image.shape
    np.testing.assert_allclose(mask.affine, image.affine, atol=1e-4)


def test_one_file_for_each_modality_makes_one_case(nested, scans, tmp_path):
    run = api.train(nested, data=relabel(scans, tmp_path / "data", channels=2), classes="auto", epochs=2)
    whole = nib.load(tmp_path / "data" / "case0_image.nii.gz")
    (tmp_path / "new").mkdir()
    for channel in range(2):
        nib.save(whole.slicer[..., channel], tmp_path / "new" / f"apart_000{channel}.nii.gz")
    nib.save(whole, tmp_path / "new" / "whole.nii.gz")
    result = api.predict(run, "new", out="out")
    assert result.done == ["apart", "whole"]
    np.testing.assert_array_equal(*map(voxels, result.files))


def test_a_bundle_for_inference_only_is_scored_without_a_loss(tuned, tmp_path):
    run, data = tuned
    (api.export(run, "shipped", check=False) / "configs" / "train.json").unlink()
    shipped, own = (api.evaluate(target, data=data, out="out").scores["mean"] for target in ("shipped", run))
    assert shipped == {name: value for name, value in own.items() if name != "loss"}


def test_numbered_classes_are_packed_and_come_back(classifier, tmp_path):
    _, pictures = classifier
    for name, number in (("=rows", "3"), ("columns", "7")):
        shutil.copytree(pictures / name, tmp_path / "data" / number)
    run = api.train(api.new("classify2d", "b"), data="data", classes="auto", epochs=10, batch_size=4)
    assert run.record.adaptation.values == (3, 7)
    assert api.evaluate(run).scores["confusion"] == [[2, 0], [0, 2]]
    assert {row["predicted"] for row in table(api.predict(run, "data/7", out="out").files[0])} == {"7"}


def test_a_failed_image_shows_in_the_exit_code(tuned, tmp_path, forked):
    run, data = tuned
    (tmp_path / "empty.nii.gz").touch()
    done = forked("predict", run.folder, "empty.nii.gz", data / "case0_image.nii.gz", "--out", "m", "--json", code=2)
    assert json.loads(done.stdout)["done"] == ["case0_image"]
    assert "it is empty" in done.stderr


def test_other_data_of_the_same_name_replaces_no_scores(classifier, tmp_path):
    run, pictures = classifier
    for place in ("a/test", "b/test", "c/validation"):
        shutil.copytree(pictures, tmp_path / place)
    names = [api.evaluate(run, data=data).folder.name for data in ("a/test", "b/test", "a/test", "c/validation")]
    assert names == ["test", "test-2", "test", "validation-2"]


def test_a_class_that_would_get_another_ones_number_is_refused(classifier, tmp_path):
    run, pictures = classifier
    shutil.copytree(pictures, tmp_path / "some")
    (tmp_path / "some" / "plain").rename(tmp_path / "some" / "pl_ain")
    with pytest.raises(InputError, match="does not know pl_ain"):
        api.evaluate(run, data="some")


def test_classes_that_a_label_map_swaps_keep_their_names(classifier, tmp_path):
    run, pictures = classifier
    planned = api.plan(run.record.bundle, data=pictures, classes="auto", label_map="0=2,2=0")
    names = planned.record.adaptation.names
    assert names == run.record.adaptation.names[::-1]
    assert all(names[case.fields["label"]] == case.category for case in planned.split.train)


def test_a_failing_callback_is_named_and_ends_the_prediction(tuned, tmp_path):
    class Broken:
        def on_prediction(self, training):
            raise KeyError("key")

    with pytest.raises(TrainingError, match="Broken failed in on_prediction"):
        api.predict(tuned[0], tuned[1] / "case0_image.nii.gz", out="out", callback=[Broken()])
