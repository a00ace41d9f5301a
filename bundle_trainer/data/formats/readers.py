"""Read NRRD, MHA and NPY."""

from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from bundle_trainer.data.grid import LPS_TO_RAS, Scan, lps_affine
from bundle_trainer.data.limits import limit_to_file, limit_voxels
from bundle_trainer.errors import InputError
from bundle_trainer.extras import extra

MILLIMETRES = {
    **dict.fromkeys(("", "mm", "millimeter", "millimetre", "pixel", "px", "voxel", "unknown"), 1.0),
    **dict.fromkeys(("m", "meter", "metre"), 1e3),
    **dict.fromkeys(("cm", "centimeter", "centimetre"), 10.0),
    **dict.fromkeys(("um", "µm", "μm", "micron", "micrometer", "micrometre"), 1e-3),
    **dict.fromkeys(("nm", "nanometer", "nanometre"), 1e-6),
}


def nrrd_header(file: BinaryIO) -> dict[str, Any]:
    """3D Slicer writes names in UTF-8, of which pynrrd by itself would drop all but ASCII."""
    return dict(extra("nrrd", "NRRD files").read_header(line.decode(errors="ignore") for line in file))


def read_nrrd(path: Path) -> tuple[Scan, dict[str, Any]]:
    nrrd = extra("nrrd", "NRRD files")
    with path.open("rb") as file:
        header = nrrd_header(file)
        limit_voxels(header["sizes"])
        array = nrrd.read_data(header, file, str(path))
    directions = header.get("space directions")
    if directions is not None:
        axes = [axis for axis, step in enumerate(directions) if step is not None and np.nansum(np.abs(step[:3]))][:3]
        steps = np.array([directions[axis][:3] for axis in axes])
        origin = header.get("space origin", np.zeros(steps.shape[1]))[:3]
        scale = _scale(header.get("space units", [])[:3])
    else:
        kinds = header.get("kinds", ["domain"] * array.ndim)
        axes = [axis for axis, kind in enumerate(kinds) if kind in ("domain", "space")][:3]
        steps = np.diag(np.nan_to_num(np.asarray(header.get("spacings", np.ones(array.ndim)))[axes], nan=1))
        origin = np.zeros(len(axes))
        scale = _scale([unit for axis, unit in enumerate(header.get("units", [])) if axis in axes])
    affine = lps_affine(steps, origin)
    space = header.get("space", "").lower()
    if space.startswith(("right-anterior-superior", "ras")):
        affine = LPS_TO_RAS @ affine
    elif space.startswith(("left-anterior-superior", "las")):
        affine[1] *= -1
    array = np.moveaxis(array, axes, range(len(axes)))
    array = np.moveaxis(array.reshape(*array.shape[: len(axes)], -1, order="F"), -1, 0)
    # ITK ignores the units, so a mask that was made with it has the image's numbers and no unit.
    return Scan(array, scale @ affine, (affine,)), header


def _scale(units: list[str]) -> np.ndarray:
    """Return the matrix that turns positions in these units into millimetres."""
    factors = np.ones(4)
    for axis, unit in enumerate(units):
        if (name := unit.lower().removesuffix("s")) not in MILLIMETRES:
            raise InputError(f"its unit of length, {unit!r}, is not supported. Give the header's sizes in mm.")
        factors[axis] = MILLIMETRES[name]
    return np.diag(factors)


def itk_reader(path: Path) -> Any:
    """Return SimpleITK's reader for a file, once it has read the header."""
    sitk = extra("SimpleITK", "MHA, multi-frame and compressed DICOM files")
    sitk.ProcessObject.SetGlobalWarningDisplay(False)
    reader = sitk.ImageFileReader()
    reader.SetFileName(str(path))
    reader.ReadImageInformation()
    limit_voxels([*reader.GetSize(), reader.GetNumberOfComponents()])
    return reader


def itk_affine(reader: Any) -> np.ndarray:
    rank = reader.GetDimension()
    steps = np.reshape(reader.GetDirection(), (rank, rank)) * reader.GetSpacing()
    return lps_affine(steps.T[:3, :3], reader.GetOrigin()[:3])


def read_itk(path: Path) -> Scan:
    return from_itk(itk_reader(path).Execute())


def from_itk(image: Any) -> Scan:
    array = extra("SimpleITK", "MHA files").GetArrayFromImage(image).T
    array = array[None] if image.GetNumberOfComponentsPerPixel() == 1 else array
    if array.ndim > 4:
        array = np.moveaxis(array, 0, -1)
        array = np.moveaxis(array.reshape(*array.shape[:3], -1, order="F"), -1, 0)
    return Scan(array, _without_forms(image) if _lacks_forms(image) else itk_affine(image))


def _lacks_forms(image: Any) -> bool:
    """Tell whether ITK has read a NIfTI file without a sform or a qform, and still has the place that it made up."""
    codes = [image.GetMetaData(key) for key in ("sform_code", "qform_code") if image.HasMetaDataKey(key)]
    is_as_read = not any(image.GetOrigin()) and image.GetDirection() == tuple(np.eye(image.GetDimension()).flat)
    return codes == ["0", "0"] and is_as_read


def _without_forms(image: Any) -> np.ndarray:
    """Return the place that nibabel makes up for such a file, which is mirrored against ITK's."""
    from nibabel.volumeutils import shape_zoom_affine

    return np.asarray(shape_zoom_affine(image.GetSize(), image.GetSpacing()))


def read_npy(path: Path) -> Scan:
    with path.open("rb") as file:
        version = np.lib.format.read_magic(file)
        read_header = np.lib.format.read_array_header_1_0 if version == (1, 0) else np.lib.format.read_array_header_2_0
        shape, _, dtype = read_header(file)
    limit_to_file(path, shape, dtype.itemsize)
    return from_array(np.load(path, allow_pickle=False))


def from_array(array: np.ndarray) -> Scan:
    if array.ndim == 4:
        return Scan(array if array.shape[0] <= array.shape[-1] else np.moveaxis(array, -1, 0))
    return Scan(array[None])
