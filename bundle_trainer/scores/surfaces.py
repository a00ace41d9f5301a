"""MONAI's measures of two masks' surfaces, in memory that grows with the surfaces and not with the scan."""

import math

import numpy as np
import torch
from scipy.ndimage import binary_erosion, find_objects, generate_binary_structure
from scipy.spatial import KDTree

_APART = np.array([1, 1, 1e9])


def surface_scores(
    found: torch.Tensor,
    true: torch.Tensor,
    ignored: torch.Tensor | None,
    spacing: list[float],
    tolerance: float,
    in_planes: bool = False,
) -> dict[str, float | None]:
    """Both masks hold something. The cut along `ignored` voxels is no surface: it would count as a perfect match.

    Slices that are measured `in_planes` have only their outlines for a surface, and each is compared with its own.
    """
    predicted, labelled = (_surface(mask, ignored, in_planes) * spacing for mask in (found, true))
    if not len(labelled):  # The whole border lies in the gap, as a scribble's does.
        return {"hd95": None, "surface_dice": None}
    if not len(predicted):
        return missed(true, spacing)
    pairs = ((predicted, labelled), (labelled, predicted))
    distances = near = [_distances(*pair) for pair in pairs]
    if in_planes:
        near = [_distances(source * _APART, target * _APART) for source, target in pairs]
        # An outline whose slice has none to compare with matches nothing, and is as far as the nearest in any slice.
        distances = [np.where(own < _APART[2] / 2, own, each) for own, each in zip(near, distances, strict=True)]
    return {
        "hd95": max(float(np.percentile(each, 95)) for each in distances),
        "surface_dice": float(np.mean(np.concatenate(near) <= np.float32(tolerance))),
    }


def _distances(source: np.ndarray, target: np.ndarray) -> np.ndarray:
    return np.asarray(KDTree(target).query(source)[0], np.float32)


def missed(true: torch.Tensor, spacing: list[float]) -> dict[str, float | None]:
    """The distance is infinite. Leaving it out would reward a miss, so it counts as the longest possible."""
    return {"hd95": math.hypot(*np.multiply(true.shape, spacing)), "surface_dice": 0.0}


def _surface(mask: torch.Tensor, ignored: torch.Tensor | None, in_planes: bool) -> np.ndarray:
    """Return the places of the voxels that touch the outside."""
    voxels = mask.cpu().numpy()
    (tight,) = find_objects(voxels.view(np.uint8))
    box = tuple(slice(max(0, each.start - 1), each.stop + 1) for each in tight)
    solid = voxels[box] if ignored is None else voxels[box] | ignored[box].cpu().numpy()
    inner = binary_erosion(solid, generate_binary_structure(2, 1)[..., None] if in_planes else None)
    return np.asarray(np.argwhere(np.greater(voxels[box], inner, out=inner)) + [each.start for each in box])
