"""The steps before and after the network that MONAI lacks."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor
from monai.transforms import MapTransform
from scipy import ndimage


class ScaleChannelIntensityd(MapTransform):
    """Scale each channel by its own rule.

    `{low: A, high: B}` is a window, as for CT. `{}` standardises each scan by itself, and `{root: true}` does so
    after a square root, as for PET. With `{nonzero: true}`, zeros count for nothing and stay zero.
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
    values: torch.Tensor, low: float | None = None, high: float | None = None, root: bool = False, nonzero: bool = False
) -> torch.Tensor:
    if low is not None and high is not None:
        return 4 * (values.clamp(low, high) - low) / (high - low)
    if root:
        values = values.clamp(min=0).sqrt()
    counted = values[values != 0] if nonzero else values
    if not counted.numel():
        return values
    standardised = (values - counted.mean()) / counted.std(correction=0).clamp(min=1e-12)
    return standardised * (values != 0) if nonzero else standardised


class KeepLargestConnectedComponentd(MapTransform):
    """Keep only the largest piece of each of these classes, in a mask of class numbers.

    Unlike in MONAI's transform of this name, a gap of two voxels does not part two pieces.
    """

    def __init__(self, keys: Sequence[str] | str, applied_labels: Sequence[int]) -> None:
        super().__init__(keys)
        self.applied_labels = applied_labels

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        case = dict(data)
        for key in self.key_iterator(case):
            mask = case[key][0].detach().cpu().numpy().astype(np.int16)
            for number, box in enumerate(ndimage.find_objects(mask), 1):
                if box and number in self.applied_labels:
                    inside = mask[box] == number
                    pieces = inside * ndimage.label(ndimage.maximum_filter(inside, 3), np.ones((3,) * mask.ndim))[0]
                    largest = 1 + np.bincount(pieces.ravel())[1:].argmax()
                    mask[box][(pieces != 0) & (pieces != largest)] = 0
            case[key] = case[key].clone()
            case[key][0] = torch.from_numpy(mask)
        return case
