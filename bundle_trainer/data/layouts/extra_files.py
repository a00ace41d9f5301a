"""Tell the unpaired files that are no fault: other modalities, extra masks, 4D cine series, scans without a mask."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence

from bundle_trainer.data.channels.clues import modality, tokens
from bundle_trainer.data.layouts import bids
from bundle_trainer.data.layouts.pairing import UNLABELLED_WORDS, Pairs, modalities, name_parts, pairing_keys
from bundle_trainer.data.layouts.tree import Entry
from bundle_trainer.data.names import plain, scan_suffix, words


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


def unlabelled(pairs: Pairs, images: Collection[Entry]) -> list[list[Entry]]:
    """Return the channels of each scan that lies and is named like those with a mask, but has none."""
    paired = [image for found in pairs.values() for image in found]
    free = set(images).difference(paired)
    alone = sorted(free - beside_the_cases(pairs, list(free), ()), key=lambda entry: entry.path)
    usual = Counter(map(modalities, pairs.values())).most_common(1)[0][0]
    if len(usual) > 1:
        cases, of_channels = defaultdict(list), {part for name in usual for part in name_parts(name)}
        for image in alone:
            own = tuple(part for part in name_parts(image.stem) if part not in of_channels)
            cases[_place(image, usual), own].append(image)
        whole = [found for found in cases.values() if sorted(modalities(found)) == sorted(usual)]
        return [[found[modalities(found).index(name)] for name in usual] for found in whole]
    patterns, kinds = set(map(_pattern, paired)), {(modality_of(image), scan_suffix(image.path)) for image in paired}
    folders, stems = {image.folders for image in paired}, {image.stem for image in paired}
    names = {(image.folders, tuple(words(image.stem))) for image in paired}

    def is_like_them(image: Entry) -> bool:
        if any(word in plain(folder) for folder in image.folders for word in UNLABELLED_WORDS):
            return True
        own = words(image.stem)
        # `p1_smoothed` beside `p1`, and `ct` beside the `mr` of a patient's folder, are no further cases.
        is_variant = any((image.folders, tuple(own[:length])) in names for length in range(1, len(own)))
        shares_folder = image.folders in folders and len(folders) <= max(2, len(paired) / 2)
        has_own_folder = image.folders not in folders and image.stem in stems and len(stems) == 1 < len(paired)
        is_placed = _pattern(image) in patterns or shares_folder or has_own_folder
        return is_placed and not is_variant and (modality_of(image), scan_suffix(image.path)) in kinds

    return [[image] for image in alone if is_like_them(image)]


def _pattern(entry: Entry) -> str:
    return re.sub(r"\d+", "#", "/".join([*entry.folders, entry.stem]))


def _place(image: Entry, channels: Sequence[str]) -> tuple[str, ...]:
    return tuple(folder for folder in image.folders if folder.lower() not in channels)


def without_object_masks(entries: Sequence[Entry]) -> list[Entry]:
    """CVAT and Pascal VOC write each mask twice: by class, and by object."""
    has_both = {entry.folders[:-1] for entry in entries if entry.folders[-1:] == ("SegmentationClass",)}
    return [one for one in entries if one.folders[-1:] != ("SegmentationObject",) or one.folders[:-1] not in has_both]
