"""Find the scans below a folder. A DICOM series counts as one."""

import os
import statistics
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bundle_trainer.data import limits
from bundle_trainer.data.formats import dicom
from bundle_trainer.data.names import is_junk, scan_suffix, stem
from bundle_trainer.errors import InputError
from bundle_trainer.extras import MissingExtra


@dataclass(frozen=True)
class Entry:
    """A scan, and the folders between the root and it. `series` is its own DICOM series, or the one it outlines.

    `modality` is DICOM's. `structures` has the name and file of each, where several masks stand as one.
    """

    path: str
    folders: tuple[str, ...]
    stem: str
    series: str | None = None
    segments: bool = False
    modality: str = ""
    structures: tuple[tuple[str, str], ...] = ()

    @property
    def relative(self) -> str:
        return "/".join([*self.folders, self.path.rpartition("/")[2]])


def find_scans(root: Path) -> list[Entry]:
    entries: list[Entry] = []
    waiting: list[tuple[Path, tuple[str, ...], frozenset[int]]] = [(root, (), frozenset())]
    count = 0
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
            elif suffix not in ("", ".dcm"):
                entries.append(Entry(item.path, parts, stem(item.name), segments=suffix == ".seg.nrrd"))
            elif dicom.is_dicom(Path(item.path)):
                slices.append(Path(item.path))
        entries += _dicom_entries(sorted(slices), parts)
    return sorted(entries, key=lambda entry: entry.path)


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
