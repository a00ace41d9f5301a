"""The runs in `fixtures` that ff8405c wrote: the scans of each, and its predictions as in `expected.json`."""

from pathlib import Path

import nibabel as nib
import numpy as np
from scan_files import save
from whole_image_files import read_rows, save_rows, write_table


def write_boxes(root, values=(1, 2), channels=("image",), ignored=None, shape=(12, 12, 12), spacing=(1.0, 1.0, 1.5)):
    """Write six volumes with two boxes each, and return their table.

    Every other one is stored from right to left. A second channel shows the boxes dark. One slice is `ignored`.
    """
    random, rows = np.random.default_rng(0), []
    for number in range(6):
        mask = np.zeros(shape, np.int16)
        mask[1 + number % 2 : 6, 2:9, 1:-2], mask[7:11, 3 + number % 3 : 11, 2:-1] = 1, 2
        files = {name: (-1) ** at * mask + random.normal(0, 0.3, shape) for at, name in enumerate(channels)}
        files = {name: voxels.astype(np.float32) for name, voxels in files.items()}
        files["label"] = np.array([0, *values], np.int16)[mask]
        if ignored:
            files["label"][:, :, 3] = ignored
        step = -1 if number % 2 else 1
        for name, voxels in files.items():
            save(root / name / f"c{number}.nii.gz", voxels[::step], np.diag([step * spacing[0], *spacing[1:], 1]))
        rows.append({name: f"{name}/c{number}.nii.gz" for name in files})
    return save_rows(root / "cases.csv", rows)


# Each fixture, and the function that writes its scans and returns their table.
SCANS = {
    "format2_planned": lambda root: write_boxes(root, values=(3, 7)),
    "format2_findings": lambda root: write_table(root, count=24, blanks=True),
    "format2_sweep": lambda root: write_boxes(root, values=(1, 255), channels=("t2", "flair")),
    "format2_folds": lambda root: write_boxes(root, ignored=9),
}


def predictions_in(folder):
    """Return the masks that `bt predict` wrote, by name, and the rows of its table, without their folders."""
    masks = {}
    for file in sorted(folder.glob("*.nii.gz")):
        mask = nib.load(file)
        voxels = " ".join(map(str, np.asarray(mask.dataobj).astype(int).ravel()))
        masks[file.name] = {"shape": list(mask.shape), "affine": mask.affine.tolist(), "voxels": voxels}
    rows = read_rows(folder / ("volumes.csv" if masks else "predictions.csv"))
    return masks, [{column: _value_of(cell) for column, cell in row.items()} for row in rows]


def _value_of(cell):
    try:
        return float(cell)
    except ValueError:
        return Path(cell).name
