"""Read cases from how files lie: paired folders, a folder per patient or class, or the user's patterns."""

import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from bundle_trainer.data import limits
from bundle_trainer.data.case import Case, Finding, Listing
from bundle_trainer.data.channels.naming import Channels
from bundle_trainer.data.channels.ordering import put_in_order
from bundle_trainer.data.layouts.joining import (
    Joined,
    are_names,
    choose_single,
    join_as_told,
    join_channels,
    without_roles,
)
from bundle_trainer.data.layouts.pairing import SETTLE, Key, Pairs, find_masks, modalities, names_role, pair
from bundle_trainer.data.layouts.parallel import further_fields, with_fields
from bundle_trainer.data.layouts.patterns import Matches, matches, require_matches
from bundle_trainer.data.layouts.tree import Entry, find_scans
from bundle_trainer.data.names import SUFFIXES, new_case, plain, side_of, words
from bundle_trainer.errors import InputError


@dataclass(frozen=True)
class _Images:
    """The images to pair with masks: a set for each pattern, or else one. Each has what tells its case, if known.

    A case whose channels are `joined` already is stood for by its first scan. `chosen` tells that other scans were
    left out on purpose.
    """

    sets: list[Matches]
    joined: Mapping[Entry, Joined] = field(default_factory=dict)
    chosen: bool = False

    def expand(self, found: Sequence[Entry]) -> list[Entry]:
        return [entry for one in found for entry in (self.joined[one].entries if one in self.joined else [one])]


def read_folder(
    root: Path, image_patterns: Sequence[str] = (), label_pattern: str | None = None, channels: Channels | None = None
) -> Listing:
    """With `channels`, the cases are for a trained model, and get its channels unless patterns choose others."""
    entries = find_scans(root)
    if not entries:
        raise InputError(f"{root} holds no scans ({', '.join(SUFFIXES)}) and no list of cases. Correct --data.")
    if not image_patterns:
        entries = [entry for entry in entries if _side(entry) != "test"] or entries
    if label_pattern:
        outlines = require_matches(root, entries, label_pattern)
    else:
        outlines = matches(root, entries, channels.labels) if channels and channels.labels else {}
    named = find_masks(entries)
    images = _find_images(root, [entry for entry in entries if entry not in outlines], named, image_patterns, channels)
    chosen = {entry for found in images.sets for entry in found}
    masks = list(outlines) or [entry for entry in entries if entry in named and entry not in chosen]
    limits.limit_cases(len(images.sets[0]), root)
    if not images.sets[0]:
        raise InputError(f"Every scan in {root} is named as a mask, such as {masks[0].relative}. {SETTLE}")
    told = channels if channels and not image_patterns else Channels(namings=(tuple(image_patterns),))
    findings = [finding for first, case in images.joined.items() for finding in case.findings(first.relative, told)]
    if not masks:
        if len(images.sets) > 1:
            raise InputError(f"{root} has no masks by which to join the modalities. Add --labels, or list the cases.")
        return replace(_without_masks(root, images), findings=tuple(findings))

    pairs = _pair(root, images, masks, outlines)
    further = {} if images.chosen else _further_fields(pairs, entries)
    findings += _unpaired_findings(images, masks, pairs, further)
    if len(images.sets) == 1 and not images.joined and (channels is None or channels.files == 1):
        findings += _modality_findings(pairs)
    cases = []
    for mask, found in pairs.items():
        case = with_fields(paired_case(images.expand(found), mask), further.get(found[0], {}))
        if channels and not image_patterns and len(found) > 1:
            (case,), noticed = put_in_order([case], channels, listed=False)
            findings += noticed
        cases.append(case)
    held_out = frozenset(place for place, mask in enumerate(pairs) if _side(mask) == "val")
    return Listing(tuple(cases), held_out, findings=tuple(findings))


def _find_images(
    root: Path, entries: Sequence[Entry], masks: set[Entry], patterns: Sequence[str], channels: Channels | None
) -> _Images:
    others = [entry for entry in entries if entry not in masks]
    if patterns and not are_names(root, entries, patterns):
        return _Images([require_matches(root, entries, pattern) for pattern in patterns], chosen=True)
    if patterns:
        joining = join_as_told(root, others, patterns)
    elif channels and channels.files > 1:
        joining = join_channels(root, entries if channels.takes_mask else others, channels)
    elif channels and channels.images and (found := matches(root, entries, channels.images[0])):
        return _Images([found], chosen=True)
    else:
        return _Images([dict.fromkeys(choose_single(root, others, channels) if channels else others, ())])
    joined = {case.entries[0]: case for case in joining.cases}
    alone = dict.fromkeys((entry for entry in joining.rest if entry not in masks), ())
    return _Images([{first: case.key for first, case in joined.items()} | alone], joined, chosen=bool(joined))


def _pair(root: Path, images: _Images, masks: Sequence[Entry], outlines: Matches) -> Pairs:
    """Pair by what the patterns' wildcards stood for and by names. Only if that finds nothing, try looser ways."""
    pairs = _pair_sets(images, masks, lambda found: (outlines | found).get if outlines and images.chosen else _no_key)
    if not pairs and images.chosen:  # A folder for each channel, and one for the masks.
        pairs = _pair_sets(images, masks, lambda found: partial(_case_key, found))
    if not pairs and outlines and len(images.sets) == 1:  # A folder of any name, beside that of the images.
        in_folders = [entry for entry in images.sets[0] if names_role("".join(entry.folders[-1:]))]
        pairs = pair(in_folders, masks, [_across_folders])
    if not pairs:
        raise InputError(
            f"No mask in {root} is named like an image: compare {masks[0].relative} with "
            f"{next(iter(images.sets[0])).relative}. Rename them, or list the pairs in a table. {SETTLE}"
        )
    return pairs


def _pair_sets(images: _Images, masks: Sequence[Entry], key_for: Callable[[Matches], Key]) -> Pairs:
    pairs: Pairs = {}
    for candidates in images.sets:
        keys = [key_for(candidates)]
        if images.joined:
            keys.append(partial(_case_key, candidates))
        for mask, found in pair(list(candidates), masks, keys).items():
            pairs.setdefault(mask, []).extend(found)
    return pairs


def _no_key(entry: Entry) -> None:
    return None


def _case_key(images: Matches, entry: Entry) -> tuple[str, ...] | None:
    return without_roles(images.get(entry) or (*entry.folders, entry.stem)) or None


def _further_fields(pairs: Pairs, entries: Sequence[Entry]) -> dict[Entry, dict[str, Entry]]:
    paired = {image for found in pairs.values() for image in found}
    unpaired = [entry for entry in entries if entry not in paired and entry not in pairs]
    further: dict[Entry, dict[str, Entry]] = {}
    for validates in (False, True):
        side = [found[0] for mask, found in pairs.items() if (_side(mask) == "val") == validates]
        further |= further_fields(side, unpaired)
    return further


def _unpaired_findings(
    images: _Images, masks: Sequence[Entry], pairs: Pairs, further: Mapping[Entry, Mapping[str, Entry]]
) -> list[Finding]:
    paired = {image for found in pairs.values() for image in found}
    as_fields = {entry: name for fields in further.values() for name, entry in fields.items()}
    lacking = [(image, "mask") for found in images.sets for image in found if image not in paired]
    lacking += [(mask, "image") for mask in masks if mask not in pairs]
    findings = [
        Finding("error", entry.relative, f"It has no {other} of the same name. Add it, or move this file away.", other)
        for entry, other in lacking
        if entry not in as_fields
    ]
    if as_fields:
        names = ", ".join(sorted(set(as_fields.values())))
        message = f"Besides image and label, the cases have a field for each of: {names}."
        findings.append(Finding("warning", None, f"{message} For further modalities, repeat --images instead."))
    return findings


def paired_case(images: Sequence[Entry], mask: Entry) -> Case:
    files = [image.path for image in images]
    case = new_case({"image": files if len(files) > 1 else files[0], "label": mask.path})
    patient = next((name for name in reversed(images[0].folders) if not names_role(name)), None)
    if patient and not side_of(patient) and not any(word.isdecimal() for word in words(case.name)):
        return replace(case, name=f"{patient}/{case.name}")
    return case


def _modality_findings(pairs: Pairs) -> list[Finding]:
    names = {mask: modalities(found) for mask, found in pairs.items()}
    usual = Counter(names.values()).most_common(1)[0][0]
    findings = [
        Finding(
            "error",
            paired_case(pairs[mask], mask).name,
            f"Its images are {', '.join(image.stem for image in pairs[mask])}, but most cases have "
            f"{', '.join(usual) if len(usual) > 1 else 'one'}. Make them agree, or choose with --images.",
            "modalities",
        )
        for mask, own in names.items()
        if own != usual
    ]
    if len(usual) > 1 and not all(name.isdecimal() for name in usual):
        message = (
            f"The channels are {', '.join(usual)}, in this order. For another, repeat --images with a pattern each."
        )
        findings.append(Finding("warning", None, message))
    return findings


def _without_masks(root: Path, found: _Images) -> Listing:
    def case_of(image: Entry, category: str | None = None) -> Case:
        files = [entry.path for entry in found.expand([image])]
        return new_case({"image": files if len(files) > 1 else files[0]}, category=category)

    images = list(found.sets[0])
    categories = [
        next((name for name in image.folders if not side_of(name) and plain(name) not in ("images", "img")), None)
        for image in images
    ]
    counts = Counter(categories)
    if len(counts) == 1:
        cases = [case_of(image) for image in images]
    elif None in counts:
        raise InputError(
            f"{images[categories.index(None)].relative} lies beside the folders of {root}, so it has no class. "
            f"Move it into one. If there are masks, their names do not say so. {SETTLE}"
        )
    elif _alike_folders(images, categories):
        raise InputError(
            f"The folders of {root} look like patients, not classes, but no file is named like a mask "
            f"(label, mask, seg, gt): see {images[0].relative}. {SETTLE} For classes, give a table."
        )
    else:
        cases = [case_of(one, name) for one, name in zip(images, categories, strict=True)]
    return Listing(tuple(cases), frozenset(place for place, image in enumerate(images) if _side(image) == "val"))


def _alike_folders(images: Sequence[Entry], categories: Sequence[str | None]) -> bool:
    """Patients' folders hold one scan each, or the same few files that no number tells apart."""
    folders = len(set(categories))
    names = Counter(image.stem for image in images)
    shared = set(names.values()) == {folders} and not all(re.search(r"\d", name) for name in names)
    return len(images) == folders or shared


def _across_folders(entry: Entry) -> tuple[str, ...]:
    return (*entry.folders[:-1], entry.stem)


def _side(entry: Entry) -> str | None:
    return next(filter(None, map(side_of, entry.folders)), None)
