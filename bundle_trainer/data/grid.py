"""Voxels and their place in the world."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from bundle_trainer.data.wording import times

# Headers round positions to a few digits. That moves a corner by far less than this share of a voxel.
TOLERANCE = 0.1
LPS_TO_RAS = np.diag([-1.0, -1.0, 1.0, 1.0])


@dataclass(frozen=True)
class Scan:
    """An image or mask. `array` has channels first, then MONAI's order of axes.

    `affine` is 4×4, from voxels to RAS millimetres, and None for a format without positions.
    """

    array: np.ndarray
    affine: np.ndarray | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.array.shape[1:]

    @property
    def spacing(self) -> tuple[float, ...] | None:
        if self.affine is None:
            return None
        return tuple(np.linalg.norm(self.affine[:3, : len(self.shape)], axis=0).tolist())


def lps_affine(axes: Sequence[Sequence[float]] | np.ndarray, origin: Sequence[float] | np.ndarray) -> np.ndarray:
    """Return the affine of DICOM's and ITK's geometry: each axis's step and the first voxel's position."""
    steps, affine = np.asarray(axes, float).T, np.eye(4)
    affine[: steps.shape[0], : steps.shape[1]] = steps
    affine[: len(origin), 3] = origin
    return LPS_TO_RAS @ affine


def mismatch(scan: Scan, image: Scan, name: str = "the label", other: str = "the image") -> str | None:
    """Say how a scan's grid differs from the image's, with both values. Return None if they agree."""
    if scan.shape != image.shape:
        return f"{name} is {times(scan.shape)} but {other} is {times(image.shape)}"
    if scan.affine is None or image.affine is None or np.array_equal(scan.affine, image.affine):
        return None
    ends = [(0, size - 1) for size in (*scan.shape, 1, 1)[:3]]
    corners = np.array([(*corner, 1) for corner in itertools.product(*ends)]).T
    drift = np.abs(np.linalg.solve(image.affine, scan.affine @ corners) - corners).max(axis=0)
    if drift.max() <= TOLERANCE:
        return None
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


def resample(mask: Scan, image: Scan) -> Scan:
    """Return a mask on the image's grid, by nearest neighbour. Without positions, both cover the same area."""
    if mismatch(mask, image) is None:
        return Scan(mask.array, image.affine)
    from scipy.ndimage import affine_transform

    rank = len(image.shape)
    array = mask.array.reshape(*mask.array.shape, *[1] * (rank - len(mask.shape)))
    if array.ndim - 1 != rank:
        return mask
    if mask.affine is None or image.affine is None:
        scale = np.divide(array.shape[1:], image.shape)
        matrix, offset = np.diag(scale), (scale - 1) / 2
    else:
        relation = np.linalg.solve(mask.affine, image.affine)
        matrix, offset = relation[:rank, :rank], relation[:rank, 3]
    channels = [affine_transform(one, matrix, offset, image.shape, order=0, mode="grid-constant") for one in array]
    return Scan(np.stack(channels), image.affine)
