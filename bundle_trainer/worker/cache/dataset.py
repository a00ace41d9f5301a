"""A dataset that takes the result of its deterministic transforms from the disk."""

import copy
import logging
import multiprocessing
import sys
from collections.abc import Callable, Mapping
from typing import Any

import monai.data
import monai.transforms as mt
import torch
from monai.transforms.utils import map_binary_to_indices, map_classes_to_indices

from bundle_trainer.compat.monai import may_be_lazy, readers_of
from bundle_trainer.compat.torch import map_leaves
from bundle_trainer.files import atomic_write
from bundle_trainer.tensors import bare
from bundle_trainer.worker.cache import entry
from bundle_trainer.worker.cache.keys import Unkeyable, describe, digest
from bundle_trainer.worker.cache.store import Store

_KINDS = (monai.data.Dataset, monai.data.CacheDataset, monai.data.PersistentDataset)
# These are called for what they do, not for what they return.
_EFFECTS = (mt.SaveImaged, mt.SaveImage, mt.DataStatsd, mt.DataStats, mt.WriteFileMappingd, mt.ToCupyd)
_PLACES = ("bt_places", "bt_background_places")
_log = logging.getLogger("bundle_trainer")


def _is_fixed(transform: Any) -> bool:
    return isinstance(transform, mt.Transform) and not isinstance(transform, mt.RandomizableTrait)


def fixed_prefix(dataset: Any) -> tuple[list[Any], list[Any], list[Any]]:
    """Return the transforms that can be cached, their descriptions and the remaining ones, or raise `Unkeyable`."""
    compose: Any = getattr(dataset, "transform", None)
    if type(dataset) not in _KINDS or not isinstance(dataset.data, list | tuple):
        raise Unkeyable(f"the dataset is a {type(dataset).__name__}")
    steps = list(compose.flatten().transforms) if type(compose) is mt.Compose else []
    nested = [each for each in getattr(compose, "transforms", ()) if type(each) is mt.Compose]
    if any(may_be_lazy(each) or each.unpack_items or each.map_items != 1 for each in filter(None, [compose, *nested])):
        raise Unkeyable("its transforms are lazy, or treat lists in their own way")
    # What the bundle would have cached itself is deterministic by its own word.
    vouched = 0
    if type(dataset) is not monai.data.Dataset and getattr(dataset, "cache_num", None) != 0:
        vouched = next((i for i, each in enumerate(compose.transforms) if not _is_fixed(each)), len(compose.transforms))
    described = []
    for number, step in enumerate(steps):
        try:
            if not _is_fixed(step) or (number >= vouched and isinstance(step, _EFFECTS)):
                break
            described.append(describe(step, strict=number >= vouched))
        except Unkeyable as reason:
            if number < vouched and not isinstance(step, mt.ToDeviced | mt.EnsureTyped):
                raise Unkeyable(f"{type(step).__name__} cannot be told apart from another: {reason}") from None
            break
    if not described:
        raise Unkeyable("no transform comes before the first random or unknown one")
    return steps[: len(described)], described, steps[len(described) :]


def _list_places(crop: Any) -> tuple[Any, Callable[[Mapping[str, Any]], dict[str, Any]], Any] | None:
    """For a crop that searches the whole label each time, return a copy that uses cached indices.

    Also return the function that lists those indices, and what decides its result.
    """
    copied = copy.copy(crop)  # It shares the inner cropper, and with it the random state.
    if type(crop) is mt.RandCropByPosNegLabeld and crop.fg_indices_key is crop.bg_indices_key is None:
        copied.fg_indices_key, copied.bg_indices_key = _PLACES
        settings = (crop.cropper.image_threshold,)

        def find(label: Any, image: Any) -> Any:
            return map_binary_to_indices(label, image, *settings)

    elif type(crop) is mt.RandCropByLabelClassesd and crop.indices_key is crop.cropper.max_samples_per_class is None:
        copied.indices_key = _PLACES[0]
        settings = (crop.cropper.num_classes, crop.cropper.image_threshold)  # type: ignore[assignment]

        def find(label: Any, image: Any) -> Any:
            return [map_classes_to_indices(label, settings[0], image, settings[-1])]

    else:
        return None

    def places(item: Mapping[str, Any]) -> dict[str, Any]:
        label = item[crop.label_key]
        dtype = torch.int32 if label.numel() < 2**31 else torch.int64
        found = map_leaves(torch.Tensor, lambda each: bare(each).to(dtype), find(label, item.get(crop.image_key)))
        return dict(zip(_PLACES, found, strict=False))

    return copied, places, (type(crop).__name__, crop.label_key, crop.image_key, settings)


class CachedDataset(torch.utils.data.Dataset):
    """Gives the items of `original`. A miss is written and then read back, so it equals a later hit."""

    def __init__(self, original: Any, store: Store, code: str) -> None:
        fixed, described, rest = fixed_prefix(original)
        self.data, self.store = original.data, store
        # Seeding reaches the random transforms through this, as it would in the original.
        self.transform = original.transform
        self._fixed = mt.Compose(fixed)
        transforms_key = digest(described)
        self.keys = [digest(code, transforms_key, describe(case)) for case in self.data]
        self._places = None
        if rest and (listed := _list_places(rest[0])):
            rest[0], self._places, self._places_settings = listed
        self.rest = rest
        self.needed = {*self.keys, *(self._places_key(key) for key in self.keys if self._places)}
        # Shared with loader workers, which would otherwise check every entry again in each epoch.
        self._verified = multiprocessing.RawArray("b", 2 * len(self.keys))
        self.trouble = multiprocessing.RawArray("c", 200)
        self._held: dict[int, Any] = {}
        self._device: torch.device | None = None

    @property
    def lists_places(self) -> bool:
        return self._places is not None

    @property
    def may_fork(self) -> bool:
        """A forked process cannot use the GPU, as the bundle's own code or a reader with `to_gpu` might."""
        try:
            describe(self._fixed.transforms, strict=True)
        except Unkeyable:
            return False
        loads = [each for each in self._fixed.transforms if isinstance(each, mt.LoadImaged)]
        on_gpu = any(getattr(reader, "to_gpu", False) for each in loads for reader in readers_of(each))
        return sys.platform == "linux" and not on_gpu

    def _places_key(self, key: str) -> str:
        return digest(key, self._places_settings)

    def __len__(self) -> int:
        return len(self.data)

    def __getitem__(self, index: int) -> Any:
        return mt.compose.execute_compose(self._on_device(index) if self._device else self.prepared(index), self.rest)

    def is_stored(self, index: int) -> bool:
        keys = [self.keys[index], *([self._places_key(self.keys[index])] if self._places else [])]
        return all([self.store.claim(key) for key in keys])  # noqa: C419 - each must be marked as used

    def prepared(self, index: int) -> Any:
        """Return a case after the deterministic transforms."""
        key = self.keys[index]
        item = self._through(key, 2 * index, lambda: self._fixed(copy.deepcopy(self.data[index]), threading=True))
        if (places := self._places) and isinstance(item, dict):
            item |= self._through(self._places_key(key), 2 * index + 1, lambda: places(item))
        return item

    def hold_on(self, device: torch.device) -> None:
        """Keep the cases on a device from their first use, so that the random transforms run there."""
        self._device = device

    def _on_device(self, index: int) -> Any:
        if index not in self._held:
            item = self.prepared(index)
            places = {key: copy.deepcopy(item.pop(key)) for key in _PLACES if isinstance(item, dict) and key in item}
            self._held[index] = map_leaves(torch.Tensor, lambda each: each.to(self._device), item), places
        item, places = self._held[index]
        return copy.deepcopy(item) | places if places else copy.deepcopy(item)

    def _through(self, key: str, slot: int, compute: Callable[[], Any]) -> Any:
        path = self.store.path(key)
        try:
            item = entry.read(path, verify=not self._verified[slot])
            self._verified[slot] = True
            return item
        except entry.Damaged as reason:
            _log.warning("The cache entry %s is damaged (%s) and is built again.", path.name, reason)
        except OSError:
            pass
        item = compute()
        try:
            buffers = entry.encode(item)
        except entry.Unstorable as reason:
            self._note(f"a transform returns {reason}, which the cache cannot hold")
            return item
        try:
            if not self.trouble.value and self.store.make_room(sum(len(each) for each in buffers), self.needed):
                with atomic_write(path, durable=False) as file:
                    file.writelines(buffers)
                self._verified[slot] = True
                return entry.read(path, verify=False)
            self._note("it is at its limit (BT_CACHE_LIMIT), or its disk is nearly full")
        except OSError as error:
            self._note(f"it cannot be written ({error.strerror})")
        return entry.decode(buffers)

    def _note(self, trouble: str) -> None:
        self.trouble.value = self.trouble.value or trouble.encode()[:199]
