"""Run MONAI's random transforms on tensors without metadata. The same draws give the same voxels.

Crops are views, so of a mapped case only the crop is ever read, and it is first copied when the batch is stacked.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import monai.transforms as mt
import torch
from monai.data import MetaTensor
from monai.utils import fall_back_tuple

from bundle_trainer.compat.monai import drawn_offset, draws_yes
from bundle_trainer.tensors import bare

Item = dict[str, Any]

# These families, and the transforms named after them, read neither an affine nor any other metadata.
_FAMILIES = ("monai.transforms.intensity.dictionary", "monai.transforms.croppad.dictionary")
_OTHERS = (
    *(mt.RandRotate90d, mt.RandAxisFlipd, mt.RandRotated, mt.RandZoomd, mt.RandAffined, mt.Resized),
    *(mt.EnsureTyped, mt.ToTensord, mt.CastToTyped, mt.AsDiscreted, mt.SelectItemsd, mt.Identityd),
)


@dataclass(frozen=True, repr=False)
class _BareStep:
    step: Any
    run: Callable[[Any, Item], Item | list[Item]]

    def __call__(self, item: Mapping[str, Any]) -> Item | list[Item]:
        return self.run(self.step, dict(item))

    def __repr__(self) -> str:
        """An error names the transform that failed by this."""
        return repr(self.step)


def bare_steps(steps: Sequence[Any]) -> list[_BareStep] | None:
    """Return steps that draw from the generators of `steps`, or None if one of those may need metadata."""
    runs = [_way_through(type(step)) for step in steps]
    return [_BareStep(step, run) for step, run in zip(steps, runs, strict=True) if run] if all(runs) else None


def _way_through(kind: type) -> Callable[[Any, Item], Item | list[Item]] | None:
    if kind in (mt.RandCropByPosNegLabeld, mt.RandCropByLabelClassesd):
        return _crop_by_label
    if kind is mt.RandFlipd:
        return _flip
    if kind is mt.RandShiftIntensityd:
        return _shift
    return _through_monai if kind.__module__ in _FAMILIES or kind in _OTHERS else None


def _crop_by_label(step: Any, item: Item) -> list[Item]:
    by_class = type(step) is mt.RandCropByLabelClassesd
    place_keys = [step.indices_key] if by_class else [step.fg_indices_key, step.bg_indices_key]
    # MONAI finds a voxel's coordinates sooner in NumPy.
    places = [_as_arrays(item.pop(key, None)) for key in place_keys]
    step.randomize(item.get(step.label_key), *places, item.get(step.image_key))
    whole = {key: bare(item[key]) for key in step.key_iterator(item)}
    sizes = {key: fall_back_tuple(step.cropper.spatial_size, values.shape[1:]) for key, values in whole.items()}

    def crop(key: Any, centre: Sequence[int]) -> torch.Tensor:
        starts = [max(middle - side // 2, 0) for middle, side in zip(centre, sizes[key], strict=True)]
        sides = zip(starts, sizes[key], strict=True)
        return whole[key][(slice(None), *(slice(start, start + side) for start, side in sides))]

    return [item | {key: crop(key, centre) for key in whole} for centre in step.cropper.centers]


def _as_arrays(places: Any) -> Any:
    if isinstance(places, list):
        return [_as_arrays(each) for each in places]
    return bare(places).cpu().numpy() if isinstance(places, torch.Tensor) else places


def _flip(step: Any, item: Item) -> Item:
    is_flipped = draws_yes(step)
    for key in step.key_iterator(item):
        values = bare(item[key])
        item[key] = values.flip(mt.map_spatial_axes(values.ndim, step.flipper.spatial_axis)) if is_flipped else values
    return item


def _shift(step: Any, item: Item) -> Item | list[Item]:
    keys = list(step.key_iterator(item))
    is_plain = len(keys) == 1 and not step.shifter.channel_wise and not any(step.factor_key)
    if not is_plain or getattr(item[keys[0]], "dtype", None) is not torch.float32:
        return _through_monai(step, item)
    if draws_yes(step):
        item[keys[0]] = item[keys[0]] + drawn_offset(step.shifter)
    return item


def _through_monai(step: Any, item: Item) -> Item | list[Item]:
    result = step(item)
    return [_stripped(each) for each in result] if isinstance(result, list) else _stripped(result)


def _stripped(item: Item) -> Item:
    return {key: bare(value) if isinstance(value, MetaTensor) else value for key, value in item.items()}
