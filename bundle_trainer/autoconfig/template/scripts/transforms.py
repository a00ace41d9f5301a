"""The steps before and after the network that MONAI lacks."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor
from monai.transforms import MapTransform, Orientationd
from monai.transforms.spatial.functional import orientation
from nibabel import orientations
from scipy import ndimage

_THICK = 1.5
_MOST_SAMPLED, _EXTREME, _LEAST_BODY = 2**19, 0.005, 0.05
# In standard deviations of the body.
_SPIKE, _FARTHEST = 6, 20


class OrientScansd(Orientationd):
    """Also put a scan's thick axis at `slice_axis`, if that is given, however its slices lie in the patient.

    Their own axes are those that the smallest tilt to that plane would give them.
    """

    def __init__(
        self, keys: Sequence[str] | str, axcodes: str, slice_axis: int | None = None, allow_missing_keys: bool = False
    ) -> None:
        super().__init__(keys, axcodes, allow_missing_keys=allow_missing_keys)
        self.slice_axis = slice_axis

    def __call__(self, data: Mapping[Hashable, Any], lazy: bool | None = None) -> dict[Hashable, Any]:
        case, wanted = dict(data), orientations.axcodes2ornt(self.ornt_transform.axcodes)
        for key in self.key_iterator(case):
            if case[key].ndim != 4:
                raise ValueError(f"The {key} has {case[key].ndim - 1} dimensions, but a volume is needed.")
            scan = MetaTensor(case[key].as_tensor()).copy_meta_from(case[key])
            scan.affine = affine = _squared(scan.affine.numpy())
            upright = affine if self.slice_axis is None else _tilted(affine, int(wanted[self.slice_axis, 0]))
            turn = orientations.ornt_transform(orientations.io_orientation(upright), wanted)
            case[key] = orientation(scan, affine, turn, False, self.ornt_transform.get_transform_info())
        return case


def _squared(affine: np.ndarray) -> np.ndarray:
    """Restore the right angles that an oblique header has lost to rounding.

    `Spacingd` would shift its grid by half a voxel for some roundings, and so perhaps for only one of image and label.
    """
    sizes = np.linalg.norm(affine[:3, :3], axis=0)
    left, skew, right = np.linalg.svd(affine[:3, :3] / sizes)
    squared = affine.copy()
    if np.count_nonzero(affine[:3, :3]) > 3 and np.ptp(skew) < 1e-4:
        squared[:3, :3] = left @ right * sizes
    return squared


def _tilted(affine: np.ndarray, body_axis: int) -> np.ndarray:
    sizes = np.linalg.norm(affine[:3, :3], axis=0)
    if sizes.max() < _THICK * np.median(sizes):
        return affine
    normal = np.cross(*np.delete(affine[:3, :3], sizes.argmax(), 1).T)
    # Slices at a right angle to that plane go by the normal's largest part, so that rounding cannot turn them over.
    side = normal[body_axis if abs(normal[body_axis]) > 1e-3 * np.linalg.norm(normal) else np.abs(normal).argmax()]
    normal *= np.sign(side) / np.linalg.norm(normal)
    around = np.cross(np.eye(3), np.cross(normal, np.eye(3)[body_axis]))
    tilt = np.eye(4)
    tilt[:3, :3] += around + around @ around / (1 + normal[body_axis])
    return np.asarray(tilt @ affine)


class ScaleChannelIntensityd(MapTransform):
    """Scale each channel by its own rule.

    `{low: A, high: B}` is a window, as for CT. `{}` standardises each scan by its body, so that neither the air around
    it nor a few extreme voxels count, and `{root: true}` does so after a square root, as for PET. With
    `{nonzero: true}`, the body is all that is not zero, and zeros stay zero. `{fixed: true}` leaves the values as they
    are, as for a z-score map.
    """

    def __init__(self, keys: Sequence[str] | str, rules: Sequence[Mapping[str, Any]]) -> None:
        super().__init__(keys)
        self.rules = rules

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        case = dict(data)
        for key in self.key_iterator(case):
            channels = case[key].as_tensor().float()
            scaled = [_scaled(channel, **rule) for channel, rule in zip(channels, self.rules, strict=True)]
            case[key] = MetaTensor(torch.stack(scaled)).copy_meta_from(case[key])
        return case


def _scaled(
    values: torch.Tensor,
    low: float | None = None,
    high: float | None = None,
    root: bool = False,
    nonzero: bool = False,
    fixed: bool = False,
) -> torch.Tensor:
    if low is not None and high is not None:
        return 4 * (values.clamp(low, high) - low) / (high - low)
    if fixed:
        return values.clamp(-_FARTHEST, _FARTHEST)
    if root:
        values = values.clamp(min=0).sqrt()
    mean, deviation = _of_body(values.cpu().numpy(), has_air=not (nonzero or root))
    standardised = _without_spikes((values - mean) / deviation)
    return standardised * (values != 0) if nonzero else standardised


def _of_body(values: np.ndarray, has_air: bool) -> tuple[float, float]:
    """Return the mean and the standard deviation. Zeros are padding, and air is the darkest tenth of the range."""
    sample = values[values != 0]
    sample = body = sample[:: 2 * (sample.size // _MOST_SAMPLED) + 1].astype(np.float64)
    if not sample.size or not np.isfinite(sample).all():
        return 0, 1
    darkest = np.quantile(sample, _EXTREME)
    for _ in range(3 * has_air):
        body = sample[sample >= darkest + 0.1 * (np.quantile(body, 1 - _EXTREME) - darkest)]
    # In a dark field, what is left would be the objects alone, whose spread tells nothing.
    body = body if body.size > _LEAST_BODY * sample.size else sample
    body = body.clip(*np.quantile(body, [_EXTREME, 1 - _EXTREME]))
    return float(body.mean()), float(max(body.std(), 0.01 * np.abs(body).mean()))


def _without_spikes(scores: torch.Tensor) -> torch.Tensor:
    """A voxel that lies far beyond all its neighbours takes the nearest of their values. Anatomy is never so small."""
    places = (scores.abs() > _SPIKE).nonzero()
    steps = torch.eye(scores.ndim, dtype=places.dtype, device=places.device)
    beside = places + torch.cat([steps, -steps])[:, None]
    last = places.new_tensor(scores.shape) - 1
    beside = (last - (last - beside.abs()).abs()).clamp(min=0)  # Mirrored at the edges.
    around, own = scores[beside.unbind(-1)], scores[places.unbind(-1)]
    nearest = own.clamp(around.amin(0), around.amax(0))
    scores[places.unbind(-1)] = torch.where((own - nearest).abs() > _SPIKE, nearest, own)
    return scores.clamp_(-_FARTHEST, _FARTHEST)


class KeepLargestConnectedComponentd(MapTransform):
    """Drop what is small beside the largest piece of each of these classes, in a mask of class numbers.

    Unlike in MONAI's transform of this name, a piece stays if it has a share `kept_from` of the largest one's voxels,
    and a gap of two voxels does not part two pieces. `KEY_pieces` tells the most that a class has kept.
    """

    def __init__(self, keys: Sequence[str] | str, applied_labels: Sequence[int], kept_from: float = 0.25) -> None:
        super().__init__(keys)
        self.applied_labels, self.kept_from = applied_labels, kept_from

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        case = dict(data)
        for key in self.key_iterator(case):
            mask = case[key][0].detach().cpu().numpy().astype(np.int16)
            most = 1
            for number, box in enumerate(ndimage.find_objects(mask), 1):
                if box and number in self.applied_labels:
                    inside = mask[box] == number
                    pieces = inside * ndimage.label(ndimage.maximum_filter(inside, 3), np.ones((3,) * mask.ndim))[0]
                    sizes = np.bincount(pieces[inside])
                    kept = sizes >= self.kept_from * sizes.max()
                    mask[box][inside & ~kept[pieces]] = 0
                    most = max(most, int(kept.sum()))
            case[f"{key}_pieces"] = most
            case[key] = case[key].clone()
            case[key][0] = torch.from_numpy(mask)
        return case
