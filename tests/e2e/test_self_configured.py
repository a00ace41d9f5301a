"""`bt train` without a bundle, `bt new auto` and `--adapt`."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
import torch
import yaml
from PIL import Image
from scan_files import save
from support import BOTH, last_weights, nested_config, record, write_bundle
from torch.backends import cudnn

from bundle_trainer import api
from bundle_trainer.errors import InputError
from bundle_trainer.model import stored_model

STEPS = {"epochs": 2, "set": {"steps_per_epoch": 30}}


def write_cohort(root, spacing=(1.0, 1.0, 1.0), shape=(24, 20, 16), values=(1, 2), count=6, base=100.0, channels=1):
    """Two boxes, each of its own brightness. Every other scan is stored from right to left."""
    random, cases = np.random.default_rng(0), []
    for number in range(count):
        mask = np.zeros(shape, np.int16)
        mask[3 + number % 3 : 10, 4:14, 1:-2], mask[13:21, 6 + number % 2 : 16, 2:-1] = 1, 2
        image = base + 300 * mask + random.normal(0, 20, (channels, *shape))
        label, step = np.array([0, *values], np.int16)[mask], -1 if number % 2 else 1
        affine = np.diag([step * spacing[0], *spacing[1:], 1])
        cases.append({"image": f"imagesTr/c{number}.nii.gz", "label": f"labelsTr/c{number}.nii.gz"})
        voxels = np.moveaxis(image, 0, -1) if channels > 1 else image[0]
        save(Path(root, cases[-1]["image"]), voxels[::step].astype(np.float32), affine)
        save(Path(root, cases[-1]["label"]), label[::step], affine)
    Path(root, "dataset.json").write_text(json.dumps({"training": cases}))
    return Path(root).absolute()


def planned(bundle):
    return yaml.safe_load(Path(bundle, "configs", "train.yaml").read_text())


def voxels(path):
    return np.asanyarray(nib.load(path).dataobj)


def agreement(predicted, truth):
    return np.mean(voxels(predicted) == voxels(truth))


def stock(bundle, config, *options):
    command = [sys.executable, "-m", "monai.bundle", "run", "--config_file", config, *map(str, options)]
    done = subprocess.run(command, cwd=bundle, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.long
def test_thick_slices_train_in_2d_and_come_back_as_volumes_of_the_users_values(forked):
    scans = write_cohort("scans", spacing=(1.0, 1.0, 8.0), shape=(24, 20, 6), values=(7, 300))
    done = forked("train", "--data", scans, "--epochs", 2, "--set", "steps_per_epoch=30", "--out", "run", code=0)
    assert "2D U-Net" in done.output and " steps of Muon, about " in done.output
    assert "Each is one slice (2D)" in Path("run/report.html").read_text()
    assert "Prediction agrees with validation" in done.output and "Warning" not in done.output
    assert "# Patches: " in Path("run/auto/configs/train.yaml").read_text()
    assert api.evaluate("run").scores["mean"]["dice"] == pytest.approx(record("run")["best"]["value"], abs=0.01)
    forked("predict", "run", scans / "imagesTr" / "c1.nii.gz", "--out", "masks", code=0)
    assert agreement(next(Path("masks").glob("*.nii.gz")), scans / "labelsTr" / "c1.nii.gz") > 0.97
    assert '"agrees"' in forked("export", "run", "shipped", "--json", code=0).output


@pytest.mark.long
def test_stock_monai_trains_the_written_bundle_and_predicts_with_a_value_changed_in_one_place():
    scans = write_cohort("scans", values=(7, 9), base=-100.0)
    bundle = api.new("auto", "b", data=scans)
    assert "window" in planned(bundle) and "bundle_trainer." not in str(planned(bundle))
    config = bundle / "configs" / "train.yaml"
    config.write_text(config.read_text().replace("widths: [16,", "widths: [8,"))
    stock(
        bundle, "configs/train.yaml", "--dataset_dir", scans, "--epochs", 2, "--steps_per_epoch", 40, "--num_workers", 0
    )
    stock(bundle, "configs/inference.yaml", "--dataset_dir", scans / "imagesTr")
    assert agreement(bundle / "eval" / "c1_seg.nii.gz", scans / "labelsTr" / "c1.nii.gz") > 0.95


def test_a_moved_run_resumes_exactly_and_notices_an_edit_of_its_own_bundle(forked):
    options = ("--data", write_cohort("scans"), "--epochs", 2, "--set", "steps_per_epoch=3")
    forked("train", *options, "--out", "whole", code=0)
    forked("train", *options, "--max-iterations", 2, "--out", "cut", code=0)
    shutil.move("cut", "moved")
    forked("resume", "moved", "--max-iterations", 6, code=0)
    assert last_weights("moved") == last_weights("whole")
    with Path("moved/auto/scripts/network.py").open("a") as script:
        script.write("\n")
    assert "moved/auto/scripts/network.py has changed" in forked("resume", "moved", "--epochs", 3, code=2).output


def test_validation_cases_have_no_say_and_folds_share_one_recipe():
    scans = write_cohort("scans")
    alike, unlike = write_cohort("alike", base=50.0), write_cohort("unlike", (3.0, 3.0, 9.0), base=-500.0, count=9)
    assert planned(api.new("auto", "a", data=scans, val_data=alike)) == planned(
        api.new("auto", "b", data=scans, val_data=unlike)
    )
    folds = api.prepare_folds(data=[scans, unlike], folds=3, out="cv")
    assert len({(run.folder / "auto" / "configs" / "train.yaml").read_text() for run in folds.runs}) == 1


def test_regions_with_an_ignored_label_and_two_kinds_of_channel(heard):
    scans = write_cohort("scans", channels=2)
    for image in scans.glob("imagesTr/*"):
        label = scans / "labelsTr" / image.name
        both, mask, affine = voxels(image), voxels(label), nib.load(image).affine
        both[..., 0] -= 600
        mask[:, :, 8] = 255
        save(image, both, affine), save(label, mask, affine)
    run = api.train(data=scans, regions="whole=1+2,core=2", ignore_label=255, on_event=heard, **STEPS)
    assert len(planned(run.record.bundle)["channel_rules"]) == 2 and "Prediction agrees" in heard.text
    assert run.record.best.value > 0.8
    assert api.evaluate(run.folder).scores["mean"]["dice"] == pytest.approx(run.record.best.value, abs=0.01)


def test_colour_pictures_of_many_sizes_with_masks_of_255():
    for number, side in enumerate([400, 500, 420, 700, 450, 480]):
        mask = np.zeros((side, side + 40), np.uint8)
        mask[side // 5 + number : -side // 5, side // 6 : -side // 4] = 255
        for folder, picture in (("images", np.stack([mask, mask // 3, 90 + 0 * mask], -1)), ("masks", mask)):
            Path("pictures", folder).mkdir(parents=True, exist_ok=True)
            Image.fromarray(picture).save(f"pictures/{folder}/p{number}.png")
    run = api.train(data="pictures", epochs=1, lr=0.02, batch_size=4, set={"steps_per_epoch": 120})
    assert planned(run.record.bundle)["longest_side"] < 200 and planned(run.record.bundle)["in_channels"] == 3
    assert api.evaluate(run.folder).scores["mean"]["dice"] > 0.9


def test_a_run_on_slices_with_neighbours_is_fine_tuned_to_other_classes_without_a_warning(heard):
    first = api.new("auto", "b", data=write_cohort("scans", spacing=(1.0, 1.0, 3.5), shape=(24, 20, 6)))
    assert planned(first)["neighbours"] == 1
    other = write_cohort("other", spacing=(1.0, 1.0, 3.5), shape=(24, 20, 6), values=(4, 4))
    run = api.train(first, data=other, classes="auto", set={"spacing": [5, 5, 3.5], "steps_per_epoch": 2}, epochs=1)
    assert stored_model(run).values == (0, 4)
    api.plan(first, data=other, classes="auto", set={"spacing": [5, 5, 3.5]}, on_event=heard)
    assert "resamples to" not in heard.text


def test_mirroring_ends_when_a_planned_bundle_gets_new_classes(heard):
    bundle, scans = api.new("auto", "b", data=write_cohort("one", values=(1, 1))), write_cohort("two")
    assert planned(bundle)["mirror_axes"] == [0]
    assert api.plan(bundle, data=scans, classes="left,right", on_event=heard).config["mirror_axes"] == []
    assert "--set 'mirror_axes=[0]'" in heard.text
    assert api.plan(bundle, data=scans, classes="left,right", set={"mirror_axes": [0]}).config["mirror_axes"] == [0]


def test_class_names_stay_text():
    scans = write_cohort("scans")
    names = {"0": "background", "1": "$1/0\nepochs: 0", "2": "@é #{{x}}\u2028a: b"}
    listing = json.loads((scans / "dataset.json").read_text())
    (scans / "dataset.json").write_text(json.dumps(listing | {"labels": names}))
    run = api.prepare(data=scans)
    assert "a" not in planned(run.record.bundle) and run.record.epochs > 0
    assert stored_model(run).classes[1].strip().startswith("$1/0")


def test_a_dry_run_writes_nothing_and_a_plan_for_another_gpu_says_that_it_is_untried(forked):
    scans = write_cohort("scans")
    assert "3D U-Net" in forked("train", "--data", scans, "--dry-run", code=0).output
    assert not Path("runs").exists()
    done = forked("new", "auto", "b", "--data", scans, "--gpu-memory", "24G", "--time-limit", "8h", code=0)
    assert "no step has been tried" in done.output and planned("b")["widths"][0] == 32


@pytest.mark.parametrize(
    ("options", "remedy"),
    [
        ({"data": ()}, "--data PATH"),
        ({"config": "a.yaml"}, "drop --config"),
        ({"task": "classification"}, "masks, not classes"),
        ({"val_split": "bundle"}, "give a share"),
        ({"slurm": True, "gpus": "0"}, "--gpu-memory 24G"),
        ({"gpu_memory": "24"}, "with its unit"),
    ],
)
def test_what_needs_a_bundle_is_refused_without_one(scans, options, remedy):
    with pytest.raises(InputError, match=remedy):
        api.prepare(**{"data": scans} | options)
    assert not Path("runs").exists()


def test_a_folder_for_each_class_gets_a_classifier():
    for number in range(6):
        Path("pictures", "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.full((8, 8), number, np.uint8)).save(f"pictures/{'ab'[number % 2]}/{number}.png")
    described = api.inspect(api.new("auto", "b", data="pictures"))
    assert "classification" in str(described) and planned("b")["num_outputs"] == 2


@pytest.fixture
def for_ct(tmp_path):
    config = nested_config()
    window = {"a_min": -57, "a_max": 164, "b_min": 0, "b_max": 1, "clip": True}
    config["fixed"] = [
        {"_target_": "LoadImaged", "keys": BOTH, "ensure_channel_first": True},
        {"_target_": "Spacingd", "keys": BOTH, "pixdim": [6, 6, 6], "mode": ["bilinear", "nearest"]},
        {"_target_": "ScaleIntensityRanged", "keys": "image", **window},
    ]
    config["crop"] = [{"_target_": "RandSpatialCropd", "keys": BOTH, "roi_size": [32, 32, 32]}]
    for side, steps in (("train", "$@fixed + @crop"), ("validate", "@fixed")):
        config[side]["dataset"]["transform"] = {"_target_": "Compose", "transforms": steps}
    return write_bundle(tmp_path / "for_ct", config)


def test_warnings_name_the_ids_that_adapt_then_sets(for_ct, heard):
    scans = write_cohort("scans", base=1000.0, values=(1, 1))
    api.plan(for_ct, data=scans, on_event=heard)
    assert all(f"--set '{id}=" in heard.text for id in ("fixed#2#a_min", "fixed#1#pixdim", "crop#0#roi_size"))
    heard.clear()
    run = api.train(for_ct, data=scans, adapt=True, on_event=heard)
    assert not [event.text for event in heard if event.kind == "warning"] and "Prediction agrees" in heard.text
    edits = run.record.settings.set
    assert edits["fixed#1#pixdim"] == [1, 1, 1] and edits["crop#0#roi_size"] == [24, 20, 16]
    assert "Percentiles" in str(stored_model(run).inference.config) and "--set 'fixed#1#pixdim=" in heard.text


def test_adapt_moves_the_window_of_ct_and_leaves_what_the_user_has_set(for_ct):
    scans = write_cohort("scans", base=-100.0, values=(1, 1))
    edits = api.plan(for_ct, data=scans, adapt=True, set={"fixed#1#pixdim": [2, 2, 2]}).record.settings.set
    assert 50 < edits["fixed#2#a_min"] < 200 and edits["fixed#1#pixdim"] == [2, 2, 2]
    assert edits["crop#0#roi_size"] == [12, 10, 8]


def test_a_time_limit_is_not_filled_beyond_the_useful_samples_until_the_run_is_extended(heard):
    few = {"steps_per_epoch": 2, "useful_samples": 18}
    run = api.train(data=write_cohort("scans"), time_limit="1h", batch_size=3, set=few, on_event=heard)
    assert (run.record.epochs, run.record.epochs_done, run.record.stopped_by) == (3, 3, None)
    assert run.metrics[-1]["lr"] < run.metrics[-2]["lr"] and "no effect" not in heard.text
    assert all(event.values["seconds_left"] < 1800 for event in heard if event.kind == "epoch")
    assert api.resume(run.folder, time_limit="1h", max_iterations=12).record.epochs_done == 6
    assert "useful_samples" not in planned(api.export(run, "shipped", check=False))
    with pytest.raises(InputError, match="useful_samples cannot be '10k'"):
        api.plan(run.record.bundle, data="scans", time_limit="1h", set={"useful_samples": "10k"})


def test_a_planned_bundle_caches_bytes_for_labels_and_lets_cudnn_tune_unless_it_is_to_be_deterministic():
    scans, seen = write_cohort("scans", spacing=(1.0, 1.0, 8.0), shape=(24, 20, 6)), set()

    class Looks:
        def on_batch_end(self, loop):
            seen.add((cudnn.benchmark, cudnn.deterministic, loop.trainer.data_loader.dataset[0]["label"].dtype))

    options = {"data": scans, "epochs": 2, "set": {"steps_per_epoch": 1}, "callback": [Looks()]}
    before = cudnn.benchmark
    api.train(**options)
    assert seen == {(True, False, torch.uint8)} and cudnn.benchmark == before
    seen.clear()
    api.train(**options, deterministic=True)
    assert seen == {(False, True, torch.uint8)}


@pytest.mark.long
def test_a_resnet_from_imagenet_becomes_the_encoder_up_to_the_export(heard):
    from monai.networks import nets

    resnet = nets.ResNet("basic", [1] * 4, [64, 128, 256, 512], 2, conv1_t_stride=2, bias_downsample=False)
    torch.save(resnet.state_dict(), "imagenet.pt")
    scans = write_cohort("scans", spacing=(1.0, 1.0, 2.0))
    run = api.train(data=scans, weights="imagenet.pt", epochs=2, set={"steps_per_epoch": 40}, on_event=heard)
    assert run.record.weights.loaded == len(resnet.state_dict()) - 2 and "the whole encoder" in heard.text
    assert api.evaluate(run.folder).scores["mean"]["dice"] > 0.8
    api.export(run.folder, "shipped", onnx=True)
    assert Path("shipped/predict.py").is_file()
