"""Read a DICOM series, and tell it from the RTSTRUCT and SEG files that lie near it."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from bundle_trainer.data.formats.extras import extra
from bundle_trainer.data.formats.readers import read_itk
from bundle_trainer.data.grid import TOLERANCE, Scan, lps_affine
from bundle_trainer.data.limits import limit_voxels
from bundle_trainer.data.names import scan_suffix, visible_files
from bundle_trainer.errors import InputError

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
    return header.get("Modality") not in _NOT_IMAGES


def is_slice(header: Any) -> bool:
    return "ImagePositionPatient" in header and int(header.get("NumberOfFrames") or 1) == 1


def referenced_series(header: Any) -> str | None:
    """Return the series on which an RTSTRUCT or SEG was drawn."""
    series = list(header.get("ReferencedSeriesSequence", ()))
    for frame in header.get("ReferencedFrameOfReferenceSequence", ()):
        for study in frame.get("RTReferencedStudySequence", ()):
            series += study.get("RTReferencedSeriesSequence", ())
    return str(series[0].get("SeriesInstanceUID")) if series else None


def read_dicom(path: Path) -> Scan:
    """Read a folder of slices as a volume, or one file as what it holds."""
    files = [file for file in visible_files(path) if is_dicom(file)] if path.is_dir() else [path]
    headers = {file: header for file in files if is_image(header := read_header(file))}
    if not headers:
        raise InputError("it holds no DICOM image. Name the folder with the slices of one series.")
    if broken := [file.name for file, header in headers.items() if "Rows" not in header]:
        raise InputError(f"{broken[0]} is truncated or no DICOM image. Export the series again.")
    if len(headers) == 1:
        return _read_file(*headers.popitem())
    if (count := len({header.get("SeriesInstanceUID") for header in headers.values()})) > 1:
        raise InputError(f"it holds {count} DICOM series, but a scan is one. Give each series a folder.")

    first = next(iter(headers.values()))
    limit_voxels([first.Columns, first.Rows, len(headers)])
    row, column = np.reshape(np.array(first.ImageOrientationPatient, float), (2, 3))
    normal = np.cross(row, column)
    positions = {file: np.array(header.ImagePositionPatient, float) for file, header in headers.items()}
    files = sorted(positions, key=lambda file: float(positions[file] @ normal))
    gaps = np.diff([positions[file] @ normal for file in files])
    usual, odd = np.quantile(gaps, 0.5, method="lower"), int(np.abs(gaps - np.median(gaps)).argmax())
    if usual < 1e-4 or np.abs(gaps - usual).max() > TOLERANCE * usual:
        raise InputError(
            f"its slices are {usual:.3g} mm apart, but {files[odd].name} and {files[odd + 1].name} are "
            f"{gaps[odd]:.3g} mm apart. Restore the missing slices, or remove the repeated ones."
        )
    step = (positions[files[-1]] - positions[files[0]]) / (len(files) - 1)
    axes = [row * float(first.PixelSpacing[1]), column * float(first.PixelSpacing[0]), step]
    array = np.stack([_read_file(file, headers[file]).array.T for file in files]).T
    return Scan(array, lps_affine(np.array(axes), positions[files[0]]))


def _read_file(path: Path, header: Any) -> Scan:
    pydicom = extra("pydicom", "DICOM files")
    frames = int(header.get("NumberOfFrames") or 1)
    limit_voxels([header.Columns, header.Rows, frames])
    syntax = header.file_meta.get("TransferSyntaxUID")
    if frames > 1 or syntax is None or syntax.is_compressed:  # SimpleITK brings every decoder; pydicom has few.
        scan = read_itk(path)
        return scan if frames > 1 else Scan(scan.array[..., 0])
    dataset = pydicom.dcmread(path)
    array = pydicom.pixels.apply_modality_lut(dataset.pixel_array, dataset).astype(np.float32).T
    return Scan(array if array.ndim == 3 else array[None])
