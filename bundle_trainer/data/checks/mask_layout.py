"""Measure how a mask's values lie: enough to tell classes from blended edges, numbered objects or a swap."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import permutations

import numpy as np
from pydantic import BaseModel

from bundle_trainer.data import limits
from bundle_trainer.data.grid import Scan
from bundle_trainer.data.undrawn import drawn_slices, share_alone, steady_step

_SAMPLED = 2**15
# Below this, values that lie in thin layers are more likely classes.
_LEAST_WHITE = 16
_LEAST_AREA = 20
_MOST_NESTED = 16


class MaskLayout(BaseModel, frozen=True):
    """`centres` has each value's centre, in mm from the middle of the mask, or as a share of a side without a header.

    `surround` is the value that fills the border, if one does. `edges` are the values that only blend others, and in
    a `compact` mask nearly every value is one blob. Where a volume is drawn in `lone_slices`, so many of them lie
    along `lone_axis`, perhaps at a steady `lone_step`. `nested` has each value with each that lies all around it.
    """

    centres: dict[int, tuple[float, ...]] = {}
    surround: int | None = None
    edges: tuple[int, ...] = ()
    compact: bool = False
    nested: tuple[tuple[int, int], ...] = ()
    lone_slices: int = 0
    lone_axis: int = 0
    lone_step: int = 0


def measure_layout(mask: Scan, values: list[int]) -> MaskLayout:
    """`values` are all that the mask holds."""
    if (
        len(mask.array) != 1
        or not values
        or not 0 <= min(values) <= max(values) < 2**16
        or len(values) > limits.LABEL_VALUES
    ):
        return MaskLayout()
    array = mask.array[0]
    steps = [math.ceil(side / _SAMPLED ** (1 / array.ndim) / (2 if len(values) > 8 else 1)) for side in array.shape]
    sample = array[tuple(slice(step // 2, None, step) for step in steps)].astype(np.intp)
    layout: dict[str, object] = {
        "surround": _surround(array),
        "centres": _centres(sample, steps, mask) if len(values) > 1 else {},
    }
    if array.ndim == 3 and min(array.shape) > 2:
        layout |= _lone_slices(array != 0, mask.spacing or (1, 1, 1))
    if len(values) > 2:
        plane = (
            array
            if array.ndim == 2
            else array[..., np.count_nonzero(sample, (0, 1)).argmax() * steps[2] + steps[2] // 2]
        )
        plane = plane.astype(np.intp)
        layout |= {"edges": _edges(plane) if max(values) >= _LEAST_WHITE else (), "compact": _is_compact(plane)}
        layout |= {"nested": _nested(plane) if len(values) <= _MOST_NESTED else ()}
    return MaskLayout.model_validate(layout)


def _lone_slices(drawn: np.ndarray, spacing: Sequence[float]) -> dict[str, int]:
    """They show one structure, far wider than a slice is thick. Small lesions lie in single slices too, but apart."""
    for axis, places in enumerate(drawn_slices(drawn)):
        if share_alone(places) >= 0.7:
            slices = np.moveaxis(drawn, axis, 0)[places]
            areas, shared = slices.sum((1, 2)), (slices[1:] & slices[:-1]).sum((1, 2))
            width = math.sqrt(areas.max() * math.prod(spacing) / spacing[axis])
            goes_on = len(places) == 1 or np.median(shared / np.minimum(areas[1:], areas[:-1])) > 0.3
            if goes_on and areas.max() >= _LEAST_AREA and width >= (2 if len(places) > 1 else 4) * spacing[axis]:
                return {"lone_slices": len(places), "lone_axis": axis, "lone_step": steady_step(places)}
    return {}


def with_slices_between(mask: Scan, axis: int) -> Scan:
    """Give each empty slice between the drawn ones the content of the nearest."""
    places, nearest = drawn_slices(mask.array[0] != 0)[axis], np.arange(mask.shape[axis])
    between = nearest[places[0] : places[-1]]
    between[:] = places[np.abs(between[:, None] - places).argmin(1)]
    return replace(mask, array=mask.array.take(nearest, 1 + axis))


def _surround(array: np.ndarray) -> int | None:
    border = np.concatenate([side.ravel() for side in (array[0], array[-1], array[:, 0], array[:, -1])])
    value = np.median(border)
    return int(value) if np.mean(border == value) > 0.9 else None


def _centres(sample: np.ndarray, steps: list[int], mask: Scan) -> dict[int, list[float]]:
    places = np.nonzero(sample)
    values, inverse, counts = np.unique(sample[places], return_inverse=True, return_counts=True)
    means = np.array([np.bincount(inverse, along) / counts for along in places]).T
    offsets = means * steps + np.floor_divide(steps, 2) - np.subtract(mask.shape, 1) / 2
    offsets = offsets / max(mask.shape) if mask.affine is None else offsets @ mask.affine[:3, : sample.ndim].T
    return dict(zip(values.tolist(), offsets.tolist(), strict=True))


def _edges(plane: np.ndarray) -> tuple[int, ...]:
    """Most pixels of such a value are the middle one of three in a row that all differ."""
    between = np.zeros(plane.shape, bool)
    for rows, marks in ((plane, between), (plane.T, between.T)):
        marks[1:-1] |= (rows[:-2] != rows[1:-1]) & (rows[1:-1] != rows[2:]) & (rows[:-2] != rows[2:])
    counts = np.bincount(plane.ravel())
    return tuple(np.flatnonzero(2 * np.bincount(plane[between], minlength=len(counts)) > counts).tolist())


def _nested(plane: np.ndarray) -> list[tuple[int, int]]:
    from scipy.ndimage import find_objects

    boxes = {value: box for value, box in enumerate(find_objects(plane), 1) if box}
    return [
        (inner, outer)
        for inner, outer in permutations(boxes, 2)
        if all(
            around.start < own.start and own.stop < around.stop
            for own, around in zip(boxes[inner], boxes[outer], strict=True)
        )
    ]


def _is_compact(plane: np.ndarray) -> bool:
    from scipy.ndimage import find_objects

    boxes = [(value, box) for value, box in enumerate(find_objects(plane), 1) if box]
    return bool(boxes) and bool(np.mean([np.mean(plane[box] == value) > 0.3 for value, box in boxes]) >= 0.8)
