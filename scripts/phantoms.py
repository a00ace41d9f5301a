"""Generate synthetic scans: a bright and a dim ellipsoid in noise. They show that training works, and no more."""

import argparse
import json
from pathlib import Path

import nibabel as nib
import numpy as np


def phantom(random: np.random.Generator, shape: tuple[int, ...], classes: int) -> tuple[np.ndarray, np.ndarray]:
    grid = np.stack(np.meshgrid(*(np.linspace(0, 1, size) for size in shape), indexing="ij"), axis=-1)
    label = np.zeros(shape, np.uint8)
    for value in range(1, classes):
        centre, radii = random.uniform(0.3, 0.7, 3), random.uniform(0.14, 0.24, 3)
        centre[1] = (value - 0.5) / (classes - 1) * 0.7 + 0.15
        label[(((grid - centre) / radii) ** 2).sum(axis=-1) < 1] = value
    shading = grid @ random.uniform(-0.3, 0.3, 3)
    image = 100 * random.uniform(0.5, 2) * (1 + label + shading + random.normal(0, 0.6, shape))
    return image.astype(np.float32), label


def write_phantoms(folder: Path, count: int, shape: tuple[int, ...] = (32, 48, 32), classes: int = 3) -> Path:
    """Write `count` phantoms in the Decathlon's layout, and return the datalist."""
    random = np.random.default_rng(0)
    cases = []
    for number in range(count):
        case = {key: f"{key}sTr/synthetic_{number:03}.nii.gz" for key in ("image", "label")}
        for path, voxels in zip(case.values(), phantom(random, shape, classes), strict=True):
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            volume = nib.Nifti1Image(voxels, np.eye(4))
            volume.header["descrip"] = b"synthetic phantom"
            nib.save(volume, folder / path)
        cases.append(case)
    description = {
        "name": "Synthetic phantoms",
        "description": "Synthetic: generated ellipsoids in noise, not scans of anyone.",
        "labels": {"0": "background"} | {str(value): f"ellipsoid_{value}" for value in range(1, classes)},
        "training": cases,
    }
    (folder / "dataset.json").write_text(json.dumps(description, indent=2))
    return folder / "dataset.json"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--count", type=int, default=40)
    parser.add_argument("--shape", type=int, nargs=3, default=(32, 48, 32))
    parser.add_argument("--classes", type=int, default=3, help="with the background")
    arguments = parser.parse_args()
    datalist = write_phantoms(arguments.folder, arguments.count, tuple(arguments.shape), arguments.classes)
    print(f"Wrote {arguments.count} synthetic phantoms: {datalist}")
