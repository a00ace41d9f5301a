"""A label that is a folder with a mask for each object. It is read as one mask that numbers them."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np

from bundle_trainer.data.formats.dicom import is_dicom
from bundle_trainer.data.grid import Scan, mismatch
from bundle_trainer.data.names import scan_suffix, visible_files
from bundle_trainer.errors import InputError


def object_files(folder: Path) -> list[Path]:
    """Return nothing for a file, or for a folder of DICOM."""
    files = [file for file in visible_files(folder) if scan_suffix(file)] if folder.is_dir() else []
    return [] if files and is_dicom(files[0]) else sorted(files)


def read_objects(files: list[Path], read: Callable[[Path], Scan]) -> Scan:
    """Where objects overlap, the smaller one wins."""
    first, places = None, {}
    for file in files:
        mask = read(file)
        first = first or mask
        if difference := mismatch(mask, first, str(file), files[0].name):
            raise InputError(f"{difference}. Export each object's mask on the image's grid.")
        flat = mask.array.ravel(order="F")
        places[file] = np.flatnonzero(flat != 0)
        if len(mask.array) > 1 or (flat[places[file]] != flat[places[file][:1]]).any():
            raise InputError(
                f"{file} holds several values, but the mask of one object holds 0 and one other. Save it so."
            )
    assert first
    numbers = np.zeros(first.array.size, np.min_scalar_type(len(files)))
    for number, own in sorted(enumerate(places.values(), 1), key=lambda pair: -len(pair[1])):
        numbers[own] = number
    for number, (file, own) in enumerate(places.items(), 1):
        if 2 * np.count_nonzero(numbers[own] == number) < len(own):
            other = files[np.bincount(numbers[own][numbers[own] != number]).argmax() - 1]
            raise InputError(
                f"{file} lies mostly on other objects, such as {other.name}. Keep one mask for each object."
            )
    overlaps = sum(map(len, places.values())) > np.count_nonzero(numbers)
    notes = {"objects overlap": "has objects that overlap. What they share goes to the smaller."} if overlaps else {}
    return replace(
        first, array=numbers.reshape(first.array.shape, order="F"), notes={**first.notes, **notes}, palette={}
    )
