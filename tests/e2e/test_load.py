"""`bundle_trainer.load`: a model that stays loaded, and predicts for images in any form as `bt predict` does."""

import gc
import json
import multiprocessing
import os
import pickle
import random
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import h5py
import nibabel as nib
import numpy as np
import psutil
import pytest
import SimpleITK as sitk
import tifffile
import torch
from monai.transforms import EnsureType, LoadImage
from monai.utils import get_seed
from PIL import Image
from scan_files import save
from support import nested_config, snapshot, write_bundle
from whole_image_files import read_rows, write_table

import bundle_trainer
from bundle_trainer import api
from bundle_trainer.errors import BtError, InputError

# Left, posterior, superior: an array of these scans is mirrored against what the network gets.
AFFINE = np.array([[-1.0, 0, 0, 9], [0, -1.5, 0, -4], [0, 0, 2.0, 7], [0, 0, 0, 1]])
NAMES = ("t2", "flair")
OWN_STEP = """
import pathlib

class Offset:
    def __call__(self, case):
        from scripts.number import NUMBER

        return case | {"image": NUMBER * case["image"] + float(pathlib.Path("offset.txt").read_text())}
"""


def anatomy(shape, number):
    mask = np.zeros(shape, np.uint8)
    mask[2 + number % 3 : 9, 3:12], mask[12:19, 5 + number % 2 : 15] = 3, 7
    return mask


def write_cases(root, channels=("",), count=6):
    random, cases = np.random.default_rng(0), []
    root.mkdir()
    for number in range(count):
        mask = anatomy((22, 18, 10), number)
        mask[..., :2] = 0
        files = {"label": mask} | {
            name or "image": (sign * 60.0 * mask + random.normal(500, 20, mask.shape)).astype(np.float32)
            for name, sign in zip(channels, (1, -1), strict=False)
        }
        for name, voxels in files.items():
            nib.save(nib.Nifti1Image(voxels, AFFINE), root / f"c{number}_{name}.nii.gz")
        label, *images = (f"c{number}_{name}.nii.gz" for name in files)
        cases.append({"image": images if len(images) > 1 else images[0], "label": label})
    (root / "dataset.json").write_text(json.dumps({"training": cases}))
    return root / "dataset.json"


def trained(data, out, steps=60, **options):
    return api.train(data=data, epochs=1, set={"steps_per_epoch": steps}, out=out, device="cpu", **options).folder


def voxels(file):
    return np.asanyarray(nib.load(file).dataobj)


def process_state():
    own = sorted(name for name in sys.modules if name.startswith("scripts"))
    seeds = random.getstate(), np.random.get_state()[1].tobytes(), torch.get_rng_state().numpy().tobytes(), get_seed()
    return Path.cwd(), own, list(sys.path), seeds, torch.backends.cudnn.benchmark, torch.backends.cudnn.deterministic


@pytest.fixture(scope="module")
def liver(tmp_path_factory):
    """A planned run, an image, and what `bt predict` writes for that."""
    root = tmp_path_factory.mktemp("liver")
    run, image = trained(write_cases(root / "scans"), root / "run"), root / "scans" / "c0_image.nii.gz"
    mask, maps = map(voxels, api.predict(run, image, out=root / "out", probabilities=True).files)
    assert set(np.unique(mask)) == {0, 3, 7}
    return run, image, mask, np.moveaxis(maps, -1, 0)


def test_every_form_of_an_image_gives_the_mask_of_bt_predict_in_its_own_axes(liver):
    run, file, mask, maps = liver
    model, scan = bundle_trainer.load(run), nib.load(file)
    array, row = scan.get_fdata(), read_rows(run.parent / "out" / "volumes.csv")[0]
    forms = [
        (file, {}),
        (os.path.relpath(file), {}),
        (scan, {}),
        (nib.MGHImage(array.astype(np.float32), AFFINE), {}),
        (array, {"affine": AFFINE}),
        (array[..., None], {"affine": AFFINE.tolist()}),
        (torch.tensor(array)[None], {"affine": torch.tensor(AFFINE)}),
        (LoadImage(ensure_channel_first=True)(file), {}),
        ({"image": scan}, {}),
    ]
    for image, more in forms:
        result = model.predict(image, **more)
        assert np.array_equal(result.mask, mask) and result.flags == [] and 0.5 < result.confidence <= 1
        assert result.volumes == pytest.approx({name: float(row[f"volume_{name}"]) for name in model.classes[1:]})
    turned = model.predict(sitk.ReadImage(file))
    assert np.array_equal(turned.mask, mask.T) and turned.unit == row["unit"] == "ml"
    assert np.allclose(turned.probabilities, maps.transpose(0, 3, 2, 1), atol=1e-5)
    assert np.allclose(model.predict(scan, probabilities=True).probabilities, maps, atol=1e-5)


def test_a_nifti_without_a_position_lies_in_simpleitk_as_in_its_file(liver):
    run, file, *_ = liver
    scan = nib.Nifti1Image(voxels(file), None)
    scan.header.set_zooms((1, 1.5, 2))
    nib.save(scan, "bare.nii.gz")
    model = bundle_trainer.load(run)
    by_path, by_itk = (model.predict(each).probabilities for each in ("bare.nii.gz", sitk.ReadImage("bare.nii.gz")))
    assert np.allclose(by_itk, by_path.transpose(0, 3, 2, 1), atol=1e-5)


def test_a_tiff_stack_is_refused_by_a_model_that_goes_by_the_patients_axes(liver):
    run, file, *_ = liver
    stack = voxels(file).T.astype(np.float32)
    sizes = {"resolution": (1, 1 / 1.5), "metadata": {"spacing": 2, "unit": "mm", "axes": "ZYX"}}
    tifffile.imwrite("scan.tif", stack, imagej=True, **sizes)
    assert "does not tell how the patient lies" in api.predict(run, "scan.tif", out="out").failed["scan"]


def test_an_array_needs_the_position_that_the_model_goes_by(liver):
    run, file, mask, _ = liver
    model, array = bundle_trainer.load(run), voxels(file)
    with pytest.raises(InputError, match="Give its `affine`"):
        model.predict(array)
    np.save("scan.npy", array)
    assert "which a .npy file does not hold" in api.predict(run, "scan.npy", out="out").failed["scan"]
    assert "no position of its own" in model.predict(sitk.GetImageFromArray(array.T)).flags[0]
    result = model.predict(array[::-1, ::-1], spacing=(1, 1.5, 2))
    assert np.array_equal(result.mask, mask[::-1, ::-1]) and "RAS" in result.flags[0]
    assert "mm, but the training images' were" in model.predict(array, spacing=(0.05, 0.1, 0.1)).flags[1]


@pytest.mark.parametrize(
    ("image", "more", "message"),
    [
        ([[1.0] * 900] * 900, {}, "of the type list"),
        (np.zeros(5), {}, "2 or 3 axes"),
        (np.zeros((8, 8, 8), complex), {"spacing": 1}, "real numbers"),
        (np.zeros((8, 8, 8)), {"spacing": (1, 1)}, "3 sizes above 0"),
        (np.zeros((8, 8, 8)), {"spacing": (1, 0, 1)}, "3 sizes above 0"),
        (np.zeros((8, 8, 8)), {"affine": np.zeros((4, 4))}, "no matrix"),
        (np.zeros((8, 8, 8)), {"affine": AFFINE, "spacing": 1}, "only one"),
        (np.zeros((2, 8, 8, 8)), {"spacing": 1}, "takes 1 channel"),
        (np.zeros((8, 8)), {"spacing": 1}, "the model takes 3D"),
        (np.full((8, 8, 8), np.nan), {"spacing": 1}, "NaN"),
        ("absent.nii.gz", {}, "does not exist"),
        ("absent.nii.gz", {"spacing": 1}, "are for arrays"),
        ({"t2": np.zeros((8, 8, 8))}, {"spacing": 1}, "was given t2"),
    ],
)
def test_what_is_no_image_for_the_model_is_refused_in_a_line(liver, image, more, message):
    with pytest.raises(InputError, match=message) as raised:
        bundle_trainer.load(liver[0]).predict(image, **more)
    assert len(str(raised.value)) < 250


def test_probabilities_are_those_of_the_image_as_it_was_predicted(liver):
    run, file, _, maps = liver
    model, array, copy = bundle_trainer.load(run), np.array(voxels(file)), Path(shutil.copy(file, "copy.nii.gz"))
    of_array, of_file = model.predict(array, affine=AFFINE), model.predict(copy)
    array[:] = 0
    nib.save(nib.Nifti1Image(array, AFFINE), copy)
    assert np.allclose(of_array.probabilities, maps, atol=1e-5)
    with pytest.raises(InputError, match="has changed"):
        _ = of_file.probabilities
    whole, bare = (pickle.loads(pickle.dumps(model.predict(file, probabilities=each))) for each in (True, False))
    assert np.allclose(whole.probabilities, maps, atol=1e-5) and np.array_equal(bare.mask, whole.mask)
    with pytest.raises(InputError, match="probabilities=True"):
        _ = bare.probabilities


def test_channels_go_by_name_and_an_ensemble_gives_what_bt_predict_does(tmp_path):
    data = write_cases(tmp_path / "scans", NAMES)
    api.cross_validate(data=data, folds=2, epochs=1, set={"steps_per_epoch": 30}, out="cv")
    files = {name: data.parent / f"c0_{name}.nii.gz" for name in NAMES}
    written = api.predict("cv", list(files.values()), out="out")
    model, mask = bundle_trainer.load("cv"), voxels(written.files[0])
    assert model.channels == NAMES and mask.any()
    for images in (files, [files["flair"], files["t2"]], {"FLAIR": nib.load(files["flair"]), "T2": files["t2"]}):
        result = model.predict(images)
        assert np.array_equal(result.mask, mask)
        assert [result.disagreement] == pytest.approx(list(written.disagreement.values()))
    stacked = np.stack([voxels(file) for file in files.values()])
    assert np.array_equal(model.predict(stacked, affine=AFFINE).mask, mask)
    swapped = {"flair": files["t2"], "t2": nib.load(files["flair"])}
    with pytest.raises(InputError, match="By name it has flair, t2, but the model takes t2, flair"):
        model.predict(swapped)
    forced = bundle_trainer.load("cv", force=True).predict(swapped)
    assert not np.array_equal(forced.mask, mask) and "By name" in forced.flags[0]
    with pytest.raises(InputError, match="where an array lies"):
        model.predict({"t2": files["t2"], "flair": stacked[1]}, spacing=1)
    with pytest.raises(InputError, match=r"takes 2 channels \(t2, flair\), but was given t2, t1"):
        model.predict({"t2": files["t2"], "t1": files["flair"]})


@pytest.mark.parametrize("ending", [".png", ".npy"])
def test_a_2d_array_has_the_axes_that_reading_a_training_file_gives(ending, tmp_path):
    random = np.random.default_rng(0)
    for number in range(6):
        mask = anatomy((24, 18), number)
        grey = (random.normal(40, 6, mask.shape) + 25 * mask).astype(np.uint8)
        image = np.stack([grey, 255 - grey, grey // 2], -1) if ending == ".png" else grey
        for folder, array in (("images", image), ("labels", mask)):
            (file := Path("scans", folder, f"c{number}{ending}")).parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(array).save(file) if ending == ".png" else np.save(file, array)
    run, file = trained("scans", "run"), Path("scans", "images", file.name)
    written = api.predict(run, file, out="out").files[0]
    expected = np.array(Image.open(written)) if ending == ".png" else np.load(written)
    assert expected.any()
    for model in map(bundle_trainer.load, (run, api.export(run, "shipped", check=False))):
        forms = [file, image, *([np.moveaxis(image, -1, 0), sitk.ReadImage(file)] if ending == ".png" else [])]
        assert all(np.array_equal(model.predict(each).mask, expected) for each in [*forms, EnsureType()(image)])
        read = LoadImage(dtype=None)(file)
        in_monais_axes = expected.T if ending == ".png" else expected
        assert all(np.array_equal(model.predict(read, **more).mask, in_monais_axes) for more in ({}, {"spacing": 2}))
        if ending == ".npy":
            spaced = sitk.GetImageFromArray(image)
            spaced.SetSpacing((3, 0.5))
            assert np.array_equal(model.predict(spaced).mask, expected)
            assert "trained on arrays" in model.predict(nib.Nifti1Image(image, AFFINE)).flags[0]
            Image.fromarray(image).save(other := "other.png")
            with pytest.raises(InputError, match="axes swapped"):
                model.predict(other)
            assert np.array_equal(model.predict(sitk.ReadImage(other)).mask, expected)
        else:
            with pytest.raises(InputError, match="whether the array's rows come first"):
                model.predict(image, affine=np.eye(4))
            assert "LoadImage" in model.predict(read).flags[0]
            placed = sitk.ReadImage(file)
            assert model.predict(placed).unit == "px"
            placed.SetSpacing((3, 0.5))
            assert "DPI" in model.predict(placed).flags[0]
            assert model.predict(placed).volumes == model.predict(image, spacing=(0.5, 3)).volumes
        result = model.predict(image, spacing=(0.5, 3))
        assert np.array_equal(result.mask, expected) and result.unit == "mm²"
        assert sum(result.volumes.values()) == pytest.approx(1.5 * np.count_nonzero(expected))


@pytest.mark.parametrize("labels", ["kind", ("spot", "band"), "width_mm"], ids=["class", "findings", "measurement"])
def test_whole_images_give_the_row_of_bt_predict_by_name(labels):
    table = write_table("scans", count=24)
    small = {"steps_per_epoch": 5, "block_inplanes": [8, 8, 16, 16]}
    run, file = api.train(data=table, labels=labels, epochs=1, set=small, val_split=0.5), table.parent / "images/i2.png"
    (row,) = read_rows(api.predict(run, file, out="out").files[0])
    result = bundle_trainer.load(run).predict(np.array(Image.open(file)))
    np.save("array.npy", np.array(Image.open(file)))
    assert "axes swapped" in api.predict(run, "array.npy", out="refused").failed["array"]
    card = (api.export(run, "shipped", check=False) / "docs" / "README.md").read_text()
    again = api.plan("shipped", data=table, labels=re.findall(r"--labels (\w+)", card), val_split=0.5)
    assert [case.fields["label"] for case in again.split.val] == [case.fields["label"] for case in run.split.val]
    if labels == "width_mm":
        assert result.measurements == pytest.approx({"width_mm": float(row["predicted_width_mm"])})
        return
    chances = {name.removeprefix("probability_"): float(cell) for name, cell in row.items() if "probability" in name}
    assert result.probabilities == pytest.approx(chances, abs=1e-6) and len(chances) == 2
    named = result.classes if labels == "kind" else [name for name, found in result.findings.items() if found]
    assert "; ".join(named) == row["predicted"]


def test_one_slice_of_a_volume_is_2d_as_an_array_and_in_a_folder_of_masks():
    random = np.random.default_rng(0)
    for number in range(6):
        mask = anatomy((24, 18), number)[..., None]
        save(Path(f"scans/images/c{number}.nii.gz"), (random.normal(40, 30, mask.shape) + 25 * mask), AFFINE)
        save(Path(f"scans/labels/c{number}.nii.gz"), mask, AFFINE)
    run, scan = trained("scans", "run", steps=30), nib.load("scans/images/c0.nii.gz")
    mask, model = voxels(api.predict(run, "scans/images", out="masks").files[0]), bundle_trainer.load(run)
    for more in ({"affine": AFFINE}, {"spacing": (1, 1.5, 2)}):
        assert np.array_equal(model.predict(scan.get_fdata(), **more).mask, mask)
    own, of_folder = (api.evaluate(each, data="scans").scores for each in (run, "masks"))
    assert of_folder["units"] == own["units"] and own["mean"]["hd95"] > 0
    assert of_folder["mean"] == pytest.approx({name: own["mean"][name] for name in of_folder["mean"]})
    for grouping in ({}, {"group_by": "(c)"}):
        compared = api.compare(run, "masks", data="scans", **grouping)
        assert (compared["pairs"][0]["difference"], compared["cases"]) == (0, 1 if grouping else 6)
    with pytest.raises(InputError, match="Give its `affine`"):
        model.predict(sitk.GetImageFromArray(scan.get_fdata()[..., 0].T))
    with pytest.raises(InputError, match="--regions is for a folder of masks"):
        api.compare(run, shutil.copytree(run, "twin"), regions="whole=3+7")
    with pytest.raises(InputError, match="export has no option epochs"):
        api.export(run, "shipped", epochs=1)


def in_fork(image):
    return globals()["FORKED"].predict(image)


@pytest.mark.long
def test_models_serve_threads_side_by_side_and_leave_the_process_as_it_was(liver, scans, tmp_path):
    config = nested_config()
    config["train"]["load"] = [*config["train"]["load"], {"_target_": "scripts.Offset"}]
    bundle = write_bundle(tmp_path / "own", config, scripts=OWN_STEP)
    (bundle / "scripts" / "number.py").write_text("NUMBER = 2")
    (bundle / "offset.txt").write_text("0.25")
    random.seed(1), np.random.seed(2), torch.manual_seed(3)
    before = process_state()
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(bundle)
        foreign = api.train(bundle, data=scans, epochs=2, out=tmp_path / "run").folder
    images = sorted(scans.parent.glob("*_image.nii.gz"))[:3]
    expected = [voxels(file) for file in api.predict(foreign, images, out="out").files]
    assert process_state() == before and not np.array_equal(*expected[:2])

    files, others = snapshot(tmp_path) | snapshot(liver[0]), set(psutil.Process().children())
    planned, own = bundle_trainer.load(liver[0]), bundle_trainer.load(foreign, "cpu")
    (child,) = set(psutil.Process().children()) - others
    scan = nib.load(liver[1])
    # Each crop has other transforms to undo, which no thread may take for those of another.
    crops = [scan.slicer[: 22 - cut, cut:] for cut in range(4)]
    jobs = [(planned, crop, planned.predict(crop).mask) for crop in crops]
    jobs += [(own, each, mask) for file, mask in zip(images, expected, strict=True) for each in (file, nib.load(file))]

    def agrees(job):
        return np.array_equal(job[0].predict(job[1]).mask, job[2]) and Path.cwd() == before[0]

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(agrees, 3 * jobs))
    assert process_state() == before and snapshot(tmp_path) | snapshot(liver[0]) == files

    with planned._turn, multiprocessing.get_context("fork").Pool(1, globals().update, [{"FORKED": planned}]) as pool:
        assert np.array_equal(pool.apply_async(in_fork, [liver[1]]).get(60).mask, liver[2])

    child.kill()
    with pytest.raises(BtError, match="ended with code -9"):
        own.predict(images[0])
    assert np.array_equal(own.predict(images[1]).mask, expected[1])
    (child,) = set(psutil.Process().children()) - others
    del own, jobs
    gc.collect()
    assert not child.is_running()


def test_a_run_is_scored_against_other_labels_only_beside_its_own_scores(liver):
    run = shutil.copytree(liver[0], Path("run").absolute())
    with pytest.raises(InputError, match="--labels works on the cases of --data"):
        api.evaluate(run, labels="rater2")
    own, swapped = api.evaluate(run), api.evaluate(run, label_map="3=7,7=3")
    assert json.loads((own.folder / "scores.json").read_text())["mean"]["dice"] > 0.5 > swapped.scores["mean"]["dice"]
    assert swapped.scores["versus_training"] is None


def test_load_refuses_what_it_cannot_serve(liver, nested):
    with pytest.raises(InputError, match="no option epochs"):
        bundle_trainer.load(liver[0], epochs=5)
    with pytest.raises(InputError, match="GPU"):
        bundle_trainer.load(liver[0], torch.device("cuda:1"))
    with pytest.raises(InputError, match=r"model\.pt does not exist"):
        bundle_trainer.load(nested)


@pytest.mark.long
def test_the_manuals_examples_run(tmp_path):
    write_cases(tmp_path / "scans")
    shutil.copy("scans/c0_image.nii.gz", "new.nii.gz")
    root, names = Path(__file__).parents[2], {}
    for page in ("docs/python.md", "README.md"):
        for example in re.findall(r"```python\n(.*?)```", (root / page).read_text(), re.DOTALL):
            exec(example, names)
    assert np.mean(voxels("mask.nii.gz") == voxels("scans/c0_label.nii.gz")) > 0.9
    assert np.array_equal(sitk.GetArrayFromImage(names["mask"]).T, voxels("mask.nii.gz"))
    assert [each.volumes for each in names["results"]] == [pytest.approx(names["result"].volumes)] * 3


def test_a_part_is_built_while_another_thread_imports(liver, monkeypatch):
    class Importing(str):
        def startswith(self, start):
            monkeypatch.setitem(sys.modules, "imported_meanwhile", sys)
            return False

    monkeypatch.setitem(sys.modules, Importing("importing"), sys)
    monkeypatch.setattr("bundle_trainer.compat.monai._LOCATOR._components_table", None)
    assert np.array_equal(bundle_trainer.load(liver[0]).predict(liver[1]).mask, liver[2])


def test_a_scan_in_other_units_is_refused_before_it_is_resampled(liver):
    image = np.random.default_rng(0).normal(500, 20, (22, 18, 10))
    nib.save(scan := nib.Nifti1Image(image, np.diag([1000, 1500, 2000, 1.0])), "micrometres.nii.gz")
    for given in (scan, "micrometres.nii.gz"):
        with pytest.raises(InputError, match="Correct its spacing, or its unit"):
            bundle_trainer.load(liver[0]).predict(given)


@pytest.mark.parametrize("ending", [".h5", ".tif"])
def test_a_volume_without_a_position_has_the_axes_that_its_own_library_gives(ending):
    for number in range(6):
        mask = anatomy((22, 18, 10), number)
        image = (60.0 * mask + np.random.default_rng(number).normal(500, 20, mask.shape)).astype(np.float32)
        Path("scans/labels" if ending == ".tif" else "scans").mkdir(parents=True, exist_ok=True)
        if ending == ".h5":
            with h5py.File(file := f"scans/c{number}.h5", "w") as arrays:
                arrays.update(image=image, label=mask)
        else:
            Path("scans/images").mkdir(exist_ok=True)
            for file, array in ((f"scans/labels/c{number}.tif", mask), (f"scans/images/c{number}.tif", image)):
                tifffile.imwrite(file, array, imagej=True, metadata={"axes": "ZYX", "spacing": 2, "unit": "mm"})
    model = bundle_trainer.load(trained("scans", "run"))
    expected = model.predict(file).mask
    assert expected.any()
    if ending == ".h5":
        with h5py.File(file) as _:
            assert np.array_equal(model.predict(file).mask, expected)
        assert np.array_equal(model.predict(sitk.GetImageFromArray(image)).mask, expected)
    else:
        assert np.array_equal(model.predict(image, spacing=(2, 1, 1)).mask, expected)
        with pytest.raises(InputError, match="as tifffile reads it"):
            model.predict(image, affine=np.diag([2, 1, 1, 1]))


@pytest.mark.long
def test_the_first_load_of_a_process_leaves_its_random_numbers(liver):
    load = (
        f"import random, bundle_trainer; random.seed(0); bundle_trainer.load({str(liver[0])!r}); print(random.random())"
    )
    assert float(subprocess.check_output([sys.executable, "-c", load])) == random.Random(0).random()


def test_an_export_orders_numbered_files_and_is_fine_tuned_on_its_parents_split(tmp_path):
    write_cases(tmp_path / "listed", NAMES, count=10)
    for file in (tmp_path / "listed").glob("*.nii.gz"):
        case, name = file.name.split("_")
        Path("scans", case).mkdir(parents=True, exist_ok=True)
        shutil.copy(file, Path("scans", case, name))
    run = api.train(data="scans", images=NAMES, epochs=1, set={"steps_per_epoch": 20}, out="run")
    model = bundle_trainer.load(export := api.export(run, "export", check=False))
    files = [shutil.copy(f"scans/c0/{name}.nii.gz", f"new_000{at}.nii.gz") for at, name in enumerate(NAMES)]
    assert np.array_equal(model.predict(files[::-1]).probabilities, model.predict("scans/c0").probabilities)
    assert api.plan(export, data="scans").split.val == run.split.val
