"""Pair the scans of a BIDS dataset with the masks among its derivatives, by the entities in their names."""

import re
from collections import defaultdict
from collections.abc import Sequence

from bundle_trainer.data.layouts.pairing import Pairs, ambiguous
from bundle_trainer.data.layouts.tree import Entry

# What tells the scans of one session apart. A mask that has one of these belongs to the scan with the same value.
_ACQUISITION = ("acq", "ce", "rec", "run", "echo", "chunk", "split")


def is_bids(entries: Sequence[Entry]) -> bool:
    return all(entry.stem.startswith("sub-") for entry in entries)


def is_derived(entry: Entry) -> bool:
    """Tell a file that was made from the scans, or that they were made from."""
    return entry.folders[:1] == ("sourcedata",) or ("derivatives" in entry.folders and entry.stem.startswith("sub-"))


def kind(entry: Entry) -> str:
    """Return BIDS's suffix, such as `T2w`."""
    return entry.stem.rpartition("_")[2]


def pair_bids(images: Sequence[Entry], masks: Sequence[Entry]) -> Pairs:
    """Give each mask the scan that its name repeats, or else every scan of its session and data type."""
    sessions = defaultdict(list)
    for image in images:
        sessions[_session(image)].append(image)
    pairs: Pairs = {}
    owners: dict[Entry, Entry] = {}
    for mask in masks:
        alike = [image for image in sessions[_session(mask)] if _same_acquisition(image, mask)]
        named = [image for image in alike if kind(image) in mask.stem.split("_")]
        found = named or [image for image in alike if image.folders[-1:] == mask.folders[-1:]] or alike
        if len({kind(image) for image in found}) < len(found):
            raise ambiguous(found, [mask])
        for image in found:
            if owners.setdefault(image, mask) != mask:
                raise ambiguous([image], [owners[image], mask])
        if found:
            pairs[mask] = found
    return pairs


def _entities(entry: Entry) -> dict[str, str]:
    return dict(re.findall(r"(?:^|_)([a-z]+)-([A-Za-z0-9]+)", entry.stem))


def _session(entry: Entry) -> tuple[str | None, ...]:
    entities = _entities(entry)
    return entities.get("sub"), entities.get("ses")


def _same_acquisition(image: Entry, mask: Entry) -> bool:
    own, other = _entities(image), _entities(mask)
    return all(own.get(name) == other[name] for name in _ACQUISITION if name in other)
