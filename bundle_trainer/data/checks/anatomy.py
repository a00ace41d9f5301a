"""Measure what a planner needs of one case: where its structures lie, how thick they are and how bright."""

import math

import numpy as np
from pydantic import BaseModel, ConfigDict

from bundle_trainer.data.grid import Scan

MOST_CLASSES = 256
_SAMPLES = 64
# Larger arrays are thinned out to about this many voxels, where only a rough answer is needed.
_ROUGHLY = 2**18
Box = tuple[tuple[int, int], ...]


class Structure(BaseModel):
    """One label value of a mask, in voxels along the file's own axes.

    `thickness` is the mean length of its unbroken runs along each axis. `second_piece` counts the voxels of its
    second largest piece. `intensities` has a sample of its voxels for each channel.
    """

    model_config = ConfigDict(frozen=True)

    voxels: int
    box: Box
    centre: tuple[float, ...]
    thickness: tuple[float, ...]
    second_piece: int
    intensities: tuple[tuple[float, ...], ...]


class Anatomy(BaseModel):
    """`filled` is about the box of the image's positive voxels. An axis that is `reversed` runs against RAS."""

    model_config = ConfigDict(frozen=True)

    filled: Box | None = None
    reversed: tuple[bool, ...] = ()
    structures: dict[int, Structure] = {}
    is_at_origin: bool = False


def measure_anatomy(image: Scan, mask: Scan, values: list[int]) -> Anatomy:
    """`values` are those that the mask holds. A mask that the check will refuse gives nothing."""
    mask = mask.with_rank(len(image.shape))
    if mask.shape != image.shape or len(mask.array) != 1 or len(values) > MOST_CLASSES:
        return Anatomy()
    structures = {}
    if drawn := _box(mask.array[0] != 0):
        within = _slices(drawn)
        labels, channels = mask.array[0][within], image.array[(slice(None), *within)]
        for value in filter(None, values):
            structures[value] = _structure(labels == value, channels, [start for start, _ in drawn])
    step = _step(image.shape)
    thinned = image.array[(slice(None), *[slice(None, None, step)] * len(image.shape))]
    filled = _box(np.asarray((thinned > 0).any(axis=0)))
    directions = np.eye(3) if image.affine is None else image.affine[:3, :3]
    return Anatomy(
        filled=filled and tuple((max(0, step * start - step + 1), step * stop) for start, stop in filled),
        reversed=tuple(bool(axis[np.abs(axis).argmax()] < 0) for axis in directions.T[: len(image.shape)]),
        structures=structures,
        is_at_origin=image.affine is not None and not image.affine[:3, 3].any(),
    )


def _structure(present: np.ndarray, channels: np.ndarray, origin: list[int]) -> Structure:
    box = _box(present)
    assert box
    inside, channels = present[_slices(box)], channels[(slice(None), *_slices(box))]
    places = np.flatnonzero(inside)
    # Steps of the golden ratio fall in line with no row or slice.
    chosen = (np.arange(_SAMPLES) * 0.618034 % 1 * places.size).astype(np.intp)
    sample = np.unravel_index(places[chosen], inside.shape)
    starts = [first + start for first, (start, _) in zip(origin, box, strict=True)]
    return Structure(
        voxels=places.size,
        box=tuple((start, start + size) for start, size in zip(starts, inside.shape, strict=True)),
        centre=tuple(start + 0.5 + float(along.mean()) for start, along in zip(starts, sample, strict=True)),
        thickness=tuple(places.size / _runs(inside.swapaxes(0, axis)) for axis in range(inside.ndim)),
        second_piece=_second_piece(inside),
        intensities=np.nan_to_num([channel[sample].astype(float) for channel in channels]).tolist(),
    )


def _runs(inside: np.ndarray) -> int:
    """Count the unbroken runs along the first axis."""
    return int(np.count_nonzero(inside[0]) + np.count_nonzero(inside[1:] > inside[:-1]))


def _second_piece(inside: np.ndarray) -> int:
    """Blocks of two voxels lose no piece, and join those that nearly touch, as thick slices leave them."""
    from scipy.ndimage import label

    counts = inside.astype(np.uint8)
    for axis in range(inside.ndim):
        along = counts.swapaxes(0, axis)
        along[:-1:2] += along[1::2]
        counts = along[::2].swapaxes(0, axis)
    filled = counts > 0
    pieces, count = label(filled, np.ones((3,) * inside.ndim))
    return int(np.sort(np.bincount(pieces[filled], counts[filled]))[-2]) if count > 1 else 0


def _step(shape: tuple[int, ...]) -> int:
    return max(1, round((math.prod(shape) / _ROUGHLY) ** (1 / len(shape))))


def _box(present: np.ndarray) -> Box | None:
    box = []
    for axis in range(present.ndim):
        found = np.flatnonzero(present.any(axis=tuple(other for other in range(present.ndim) if other != axis)))
        if not found.size:
            return None
        box.append((int(found[0]), int(found[-1]) + 1))
    return tuple(box)


def _slices(box: Box) -> tuple[slice, ...]:
    return tuple(slice(start, stop) for start, stop in box)
