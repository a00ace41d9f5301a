"""A cross-validation as one model: its report, out-of-fold masks, postprocessing, disagreement and export."""

import csv
import json
import shutil
import subprocess
import sys
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
import torch
from monai.bundle import ckpt_export
from support import nested_config, write_bundle, write_scans

from bundle_trainer import api
from bundle_trainer.bundle.importing import import_from, one_bundle
from bundle_trainer.errors import InputError
from bundle_trainer.model import stored_model
from bundle_trainer.model.building import build_network
from bundle_trainer.runs.folds import CrossValidation
from bundle_trainer.tasks.segmentation.trust import MaskDisagreement


def voxels(file):
    return np.asarray(nib.load(file).dataobj)


def masks(folder):
    return {file.name: voxels(file).tolist() for file in Path(folder).glob("*.nii.gz")}


def table(file):
    return list(csv.DictReader(Path(file).read_text().splitlines()))


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """Two images have a small false box in the corner that is farthest from the true one."""
    folder = tmp_path_factory.mktemp("folds")
    data = write_scans(folder / "scans", count=9, size=16)
    for file in data.parent.glob("case[01]_image.nii.gz"):
        image, centre = voxels(file), np.argwhere(voxels(str(file).replace("_image", "_label"))).mean(0)
        image[tuple(slice(0, 3) if at > 7.5 else slice(13, 16) for at in centre)] += 1
        nib.save(nib.Nifti1Image(image, np.eye(4)), file)
    config = nested_config()
    config["train"]["augment"] = []
    config["network_def"] |= {"dropout": 0}
    bundle = write_bundle(folder / "bundle", config)
    return api.cross_validate(bundle, data=data, folds=3, epochs=6, out=folder / "cv")


@pytest.fixture
def folds(trained):
    return CrossValidation.find(shutil.copytree(trained.folder, "cv"))


@pytest.fixture
def images(trained):
    return sorted(trained.folder.parent.glob("scans/case[01]_image.nii.gz"))


def test_the_report_has_every_fold_and_the_pooled_scores_without_torch(folds):
    program = "import sys; from bundle_trainer import api; api.report('cv'); assert 'torch' not in sys.modules"
    folds.report.unlink()
    subprocess.run([sys.executable, "-c", program], check=True)
    page, pooled = folds.report.read_text(), folds.pooled_scores()
    assert len(pooled["cases"]) == 9 and pooled["mean"]["dice"] == pytest.approx(folds.summary()["mean"], abs=1e-5)
    assert page.count("<polyline") == 6 and f"{pooled['mean']['dice']:.3f}" in page
    assert all(f"{run.record.best.value:.4f}" in page for run in folds.runs)
    api.evaluate(folds)
    assert "HD95" in folds.report.read_text()
    assert api.resume(folds.runs[2], epochs=30).weights_epoch > 6
    assert "HD95" not in api.report(folds).read_text()


def test_out_of_fold_masks_are_each_folds_own_and_give_the_evaluated_score(folds):
    api.predict(folds, out_of_fold=True, out="all")
    api.predict(folds.runs[1], [case.fields["image"] for case in folds.runs[1].split.val], out="one")
    assert len(masks("all")) == 9 and masks("one").items() <= masks("all").items()
    assert "disagreement" not in table("all/volumes.csv")[0]
    of_masks = api.evaluate("all", data=folds.runs[0].record.settings.data).scores
    assert of_masks["mean"]["dice"] == pytest.approx(api.evaluate(folds).scores["mean"]["dice"])
    with pytest.raises(InputError, match="and no images"):
        api.predict(folds, "all", out_of_fold=True, out="other")


def test_chosen_postprocessing_reaches_predictions_and_lapses_with_the_weights(folds, images, heard):
    from scipy.ndimage import label

    def pieces(out):
        api.predict(folds, images, out=out, on_event=heard)
        return max(label(np.array(mask), np.ones((3, 3, 3)))[1] for mask in masks(out).values())

    before = api.evaluate(folds).scores["mean"]["dice"]
    assert pieces("raw") > 1
    after = api.evaluate(folds, choose_postprocessing=True).scores["mean"]["dice"]
    assert folds.kept_components.classes == ("box",) and after > before
    assert api.evaluate(folds).scores["mean"]["dice"] == after
    assert pieces("cleaned") == 1 and "largest connected component of box" in folds.report.read_text()
    assert any(run.record.best.epoch > 6 for run in api.resume(folds, epochs=16).runs)
    assert pieces("later") > 1 and "have changed since their postprocessing was chosen" in heard.text
    with pytest.raises(InputError, match="of a cross-validation"):
        api.evaluate(folds, data=images, choose_postprocessing=True)


def test_a_fold_of_another_split_gives_no_out_of_fold_scores(folds):
    record = folds.runs[1].record
    shutil.rmtree(folds.place(1))
    api.train(record.bundle, record.settings, out=folds.place(1), seed=5, epochs=1)
    for refused in (lambda: api.evaluate(folds), lambda: api.predict(folds, out_of_fold=True, out="masks")):
        with pytest.raises(InputError, match="not parts of one split"):
            refused()
    text = api.report(folds).with_suffix(".md").read_text()
    assert folds.pooled_scores() is None and "not parts of one split" in text and "Each case was scored" not in text


def test_weights_that_were_trained_on_the_validation_cases_are_warned_of(folds, heard):
    record, seen = folds.runs[0].record, "The starting weights were trained on 3 cases of the validation"
    options = {"weights": folds.runs[0].model, "out": None, "epochs": 1, "on_event": heard}
    api.plan(record.bundle, record.settings, **options)
    assert seen not in heard.text
    tuned = api.train(record.bundle, record.settings, fold=1, **options)
    assert seen in heard.text and seen in api.evaluate(tuned).scores["notes"][0]
    assert "had been trained on some of the validation cases" in tuned.report.with_suffix(".md").read_text()


@pytest.mark.parametrize("speed", ["safe", "off"])
def test_disagreement_is_how_far_each_folds_mask_lies_from_the_ensembles(folds, images, speed):
    result = api.predict(folds, images, out="all", speed=speed)
    for run in folds.runs:
        assert not api.predict(run, images, out=run.folder.name).disagreement
    for row in table("all/volumes.csv"):
        whole, *own = (voxels(f"{name}/{row['case']}.nii.gz") for name in ("all", "fold_0", "fold_1", "fold_2"))
        expected = 1 - np.mean([2 * (each & whole).sum() / (each.sum() + whole.sum()) for each in own])
        assert expected > 0 and float(row["disagreement"]) == pytest.approx(expected, abs=1e-4)
    assert list(result.disagreement.values()) == sorted(result.disagreement.values(), reverse=True)


@pytest.mark.parametrize("overlap", [False, True])
def test_folds_that_all_find_nothing_agree(overlap):
    tally, outputs = MaskDisagreement(2, overlap, activated=False), torch.tensor([[-1.0, -1.0], [-2.0, -2.0]])
    tally.add([tally.vote(outputs)] * 2, tally.vote(outputs))
    assert tally.disagreement == 0


def test_the_export_averages_the_folds_under_stock_monai_and_under_bt(folds, images, heard):
    api.evaluate(folds, choose_postprocessing=True)
    root = api.export(folds, "export", torchscript=True, on_event=heard)
    (trial,) = [event.values["trial"] for event in heard if "trial" in event.values]
    assert (trial["outcome"], trial["agreement"], trial["fine_tunes"]) == ("agrees", 1, True)
    metadata = json.loads((root / "configs" / "metadata.json").read_text())
    assert metadata["provenance"]["validation_cases"] == 9 and "scikit-image" in metadata["required_packages_version"]
    assert metadata["eval_metrics"]["val_mean_dice"] == round(folds.summary()["mean"], 4)

    for name, target in (("of_folds", folds), ("of_export", root), ("of_first", folds.runs[0])):
        api.predict(target, images, out=name)
    assert masks("of_export") == masks("of_folds") != masks("of_first")

    tuned = api.train(root, data=folds.runs[0].record.settings.data, epochs=1)
    again = api.export(tuned, "again")
    assert {file.name for file in (again / "models").iterdir()} == {"model.pt", "seen_scans.json"}
    config = (again / "configs" / "inference.json").read_text()
    assert "fold_" not in config and "KeepLargest" not in config
    assert not (again / "scripts" / "fold_ensemble.py").exists()


def test_an_exported_ensemble_is_one_network_until_other_weights_take_the_first_folds_place(folds, images):
    root, image = api.export(folds, "export", check=False), torch.randn(1, 1, 8, 8, 8)
    networks = [build_network(stored_model(run), torch.device("cpu")) for run in folds.runs]

    def compiled_by_monai():
        with one_bundle(root):
            import_from(str(root))
            ckpt_export(filepath="own.ts", bundle_root=str(root), config_file=str(root / "configs/inference.json"))
        return torch.jit.load("own.ts")(image)

    torch.testing.assert_close(compiled_by_monai(), sum(network(image) for network in networks) / 3)
    shutil.copyfile(folds.runs[2].model, root / "models" / "model.pt")
    torch.testing.assert_close(compiled_by_monai(), networks[2](image))
    for name, target in (("of_export", root), ("of_last", folds.runs[2])):
        api.predict(target, images, out=name)
    assert masks("of_export") == masks("of_last")


@pytest.mark.long
def test_an_export_that_runs_only_one_fold_is_caught_even_within_the_tolerance(folds, monkeypatch):
    from bundle_trainer.tasks import comparison

    monkeypatch.setattr("bundle_trainer.export.configs.average_folds", lambda *_: None)
    monkeypatch.setattr(comparison, "_VOXEL_SHARE", 100)
    with pytest.raises(InputError, match="nearer to fold 0"):
        api.export(folds, "export")
    assert not Path("export").exists()
