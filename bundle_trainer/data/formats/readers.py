"""Read one file of voxels, in any format but DICOM."""

import gzip
import math
from pathlib import Path
from typing import Any

import numpy as np

from bundle_trainer.data.formats.extras import extra
from bundle_trainer.data.grid import LPS_TO_RAS, Scan, lps_affine
from bundle_trainer.data.limits import limit_voxels
from bundle_trainer.data.wording import times
from bundle_trainer.errors import InputError

_BEST_DEFLATE = 1032  # No gzip stream expands by more than this factor.


def read_nifti(path: Path) -> Scan:
    import nibabel

    packed = path.name.lower().endswith(".gz")
    with gzip.open(path) if packed else path.open("rb") as file:
        start = file.read(348)
        file.seek(0)
        kind = nibabel.Nifti1Image if start[344:347] == b"n+1" else nibabel.Nifti2Image
        if kind is nibabel.Nifti2Image and start[4:7] != b"n+2":
            raise InputError("it has no NIfTI header. Copy or export it again.")
        image: Any = kind.from_file_map(kind.make_file_map({"image": file}), mmap=False)
        _fits(path, image.shape, image.get_data_dtype().itemsize, packed)
        array = np.asanyarray(image.dataobj)
        file.read(2**16)  # gzip tests its checksum only at the end of the stream.
    if array.dtype.names:
        array = np.stack([array[name] for name in array.dtype.names], axis=-1)
    if array.ndim <= 3:
        return Scan(array[None], image.affine)
    return Scan(np.moveaxis(array.reshape(*array.shape[:3], -1, order="F"), -1, 0), image.affine)


def read_nrrd(path: Path) -> tuple[Scan, dict[str, Any]]:
    nrrd = extra("nrrd", "NRRD files")
    with path.open("rb") as file:
        header = nrrd.read_header(file)
        limit_voxels(header["sizes"])
        array = nrrd.read_data(header, file, str(path))
    directions = header.get("space directions")
    if directions is not None:
        spatial = [step is not None and not np.isnan(step).any() for step in directions]
        origin = header.get("space origin", np.zeros(len(directions[spatial.index(True)])))
        affine = lps_affine([step for step, real in zip(directions, spatial, strict=True) if real], origin)
        space = header.get("space", "").lower()
        if space in ("right-anterior-superior", "ras"):
            affine = LPS_TO_RAS @ affine
        elif space in ("left-anterior-superior", "las"):
            affine[1] *= -1
    else:
        kinds = header.get("kinds", ["domain"] * min(array.ndim, 3) + ["list"] * (array.ndim - 3))
        spatial = [kind in ("domain", "space") for kind in kinds]
        steps = np.nan_to_num(np.asarray(header.get("spacings", np.ones(array.ndim)))[spatial], nan=1)
        affine = lps_affine(np.diag(steps), np.zeros(len(steps)))
    return Scan(array[None] if all(spatial) else np.moveaxis(array, spatial.index(False), 0), affine), header


def read_itk(path: Path) -> Scan:
    sitk = extra("SimpleITK", "MHA and compressed DICOM files")
    sitk.ProcessObject.SetGlobalWarningDisplay(False)
    reader = sitk.ImageFileReader()
    reader.SetFileName(str(path))
    reader.ReadImageInformation()
    limit_voxels([*reader.GetSize(), reader.GetNumberOfComponents()])
    image = reader.Execute()
    rank = image.GetDimension()
    array = sitk.GetArrayFromImage(image).T
    if image.GetNumberOfComponentsPerPixel() == 1:
        array = np.moveaxis(array, -1, 0) if rank == 4 else array[None]
    steps = np.reshape(image.GetDirection(), (rank, rank)) * image.GetSpacing()
    return Scan(array, lps_affine(steps.T[:3, :3], image.GetOrigin()[:3]))


def read_picture(path: Path) -> Scan:
    from PIL import Image

    with Image.open(path) as picture:
        if (pages := getattr(picture, "n_frames", 1)) > 1 and picture.format == "TIFF":
            raise InputError(f"it has {pages} pages, but a picture has one. Save a volume as NIfTI or NRRD.")
        array = np.asarray(picture.convert("RGB") if picture.mode in ("CMYK", "YCbCr") else picture)
    array = array.astype(np.uint8) if array.dtype == bool else array
    return Scan(array.T if array.ndim == 3 else array.T[None])


def read_npy(path: Path) -> Scan:
    with path.open("rb") as file:
        version = np.lib.format.read_magic(file)
        read_header = np.lib.format.read_array_header_1_0 if version == (1, 0) else np.lib.format.read_array_header_2_0
        shape, _, dtype = read_header(file)
    _fits(path, shape, dtype.itemsize, packed=False)
    array = np.load(path, allow_pickle=False)
    if array.ndim == 4:
        return Scan(array if array.shape[0] <= array.shape[-1] else np.moveaxis(array, -1, 0))
    return Scan(array[None])


def _fits(path: Path, shape: tuple[int, ...], item_bytes: int, packed: bool) -> None:
    limit_voxels(shape)
    needed, size = math.prod(shape) * item_bytes, path.stat().st_size
    if needed > size * (_BEST_DEFLATE if packed else 1):
        raise InputError(
            f"it is truncated: {times(shape)} voxels need {needed:,} bytes, but the file has {size:,}. "
            "Copy or export it again."
        )
