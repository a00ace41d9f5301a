"""What a cohort needs in training holds in resume, evaluate, predict and export too."""

import json
import shutil
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
from scan_files import AFFINE, phantom, save

from bundle_trainer import api
from bundle_trainer.data.dataset import DataError
from bundle_trainer.machine import cache_dir
from bundle_trainer.model import stored_model


def test_pet_and_ct_on_their_own_grids_go_through_the_whole_chain(nested, heard):
    for number in range(6):
        image, mask = phantom(number)
        save(f"d/p{number}/CT_image.nii.gz", image)
        save(f"d/p{number}/CT_mask.nii.gz", mask)
        save(f"d/p{number}/PET_image.nii.gz", image[::2, ::2] / 50, AFFINE @ np.diag([2, 2, 1, 1]))
    shutil.copytree("d/p0", "new/p0")
    Path("d/p5/CT_image.nii.gz").unlink()
    options = {"data": "d", "images": ["ct", "pet"], "channels": "auto", "epochs": 1, "out": "run"}
    with pytest.raises(DataError, match="--align-images"):
        api.train(nested, **options)
    run = api.train(nested, **options, align_images=True, skip_bad=True, on_event=heard)
    assert "--skip-bad leaves out 1 faulty case" in heard.text
    assert ["p5" in fault.case for fault in run.split.skipped] == [True]
    assert stored_model(run).proof.faults == ()
    run = api.resume(run, epochs=2)
    assert api.evaluate(run).scores["mean"]["dice"] == pytest.approx(run.record.best.value, abs=1e-3)
    assert len(api.evaluate(run, data="d", skip_bad=True).scores["cases"]) == 5
    (file,) = api.predict(run, "new", out="masks").files
    assert nib.load(file).shape == image.shape
    assert np.allclose(nib.load(file).affine, AFFINE)
    api.export(run, "export", on_event=heard)
    assert "Stock MONAI cannot do --align-images" in heard.text


def test_a_mask_for_each_structure_trains_and_scores_by_name(nested):
    for number in range(5):
        image, mask = phantom(number)
        save(f"d/s{number}/ct.nii.gz", image)
        save(f"d/s{number}/segmentations/liver.nii.gz", mask)
        save(f"d/s{number}/segmentations/spleen.nii.gz", mask[::-1, :, ::-1].copy() * (np.arange(10) == 6).astype("u1"))
    run = api.train(nested, data="d", classes="auto", epochs=1, out="run")
    assert stored_model(run).classes == ("background", "liver", "spleen")
    assert stored_model(run).proof.faults == ()
    volumes = api.evaluate(run, data="d").scores["cases"][0]["true_volume"]
    assert volumes == pytest.approx({"liver": 96 * 1.44e-3, "spleen": 24 * 1.44e-3})
    assert len(api.predict(run, "d", out="masks").files) == 5


@pytest.mark.long
def test_medmnist_outlives_its_cache_and_its_test_section_is_scored(forked):
    labels = np.arange(20)[:, None] % 2
    images = (np.random.default_rng(0).integers(0, 99, (20, 28, 28)) + 99 * labels[..., None]).astype(np.uint8)
    parts = {"train": slice(0, 10), "val": slice(10, 14), "test": slice(14, 20)}
    whole = {"images": images, "labels": labels}
    np.savez("m.npz", **{f"{side}_{kind}": array[at] for side, at in parts.items() for kind, array in whole.items()})
    forked("new", "classify2d", "b", code=0)
    forked("train", "b", "--data", "m.npz", "--classes", "auto", "--epochs", 1, "--out", "run", code=0)
    shutil.rmtree(cache_dir())
    forked("resume", "run", "--epochs", 2, code=0)
    forked("evaluate", "run", "--split", "test", "--out", "scores", code=0)
    scored = [case["case"] for case in json.loads(Path("scores/scores.json").read_text())["cases"]]
    assert scored == [f"test_{number:06}" for number in range(6)]
    forked("predict", "run", "m.npz", "--split", "test", "--out", "classes", code=0)
    assert len(Path("classes/predictions.csv").read_text().splitlines()) == 7
    shutil.rmtree(cache_dir())
    forked("export", "run", "export", code=0)
