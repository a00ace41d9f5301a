"""Surface distances between masks that have a gap of ignored voxels."""

import math

import numpy as np
import torch
from monai.metrics.utils import get_surface_distance
from scipy.ndimage import binary_erosion


def known_surface_scores(
    found: torch.Tensor, true: torch.Tensor, ignored: torch.Tensor, spacing: list[float], tolerance: float
) -> dict[str, float | None]:
    """Return MONAI's measures without the cut along the gap, which both masks share and which would flatter them."""
    unknown = ignored.cpu().numpy()
    predicted, labelled = (mask & ~binary_erosion(mask | unknown) for mask in (found.cpu().numpy(), true.cpu().numpy()))
    if not labelled.any():  # The whole border lies in the gap, as a scribble's does.
        return {"hd95": None, "surface_dice": None}
    if not predicted.any():
        return {"hd95": math.hypot(*np.multiply(true.shape, spacing)), "surface_dice": 0.0}
    pairs = ((predicted, labelled), (labelled, predicted))
    distances = [np.asarray(get_surface_distance(*pair, spacing=spacing)) for pair in pairs]
    return {
        "hd95": max(float(np.percentile(each, 95)) for each in distances),
        "surface_dice": float(np.mean(np.concatenate(distances) <= tolerance)),
    }
