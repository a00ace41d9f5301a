"""`--ignore-label` and `--regions`, from the check to an export."""

import json
import shutil

import nibabel as nib
import numpy as np
import pytest
from monai.bundle import ConfigParser
from support import BOTH, LOAD, bt, last_weights, nested_config, rows, write_bundle
from tuned import OBLIQUE, own_inference, relabel, resampling_config, voxels, write_pictures

from bundle_trainer import api
from bundle_trainer.data.labels import IGNORED
from bundle_trainer.errors import InputError
from bundle_trainer.model import stored_model

REGIONS = "whole=1+9,rim=9"
CROP = {"_target_": "RandCropByPosNegLabeld", "keys": BOTH, "label_key": "label", "spatial_size": [8] * 3, "neg": 0}
SCRIPTS = """
from monai.transforms import MapTransform


class Mirror(MapTransform):
    def __call__(self, case):
        return {**case, **{key: case[key].flip(1) for key in self.keys}}


def mirror(case):
    return Mirror(["image", "label"])(case)


def tidy(case):
    return {**case, "image": case["image"] * 2, "label": (case["label"] > 0).float()}
"""


def with_gap(source, folder, value=255, affine=None):
    """Copy the cases, with `value` in a slab of each mask that cuts through its box."""
    shutil.copytree(source.parent, folder)
    for file in folder.glob("*.nii.gz"):
        scan = nib.load(file)
        array = np.asarray(scan.dataobj).astype(np.int16 if "label" in file.name else np.float32)
        if "label" in file.name:
            array[:, :, 6:9] = value
        nib.save(nib.Nifti1Image(array, scan.affine if affine is None else affine), file)
    return folder / source.name


def as_nnunet(source, folder, **description):
    for name in ("imagesTr", "labelsTr"):
        (folder / name).mkdir(parents=True)
    for number, case in enumerate(json.loads(source.read_text())["training"]):
        shutil.copy(source.parent / case["image"], folder / "imagesTr" / f"c{number}_0000.nii.gz")
        shutil.copy(source.parent / case["label"], folder / "labelsTr" / f"c{number}.nii.gz")
    (folder / "dataset.json").write_text(json.dumps({"channel_names": {"0": "MR"}, **description}))
    return folder


def dice(found, true):
    return 2 * (found & true).sum() / (found.sum() + true.sum())


def predicted(run, case):
    return voxels(api.predict(run, case.fields["image"], out="out", overwrite=True).files[0])


def training_samples(planned, count):
    transform = ConfigParser(planned.config).get_parsed_content("train#preprocessing").set_random_state(0)
    samples = [transform(dict(planned.split.train[0].fields)) for _ in range(count)]
    return [sample[0] if isinstance(sample, list) else sample for sample in samples]


@pytest.mark.long
def test_an_ignored_label_counts_in_no_score_from_validation_to_the_export(nested, scans, tmp_path, heard):
    data = with_gap(scans, tmp_path / "d")
    assert "--ignore-label 255" in api.check(nested, data=data).errors[0].message
    run = api.train(nested, data=data, ignore_label=255, classes="auto", epochs=6)
    assert stored_model(run).values == (0, 1)
    assert stored_model(run).proof.faults == ()
    scores = api.evaluate(run).scores
    assert 0.5 < scores["mean"]["dice"] == pytest.approx(run.record.best.value, abs=1e-5)
    assert scores["bundle_metrics"]["val_mean_dice"] == pytest.approx(run.record.best.value, abs=1e-5)
    assert scores["mean"]["loss"] > 0
    assert run.scores("validation.json")["mean"]["dice"] == pytest.approx(run.record.best.value, abs=1e-5)
    mask, truth = predicted(run, run.split.val[0]), voxels(run.split.val[0].fields["label"])
    assert mask[truth == 255].any()  # The boxes go on through the gap, which nothing has punished.
    (own,) = scores["cases"][0]["dice"].values()
    assert own == pytest.approx(dice((mask == 1) & (truth != 255), truth == 1))

    export = api.export(run, tmp_path / "export", on_event=heard)
    assert [event.values["trial"]["outcome"] for event in heard if "trial" in event.values] == ["agrees"]
    assert "cannot ignore a label under stock MONAI" in heard.text
    assert "label 255 were left out" in (export / "docs" / "README.md").read_text()
    assert not any("bundle_trainer" in file.read_text() for file in export.glob("configs/[!m]*"))


def test_training_is_that_on_the_rest_of_the_image(scans, tmp_path):
    """A network that sees one voxel at a time cannot tell a gap in the label from a part that is cut off."""
    config = nested_config() | {"network_def": {"_target_": "torch.nn.Conv3d", "in_channels": 1, "out_channels": 2}}
    config["network_def"]["kernel_size"] = 1
    config["train"]["augment"] = []
    data = shutil.copytree(scans.parent, tmp_path / "gap") / scans.name
    cut = shutil.copytree(scans.parent, tmp_path / "cut") / scans.name
    for file in scans.parent.glob("*.nii.gz"):
        array = voxels(file).copy()
        nib.save(nib.Nifti1Image(array[:, :, :8], np.eye(4)), cut.parent / file.name)
        array[:, :, 8:] = 7 if "label" in file.name else 100
        nib.save(nib.Nifti1Image(array, np.eye(4)), data.parent / file.name)
    bundle = write_bundle(tmp_path / "b", config)
    ignoring, plain = api.train(bundle, data=data, label_map="7=-1", ignore_label=-1), api.train(bundle, data=cut)
    for one, other in zip(rows(ignoring.folder), rows(plain.folder), strict=True):
        assert one == pytest.approx(other, abs=1e-4)


def test_a_label_that_gets_its_channels_from_a_conversion_can_be_ignored(scans, tmp_path):
    config = nested_config()
    convert = {"_target_": "Lambdad", "keys": "label", "func": "$lambda x: (x[None] > 0).float()"}
    config["train"]["load"] = [LOAD[0], {"_target_": "EnsureChannelFirstd", "keys": "image"}, convert]
    data = with_gap(relabel(scans, tmp_path / "r"), tmp_path / "d")
    run = api.train(write_bundle(tmp_path / "b", config), data=data, ignore_label=255, epochs=3)
    assert (stored_model(run).evidence.labels, stored_model(run).proof.faults) == ({0: (0,), 1: (1,), 9: (1,)}, ())
    assert 0.1 < run.record.best.value == pytest.approx(api.evaluate(run).scores["mean"]["dice"], abs=1e-5)
    with pytest.raises(InputError, match="is to be ignored, but the model has learnt it"):
        api.evaluate(run, ignore_label=1)


@pytest.mark.parametrize("mode", ["nearest", "bilinear"])
def test_the_ignored_voxels_move_with_the_label_and_draw_no_crop(scans, tmp_path, mode):
    config = resampling_config()
    turn = {"_target_": "RandAffined", "keys": BOTH, "prob": 1, "rotate_range": 1, "mode": ["bilinear", mode]}
    mirror = {"_target_": "RandFlipd", "keys": BOTH, "prob": 0.5}
    config["train"]["load"] = config["train"]["load"][:-1]
    config["train"]["augment"] = [CROP | {"spatial_size": [1, 1, 1]}]
    data = with_gap(scans, tmp_path / "d", affine=OBLIQUE)
    for file in data.parent.glob("*_image.nii.gz"):  # The image shows where the gap is.
        gap = voxels(str(file).replace("_image", "_label")) == 255
        nib.save(nib.Nifti1Image(gap.astype(np.float32), OBLIQUE), file)
    options = {"data": data, "ignore_label": 255, "check": False}
    centres = training_samples(api.plan(write_bundle(tmp_path / "a", config), **options), 30)
    assert {float(sample["label"]) for sample in centres} == {1}
    config["train"]["augment"] = [CROP | {"spatial_size": [8, 8, 24]}, turn, mirror]
    for sample in training_samples(api.plan(write_bundle(tmp_path / "b", config), **options), 5):
        assert sample["label"].max() <= 1 + 1e-5
        assert (sample[IGNORED][sample["image"] > 0.9] > 0).all()
        assert (sample[IGNORED][sample["image"] < 1e-6] < 0.01).all()
        assert (sample["image"] > 0.9).any()


@pytest.mark.parametrize(
    ("step", "refusal"),
    [
        ({"_target_": "scripts.Mirror", "keys": BOTH}, None),
        ("$scripts.tidy", None),
        ("$scripts.mirror", "mirror moves"),
    ],
)
def test_a_bundles_own_transform_is_tried(scans, tmp_path, step, refusal):
    config = nested_config()
    config["train"]["augment"] = [step]
    bundle, data = write_bundle(tmp_path / "b", config, scripts=SCRIPTS), with_gap(scans, tmp_path / "d")
    if refusal:
        with pytest.raises(InputError, match=refusal):
            api.prepare(bundle, data=data, ignore_label=255)
    else:
        assert api.prepare(bundle, data=data, ignore_label=255).status == "planned"


HAUSDORFF = {"_target_": "HausdorffDTLoss", "softmax": True, "to_onehot_y": True}


@pytest.mark.parametrize(
    ("options", "refusal"),
    [
        ({"ignore_label": 9, "set": {"loss": HAUSDORFF}}, "HausdorffDTLoss cannot leave out the ignored label"),
        ({"ignore_label": 9, "boundary_loss": 0.5}, "Drop --boundary-loss"),
        ({"ignore_label": 1, "label_map": "9=0"}, "has a class for it. Pass --classes auto"),
        ({"ignore_label": 0, "label_map": "9=1"}, "0 is the background"),
        ({"ignore_label": 9, "label_map": "9=1"}, "changes 9 before --ignore-label"),
        ({"ignore_label": 9, "regions": REGIONS}, "cannot be part of the regions"),
        ({"regions": REGIONS, "set": {"loss": {"_target_": "torch.nn.CrossEntropyLoss"}}}, "lowers one output"),
        ({"regions": REGIONS, "set": {"loss": "$monai.losses.DiceLoss(softmax=True)"}}, "cannot learn overlapping"),
        ({"regions": REGIONS, "set": {"loss": {"_target_": "DiceLoss"}}}, "Regions need a sigmoid"),
        ({"regions": REGIONS, "classes": 3}, "both choose the classes"),
        ({"regions": "whole=1,2"}, "as in whole=1"),
        ({"regions": "a=0+1"}, "leave out 0"),
        ({"regions": "a=1+9:1,b=9"}, "every region or to none"),
    ],
)
def test_what_cannot_work_is_refused_before_a_run_is_written(nested, scans, tmp_path, options, refusal):
    with pytest.raises(InputError, match=refusal):
        api.prepare(nested, data=relabel(scans, tmp_path / "d"), out="run", **options)
    assert not (tmp_path / "run").exists()


@pytest.mark.long
def test_regions_make_a_bundle_of_exclusive_classes_learn_overlapping_ones(nested, scans, tmp_path, heard):
    own_inference(nested, overlap=0.25)
    data = relabel(scans, tmp_path / "d", values={1: 40}, names={"40": "box", "9": "rim"})
    run = api.train(nested, data=data, regions=REGIONS, label_map="40=1", epochs=15)
    assert (stored_model(run).classes, stored_model(run).proof.faults) == (("whole", "rim"), ())
    scores = api.evaluate(run).scores
    assert 0.7 < scores["mean"]["dice"] == pytest.approx(run.record.best.value, abs=1e-5)
    mask, truth = predicted(run, run.split.val[0]), voxels(run.split.val[0].fields["label"])
    assert set(np.unique(mask)) == {0, 9, 40}
    assert scores["cases"][0]["dice"]["rim"] == pytest.approx(dice(mask == 9, truth == 9))
    assert dice(mask > 0, truth > 0) > 0.7

    export = api.export(run, tmp_path / "export", on_event=heard)
    assert [event.values["trial"]["outcome"] for event in heard if "trial" in event.values] == ["agrees"]
    assert not any("bundle_trainer" in file.read_text() for file in export.glob("configs/[!m]*"))
    assert (predicted(export, run.split.val[0]) == mask).all()
    again = {row["case"]: row["dice"] for row in api.evaluate(export, data=data).scores["cases"]}
    assert again[scores["cases"][0]["case"]] == pytest.approx(scores["cases"][0]["dice"])
    tuned = api.train(export, data=data, epochs=1)
    assert set(np.unique(predicted(tuned, run.split.val[0]))) == {0, 9, 40}


def test_evaluate_tells_what_the_written_mask_scores_and_of_values_in_no_region(nested, scans, tmp_path):
    data = relabel(scans, tmp_path / "d")
    run = api.train(nested, data=data, regions=REGIONS, max_iterations=1)
    pairs = [(predicted(run, case), voxels(case.fields["label"])) for case in run.split.val]
    written = np.mean([[dice(mask > 0, truth > 0), dice(mask == 9, truth == 9)] for mask, truth in pairs])
    assert f"the files of `bt predict` have a Dice of {written:.4f}" in str(api.evaluate(run).scores["notes"])
    scores = api.evaluate(run, data=with_gap(data, tmp_path / "g")).scores
    assert "No region holds 255" in str(scores["warnings"])


@pytest.mark.parametrize("regions", ["box=1,rim=9", "box=1"])
def test_crops_find_the_first_region_too(scans, tmp_path, regions):
    config = nested_config()
    config["train"]["load"] = [*LOAD, {"_target_": "AsDiscreted", "keys": "label", "to_onehot": 2}]
    config["train"]["augment"] = [CROP | {"spatial_size": [1, 1, 1]}]
    planned = api.plan(write_bundle(tmp_path / "b", config), data=relabel(scans, tmp_path / "d"), regions=regions)
    centres = {tuple(sample["label"].flatten().tolist()) for sample in training_samples(planned, 30)}
    assert centres == ({(1, 0), (0, 1)} if "rim" in regions else {(1,)})
    assert any("No region holds 9" in each.message for each in planned.split.findings) == ("rim" not in regions)


@pytest.mark.long
def test_nnunets_ignore_and_regions_go_through_folds_resume_and_ranks(nested, scans, tmp_path):
    labels = {"background": 0, "whole": [1, 9], "rim": 9, "ignore": 10}
    source = with_gap(relabel(scans, tmp_path / "r"), tmp_path / "g", value=10)
    data = as_nnunet(source, tmp_path / "n", labels=labels, regions_class_order=[5, 2])
    assert not api.check(data=data).findings
    folds = api.cross_validate(nested, data=data, folds=2, epochs=2, out="folds")
    whole = folds.runs[0]
    assert (whole.record.settings.ignore_label, whole.record.settings.regions) == (10, "whole=1+9:5,rim=9:2")
    assert list(api.evaluate(folds).scores["classes"]) == ["whole", "rim"]
    assert {5} <= set(np.unique(predicted(whole, whole.split.val[0]))) <= {0, 2, 5}

    broken = api.train(nested, data=data, folds=2, fold=0, epochs=2, max_iterations=4)
    api.resume(broken, epochs=2)
    assert last_weights(broken.folder) == last_weights(whole.folder)

    bt("train", nested, "--data", data, "--epochs", 1, "--device", "cpu", "--procs", 2, "--out", "ranks")
    best = json.loads((tmp_path / "ranks" / "run.json").read_text())["best"]["value"]
    assert api.evaluate("ranks").scores["mean"]["dice"] == pytest.approx(best, abs=1e-5)


def test_nnunets_ignore_is_no_class_unless_it_is_mapped_to_one(nested, scans, tmp_path):
    labels = {"background": 0, "box": 1, "ignore": 2}
    data = as_nnunet(with_gap(scans, tmp_path / "g", value=2), tmp_path / "n", labels=labels)
    assert api.plan(nested, data=data, classes="auto").model.classes == ("background", "box")
    assert api.plan(nested, data=data, label_map="2=0").record.settings.ignore_label is None
    assert api.plan(nested, data=data, label_map="2=7").record.settings.ignore_label == 7
    with pytest.raises(InputError, match="To ignore both, pass --label-map 2=255"):
        api.plan(nested, data=data, ignore_label=255)
    assert api.plan(nested, data=data, ignore_label=255, label_map="2=255").record.settings.ignore_label == 255


def test_a_patients_slices_are_scored_without_the_ignored_pixels(scans, tmp_path):
    source, cases = with_gap(scans, tmp_path / "g"), []
    for number, case in enumerate(json.loads(source.read_text())["training"][:5]):
        for place in range(3, 7):
            cases.append({key: f"p{number}_{place}_{key}.nii" for key in BOTH} | {"patient": f"p{number}"})
            for key in BOTH:
                plane = voxels(source.parent / case[key])[place].repeat(3, 0).repeat(3, 1)[:32, :32]
                nib.save(nib.Nifti1Image(plane, np.eye(4)), tmp_path / cases[-1][key])
    (tmp_path / "slices.json").write_text(json.dumps(cases))
    options = {"set": {"image_size": [32, 32]}, "group_by": "patient", "workers": 0}
    run = api.train(api.new("seg2d", "b"), data="slices.json", ignore_label=255, epochs=8, **options)
    masks = np.stack([predicted(run, case) for case in run.split.val])
    truths = np.stack([voxels(case.fields["label"]) for case in run.split.val])
    assert masks[truths == 255].any()
    expected = pytest.approx(dice((masks == 1) & (truths != 255), truths == 1), abs=1e-5)
    assert run.record.best.value == expected
    assert run.scores("validation.json")["mean"]["dice"] == expected
    assert api.evaluate(run).scores["mean"]["dice"] == expected


@pytest.mark.parametrize("suffix", ["csv", "json"])
def test_a_lists_classes_may_be_floats_and_minus_one_is_mapped_or_ignored(tmp_path, suffix, forked):
    files = sorted(write_pictures(tmp_path / "p").rglob("*.png"))
    cases = [{"image": str(file), "label": float(number // 10 - 1)} for number, file in enumerate(files)]
    table = "\n".join(["image,label", *(f"{case['image']},{case['label']}" for case in cases)])
    data, bundle = tmp_path / f"cases.{suffix}", api.new("classify2d", "b")
    data.write_text(table if suffix == "csv" else json.dumps(cases))
    assert "--ignore-label -1" in api.check(data=data).errors[0].message
    mapped = api.plan(bundle, data=data, classes="auto", label_map="-1=1").split.profile.classes
    assert [(share.value, share.cases) for share in mapped] == [(0, 10), (1, 20)]
    options = ["--classes", "auto", "--epochs", 1, "--workers", 0, "--out", "run"]
    assert "10 of 30 cases" in forked("train", bundle, "--data", data, "--ignore-label", -1, *options, code=0).stderr
    scores = api.evaluate("run", data=data).scores
    assert (len(scores["cases"]), len(scores["classes"])) == (20, 2)
