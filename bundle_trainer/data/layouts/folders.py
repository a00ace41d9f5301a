"""Read cases from how files lie: paired folders, a folder per patient or class, or the user's patterns."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from bundle_trainer.data import limits
from bundle_trainer.data.case import Case, Finding, Listing
from bundle_trainer.data.layouts.pairing import SETTLE, Pairs, find_masks, modalities, names_role, pair
from bundle_trainer.data.layouts.parallel import further_fields, with_fields
from bundle_trainer.data.layouts.tree import Entry, find_scans
from bundle_trainer.data.names import SUFFIXES, new_case, plain, side_of, stem, words
from bundle_trainer.errors import InputError

_ANY_FOLDER = "(?:(.*)/)?"


def read_folder(root: Path, image_patterns: Sequence[str] = (), label_pattern: str | None = None) -> Listing:
    entries = find_scans(root)
    if not entries:
        raise InputError(f"{root} holds no scans ({', '.join(SUFFIXES)}) and no list of cases. Correct --data.")
    if not image_patterns:
        entries = [entry for entry in entries if _side(entry) != "test"] or entries
    outlines = _matches(root, entries, label_pattern) if label_pattern else {}
    series = [_matches(root, [one for one in entries if one not in outlines], text) for text in image_patterns]
    chosen = {entry for matches in series for entry in matches}
    named = find_masks(entries)
    masks = list(outlines) or [entry for entry in entries if entry in named and entry not in chosen]
    rest = [entry for entry in entries if entry not in named and entry not in outlines]
    images = [list(matches) for matches in series] or [rest]
    limits.limit_cases(len(images[0]), root)
    if not images[0]:
        raise InputError(f"Every scan in {root} is named as a mask, such as {masks[0].relative}. {SETTLE}")
    if not masks:
        if len(images) > 1:
            raise InputError(f"{root} has no masks by which to join the modalities. Add --labels, or list the cases.")
        return _without_masks(root, images[0])

    pairs: Pairs = {}
    for place, candidates in enumerate(images):
        captured = outlines | series[place] if series and outlines else {}
        for mask, found in pair(candidates, masks, [captured.get]).items():
            pairs.setdefault(mask, []).extend(found)
    if outlines and len(images) == 1 and not pairs:  # A folder of any name, beside that of the images.
        pairs = pair([one for one in images[0] if names_role("".join(one.folders[-1:]))], masks, [_across_folders])
    if not pairs:
        raise InputError(
            f"No mask in {root} is named like an image: compare {masks[0].relative} with {images[0][0].relative}. "
            f"Rename them, or list the pairs in a table. {SETTLE}"
        )
    paired = {image for found in pairs.values() for image in found}
    # Whoever chooses the images by a pattern means to leave the other folders out.
    unpaired = [] if image_patterns else [entry for entry in entries if entry not in paired and entry not in pairs]
    further: dict[Entry, dict[str, Entry]] = {}
    for held in (False, True):
        further |= further_fields(
            [found[0] for mask, found in pairs.items() if (_side(mask) == "val") == held], unpaired
        )
    taken = {entry: name for fields in further.values() for name, entry in fields.items()}
    findings = [
        Finding("error", entry.relative, f"It has no {other} of the same name. Add it, or move this file away.", other)
        for other, alone in (
            ("mask", [image for found in images for image in found if image not in paired]),
            ("image", [mask for mask in masks if mask not in pairs]),
        )
        for entry in alone
        if entry not in taken
    ]
    if taken:
        message = (
            f"Besides image and label, the cases have a field for each of: {', '.join(sorted({*taken.values()}))}."
        )
        findings.append(Finding("warning", None, f"{message} For further modalities, repeat --images instead."))
    if len(images) == 1:
        findings += _modality_findings(pairs)
    held_out = frozenset(place for place, mask in enumerate(pairs) if _side(mask) == "val")
    cases = (with_fields(paired_case(found, mask), further.get(found[0], {})) for mask, found in pairs.items())
    return Listing(tuple(cases), held_out, findings=tuple(findings))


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


def _without_masks(root: Path, images: Sequence[Entry]) -> Listing:
    categories = [
        next((name for name in image.folders if not side_of(name) and plain(name) not in ("images", "img")), None)
        for image in images
    ]
    counts = Counter(categories)
    if len(counts) == 1:
        cases = [new_case({"image": image.path}) for image in images]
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
        cases = [new_case({"image": one.path}, category=name) for one, name in zip(images, categories, strict=True)]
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


def _matches(root: Path, entries: Sequence[Entry], pattern: str) -> dict[Entry, tuple[str, ...]]:
    """Return the scans that a glob pattern names, at any depth, each with what the wildcards stood for."""
    wildcards = {"**/": _ANY_FOLDER, "**": "(.*)", "*": "([^/]*)", "?": "([^/])"}
    text = pattern.replace("\\", "/").removeprefix(f"{root}/").removeprefix("./").rstrip("/")
    parts = re.findall(r"\*\*/?|\[!?\w[\w-]*\]|.", text)
    body = "".join(
        wildcards.get(part) or (f"({part.replace('!', '^')})" if len(part) > 1 else re.escape(part)) for part in parts
    )
    try:
        regex = re.compile(f"{_ANY_FOLDER}{body}(?:/(.*))?")
    except re.error as error:
        raise InputError(f"{pattern!r} is not a valid pattern ({error}). {SETTLE}") from None
    found = {entry: match for entry in entries if (match := regex.fullmatch(entry.relative))}
    if not found:
        example = f", where they are named like {entries[0].relative}" if entries else ""
        raise InputError(f"The pattern {pattern!r} matches no scan in {root}{example}. Correct it, and quote it.")
    return {
        entry: tuple(dict.fromkeys(stem(name) for text in match.groups() if text for name in text.split("/")))
        for entry, match in found.items()
    }
