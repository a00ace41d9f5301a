"""Look up the network's probabilities at some voxels of a mask, without carrying all of them to its grid."""

import itertools
import math
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor
from monai.data.utils import to_affine_nd
from monai.transforms import Invertd

from bundle_trainer.tasks.segmentation.decoding import probability_maps
from bundle_trainer.tasks.segmentation.grid import Grid
from bundle_trainer.tasks.segmentation.slabs import NotSeparable, SeparableInverse
from bundle_trainer.tasks.values import ChancesOf, Loaded
from bundle_trainer.tensors import bare

_MOST_VALUES = 2**28
_Voxels = tuple[np.ndarray, ...]


def chances_of(logits: torch.Tensor, loaded: Loaded, overlap: bool, activated: bool) -> ChancesOf | None:
    """Return None where that would take maps that are too large."""
    if way := _way_back(logits, loaded):
        taps = [_taps(matrix) for matrix in way.matrices]

        def looked_up(output: int, voxels: _Voxels) -> np.ndarray:
            values, seen = torch.zeros(()), np.zeros(())
            for corner in itertools.product(*taps):
                places: Any = (slice(None), *(corner[axis][0][voxels[axis]] for axis in np.argsort(way.sources)))
                share = math.prod(shares[along] for (_, shares), along in zip(corner, voxels, strict=True))
                values = values + bare(logits)[places] * torch.as_tensor(share)
                seen = seen + share
            values = values if activated else values.sigmoid() if overlap else values.softmax(0)
            return np.asarray(values[output].numpy() * (seen > 0))

        return looked_up
    if len(logits) * Grid.of(loaded).scan.array.size > _MOST_VALUES:
        return None
    maps = cache(lambda: probability_maps(logits, loaded, overlap, activated).array)
    return lambda output, voxels: maps()[output][voxels]


def _way_back(logits: torch.Tensor, loaded: Loaded) -> SeparableInverse | None:
    image: Any = loaded.image
    grid = Grid.of(loaded)
    if type(image) is not MetaTensor or logits.shape[1:] != image.shape[1:] or grid.rows_first:
        return None
    if image.applied_operations and not any(isinstance(step, Invertd) for step in loaded.postprocessing()):
        return None
    with suppress(NotSeparable):
        way = SeparableInverse.of(image)
        if way.shape == grid.scan.shape and np.allclose(
            to_affine_nd(3, way.affine), np.asarray(grid.scan.affine), atol=1e-3
        ):
            return way
    return None


def _taps(matrix: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return, along one axis, the network's voxels that have a share in each of the mask's, and those shares."""
    places = np.argsort(-matrix, axis=1)[:, : np.count_nonzero(matrix, axis=1).max()]
    return list(zip(places.T, np.take_along_axis(matrix, places, 1).T.astype(np.float32), strict=True))
