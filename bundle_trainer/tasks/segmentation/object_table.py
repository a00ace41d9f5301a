"""Measure each object of a predicted mask, for `objects.csv`."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from scipy.spatial import ConvexHull
from scipy.spatial.distance import pdist

from bundle_trainer.data.grid import voxel_size
from bundle_trainer.scores.objects import Objects
from bundle_trainer.scores.rows import as_csv, as_text
from bundle_trainer.tasks.segmentation.result import sizing_affine
from bundle_trainer.tasks.values import Prediction

COLUMNS = ("case", "class", "object", "unit", "volume", "diameter", "i", "j", "k", "x", "y", "z", "confidence")
_FEW_POINTS = 200


@dataclass(frozen=True)
class PredictedObject:
    """`diameter` is the greatest distance between the centres of two of its voxels, in mm or else in pixels.

    `centre` is in voxels, and `position` is the same in RAS millimetres, if the image is a volume with a header.
    """

    name: str
    number: int
    volume: float
    diameter: float
    centre: tuple[float, ...]
    position: tuple[float, ...] | None
    confidence: float | None


def measured(
    objects: Objects, name: str, output: int, prediction: Prediction, fields: Mapping[str, Any]
) -> Iterator[PredictedObject]:
    assert prediction.mask
    rank, place, affine = len(prediction.mask.shape), prediction.mask.affine, sizing_affine(prediction.mask, fields)
    size, steps = voxel_size(affine, rank)[0], np.eye(rank) if affine is None else affine[:-1, :rank]
    confidences = objects.confidences(partial(prediction.chances, output)).tolist() if prediction.chances else None
    for at, indices in enumerate(objects.voxels()):
        centre = tuple(float(along.mean()) for along in indices)
        position = tuple((place @ (*centre, 1))[:3].tolist()) if place is not None and rank == 3 else None
        diameter = _longest(_row_ends(indices) @ steps.T)
        yield PredictedObject(
            name, at + 1, size * len(indices[0]), diameter, centre, position, confidences[at] if confidences else None
        )


def _row_ends(indices: tuple[np.ndarray, ...]) -> np.ndarray:
    """The two farthest voxels are each the first or the last of their row."""
    starts = np.any([np.diff(along, prepend=-1) != 0 for along in indices[:-1]], 0)
    return np.stack([along[starts | np.roll(starts, -1)] for along in indices], 1)


def _longest(points: np.ndarray) -> float:
    if len(points) > _FEW_POINTS:
        points = points[ConvexHull(points, qhull_options="QJ").vertices]  # Joggled, so that a flat object has a hull.
    return float(pdist(points).max(initial=0))


def table_of(case: str, unit: str, objects: Iterable[PredictedObject]) -> bytes:
    def cells(one: PredictedObject) -> list[Any]:
        where = [(*(own or ()), None, None, None)[:3] for own in (one.centre, one.position)]
        numbers = (one.volume, one.diameter, *where[0], *where[1], one.confidence)
        return [as_text(case), as_text(one.name), one.number, unit, *(x if x is None else f"{x:.6g}" for x in numbers)]

    return as_csv([COLUMNS, *map(cells, objects)])
