"""Find the images to predict for. Unlike cases to train on, they need no labels."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from bundle_trainer.data.case import Case, Finding, Listing
from bundle_trainer.data.channels.clues import NUMBERED, modality, tokens
from bundle_trainer.data.channels.naming import Channels, each_label, is_name, is_numbered
from bundle_trainer.data.channels.ordering import NO_ORDER, ORDER_ASSUMED, check_order, put_in_order
from bundle_trainer.data.formats.dicom import is_dicom
from bundle_trainer.data.formats.scans import read_image
from bundle_trainer.data.groups import name_apart
from bundle_trainer.data.layouts.bids import is_derived
from bundle_trainer.data.layouts.extra_files import cine_series
from bundle_trainer.data.layouts.hidden_masks import holds_mask
from bundle_trainer.data.layouts.joining import (
    Joined,
    Joining,
    choose_single,
    join_as_told,
    join_channels,
    label_matches,
    matches,
)
from bundle_trainer.data.layouts.medmnist import only_archive
from bundle_trainer.data.layouts.pairing import find_masks
from bundle_trainer.data.layouts.recognise import TESTS_LEFT_OUT, read_source
from bundle_trainer.data.layouts.tree import Entry, find_scans
from bundle_trainer.data.names import MASK_WORDS, PICTURES, SUFFIXES, new_case, scan_suffix, stem
from bundle_trainer.data.sides import side_of
from bundle_trainer.data.spacing import with_spacing
from bundle_trainer.errors import InputError
from bundle_trainer.settings import Settings
from bundle_trainer.wording import first_few, plural

# A case, with what was noticed of it. Its findings get its name once that is unique.
_Found = tuple[Case, list[Finding]]
# The hidden folder in which `bt predict` records what it has written.
RECORDS = ".bt"
_FORCE = " To predict regardless, pass --force."
_A_MASK = "it is a mask"
# What lies beside scans and is none.
_SIDECAR = re.compile(r"(?i)\.(json|[ct]sv|xlsx|txt|md|cfg|xml|pkl|z?raw(\.gz)?|bval|bvec)$")


def find_images(settings: Settings, channels: Channels, section: str | None = None, force: bool = False) -> Listing:
    """Return the cases in files, folders and lists, with their channels in the model's order.

    A case whose channels cannot be put together is no case but an error among the findings. `section` is
    `--split`. Every other file is `skipped`, with the reason.
    """
    found: list[_Found] = []
    findings: list[Finding] = []
    scans, skipped = [], dict[str, str]()
    for path in dict.fromkeys(settings.data):
        if not path.exists():
            raise InputError(f"{path} does not exist. Give image files, folders of them, or a list of cases.")
        if not only_archive(path) if path.is_dir() else scan_suffix(path) or is_dicom(path):
            scans.append(path)
            continue
        listing = read_source(path, settings, channels, section)
        findings += [finding for finding in listing.findings if finding.kind in (TESTS_LEFT_OUT, "row", "remark")]
        about = defaultdict(list)
        for finding in listing.findings:
            if finding.kind in (NO_ORDER, ORDER_ASSUMED):
                about[finding.case].append(finding)
        found += [(case, about[case.origin or case.name]) for case in listing.cases]
    if scans:
        joined, noticed = _join_scans(scans, settings.images, channels, section, skipped)
        found += joined
        findings += noticed
    if not found:
        raise InputError("There is nothing to predict for. Name image files, or folders of them.")
    # A name becomes a path below `--out`, and must stay there.
    named = name_apart([replace(case, name=case.name.strip(".") or "image") for case, _ in found])
    cases = []
    for case, (_, noticed) in zip(named, found, strict=True):
        order = [
            replace(one, severity="warning") if force else one for one in check_order([case], channels, settings.images)
        ]
        noticed = [*noticed, *(replace(one, message=one.message + _FORCE * (one.severity == "error")) for one in order)]
        findings += [replace(finding, case=case.name) for finding in noticed]
        if not any(finding.severity == "error" for finding in noticed):
            cases.append(case)
    return Listing(tuple(cases), findings=tuple(findings), skipped=skipped)


def _join_scans(
    paths: Sequence[Path], images: Sequence[str], channels: Channels, section: str | None, skipped: dict[str, str]
) -> tuple[list[_Found], list[Finding]]:
    # Names start at the folder that holds them all, and include it, since it may be the patient's.
    root = Path(os.path.commonpath([path if path.is_dir() else path.parent for path in paths])).parent
    named = set(map(str, paths))
    entries, named_as_masks = _entries(paths, root, each_label(channels.labels), skipped, bool(section))
    entries = [entry for entry in entries if section in (None, entry.side or side_of("".join(entry.folders[:1])))]
    if not entries:
        raise InputError(f"No scan of {paths[0]} lies in a folder for {section}. Drop --split, or give other data.")
    reasons = _no_images(entries, named_as_masks, named, images, channels)
    unmasked = [entry for entry in entries if entry not in reasons]
    if images:
        asks_for_masks = (
            len(images) == 1 and not matches(root, unmasked, images[0]) and matches(root, entries, images[0])
        )
        joining = join_as_told(root, entries if asks_for_masks else unmasked, images)
        if channels.names and len(images) not in (1, channels.files):
            given = f"--images is given {len(images)} times"
            raise InputError(f"{given}, but the model takes {channels.wanted}. Give it once for each, in that order.")
        channels = replace(channels, images=tuple(images))
    elif channels.files > 1:
        joining = join_channels(root, unmasked, channels)
    else:
        chosen = {*choose_single(root, unmasked, channels), *(entry for entry in entries if entry.path in named)}
        joining = Joining(
            unused=[entry for entry in unmasked if entry not in chosen],
            rest=[entry for entry in entries if entry in chosen],
        )
    found = [(_joined_case(case), case.findings("", channels)) for case in joining.cases]
    found += _numbered_cases(joining.rest, channels)
    used = {*joining.rest, *(entry for case in joining.cases for entry in case.entries)}
    otherwise = "--images does not choose it" if images else "the model takes it for none of its channels"
    skipped |= {entry.path: reasons.get(entry, otherwise) for entry in entries if entry not in used}
    spaced = with_spacing([case for case, _ in found], root.joinpath(*entries[0].folders[:1]), insist=False)
    found = [(case, noticed) for case, (_, noticed) in zip(spaced, found, strict=True)]
    if images or not joining.unused:
        return found, []
    shown = first_few([entry.relative for entry in joining.unused])
    message = f"Left out: {plural(len(joining.unused), 'scan')} that the model takes for none of its channels: {shown}."
    return found, [Finding("warning", None, f"{message} To choose others, use --images.", "unused")]


def _no_images(
    entries: Sequence[Entry], named_as_masks: set[Entry], asked_for: set[str], images: Sequence[str], channels: Channels
) -> dict[Entry, str]:
    """Return the scans to leave out, each with the reason. A reason that would leave none does not count."""
    takes_mask = channels.takes_mask or any(MASK_WORDS.intersection(tokens(pattern)) for pattern in images)
    masks = {
        entry: why for entry in entries if not takes_mask and entry in named_as_masks and (why := _why_mask(entry))
    }
    masks = {} if len(masks) == len(entries) else masks
    if images:
        return masks
    spare = {entry: "it is a derivative in BIDS" for entry in entries if is_derived(entry)}
    spare |= {entry: "it is a 4D series" for entry in cine_series(entries) if _has_other_channels(entry, channels)}
    spare = {entry: reason for entry, reason in spare.items() if entry.path not in asked_for} | masks
    return masks if len(spare) == len(entries) else spare


def _why_mask(entry: Entry) -> str | None:
    """A name only suggests it, as `GT` may be initials."""
    try:
        return None if holds_mask(entry.path) is False else _A_MASK
    except InputError:
        return "it is named as a mask, and cannot be read as an image"


def _has_other_channels(entry: Entry, channels: Channels) -> bool:
    try:
        return len(read_image(entry.path).array) > (channels.count or 1)
    except InputError:
        return True


def _entries(
    paths: Sequence[Path], root: Path, labels: Sequence[str], skipped: dict[str, str], with_sides: bool
) -> tuple[list[Entry], set[Entry]]:
    """Return every scan, and those named as masks or as the run's `labels`. Folders above a path do not count."""
    entries, masks = {}, set()
    for path in paths:
        if path.is_dir():
            scans = find_scans(path, others := list[str](), with_sides)
            found = [entry for entry in scans if not entry.segments]
            skipped |= dict.fromkeys({entry.path for entry in scans} - {entry.path for entry in found}, _A_MASK)
            skipped |= {file: "its format is unknown" for file in sorted(others) if not _SIDECAR.search(file)}
            if not found:
                raise InputError(f"{path} holds no scans ({', '.join(SUFFIXES)}). Give the folder with the images.")
        else:
            found = [Entry(str(path), (), stem(path))]
        results = _among_results(path, found)
        maps = {entry.path for entry in results if entry.stem.endswith("_probabilities")}
        found = [entry for entry in found if entry.path not in maps]
        skipped |= dict.fromkeys(sorted(maps), "it is an earlier prediction")
        masks |= {entry.path for entry in (*find_masks(found), *results)} - maps
        masks |= {entry.path for label in labels for entry in _outlined(path, found, label)}
        for entry in found:
            folders = Path(entry.path).relative_to(root).parts[:-1]
            entries[entry.path] = replace(entry, folders=folders)
    return list(entries.values()), {entries[path] for path in masks}


def _among_results(root: Path, entries: Sequence[Entry]) -> list[Entry]:
    """Return the scans in or below a folder into which `bt predict` has written."""
    above = {entry.folders[:depth] for entry in entries for depth in range(len(entry.folders) + 1)}
    used = {folders for folders in above if root.joinpath(*folders, RECORDS).is_dir()}
    return [entry for entry in entries if any(entry.folders[: len(folders)] == folders for folders in used)]


def _outlined(root: Path, entries: Sequence[Entry], label: str) -> Sequence[Entry]:
    """`--labels CT` chose among masks. Where there are none, it would name the images."""
    found = list(label_matches(root, entries, label))
    return [] if is_name(label) and modality(tokens(label)) and not MASK_WORDS.intersection(tokens(label)) else found


def _joined_case(joined: Joined) -> Case:
    """Name the case after what its files' names share, or else after their folder."""
    entries = joined.entries
    files = [entry.path for entry in entries]
    case = new_case({"image": files if len(files) > 1 else files[0]})
    if len(joined.scans) == 1:
        return case
    own = {token for part in joined.key for token in tokens(part)}
    pieces = re.findall(r"[^\W_]+[\W_]*", entries[0].stem)
    name = "".join(piece for piece in pieces if own.issuperset(tokens(piece))).rstrip("_-. ")
    folder = next((name for name in reversed(entries[0].folders) if own.issuperset(tokens(name))), case.name)
    return replace(case, name=name or ("_".join(joined.key[-1:]) if own & set(tokens(entries[0].stem)) else folder))


def _numbered_cases(entries: Sequence[Entry], channels: Channels) -> list[_Found]:
    """Join `CASE_0000`, `CASE_0001` and so on, as nnU-Net has them. Any other scan is a case by itself."""
    trained_so = any(map(is_numbered, channels.namings))
    alike = defaultdict(list)
    for entry in entries:
        # The numbered frames of a film are no colours.
        may_join = channels.files > 1 and (trained_so or scan_suffix(entry.path) not in PICTURES)
        match = NUMBERED.fullmatch(entry.stem) if may_join else None
        alike[(entry.folders, match[1]) if match else entry.path].append(entry.path)
    found: list[_Found] = []
    for files in map(sorted, alike.values()):
        if len(files) > 1 and stem(files[0]).endswith("_0000") and (len(files) == channels.files or trained_so):
            (case,), findings = put_in_order([new_case({"image": files})], channels, listed=True)
            found.append((case, findings))
        else:
            found += [(new_case({"image": file}), []) for file in files]
    return found
