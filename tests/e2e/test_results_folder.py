"""What `bt predict` leaves in its folder, over several commands, models and accidents."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
from scan_files import save
from support import BOTH, nested_config, write_bundle
from whole_image_files import read_rows

from bundle_trainer import api
from bundle_trainer.data.labels import LabelSchema
from bundle_trainer.data.names import new_case
from bundle_trainer.errors import InputError
from bundle_trainer.inference.results_folder import ResultsFolder
from bundle_trainer.model import stored_model
from bundle_trainer.tasks import Measurement
from bundle_trainer.tasks.values import OutputOptions, Prediction


@pytest.fixture(scope="module")
def runs(scans, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    bundle = write_bundle(folder / "b", nested_config())
    return [api.train(bundle, data=scans, epochs=epochs, out=folder / f"run{epochs}") for epochs in (1, 4)]


@pytest.fixture
def images(scans):
    Path("new").mkdir()
    return [Path(shutil.copy(scans.parent / f"case{at}_image.nii.gz", f"new/c{at}.nii.gz")) for at in range(3)]


def volumes(folder="out"):
    """Return the rows, each of which must describe its mask."""
    rows = {row["case"]: float(row["volume_box"]) for row in read_rows(f"{folder}/volumes.csv")}
    for name, volume in rows.items():
        assert volume == pytest.approx(nib.load(f"{folder}/{name}.nii.gz").get_fdata().sum() / 1000)
    return rows


def visible(folder="out"):
    return sorted(file.name for file in Path(folder).glob("[!.]*"))


def test_the_same_command_again_does_only_what_is_missing(runs, images):
    api.predict(runs[0], images[:2], out="new/out")
    Path("new/out/c1.nii.gz").unlink()
    result = api.predict(runs[0], "new", out="new/out")
    assert (result.kept, result.done) == (["c0"], ["c1", "c2"]) and len(volumes("new/out")) == 3
    shutil.copy(images[1], images[0])
    with pytest.raises(InputError, match="exists already"):
        api.predict(runs[0], "new", out="new/out")
    assert api.predict(runs[0], "new", out="new/out", overwrite=True).done == ["c0"]


def test_overwriting_changes_a_cases_files_and_row_and_no_others(runs, images):
    api.predict(runs[0], images, out="out", probabilities=True)
    api.predict(runs[0], images[0], out="out", format="seg.nrrd")
    before = volumes()
    with pytest.raises(InputError, match="exists already"):
        api.predict(runs[1], images[0], out="out")
    images[1].write_bytes(b"damaged")
    result = api.predict(runs[1], images[:2], out="out", overwrite=True)
    assert visible() == ["c0.nii.gz", "c2.nii.gz", "c2_probabilities.nii.gz", "volumes.csv"]
    assert volumes()["c2"] == before["c2"] and volumes()["c0"] != before["c0"] and len(volumes()) == 2
    assert "also holds 1 case of another model" in result.warnings[-1]


@pytest.mark.long
@pytest.mark.parametrize("fault", ["kill", "full"])
def test_no_accident_parts_a_row_from_its_mask_and_the_command_goes_on(runs, images, forked, fault):
    api.predict(runs[0], images[:2], out="old", probabilities=True)
    api.predict(runs[1], images[:2], out="expected")
    for moment in count(1):
        shutil.rmtree("out", ignore_errors=True)
        shutil.copytree("old", "out")
        done = forked("predict", runs[1].folder, *images[:2], "--out", "out", "--overwrite", fault=(fault, moment))
        volumes()
        api.predict(runs[1], images[:2], out="out", overwrite=True)
        assert volumes() == volumes("expected") and visible() == visible("expected")
        if done.code == 0:
            break
    assert moment > 8


def test_commands_that_write_at_once_lose_no_row_and_keep_negative_numbers():
    Path("out").mkdir()
    writer = Measurement().writer(OutputOptions("model", LabelSchema("measurements", ("tilt",))))

    def write(first):
        cases = [new_case({"image": f"/scans/={number}.png"}) for number in range(first, first + 50)]
        folder = ResultsFolder(Path("out"), writer, "model", overwrite=True, reuses=True)
        with folder.open():
            for case in folder.missing(cases):
                folder.add(case, Prediction(measured=[-1.5]))

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(write, range(0, 200, 50)))
    rows = read_rows("out/predictions.csv")
    assert {row["case"] for row in rows} == {f"'={number}" for number in range(200)}
    assert [row["predicted_tilt"] for row in rows] == ["-1.5"] * 200


def test_content_decides_what_is_a_mask_and_every_file_is_accounted_for(runs, scans, forked):
    named = ["p3_4D", "p4_GT", "p5_with_mask", "segmentation_study/p6", "p7"]
    for name in named:
        save(f"new/{name}.nii.gz", nib.load(scans.parent / "case0_image.nii.gz").get_fdata(), np.eye(4))
    shutil.copy(scans.parent / "case0_label.nii.gz", "new/p7_seg.nii.gz")
    Path("new/p8.mgz").write_bytes(b"other")
    result = json.loads(forked("predict", runs[0].folder, "new", "--out", "out", "--json", code=0).stdout)
    assert sorted(result["done"]) == sorted(name.rpartition("/")[2] for name in named)
    assert {Path(file).name: reason for file, reason in result["skipped"].items()} == {
        "p7_seg.nii.gz": "it is a mask",
        "p8.mgz": "its format is unknown",
    }


@pytest.mark.parametrize(
    ("flips", "axes"),
    [([], ()), ([{"spatial_axis": 1}, {"spatial_axis": [2]}], (1, 2)), ([{"spatial_axis": 0, "prob": 0}], ())],
)
def test_mirror_takes_only_the_flips_of_training(scans, images, flips, axes):
    config = nested_config()
    config["train"]["augment"] = [
        *config["train"]["augment"],
        *({"_target_": "RandFlipd", "keys": BOTH} | each for each in flips),
    ]
    run = api.train(write_bundle(Path("b").absolute(), config), data=scans, epochs=1, out="run")
    assert stored_model(run).mirror_axes == axes
    plain, mirrored = (api.load(run, mirror=each) for each in (False, True))
    image = nib.load(images[0]).get_fdata()
    flips = [(), (1,), (2,), (1, 2)] if axes else [()]
    logits = [
        np.flip(np.log(plain.predict(np.flip(image, flip), affine=np.eye(4)).probabilities), [at + 1 for at in flip])
        for flip in flips
    ]
    found = np.log(mirrored.predict(image, affine=np.eye(4)).probabilities)
    assert np.diff(found, axis=0) == pytest.approx(np.diff(np.mean(logits, axis=0), axis=0), abs=1e-3)


def test_an_image_keeps_its_name_and_earlier_predictions_are_no_scans(runs, images):
    for patient, image in zip(("P1", "P2"), images, strict=False):
        Path("d", patient).mkdir(parents=True)
        shutil.copy(image, f"d/{patient}/CT.nii.gz")
        api.predict(runs[1], f"d/{patient}", out="d/out", probabilities=True)
    assert api.predict(runs[1], "d", out="d/out").kept == list(volumes("d/out")) == ["CT", "P2_CT"]
    assert api.predict(runs[1], "d", out="other").done == ["P1/CT", "P2/CT"]
