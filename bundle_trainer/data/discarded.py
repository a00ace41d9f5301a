"""Tell the folders and the columns by which people mark the scans that they have discarded."""

import re
from collections.abc import Collection, Sequence
from dataclasses import replace

from bundle_trainer.data.case import Case, Finding, Listing
from bundle_trainer.data.names import paths, plain, words
from bundle_trainer.data.sides import IDLE_WORDS, NO, YES
from bundle_trainer.errors import InputError
from bundle_trainer.wording import plural

_SURE = re.compile(r"(excluded?|exclusions?|discard(ed)?|unused|ignored?|(do not|dont|not) used?|to delete)( .*)?")
_DOUBTFUL = re.compile(
    r"reject(s|ed)?|trash|junk|bad|old|obsolete|deprecated|backups?|duplicates?|removed|deleted|corrupt(ed)?|unusable"
)
# Beside one of these, such a word is a class: of quality, or of age.
_OPPOSITE = re.compile(r"accept(ed)?|good|usable|ok|young|new|fresh|acute|recent")
_EXCLUDES = re.compile(
    r"(is|to|reasonfor)?(excluded?|exclusion|discard(ed)?|donotuse|ignored?)(reason|case|flag|from(analysis|study))?"
)
_INCLUDES = re.compile(r"(is|to)?(included?|inclusion|keep|use)(case|flag|in(analysis|study))?")
_NO_REASON = {*NO, "na", "n/a", "nan", "none", "null", "-", "include", "included", "keep"}


def without_excluded(listing: Listing, warns: bool) -> Listing:
    """Leave out the cases that a column such as `exclude` or `include` rules out. It `warns` in place of a note."""
    for key in sorted({key for case in listing.cases for key in case.fields}):
        if excluded := _excluded_by(key, listing.cases):
            if len(excluded) == len(listing.cases):
                raise InputError(f"The column {key} excludes every case. If it means something else, rename it.")
            said = f"Left out: {plural(len(excluded), 'case')} that the column {key} excludes."
            listing = listing.only(place for place in range(len(listing.cases)) if place not in excluded)
            if warns:
                listing = replace(listing, findings=(*listing.findings, Finding("warning", None, said, "remark")))
            else:
                listing = replace(listing, notes=(*listing.notes, said))
    return listing


def _excluded_by(key: str, cases: Sequence[Case]) -> set[int]:
    """A cell may give the reason in place of a yes. A field that holds files or lists is for the bundle."""
    excludes = bool(_EXCLUDES.fullmatch(plain(key)))
    if not (excludes or _INCLUDES.fullmatch(plain(key))):
        return set()
    values = [case.fields.get(key) for case in cases]
    if paths(values) or any(isinstance(value, list | dict) for value in values):
        return set()
    cells = ["" if value is None else str(value).strip().lower() for value in values]
    if excludes:
        return {place for place, cell in enumerate(cells) if cell not in _NO_REASON}
    if not any(cells) or not set(cells) <= YES | NO:
        return set()
    for case in (case for case, cell in zip(cases, cells, strict=True) if not cell):
        raise InputError(
            f"{case.origin or case.name}: its {key} is empty, so it may be meant to be left out. Write yes or no."
        )
    return {place for place, cell in enumerate(cells) if cell in NO}


def is_discarded(folder: str) -> bool:
    """`excluded_motion` is, but `embolism_excluded` is a finding."""
    return bool(_SURE.fullmatch(" ".join(words(folder))))


def may_be_discarded(folder: str) -> bool:
    return bool(_DOUBTFUL.fullmatch(_meaning(folder)))


def doubtful_classes(names: Collection[str]) -> list[str]:
    """Return the classes that may hold discarded cases. Without one of only two, nothing would be left to learn."""
    if len(names) < 3 or any(_OPPOSITE.fullmatch(_meaning(name)) for name in names):
        return []
    return sorted(name for name in names if may_be_discarded(name) or is_discarded(name))


def _meaning(name: str) -> str:
    return " ".join(word for word in words(name) if not (word in IDLE_WORDS or word == "quality" or word.isdecimal()))
