"""Find the scans below a folder. A DICOM series counts as one."""

import os
import statistics
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from bundle_trainer.data import limits
from bundle_trainer.data.formats import dicom, hdf5
from bundle_trainer.data.names import HDF5, is_junk, scan_suffix, stem
from bundle_trainer.data.sidecars import (
    lists_a_side,
    may_list_a_side,
    sides_in_lists,
    sides_within_training,
)
from bundle_trainer.data.sides import sides_of_files
from bundle_trainer.errors import InputError
from bundle_trainer.extras import MissingExtra


@dataclass(frozen=True)
class Entry:
    """A scan, and the folders between the root and it. `series` is its own DICOM series, or the one it outlines.

    `modality` is DICOM's. `structures` has the name and file of each, where several masks stand as one. `side` is
    the part of the split for which its folders are named.
    """

    path: str
    folders: tuple[str, ...]
    stem: str
    series: str | None = None
    segments: bool = False
    modality: str = ""
    structures: tuple[tuple[str, str], ...] = ()
    side: str | None = field(default=None, compare=False)

    @property
    def relative(self) -> str:
        return "/".join([*self.folders, self.path.rpartition("/")[2]])


def find_scans(root: Path, others: list[str] | None = None, with_sides: bool = True) -> list[Entry]:
    """`others` gets the files of any other kind. Lists of sides are read only `with_sides`."""
    entries: list[Entry] = []
    waiting: list[tuple[Path, tuple[str, ...], frozenset[int]]] = [(root, (), frozenset())]
    count, lists = 0, []
    while waiting:
        folder, parts, above = waiting.pop()
        try:
            status = folder.stat()
            items = [item for item in os.scandir(folder) if not is_junk(item.name)]
        except OSError as error:
            raise InputError(f"Cannot list {folder}: {error.strerror}. Correct its permissions.") from None
        if (identity := hash((status.st_dev, status.st_ino))) in above:
            continue  # A link back to a parent.
        count += len(items)
        if len(parts) > limits.FOLDER_DEPTH or count > limits.FOLDER_FILES:
            raise InputError(
                f"{root} is more than {limits.FOLDER_DEPTH} folders deep or holds more than "
                f"{limits.FOLDER_FILES:,} files. Give the dataset's own folder, or a list of its cases."
            )
        slices = []
        for item in items:
            suffix = scan_suffix(item.name)
            if item.is_dir():
                waiting.append((Path(item.path), (*parts, stem(item.name)), above | {identity}))
            elif lists_a_side(item.name):
                lists.append(item.path)
            elif suffix in HDF5:
                entries += _hdf5_entries(item.path, parts, others)
            elif suffix not in ("", ".dcm"):
                entries.append(Entry(item.path, parts, stem(item.name), segments=suffix == ".seg.nrrd"))
            elif dicom.is_dicom(Path(item.path)):
                slices.append(Path(item.path))
            else:
                lists += [item.path] if len(parts) < 2 and may_list_a_side(item.name) else []
                if others is not None:
                    others.append(item.path)
        entries += _dicom_entries(sorted(slices), parts)
    sides = sides_of_files([(entry.folders, entry.stem) for entry in entries])
    names = [(*entry.folders, entry.stem) for entry in entries]
    if with_sides and not any(sides):
        sides = sides_in_lists(root, lists, names)
    elif with_sides and "train" in sides:
        listed = sides_within_training(root, lists, names, set(sides), "test" in sides)
        sides = [own or side if side == "train" else side for side, own in zip(sides, listed, strict=True)]
    entries = [replace(entry, side=side) if side else entry for entry, side in zip(entries, sides, strict=True)]
    return sorted(entries, key=lambda entry: entry.path)


def _hdf5_entries(path: str, parts: tuple[str, ...], others: list[str] | None) -> Iterator[Entry]:
    """One file may hold an image and its mask. Its path then pairs the two, as a series does in DICOM."""
    has_image, has_mask = hdf5.contents(path)
    if has_image:
        yield Entry(path, parts, stem(path), path if has_mask else None)
    if has_mask:
        yield Entry(path, parts, stem(path), path if has_image else None, segments=True)
    if others is not None and not (has_image or has_mask):
        others.append(path)


def _dicom_entries(files: list[Path], parts: tuple[str, ...]) -> Iterator[Entry]:
    images: dict[Path, Any] = {}
    for file in files:
        try:
            header = dicom.read_header(file, _TAGS)
        except MissingExtra:
            raise
        except Exception:  # The check reads it again, and names it.
            images[file] = None
            continue
        if header.get("Modality") in dicom.MASKS:
            yield Entry(str(file), parts, stem(file), dicom.referenced_series(header), segments=True)
        elif dicom.is_image(header):
            images[file] = header
    series = [header.get("SeriesInstanceUID") for header in images.values() if header and dicom.is_slice(header)]
    modalities = {file: _modality(header) for file, header in images.items() if header}
    if len(series) > len(set(series)):
        folder, modality = files[0].parent, statistics.mode(modalities.values())
        yield Entry(str(folder), parts[:-1], stem(folder), str(statistics.mode(series)), modality=modality)
    else:
        for file, header in images.items():
            own = header.get("SeriesInstanceUID") if header else None
            yield Entry(str(file), parts, stem(file), own, modality=modalities.get(file, ""))


def _modality(header: Any) -> str:
    code = str(header.get("Modality") or "")
    return "PET" if code == "PT" else code


_TAGS = (
    "Modality",
    "SOPClassUID",
    "BitsAllocated",
    "SeriesInstanceUID",
    "ImagePositionPatient",
    "NumberOfFrames",
    "ReferencedSeriesSequence",
    "ReferencedFrameOfReferenceSequence",
)
