"""Label values go in through the bundle's own transforms, and predictions hold the user's values again."""

import csv
import json

import nibabel as nib
import numpy as np
import pytest
from support import DICE, LOAD, nested_config, network, write_bundle
from tuned import own_inference, relabel, voxels, write_pictures

from bundle_trainer import api
from bundle_trainer.errors import InputError
from bundle_trainer.model import stored_model

REGIONS = """
import torch
from monai.transforms import MapTransform


class Regions(MapTransform):
    def __call__(self, case):
        return regions(case)


def regions(case):
    return {**case, "label": torch.cat([case["label"] == 9, case["label"] > 0]).float()}
"""
BY_255 = {"_target_": "Lambdad", "keys": "label", "func": "$lambda x: x / 255"}


def converting(tmp_path, step):
    config = nested_config()
    config["train"]["load"] = [*LOAD, step]
    return write_bundle(tmp_path / "b", config)


def predicted(run, data):
    return voxels(api.predict(run, data.parent / "case0_image.nii.gz", out="out", overwrite=True).files[0])


@pytest.mark.parametrize(
    ("step", "has_own"),
    [
        ({"_target_": "scripts.Regions", "keys": "label"}, False),
        ("$scripts.regions", False),
        ("$scripts.Regions(['label'])", True),
    ],
    ids=["component", "function", "expression"],
)
def test_regions_of_the_bundles_own_making_are_scored_and_painted(scans, tmp_path, step, has_own):
    config = nested_config() | {"loss": {"_target_": "DiceLoss", "sigmoid": True}}
    config["train"]["load"] = [*LOAD, step]
    config["validate"]["evaluator"] |= {
        "postprocessing": {"_target_": "AsDiscreted", "keys": "pred", "threshold": 0},
        "key_val_metric": {"val_mean_dice": DICE | {"include_background": True}},
    }
    bundle, data = write_bundle(tmp_path / "b", config, scripts=REGIONS), relabel(scans, tmp_path / "data")
    if has_own:
        own_inference(bundle, overlap=0.25)
    run = api.train(bundle, data=data, epochs=15)
    assert stored_model(run).proof.faults == ()
    assert run.record.best.value > 0.7
    scores = api.evaluate(run).scores
    assert scores["mean"]["dice"] == pytest.approx(run.record.best.value, abs=1e-5)
    case = run.split.val[0].fields
    mask, truth = voxels(api.predict(run, case["image"], out="out").files[0]), voxels(case["label"])
    assert set(np.unique(mask)) == {0, 1, 9}
    rim = 2 * ((mask == 9) & (truth == 9)).sum() / ((mask == 9).sum() + (truth == 9).sum())
    assert rim == pytest.approx(next(iter(scores["cases"][0]["dice"].values())))


@pytest.mark.parametrize(
    "step",
    [BY_255, {"_target_": "ScaleIntensityRanged", "keys": "label", "a_min": 0, "a_max": 255, "b_min": 0, "b_max": 1}],
)
def test_a_bundle_that_divides_its_masks_gets_no_map_advised_and_refuses_one(scans, tmp_path, heard, step):
    bundle, data = converting(tmp_path, step), relabel(scans, tmp_path / "d", {"255": "box"}, values={1: 255, 9: 255})
    assert "--label-map" not in " ".join(finding.message for finding in api.check(bundle, data=data).findings)
    with pytest.raises(InputError, match=r"labels vanish.*255 as 1\.") as refusal:
        api.train(bundle, data=data, label_map="255=1", out="run")
    assert "1 as 0.003922. Drop --label-map" in str(refusal.value)
    assert not (tmp_path / "run").exists()
    with pytest.raises(InputError, match=r"labels vanish.*Drop --classes"):
        api.train(bundle, data=data, classes="auto")
    run = api.train(bundle, data=data, epochs=3, on_event=heard)
    assert "--label-map" not in heard.text
    assert 0.3 < api.evaluate(run).scores["mean"]["dice"] == pytest.approx(run.record.best.value, abs=1e-5)
    assert set(np.unique(predicted(run, data))) == {0, 255}


def test_the_map_that_is_advised_has_been_tried(scans, tmp_path):
    bundle = converting(tmp_path, BY_255)
    with pytest.raises(InputError, match="Pass --label-map 1=255"):
        api.train(bundle, data=scans)
    assert set(np.unique(predicted(api.train(bundle, data=scans, label_map="1=255", epochs=3), scans))) == {0, 1}


@pytest.mark.parametrize(
    ("classes", "names"),
    [("liver,tumor", ("tumor", "liver")), ("Liver,mass", ("mass", "Liver")), ("a,b", ("a", "b"))],
)
def test_named_classes_keep_the_values_that_the_data_gives_them(nested, scans, tmp_path, classes, names):
    data = relabel(scans, tmp_path / "data", {"1": "tumour", "2": "liver"}, values={9: 2})
    assert api.plan(nested, data=data, classes=classes).model.classes == ("background", *names)


def test_a_name_that_could_be_any_of_several_classes_is_refused(nested, scans, tmp_path):
    data = relabel(scans, tmp_path / "data", {"1": "rib 1", "2": "liver", "3": "rib 2"}, values={9: 2})
    with pytest.raises(InputError, match="no class named rib 3"):
        api.plan(nested, data=data, classes="liver,rib 3")


def test_a_class_that_is_swapped_with_a_merged_one_comes_back_as_itself(scans, tmp_path):
    data = relabel(scans, tmp_path / "data", {"1": "box", "2": "rim", "3": "corner"}, values={9: 2})
    label = voxels(data.parent / "case1_label.nii.gz").copy()
    nib.save(
        nib.Nifti1Image(np.where(label == 1, 3, label).astype(np.uint8), np.eye(4)), data.parent / "case1_label.nii.gz"
    )
    bundle = write_bundle(tmp_path / "b", nested_config())
    run = api.train(bundle, data=data, label_map="1=2,3=2,2=1", classes="auto", epochs=15)
    mask, truth = predicted(run, data), voxels(data.parent / "case0_label.nii.gz")
    for value in (1, 2):
        assert (mask[truth == value] == value).mean() > 0.5


def rows_of(run, images):
    with api.predict(run, images, out="out").files[0].open(newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize("loss", ["NLLLoss", "BCEWithLogitsLoss"])
def test_a_classifier_with_another_loss_predicts_and_is_scored(tmp_path, loss):
    pictures = write_pictures(tmp_path / "pictures")
    changes = {"loss#_target_": f"torch.nn.{loss}", "image_size": [32, 32], "num_classes": 3}
    if loss == "NLLLoss":
        changes["network"] = "$torch.nn.Sequential(@network_def, torch.nn.LogSoftmax(1)).to(@device)"
    else:
        for file in (pictures / "=rows").iterdir():
            file.unlink()
        (pictures / "=rows").rmdir()
        as_float = {"_target_": "Lambdad", "keys": "label", "func": "$lambda x: torch.tensor([float(x)])"}
        decided = "$lambda output: ((output['pred'] > 0).long(), output['label'].long())"
        load = json.loads(json.dumps(api.plan(api.new("classify2d", "plain"), check=False).bundle.config["load"]))
        changes |= {
            "num_classes": 1,
            "load": [*load, as_float],
            "validate#evaluator#key_val_metric#val_accuracy#output_transform": decided,
        }
    run = api.train(api.new("classify2d", "b"), data=pictures, set=changes, epochs=8, batch_size=4, val_split=0.3)
    assert stored_model(run).proof.faults == ()
    scores = api.evaluate(run).scores
    assert scores["mean"]["accuracy"] == run.record.best.value == scores["mean"]["auc"] == 1
    assert {row["predicted"] for row in rows_of(run, pictures / "plain")} == {"plain"}


def test_a_bundle_that_loads_arrays_predicts_from_files(scans, tmp_path):
    arrays = {"_target_": "NPZDictItemDataset", "npzfile": "absent.npz", "keys": {"images": "image", "segs": "label"}}
    config = nested_config() | {"arrays": arrays, "network_def": network()}
    config["train"]["load"] = [
        {"_target_": "CastToTyped", "keys": ["image", "label"], "dtype": "$(np.float32, np.int32)"},
        {"_target_": "EnsureChannelFirstd", "keys": ["image", "label"], "channel_dim": "no_channel"},
    ]
    config["train"]["dataset"]["data"] = "$torch.utils.data.Subset(@arrays, [0])"
    config["validate"]["dataset"]["data"] = "$torch.utils.data.Subset(@arrays, [1])"
    run = api.train(write_bundle(tmp_path / "b", config), data=scans, epochs=3)
    assert stored_model(run).proof.faults == ()
    assert 0.3 < api.evaluate(run).scores["mean"]["dice"] == pytest.approx(run.record.best.value, abs=1e-5)
