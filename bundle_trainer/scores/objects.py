"""Find the objects in two masks, match them one to one, and sum up which were found."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from scipy import ndimage

LEAST_IOU = 0.5
# In mm. Objects that are all smaller than the second are measured in the first.
MICROMETRE, _MICROSCOPIC = 0.001, 0.25
# The probability of one class at some voxels, which are given by their indices along each axis.
Chances = Callable[[tuple[np.ndarray, ...]], np.ndarray]
_MOST_SAMPLED, _FROC_POINTS = 2**14, 100


@dataclass(frozen=True)
class Objects:
    """`numbers` count from 1 without a gap. `axes` has, for each of their rows, its index in the whole mask."""

    numbers: np.ndarray
    count: int
    axes: Sequence[np.ndarray]

    @classmethod
    def numbered(cls, mask: np.ndarray) -> Self:
        """Each value above 0 is an object, even if it lies in pieces."""
        numbers, inside = np.zeros(mask.shape, np.int32), mask > 0
        values, places = np.unique(mask[inside], return_inverse=True)
        numbers[inside] = places + 1
        return cls(numbers, len(values), [np.arange(side) for side in mask.shape])

    @classmethod
    def connected(cls, *masks: np.ndarray, in_planes: bool = False) -> list[Self]:
        """Return the connected components of each mask. Voxels that share only a corner are connected.

        Rows that are empty in all masks are left out, so a speck far from an organ costs no more than one beside it.
        """
        axes = [_with_gaps(np.any(used, 0)) for used in zip(*map(_used_rows, masks), strict=True)]
        neighbours = np.ones((3,) * len(axes), bool)
        neighbours[..., ::2] = not in_planes
        return [cls(*ndimage.label(_taken(mask, axes), neighbours), axes) for mask in masks]  # type: ignore[call-arg]

    def sizes(self) -> np.ndarray:
        if self.count == 1:
            return np.array([np.count_nonzero(self.numbers)])
        return np.bincount(self.numbers[self.numbers > 0], minlength=1)[1:]

    def voxels(self, most: float = math.inf) -> Iterator[tuple[np.ndarray, ...]]:
        """Yield the indices of each object's voxels in the whole mask, or of an even sample of about `most`."""
        for number, box in enumerate(ndimage.find_objects(self.numbers) if self.count else (), 1):
            places = np.flatnonzero(inside := self.numbers[box] == number)
            within = np.unravel_index(places[:: max(1, int(len(places) / most))], inside.shape)
            yield tuple(axis[part][own] for axis, part, own in zip(self.axes, box, within, strict=True))

    def confidences(self, chances: Chances) -> np.ndarray:
        """Return the mean probability in each object."""
        samples = list(self.voxels(_MOST_SAMPLED))
        if not samples:
            return np.zeros(0)
        counts = np.array([len(sample[0]) for sample in samples])
        values = chances(tuple(map(np.concatenate, zip(*samples, strict=True))))
        return np.asarray(np.add.reduceat(values.astype(float), counts.cumsum() - counts) / counts)


def _used_rows(mask: np.ndarray) -> list[np.ndarray]:
    """Only the first step reads the whole mask."""
    rest: Any = mask.any(0)
    later = [rest.any(tuple(set(range(rest.ndim)) - {axis})) for axis in range(rest.ndim)]
    box = [slice(used.argmax(), len(used) - used[::-1].argmax()) if used.any() else slice(0) for used in later]
    return [np.asarray(mask[(slice(None), *box)].any(tuple(range(1, mask.ndim)))), *later]


def _with_gaps(used: np.ndarray) -> np.ndarray:
    """One empty row stays after each run, to keep it apart from the next."""
    return np.flatnonzero(used | np.roll(used, 1)) if used.any() else np.zeros(1, int)


def _taken(mask: np.ndarray, axes: Sequence[np.ndarray]) -> np.ndarray:
    mask = mask[tuple(slice(rows[0], rows[-1] + 1) for rows in axes)]
    for axis, rows in enumerate(axes):
        mask = mask if len(rows) == mask.shape[axis] else mask.take(rows - rows[0], axis)
    return mask


@dataclass(frozen=True)
class Matching:
    """One class in one case. Sizes are in mm³, mm² or pixels, of `rank` dimensions.

    Each true object `is_found` if it has a match, and `is_touched` if any of it was predicted.
    Each predicted one has the IoU with its match, which is 0 if it has none, and the size of its part within true ones.
    """

    true_sizes: np.ndarray
    is_found: np.ndarray
    is_touched: np.ndarray
    sizes: np.ndarray
    ious: np.ndarray
    sizes_within: np.ndarray
    rank: int
    confidences: np.ndarray | None = None

    @classmethod
    def of(cls, predicted: Objects, true: Objects, voxel: float, rank: int, chances: Chances | None = None) -> Self:
        sizes, true_sizes = predicted.sizes(), true.sizes()
        both = np.logical_and(predicted.numbers, true.numbers)
        if predicted.count == true.count == 1 and both.any():
            pairs, shared = np.zeros(1, int), np.array([np.count_nonzero(both)])
        else:
            codes = (predicted.numbers[both].astype(np.int64) - 1) * true.count + true.numbers[both] - 1
            pairs, shared = np.unique(codes, return_counts=True)
        ours, theirs = np.divmod(pairs, max(true.count, 1))
        overlaps = shared / (sizes[ours] + true_sizes[theirs] - shared)
        ious, is_found = np.zeros(predicted.count), np.zeros(true.count, bool)
        for pair in np.flatnonzero(overlaps >= LEAST_IOU):  # Only two exact halves can compete for an object.
            if not (ious[ours[pair]] or is_found[theirs[pair]]):
                ious[ours[pair]], is_found[theirs[pair]] = overlaps[pair], True
        is_touched = np.isin(np.arange(true.count), theirs)
        within = np.bincount(ours, shared, predicted.count)
        matching = cls(true_sizes * voxel, is_found, is_touched, sizes * voxel, ious, within * voxel, rank)
        return replace(matching, confidences=predicted.confidences(chances)) if chances else matching

    def scores(self) -> dict[str, float | None]:
        predicted, true, found = len(self.sizes), len(self.true_sizes), int(self.is_found.sum())
        either = predicted + true
        return {
            "object_f1": 2 * found / either if either else None,
            "pq": 2 * float(self.ious.sum()) / either if either else None,
            "count_error": abs(predicted - true) / max(true, 1) if either else None,
            "missed_objects": true - found,
            "false_objects": predicted - found,
            "found_objects": found,
            "objects": predicted,
            "true_objects": true,
        }


# The same cells, for a case whose objects are not known.
UNSCORED = dict.fromkeys(Matching(*[np.zeros(0)] * 6, rank=0).scores())  # type: ignore[arg-type, misc]


def pooled(cases: Sequence[Matching]) -> dict[str, Any]:
    """Return the scores of one class in which each object counts alike, whichever case it is in."""
    rows = [case.scores() for case in cases]
    found, predicted, true = (
        sum(row[key] or 0 for row in rows) for key in ("found_objects", "objects", "true_objects")
    )
    errors = [error for row in rows if (error := row["count_error"]) is not None]
    return {
        "cases": len(cases),
        "true": true,
        "predicted": predicted,
        "found": found,
        "sensitivity": found / true if true else None,
        "precision": found / predicted if predicted else None,
        "f1": 2 * found / (predicted + true) if predicted + true else None,
        "median_count_error": float(np.median(errors)) if errors else None,
        "by_size": _by_size(cases),
        "froc": _froc(cases),
    }


def _by_size(cases: Sequence[Matching]) -> list[dict[str, float]]:
    """An object's diameter is that of a ball, or a disc, of its size. Each range ends at twice its start."""
    diameters = [(case.true_sizes * 2 * case.rank / math.pi) ** (1 / case.rank) for case in cases]
    unit = MICROMETRE if np.concatenate(diameters).max(initial=0) < _MICROSCOPIC else 1
    octaves = np.floor(np.log2(np.concatenate(diameters) / unit))
    found, touched = (np.concatenate([getattr(case, name) for case in cases]) for name in ("is_found", "is_touched"))
    return [
        {
            "from": unit * 2**octave,
            "to": unit * 2 ** (octave + 1),
            "true": int((within := octaves == octave).sum()),
            "found": int(found[within].sum()),
            "touched": int(touched[within].sum()),
            "sensitivity": float(found[within].mean()),
        }
        for octave in np.unique(octaves).tolist()
    ]


def _froc(cases: Sequence[Matching]) -> list[dict[str, float]] | None:
    """Each point keeps the predicted objects of at least its confidence. The last keeps all."""
    known = [case.confidences for case in cases if case.confidences is not None]
    if len(known) < len(cases) or not (true := sum(len(case.true_sizes) for case in cases)):
        return None
    levels, places = np.unique(-np.concatenate(known), return_inverse=True)
    is_match = np.concatenate([case.ious for case in cases]) > 0
    found, false = (np.bincount(places[which], minlength=len(levels)).cumsum() for which in (is_match, ~is_match))
    kept = np.unique(np.linspace(0, len(levels) - 1, min(len(levels), _FROC_POINTS)).round().astype(int))
    return [
        {
            "confidence": -levels.item(at),
            "false_objects": false.item(at) / len(cases),
            "sensitivity": found.item(at) / true,
        }
        for at in kept.tolist()
    ]
