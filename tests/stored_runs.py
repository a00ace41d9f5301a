"""The stored runs in `fixtures`: the scans that each was trained on, and its results in the form of `expected.json`."""

import shutil
from pathlib import Path

import nibabel as nib
import numpy as np
from PIL import Image
from slice_files import write_slices
from support import rows, write_scans

FIXTURES = Path(__file__).parent / "fixtures"


def write_volumes(folder):
    write_scans(folder, count=6)
    return sorted(folder.glob("*_image.nii.gz"))


def write_patients(folder):
    write_slices(folder)
    return sorted((folder / "img").iterdir())


# Each fixture with an `expected.json`, and the function that writes its scans and returns their images.
SCANS = {
    "format1_slices": write_patients,
    "format1_steps": write_volumes,
    "format1_folds": write_volumes,
    "format2": write_volumes,
}


def unpack(name, home):
    """Copy a fixture to `home`, as if it had been written there. Its scans are still to be written."""
    shutil.copytree(FIXTURES / name, home)
    for file in (home / "run").rglob("*.json"):
        file.write_text(file.read_text().replace("/fixture", str(home)))
    return home


def metrics_of(folder):
    """Return the metrics of a run, under `.`, or those of each fold, under its folder's name."""
    runs = sorted(file.parent for file in folder.rglob("metrics.jsonl"))
    return {str(run.relative_to(folder)): rows(run) for run in runs}


def describe_mask(file):
    """Return a mask's shape, and the flat positions of each value other than the background."""
    mask = np.asarray(Image.open(file) if file.suffix == ".png" else nib.load(file).dataobj)
    positions = {str(int(value)): np.flatnonzero(mask == value).tolist() for value in np.unique(mask) if value}
    return {"shape": list(mask.shape), "positions": positions}
