"""The further files of an export, and what the clients ask of it. `make clients-check` has the clients themselves."""

import json
import shlex
import shutil
import subprocess
import sys
import zipfile
from dataclasses import replace
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
import torch
from monai.bundle import ConfigParser, ckpt_export
from monai.bundle import run as run_bundle
from partial_masks import AFFINE, Y, scan
from released_runs import write_boxes
from scan_files import save
from stored_runs import unpack
from support import nested_config, write_bundle
from typer.testing import CliRunner
from whole_image_files import write_table

from bundle_trainer import api
from bundle_trainer.bundle import Bundle
from bundle_trainer.bundle.importing import import_from, one_bundle
from bundle_trainer.cli import app
from bundle_trainer.errors import InputError
from bundle_trainer.export import programs
from bundle_trainer.model import stored_model
from bundle_trainer.model.building import build_network, inside
from bundle_trainer.runs import Run
from bundle_trainer.settings import Settings

SMALL = {
    "steps_per_epoch": 20,
    "widths": [8, 8],
    "kernels": [[3, 3]] * 2,
    "strides": [[1, 1], [2, 2]],
    "num_workers": 0,
}


@pytest.fixture(scope="module")
def sliced(tmp_path_factory):
    """A planned 2.5D run, with the label values 3 and 7."""
    folder, random = tmp_path_factory.mktemp("sliced"), np.random.default_rng(0)
    for number in range(6):
        mask = np.zeros((32, 28, 6), np.uint8)
        mask[3 + number : 14, 4:16, 1:5], mask[17:27, 6 + number : 22, 2:5] = 3, 7
        for kind, voxels in (("images", random.normal(100 + 40.0 * mask, 20)), ("labels", mask)):
            save(folder / "scans" / kind / f"c{number}.nii.gz", voxels, np.diag([-1 - number / 20, 1, 3, 1]))
    run = api.train(data=folder / "scans", epochs=2, set=SMALL, out=folder / "run")
    assert stored_model(run).inference.config["neighbours"] == 1
    return run


@pytest.fixture(scope="module")
def shipped(sliced):
    return api.export(sliced, sliced.folder.with_name("shipped"), torchscript=True, check=False)


def network_of(run):
    with inside(model := stored_model(run)):
        return build_network(model, torch.device("cpu"))


def assert_same(program, network, *shapes):
    with torch.no_grad():
        for image in map(torch.randn, shapes):
            torch.testing.assert_close(program(image), network(image), atol=1e-4, rtol=1e-4)


def card_of(bundle):
    return (bundle / "docs" / "README.md").read_text()


def test_torchscript_takes_any_size_and_lies_where_deploy_looks(sliced, shipped):
    assert_same(torch.jit.load(shipped / "models/model.ts"), network_of(sliced), (1, 1, 16, 16, 1), (3, 1, 37, 22, 5))
    with zipfile.ZipFile(shipped / "models/model.ts") as archive:
        assert {"model/extra/metadata.json", "model/extra/inference.json"} <= set(archive.namelist())


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_a_stored_network_that_cannot_be_compiled_is_traced_for_any_size(tmp_path):
    run = Run(unpack("format2_planned", tmp_path / "stored") / "run")
    api.export(run, "old", torchscript=True, check=False)
    assert_same(torch.jit.load("old/models/model.ts"), network_of(run), (1, 1, 16, 16, 8), (1, 1, 13, 10, 7))


def test_monai_compiles_a_planned_network_by_itself(sliced, shipped):
    with one_bundle(shipped):
        import_from(str(shipped))
        ckpt_export(filepath="own.ts", bundle_root=str(shipped), config_file=str(shipped / "configs/inference.yaml"))
    assert_same(torch.jit.load("own.ts"), network_of(sliced), (1, 1, 37, 22, 5))


def test_card_and_metadata_state_the_steps_files_and_packages(sliced, shipped):
    metadata, config = (
        json.loads((shipped / "configs/metadata.json").read_text()),
        stored_model(sliced).inference.config,
    )
    stated = metadata["processing"]
    steps = {step["name"].rpartition(".")[2]: step for step in (*stated["before"], *stated["after"])}
    assert (steps["Spacingd"]["pixdim"], steps["OrientScansd"]["axcodes"]) == (config["spacing"], "RAS")
    assert (steps["MapLabelValued"]["target_labels"], stated["inferer"]["roi_size"]) == ([3, 7], [-1, -1, 8])
    assert list(metadata["shipped_files"]) == ["models/model.pt", "models/model.ts", "models/seen_scans.json"]
    for told in (f"pixdim={config['spacing']}", 'axcodes="RAS"', "| `models/model.ts` |", "scipy", "PyYAML", "fire"):
        assert told in card_of(shipped)


@pytest.mark.parametrize("epochs", [3, 7])
def test_a_planned_bundle_learns_to_its_last_epoch_as_monai_label_runs_it(sliced, epochs):
    """Label looks into each handler, and sets only the trainer's epochs."""
    bundle = api.export(sliced, "b", check=False)
    (bundle / "models/model.pt").unlink()
    handlers = ConfigParser.load_config_file(bundle / "configs/train.yaml")["train"]["handlers"]
    assert not [each for each in handlers if each.get("_target_") == "CheckpointLoader"]
    cases = [{key: case.fields[key] for key in ("image", "label")} for case in sliced.split.train]
    given = {"train#trainer#max_epochs": epochs, "train#dataset#data": cases, "validate#dataset#data": cases[:1]}
    given |= {
        "epochs": 5,
        "steps_per_epoch": 2,
        "val_interval": 4,
        "amp": False,
        "bundle_root": str(bundle),
        "device": "cpu",
    }
    told = "(@validate#evaluator.state.epoch, @total_steps, @optimizer.param_groups[0]['lr'])"
    with one_bundle(bundle):
        run_bundle(
            config_file=str(bundle / "configs/train.yaml"),
            logging_file=False,
            finalize=[f"$np.savetxt('told', {told})"],
            **given,
        )
    assert np.loadtxt("told").tolist() == [epochs, 2 * epochs, 0]
    assert (bundle / "models/model.pt").exists()


def test_a_planned_bundle_that_was_never_exported_learns_as_monai_label_runs_it(sliced):
    bundle = shutil.copytree(sliced.record.bundle, Path("b").absolute())
    handlers = ConfigParser.load_config_file(bundle / "configs/train.yaml")["train"]["handlers"]
    assert all(isinstance(each, dict) for each in handlers)
    cases = [{key: case.fields[key] for key in ("image", "label")} for case in sliced.split.train]
    given = {"train#trainer#max_epochs": 3, "train#dataset#data": cases, "validate#dataset#data": cases[:1]}
    given |= SMALL | {"epochs": 500, "steps_per_epoch": 2, "amp": False, "bundle_root": str(bundle), "device": "cpu"}
    told = ["$np.savetxt('told', (@validate#evaluator.state.epoch, @total_steps))"]
    with one_bundle(bundle):
        run_bundle(config_file=str(bundle / "configs/train.yaml"), logging_file=False, finalize=told, **given)
    assert np.loadtxt("told").tolist() == [3, 6] and (bundle / "models/model.pt").exists()


def test_a_fine_tuning_of_the_export_still_follows_its_epochs(shipped, sliced):
    run = api.train(shipped, data=sliced.record.settings.data, set={"epochs": 2, "steps_per_epoch": 3})
    assert [row["lr"] > 0 for row in run.metrics] == [True, True] and run.metrics[1]["lr"] < 0.004 / 5
    again = api.export(run, "again", check=False)
    handlers = [
        ConfigParser.load_config_file(each / "configs/train.yaml")["train"]["handlers"] for each in (shipped, again)
    ]
    assert len(handlers[0]) == len(handlers[1])


@pytest.mark.long
def test_each_file_takes_a_scan_to_its_mask(sliced, heard):
    bundle = api.export(sliced, "all", torchscript=True, onnx=True, on_event=heard)
    (trial,) = [event.values["trial"] for event in heard if "trial" in event.values]
    assert (trial["outcome"], trial["cases"], trial["balanced"]) == ("agrees", 2, False)
    assert trial["files"] == pytest.approx(
        dict.fromkeys(["models/model.ts", "models/model.onnx", "predict.py"], 1), 0.01
    )
    assert "python predict.py DATA/CASE.nii.gz RESULTS/CASE.nii.gz" in card_of(bundle)
    image = sliced.split.val[0].fields["image"]
    twofold = nib.load(image)
    twofold.set_qform(None, 0)
    twofold.header.set_sform(np.diag([-1.0, -1, 1, 1]))
    nib.save(nib.Nifti1Image(twofold.dataobj, None, twofold.header), "twofold.nii")
    subprocess.run([sys.executable, bundle / "predict.py", "twofold.nii", "twofold_mask.nii"], check=True)
    (own,) = api.predict(sliced, "twofold.nii", out="own").folder.glob("*.nii*")
    assert np.allclose(nib.load(own).affine, nib.load("twofold_mask.nii").affine)
    assert np.mean(nib.load(own).get_fdata() == nib.load("twofold_mask.nii").get_fdata()) > 0.999
    for arguments, reason in (
        ([image, image], "new file"),
        ([image, image, "mask.nii"], "takes 1 channel"),
    ):
        done = subprocess.run([sys.executable, bundle / "predict.py", *arguments], capture_output=True, text=True)
        assert done.returncode and reason in done.stderr
    tuned = api.train(bundle, data=sliced.record.settings.data, max_iterations=1)
    assert not (api.export(tuned, "again", check=False) / "predict.py").exists()


@pytest.mark.long
def test_the_script_paints_regions_from_several_files_in_an_untrained_export(heard):
    """Such a network finds nothing, so the trial has to shift the bias in each of the files too."""
    data = write_boxes(Path("scans"), channels=("t2", "flair"))
    options = {"images": ["t2", "flair"], "regions": "whole=1+2,core=2", "max_iterations": 1, "lr": 1e-6, "workers": 0}
    api.export(api.train(data=data, **options), "b", onnx=True, on_event=heard)
    (trial,) = [event.values["trial"] for event in heard if "trial" in event.values]
    assert (trial["outcome"], trial["balanced"], list(trial["files"])) == (
        "agrees",
        True,
        ["models/model.onnx", "predict.py"],
    )


@pytest.mark.long
def test_a_file_that_is_right_on_random_windows_but_not_on_a_scan_is_refused(sliced, monkeypatch, tmp_path):
    class Shallow(torch.nn.Module):
        def __init__(self, network):
            super().__init__()
            self.network = network

        def forward(self, image):
            return self.network(image).flip(2) if image.shape[4] == 8 else self.network(image)

    kind = programs.FORMATS["TorchScript"]
    wrong = replace(kind, write=lambda network, *rest: kind.write(Shallow(network), *rest))
    monkeypatch.setitem(programs.FORMATS, "TorchScript", wrong)
    with pytest.raises(InputError, match=r"with models/model\.ts, its mask differs"):
        api.export(sliced, "wrong", torchscript=True)
    assert not (tmp_path / "wrong").exists()


@pytest.mark.long
def test_the_script_is_left_out_where_it_would_do_other_steps(sliced, heard):
    folder = shutil.copytree(sliced.folder, "edited")
    with Path(folder, "bundle/scripts/transforms.py").open("a") as script:
        script.write("_SPIKE = 3\n")
    assert not (api.export(folder, "b", onnx=True, check=False, on_event=heard) / "predict.py").exists()
    assert "has no predict.py" in heard.text


@pytest.mark.long
def test_card_and_script_hold_a_picture_to_the_scale_of_training():
    random = np.random.default_rng(0)
    for number in range(4):
        mask = np.zeros((160, 160), np.uint8)
        mask[20 * number : 20 * number + 9, 30 * number : 30 * number + 5 + 8 * number] = 1
        save(Path(f"scans/images/p{number}.png"), (random.integers(50, size=mask.shape) + 99 * mask).astype(np.uint8))
        save(Path(f"scans/labels/p{number}.png"), mask)
    run = api.train(data="scans", epochs=1, set=SMALL | {"steps_per_epoch": 2})
    bundle = api.export(run, "b", onnx=True, check=False)
    save(Path("large.png"), random.integers(50, size=(400, 400), dtype=np.uint8))
    done = subprocess.run([sys.executable, bundle / "predict.py", "large.png", "m.png"], capture_output=True, text=True)
    assert "scale is unknown" in api.predict(run, "large.png", out="masks").failed["large"]
    assert "Resize it" in done.stderr and "shorter side is over 224" in card_of(bundle)


@pytest.mark.long
def test_the_script_refuses_a_ct_that_is_not_in_hounsfield_units():
    for number in range(4):
        image, mask = scan(number)
        save(Path(f"scans/images/p{number}.nii.gz"), np.where(Y < 4, -1000, image - 150).astype(np.int16), AFFINE)
        save(Path(f"scans/labels/p{number}.nii.gz"), mask, AFFINE)
    run = api.train(data="scans", max_iterations=1, workers=0)
    script = [sys.executable, api.export(run, "b", onnx=True, check=False) / "predict.py"]
    save(Path("shifted.nii.gz"), nib.load("scans/images/p0.nii.gz").get_fdata() + 1024, AFFINE)
    assert subprocess.run([*script, "scans/images/p0.nii.gz", "right.nii.gz"]).returncode == 0
    done = subprocess.run([*script, "shifted.nii.gz", "wrong.nii.gz"], capture_output=True, text=True)
    assert "Hounsfield" in done.stderr and done.returncode and not Path("wrong.nii.gz").exists()


def test_the_card_explains_each_step_that_is_a_function(scans):
    config = nested_config() | {"gain": 2}
    scaling = {"_target_": "Lambdad", "keys": "image", "func": "$lambda image: image * @gain"}
    config["train"]["load"] = [
        *config["train"]["load"],
        scaling,
        {"_target_": "NormalizeIntensityd", "keys": "image", "nonzero": True},
    ]
    run = api.train(write_bundle(Path("parent"), config), data=scans, max_iterations=1)
    card = card_of(api.export(run, "b", check=False))
    assert 'where={"gain": 2}' in card and "Standardise the intensities: `NormalizeIntensityd(nonzero=true)`" in card


def test_an_export_carries_the_removed_transforms_that_its_scripts_import(scans):
    config = nested_config()
    config["train"]["load"] = [config["train"]["load"][0], {"_target_": "scripts.own.with_channel"}]
    parent = write_bundle(Path("parent"), config)
    (parent / "scripts").mkdir(exist_ok=True)
    (parent / "scripts/own.py").write_text(
        "import monai.transforms\nfrom monai.transforms import (\n    AddChanneld,\n    Compose,\n)\n\n\n"
        "class with_channel(Compose):\n    def __init__(self):\n"
        "        super().__init__([AddChanneld('image'), monai.transforms.AddChannelD('label', True)])\n"
    )
    bundle = api.export(api.train(parent, data=scans, max_iterations=1), "b", check=False)
    use = "from scripts.own import *; import numpy; print(with_channel()({'image': numpy.ones((2, 3))})['image'].shape)"
    done = subprocess.run([sys.executable, "-c", use], cwd=bundle, capture_output=True, text=True)
    assert "[1, 2, 3]" in done.stdout, done.stderr
    assert not any("bundle_trainer" in file.read_text() for file in bundle.glob("scripts/*.py"))


def test_a_changed_transform_of_an_export_reaches_validation_as_in_its_parent(scans):
    config = nested_config()
    config["train"]["load"] = [*config["train"]["load"], {"_target_": "ScaleIntensityd", "keys": "image", "maxv": 1}]
    config["validate"]["dataset"]["transform"] = {"_target_": "Compose", "transforms": "%train#load"}
    run = api.train(write_bundle(Path("parent"), config), data=scans, max_iterations=1, lr=0.01)
    place = len(config["train"]["load"]) - 1
    changed = Bundle.read(api.export(run, "b", check=False), Settings(set={f"train#load#{place}#maxv": 5})).config
    assert changed[f"validate#dataset#transform#transforms#{place}#maxv"] == 5


def test_the_cards_fine_tuning_command_keeps_the_images_and_a_map_of_classes(monkeypatch):
    table = write_table("scans", count=16)
    header, *rows = table.read_text().splitlines()
    lines = [f"{header.replace('image', 'film')},grade", *(f"{row},{at % 3 * 2}" for at, row in enumerate(rows))]
    table.write_text("\n".join(lines))
    options = {"images": "film", "labels": "grade", "label_map": "2=1,4=1", "max_iterations": 1, "workers": 0}
    run = api.train(data=table, set={"block_inplanes": [8] * 4}, **options)
    bundle = api.export(run, "b", torchscript=True, check=False)
    _, *words = shlex.split(next(line for line in card_of(bundle).splitlines() if "bt train" in line))
    assert words == shlex.split("train . --images film --labels grade --data CASES")
    cases, out = str(table.absolute()), str(bundle.with_name("tuned"))
    monkeypatch.chdir(bundle)
    result = CliRunner().invoke(app, [*words[:-1], cases, "--max-iterations", "1", "--workers", "0", "--out", out])
    assert result.exit_code == 0, result.output
    assert Run(bundle.with_name("tuned")).record.before == pytest.approx(run.record.best.value)
