"""What was trained is what predicts: whatever changed the training, and whatever happens to the bundle later."""

import csv
import json
import shutil
from functools import partial

import nibabel as nib
import numpy as np
import pytest
import torch
import yaml
from monai.bundle import ConfigParser
from support import BOTH, LOAD, nested_config, network, write_bundle
from tuned import OBLIQUE, own_inference, relabel, voxels, write_pictures

from bundle_trainer import api
from bundle_trainer.errors import InputError
from bundle_trainer.model import stored_model

AGREES = "Prediction agrees with validation"
SMALL = {"patch_size": [16] * 3, "network_def#filters": [4] * 4, "num_workers": 0}


def edit(file, change):
    config = yaml.safe_load(file.read_text())
    change(config)
    file.write_text(yaml.safe_dump(config, sort_keys=False))


def assert_scores_as_validated(run, tolerance=1e-5):
    scores = api.evaluate(run).scores
    assert stored_model(run).proof.faults == ()
    assert scores["mean"][stored_model(run).task.main_metric] == pytest.approx(run.record.best.value, abs=tolerance)
    return scores


@pytest.mark.parametrize(
    "change",
    [
        lambda config: config["network_def"].update(act_name="tanh"),
        lambda config: config["load"].append({"_target_": "ShiftIntensityd", "keys": "image", "offset": 3}),
        lambda config: config["load"].append("$lambda case: {**case, 'image': -case['image']}"),
        lambda config: config["load"].insert(3, {"_target_": "Flipd", "keys": BOTH, "spatial_axis": 1}),
        lambda config: config["validate"]["inferer"].update(roi_size=[16, 16, 32], cval=5),
    ],
    ids=["network", "intensity", "code", "geometry", "inferer"],
)
def test_an_edit_of_the_training_config_reaches_the_predictions(scans, change, heard):
    edit(api.new("seg3d", "b") / "configs" / "train.yaml", change)
    run = api.train("b", data=scans, classes="auto", set=SMALL, epochs=5, lr=0.03, on_event=heard)
    assert AGREES in heard.text
    assert run.record.best.value > 0.1
    assert_scores_as_validated(run)


def test_a_size_from_an_overlay_reaches_the_predictions(tmp_path):
    (tmp_path / "mine.yaml").write_text("image_size: [40, 32]\n")
    api.new("classify2d", "b")
    options = {"config": ["train.yaml", "./mine.yaml"], "classes": "auto", "epochs": 2}
    run = api.train("b", data=write_pictures(tmp_path / "pictures"), **options)
    (tmp_path / "mine.yaml").unlink()
    sizes = []

    class Sizes:
        def on_prediction(self, training):
            sizes.append(list(training.batch["image"].shape))

    api.predict(run, tmp_path / "pictures" / "plain" / "lain0.png", out="out", callback=[Sizes()])
    assert sizes == [[1, 40, 32]]
    assert_scores_as_validated(run)


def test_a_classifier_keeps_a_crop_that_is_random_only_by_name(tmp_path):
    crop = {"_target_": "RandSpatialCropd", "keys": "image", "roi_size": [32, 32], "random_center": False}
    edit(api.new("classify2d", "b") / "configs" / "train.yaml", lambda config: config["load"].append(crop))
    assert_scores_as_validated(api.train("b", data=write_pictures(tmp_path / "pictures"), classes="auto", epochs=2))


def test_a_file_outside_the_bundle_is_watched_and_named_by_the_export(scans, tmp_path, heard):
    (file := tmp_path / "scale.txt").write_text("2")
    config = nested_config()
    scale = {"_target_": "ScaleIntensityd", "keys": "image", "maxv": f"$float(pathlib.Path('{file}').read_text())"}
    config["train"]["load"], config["imports"] = [*LOAD, scale], ["$import glob", "$import pathlib"]
    run = api.train(write_bundle(tmp_path / "b", config), data=scans, epochs=1)
    api.export(run, "shipped", check=False, on_event=heard)
    assert f"The export reads {file}, which lies outside it" in heard.text
    assert "has changed" not in heard.text
    file.write_text("3")
    api.predict(run, scans.parent / "case0_image.nii.gz", out="out", on_event=heard)
    assert f"{file} has changed" in heard.text


def test_nothing_that_happens_to_the_bundle_changes_a_prediction(scans, tmp_path):
    config = nested_config()
    scale = "$lambda x: scripts.scale(x, json.loads(pathlib.Path(@bundle_root, 'configs/scale.json').read_text()))"
    config["imports"] = ["$import glob", "$import json", "$import pathlib"]
    config["train"]["load"] = [*LOAD, {"_target_": "Lambdad", "keys": "image", "func": scale}]
    bundle = write_bundle(tmp_path / "b", config, scripts="def scale(x, by):\n    return x * by['factor']\n")
    (bundle / "configs" / "scale.json").write_text('{"factor": 2}')
    run, image = api.train(bundle, data=scans, epochs=3), scans.parent / "case0_image.nii.gz"
    before = voxels(api.predict(run, image, out="before").files[0])
    assert before.any()
    (bundle / "scripts" / "__init__.py").write_text("def scale(x, by):\n    return -x\n")
    (bundle / "configs" / "scale.json").write_text('{"factor": 0}')
    np.testing.assert_array_equal(voxels(api.predict(run, image, out="edited").files[0]), before)
    shutil.rmtree(bundle)
    moved = shutil.move(run.folder, tmp_path / "moved")
    np.testing.assert_array_equal(voxels(api.predict(moved, image, out="gone").files[0]), before)


def test_a_forced_resume_stores_the_model_that_it_goes_on_to_train(nested, scans):
    run = api.train(nested, data=scans, epochs=1)
    config = json.loads((nested / "configs" / "train.json").read_text())
    config["network_def"]["act"] = ["prelu", {"init": 0.5}]
    config["train"]["load"].append({"_target_": "ShiftIntensityd", "keys": "image", "offset": 0.2})
    (nested / "configs" / "train.json").write_text(json.dumps(config))
    assert api.resume(run, epochs=4, force=True).record.best.epoch > 1
    assert_scores_as_validated(run)


@pytest.mark.parametrize(
    "steps",
    [
        [{"_target_": "CastToTyped", "keys": BOTH, "dtype": ["$torch.float32", "$torch.uint8"]}],
        [{"_target_": "CastToTyped", "keys": ["label", "image"], "dtype": "$(torch.uint8, torch.float32)"}],
        [{"_target_": "Rotate90d", "keys": BOTH, "spatial_axes": [0, 2]}],
        [
            {"_target_": "SpatialPadd", "keys": BOTH, "spatial_size": [16] * 3},
            {"_target_": "CropForegroundd", "keys": BOTH, "source_key": "image", "select_fn": "$lambda x: x != 0"},
            {"_target_": "ToTensord", "keys": BOTH},
        ],
        [{"_target_": "Flipd", "keys": BOTH, "spatial_axis": [0, 1]}, {"_target_": "ToNumpyd", "keys": "image"}],
        "$[monai.transforms.Flipd(['image', 'label'], 0), monai.transforms.NormalizeIntensityd('image')]",
    ],
    ids=["dtypes", "computed dtypes", "axes", "crop", "numpy", "code"],
)
def test_without_an_inference_config_any_validation_becomes_one(scans, tmp_path, steps):
    config = nested_config() | {"further": steps}
    config["train"]["preprocessing"]["transforms"] = "$@train#load + @further + @train#augment"
    config["validate"]["preprocessing"]["transforms"] = "$@train#load + @further"
    run = api.train(write_bundle(tmp_path / "b", config), data=scans, epochs=3)
    assert run.record.best.value > 0.3
    assert_scores_as_validated(run)


def test_a_crop_of_pictures_keeps_its_two_coordinates(tmp_path):
    crop = {"_target_": "SpatialCropd", "keys": BOTH, "roi_start": [1, 1], "roi_end": [11, 19]}
    config = json.loads(json.dumps(nested_config()).replace("[8, 8, 8]", "[8, 8]"))
    config["network_def"]["spatial_dims"] = 2
    config["train"]["load"].append(crop)
    for number in range(5):
        mask = np.zeros((12, 20), np.uint8)
        mask[2:6, 4 + number : 14] = 1
        for folder, array in (("images", mask + np.float32(0.1 * number)), ("labels", mask)):
            (tmp_path / "data" / folder).mkdir(parents=True, exist_ok=True)
            np.save(tmp_path / "data" / folder / f"{number}.npy", array)
    config["train"]["load"][1]["channel_dim"] = "no_channel"
    run = api.train(write_bundle(tmp_path / "b", config), data="data", epochs=8)
    assert run.record.best.value > 0.3
    assert_scores_as_validated(run)


def test_a_list_that_an_expression_cuts_is_cut_for_predictions_too(scans, tmp_path):
    config = nested_config()
    config["train"]["load"] = [*LOAD, {"_target_": "ShiftIntensityd", "keys": "image", "offset": 9}]
    config["train"]["preprocessing"]["transforms"] = "$@train#load[:2] + @train#augment"
    config["validate"]["preprocessing"]["transforms"] = "$@train#load[:-1]"
    assert_scores_as_validated(api.train(write_bundle(tmp_path / "b", config), data=scans, epochs=3))


@pytest.mark.parametrize("has_own", [False, True])
def test_a_network_that_is_an_expression_predicts(scans, tmp_path, has_own):
    config = nested_config() | {"width": 4}
    del config["network_def"]
    config["network"] = "$monai.networks.nets.UNet(3, 1, 3, [@width, 8], [2], num_res_units=1).to(@device)"
    config["validate"]["evaluator"]["postprocessing"] = config["validate"]["evaluator"]["postprocessing"] | {
        "to_onehot": 3
    }
    bundle = write_bundle(tmp_path / "b", config)
    (bundle / "configs" / "metadata.json").unlink()
    if has_own:
        own = own_inference(bundle, overlap=0.25)
        del own["engine"]["postprocessing"]["transforms"][1]
        (bundle / "configs" / "inference.json").write_text(json.dumps(own))
    run = api.train(bundle, data=relabel(scans, tmp_path / "data"), label_map="9=2", epochs=4, set={"width": 6})
    assert list(assert_scores_as_validated(run)["classes"]) == ["box", "rim"]


def test_the_bundles_inference_config_keeps_what_only_it_knows_under_any_ids(nested, scans):
    own = own_inference(nested)
    run = api.train(nested, data=scans, epochs=3, set={"network_def#channels": [6, 8]})
    config = stored_model(run).inference.config
    assert (config["images"], config["predicting"]) == (own["images"], own["predicting"])
    assert config["net"]["channels"] == [6, 8]
    engine = config["engine"]
    assert engine["inferer"] == {
        "_target_": "SlidingWindowInferer",
        "roi_size": [8] * 3,
        "sw_batch_size": 2,
        "overlap": 0.75,
    }
    assert "FillHolesd" in str(engine["postprocessing"])
    assert stored_model(run).proof.faults == ()
    note = api.evaluate(run).scores["versus_training"]
    assert "inferer gives other outputs in 2 cases" in note
    assert "grid" not in note


@pytest.mark.parametrize(
    ("old", "new"),
    [("FillHolesd", "FillHolez"), ('"@net"', '"@lost"'), ('"images":', '"images"')],
    ids=["target", "reference", "syntax"],
)
def test_a_broken_inference_config_is_named_and_stops_nothing(nested, scans, heard, old, new):
    own_inference(nested)
    file = nested / "configs" / "inference.json"
    file.write_text(file.read_text().replace(old, new))
    run = api.train(nested, data=scans, epochs=2, on_event=heard)
    assert "configs/inference.json" in heard.text
    assert not api.predict(run, scans.parent / "case0_image.nii.gz", out="out").failed


def test_a_size_set_for_deepedit_reaches_its_own_way_of_guiding(scans, tmp_path, heard):
    deepedit = "monai.apps.deepedit.transforms"
    signal = {"_target_": f"{deepedit}.AddGuidanceSignalDeepEditd", "keys": "image", "guidance": "guidance"}
    shared = {"names": {"box": 1, "background": 0}, "size": [16] * 3}
    config = nested_config() | shared | {"network_def": network(in_channels=3)}
    config["train"]["augment"] = []
    config["train"]["load"] = [
        LOAD[0],
        {"_target_": f"{deepedit}.NormalizeLabelsInDatasetd", "keys": "label", "label_names": "@names"},
        LOAD[1],
        {"_target_": "Resized", "keys": BOTH, "spatial_size": "@size", "mode": ["area", "nearest"]},
        {"_target_": f"{deepedit}.FindAllValidSlicesMissingLabelsd", "keys": "label"},
        # MONAI's own seed points need scikit-image.
        {"_target_": "scripts.Seeded", "keys": "label"},
        signal,
    ]
    seeded = (
        "from monai.transforms import MapTransform\n\nclass Seeded(MapTransform):\n    def __call__(self, case):\n"
        "        return {**case, 'guidance': {'box': case['label'].nonzero()[:1].tolist(), 'background': []}}\n"
    )
    bundle = write_bundle(tmp_path / "b", config, scripts=seeded)
    guided = {"ref_image": "image", "guidance": "guidance"}
    steps = [
        {"_target_": f"{deepedit}.AddGuidanceFromPointsDeepEditd", "label_names": "@names", **guided},
        {"_target_": "Resized", "keys": "image", "spatial_size": "@size", "mode": "area"},
        {"_target_": f"{deepedit}.ResizeGuidanceMultipleLabelDeepEditd", **guided},
        signal,
    ]
    own_inference(bundle, steps, **shared)
    run = api.train(bundle, data=scans, epochs=1, batch_size=1, set={"size": [8] * 3}, on_event=heard)
    assert AGREES in heard.text
    assert stored_model(run).inference.config["size"] == [8] * 3
    assert voxels(api.predict(run, scans.parent / "case0_image.nii.gz", out="out").files[0]).shape == (12,) * 3


def test_a_crop_by_the_label_is_no_alarm_and_is_named_by_evaluate(scans, tmp_path, heard):
    config = nested_config()
    crop = {"_target_": "CropForegroundd", "keys": BOTH, "source_key": "label", "margin": 1}
    config["validate"]["preprocessing"]["transforms"] = [*LOAD, crop]
    run = api.train(write_bundle(tmp_path / "b", config), data=scans, epochs=2, on_event=heard)
    assert AGREES in heard.text
    assert "another input in 2 cases, without CropForegroundd" in api.evaluate(run).scores["versus_training"]


def test_a_step_that_cannot_be_mended_is_named_and_the_run_trains(scans, tmp_path, heard):
    config = nested_config()
    config["train"]["load"] = [*LOAD, {"_target_": "MaskIntensityd", "keys": "image", "mask_key": "label"}]
    run = api.train(write_bundle(tmp_path / "b", config), data=scans, epochs=1, on_event=heard)
    assert run.status == "finished"
    assert "Prediction fails in MaskIntensityd" in heard.text
    assert AGREES not in heard.text


@pytest.mark.parametrize(
    ("id", "value", "fault"),
    [
        ("prepare_batch", "$lambda batch, *_, **__: (batch['image'] * 3, batch['label'])", "another input"),
        ("network", "$torch.nn.Sequential(@network, torch.nn.Tanh())", "other outputs"),
    ],
)
def test_what_only_the_evaluator_does_is_found_by_running(nested, scans, heard, id, value, fault):
    run = api.train(nested, data=scans, epochs=1, set={f"validate#evaluator#{id}": value}, on_event=heard)
    assert fault in stored_model(run).proof.faults[0]
    heard.clear()
    image = scans.parent / "case0_image.nii.gz"
    for command in (
        partial(api.predict, images=image, out="out"),
        api.evaluate,
        api.load,
        partial(api.export, folder="b"),
    ):
        with pytest.raises(InputError, match=f"results would be wrong.*{fault}"):
            command(run)
    assert fault in api.predict(run, image, out="out", force=True).warnings[0]
    assert fault in (api.export(run, "shipped", check=False, force=True) / "docs" / "README.md").read_text()
    with pytest.raises(InputError, match=fault):
        api.load("shipped")


def test_an_export_is_fine_tuned_from_its_own_weights_though_its_parent_restored_a_trainer(scans, tmp_path):
    config = nested_config()
    parts = {"model": "@network", "trainer": "@train#trainer"}
    path = "$@bundle_root + '/models/old.pt'"
    config["restore"] = {"_target_": "CheckpointLoader", "load_path": path, "load_dict": parts}
    config["run"] = ["$@restore.attach(@train#trainer)", *config["run"]]
    bundle = write_bundle(tmp_path / "b", config)
    (bundle / "models").mkdir(exist_ok=True)
    old = ConfigParser({"network": network()}).get_parsed_content("network").state_dict()
    torch.save(
        {"model": old, "trainer": {"iteration": 4, "epoch_length": 4, "max_epochs": 2}}, bundle / "models/old.pt"
    )
    run = api.train(bundle, data=scans)
    export = api.export(run, "shipped", check=False)
    assert {file.name for file in (export / "models").iterdir()} == {"model.pt", "seen_scans.json"}
    assert api.train(export, data=scans, epochs=1).record.before == pytest.approx(run.record.best.value, abs=1e-5)


def off_centre(scans, folder):
    """Boxes in a corner of oblong images, where no mirror or turn leaves them."""
    data, random = shutil.copytree(scans.parent, folder) / scans.name, np.random.default_rng(0)
    for number, file in enumerate(sorted(folder.glob("*_label.nii.gz"))):
        label = np.zeros((16, 16, 12), np.uint8)
        label[1:6, 7 : 12 + number % 3, 2:7] = 1
        nib.save(nib.Nifti1Image(label, np.eye(4)), file)
        image = (label + random.normal(0, 0.1, label.shape)).astype(np.float32)
        nib.save(nib.Nifti1Image(image, np.eye(4)), folder / file.name.replace("_label", "_image"))
    return data


@pytest.mark.parametrize(
    ("steps", "told"),
    [
        ([{"_target_": "Transposed", "keys": BOTH, "indices": [0, 2, 1, 3]}], "The dice agrees with"),
        (
            [
                {"_target_": "Transposed", "keys": BOTH, "indices": [0, 3, 1, 2]},
                {"_target_": "Spacingd", "keys": BOTH, "pixdim": 0.5, "mode": "nearest"},
            ],
            "After its postprocessing (Invertd",
        ),
        ([{"_target_": "Rotate90d", "keys": BOTH}], "The dice agrees with"),
    ],
    ids=["transposed", "resampled too", "rotated"],
)
def test_a_mask_is_turned_back_although_the_affine_does_not_tell_of_the_turn(scans, tmp_path, steps, told):
    config = nested_config()
    config["train"]["load"] = [*LOAD, *steps]
    run = api.train(write_bundle(tmp_path / "b", config), data=off_centre(scans, tmp_path / "d"), epochs=8)
    versus = assert_scores_as_validated(run, tolerance=0.2)["versus_training"]
    assert told in versus and "own grid" not in versus
    case = run.split.val[0].fields
    mask, truth = voxels(api.predict(run, case["image"], out="out").files[0]), voxels(case["label"])
    assert 2 * (mask * truth).sum() / (mask.sum() + truth.sum()) > 0.6


@pytest.mark.parametrize("func", ["x.flip(1)", "x.transpose(1, 2)", "x.flip(2) / x.max()"])
def test_code_that_turns_the_label_changes_no_value_and_is_named(scans, tmp_path, heard, func):
    config = nested_config()
    config["train"]["load"] = [*LOAD, {"_target_": "Lambdad", "keys": BOTH, "func": f"$lambda x: {func}"}]
    run = api.train(write_bundle(tmp_path / "b", config), data=off_centre(scans, tmp_path / "d"), epochs=1)
    assert stored_model(run).values == (0, 1)
    api.predict(run, run.split.val[0].fields["image"], out="out", force=True, on_event=heard)
    assert "Lambdad, the label is flipped or rotated against its file" in heard.text


@pytest.mark.parametrize("cut", ["1:, 1:", "4:, 4:", ":-2, :-1"])
def test_a_crop_in_code_is_named_where_it_shifts_the_masks(scans, tmp_path, cut):
    config = nested_config()
    config["train"]["load"] = [*LOAD, {"_target_": "Lambdad", "keys": BOTH, "func": f"$lambda x: x[:, {cut}]"}]
    run = api.train(write_bundle(tmp_path / "b", config), data=off_centre(scans, tmp_path / "d"), epochs=2)
    if cut.startswith(":"):
        assert_scores_as_validated(run)
        return
    assert "masks will be misaligned" in stored_model(run).proof.faults[0]
    with pytest.raises(InputError, match="keeps no record of where it lies"):
        api.evaluate(run, force=True)


@pytest.mark.long
def test_a_classifier_of_one_output_decides_at_validations_threshold(tmp_path, heard):
    def one_output(config):
        config |= {"num_classes": 1, "loss": "$lambda x, y: torch.nn.BCEWithLogitsLoss()(x[:, 0], y.float())"}
        deciding = [{"_target_": "Activationsd", "keys": "pred", "sigmoid": True}]
        deciding += [{"_target_": "AsDiscreted", "keys": "pred", "threshold": 0.0001}]
        config["validate"]["evaluator"]["postprocessing"] = {"_target_": "Compose", "transforms": deciding}
        pair = "$lambda output: (output['pred'][:, 0], output['label'])"
        config["validate"]["evaluator"]["key_val_metric"] = {
            "val_accuracy": {"_target_": "ignite.metrics.Accuracy", "output_transform": pair}
        }

    edit(api.new("classify2d", "b") / "configs" / "train.yaml", one_output)
    pictures = write_pictures(tmp_path / "pictures")
    shutil.rmtree(pictures / "plain")
    run = api.train("b", data=pictures, epochs=2, check=False)
    cases, second = assert_scores_as_validated(run)["cases"], stored_model(run).classes[1]
    assert min(case["probability"][second] for case in cases) < 0.5
    assert {case["predicted"] for case in cases} == {second}
    with api.predict(run, pictures, out="out").files[0].open() as table:
        assert {row["predicted"] for row in csv.DictReader(table)} == {second}
    api.export(run, "shipped", on_event=heard)
    assert "argmax" not in (tmp_path / "shipped" / "configs" / "inference.yaml").read_text()


def test_a_runs_weights_in_a_bundle_are_not_taken_for_its_model(nested, scans, heard):
    run = api.train(nested, data=scans, max_iterations=1)
    api.predict(nested, scans.parent / "case0_image.nii.gz", weights=run.model, out="out", on_event=heard)
    assert f"name {run.folder} in place of the bundle" in heard.text


@pytest.mark.parametrize(("name", "is_found"), [("f'assets/{SITE}.json'", True), ("'assets/a.' + 'json'", False)])
def test_the_proof_is_of_the_runs_copy_of_the_bundle(scans, tmp_path, name, is_found):
    config = nested_config()
    config["train"]["load"] = [*LOAD, {"_target_": "Lambdad", "keys": "image", "func": "$scripts.scale"}]
    scripts = (
        f"import pathlib\nSITE = 'a'\nFILE = pathlib.Path(__file__).parents[1] / ({name})\n"
        "def scale(x):\n    return x * (float(FILE.read_text()) if FILE.exists() else 1)\n"
    )
    bundle = write_bundle(tmp_path / "b", config, scripts=scripts)
    (bundle / "assets").mkdir()
    (bundle / "assets" / "a.json").write_text("3")
    run = api.train(bundle, data=scans, epochs=2)
    if is_found:
        assert_scores_as_validated(run)
    else:
        assert "another image than validation does, from validation's Lambdad on" in stored_model(run).proof.faults[0]


def test_a_postprocessing_that_loses_the_mask_is_mended(nested, scans, heard):
    own = own_inference(nested)
    own["engine"]["postprocessing"]["transforms"].insert(
        0, {"_target_": "Lambdad", "keys": "pred", "func": "$lambda x: -x"}
    )
    (nested / "configs" / "inference.json").write_text(json.dumps(own))
    run = api.train(nested, data=scans, epochs=3, on_event=heard)
    assert "postprocessing (Lambdad, AsDiscreted, FillHolesd, SaveImaged) loses it. That was corrected." in heard.text
    assert api.evaluate(run).scores["mean"]["dice"] > 0.3


@pytest.mark.parametrize("merge", ["$lambda x: x[1:] * (1 - x[:1])", None], ids=["merged", "left apart"])
def test_classes_that_are_decided_one_by_one_are_scored_as_they_are_written(nested, scans, merge):
    activation = {"_target_": "Activationsd", "keys": "pred", "sigmoid": True}
    decision = {"_target_": "AsDiscreted", "keys": "pred", "threshold": 0.5}
    truth = {"_target_": "AsDiscreted", "keys": "label", "to_onehot": 2}
    own = own_inference(nested)
    merging = [{"_target_": "Lambdad", "keys": "pred", "func": merge}] if merge else []
    own["engine"]["postprocessing"]["transforms"][:2] = [activation, decision, *merging]
    (nested / "configs" / "inference.json").write_text(json.dumps(own))
    validated = {"_target_": "Compose", "transforms": [activation, decision, truth]}
    run = api.train(nested, data=scans, epochs=2, set={"validate#evaluator#postprocessing": validated})
    assert ("Lambdad" in str(stored_model(run).inference.config)) == bool(merge)
    case, row = run.split.val[0], api.evaluate(run).scores["cases"][0]
    mask, label = voxels(api.predict(run, case.fields["image"], out="out").files[0]), voxels(case.fields["label"])
    dice = 2 * (mask * label).sum() / (mask.sum() + label.sum())
    assert list(row["dice"].values()) == pytest.approx([dice])
    assert dice > 0


def test_a_network_that_does_another_task_is_no_classifier(scans, tmp_path, heard):
    config = nested_config() | {"loss": {"_target_": "torch.nn.MSELoss"}, "network_def": network(out_channels=1)}
    config["validate"]["evaluator"] |= {"postprocessing": None, "key_val_metric": None}
    bundle = write_bundle(tmp_path / "b", config)
    (bundle / "configs" / "metadata.json").unlink()
    guessed = api.train(bundle, data=scans, epochs=1)
    told = api.train(bundle, data=scans, epochs=1, task="classification", check=False, on_event=heard)
    assert "which is no classification" in heard.text
    for run in (guessed, told):
        with pytest.raises(InputError, match="has no inference config"):
            api.predict(run, scans.parent / "case0_image.nii.gz", out="out")


def test_the_proof_leaves_the_losses_as_they_are(nested, scans, monkeypatch):
    proved = api.train(nested, data=scans, epochs=2)
    monkeypatch.setattr("bundle_trainer.training.worker.proof._prove", None)
    unproved = api.train(nested, data=scans, epochs=2)
    assert stored_model(proved).proof and not stored_model(unproved).proof
    assert [row["train_loss"] for row in proved.metrics] == [row["train_loss"] for row in unproved.metrics]


def test_an_image_is_read_as_training_read_it(scans, tmp_path):
    """Where a header's two sizes disagree, MONAI takes `pixdim`."""
    data = relabel(scans, tmp_path / "data", values={9: 1}, names={"1": "box"})
    for file in data.parent.glob("*.nii.gz"):
        volume = nib.Nifti1Image(voxels(file), np.eye(4))
        volume.header["pixdim"][1:4] = [2, 2, 2]
        nib.save(volume, file)
    config = nested_config()
    config["train"]["load"] = [*LOAD, {"_target_": "Spacingd", "keys": BOTH, "pixdim": [2] * 3, "mode": "nearest"}]
    assert_scores_as_validated(api.train(write_bundle(tmp_path / "b", config), data=data, epochs=3))


def test_a_difference_is_put_down_to_the_grid_only_where_that_was_measured(scans, tmp_path):
    config = nested_config()
    config["validate"]["evaluator"]["key_val_metric"]["val_mean_dice"] = {
        **config["validate"]["evaluator"]["key_val_metric"]["val_mean_dice"],
        "include_background": True,
    }
    config["train"]["load"] = [*LOAD, {"_target_": "BorderPadd", "keys": BOTH, "spatial_border": 0}]
    run = api.train(
        write_bundle(tmp_path / "b", config), data=relabel(scans, tmp_path / "d", values={9: 1}, affine=OBLIQUE)
    )
    scores = api.evaluate(run).scores
    assert scores["notes"] == [scores["versus_training"]]
    assert scores["notes"][0].endswith(f"It counts the background. Without that, it is {scores['mean']['dice']:.4f}.")
    assert "counts the background" not in run.report.with_suffix(".md").read_text()
