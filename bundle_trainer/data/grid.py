"""Voxels and their place in the world."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import DTypeLike

from bundle_trainer.wording import times

# Headers round positions to a few digits. That moves a corner by far less than this share of a voxel.
TOLERANCE = 0.1
LPS_TO_RAS = np.diag([-1.0, -1.0, 1.0, 1.0])
_LARGE = 2**21

# The kinds of note that bear on where a scan's voxels lie.
TWO_PLACES = "header conflict"
TURNED = "turned"


@dataclass(frozen=True)
class Scan:
    """An image or mask. `array` has channels first, then MONAI's order of axes.

    `affine` is 4×4, from voxels to RAS millimetres, and None for a format without positions. `other_affines` are
    where other programs put the same voxels, and so where a mask that was drawn in them lies.

    `notes` holds what the user should know of the file, by kind. `bands` tells that a picture's channels are
    measurements, not colours and transparency. `palette` holds the colour in which a mask shows each value.
    """

    array: np.ndarray
    affine: np.ndarray | None = None
    other_affines: tuple[np.ndarray, ...] = ()
    notes: Mapping[str, str] = field(default_factory=dict)
    bands: bool = False
    palette: Mapping[int, str] = field(default_factory=dict)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.array.shape[1:]

    @property
    def spacing(self) -> tuple[float, ...] | None:
        if self.affine is None:
            return None
        return tuple(np.linalg.norm(self.affine[:3, : len(self.shape)], axis=0).tolist())

    def with_rank(self, rank: int) -> "Scan":
        """Return X×Y×1 as X×Y for a `rank` of 2, and the reverse for 3. Any other scan stays as it is."""
        if rank == 2 and self.shape[2:] == (1,):
            return replace(self, array=self.array[..., 0])
        if rank == 3 and len(self.shape) == 2:
            return replace(self, array=self.array[..., None])
        return self

    def without_voxels(self) -> "Scan":
        return replace(self, array=np.broadcast_to(0, self.array.shape))


def in_c_order(volume: np.ndarray, dtype: DTypeLike | None = None) -> np.ndarray:
    """Copy a volume whose first axis runs fastest, as in most files, in blocks that stay in the processor's cache."""
    if volume.size < _LARGE or not volume.flags.f_contiguous:
        return np.array(volume, dtype, order="C")
    ordered = np.empty(volume.shape, dtype or volume.dtype)
    for row in range(volume.shape[1]):
        ordered[:, row] = np.asfortranarray(volume[:, row])
    return ordered


def voxel_size(affine: np.ndarray | None, rank: int) -> tuple[float, str]:
    """Return a voxel's volume or area, and its unit. Under a tilted gantry it is less than the spacings' product."""
    if affine is None:
        return 1.0, "px"
    steps = affine[:-1, :rank]
    size = float(np.sqrt(np.linalg.det(steps.T @ steps)))
    return (size / 1000, "ml") if rank == 3 else (size, "mm²")


def lps_affine(axes: Sequence[Sequence[float]] | np.ndarray, origin: Sequence[float] | np.ndarray) -> np.ndarray:
    """Return the affine of DICOM's and ITK's geometry: each axis's step and the first voxel's position."""
    steps, affine = np.asarray(axes, float).T, np.eye(4)
    affine[: steps.shape[0], : steps.shape[1]] = steps
    affine[: len(origin), 3] = origin
    if steps.shape == (3, 2):
        affine[:3, 2] = _normal(affine)
    return LPS_TO_RAS @ affine


def unsheared(affine: np.ndarray) -> np.ndarray:
    """Return a tilted gantry's affine as ITK, which has no shear, takes it: straight above the first slice."""
    straight, step, normal = affine.copy(), affine[:3, 2], _normal(affine)
    straight[:3, 2] = normal * np.copysign(np.linalg.norm(step), normal @ step)
    return straight


def in_plane(affine: np.ndarray) -> np.ndarray:
    """Return a 2D image's affine for MONAI, which looks at x and y alone. Only an axial plane keeps its place."""
    sizes = np.linalg.norm(affine[:3, :2], axis=0)
    return affine if np.allclose(affine[2, :2] / sizes, 0, atol=1e-3) else lps_affine(np.diag(sizes), [0, 0])


def _normal(affine: np.ndarray) -> np.ndarray:
    normal = np.cross(affine[:3, 0], affine[:3, 1])
    return normal / (np.linalg.norm(normal) or 1)


def same_place(one: np.ndarray, other: np.ndarray, shape: Sequence[int]) -> bool:
    """Tell whether two affines put every voxel of a shape in the same place, within the tolerance."""
    return np.array_equal(one, other) or bool(_drift(one, other, _corners(shape)).max() <= TOLERANCE)


def _corners(shape: Sequence[int]) -> np.ndarray:
    ends = [(0, size - 1) for size in (*shape, 1, 1)[:3]]
    return np.array([(*corner, 1) for corner in itertools.product(*ends)]).T


def _drift(one: np.ndarray, other: np.ndarray, corners: np.ndarray) -> np.ndarray:
    return np.abs(np.linalg.solve(other, one @ corners) - corners).max(axis=0)


def is_usable(affine: np.ndarray) -> bool:
    return bool(np.isfinite(affine).all() and np.linalg.det(affine))


def mismatch(scan: Scan, image: Scan, name: str = "the label", other: str = "the image") -> str | None:
    """Say how a scan's grid differs from the image's, with both values. Return None if they agree."""
    if scan.with_rank(len(image.shape)).shape != image.shape:
        return f"{name} is {times(scan.shape)} but {other} is {times(image.shape)}"
    if scan.affine is None or image.affine is None:
        return None
    if any(same_place(scan.affine, affine, image.shape) for affine in (image.affine, *image.other_affines)):
        return None
    return difference(scan.with_rank(len(image.shape)), image, name, other)


def difference(scan: Scan, image: Scan, name: str, other: str) -> str:
    """Say how two scans of one shape lie differently."""
    assert scan.affine is not None and image.affine is not None
    corners = _corners(scan.shape)
    drift = _drift(scan.affine, image.affine, corners)
    from nibabel.orientations import aff2axcodes

    facing = ["".join(aff2axcodes(one.affine)) for one in (scan, image)]
    if facing[0] != facing[1]:
        return f"{name} is oriented {facing[0]} but {other} is oriented {facing[1]}"
    if scan.spacing and image.spacing and not np.allclose(scan.spacing, image.spacing, rtol=1e-3):
        return f"{name} has voxels of {times(scan.spacing)} mm but {other} has {times(image.spacing)} mm"
    if drift[0] > TOLERANCE:
        return (
            f"{name} starts at {_point(scan.affine[:3, 3])} mm but {other} starts at {_point(image.affine[:3, 3])} mm"
        )
    corner = corners[:, drift.argmax()]
    here, there = _point(scan.affine @ corner), _point(image.affine @ corner)
    return f"{name} has a corner at {here} mm but {other} has it at {there} mm"


def _point(position: np.ndarray) -> str:
    return f"({', '.join(f'{value + 0:.2f}' for value in position[:3])})"


def resample(mask: Scan, image: Scan, order: int = 0) -> Scan:
    """Return a mask on the image's grid, by nearest neighbour or with an `order` of 1 linearly.

    Without positions, both cover the same area.
    """
    if mismatch(mask, image) is None:
        return Scan(mask.with_rank(len(image.shape)).array, image.affine)
    from scipy.ndimage import affine_transform

    rank = len(image.shape)
    array = mask.with_rank(rank).array
    if array.ndim - 1 != rank:
        return mask
    if mask.affine is None or image.affine is None:
        scale = np.divide(array.shape[1:], image.shape)
        matrix, offset = np.diag(scale), (scale - 1) / 2
    else:
        relation = np.linalg.solve(mask.affine, image.affine)
        matrix, offset = relation[:rank, :rank], relation[:rank, 3]
    channels = [affine_transform(one, matrix, offset, image.shape, order=order, mode="grid-constant") for one in array]
    return Scan(np.stack(channels), image.affine)


@dataclass(frozen=True)
class InMemory:
    """An image that stands in a case's field in the place of a path. `name` is that of a file which could hold it.

    With `has_channel_axis`, it came with one, which a bundle may need even for a single channel.
    """

    scan: Scan
    name: str
    has_channel_axis: bool = False
