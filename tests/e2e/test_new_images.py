"""New images reach a model with their channels in its order, and with a warning if they are unlike its own."""

import json
import shutil
from pathlib import Path

import nibabel as nib
import numpy as np
import pydicom
import pytest
from dicom_files import save_slices
from scan_files import phantom
from support import nested_config, write_bundle
from whole_image_files import save_rows

import bundle_trainer
from bundle_trainer import api
from bundle_trainer.errors import InputError
from bundle_trainer.model import stored_model

CHOSEN = {"images": ["t2", "flair"], "channels": 2}


def voxels(path):
    return np.asarray(nib.load(path).dataobj)


def save(path, array, spacing=1):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    nib.save(nib.Nifti1Image(array, np.diag([spacing] * 3 + [1])), path)


@pytest.fixture(scope="module")
def patients(tmp_path_factory, scans):
    """A folder for each patient. The box is bright in t2 and dark in flair, so the order of the two matters."""
    root = tmp_path_factory.mktemp("patients")
    for number in range(6):
        image, label = (voxels(scans.parent / f"case{number}_{key}.nii.gz") for key in ("image", "label"))
        for name, array in {"t2": image, "flair": -image, "seg": label}.items():
            save(root / f"smith{number}" / f"{name}.nii.gz", array)
    return root


@pytest.fixture(scope="module")
def two_channels(tmp_path_factory, patients):
    home = tmp_path_factory.mktemp("two_channels")
    rows = [",".join(f"{folder}/{name}.nii.gz" for name in ("flair", "t2", "seg")) for folder in patients.iterdir()]
    (home / "cases.csv").write_text("\n".join(["flair,t2,label", *rows]))
    bundle = write_bundle(home / "bundle", nested_config())
    return api.train(bundle, data=home / "cases.csv", epochs=10, out=home / "run", **CHOSEN)


def as_format_1(run):
    folder = shutil.copytree(run.folder, Path("old").absolute())
    (folder / "model.json").unlink()
    (folder / "run.json").write_text(json.dumps(run.read("run.json") | {"format": 1}))
    return folder


def as_inference_bundle(run):
    (api.export(run, "shipped", check=False) / "configs" / "train.json").unlink()
    return "shipped"


@pytest.mark.parametrize(
    "form", [lambda run: run, as_format_1, lambda run: api.export(run, "b", check=False), as_inference_bundle]
)
def test_a_model_gets_its_channels_in_the_order_of_training(two_channels, patients, form):
    target = form(two_channels)
    scores = api.evaluate(target, data=patients, out="scores").scores
    assert scores["mean"]["dice"] > 0.7
    assert scores["warnings"] == scores["trained_on"]
    result = api.predict(target, patients / "smith0", out="masks")
    assert (result.done, result.warnings) == (["smith0"], [])
    found, true = voxels(result.files[0]), voxels(patients / "smith0" / "seg.nii.gz")
    assert 2 * (found * true).sum() / (found.sum() + true.sum()) == pytest.approx(scores["cases"][0]["dice"]["box"])
    with pytest.raises(InputError, match=r"no flair. The model takes 2 channels \(t2, flair\)"):
        api.predict(target, patients / "smith0" / "t2.nii.gz", out="masks")


def test_another_order_is_obeyed_only_by_force(two_channels, patients):
    with pytest.raises(InputError, match="By name it has flair, t2"):
        api.evaluate(two_channels, data=patients, images=["flair", "t2"], out="scores")
    scores = api.evaluate(two_channels, data=patients, images=["flair", "t2"], out="scores", force=True).scores
    assert scores["mean"]["dice"] < 0.3
    assert "By name it has flair, t2, but the model takes t2, flair" in scores["warnings"][0]


def test_folds_know_their_channels(nested, patients):
    folds = api.cross_validate(nested, data=patients, folds=2, epochs=1, **CHOSEN)
    by_name, as_told = (
        api.predict(folds, patients / "smith0", out=f"m{len(told)}", modalities=told) for told in ([], CHOSEN["images"])
    )
    np.testing.assert_array_equal(voxels(by_name.files[0]), voxels(as_told.files[0]))


def test_an_export_names_its_channels_and_training_in_another_order_is_warned_of(two_channels, patients, heard):
    metadata = (api.export(two_channels, "b", check=False) / "configs" / "metadata.json").read_text()
    assert json.loads(metadata)["network_data_format"]["inputs"]["image"]["channel_def"] == {"0": "t2", "1": "flair"}
    assert "smith" not in metadata
    api.plan("b", data=patients, images=["flair", "t2"], on_event=heard)
    assert "channels are flair, t2, but the bundle's metadata has t2, flair" in heard.text


def test_an_export_is_fine_tuned_with_the_channels_in_its_own_order(two_channels, patients, heard):
    run = api.train(api.export(two_channels, "b", check=False), data=patients, epochs=1, on_event=heard)
    assert stored_model(run).channels == ("t2", "flair") and run.record.before > 0.6
    assert "put in the bundle's order" in heard.text and "flair, t2" not in heard.text


def test_the_cards_command_takes_a_tables_columns_in_the_exports_order(two_channels):
    bundle, table = api.export(two_channels, "b", check=False), two_channels.record.settings.data[0]
    assert "bt train . --images t2 --images flair --data CASES" in (bundle / "docs" / "README.md").read_text()
    run = api.train(bundle, data=table, epochs=1)
    assert stored_model(run).channels == ("t2", "flair") and run.record.before > 0.6
    Path("other.csv").write_text(table.read_text().replace("flair,t2", "first,second"))
    with pytest.raises(InputError, match="The bundle takes t2, flair, in this order"):
        api.plan(bundle, data="other.csv")


def test_an_image_of_other_channels_is_told_what_the_model_takes(two_channels, scans):
    wanted = "has 1 channel, but the model takes 2 channels (t2, flair)"
    assert wanted in api.predict(two_channels, scans.parent / "case0_image.nii.gz", out="m").failed["case0_image"]
    with pytest.raises(InputError) as refusal:
        api.evaluate(two_channels, data=scans, check=False)
    assert wanted in str(refusal.value)


def test_the_command_takes_images_and_prints_its_warnings(two_channels, patients, forked):
    for name, own in (("t2", "y"), ("flair", "x")):
        save(f"new/{own}.nii.gz", voxels(patients / "smith0" / f"{name}.nii.gz"), spacing=5)
    done = forked(
        "predict", two_channels.folder, "new", "--images", "y", "--images", "x", "--out", "m", "--json", code=0
    )
    document = json.loads(done.stdout)
    assert document["done"] == ["new"]
    assert "5×5×5 mm, but the training images' were 1×1×1 mm" in document["warnings"][0]


def test_unlike_images_are_warned_of_in_a_few_lines_and_read_once(nested, scans, heard, monkeypatch):
    run = api.train(nested, data=scans, max_iterations=1)
    image, label = (voxels(scans.parent / f"case0_{key}.nii.gz") for key in ("image", "label"))
    for number in range(12):
        save(f"new/images/{number}.nii.gz", image * 1000 + number)
        save(f"new/labels/{number}.nii.gz", label)
    scores = api.evaluate(run, data="new").scores
    monkeypatch.delattr("bundle_trainer.inference.predictor.read_modalities")
    result = api.predict(run, "new/images", out="m", on_event=heard)
    for warnings in (result.warnings, scores["warnings"]):
        assert len(warnings) == 4
        assert "but the training images' typically from" in warnings[0]
        assert warnings[-1].startswith("9 more cases have the same problem")
    assert heard.text.count("typically from") == 3
    assert "looks like a mask" in api.predict(run, "new/labels/0.nii.gz", out="masks").warnings[0]
    assert api.predict(run, scans.parent / "case1_image.nii.gz", out="like").warnings == []


def test_an_export_remembers_that_its_training_files_were_numbered_in_another_order(two_channels, patients):
    for folder in patients.iterdir():
        for name, place in {"flair": "imagesTr/{}_0000", "t2": "imagesTr/{}_0001", "seg": "labelsTr/{}"}.items():
            save(f"nn/{place.format(folder.name)}.nii.gz", voxels(folder / f"{name}.nii.gz"))
    described = {"channel_names": {"0": "flair", "1": "t2"}, "labels": {"background": 0, "box": 1}}
    Path("nn/dataset.json").write_text(json.dumps(described | {"file_ending": ".nii.gz"}))
    tuned = api.train(api.export(two_channels, "b", check=False), data="nn", epochs=1)
    export, bare = api.export(tuned, "again", check=False), shutil.copytree("nn/imagesTr", "bare")
    for model in (tuned, export):
        with pytest.raises(InputError, match="numbered in another order"):
            api.predict(model, bare, out="refused")
    unnamed = shutil.copytree("nn", "unnamed", ignore=shutil.ignore_patterns("*.json"))
    assert "trained on files with the numbers 0001, 0000" in api.check(export, data=unnamed).errors[0].message
    shutil.copy("nn/dataset.json", bare)
    mask = voxels(api.predict(export, bare, out="masks").files[0])
    assert mask.any() and np.array_equal(mask, voxels(api.predict(export, patients / "smith0", out="named").files[0]))


def test_the_masks_of_patients_with_several_channels_are_scored_as_a_folder(two_channels, patients):
    api.predict(two_channels, patients, out="masks")
    of_model, of_folder = (api.evaluate(each, data=patients).scores["mean"]["dice"] for each in (two_channels, "masks"))
    assert of_folder == pytest.approx(of_model)
    assert api.compare(two_channels, "masks", data=patients)["pairs"][0]["difference"] == 0


def test_numbered_channels_keep_their_order_through_an_export_or_are_asked_for(two_channels, patients):
    for folder in patients.iterdir():
        for name, ending in {"t2": "2", "flair": "1", "seg": "seg"}.items():
            save(f"d/{folder.name}_{ending}.nii.gz", voxels(folder / f"{name}.nii.gz"))
    export = api.export(two_channels, "b", check=False)
    with pytest.raises(InputError, match="These weights take t2, flair, but would be given flair, t2"):
        api.prepare(export, data=patients, images=["flair", "t2"], weights=export / "models/model.pt", out="no")

    def call_channels(*names):
        metadata = json.loads((file := export / "configs/metadata.json").read_text())
        metadata["network_data_format"]["inputs"]["image"]["channel_def"] = dict(enumerate(names))
        file.write_text(json.dumps(metadata))

    call_channels("2", "1")
    assert [file[-8] for file in api.prepare(export, data="d", out="tuned").split.train[0].fields["image"]] == [
        "2",
        "1",
    ]
    call_channels("0001", "0000")
    for number in (0, 1):
        save(f"card/new_000{number}.nii.gz", voxels(f"d/smith0_{number + 1}.nii.gz"))
    with pytest.raises(InputError, match="numbered in another order"):
        api.predict(export, "card", out="masks")
    with pytest.raises(InputError, match="trained on files with the numbers 0001, 0000"):
        api.prepare(export, data="d", out="no")


def test_a_dicom_picture_without_a_spacing_takes_that_of_its_table_and_never_1_mm():
    rows = []
    for number in range(10):
        image, _ = phantom(number, (16, 16, 2))
        save_slices(f"series{number}", image.astype("int16"), np.eye(4), PatientID=str(number))
        header = pydicom.dcmread(next(Path(f"series{number}").iterdir()))
        del header.PixelSpacing
        header.save_as(file := f"x{number}.dcm")
        rows.append({"image": file, "label": 10.5 + number, "pixel size": 2})
    small = {"steps_per_epoch": 2, "block_inplanes": [8, 8, 8, 8]}
    run = api.train(data=save_rows(Path("t.csv"), rows), epochs=1, set=small, workers=0, out="run")
    assert run.read("config.json")["spacing"] == [2, 2] and len(api.predict(run, "t.csv", out="p").done) == 10
    assert "needs the size of its pixels" in api.predict(run, "x0.dcm", out="q").failed["x0"]


def test_classes_follow_their_names_in_the_advised_map_and_in_a_single_structures_file(patients):
    for folder in patients.iterdir():
        image, mask = voxels(folder / "t2.nii.gz"), voxels(folder / "seg.nii.gz").astype(np.uint8)
        both = mask * np.uint8(2)
        both[:4, :4, :4] = 5
        for name, array in {"a/images": image, "a/labels": both, "b/images": image, "b/labels": both // 2}.items():
            save(f"{name}/{folder.name}.nii.gz", array)
        save(f"c/{folder.name}/image.nii.gz", image)
        save(f"c/{folder.name}/segmentations/lid.nii.gz", both // 5 * np.uint8(2))
    Path("a/dataset.json").write_text(json.dumps({"labels": {"background": 0, "box": 2, "lid": 5}}))
    Path("b/dataset.json").write_text(json.dumps({"labels": {"background": 0, "box": 1, "lid": 2}}))
    run = api.train(write_bundle(Path("bundle"), nested_config()), data="a", classes="auto", epochs=1, out="run")
    for label_map in (None, "1=5"):
        errors = api.check(api.export(run, f"e{label_map}", check=False), data="b", label_map=label_map).errors
        assert len(errors) == 1 and errors[0].message.endswith("Use --label-map 1=2,2=5.")
    with pytest.raises(InputError, match="By the masks' names, lid is 2 in the data but 5"):
        api.evaluate(run, data="c")


@pytest.mark.parametrize("names", [("mr_water", "mr_fat"), ("echo_2", "echo_1"), ("mr_water", "fat")])
def test_channels_whose_names_share_a_part_keep_their_order_in_an_export(two_channels, patients, names):
    files = [name if "_" in name else f"mr_{name}" for name in names]
    for folder in patients.iterdir():
        for old, new in zip(("t2", "flair", "seg"), (*files, "seg"), strict=True):
            save(f"d/{folder.name}/{new}.nii.gz", voxels(folder / f"{old}.nii.gz"))
    export = api.export(two_channels, "b", check=False)
    metadata = json.loads((file := export / "configs/metadata.json").read_text())
    metadata["network_data_format"]["inputs"]["image"]["channel_def"] = dict(enumerate(names))
    file.write_text(json.dumps(metadata))
    tuned = api.prepare(export, data="d", out="tuned")
    assert [Path(file).name[:-7] for file in tuned.split.train[0].fields["image"]] == files
    assert stored_model(tuned).channels == names
    model, given = bundle_trainer.load(export), [f"d/smith0/{name}.nii.gz" for name in files]
    assert np.array_equal(model.predict(given[::-1]).mask, model.predict(dict(zip(names, given, strict=True))).mask)
    unnamed = [shutil.copy(file, f"{name}.nii.gz") for file, name in zip(given, "xy", strict=True)]
    assert "do not tell their channels" in model.predict(unnamed).flags[0]


def test_an_export_finds_a_folder_for_each_channel_and_never_goes_by_the_alphabet(two_channels, patients):
    for folder in patients.iterdir():
        for old, new in (("t2", "b"), ("flair", "a"), ("seg", "seg")):
            save(f"d/{folder.name}/{folder.name}_{new}.nii.gz", voxels(folder / f"{old}.nii.gz"))
            save(f"e/{old}/{folder.name}.nii.gz", voxels(folder / f"{old}.nii.gz"))
    export = api.export(two_channels, "b", check=False)
    assert [Path(file).parent.name for file in api.check(export, data="e").split.train[0].fields["image"]] == [
        "t2",
        "flair",
    ]
    assert "do not tell which is which" in api.check(export, data="d").errors[0].message
