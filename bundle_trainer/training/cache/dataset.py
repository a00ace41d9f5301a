"""A dataset that takes the result of its deterministic transforms from the disk."""

import copy
import logging
import multiprocessing
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import monai.transforms as mt
import torch
from monai.data import CacheDataset
from monai.transforms.utils import map_binary_to_indices, map_classes_to_indices

from bundle_trainer.compat.monai import CACHED_ITEMS, readers_of
from bundle_trainer.compat.torch import leaves_of, map_leaves
from bundle_trainer.data.fingerprints import digest
from bundle_trainer.files import atomic_write
from bundle_trainer.rewriting.cases import DEFERRED
from bundle_trainer.tensors import bare
from bundle_trainer.training.cache import entry
from bundle_trainer.training.cache.keys import Functions, Unkeyable, describe, fixed_prefix, stamps
from bundle_trainer.training.cache.store import Store

_PLACES = ("bt_places", "bt_background_places")
# In an item whose label is stored in a smaller type, this key has the label's own.
_LABEL_TYPE = "bt_label_type"
# In a case of the bundle's own dataset, this key names its entry.
_ENTRY = "bt_entry"
# Given their places, these only cut: they give the same from a label of any type, and leave the case as it was.
_CROPS = (mt.RandCropByPosNegLabeld, mt.RandCropByLabelClassesd, mt.RandSpatialCropd, mt.RandSpatialCropSamplesd)
_log = logging.getLogger("bundle_trainer")


def _list_places(crop: Any) -> tuple[Any, Callable[[Mapping[str, Any]], dict[str, Any]], Any] | None:
    """For a crop that searches the whole label each time, return a copy that uses cached indices.

    Also return the function that lists those indices, and what decides its result.
    """
    copied = copy.copy(crop)  # It shares the inner cropper, and with it the random state.
    settings: tuple[Any, ...]
    if type(crop) is mt.RandCropByPosNegLabeld and crop.fg_indices_key is crop.bg_indices_key is None:
        copied.fg_indices_key, copied.bg_indices_key = _PLACES
        settings = (crop.cropper.image_threshold,)
    elif type(crop) is mt.RandCropByLabelClassesd and crop.indices_key is crop.cropper.max_samples_per_class is None:
        copied.indices_key = _PLACES[0]
        settings = (crop.cropper.num_classes, crop.cropper.image_threshold)
    else:
        return None
    # Not a closure, which could not be sent to a worker that is spawned.
    return copied, partial(_places, crop), (type(crop).__name__, crop.label_key, crop.image_key, settings)


def _places(crop: Any, item: Mapping[str, Any]) -> dict[str, Any]:
    label, image, cropper = item[crop.label_key], item.get(crop.image_key), crop.cropper
    if type(crop) is mt.RandCropByPosNegLabeld:
        found = map_binary_to_indices(label, image, cropper.image_threshold)
    else:
        found = [map_classes_to_indices(label, cropper.num_classes, image, cropper.image_threshold)]
    dtype = torch.int32 if label.numel() < 2**31 else torch.int64
    return dict(zip(_PLACES, map_leaves(torch.Tensor, lambda each: bare(each).to(dtype), found), strict=False))


def _searches_label(crop: Any, item: Any) -> bool:
    """A search depends on the label's type: in one of bytes, MONAI takes every voxel for background too."""
    names = ("fg_indices_key", "bg_indices_key", "indices_key")
    return any(getattr(crop, name) not in item for name in names if hasattr(crop, name))


def _as_type(label: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """The result takes over the metadata, which MONAI's own conversion would copy."""
    converted = bare(label).to(dtype).as_subclass(type(label))
    converted.__dict__ = vars(label)
    return converted


def _narrowed(item: Any) -> Any:
    """Return a case with its label in the smallest type that holds the same values."""
    label = item.get("label") if isinstance(item, dict) else None
    if not isinstance(label, torch.Tensor) or label.is_complex():
        return item
    for dtype in (torch.uint8, torch.int16):
        if dtype.itemsize >= label.dtype.itemsize:
            break
        if torch.equal(bare(narrow := _as_type(label, dtype)).to(label.dtype), bare(label)):
            return item | {"label": narrow, _LABEL_TYPE: label.dtype}
    return item


def _widened(item: Any) -> Any:
    if not isinstance(item, dict) or _LABEL_TYPE not in item:
        return item
    others = {key: value for key, value in item.items() if key != _LABEL_TYPE}
    return others | {"label": _as_type(item["label"], item[_LABEL_TYPE])}


def _own_copy(item: Any) -> Any:
    """Unlike `deepcopy`, this copies no more of a view's storage than the view shows."""
    tensors = {id(each): each.clone() for each in leaves_of(item) if isinstance(each, torch.Tensor)}
    return copy.deepcopy(item, tensors)


class CachedDataset(torch.utils.data.Dataset):
    """Gives the items of `original`. A miss is written and then read back, so it equals a later hit.

    Labels are stored in a small type, unless the loader `collates_parts`: giving a whole label its own type again would
    then cost far more than the part that is used. Where the bundle's own cache reaches further, this one gives only
    what comes before that, and the loader must read from `served()`.
    """

    def __init__(
        self, original: Any, store: Store, code: str, collates_parts: bool = False, functions: Functions | None = None
    ) -> None:
        self._prefix = prefix = fixed_prefix(original, functions)
        if prefix.stops_early and not _can_follow(original):
            raise Unkeyable("the bundle caches the result of its own code by itself")
        self.original, self.store, self._functions = original, store, functions
        # Seeding reaches the random transforms through this, as it would in the original.
        self.transform = original.transform
        # Copies, so that no later change to the original can put another result under these keys.
        self.data, self._fixed = list(map(copy.copy, original.data)), mt.Compose(copy.deepcopy(prefix.fixed))
        self.rest = [] if prefix.stops_early else list(prefix.rest)
        self._crops = bool(self.rest) and type(self.rest[0]) in _CROPS
        self._narrows = self._crops or not collates_parts
        self._places = None
        if self.rest and (listed := _list_places(self.rest[0])):
            self.rest[0], self._places, self._places_settings = listed
        self.transforms_key = digest(code, prefix.key)
        cases = list(map(describe, self.data))
        self._cases_key, self._own_items = digest(cases), getattr(original, CACHED_ITEMS, None)
        self.keys = self._keys_of(cases)
        self.needed = {*self.keys, *(self._places_key(key) for key in self.keys if self._places)}
        # Shared with loader workers, which would otherwise check every entry again in each epoch.
        self._verified = multiprocessing.RawArray("b", 2 * len(self.keys))
        self.trouble = multiprocessing.RawArray("c", 200)
        self._held: dict[int, Any] = {}
        self._device: torch.device | None = None
        # If there are any, they take the place of `rest`, and the cases come without their metadata.
        self.bare_steps: list[Any] | None = None

    def _keys_of(self, cases: list[Any]) -> list[str]:
        return [digest(self.transforms_key, case, stamps(case)) for case in cases]

    def is_current(self, files: bool) -> bool:
        """Tell whether the original still has these cases and transforms, and with `files`, the same files."""
        try:
            prefix, cases = fixed_prefix(self.original, self._functions), list(map(describe, self.original.data))
            return (
                (prefix.key, prefix.rest, digest(cases)) == (self._prefix.key, self._prefix.rest, self._cases_key)
                and getattr(self.original, CACHED_ITEMS, None) is self._own_items  # `set_data` asks for a new fill.
                and (not files or self._keys_of(cases) == self.keys)
            )
        except Unkeyable:
            return False

    def served(self) -> Any:
        """Return this dataset, or a copy of the bundle's own that takes its first steps from this one."""
        if not self._prefix.stops_early:
            return self
        own = copy.copy(self.original)
        own.data = [case | {_ENTRY: key} for case, key in zip(self.data, self.keys, strict=True)]
        own.transform = mt.Compose([_FromDisk(self), *self._prefix.rest])
        fill_in_memory(own)
        return own

    @property
    def lists_places(self) -> bool:
        return self._places is not None

    @property
    def may_fork(self) -> bool:
        """A forked process cannot use the GPU, as a reader with `to_gpu` might."""
        loads = [each for each in self._fixed.transforms if isinstance(each, mt.LoadImaged)]
        on_gpu = any(getattr(reader, "to_gpu", False) for each in loads for reader in readers_of(each))
        return sys.platform == "linux" and not on_gpu

    def _places_key(self, key: str) -> str:
        return digest(key, self._places_settings)

    def __len__(self) -> int:
        return len(self.data)

    def __getitem__(self, index: int) -> Any:
        item = self._on_device(index) if self._device else self.prepared(index)
        steps = self.rest if self.bare_steps is None else self.bare_steps
        # A later transform may write in place, which must not reach a case that is held.
        restoring = [_own_copy, _widened] if self._device else [_widened]
        first = int(self._crops and not _searches_label(self.rest[0], item))
        return mt.compose.execute_compose(item, [*steps[:first], *restoring, *steps[first:]])

    def is_stored(self, index: int) -> bool:
        keys = [self.keys[index], *([self._places_key(self.keys[index])] if self._places else [])]
        return all([self.store.claim(key) for key in keys])  # noqa: C419 - each must be marked as used

    def stored_sizes(self) -> dict[int, int]:
        """Return the bytes of each case that has an entry, by its index."""
        sizes = {}
        for index, key in enumerate(self.keys):
            with suppress(OSError):
                sizes[index] = self.store.path(key).stat().st_size
        return sizes

    def stored(self, index: int) -> Any:
        """Return what a case's entry holds, or None if it has no sound one."""
        try:
            return _widened(entry.read(self.store.path(self.keys[index]), verify=True))
        except (OSError, entry.Damaged):
            return None

    def keep(self, index: int, item: Any) -> None:
        self._through(self.keys[index], 2 * index, lambda: item)

    def compute(self, index: int) -> Any:
        """Put a case through the deterministic transforms."""
        return self._fixed(copy.deepcopy(self.data[index]), threading=True)

    def prepared(self, index: int) -> Any:
        """Return a case after the deterministic transforms, with its label as it is stored."""
        key = self.keys[index]
        item = self._through(key, 2 * index, lambda: self.compute(index))
        if (places := self._places) and isinstance(item, dict):
            item |= self._through(self._places_key(key), 2 * index + 1, lambda: places(_widened(item)))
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
        return item | places if places else copy.copy(item)

    def _through(self, key: str, slot: int, compute: Callable[[], Any]) -> Any:
        path, metadata = self.store.path(key), self.bare_steps is None
        try:
            item = entry.read(path, not self._verified[slot], metadata)
            self._verified[slot] = True
            return item
        except entry.Damaged as reason:
            _log.warning("The cache entry %s is damaged (%s) and is built again.", path.name, reason)
        except OSError:
            pass
        item = compute()
        try:
            buffers = entry.encode(_narrowed(item) if self._narrows else item)
        except entry.Unstorable as reason:
            self._note(f"a transform returns {reason}, which the cache cannot hold")
            return item if metadata else map_leaves(torch.Tensor, bare, item)
        try:
            if not self.trouble.value and self.store.make_room(sum(len(each) for each in buffers), self.needed):
                with atomic_write(path, durable=False) as file:
                    file.writelines(buffers)
                self._verified[slot] = True
                return entry.read(path, False, metadata)
            self._note("it is at its limit (BT_CACHE_LIMIT), or its disk is nearly full. BT_CACHE_DIR moves it")
        except OSError as error:
            self._note(f"it cannot be written ({error.strerror}). BT_CACHE_DIR moves it")
        return entry.decode(buffers, metadata)

    def _note(self, trouble: str) -> None:
        self.trouble.value = self.trouble.value or trouble.encode()[:199]


class _FromDisk(mt.Transform):
    """Takes the place of the cached steps in the bundle's own dataset."""

    def __init__(self, cached: CachedDataset) -> None:
        self._cached, self._indices = cached, {key: index for index, key in enumerate(cached.keys)}

    def __call__(self, data: Mapping[str, Any]) -> Any:
        # A case that stayed mapped would hold a file descriptor for as long as the bundle keeps it.
        return _own_copy(self._cached[self._indices[data[_ENTRY]]])


def _can_follow(dataset: Any) -> bool:
    """Tell a dataset whose own cache is still to be filled, and whose cases can name their entries."""
    waits = type(dataset) is not CacheDataset or dataset.runtime_cache == DEFERRED
    return waits and all(type(case) is dict for case in dataset.data)


def fill_in_memory(dataset: Any) -> None:
    """Let a CacheDataset, which was told to wait for the disk cache, fill itself as the bundle meant it to."""
    if type(dataset) is CacheDataset and dataset.runtime_cache == DEFERRED:
        dataset.runtime_cache = False
        dataset.set_data(dataset.data)
