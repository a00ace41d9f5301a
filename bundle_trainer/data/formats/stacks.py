"""Read and write a TIFF of several pages as a volume, and the calibration of any TIFF."""

from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, BinaryIO
from xml.etree import ElementTree

import numpy as np
import tifffile

from bundle_trainer.data.formats.readers import MILLIMETRES
from bundle_trainer.data.grid import Scan, lps_affine
from bundle_trainer.data.limits import limit_voxels
from bundle_trainer.data.names import BARE_STACK, STACK
from bundle_trainer.errors import InputError


@lru_cache(maxsize=4096)
def stack_format(path: str, changed: int) -> str | None:
    """Return None for a picture. A file that has `changed` is opened again."""
    try:
        with tifffile.TiffFile(path) as file:
            return (STACK if _spacing(file) else BARE_STACK) if _depths(file.series[0]) or _pages(file) else None
    except Exception:  # Reading it says what is wrong.
        return None


def _depths(series: Any) -> list[str]:
    return [axis for axis, size in zip(series.axes, series.shape, strict=True) if axis not in "YXSC" and size > 1]


def _pages(file: Any) -> list[Any]:
    """Return the pages of a stack that was written one at a time, and in which each is therefore a series."""
    alike = [each for each in file.series if each.shape == file.series[0].shape and each.axes == "YX"]
    return alike if len(alike) == len(file.series) > 1 else []


def _spacing(file: Any) -> list[float] | None:
    """Time is no distance."""
    return _imagej_sizes(file) or None if _depths(file.series[0]) == ["Z"] else None


def _imagej_sizes(file: Any) -> list[float]:
    """ImageJ leaves out a depth of 1."""
    said = file.imagej_metadata or {}
    units = [_millimetres(said.get(name, said.get("unit", ""))) for name in ("unit", "yunit", "zunit")]
    if not all(units):
        return []
    sizes = [*(1 / each for each in file.pages.first.resolution), abs(said.get("spacing", 1))]
    return [size * unit for size, unit in zip(sizes, units, strict=True)]


def _millimetres(unit: object) -> float:
    """Return 0 for what is no unit of length."""
    name = str(unit).lower().replace("\\u00b5", "u").removesuffix("s")
    return 0 if name in ("", "pixel", "px", "voxel", "unknown") else MILLIMETRES.get(name, 0)


def pixel_sizes(path: str) -> list[float]:
    """Return the width and the height of a picture's pixels in mm, if ImageJ or OME states them."""
    with suppress(Exception), tifffile.TiffFile(path) as file:  # Reading it says what is wrong.
        if not file.ome_metadata:
            return _imagej_sizes(file)[:2]
        said = next(ElementTree.fromstring(file.ome_metadata).iterfind(".//{*}Pixels")).attrib
        names = ("PhysicalSizeX", "PhysicalSizeY")
        return [float(said[name]) * _millimetres(said.get(f"{name}Unit", "um")) for name in names]
    return []


def read_stack(path: Path, as_mask: bool) -> Scan:
    with tifffile.TiffFile(path) as file:
        series = file.series[0]
        limit_voxels((len(file.series), *series.shape))
        if pages := _pages(file):
            return Scan(np.stack([page.asarray() for page in pages]).T[None])
        if len(depths := _depths(series)) > 1:
            raise InputError(f"it has the axes {series.axes}, but a volume has three. Save each time point by itself.")
        spacing, axes = _spacing(file), [series.axes.index(axis) for axis in ("X", "Y", *depths)]
        array = np.moveaxis(series.asarray(maxworkers=1), axes, (-3, -2, -1))
    array = array.reshape(-1, *array.shape[-3:])
    array = array[:1] if as_mask and all(np.array_equal(array[0], each) for each in array[1:]) else array
    affine = lps_affine(np.diag(spacing), [0, 0, 0]) if spacing else None
    return Scan(array.astype(np.uint8) if array.dtype == bool else array, affine)


def write_stack(voxels: np.ndarray, spacing: tuple[float, ...] | None, file: BinaryIO) -> None:
    """`voxels` have x first, and perhaps a last axis for classes."""
    pages = voxels.T if voxels.ndim == 3 else voxels.transpose(2, 3, 1, 0)
    pages = pages if pages.dtype in (np.uint8, np.uint16) else pages.astype(np.float32)
    metadata = {"axes": "ZYX" if voxels.ndim == 3 else "ZCYX"} | (
        {"spacing": spacing[2], "unit": "mm"} if spacing else {}
    )
    resolution = (1 / spacing[0], 1 / spacing[1]) if spacing else None
    tifffile.imwrite(file, pages, imagej=True, resolution=resolution, metadata=metadata)
