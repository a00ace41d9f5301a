"""`--align-images`: put further modalities onto the grid of the first by the positions in their headers."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from bundle_trainer.data.formats.scans import read_image, stacked
from bundle_trainer.data.grid import TWO_PLACES, Scan, mismatch
from bundle_trainer.errors import InputError

# Scans that share less of the smaller one's room are hardly of one session.
_LEAST_SHARED = 0.25
_SAMPLES = 16


def read_modalities(files: Sequence[str], align: bool) -> Scan:
    """Read an image as `read_image` does. With `align`, its files may lie on different grids."""
    if isinstance(files, str) or len(files) < 2:
        return read_image(files)
    return join_modalities([read_image(file) for file in files], files, align)


def join_modalities(scans: Sequence[Scan], files: Sequence[str], align: bool) -> Scan:
    first, *others = scans
    placed = [
        replace(first, array=_on_grid(scan, first, file, files[0], align), notes=scan.notes)
        for scan, file in zip(others, files[1:], strict=True)
    ]
    return stacked([first, *placed], list(map(Path, files)))


def _on_grid(scan: Scan, first: Scan, name: str, first_name: str, align: bool) -> np.ndarray:
    """Interpolate linearly. Where the scan does not reach, it gets its lowest value, which in CT is air."""
    if not (difference := mismatch(scan, first, name, first_name)):
        return scan.with_rank(len(first.shape)).array
    if scan.affine is None or first.affine is None or len(scan.shape) != 3 or len(first.shape) != 3:
        raise InputError(f"{difference}. Save the files of a case on one grid.")
    if doubtful := [own for own, one in ((name, scan), (first_name, first)) if TWO_PLACES in one.notes]:
        raise InputError(f"{difference}, and the header of {doubtful[0]} holds two affines that differ. Correct it.")
    relation = np.linalg.solve(scan.affine, first.affine)
    shared = max(_share_within(relation, first, scan), _share_within(np.linalg.inv(relation), scan, first))
    if shared < _LEAST_SHARED:
        raise InputError(
            f"{difference}. By their headers they overlap in only {shared:.0%} of the smaller, so resampling cannot "
            "align them. Register them first."
        )
    if not align:
        raise InputError(f"{difference}. Resample them onto one grid, or let --align-images do so by their headers.")
    from scipy.ndimage import affine_transform

    matrix, offset = relation[:3, :3], relation[:3, 3]
    # The outer voxels reach half a step beyond their centres.
    reached = affine_transform(
        np.ones(scan.shape, np.uint8), matrix, offset, first.shape, order=0, mode="grid-constant"
    )
    channels = [
        np.where(reached, affine_transform(one, matrix, offset, first.shape, np.float32, 1, "nearest"), one.min())
        for one in scan.array.astype(np.float32, copy=False)
    ]
    return np.stack(channels)


def _share_within(relation: np.ndarray, scan: Scan, other: Scan) -> float:
    """Return the share of a scan that lies within another. `relation` leads from its voxels to the other's."""
    axes = [(np.arange(_SAMPLES) + 0.5) * size / _SAMPLES - 0.5 for size in scan.shape]
    points = np.stack(np.meshgrid(*axes), -1).reshape(-1, 3) @ relation[:3, :3].T + relation[:3, 3]
    return float(((points >= -0.5) & (points <= np.subtract(other.shape, 0.5))).all(axis=1).mean())
