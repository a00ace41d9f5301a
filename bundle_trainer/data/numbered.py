"""Masks that number their objects. The check and the planner see them as masks of one class."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from bundle_trainer.data.case import Finding, Split
from bundle_trainer.data.expectations import Expectations
from bundle_trainer.data.grid import Scan
from bundle_trainer.data.labels import NUMBERED
from bundle_trainer.errors import InputError
from bundle_trainer.settings import Settings, flag
from bundle_trainer.wording import first_few, plural

TASK = "instances"
# Labels are loaded as float32, which tells no larger numbers apart.
_LARGEST = 2**24
_FOR_CLASSES = ("classes", "regions", "label_map", "ignore_label", "undrawn", "unlabelled")
_SEGMENT = "For masks of classes, train without --task: `bt evaluate` then counts their connected components."


class ObjectFacts(NamedTuple):
    """How many objects a mask numbers, in how many pieces they lie, and the voxels of the smallest."""

    objects: int = 0
    pieces: int = 0
    smallest: int = 0


def as_numbered(expected: Expectations, settings: Settings) -> Expectations:
    """Return what is expected of the cases, with that of numbered masks if the bundle or `--task` asks for those."""
    if not (expected.labels.numbered or settings.task == TASK):
        return expected
    for name in _FOR_CLASSES:
        if getattr(settings, name) not in (None, "none", (), ("none",), {}):
            raise InputError(f"{flag(name)} is for masks of classes, and these are to number their objects. Drop it.")
    return replace(
        expected, labels=NUMBERED, values=frozenset(NUMBERED.values), mask_channels=1, takes_unlabelled=False
    )


def refuse_classes(split: Split) -> None:
    if split.segments or len(split.classes.keys() - {0}) > 1:
        names = first_few(list(split.segments or split.classes.values()))
        raise InputError(
            f"The masks have named parts ({names}), which are classes. To learn objects, save one mask that numbers "
            f"them, or a folder with a numbered file for each. {_SEGMENT}"
        )


def as_one_class(mask: Scan) -> tuple[Scan, Scan, ObjectFacts]:
    """Return a mask's foreground, that less the voxels where objects touch, and what its numbers told."""
    from scipy import ndimage

    values, inside = mask.array, mask.array != 0
    drawn, places = np.unique(values[inside], return_inverse=True)
    if len(mask.array) > 1 or not np.isfinite(drawn).all() or (drawn % 1).any():
        return mask, mask, ObjectFacts()  # The check of any mask names those.
    if len(drawn) and not 0 < drawn[0] <= drawn[-1] <= _LARGEST:
        odd = drawn[0] if drawn[0] < 0 else drawn[-1]
        raise InputError(f"The label has the value {odd:.0f}. Number its objects from 1 to at most {_LARGEST:,}.")
    numbers = np.zeros(values.shape, np.int32)
    numbers[inside] = places + 1
    around = np.ones((3,) * numbers.ndim)
    pieces = sum(
        ndimage.label(numbers[box] == at, around)[1] for at, box in enumerate(ndimage.find_objects(numbers), 1)
    )
    apart = inside & (ndimage.maximum_filter(numbers, 3) == numbers)
    whole, parted = (replace(mask, array=each.view(np.uint8), palette={}) for each in (inside, apart))
    return whole, parted, ObjectFacts(len(drawn), pieces, int(min(np.bincount(places), default=0)))


def check_objects(cases: Mapping[str, ObjectFacts]) -> Iterator[Finding]:
    """A value that lies in many pieces is a class, not an object."""
    objects, pieces = sum(one.objects for one in cases.values()), sum(one.pieces for one in cases.values())
    remedy = "Give each object a number of its own."
    if pieces > 1.3 * objects:
        found = f"The masks hold {plural(objects, 'numbered object')} in {pieces:,} separate pieces."
        yield Finding("error", None, f"{found} {remedy} {_SEGMENT}", "not numbered")
        return
    for name, (objects, pieces, _) in cases.items():
        if pieces > 2 * objects + 1:
            found = f"Its label has {plural(objects, 'numbered object')} in {pieces:,} separate pieces."
            yield Finding("error", name, f"{found} {remedy}", "not numbered")


def describe_objects(cases: Mapping[str, ObjectFacts]) -> str:
    objects = [one.objects for one in cases.values()] or [0]
    return f"The masks number {plural(sum(objects), 'object')}: {min(objects):,} to {max(objects):,} in each."
