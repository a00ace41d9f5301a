"""Read from an image's record of its transforms what `Invertd` would do to a prediction: a matrix for each axis."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from monai.data import MetaTensor
from monai.data.utils import AFFINE_TOL, to_affine_nd

_PADS = ("Pad", "SpatialPad", "BorderPad", "DivisiblePad")
_CROPS = ("SpatialCrop", "CenterSpatialCrop", "CenterScaleCrop", "CropForeground")
# How far, in voxels, an axis may stray from another over its whole length and still count as parallel to it.
_STRAYING = 1e-4


class NoWayBack(Exception):
    """A transform is unknown, or mixes the axes."""


@dataclass(frozen=True)
class WayBack:
    """For each axis of the grid that `affine` places: the network's axis along which it runs, and a matrix.

    Row `i` of that matrix has the share of each of the network's voxels in voxel `i`.
    """

    sources: tuple[int, ...]
    matrices: tuple[np.ndarray, ...]
    affine: np.ndarray

    @classmethod
    def of(cls, image: MetaTensor) -> Self:
        shape = image.shape[1:]
        way = cls(tuple(range(len(shape))), tuple(map(np.eye, shape)), _affine(image.affine, len(shape)))
        for record in reversed(image.applied_operations):
            if padding := record.get("extra_info", {}).get("pad_info"):  # A crop that also pads.
                way = way.undoing(padding)
            way = way.undoing(record)
        return way

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(len, self.matrices))

    def undoing(self, record: Mapping[str, Any]) -> Self:
        """Return the way that goes on through the inverse of one more transform."""
        kind, extra = record.get("class"), record.get("extra_info", {})
        if kind == "Lambda":
            return self
        if kind in _PADS and not any(extra["padded"][0]):
            return self._widened([(-int(before), -int(after)) for before, after in extra["padded"][1:]])
        if kind in _CROPS:
            return self._widened(np.reshape(extra["cropped"], (-1, 2)).tolist())
        if kind == "Orientation":
            return self._on_grid(extra["original_affine"], record["orig_size"], only_turns=True)
        is_linear = extra.get("mode") in ("bilinear", "trilinear") and extra.get("padding_mode") == "border"
        if kind == "SpatialResample" and is_linear and extra["align_corners"] in (False, "none"):
            return self._on_grid(extra["src_affine"], record["orig_size"], only_turns=False)
        raise NoWayBack

    def _widened(self, margins: Sequence[Sequence[int]]) -> Self:
        """A margin is filled with zeros. One below zero is cut off."""
        if len(margins) != len(self.matrices):
            raise NoWayBack
        matrices, affine = [], self.affine.copy()
        for axis, (matrix, (before, after)) in enumerate(zip(self.matrices, margins, strict=True)):
            matrices.append(np.eye(before + len(matrix) + after, len(matrix), -before) @ matrix)
            affine[:, -1] -= before * affine[:, axis]
        return type(self)(self.sources, tuple(matrices), affine)

    def _on_grid(self, target: Any, sizes: Sequence[int], only_turns: bool) -> Self:
        rank, shape = len(self.matrices), tuple(map(int, sizes))
        affine = _affine(target, rank)
        relation = np.linalg.solve(self.affine, affine)
        pairs = ((relation, np.eye(rank + 1)), (affine, self.affine))
        if not only_turns and shape == self.shape and any(np.allclose(a, b, atol=AFFINE_TOL) for a, b in pairs):
            return type(self)(self.sources, self.matrices, affine)  # MONAI leaves the voxels as they are.
        steps = relation[:rank, :rank]
        along = np.abs(steps).argmax(0)
        straying = np.abs(steps).sum(0) - np.abs(steps).max(0)
        if len(shape) != rank or len(set(along)) < rank or (straying * shape).max() > _STRAYING:
            raise NoWayBack
        matrices = []
        for axis, source in enumerate(along):
            places = steps[source, axis] * np.arange(shape[axis]) + relation[source, -1]
            matrices.append(_interpolated(self.matrices[source], places.round() if only_turns else places))
        return type(self)(tuple(self.sources[source] for source in along), tuple(matrices), affine)


def _interpolated(rows: np.ndarray, places: np.ndarray) -> np.ndarray:
    places = places.clip(0, len(rows) - 1)
    below = places.astype(int)
    share = (places - below)[:, None]
    return np.asarray((1 - share) * rows[below] + share * rows[np.minimum(below + 1, len(rows) - 1)])


def _affine(affine: Any, rank: int) -> np.ndarray:
    return np.asarray(to_affine_nd(rank, np.asarray(affine, float)))
