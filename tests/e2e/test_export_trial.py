"""An export is tried under stock MONAI. Each trial starts a process, so one bundle carries several oddities."""

import json
import shutil
from functools import partial

import nibabel as nib
import numpy as np
import pytest
import torch
import yaml
from stored_runs import SCANS, unpack
from support import BOTH, DICE, LOAD, bt, nested_config, write_bundle
from tuned import OBLIQUE, own_inference, relabel, voxels, write_pictures

from bundle_trainer import api
from bundle_trainer.bundle.merge import read_mapping
from bundle_trainer.errors import InputError
from bundle_trainer.runs import Run
from bundle_trainer.runs.weights import replace_weights

pytestmark = pytest.mark.long

# A transform that does as the environment says wherever `bt` is not around.
FICKLE = """
import os
import sys


def step(image):
    if "bundle_trainer" not in sys.modules:
        return eval(os.environ.get("WITHOUT_BT", "image"))
    return image
"""


def outcome(heard):
    (trial,) = [event.values["trial"] for event in heard if "trial" in event.values]
    return trial


def assert_agrees(run, heard, **expected):
    bundle = api.export(run, "shipped", on_event=heard)
    trial = outcome(heard)
    assert trial == trial | {"outcome": "agrees", "agreement": 1, "fine_tunes": True} | expected
    return bundle


@pytest.fixture(scope="module")
def fickle(tmp_path_factory, scans):
    folder, config = tmp_path_factory.mktemp("fickle"), nested_config()
    config["train"]["load"] = [*LOAD, {"_target_": "Lambdad", "keys": "image", "func": "$scripts.step"}]
    return api.train(write_bundle(folder / "b", config, scripts=FICKLE), data=scans, epochs=3, out=folder / "run")


def store_weights(folder, state):
    replace_weights(Run(folder), partial(torch.save, state), epoch=3, tensors="")


@pytest.fixture
def blank(fickle, tmp_path):
    """The same run with weights that see only background, as after too short a training."""
    folder = shutil.copytree(fickle.folder, tmp_path / "blank")
    state = torch.load(fickle.model)
    state[[name for name in state if name.endswith("bias")][-1]][0] += 100
    store_weights(folder, state)
    return folder


def test_edits_overlays_and_code_from_set_all_reach_the_export(scans, tmp_path, heard):
    configs = api.new("seg3d", "b") / "configs"
    config = yaml.safe_load((configs / "train.yaml").read_text())
    config["network_def"]["act_name"] = "tanh"
    config["load"].insert(3, {"_target_": "Flipd", "keys": BOTH, "spatial_axis": 1})
    config["load"].append({"_target_": "Lambdad", "keys": "image", "func": "@scale"})
    (configs / "common.yaml").write_text(yaml.safe_dump({"network_def": config.pop("network_def"), "scale": "$abs"}))
    (configs / "train.yaml").write_text(yaml.safe_dump(config, sort_keys=False))
    scale = "$lambda x: x / 255"
    changes = {"patch_size": [16] * 3, "network_def#filters": [4] * 4, "num_workers": 0, "scale": scale}
    data = relabel(scans, tmp_path / "data", channels=2, affine=OBLIQUE)
    fitted = {"classes": "auto", "channels": "auto"}
    run = api.train("b", config=["common.yaml", "train.yaml"], data=data, set=changes, epochs=2, **fitted)
    bundle = assert_agrees(run, heard, synthetic=False)
    training = yaml.safe_load((bundle / "configs" / "train.yaml").read_text())
    assert (training["scale"], training["network_def"]["act_name"]) == (scale, "tanh")
    assert api.train(bundle, data=data, max_iterations=1).record.before == pytest.approx(run.record.best.value)
    assert not {"DATA", "RESULTS", "eval"} & {path.name for path in bundle.iterdir()}


def test_lists_an_expression_and_a_label_of_300_survive_without_an_inference_config(scans, tmp_path, heard):
    config = nested_config()
    del config["network_def"]
    config["network"] = "$monai.networks.nets.UNet(3, 1, 2, [4, 8], [2], num_res_units=1).to(@device)"
    config["train"]["load"] = [
        *LOAD,
        {"_target_": "CastToTyped", "keys": BOTH, "dtype": ["$torch.float32", "$torch.uint8"]},
        {"_target_": "Rotate90d", "keys": BOTH, "spatial_axes": [0, 2]},
        {"_target_": "SpatialPadd", "keys": BOTH, "spatial_size": [16] * 3},
        {"_target_": "CropForegroundd", "keys": BOTH, "source_key": "image", "select_fn": "$lambda x: x != 0"},
        {"_target_": "ToTensord", "keys": BOTH},
    ]
    data = relabel(scans, tmp_path / "data", {"300": "box"})
    for file in data.parent.glob("*_label.nii.gz"):
        nib.save(nib.Nifti1Image((voxels(file) > 0) * np.uint16(300), np.eye(4)), file)
    run = api.train(write_bundle(tmp_path / "b", config), data=data, label_map="300=1", epochs=3)
    assert_agrees(run, heard, balanced=False)
    ours = api.predict(run, run.split.val[0].fields["image"], out="out").files[0]
    assert set(np.unique(voxels(ours))) == {0, 300}


def test_an_old_bundle_with_swapped_labels_its_authors_paths_and_scoring_inference_exports(scans, tmp_path, heard):
    config = nested_config()
    scale = {"_target_": "Lambdad", "keys": "image", "func": "$lambda x: scripts.scale(x) * np.product([1, 1])"}
    config["train"]["load"] = [*LOAD, scale]
    source = "import numpy\nfrom numpy import product\n\ndef scale(x):\n    return x * numpy.product([product([1])])\n"
    bundle = write_bundle(tmp_path / "b", config, scripts=source)
    own = own_inference(bundle, ckpt_path="/models/model.pt")
    own["engine"]["val_handlers"][0]["load_path"] = "@ckpt_path"
    own["engine"]["key_val_metric"] = {"dice": DICE}
    own["engine"]["postprocessing"]["transforms"].insert(1, {"_target_": "ToTensord", "keys": ["pred", "label"]})
    (bundle / "configs" / "inference.json").write_text(json.dumps(own))
    data = relabel(scans, tmp_path / "data", {"1": "box", "2": "rim", "3": "corner"}, values={9: 2})
    file = data.parent / "case1_label.nii.gz"
    nib.save(nib.Nifti1Image(np.where(voxels(file) == 1, 3, voxels(file)).astype(np.uint8), np.eye(4)), file)
    run = api.train(bundle, data=data, label_map="1=2,3=2,2=1", classes="auto", epochs=15)
    shipped = assert_agrees(run, heard, balanced=False)
    inference = json.loads((shipped / "configs" / "inference.json").read_text())
    assert (inference["ckpt_path"], inference["images"]) == ("$@bundle_root + '/models/model.pt'", own["images"])
    mask = voxels(api.predict(shipped, data.parent / "case0_image.nii.gz", out="out").files[0])
    for value in (1, 2):
        assert (mask[voxels(data.parent / "case0_label.nii.gz") == value] == value).mean() > 0.5


def test_a_crop_of_pictures_is_tried_on_a_synthetic_case_once_the_data_is_gone(tmp_path, heard):
    config = json.loads(json.dumps(nested_config()).replace("[8, 8, 8]", "[8, 8]"))
    config["network_def"]["spatial_dims"] = 2
    config["train"]["load"][1]["channel_dim"] = "no_channel"
    config["train"]["load"].append({"_target_": "SpatialCropd", "keys": BOTH, "roi_start": [1, 1], "roi_end": [19, 27]})
    for number in range(5):
        mask = np.zeros((20, 28), np.uint8)
        mask[2:12, 4 + number : 18] = 1
        for folder, array in (("images", mask + np.float32(0.1 * number)), ("labels", mask)):
            (tmp_path / "scans" / folder).mkdir(parents=True, exist_ok=True)
            np.save(tmp_path / "scans" / folder / f"{number}.npy", array)
    run = api.train(write_bundle(tmp_path / "b", config), data="scans", epochs=4)
    shutil.rmtree(tmp_path / "scans")
    assert_agrees(run, heard, synthetic=True)
    assert "1 synthetic case" in heard.text


def test_a_classifier_is_tried_on_cases_of_several_classes(tmp_path):
    options = {"classes": "auto", "set": {"image_size": [32, 32]}, "epochs": 4, "batch_size": 4}
    run = api.train(api.new("classify2d", "b"), data=write_pictures(tmp_path / "pictures"), **options)
    trial = json.loads(bt("export", run.folder, "shipped", "--json").stdout)["trial"]
    assert (trial["outcome"], trial["agreement"], trial["cases"]) == ("agrees", 1, 8)


def test_an_exported_classifier_writes_the_users_label_values(tmp_path, heard):
    files = sorted(write_pictures(tmp_path / "pictures").rglob("*.png"))
    cases = [{"image": str(file), "label": (1, 2, 7)[number // 10]} for number, file in enumerate(files)]
    (tmp_path / "cases.json").write_text(json.dumps(cases))
    options = {"data": "cases.json", "set": {"image_size": [32, 32]}, "epochs": 4, "batch_size": 4}
    run = api.train(api.new("classify2d", "b"), classes="auto", **options)
    for again in (False, True):
        export = api.export(run, f"shipped{again}", check=not again, on_event=heard)
        steps = read_mapping(next(export.glob("configs/inference.*")))["postprocessing"]["transforms"]
        assert [step["target_labels"] for step in steps if "target_labels" in step] == [[1, 2, 7]]
        assert again or outcome(heard)["outcome"] == "agrees"
        run = again or api.train(export, **options | {"epochs": 1})


@pytest.mark.parametrize("name", SCANS)
def test_a_stored_run_exports(name, tmp_path, heard):
    home = unpack(name, tmp_path / "stored")
    SCANS[name](home / "scans")
    assert_agrees(min(file.parent for file in (home / "run").rglob("run.json")), heard)


def test_an_export_that_differs_is_not_written_although_both_masks_are_empty(blank, scans, monkeypatch, heard):
    assert not voxels(api.predict(blank, scans.parent / "case0_image.nii.gz", out="out").files[0]).any()
    monkeypatch.setenv("WITHOUT_BT", "image.flip(1)")
    with pytest.raises(InputError, match=r"failed its check.*its mask differs") as refusal:
        api.export(blank, "shipped")
    assert refusal.value.details["trial"]["balanced"]
    assert sorted(path.name for path in blank.parent.iterdir()) == ["blank", "out"]
    assert api.export(blank, "shipped", check=False, on_event=heard).is_dir()
    assert outcome(heard)["outcome"] == "skipped"


def test_a_network_that_ignores_its_input_proves_nothing(blank, heard):
    store_weights(blank, {name: tensor * 0 for name, tensor in torch.load(Run(blank).model).items()})
    api.export(blank, "shipped", on_event=heard)
    assert outcome(heard)["outcome"] == "inconclusive"
    assert "proves little" in heard.text


def test_a_failure_under_stock_monai_is_named(fickle, monkeypatch, tmp_path):
    monkeypatch.setenv("WITHOUT_BT", "1 / 0")
    with pytest.raises(InputError, match=r"the command on its card fails\. ZeroDivisionError"):
        api.export(fickle, "shipped")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("module", "reason"), [("bundle_trainer", "need bundle_trainer itself"), ("absent_here", "pip install absent")]
)
def test_an_export_that_cannot_be_tried_is_written_with_a_warning(fickle, monkeypatch, heard, module, reason):
    monkeypatch.setenv("WITHOUT_BT", f"__import__('{module}')")
    assert (api.export(fickle, "shipped", on_event=heard) / "models" / "model.pt").exists()
    assert outcome(heard)["outcome"] == "untried"
    assert any(event.kind == "warning" and reason in event.text for event in heard)


def test_an_export_that_cannot_be_fine_tuned_is_not_written(fickle, tmp_path):
    folder = shutil.copytree(fickle.folder, tmp_path / "run")
    model = json.loads((folder / "model.json").read_text())
    model["training"]["config"]["network_def"]["channels"] = [6, 8]
    (folder / "model.json").write_text(json.dumps(model))
    with pytest.raises(InputError, match=r"cannot be fine-tuned.*does not fit"):
        api.export(folder, "shipped")
    assert not (tmp_path / "shipped").exists()
