"""Score cases one at a time, with MONAI's metrics."""

import math
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from monai.metrics import compute_dice, compute_hausdorff_distance, compute_surface_dice

from bundle_trainer.scores.overlays import Gallery, Slice

_SLICE_PIXELS = 256


class Sheet:
    """A row for each case. `names` are the network's outputs; unless they `overlap`, a mask's first is background."""

    def __init__(self, names: Sequence[str], overlap: bool, total: int) -> None:
        self.names, self.overlap = list(names), overlap or len(names) == 1
        self.rows: list[dict[str, Any]] = []
        self.gallery = Gallery(total)

    def add_mask(
        self,
        case: str,
        image: torch.Tensor,
        predicted: torch.Tensor,
        truth: torch.Tensor,
        affine: np.ndarray | None = None,
        tolerance: float | None = None,
    ) -> None:
        """Score two masks, each of output numbers or with a channel for each output. `tolerance` adds distances."""
        if predicted.shape[1:] != truth.shape[1:]:
            raise ValueError(f"the prediction is {list(predicted.shape[1:])} but the label {list(truth.shape[1:])}")
        rank = truth.ndim - 1
        spacing = [1.0] * rank if affine is None else np.linalg.norm(affine[:-1, :rank], axis=0).tolist()
        row: dict[str, Any] = {"case": case}
        for name, output in self._classes().items():
            found, true = self._region(predicted, output), self._region(truth, output)
            for metric, value in _measure(found, true, spacing, tolerance, affine is not None).items():
                row.setdefault(metric, {})[name] = value
        self.rows.append(row)
        if scored := [value for value in row["dice"].values() if value is not None]:
            flip = affine is not None and rank == 3 and bool(affine[1, 1] > 0)  # Anterior up
            aspect = spacing[1] / spacing[0]
            self.gallery.offer(
                case, sum(scored) / len(scored), lambda: self._cut(image, predicted, truth, flip, aspect)
            )

    def add_class(self, case: str, image: torch.Tensor, probabilities: Sequence[float], truth: int) -> None:
        predicted = self.names[int(np.argmax(probabilities))]
        chances = dict(zip(self.names, probabilities, strict=True))
        self.rows.append({"case": case, "truth": self.names[truth], "predicted": predicted, "probability": chances})
        place = image.shape[-1] // 2
        self.gallery.offer(case, probabilities[truth], lambda: Slice(_plane(image[0], place, flip=False)))

    def absorb(self, other: "Sheet") -> None:
        self.rows += other.rows
        self.gallery.absorb(other.gallery)

    def _classes(self) -> dict[str, int]:
        return {name: output for output, name in enumerate(self.names) if output or self.overlap}

    def _region(self, mask: torch.Tensor, output: int) -> torch.Tensor:
        if len(mask) == len(self.names):
            return mask[output] > 0.5
        if len(mask) != 1:
            raise ValueError(f"a mask has {len(mask)} channels, but there are {len(self.names)} classes")
        return mask[0] == output + self.overlap

    def _cut(
        self, image: torch.Tensor, predicted: torch.Tensor, truth: torch.Tensor, flip: bool, aspect: float
    ) -> Slice:
        """Take the slice that shows the most, where a class that is small counts as much as a large one."""
        outputs, place = self._classes().values(), 0
        if truth.ndim == 4:
            areas = [(self._region(predicted, at) | self._region(truth, at)).sum((0, 1)) for at in outputs]
            place = int(torch.stack([area / area.max().clamp(min=1) for area in areas]).sum(0).argmax())
            image, predicted, truth = (each[..., place] for each in (image, predicted, truth))
        found, true = ([_plane(self._region(mask, at), 0, flip) for at in outputs] for mask in (predicted, truth))
        return Slice(_plane(image[0], 0, flip), found, true, aspect)


def _plane(voxels: torch.Tensor, place: int, flip: bool) -> np.ndarray:
    plane = voxels[..., place] if voxels.ndim == 3 else voxels
    step = -(-max(plane.shape) // _SLICE_PIXELS)
    return plane[::step, ::step].cpu().numpy().T[:: -1 if flip else 1].copy()


def _measure(
    found: torch.Tensor, true: torch.Tensor, spacing: list[float], tolerance: float | None, in_mm: bool
) -> dict[str, float | None]:
    sizes = int(found.count_nonzero()), int(true.count_nonzero())
    pair = found[None, None], true[None, None]
    scores = {"dice": float(compute_dice(*pair)) if all(sizes) else 0.0 if any(sizes) else None}
    if tolerance is None:
        return scores
    if all(sizes):
        with warnings.catch_warnings(action="ignore"):
            distance = compute_hausdorff_distance(*pair, include_background=True, percentile=95, spacing=spacing)
            surface = compute_surface_dice(*pair, [tolerance], include_background=True, spacing=spacing)
        scores |= {"hd95": float(distance), "surface_dice": float(surface)}
    elif any(sizes):
        # The distance is infinite. Leaving it out would reward a miss, so it counts as the longest possible.
        scores |= {"hd95": math.hypot(*np.multiply(true.shape, spacing)), "surface_dice": 0.0}
    else:
        scores |= {"hd95": None, "surface_dice": None}
    voxel = math.prod(spacing) / (1000 if in_mm and len(spacing) == 3 else 1)
    return scores | {"volume": sizes[0] * voxel, "true_volume": sizes[1] * voxel}
