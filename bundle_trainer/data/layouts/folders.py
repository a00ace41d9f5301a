"""Read cases from how files lie: paired folders, a folder per patient or class, or the user's patterns."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from bundle_trainer.data import limits
from bundle_trainer.data.annotators import names_annotator
from bundle_trainer.data.case import Case, Finding, Listing
from bundle_trainer.data.channels.naming import Channels, each_label
from bundle_trainer.data.channels.ordering import ALPHABETICAL, put_in_order
from bundle_trainer.data.discarded import is_discarded, may_be_discarded
from bundle_trainer.data.groups import name_apart
from bundle_trainer.data.layouts import bids, extra_files
from bundle_trainer.data.layouts.class_folders import categories_of, doubt_classes, look_like_patients
from bundle_trainer.data.layouts.hidden_masks import refuse_masks_as_channels, refuse_unused_masks
from bundle_trainer.data.layouts.joining import (
    Joined,
    Matches,
    are_names,
    choose_single,
    join_as_told,
    join_by_pattern,
    join_channels,
    label_matches,
    matches,
    no_match,
    require_matches,
    without_roles,
)
from bundle_trainer.data.layouts.object_folders import pair_object_folders
from bundle_trainer.data.layouts.pairing import (
    SETTLE,
    Key,
    Pairs,
    bare,
    find_masks,
    modalities,
    name_parts,
    names_role,
    pair,
    pair_across,
    pairing_keys,
)
from bundle_trainer.data.layouts.parallel import further_fields, with_fields
from bundle_trainer.data.layouts.structure_files import fold_structures, structure_names
from bundle_trainer.data.layouts.tree import Entry, find_scans
from bundle_trainer.data.names import SUFFIXES, new_case, paths, words
from bundle_trainer.data.sides import side_of, side_within
from bundle_trainer.errors import InputError
from bundle_trainer.wording import first_few, plural

_OTHER_FORMATS = (
    ".jfif",
    ".webp",
    ".heic",
    ".avif",
    ".jp2",
    ".ppm",
    ".pgm",
    ".img",
    ".mgz",
    ".mnc",
    ".svs",
    ".czi",
    ".nd2",
)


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

    def is_complete(self, first: Entry) -> bool:
        return first not in self.joined or self.joined[first].complete

    @property
    def modalities(self) -> list[str | None]:
        """The modality of each channel, where all cases agree on it."""
        cases = [case.entries for case in self.joined.values() if case.complete]
        channels = zip(*cases, strict=True) if cases else self.sets
        found = [set(map(extra_files.modality_of, entries)) for entries in channels]
        return [names.pop() if len(names) == 1 else None for names in found]


def read_folder(
    root: Path,
    image_patterns: Sequence[str] = (),
    label_patterns: Sequence[str] = (),
    channels: Channels | None = None,
    test: bool = False,
) -> Listing:
    """With `channels`, the cases are for a trained model, and get its channels unless patterns choose others.

    Folders that are named for testing are read with `test`, and then only those.
    """
    everything = extra_files.without_object_masks(find_scans(root, others := list[str]()))
    if not everything:
        raise InputError(f"{root} holds no scans ({', '.join(SUFFIXES)}) and no list of cases. Correct --data.")
    patterns = (*image_patterns, *label_patterns)
    discarded = {entry for entry in everything if any(map(is_discarded, entry.folders))}
    everything = list(_without(root, everything, discarded, patterns))
    notes = _discarded_notes(discarded.difference(everything))
    tests = [entry for entry in everything if entry.side == "test"]
    if test and not tests:
        return Listing()
    entries = tests if test else _without(root, everything, set(tests), patterns)
    outlines = _find_outlines(root, entries, label_patterns, channels)
    listing = _read(root, entries, image_patterns, outlines, channels)
    left_out = sorted(set(tests) - find_masks(tests) - set(entries), key=lambda entry: entry.path)
    tested = tuple(new_case({"image": entry.path}) for entry in left_out)
    findings = (*listing.findings, *(() if channels else _in_no_side(listing, everything)))
    findings += () if channels else _maybe_discarded(listing, entries)
    if unread := sorted(file for file in others if file.lower().endswith(_OTHER_FORMATS)):
        message = f"Left out: {plural(len(unread), 'image')} in a format that `bt` does not read, such as {unread[0]}."
        findings = (*findings, Finding("warning", None, f"{message} Convert them.", "skipped format"))
    return replace(listing, tests=len(tested), tested=tested, findings=findings, notes=notes)


def _in_no_side(listing: Listing, entries: Sequence[Entry]) -> list[Finding]:
    """A folder such as `external`, beside `train` and `val`, is hardly meant to be trained on."""
    sides = {entry.path: entry for entry in entries}
    stated = {entry.side for entry in entries if any(map(side_within, entry.folders))} - {None}
    for case in listing.cases if "train" in stated and len(stated) > 1 else ():
        own = [sides[file] for file in paths(case.fields) if file in sides]
        if own and not any(entry.side for entry in own):
            message = f"{own[0].relative} lies beside the folders of a split, so it may not be meant for training."
            return [Finding("error", None, f"{message} Move it into one, or give --data for each folder to use.")]
    return []


def _discarded_notes(entries: Collection[Entry]) -> tuple[str, ...]:
    folders = sorted({"/".join(entry.folders) for entry in entries})
    return (f"Left out: {plural(len(entries), 'file')} in {first_few(folders, 3)}.",) if entries else ()


def _maybe_discarded(listing: Listing, entries: Sequence[Entry]) -> tuple[Finding, ...]:
    """A folder such as `old` among the cases. One that is a class is judged with the other classes."""
    used = {file for case in listing.cases for file in paths(case.fields.get("image"))}
    scans = [entry for entry in entries if entry.path in used]
    folders = {name for entry in scans for name in entry.folders} - {case.category for case in listing.cases}
    for name in sorted(filter(may_be_discarded, folders)) if "young" not in map(str.lower, folders) else ():
        if len(within := [entry for entry in scans if name in entry.folders]) < len(scans):
            message = f"{within[0].relative} lies in a folder {name}, so it may have been discarded."
            remedy = "To leave such files out, name their folder excluded. To use them, give it another name."
            return (Finding("error", None, f"{message} {remedy} Or give --data for each folder to use."),)
    return ()


def _without(root: Path, entries: Sequence[Entry], unwanted: set[Entry], patterns: Sequence[str]) -> Sequence[Entry]:
    """A pattern that finds only unwanted files has asked for them."""
    others = [entry for entry in entries if entry not in unwanted]
    if len(others) in (0, len(entries)):
        return entries
    asked = any(matches(root, entries, pattern) and not matches(root, others, pattern) for pattern in patterns)
    return entries if asked else others


def _find_outlines(
    root: Path, entries: Sequence[Entry], patterns: Sequence[str], channels: Channels | None
) -> dict[str, Matches]:
    """Return the masks of each `--labels`, or else of the run's own if all of those match."""
    inherited = each_label(channels.labels) if channels else ()
    found = {pattern: label_matches(root, entries, pattern) for pattern in patterns or inherited}
    if idle := [pattern for pattern, masks in found.items() if not masks]:
        if patterns:
            raise no_match(root, entries, idle[0])
        return {}
    return found


def _read(
    root: Path,
    entries: Sequence[Entry],
    image_patterns: Sequence[str],
    outlines: Mapping[str, Matches],
    channels: Channels | None,
) -> Listing:
    named, outlined = find_masks(entries), {entry: None for found in outlines.values() for entry in found}
    free = [entry for entry in entries if entry not in outlined]
    images = _find_images(root, free, named, image_patterns, channels)
    chosen = {entry for found in images.sets for entry in images.expand(list(found))}
    masks = list(outlined) or [entry for entry in entries if entry in named and entry not in chosen]
    limits.limit_cases(len(images.sets[0]), root)
    if not images.sets[0]:
        raise InputError(f"Every scan in {root} is named as a mask, such as {masks[0].relative}. {SETTLE}")
    told = channels if channels and not image_patterns else Channels(namings=(tuple(image_patterns),))
    findings = [finding for first, case in images.joined.items() for finding in case.findings(first.relative, told)]
    if not masks:
        if len(images.sets) > 1:
            raise InputError(f"{root} has no masks by which to join the modalities. Add --labels, or list the cases.")
        listing = _without_masks(root, images)
        return replace(listing, findings=(*findings, *(() if channels else listing.findings)))

    by_object: Pairs = {}
    if len(outlines) > 1:
        pairs, unpaired = _pair_structures(root, images, outlines)
    else:
        if images.chosen and not outlines:
            masks = extra_files.masks_for(masks, images.modalities)
        masks = fold_structures(masks, list(images.sets[0]))
        by_object = pair_object_folders(masks, images.sets[0]) if len(images.sets) == 1 else {}
        pairs = by_object or _pair(root, images, masks, next(iter(outlines.values()), {}))
        unpaired = [] if by_object else [mask for mask in masks if mask not in pairs]
    further = {} if images.chosen or by_object else _further_fields(pairs, entries)
    if not (image_patterns or channels):
        refuse_masks_as_channels(pairs)
    if not outlines:
        used = {entry for found in pairs.values() for entry in images.expand(found)}
        refuse_unused_masks(pairs, set(entries) - named - used)
    # What the options did not choose has partners of its own, which are no fault.
    others = [entry for entry in free if entry not in images.sets[0] and entry not in named] if not outlines else []
    spare = extra_files.namesakes(unpaired, others if images.chosen else ())
    if outlines and not images.chosen:
        other_masks = [mask for mask in named if mask not in outlined]
        spare |= extra_files.namesakes(list(images.sets[0]), other_masks) - extra_files.like_paired(
            images.sets[0], pairs
        )
    taken = {*spare, *(entry for fields in further.values() for entry in fields.values())}
    unlabelled = (
        _whole_without_mask(images.sets, pairs, taken)
        if len(images.sets) > 1
        else extra_files.unlabelled(pairs, set(images.sets[0]) - taken)
    )
    unlabelled = [found for found in unlabelled if images.is_complete(found[0])]
    findings += _unpaired_findings(images, unpaired, pairs, further, spare.union(*unlabelled))

    pairs = {mask: found for mask, found in pairs.items() if images.is_complete(found[0])}
    cases = [
        with_fields(paired_case(images.expand(found), mask), further.get(found[0], {})) for mask, found in pairs.items()
    ]
    names = [case.name for case in name_apart(cases)]
    if len(images.sets) == 1 and not images.joined and (channels is None or channels.files == 1):
        findings += _modality_findings(pairs, names)
    cases += [paired_case(images.expand(found), None) for found in unlabelled]
    for place, found in enumerate(pairs.values()):
        if channels and not image_patterns and len(found) > 1:
            (cases[place],), noticed = put_in_order([cases[place]], channels, listed=False)
            findings += [replace(finding, case=names[place]) for finding in noticed]
    sides = [
        *((mask.side, found[0].side) for mask, found in pairs.items()),
        *((found[0].side,) for found in unlabelled),
    ]
    held_out = frozenset(place for place, own in enumerate(sides) if "val" in own)
    return Listing(tuple(cases), held_out, findings=tuple(findings))


def _find_images(
    root: Path, entries: Sequence[Entry], masks: set[Entry], patterns: Sequence[str], channels: Channels | None
) -> _Images:
    others = [entry for entry in entries if entry not in masks]
    scans = [entry for entry in others if not bids.is_derived(entry)] or others
    if patterns and not are_names(root, entries, patterns):
        sets = [_image_matches(root, (scans, others, entries), pattern) for pattern in patterns]
        joining = join_by_pattern(root, [entry for found in sets for entry in found], patterns)
        if len(sets) == 1 or 2 * joining.complete <= len(joining.cases):
            return _Images(sets, chosen=True)
    elif patterns:
        joining = join_as_told(root, scans, patterns)
    elif channels and channels.files > 1:
        joining = join_channels(root, entries if channels.takes_mask else scans, channels)
    elif channels and channels.images and (found := matches(root, scans or entries, channels.images[0])):
        return _Images([found], chosen=True)
    else:
        kept = choose_single(root, scans, channels) if channels else scans
        return _Images([dict.fromkeys(kept, ())], chosen=len(kept) < len(scans))
    joined = {case.entries[0]: case for case in joining.cases}
    alone = dict.fromkeys((entry for entry in joining.rest if entry not in masks), ())
    return _Images([{first: case.key for first, case in joined.items()} | alone], joined, chosen=bool(joined))


def _image_matches(root: Path, candidates: Sequence[Sequence[Entry]], pattern: str) -> Matches:
    """A pattern takes masks only if it matches nothing else, so `*.png` leaves out `a_mask.png`."""
    found = (matches(root, entries, pattern) for entries in candidates)
    return next(filter(None, found), None) or require_matches(root, candidates[-1], pattern)


def _pair_structures(root: Path, images: _Images, outlines: Mapping[str, Matches]) -> tuple[Pairs, list[Entry]]:
    """Pair the masks of each pattern by themselves. Return one entry for each case's masks, and those left over."""
    drawn: dict[tuple[Entry, ...], dict[str, Entry]] = {}
    unpaired = []
    for name, found in zip(structure_names(list(outlines)), outlines.values(), strict=True):
        own = _pair(root, images, list(found), found)
        unpaired += [mask for mask in found if mask not in own]
        for mask, scans in own.items():
            drawn.setdefault(tuple(scans), {})[name] = mask
    pairs = {}
    for key, masks in drawn.items():
        files = tuple((name, mask.path) for name, mask in masks.items())
        pairs[replace(next(iter(masks.values())), structures=files)] = list(key)
    return pairs, unpaired


def _pair(root: Path, images: _Images, masks: Sequence[Entry], outlines: Matches) -> Pairs:
    """Pair by what the patterns' wildcards stood for and by names. Only if that finds nothing, try looser ways."""
    if bids.is_bids([*masks, *images.sets[0]]) and any(map(bids.is_derived, masks)) and len(images.sets) == 1:
        pairs = bids.pair_bids(list(images.sets[0]), masks)
    else:
        pairs = _pair_sets(
            images,
            masks,
            lambda found: (outlines | found).get if outlines and images.chosen and all(outlines.values()) else _no_key,
        )
    pairs |= _pair_by_later_channels(images, masks, pairs)
    if not pairs and images.chosen:  # A folder for each channel, and one for the masks.
        pairs = _pair_sets(images, masks, lambda found: partial(_case_key, found))
    if not pairs and outlines and len(images.sets) > 1:
        pairs = _pair_sets(images, masks, lambda found: partial(_wildcard_name, outlines | found))
    if not pairs and outlines and len(images.sets) == 1:  # A folder of any name, beside that of the images.
        in_folders = [entry for entry in images.sets[0] if names_role("".join(entry.folders[-1:]))]
        pairs = pair(in_folders, masks, [_across_folders])
    for name in (partial(_wildcard_name, outlines | images.sets[0]), _bare_name) if len(images.sets) == 1 else ():
        pairs = pairs or pair_across(
            {image: name(image) for image in images.sets[0]}, {mask: name(mask) for mask in masks}
        )
    if not pairs and len(images.sets) == 1:  # Each mask adds a word to its image's name, such as `manual`.
        shortened = {mask: own[:-1] if "".join((own := bare(mask.stem))[-1:]).isalpha() else own for mask in masks}
        pairs = pair_across({image: bare(image.stem) for image in images.sets[0]}, shortened)
    if not pairs and outlines and len(images.sets) == 1:
        pairs = pair_across(_varying(images.sets[0]), _varying(masks))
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


def _pair_by_later_channels(images: _Images, masks: Sequence[Entry], known: Pairs) -> Pairs:
    """Give a case whose first scan has no mask the one that was drawn on another of its scans."""
    taken = {found[0] for found in known.values()}
    free = {likeness: mask for mask in masks if mask not in known for likeness in pairing_keys(mask)}
    pairs = {}
    for first, case in images.joined.items():
        found = (free[likeness] for entry in case.entries[1:] for likeness in pairing_keys(entry) if likeness in free)
        if first not in taken and (mask := next(found, None)):
            pairs[mask] = [first]
    return pairs


def _wildcard_name(found: Matches, entry: Entry) -> tuple[str, ...]:
    """Return what the wildcards stood for, apart from the folders."""
    return tuple(part for part in found.get(entry, ()) if part not in entry.folders) or (entry.stem,)


def _whole_without_mask(sets: Sequence[Matches], pairs: Pairs, taken: set[Entry]) -> list[list[Entry]]:
    """Return the scans that have one file of each pattern and no mask, joined as the labelled ones are."""
    used = taken.union(*pairs.values())
    for name in (_case_key, _wildcard_name):
        if all(len(set(map(name, sets, found))) == 1 for found in pairs.values()):
            cases = defaultdict(list)
            for place, found in enumerate(sets):
                for entry in found:
                    cases[name(found, entry)].append((place, entry))
            whole = (own for own in cases.values() if [place for place, _ in own] == list(range(len(sets))))
            return [entries for own in whole if used.isdisjoint(entries := [entry for _, entry in own])]
    return []


def _varying(entries: Collection[Entry]) -> dict[Entry, tuple[str, ...]]:
    """Return the parts of each name that not all have: `21` for `21_training`, and for `21_manual1`."""
    shared = set.intersection(*(set(name_parts(entry.stem)) for entry in entries))
    return {entry: tuple(part for part in name_parts(entry.stem) if part not in shared) for entry in entries}


def _bare_name(entry: Entry) -> tuple[str, ...]:
    return bare(entry.stem)


def _no_key(entry: Entry) -> None:
    return None


def _case_key(images: Matches, entry: Entry) -> tuple[str, ...] | None:
    return without_roles(images.get(entry) or (*entry.folders, entry.stem)) or None


def _further_fields(pairs: Pairs, entries: Sequence[Entry]) -> dict[Entry, dict[str, Entry]]:
    paired = {image for found in pairs.values() for image in found}
    unpaired = [entry for entry in entries if entry not in paired and entry not in pairs]
    further: dict[Entry, dict[str, Entry]] = {}
    for validates in (False, True):
        side = [found[0] for mask, found in pairs.items() if (mask.side == "val") == validates]
        further |= further_fields(side, unpaired)
    return further


def _unpaired_findings(
    images: _Images,
    masks: Sequence[Entry],
    pairs: Pairs,
    further: Mapping[Entry, Mapping[str, Entry]],
    spare: set[Entry],
) -> list[Finding]:
    paired = {image for found in pairs.values() for image in found}
    as_fields = {entry: name for fields in further.values() for name, entry in fields.items()}
    alone = [image for found in images.sets for image in found if image not in paired and image not in spare]
    masks = [mask for mask in masks if mask not in spare]
    beside = extra_files.beside_the_cases(pairs, alone, masks)
    lacking = [
        *((image, "mask", ", and is unlike the cases in its place, name or channels") for image in alone),
        *((mask, "image", "") for mask in masks),
    ]
    findings = [
        Finding(
            "error", entry.relative, f"It has no {other} of the same name{also}. Add it, or move this file away.", other
        )
        for entry, other, also in lacking
        if entry not in as_fields and entry not in beside
    ]
    if beside:
        shown = first_few(sorted(entry.relative for entry in beside), 3)
        message = f"Left out: {plural(len(beside), 'file')} beside the cases, which no pair needs: {shown}."
        findings.append(
            Finding("warning", None, f"{message} To use them, choose with --images and --labels.", "unused")
        )
    if as_fields:
        names = ", ".join(sorted(set(as_fields.values())))
        message = f"Besides image and label, the cases have a field for each of: {names}."
        findings.append(Finding("warning", None, f"{message} For further modalities, repeat --images instead."))
    return findings


def paired_case(images: Sequence[Entry], mask: Entry | None) -> Case:
    files = [image.path for image in images]
    label = {"label": dict(mask.structures) or mask.path} if mask else {}
    case = new_case({"image": files if len(files) > 1 else files[0], **label})
    folders = min(images, key=lambda image: image.path).folders
    patient = next((name for name in reversed(folders) if not names_role(name)), None)
    if patient and not side_of(patient) and not any(word.isdecimal() for word in words(case.name)):
        return replace(case, name=f"{patient}/{case.name}")
    return case


def _modality_findings(pairs: Pairs, cases: Sequence[str]) -> list[Finding]:
    names = {mask: modalities(found) for mask, found in pairs.items()}
    usual = Counter(names.values()).most_common(1)[0][0]
    findings = [
        Finding(
            "error",
            case,
            f"Its images are {', '.join(image.stem for image in pairs[mask])}, but most cases have "
            f"{', '.join(usual) if len(usual) > 1 else 'one'}. Make them agree, or choose with --images.",
            "modalities",
        )
        for case, (mask, own) in zip(cases, names.items(), strict=True)
        if own != usual
    ]
    if drawn := next(filter(names_annotator, usual), None):
        message = f"The files named {drawn} would be a channel, but look like an annotator's masks. {SETTLE}"
        findings.append(Finding("error", None, message, "modalities"))
    elif len(usual) > 1 and not all(name.isdecimal() for name in usual):
        message = (
            f"The channels are {', '.join(usual)}, in this order. For another, repeat --images with a pattern each."
        )
        findings.append(Finding("warning", None, message, ALPHABETICAL))
    return findings


def _without_masks(root: Path, found: _Images) -> Listing:
    def case_of(image: Entry, category: str | None = None) -> Case:
        files = [entry.path for entry in found.expand([image])]
        return new_case({"image": files if len(files) > 1 else files[0]}, category=category)

    images = list(filter(found.is_complete, found.sets[0])) or list(found.sets[0])
    categories = categories_of(root, images)
    counts = Counter(categories)
    if len(counts) == 1:
        cases = [case_of(image) for image in images]
    elif None in counts:
        raise InputError(
            f"{images[categories.index(None)].relative} lies beside the folders of {root}, so it has no class. "
            f"Move it into one. If there are masks, their names do not say so. {SETTLE}"
        )
    elif look_like_patients(images, categories):
        raise InputError(
            f"The folders of {root} look like patients, not classes, but no file is named like a mask "
            f"(label, mask, seg, gt): see {images[0].relative}. {SETTLE} For classes, give a table."
        )
    else:
        cases = [case_of(one, name) for one, name in zip(images, categories, strict=True)]
    held_out = frozenset(place for place, image in enumerate(images) if image.side == "val")
    return Listing(tuple(cases), held_out, findings=doubt_classes(root, images, categories))


def _across_folders(entry: Entry) -> tuple[str, ...]:
    return (*entry.folders[:-1], entry.stem)
