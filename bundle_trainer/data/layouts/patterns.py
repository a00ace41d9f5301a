"""Match the glob patterns of `--images` and `--labels` against the scans of a folder."""

import re
from collections.abc import Sequence
from pathlib import Path

from bundle_trainer.data.channels.labels import named_in, tokens
from bundle_trainer.data.channels.naming import is_name
from bundle_trainer.data.layouts.pairing import SETTLE, find_masks
from bundle_trainer.data.layouts.tree import Entry
from bundle_trainer.data.names import stem
from bundle_trainer.errors import InputError

Matches = dict[Entry, tuple[str, ...]]
_ANY_FOLDER = "(?:(.*)/)?"
_WILDCARDS = {"**/": _ANY_FOLDER, "**": "(.*)", "*": "([^/]*)", "?": "([^/])"}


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
