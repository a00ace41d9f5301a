"""Decide which of a dataset's transforms may be cached."""

import re
from dataclasses import dataclass
from typing import Any

import monai.data
import monai.transforms as mt

from bundle_trainer.compat.monai import may_be_lazy
from bundle_trainer.training.cache.keys import Unkeyable, describe, digest
from bundle_trainer.training.cache.origins import installed_packages

PLAIN_DATASETS = (monai.data.Dataset, monai.data.CacheDataset, monai.data.PersistentDataset)
# These are called for what they do, not for what they return.
_EFFECTS = (mt.SaveImaged, mt.SaveImage, mt.DataStatsd, mt.DataStats, mt.WriteFileMappingd, mt.ToCupyd)
_WRAPPERS = re.compile("Lambda|TorchVision|TorchIO|CuCIM")


@dataclass(frozen=True)
class Prefix:
    """The transforms to cache, and the rest. `own_code` is other code than MONAI's; `mentioned` are its texts."""

    fixed: list[Any]
    rest: list[Any]
    key: str
    own_code: bool
    mentioned: list[str]


def fixed_prefix(dataset: Any) -> Prefix:
    """Split a dataset's transforms, or raise `Unkeyable`."""
    compose: Any = getattr(dataset, "transform", None)
    if type(dataset) not in PLAIN_DATASETS or not isinstance(dataset.data, list | tuple):
        raise Unkeyable(f"the dataset is a {type(dataset).__name__}")
    steps = list(compose.flatten().transforms) if type(compose) is mt.Compose else []
    nested = [each for each in getattr(compose, "transforms", ()) if type(each) is mt.Compose]
    if any(may_be_lazy(each) or each.unpack_items or each.map_items != 1 for each in filter(None, [compose, *nested])):
        raise Unkeyable("its transforms are lazy, or treat lists in their own way")
    # What the bundle would have cached itself is deterministic by its own word.
    vouched, cached_cases = 0, _cached_by_bundle(dataset)
    if cached_cases:
        vouched = next((i for i, each in enumerate(compose.transforms) if not _is_fixed(each)), len(compose.transforms))
    if any(map(_sends_to_gpu, steps[:vouched])):
        raise Unkeyable("the bundle keeps its cases on the GPU")
    described, mentioned = [], set[str]()
    for number, step in enumerate(steps):
        try:
            if not _is_fixed(step) or (number >= vouched and isinstance(step, _EFFECTS)):
                break
            described.append(describe(step, number >= vouched, mentioned))
        except Unkeyable as reason:
            if number < vouched:
                raise Unkeyable(f"{type(step).__name__} cannot be kept between runs: {reason}") from None
            break
    if not described:
        raise Unkeyable("no transform comes before the first random or unknown one")
    fixed, rest = steps[: len(described)], steps[len(described) :]
    own_code = not all(map(_is_known, fixed))
    if own_code and cached_cases < len(dataset.data):
        raise Unkeyable("the bundle caches the result of its own code for only some of the cases")
    key = digest(described, installed_packages() if own_code else None)
    return Prefix(fixed, rest, key, own_code, sorted(mentioned))


def steps_within(transform: Any) -> list[Any]:
    """Return the transforms of a chain, also those that it only may choose."""
    if isinstance(transform, mt.Compose):
        return [step for each in transform.transforms for step in steps_within(each)]
    return [] if transform is None else [transform]


def is_monais_own(step: Any) -> bool:
    """Tell a transform that runs no code but MONAI's."""
    return type(step).__module__.startswith("monai.") and not _WRAPPERS.search(type(step).__name__)


def works_on_gpu(dataset: Any) -> bool:
    compose = getattr(dataset, "transform", None)
    return isinstance(compose, mt.Compose) and any(map(_sends_to_gpu, compose.flatten().transforms))


def _sends_to_gpu(step: Any) -> bool:
    is_sender = isinstance(step, mt.ToDeviced | mt.EnsureTyped | mt.ToTensord)
    return is_sender and str(step.converter.device) not in ("None", "cpu")


def _cached_by_bundle(dataset: Any) -> int:
    if type(dataset) is monai.data.CacheDataset:
        return dataset.cache_num
    return len(dataset.data) if getattr(dataset, "cache_dir", None) is not None else 0


def _is_fixed(transform: Any) -> bool:
    return isinstance(transform, mt.Transform) and not isinstance(transform, mt.RandomizableTrait)


def _is_known(transform: Any) -> bool:
    try:
        describe(transform, strict=True)
    except Unkeyable:
        return False
    return True
