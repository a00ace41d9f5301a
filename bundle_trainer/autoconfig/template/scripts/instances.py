"""Learn objects as their cores and their rims, and tell them apart again by their cores."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor
from monai.metrics import CumulativeIterationMetric
from monai.transforms import MapTransform
from scipy import ndimage

CORE, RIM = 1, 2


class CoresAndRimsd(MapTransform):
    """Turn a mask that numbers its objects into one of the classes background, core and rim.

    A rim takes a share `rim` of its object's greatest depth, or less where that would part the core. No core touches
    another object.
    """

    def __init__(self, keys: Sequence[str] | str, rim: float, allow_missing_keys: bool = False) -> None:
        super().__init__(keys, allow_missing_keys)
        self.rim = rim

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        case = dict(data)
        for key in self.key_iterator(case):
            numbers, spacing = _from_one(case[key][0]), _spacing(case[key])
            classes = (numbers > 0) * np.uint8(RIM)
            for number, tight in enumerate(ndimage.find_objects(numbers), 1):
                box = tuple(slice(max(0, side.start - 1), side.stop + 1) for side in tight)
                classes[box][self._core(numbers[box], number, spacing)] = CORE
            case[key] = _like(case[key], classes)
        return case

    def _core(self, numbers: np.ndarray, number: int, spacing: Sequence[float]) -> np.ndarray:
        inside = numbers == number
        if inside.all():
            return np.asarray(inside)
        depth = ndimage.distance_transform_edt(inside, spacing)
        depth[ndimage.maximum_filter((numbers > 0) & ~inside, 3)] = 0
        for share in np.linspace(self.rim, 0, 4):
            pieces, count = ndimage.label(depth > share * depth.max())
            if count < 2:
                return np.asarray(pieces > 0)
        return np.asarray(pieces == 1 + np.bincount(pieces.ravel())[1:].argmax())


class SeparateObjectsd(MapTransform):
    """Turn the logits for background, core and rim into a mask that numbers the objects from 1.

    Each connected region whose probability of being a core exceeds `core_from` is an object, and every other voxel of
    the foreground joins the nearest one within its connected component. A component without any core is one object.
    Objects are dropped that have fewer than `least_voxels`, or a mean probability below `least_confidence`. A core
    counts from a quarter of those voxels.
    """

    def __init__(self, keys: Sequence[str] | str, core_from: float, least_voxels: int, least_confidence: float) -> None:
        super().__init__(keys)
        self.core_from, self.least_voxels, self.least_confidence = core_from, least_voxels, least_confidence

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        case = dict(data)
        for key in self.key_iterator(case):
            chances = case[key].detach().as_subclass(torch.Tensor).float().softmax(0)
            foreground, cores = ((1 - chances[0]).cpu().numpy(), (chances[CORE] > self.core_from).cpu().numpy())
            numbers = self._separated(foreground > 0.5, cores, _spacing(case["image"]))
            case[key] = _like(case[key], self._kept(numbers, foreground))
        return case

    def _separated(self, foreground: np.ndarray, cores: np.ndarray, spacing: Sequence[float]) -> np.ndarray:
        pieces = ndimage.label(cores)[0]
        cores = cores & (4 * np.bincount(pieces[cores], minlength=1) >= self.least_voxels)[pieces]
        numbers, count = ndimage.label(foreground)
        for number, box in enumerate(ndimage.find_objects(numbers), 1):
            inside = numbers[box] == number
            seeds, found = ndimage.label(inside & cores[box])
            if found > 1:
                nearest = ndimage.distance_transform_edt(
                    seeds == 0, spacing, return_distances=False, return_indices=True
                )
                numbers[box][inside] = count + _in_one_piece(seeds[tuple(nearest)] * inside, seeds)[inside]
                count += found
        return np.asarray(numbers)

    def _kept(self, numbers: np.ndarray, chances: np.ndarray) -> np.ndarray:
        inside = numbers > 0
        sizes, sums = (np.bincount(numbers[inside], weights, 1) for weights in (None, chances[inside]))
        is_kept = (sizes >= max(1, self.least_voxels)) & (sums >= self.least_confidence * sizes)
        return np.asarray((is_kept.cumsum(dtype=np.int32) * is_kept)[numbers])


def _in_one_piece(numbers: np.ndarray, seeds: np.ndarray) -> np.ndarray:
    """The nearest core may lie across a gap. What is cut off from its core joins an object that it touches."""
    stray = np.zeros(numbers.shape, bool)
    for number, box in enumerate(ndimage.find_objects(numbers), 1):
        pieces = ndimage.label(own := numbers[box] == number)[0]
        stray[box] |= own & (pieces != pieces[seeds[box] == number][0])
    numbers[stray] = 0
    while stray.any():
        grown = ndimage.grey_dilation(numbers, footprint=ndimage.generate_binary_structure(numbers.ndim, 1))
        numbers[stray] = grown[stray]
        stray &= grown == 0
    return numbers


class ObjectF1(CumulativeIterationMetric):
    """The mean F1 of masks that number their objects. Two objects match if their IoU is at least 0.5."""

    def _compute_tensor(self, y_pred: torch.Tensor, y: Any = None, **_: Any) -> torch.Tensor:
        scores = [_f1(_from_one(ours), _from_one(theirs)) for ours, theirs in zip(y_pred, y, strict=True)]
        return torch.tensor(scores, device=y_pred.device)[:, None]

    def aggregate(self) -> torch.Tensor:
        return torch.nanmean(self.get_buffer())


def _f1(predicted: np.ndarray, true: np.ndarray) -> float:
    sizes, true_sizes = np.bincount(predicted.ravel()), np.bincount(true.ravel())
    both = (predicted > 0) & (true > 0)
    pairs, shared = np.unique(predicted[both].astype(np.int64) * len(true_sizes) + true[both], return_counts=True)
    ours, theirs = np.divmod(pairs, len(true_sizes))
    is_match = 3 * shared >= sizes[ours] + true_sizes[theirs]
    found, either = min(len(set(each[is_match])) for each in (ours, theirs)), len(sizes) + len(true_sizes) - 2
    return 2 * found / either if either else float("nan")


def _from_one(mask: torch.Tensor) -> np.ndarray:
    """Number the objects from 1 without a gap."""
    values = mask.detach().as_subclass(torch.Tensor).cpu().numpy()
    numbers, inside = np.zeros(values.shape, np.int32), values > 0
    numbers[inside] = 1 + np.unique(values[inside], return_inverse=True)[1]
    return numbers


def _spacing(scan: Any) -> list[float]:
    """Relative to the finest axis, and rounded so that a header's last digits decide no tie."""
    sizes = np.linalg.norm(np.asarray(scan.affine.cpu())[:-1, : scan.ndim - 1], axis=0)
    return list((sizes / sizes.min()).round(3))


def _like(original: Any, mask: np.ndarray) -> MetaTensor:
    return MetaTensor(torch.from_numpy(mask[None]).to(original.device)).copy_meta_from(original)
