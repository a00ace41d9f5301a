"""Read NIfTI, whose header gives the voxels' place up to three times: as sform, qform and pixdim."""

import gzip
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import IO, Any

import numpy as np

from bundle_trainer.data.grid import (
    LPS_TO_RAS,
    TWO_PLACES,
    Scan,
    difference,
    in_plane,
    is_usable,
    same_place,
    unsheared,
)
from bundle_trainer.data.limits import limit_to_file
from bundle_trainer.errors import InputError
from bundle_trainer.wording import times

_UNITS = {1: ("metres", 1000.0), 3: ("micrometres", 0.001)}
_LARGEST_VOXEL_MM = 50
_SCALES_AGREE = 1e-3
_MOST_ROUNDING = 0.1


def read_nifti(path: Path, as_mask: bool = False) -> Scan:
    from nibabel.arrayproxy import ArrayProxy

    with _open(path) as file:
        header, grid = _parsed(file.read(540))
        limit_to_file(path, header.get_data_shape(), header.get_data_dtype().itemsize, _is_packed(path))
        array = np.asanyarray(ArrayProxy(file, header, mmap=False))
        file.read(2**16)  # gzip tests its checksum only at the end of the stream.
    if as_mask and _has_fractional_scale(header):
        array = _rounded(array, header.get_slope_inter()[0])
    return _filled(grid, array)


def from_nibabel(image: Any) -> Scan:
    """Return a nibabel image as `read_nifti` would give the file that it is saved as."""
    import nibabel

    if not isinstance(image, nibabel.Nifti1Pair):
        image = nibabel.Nifti1Image(image.dataobj, image.affine)
    image = type(image)(image.dataobj, image.affine, image.header)  # This brings a copy of the header up to date.
    return _filled(_parsed_block(image.header.binaryblock)[1], np.asarray(image.dataobj).copy(order="K"))


def _filled(grid: Scan, array: np.ndarray) -> Scan:
    if array.dtype.names:
        array = np.stack([array[name] for name in array.dtype.names], axis=-1)
    channels_last = array.reshape(*grid.shape, -1, order="F")
    return replace(grid, array=np.moveaxis(channels_last, -1, 0))


def nifti_grid(path: Path) -> Scan:
    """Return the shape and place of the voxels, from the header alone."""
    return _header(path)[1]


def nifti_channels(path: str) -> int:
    try:
        return int(np.prod(_header(Path(path))[0].get_data_shape()[3:]))
    except Exception:  # Reading it says what is wrong.
        return 1


def monai_misreads(path: Path, as_mask: bool, dimensions: int | None) -> str | None:
    """Say how `read_nifti` differs from MONAI's reader on this file. `dimensions` are those that the network takes."""
    header, grid = _header(path)
    shape = header.get_data_shape()
    assert grid.affine is not None
    seen = in_plane(grid.affine) if len(shape) == 2 else grid.affine
    if not same_place(_monai_affine(header), seen, grid.shape):
        return "with its voxels' true size and place"
    if header.get_data_dtype().names:
        return "with its colours as channels"
    if as_mask and _has_fractional_scale(header):
        return "in whole numbers"
    if dimensions and len(shape) > 4 and np.prod(shape[3:]) > 1:
        return "with its channels first"
    if dimensions and 1 in shape[dimensions:]:
        return "without its axes of length 1"
    return None


def _is_packed(path: Path) -> bool:
    return path.name.lower().endswith(".gz")


def _open(path: Path) -> IO[bytes]:
    with path.open("rb") as file:
        start = file.read(348)
    if start.startswith(b"\x1f\x8b") and not _is_packed(path):
        raise InputError("it is compressed, but its name does not say so. Let the name end in .gz.")
    if _is_packed(path) and (start[344:347] == b"n+1" or start[4:7] == b"n+2"):
        raise InputError("it is not compressed, although its name says so. Take .gz off the name.")
    opened: Any = gzip.open(path) if _is_packed(path) else path.open("rb")  # noqa: SIM115
    return opened


def _header(path: Path) -> tuple[Any, Scan]:
    with _open(path) as file:
        return _parsed(file.read(540))


def _parsed(start: bytes) -> tuple[Any, Scan]:
    if start[344:347] == b"n+1":
        return _parsed_block(start[:348])
    if start[4:7] == b"n+2" and len(start) == 540:
        return _parsed_block(start)
    raise InputError("it has no NIfTI header. Copy or export it again.")


# An image and its mask, or the check and the plan, ask about the same header.
@lru_cache(4096)
def _parsed_block(block: bytes) -> tuple[Any, Scan]:
    import nibabel

    header = nibabel.Nifti1Header(block) if len(block) == 348 else nibabel.Nifti2Header(block)
    voxels = np.broadcast_to(0, (1, *header.get_data_shape()[:3]))
    return header, _in_millimetres(_placed(header, voxels), int(header["xyzt_units"]) % 8)


def _placed(header: Any, voxels: np.ndarray) -> Scan:
    """MONAI and ITK both take the voxels' size from pixdim. Where both forms have that size, MONAI takes the sform."""
    sform, qform = header.get_sform(coded=True)[0], _qform(header) if header["qform_code"] else None
    shape = voxels.shape[1:]
    if sform is None and qform is None:
        return Scan(voxels, header.get_base_affine(), (LPS_TO_RAS * [*header["pixdim"][1:4], 1],))
    if sform is None or (qform is not None and not is_usable(sform)):
        return Scan(voxels, qform)
    if not is_usable(sform):
        return Scan(voxels, sform)
    if qform is not None and same_place(qform, sform, shape) and _has_pixdim(sform, header, _SCALES_AGREE):
        return Scan(voxels, sform)

    if not _has_pixdim(sform, header, _SCALES_AGREE):
        own, pixdim = np.linalg.norm(sform[:3, : len(shape)], axis=0), header["pixdim"][1 : 1 + len(shape)]
        rescaled = sform.copy()
        rescaled[:3, : len(shape)] *= pixdim / own
        note = (
            f"has voxels of {times(own.tolist())} in its sform but {times(pixdim.tolist())} in its pixdim. "
            "The pixdim counts, as it does for MONAI and ITK. If that is wrong, correct the header."
        )
        return Scan(voxels, rescaled if qform is None else qform, (sform, rescaled), {TWO_PLACES: note})
    if qform is None:
        return Scan(voxels, sform)
    if same_place(qform, unsheared(sform), shape):  # A qform cannot hold a tilted gantry's shear.
        return Scan(voxels, sform, (qform,))
    how = difference(Scan(voxels, qform), Scan(voxels, sform), "its qform", "its sform")
    note = f"has two affines: {how}. The sform counts, as it does for MONAI. If that is wrong, correct the header."
    return Scan(voxels, sform, (qform,), {TWO_PLACES: note})


def _qform(header: Any) -> np.ndarray | None:
    """A file with a sound sform may hold anything in these fields."""
    try:
        qform = header.get_qform()
    except ValueError:
        return None
    return qform if is_usable(qform) else None


def _has_pixdim(affine: np.ndarray, header: Any, tolerance: float) -> bool:
    rank = min(int(header["dim"][0]), 3)
    own, pixdim = np.linalg.norm(affine[:3, :rank], axis=0), header["pixdim"][1 : 1 + rank]
    return bool((np.abs(own - pixdim) <= tolerance * pixdim).all())


def _in_millimetres(grid: Scan, code: int) -> Scan:
    if code not in _UNITS or grid.affine is None or not grid.spacing:
        return grid
    unit, factor = _UNITS[code]
    claim = f"has voxels of {times(grid.spacing)} {unit} by its header"
    if min(grid.spacing) * factor > _LARGEST_VOXEL_MM:
        note = f"{claim}, which no scan has, so they count as mm. Correct the header's units."
        return replace(grid, notes={**grid.notes, "units": note})
    scale, written = np.diag([factor, factor, factor, 1]), (grid.affine, *grid.other_affines)
    in_mm = [scale @ affine for affine in written]
    # nibabel ignores units, so a mask that was made with it has the image's numbers and no unit.
    return replace(grid, affine=in_mm[0], other_affines=(*in_mm[1:], *written))


def _monai_affine(header: Any) -> np.ndarray:
    """Return what MONAI's reader would, without importing torch. Above three axes, it keeps the sform."""
    affine, rank = header.get_best_affine(), int(header["dim"][0])
    sizes = np.linalg.norm(affine[:rank, :rank], axis=0)
    if not header["sform_code"] or rank > 3 or np.allclose(sizes, header.get_zooms()):
        return affine
    qform = header.get_qform()
    return qform if np.allclose(np.linalg.norm(qform[:rank, :rank], axis=0), header.get_zooms()) else affine


def _has_fractional_scale(header: Any) -> bool:
    slope, intercept = header.get_slope_inter()
    return slope is not None and bool(slope % 1 or intercept % 1)


def _rounded(array: np.ndarray, slope: float) -> np.ndarray:
    """Stored numbers are `slope` apart, so a whole number comes back up to half of that off."""
    whole = np.rint(array)
    allowed = min(abs(slope) / 2 + 1e-6 * np.abs(whole).max(initial=1), _MOST_ROUNDING)
    return whole if np.abs(array - whole).max(initial=0) <= allowed else array
