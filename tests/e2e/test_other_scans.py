"""Whatever changes no anatomy changes no mask, and a prediction says when it is not to be trusted."""

import os
import re
import subprocess
import sys
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
from monai.bundle import ConfigParser
from PIL import Image
from scipy.spatial.transform import Rotation
from whole_image_files import read_rows

import bundle_trainer
from bundle_trainer import api
from bundle_trainer.bundle.config import Config
from bundle_trainer.errors import InputError

AFFINE = np.array([[1.5, 0, 0, -30], [0, 1.5, 0, -20], [0, 0, 8.0, 10], [0, 0, 0, 1]])
X, Y, Z = np.indices((56, 48, 5))


def air(random, shape):
    return np.abs(random.normal(0, 4, shape))


def abdomen(number, organs=((22, 24, 1), (37, 22, 2))):
    """A body in air, with organs at (x, y, label value)."""
    random, mask = np.random.default_rng(number), np.zeros(X.shape, np.uint8)
    for x, y, value in organs:
        mask[(np.hypot(X - x - number % 3, Y - y - number % 2) < 9 - 2 * value) & (Z > 0)] = value
    body = np.hypot((X - 28) / 26, (Y - 24) / 21) < 1
    image = np.where(body, np.take([150, 320, 240], mask) + random.normal(0, 8, X.shape), air(random, X.shape))
    return image.astype(np.float32), mask


def trained(root, write):
    for folder in ("images", "labels"):
        (root / "scans" / folder).mkdir(parents=True)
    for number in range(26):
        for folder, array in zip(("images", "labels"), abdomen(number), strict=True):
            write(array, root / "scans" / folder / f"c{number}")
    return api.train(data=root / "scans", epochs=1, set={"steps_per_epoch": 200}, workers=0, out=root / "run").folder


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return trained(
        tmp_path_factory.mktemp("mr"), lambda array, name: nib.save(nib.Nifti1Image(array, AFFINE), f"{name}.nii")
    )


def dice(one, other):
    return np.mean(
        [2 * ((one == at) & (other == at)).sum() / ((one == at).sum() + (other == at).sum()) for at in (1, 2)]
    )


def variants():
    """Return each form of one scan, with the way back from its mask."""
    image, random, around = abdomen(99)[0], np.random.default_rng(0), [(30, 17), (9, 40), (0, 0)]
    padded = np.pad(image, around)
    spikes = np.where(random.random(image.shape) < 1 / 2000, 1e5, image)

    def tilted(axis, degrees):
        return nib.affines.from_matvec(Rotation.from_euler(axis, degrees, degrees=True).as_matrix()) @ AFFINE

    def inner(mask):
        return mask[30:-17, 9:-40]

    forms = {
        "plain": (image, AFFINE, np.asarray),
        "padded": (padded, AFFINE, inner),
        "wider": (np.where(padded == 0, air(random, padded.shape), padded), AFFINE, inner),
        "spikes": (spikes, AFFINE, np.asarray),
        "scaled": (image * 37, AFFINE, np.asarray),
        "transposed": (image.transpose(2, 0, 1), AFFINE[:, [2, 0, 1, 3]], lambda mask: mask.transpose(1, 2, 0)),
        "coronal": (image, tilted("x", 65), np.asarray),
        "sagittal": (image, tilted("y", -50), np.asarray),
    }
    return {
        name: (nib.Nifti1Image(array.astype(np.float32), affine), back) for name, (array, affine, back) in forms.items()
    }


@pytest.mark.parametrize("speed", ["safe", "off"])
def test_the_same_anatomy_gives_the_same_mask(run, speed):
    for name, (scan, _) in (forms := variants()).items():
        nib.save(scan, f"{name}.nii")
    api.predict(run, [f"{name}.nii" for name in forms], out="out", speed=speed)
    scores = {
        name: dice(back(nib.load(f"out/{name}.nii.gz").get_fdata()), abdomen(99)[1])
        for name, (_, back) in forms.items()
    }
    assert scores["plain"] > 0.9 and scores == pytest.approx(dict.fromkeys(forms, scores["plain"]), abs=0.01)


@pytest.mark.parametrize("seed", range(5 * int(os.environ.get("BT_DRAWS", 1))))
def test_so_does_any_mixture_of_those_changes(run, seed):
    (image, truth), random, model = abdomen(99), np.random.default_rng(seed), bundle_trainer.load(run)
    plain = dice(model.predict(image, affine=AFFINE).mask, truth)
    around = [*random.integers(0, 30, (2, 2)), random.integers(0, 3, 2)]
    changed, truth = np.pad(image, around), np.pad(truth, around)
    if random.random() < 0.5:
        changed = np.where(changed == 0, air(random, changed.shape), changed)
    changed = np.where(random.random(changed.shape) < 1 / 5000, 1e5, changed) * 10 ** random.uniform(-3, 3)
    tilt = Rotation.from_euler("xy"[seed % 2], random.uniform(-80, 80), degrees=True).as_matrix()
    order = np.column_stack([random.permutation(3), random.choice([-1, 1], 3)])
    scan, truth = (
        nib.Nifti1Image(each.astype(np.float32), nib.affines.from_matvec(tilt) @ AFFINE).as_reoriented(order)
        for each in (changed, truth)
    )
    assert dice(model.predict(scan).mask, truth.get_fdata()) == pytest.approx(plain, abs=0.01)


@pytest.mark.long
def test_the_export_does_the_same_under_stock_monai(run):
    export, forms, model = api.export(run, "export", check=False), variants(), bundle_trainer.load(run)
    Path("in").mkdir()
    for name, (scan, _) in forms.items():
        nib.save(scan, f"in/{name}.nii")
    config, here = next(export.glob("configs/inference.*")), Path.cwd()
    command = [sys.executable, "-m", "monai.bundle", "run", "--config_file", config]
    subprocess.run([*command, "--dataset_dir", here / "in", "--output_dir", here / "out"], cwd=export, check=True)
    for name, (scan, _) in forms.items():
        mask = nib.load(next(Path("out").rglob(f"{name}*.nii*")))
        assert np.allclose(mask.affine, scan.affine, atol=1e-3)
        assert dice(mask.get_fdata(), model.predict(scan).mask) > 0.995


def rounded(seed):
    """An oblique affine, as one program or another would store it."""
    affine = nib.affines.from_matvec(Rotation.from_euler("xyz", (20, 15, 10), degrees=True).as_matrix()) @ AFFINE
    return affine + np.random.default_rng(seed).normal(0, 1e-7, (4, 4)) * (seed > 0) * np.pad(np.ones((3, 3)), (0, 1))


def test_the_last_digits_of_an_oblique_affine_change_no_mask(run):
    model, image = bundle_trainer.load(run), abdomen(99)[0].repeat(3, 0)[::2]
    one, other = (model.predict(image, affine=rounded(seed) * [2 / 3, 1, 1, 1]).probabilities for seed in (0, 1))
    assert np.allclose(one, other, atol=1e-3)


def test_in_any_bundle_they_do_not_shift_a_label_against_its_image():
    for number in range(4):
        for seed, (folder, array) in enumerate(zip(("images", "labels"), abdomen(number), strict=True)):
            Path("d", folder).mkdir(parents=True, exist_ok=True)
            nib.save(nib.Nifti2Image(array, rounded(seed)), f"d/{folder}/c{number}.nii")
    prepared = api.prepare(api.new("seg3d", "b"), data="d", classes="auto", out="run")
    steps = (node for _, node in Config(prepared.read("config.json")).walk() if isinstance(node, dict))
    load = next(node for node in steps if "LoadScansd" in str(node.get("_target_")))
    case = ConfigParser({"load": load}).get_parsed_content("load")(prepared.split.train[0].fields)
    assert case["label"].affine.equal(case["image"].affine)


def test_doubtful_masks_are_flagged_and_come_first_and_noise_is_refused(run, forked):
    scans = {
        "usual": abdomen(99)[0],
        "lacking": abdomen(99)[0][:31],
        "noise": np.random.default_rng(0).random(X.shape, np.float32),
    }
    for name, image in scans.items():
        nib.save(nib.Nifti1Image(image, AFFINE), f"{name}.nii")
    output = forked("predict", run, *(f"{name}.nii" for name in scans), "--out", "out", code=2).output
    rows = {row["case"]: row for row in read_rows("out/volumes.csv")}
    assert "noise" not in rows and "little but noise" in output and "Look at these first:\n  lacking" in output
    assert rows["usual"]["flags"] == "" and "class_2" in rows["lacking"]["flags"]
    assert float(rows["lacking"]["confidence"]) < 0.6 < 0.8 < float(rows["usual"]["confidence"])
    result = api.predict(run, [f"{name}.nii" for name in scans], out="out", force=True)
    assert list(result.confidence)[-1] == "usual" and result.flags.keys() == {"lacking", "noise"}
    for model in (run, api.export(run, "export", check=False)):
        assert bundle_trainer.load(model).predict("lacking.nii").flags == result.flags["lacking"]


def test_a_second_piece_of_an_organs_size_is_kept_and_flagged(run):
    image = abdomen(99)[0]
    result = bundle_trainer.load(run).predict(np.concatenate([image, image]), affine=AFFINE)
    assert all(dice(half, abdomen(99)[1]) > 0.85 for half in np.split(result.mask, 2))
    assert any("2 large pieces" in flag for flag in result.flags)


def test_a_picture_of_another_size_gets_the_training_scale_or_is_refused(tmp_path):
    def write(array, name):
        Image.fromarray((array[..., 2] / (1.5 if array.dtype.kind == "f" else 1)).astype(np.uint8)).save(f"{name}.png")

    run = trained(tmp_path, write)
    picture, truth = (np.asarray(Image.open(f"{tmp_path}/scans/{each}/c3.png")) for each in ("images", "labels"))
    model, larger = bundle_trainer.load(run), np.kron(picture, np.ones((2, 2), np.uint8))
    masks = [
        model.predict(picture).mask,
        model.predict(larger).mask[::2, ::2],
        model.predict(np.pad(picture, 20)).mask[20:-20, 20:-20],
    ]
    assert dice(masks[0], truth) > 0.9 and all(dice(mask, masks[0]) > 0.99 for mask in masks)
    assert model.predict(np.dstack([picture] * 3)).flags == []
    options = {"epochs": 1, "set": {"steps_per_epoch": 2}, "workers": 0}
    lesions = api.train(data=tmp_path / "scans", classes="lesion,cyst", **options, out="lesions")
    with pytest.raises(InputError, match="so its scale is unknown"):
        bundle_trainer.load(lesions).predict(larger)


def test_an_export_that_resamples_with_its_own_code_refuses_an_array_without_a_spacing(run):
    export = api.export(run, "export", check=False)
    (export / "scripts/own.py").write_text("from monai.transforms import Spacingd\nclass Own(Spacingd): pass\n")
    for file in export.glob("configs/*"):
        file.write_text(re.sub(r"\bSpacingd", "scripts.own.Own", file.read_text()))
    np.save("scan.npy", abdomen(99)[0])
    assert "spacing and orientation" in api.predict(export, "scan.npy", out="masks").failed["scan"]
