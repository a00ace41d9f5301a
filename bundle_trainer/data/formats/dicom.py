"""Tell what a DICOM file holds: an image, a mask, or neither."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from bundle_trainer.data.names import scan_suffix
from bundle_trainer.extras import extra

MASKS = ("RTSTRUCT", "SEG")
_NOT_IMAGES = (*MASKS, "RTDOSE", "RTPLAN", "SR", "PR", "KO", "REG")


def is_dicom(path: Path) -> bool:
    """Scanners often write no ending, so a file whose name says nothing is asked for its signature."""
    if suffix := scan_suffix(path):
        return suffix == ".dcm"
    if not os.access(path, os.R_OK) or not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(132)[128:] == b"DICM"


def read_header(path: Path, tags: Sequence[str] | None = None) -> Any:
    pydicom = extra("pydicom", "DICOM files")
    return pydicom.dcmread(path, stop_before_pixels=True, specific_tags=tags, force=True)


def is_image(header: Any) -> bool:
    """A file that is cut off before its pixels counts as an image, so that reading it names the fault."""
    if header.get("Modality") in _NOT_IMAGES:
        return False
    kind = header.get("SOPClassUID")
    return "BitsAllocated" in header or "Modality" not in header or not kind or "Image Storage" in kind.name


def is_slice(header: Any) -> bool:
    return "ImagePositionPatient" in header and int(header.get("NumberOfFrames") or 1) == 1


def referenced_series(header: Any) -> str | None:
    """Return the series on which an RTSTRUCT or SEG was drawn."""
    series = list(header.get("ReferencedSeriesSequence", ()))
    for frame in header.get("ReferencedFrameOfReferenceSequence", ()):
        for study in frame.get("RTReferencedStudySequence", ()):
            series += study.get("RTReferencedSeriesSequence", ())
    return str(series[0].get("SeriesInstanceUID")) if series else None
