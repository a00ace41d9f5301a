"""Look up the network's probabilities at some voxels of a mask, without carrying all of them to its grid."""

from collections.abc import Callable
from contextlib import suppress
from functools import cache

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
    if nearest := _nearest(logits, loaded):

        def looked_up(output: int, voxels: _Voxels) -> np.ndarray:
            places, is_seen = nearest(voxels)
            values = bare(logits)[(slice(None), *map(torch.from_numpy, places))].float()
            values = values if activated else values.sigmoid() if overlap else values.softmax(0)
            return np.asarray(values[output].numpy() * is_seen)

        return looked_up
    if len(logits) * Grid.of(loaded).scan.array.size > _MOST_VALUES:
        return None
    maps = cache(lambda: probability_maps(logits, loaded, overlap, activated).array)
    return lambda output, voxels: maps()[output][voxels]


def _nearest(logits: torch.Tensor, loaded: Loaded) -> Callable[[_Voxels], tuple[_Voxels, np.ndarray]] | None:
    """Return the way from the mask's voxels to the network's, which also tells those that the network has seen."""
    image, grid = loaded.image, Grid.of(loaded)
    if type(image) is not MetaTensor or logits.shape[1:] != image.shape[1:] or grid.rows_first:
        return None
    if image.applied_operations and not any(isinstance(step, Invertd) for step in loaded.postprocessing()):
        return None
    with suppress(NotSeparable):
        way = SeparableInverse.of(image)
        if way.shape == grid.scan.shape and np.allclose(to_affine_nd(3, way.affine), grid.scan.affine, atol=1e-3):
            closest, seen = ([pick(each, 1) for each in way.matrices] for pick in (np.argmax, np.any))
            return lambda voxels: (
                tuple(closest[axis][voxels[axis]] for axis in np.argsort(way.sources)),
                np.all([own[along] for own, along in zip(seen, voxels, strict=True)], 0),
            )
    return None
