"""Decide whether resampling would put a mask on its anatomy, and advise it only then."""

import math

import numpy as np

from bundle_trainer.data.grid import LPS_TO_RAS, TURNED, TWO_PLACES, Scan, mismatch, resample
from bundle_trainer.errors import InputError

_AGAIN = "Export the label again on the image's grid"


def aligned(mask: Scan, image: Scan, name: str) -> Scan:
    """Return a mask on the image's grid, for `--align-labels`."""
    if mismatch(mask, image) is None:
        return mask
    if obstacle := _obstacle(mask, image):
        raise InputError(f"{name} cannot be aligned. {obstacle}")
    placed = resample(mask, image)
    if mask.array.any() and not placed.array.any():
        raise InputError(f"{name} lies wholly outside the image, so it cannot be aligned. Export it again.")
    return placed


def misfit(mask: Scan, image: Scan) -> str | None:
    """Say how a mask's grid differs from its image's, and what to do. Return None if they agree."""
    difference = mismatch(mask, image)
    return difference and f"{difference}. {_obstacle(mask, image) or _remedy(mask, image)}"


def _obstacle(mask: Scan, image: Scan) -> str | None:
    """Say why the files do not tell where the mask belongs, and what to do."""
    mask = mask.with_rank(len(image.shape))
    if mask.affine is None or image.affine is None:
        if not _is_transposed(mask, image):
            return None
        if turned := [name for name, scan in (("image", image), ("label", mask)) if TURNED in scan.notes]:
            return f"The {turned[0]} is rotated by its EXIF orientation. Remove that tag, or rotate the other file too."
        return "Their proportions fit only with the axes in another order. Rotate or transpose the label to fit."
    for name, scan in (("image", image), ("label", mask)):
        if TWO_PLACES in scan.notes:
            return f"The {name}'s header holds two affines that differ. Correct it, or {_AGAIN.lower()}."
    for name, scan, other in (("label", mask, image), ("image", image, mask)):
        if has_no_position(scan) and not np.allclose(other.spacing or 1, 1, rtol=1e-3):
            return (
                f"The {name}'s header has the position and size that programs write when they know none. "
                "Give it the other's header, or export it again."
            )
    return None


def _remedy(mask: Scan, image: Scan) -> str:
    mask = mask.with_rank(len(image.shape))
    if len(mask.shape) != len(image.shape):
        return f"{_AGAIN}."
    if mask.affine is None or image.affine is None:
        if _distortion(mask.shape, image.shape) > 1.05 or TURNED in {*image.notes, *mask.notes}:
            return f"{_AGAIN}."
        return f"{_AGAIN}. If it shows the whole image at another size, --align-labels stretches it."
    if not _lies_inside(mask, image):
        return f"By their headers, it is drawn partly or wholly outside the image. {_AGAIN}."
    if mask.shape == image.shape:
        return (
            "If it was drawn voxel for voxel, give it the image's header. "
            "Only if both headers are right, resample it with --align-labels."
        )
    return f"{_AGAIN}, or resample it with --align-labels."


def _distortion(one: tuple[int, ...], other: tuple[int, ...]) -> float:
    factors = np.divide(one, other)
    return float(factors.max() / factors.min())


def _is_transposed(mask: Scan, image: Scan) -> bool:
    if len(mask.shape) != len(image.shape):
        return False
    own = _distortion(mask.shape, image.shape)
    by_length = _distortion(tuple(sorted(mask.shape)), tuple(sorted(image.shape)))
    return by_length < 1.02 and not math.isclose(own, by_length)


def has_no_position(scan: Scan) -> bool:
    assert scan.affine is not None
    affines = (scan.affine, *(scan.other_affines if np.allclose(scan.spacing or 1, 1) else ()))
    return any(np.array_equal(own, usual) for own in affines for usual in (np.eye(4), LPS_TO_RAS))


def _lies_inside(mask: Scan, image: Scan) -> bool:
    """Tell whether a sample of the mask's drawn voxels lies within a voxel of the image."""
    assert mask.affine is not None and image.affine is not None
    drawn = np.flatnonzero(mask.array.any(axis=0))
    places = np.unravel_index(drawn[:: 1 + drawn.size // 10_000], mask.with_rank(3).shape)
    relation = np.linalg.solve(image.affine, mask.affine)
    indices = np.transpose(places) @ relation[:3, :3].T + relation[:3, 3]
    return bool(((indices >= -1) & (indices <= image.with_rank(3).shape)).all())
