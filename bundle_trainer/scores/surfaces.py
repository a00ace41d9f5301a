"""MONAI's measures of two masks' surfaces, in memory that grows with the surfaces and not with the scan."""

import math

import numpy as np
import torch
from scipy.ndimage import binary_erosion, find_objects
from scipy.spatial import KDTree


def surface_scores(
    found: torch.Tensor, true: torch.Tensor, ignored: torch.Tensor | None, spacing: list[float], tolerance: float
) -> dict[str, float | None]:
    """Both masks hold something. The cut along `ignored` voxels is no surface: it would count as a perfect match."""
    predicted, labelled = (_surface(mask, ignored) * spacing for mask in (found, true))
    if not len(labelled):  # The whole border lies in the gap, as a scribble's does.
        return {"hd95": None, "surface_dice": None}
    if not len(predicted):
        return missed(true, spacing)
    pairs = ((predicted, labelled), (labelled, predicted))
    distances = [KDTree(target).query(source)[0].astype(np.float32) for source, target in pairs]
    return {
        "hd95": max(float(np.percentile(each, 95)) for each in distances),
        "surface_dice": float(np.mean(np.concatenate(distances) <= np.float32(tolerance))),
    }


def missed(true: torch.Tensor, spacing: list[float]) -> dict[str, float | None]:
    """The distance is infinite. Leaving it out would reward a miss, so it counts as the longest possible."""
    return {"hd95": math.hypot(*np.multiply(true.shape, spacing)), "surface_dice": 0.0}


def _surface(mask: torch.Tensor, ignored: torch.Tensor | None) -> np.ndarray:
    """Return the places of the voxels that touch the outside."""
    voxels = mask.cpu().numpy()
    (tight,) = find_objects(voxels.view(np.uint8))
    box = tuple(slice(max(0, each.start - 1), each.stop + 1) for each in tight)
    solid = voxels[box] if ignored is None else voxels[box] | ignored[box].cpu().numpy()
    inner = binary_erosion(solid)
    return np.asarray(np.argwhere(np.greater(voxels[box], inner, out=inner)) + [each.start for each in box])
