"""Check a sample as the network will get it, which `bt check` cannot see in the files."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

import torch
from monai.config import KeysCollection
from monai.transforms import MapTransform
from monai.utils import ensure_tuple

from bundle_trainer.errors import InputError
from bundle_trainer.tensors import bare
from bundle_trainer.wording import times


class CheckSampled(MapTransform):
    """Raise an error that names the file, unless the fields `keys` are finite and have one spatial shape.

    `ranges` gives the least and greatest value of some fields, `one_hot` those that must have one class at each
    pixel, and `spatial_size` the shape itself. Without `enabled`, nothing is checked.
    """

    def __init__(
        self,
        keys: KeysCollection,
        ranges: Mapping[str, Sequence[float]] | None = None,
        one_hot: KeysCollection = (),
        spatial_size: Sequence[int] | None = None,
        enabled: bool = True,
        allow_missing_keys: bool = False,
    ) -> None:
        super().__init__(keys, allow_missing_keys)
        self.ranges, self.one_hot = dict(ranges or {}), ensure_tuple(one_hot)
        self.spatial_size, self.enabled = spatial_size, enabled
        if unlisted := [key for key in (*self.ranges, *self.one_hot) if key not in self.keys]:
            raise InputError(f"CheckSampled is to check `{unlisted[0]}`, which is not among its keys. Add it there.")

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        keys = list(self.key_iterator(data)) if self.enabled else []
        for key in keys:
            if fault := next(self._faults(key, keys[0], data), None):
                files = (getattr(data[each], "meta", {}).get("filename_or_obj") for each in (key, *keys))
                raise InputError(f"{next(filter(None, files), 'A sample')}: the {key} {fault}")
        return dict(data)

    def _faults(self, key: Any, first: Any, data: Mapping[Hashable, Any]) -> Iterator[str]:
        values = bare(data[key])
        wanted = tuple(self.spatial_size or data[first].shape[1:])
        if values.shape[1:] != wanted:
            other = "spatial_size" if self.spatial_size else f"the {first}"
            yield f"is {times(values.shape[1:])} but {other} is {times(wanted)}. Crop or resize all fields alike."
        if not values.isfinite().all():
            yield "has NaN or infinite values. Replace them."
        low, high = self.ranges.get(key, (-torch.inf, torch.inf))
        if values.min() < low or values.max() > high:
            yield f"runs from {values.min():g} to {values.max():g}, outside {low:g} to {high:g}. Scale or map it."
        if key in self.one_hot and not (((values == 0) | (values == 1)).all() and (values.sum(0) == 1).all()):
            yield "is not one-hot. Encode it with AsDiscreted, after padding, and resample it by nearest neighbour."
