"""Tell the files that are no case and no fault: other modalities, extra annotators' masks, 4D cine series."""

from collections.abc import Collection, Sequence

from bundle_trainer.data.channels.clues import modality, tokens
from bundle_trainer.data.layouts import bids
from bundle_trainer.data.layouts.pairing import Pairs, pairing_keys
from bundle_trainer.data.layouts.tree import Entry


def modality_of(entry: Entry) -> str | None:
    """Return the modality that a file's name gives, or else the nearest of its folders, or else its header."""
    return modality(token for name in (entry.modality, *entry.folders, entry.stem) for token in tokens(name))


def masks_for(masks: Sequence[Entry], wanted: Sequence[str | None]) -> list[Entry]:
    """Where each modality has masks of its own, return those of the first of `wanted` that has any."""
    own = {mask: modality_of(mask) for mask in masks}
    chosen = next((name for name in wanted if name and name in own.values()), None)
    return [mask for mask in masks if chosen is None or own[mask] in (None, chosen)]


def namesakes(entries: Sequence[Entry], others: Collection[Entry]) -> set[Entry]:
    """Return the entries that are named like one of `others`, or share its DICOM series."""
    known = {likeness for other in others for likeness in pairing_keys(other)}
    return {entry for entry in entries if not known.isdisjoint(pairing_keys(entry))}


def like_paired(images: Collection[Entry], pairs: Pairs) -> set[Entry]:
    """Return the images whose modality is that of a paired one. Where none is known, that is all of them."""
    paired = {modality_of(image) for found in pairs.values() for image in found}
    return {image for image in images if modality_of(image) in paired}


def cine_series(images: Sequence[Entry]) -> set[Entry]:
    """Return files such as ACDC's `patient001_4d`, where the frames that were cut from them lie beside them."""
    whole = {image for image in images if image.stem.lower().endswith("_4d")}
    framed = {image.folders for image in images if image not in whole}
    return {image for image in whole if image.folders and image.folders in framed}


def beside_the_cases(pairs: Pairs, images: Sequence[Entry], masks: Sequence[Entry]) -> set[Entry]:
    """Return those of the unpaired `images` and `masks` that a dataset is known to carry beside its cases."""
    paired = [image for found in pairs.values() for image in found]
    # KiTS keeps each reader's drafts in a folder beside the final mask.
    homes = {mask.folders for mask, found in pairs.items() if mask.folders and mask.folders == found[0].folders}
    occupied = {image.folders for image in (*paired, *images)}
    spare = {mask for mask in masks if mask.folders[:-1] in homes and mask.folders not in occupied}
    spare |= cine_series([*paired, *images]).intersection(images)
    if bids.is_bids(paired):
        kinds = set(map(bids.kind, paired))
        spare |= {image for image in images if bids.kind(image) not in kinds}
    return spare


def without_object_masks(entries: Sequence[Entry]) -> list[Entry]:
    """CVAT and Pascal VOC write each mask twice: by class, and by object."""
    has_both = {entry.folders[:-1] for entry in entries if entry.folders[-1:] == ("SegmentationClass",)}
    return [one for one in entries if one.folders[-1:] != ("SegmentationObject",) or one.folders[:-1] not in has_both]
