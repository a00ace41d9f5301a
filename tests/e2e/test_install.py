import json
import subprocess
import sys
import zipfile
from importlib.metadata import version
from pathlib import Path

import nibabel as nib
import pytest
from support import bt, write_scans

from bundle_trainer import api
from bundle_trainer.errors import InputError

ROOT = Path(__file__).parents[2]


def test_help_imports_nothing_heavy():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "bundle_trainer", "train", "--help"], capture_output=True, text=True
    )
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "--epochs" in done.stdout and "typer" in imported
    assert not imported & {"torch", "monai", "numpy", "pydantic", "bundle_trainer.api"}


def test_bad_input_is_exit_2_with_one_json_document():
    done = bt("train", "absent", "--epochs", "many", "--json", code=2)
    assert "--epochs cannot be 'many'" in done.stderr and "--epochs" in json.loads(done.stdout)["error"]


def test_env_names_the_versions():
    assert (api.env()["torch"], api.env()["gpus"]) == (version("torch"), [])


def test_new_works_from_a_wheel_and_overwrites_nothing(tmp_path):
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True)
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(tmp_path / "site")
    marker = tmp_path / "site" / "bundle_trainer" / "starters" / "seg3d" / "from_the_wheel"
    marker.touch()
    bt("new", "seg3d", "b", env={"PYTHONPATH": str(tmp_path / "site")})
    assert (tmp_path / "b" / marker.name).exists() and (tmp_path / "b" / "configs" / "train.yaml").exists()
    with pytest.raises(InputError, match="already exists"):
        api.new("seg3d", "b")
    with pytest.raises(InputError, match="Did you mean seg3d"):
        api.new("seg3", "c")


@pytest.mark.long
def test_stock_monai_trains_evaluates_and_infers_with_the_starter(tmp_path):
    bundle, data = api.new("seg3d", tmp_path / "b"), write_scans(tmp_path / "scans", count=5).parent
    small = {
        "bundle_root": str(bundle),
        "dataset_dir": str(data),
        "patch_size": [16] * 3,
        "network_def#filters": [4] * 4,
    }
    small["logging_file"] = False
    script = "import json, sys, monai.bundle\nfor each in json.loads(sys.argv[1]): monai.bundle.run(**each)"
    stages = [["train"], ["train", "evaluate"], ["inference"]]
    calls = [
        small | {"config_file": [f"{bundle}/configs/{name}.yaml" for name in names], "epochs": 1} for names in stages
    ]
    subprocess.run([sys.executable, "-c", script, json.dumps(calls)], check=True)
    assert "val_mean_dice" in (bundle / "eval" / "metrics.csv").read_text()
    assert nib.load(bundle / "eval" / "case0_image_seg.nii.gz").shape == (12, 12, 12)
