"""Generate one tiny case of each kind that the model zoo takes. They show that training runs, and no more."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
from PIL import Image

# Given a path without an ending and the case's number, writes the case's files and returns its fields.
Kind = Callable[[Path, int], dict[str, Any]]


def _slabs(number: int, shape: Sequence[int], values: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
    """Return an image between 0 and 255, and its mask: a central block with one slab for each value."""
    mask = np.zeros(shape, np.uint8)
    block = mask[tuple(slice(size // 4, size * 3 // 4) for size in shape)]
    for slab, value in zip(np.array_split(block, len(values)), values, strict=True):
        slab[:] = value
    image = np.random.default_rng(number).uniform(1, 120, shape) + 120 * (mask > 0)
    return image.astype(np.float32), mask


def _save(stem: Path, ending: str, voxels: np.ndarray, spacing: Sequence[float] = (1, 1, 1)) -> str:
    path = f"{stem}_{ending}"
    if ending.endswith(".npy"):
        np.save(path, voxels)
    elif ending.endswith(".png"):
        Image.fromarray(voxels.astype(np.uint8)).save(path)
    else:
        nib.save(nib.Nifti1Image(voxels, np.diag([*spacing, 1])), path)
    return path


def _coloured(image: np.ndarray) -> np.ndarray:
    return np.stack([image, image * 0.8, image * 0.6], axis=-1)


def volumes(
    size: int = 32,
    values: Sequence[int] = (1,),
    spacing: Sequence[float] = (1, 1, 1),
    fields: Sequence[str] = ("image",),
    modalities: int = 1,
) -> Kind:
    """A volume in each of `fields`, and a mask."""

    def write(stem: Path, number: int) -> dict[str, Any]:
        image, mask = _slabs(number, (size,) * 3, values)
        image = np.stack([image + step for step in range(modalities)], axis=-1) if modalities > 1 else image
        images = {field: _save(stem, f"{field}.nii.gz", image, spacing) for field in fields}
        return images | {"label": _save(stem, "label.nii.gz", mask, spacing)}

    return write


def pictures(size: int, colour: bool = False, label: str | None = None, field: str = "image") -> Kind:
    """A picture whose `label` is a `mask`, a `class` or nothing."""

    def write(stem: Path, number: int) -> dict[str, Any]:
        image, mask = _slabs(number, (size, size), (1,))
        case: dict[str, Any] = {field: _save(stem, "image.png", _coloured(image) if colour else image)}
        if label:
            case["label"] = _save(stem, "label.png", mask) if label == "mask" else number % 2
        return case

    return write


def arrays(size: int, values: Sequence[int], points: bool = False) -> Kind:
    """A slice as an array, with a mask or with one pixel for each landmark."""

    def write(stem: Path, number: int) -> dict[str, Any]:
        image, mask = _slabs(number, (size, size), values)
        if points:
            mask[:] = 0
            mask[size // 2, size // 3 : size // 3 + 4 * len(values) : 4] = values
        return {"image": _save(stem, "image.npy", image), "label": _save(stem, "label.npy", mask)}

    return write


def boxes(size: int) -> Kind:
    """A volume with one box, as its centre and its sides in LPS millimetres."""

    def write(stem: Path, number: int) -> dict[str, Any]:
        image, _ = _slabs(number, (size,) * 3, (1,))
        box = [-size / 2, -size / 2, size / 2, 8.0, 8.0, 8.0]
        return {"image": _save(stem, "image.nii.gz", image), "box": [box], "label": [0]}

    return write


def latents(size: int) -> Kind:
    """A volume as an autoencoder compresses it, with the full-sized mask and the body region that condition it."""

    def write(stem: Path, number: int) -> dict[str, Any]:
        image = np.random.default_rng(number).normal(size=(size, size, size, 4)).astype(np.float32)
        _, mask = _slabs(number, (4 * size,) * 3, (1,))
        files = {"image": _save(stem, "image.nii.gz", image), "label": _save(stem, "label.nii.gz", mask)}
        regions = {"top_region_index": [0, 1, 0, 0], "bottom_region_index": [0, 0, 1, 0]}
        return files | regions | {"dim": list(mask.shape), "spacing": [1.0, 1.0, 1.0]}

    return write


def nucleus(size: int) -> Kind:
    """A stained patch whose mask holds one nucleus, and 255 for its neighbours."""

    def write(stem: Path, number: int) -> dict[str, Any]:
        image, mask = _slabs(number, (size, size), (value := 1 + number % 2, 255))
        files = {"image": _save(stem, "image.png", _coloured(image)), "label": _save(stem, "label.png", mask)}
        return files | {"mask_value": value}

    return write


def nuclei(size: int) -> Kind:
    """A stained patch with a map of instances and a map of their types."""

    def write(stem: Path, number: int) -> dict[str, Any]:
        image, mask = _slabs(number, (size, size), (1, 2, 3))
        maps = {field: _save(stem, f"{field}.npy", mask[..., None]) for field in ("label_inst", "label_type")}
        return {"image": _save(stem, "image.npy", _coloured(image))} | maps

    return write


def film(stem: Path, number: int) -> dict[str, Any]:
    """One slice at three times."""
    return {"image": _save(stem, "film.nii.gz", np.random.default_rng(number).random((256, 256, 1, 3), np.float32))}
