"""Join scans into cases of several channels, by their names or by the glob patterns of `--images` and `--labels`."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from bundle_trainer.data.case import Finding
from bundle_trainer.data.channels.clues import NUMBERED, Tokens, modality, named_in, tokens, unified
from bundle_trainer.data.channels.naming import UNMARKED, Channels, Naming, is_name, is_numbered
from bundle_trainer.data.channels.ordering import JOINED_BY_FOLDER, NO_ORDER
from bundle_trainer.data.formats.scans import read_image
from bundle_trainer.data.layouts.pairing import SETTLE, find_masks
from bundle_trainer.data.layouts.tree import Entry
from bundle_trainer.data.names import IMAGE_WORDS, MASK_WORDS, stem
from bundle_trainer.errors import InputError

Matches = dict[Entry, tuple[str, ...]]
_ANY_FOLDER = "(?:(.*)/)?"
_WILDCARDS = {"**/": _ANY_FOLDER, "**": "(.*)", "*": "([^/]*)", "?": "([^/])"}
# Each scan's channel, and the rest of its name, which tells its case.
_Tags = Mapping[Entry, tuple[int, Tokens]]


def matches(root: Path, entries: Sequence[Entry], pattern: str) -> Matches:
    """Return the scans that a pattern names, at any depth, each with what the wildcards stood for."""
    text = pattern.replace("\\", "/").removeprefix(f"{root}/").removeprefix("./").rstrip("/")
    parts = re.findall(r"\*\*/?|\[!?\w[\w-]*\]|.", text)
    body = "".join(
        _WILDCARDS.get(part) or (f"({part.replace('!', '^')})" if len(part) > 1 else re.escape(part)) for part in parts
    )
    try:
        regex = re.compile(f"{_ANY_FOLDER}{body}(?:/(.*))?")
    except re.error as error:
        raise InputError(f"{pattern!r} is not a valid pattern ({error}). {SETTLE}") from None
    found = {entry: match for entry in entries if (match := regex.fullmatch(entry.relative))}
    return {
        entry: tuple(dict.fromkeys(stem(name) for text in match.groups() if text for name in text.split("/")))
        for entry, match in found.items()
    }


def label_matches(root: Path, entries: Sequence[Entry], pattern: str) -> Matches:
    """Return the masks that a pattern names. A plain word that is no folder is looked for within the names."""
    found = matches(root, entries, pattern)
    if not is_name(pattern):
        return found
    found = found or {entry: () for entry in entries if named_in(tokens(entry.stem), [pattern]) is not None}
    masks = find_masks(entries)
    return {entry: key for entry, key in found.items() if entry in masks} or found


def require_matches(root: Path, entries: Sequence[Entry], pattern: str) -> Matches:
    if found := matches(root, entries, pattern):
        return found
    raise no_match(root, entries, pattern)


def no_match(root: Path, entries: Sequence[Entry], pattern: str) -> InputError:
    example = f", where they are named like {entries[0].relative}" if entries else ""
    return InputError(f"The pattern {pattern!r} matches no scan in {root}{example}. Correct it, and quote it.")


@dataclass(frozen=True)
class Joined:
    """The scans of one case, as a list for each channel. Without `named_alike`, only their folder joins them."""

    key: Tokens
    scans: tuple[list[Entry], ...]
    named_alike: bool = True

    @property
    def complete(self) -> bool:
        return all(len(found) == 1 for found in self.scans)

    @property
    def entries(self) -> list[Entry]:
        return [entry for found in self.scans for entry in found]

    def findings(self, name: str, channels: Channels) -> list[Finding]:
        shown = ", ".join(entry.relative for entry in self.entries)
        names = channels.names or channels.images
        if self.complete:
            message = f"{shown} are taken as {', '.join(names)} of one case: they share a folder, though not a name."
            message += " Check that they are."
            return [] if self.named_alike else [Finding("warning", name, message, JOINED_BY_FOLDER)]
        if missing := [channel for channel, found in zip(names, self.scans, strict=True) if not found]:
            reason = f"It has {shown}, but no {' or '.join(missing)}."
        else:
            reason = f"It has several files for one channel: {shown}."
        return [Finding("error", name, f"{reason} The model takes {channels.wanted}. {channels.remedy}", NO_ORDER)]


@dataclass(frozen=True)
class Joining:
    """`unused` are the scans of other modalities. The `rest` belong to no case, and may hold all channels each."""

    cases: list[Joined] = field(default_factory=list)
    unused: list[Entry] = field(default_factory=list)
    rest: list[Entry] = field(default_factory=list)

    @property
    def complete(self) -> int:
        return sum(case.complete for case in self.cases)


def join_channels(root: Path, entries: Sequence[Entry], channels: Channels) -> Joining:
    """Join by the run's own patterns or by the channels' names, whichever completes more cases."""
    by_name = _join_by_name(entries, channels)
    by_pattern = join_by_pattern(root, entries, channels.images)
    return by_pattern if by_pattern.complete >= max(by_name.complete, 1) else by_name


def join_as_told(root: Path, entries: Sequence[Entry], images: Sequence[str]) -> Joining:
    """Join by `--images`. Plain words that match no whole name are looked for within the names."""
    if are_names(root, entries, images):
        joining = _join_by_name(entries, Channels(namings=(tuple(images),)))
        if joining.cases:
            return Joining(joining.cases, unused=joining.unused + joining.rest)
    for pattern in images:
        require_matches(root, entries, pattern)
    return join_by_pattern(root, entries, images)


def are_names(root: Path, entries: Sequence[Entry], images: Sequence[str]) -> bool:
    return all(map(is_name, images)) and not all(matches(root, entries, name) for name in images)


def choose_single(root: Path, entries: Sequence[Entry], channels: Channels) -> list[Entry]:
    """Return the scans for a model of one file: those of the run's pattern, else those of no other modality."""
    if channels.images and (found := matches(root, entries, channels.images[0])):
        return list(found)
    if channels.images and is_name(channels.images[0]) and (tagged := _tag(entries, channels.images[:1])):
        return list(tagged)
    wanted = modality(tokens(channels.names[0])) if channels.names else None
    own = {entry: modality((*tokens(entry.modality), *_parts(entry))) for entry in entries}
    if wanted is None or wanted not in own.values():
        return list(entries)
    return [entry for entry in entries if own[entry] in (None, wanted)]


def without_roles(parts: Iterable[str]) -> Tokens:
    """Return what an image's name and its mask's have in common."""
    return tuple(token for part in parts for token in tokens(part) if token not in IMAGE_WORDS | MASK_WORDS)


def join_by_pattern(root: Path, entries: Sequence[Entry], patterns: Sequence[str]) -> Joining:
    tags: dict[Entry, tuple[int, Tokens]] = {}
    found = [matches(root, entries, pattern) for pattern in patterns]
    # A scan that `*t1*` and `*t1ce*` both match belongs to the narrower.
    for channel in sorted(range(len(found)), key=lambda channel: len(found[channel])):
        for entry, key in found[channel].items():
            tags.setdefault(entry, (channel, key))
    cases = _merge_by_folder(_collect(tags, len(patterns)))
    return Joining(cases, unused=[entry for entry in entries if entry not in tags])


def _join_by_name(entries: Sequence[Entry], channels: Channels) -> Joining:
    # nnU-Net's numbers are positions, and its description may overrule them, so those files are ordered later.
    numbered = any(map(is_numbered, channels.namings))
    free = [entry for entry in entries if not (numbered and NUMBERED.fullmatch(entry.stem))]
    cases: list[Joined] = []
    for names in channels.namings:
        cases += [case for case in _collect(_tag(free, names), len(names)) if case.complete]
        free = _without(free, cases)
    for names in (names for names in channels.namings if not is_numbered(names)):
        partial = _merge_by_folder(_collect(_tag(free, names), len(names)))
        cases += [case for case in partial if not _holds_all(case, channels.count)]
        free = _without(free, cases)
    unused = dict.fromkeys(_belonging(free, cases))
    return Joining(cases, list(unused), [entry for entry in _without(entries, cases) if entry not in unused])


def _tag(entries: Sequence[Entry], names: Naming) -> _Tags:
    tags = {}
    for entry in entries:
        if (channel := _channel(entry, names)) is None:
            continue
        own = unified(tokens(names[channel]))
        parts = _parts(entry)
        rest = parts[:-1] if is_numbered(names) else tuple(part for part in parts if unified([part])[0] not in own)
        tags[entry] = (channel, rest)
    if UNMARKED in names:
        keys = {key for _, key in tags.values()}
        unmarked = [entry for entry in entries if entry not in tags and _parts(entry) in keys]
        tags |= {entry: (names.index(UNMARKED), _parts(entry)) for entry in unmarked}
    return tags


def _channel(entry: Entry, names: Naming) -> int | None:
    """A file's own name outweighs its folders, of which the nearest counts."""
    if is_numbered(names):
        return named_in(tokens(entry.stem)[-1:], names)
    found = (named_in(tokens(name), names) for name in (entry.stem, *reversed(entry.folders), entry.modality))
    return next((channel for channel in found if channel is not None), None)


def _collect(tags: _Tags, count: int) -> list[Joined]:
    cases: dict[Tokens, Joined] = {}
    for entry, (channel, key) in sorted(tags.items(), key=lambda item: item[0].path):
        cases.setdefault(key, Joined(key, tuple([] for _ in range(count)))).scans[channel].append(entry)
    return list(cases.values())


def _merge_by_folder(cases: Sequence[Joined]) -> list[Joined]:
    """Join `3_t2` with `5_flair` where a folder holds just one scan for each channel."""
    by_folder = defaultdict(list)
    for case in cases:
        by_folder[case.entries[0].folders].append(case)
    merged = []
    for folders, parts in by_folder.items():
        channels = zip(*(part.scans for part in parts), strict=True)
        whole = Joined(folders, tuple([entry for found in channel for entry in found] for channel in channels))
        merged += [replace(whole, named_alike=False)] if len(parts) > 1 and whole.complete else parts
    return merged


def _holds_all(case: Joined, count: int | None) -> bool:
    """Tell a file such as `t2_flair.nii`, which holds every channel, from one whose companions are missing."""
    try:
        return len(case.entries) == 1 and len(read_image(case.entries[0].path).array) == count
    except InputError:
        return False


def _belonging(entries: Sequence[Entry], cases: Sequence[Joined]) -> list[Entry]:
    """Return the scans whose names hold that of a case. Each key is filed under its rarest token, to be found fast."""
    keys = [frozenset(token for part in case.key for token in tokens(part)) for case in cases]
    frequency = Counter(token for key in keys for token in key)
    filed = defaultdict(list)
    for key in keys:
        filed[min(key, key=frequency.__getitem__, default="")].append(key)

    def belongs(parts: set[str]) -> bool:
        return any(key <= parts for token in (*parts, "") for key in filed.get(token, ()))

    return [entry for entry in entries if belongs(set(_parts(entry)))]


def _without(entries: Sequence[Entry], cases: Sequence[Joined]) -> list[Entry]:
    taken = {entry for case in cases for entry in case.entries}
    return [entry for entry in entries if entry not in taken]


def _parts(entry: Entry) -> Tokens:
    return tuple(token for name in (*entry.folders, entry.stem) for token in tokens(name))
