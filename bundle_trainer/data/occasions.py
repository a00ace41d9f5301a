"""Know the parts of a name that tell a patient's scans apart: a word, a date, or a number that says what it counts."""

import re
from collections.abc import Collection

_WORD = re.compile(
    r"(?i)(?<![a-z])(?:left|right|l|r|od|os|ed|es|(?:pre|post|mid|intra)(?:op|rt|tx|treatment|contrast)?|before|after"
    r"|baseline|follow[-_ ]?up|fu|cc|mlo|ap|pa|lat|lateral|frontal|axial|coronal|sagittal|native|arterial|venous|portal"
    r"|delayed|insp|exp|rest|stress|retest|rescan|(?:low|full)[-_ ]?dose|aug|bl|diastole|systole|inspiration|expiration"
    r"|basal|apical|inhale|exhale|supine|prone|a[2-5]ch?|(?<!\d)[2-5]ch)(?![a-z\d])|_\w+\.rf\.\w+$"
)
_YEAR = r"(?:19|20)\d\d"
DATE = rf"(?<![a-z\d])(?:{_YEAR}(?P<gap>[-_.]?)[01]\d(?P=gap)[0-3]\d|[0-3]\d(?P<end>[-_.])[0-3]\d(?P=end){_YEAR})(?!\d)"
_TIME = (
    r"(?<![a-z])(?:frame|week|wk|day|month|visit|tp|timepoint|ses|session|phase)[-_ ]?\d++(?![a-z])"
    r"|(?<=\d)(?<![a-z]\d[a-z]\d)v\d(?![a-z\d])"
    r"|(?<![a-z\d])\d{1,3}(?:h|hr|m|mo|min|d|w|wk|dpi|[-_ ]?(?:hour|day|week|month|year)s?)(?![a-z\d])"
    rf"|{DATE}(?:[-_t ][0-2]\d[0-5]\d[0-5]\d(?=[-_ ]\D*\d{{4}}))?"
    # A field strength, a thickness, a magnification or a field of view.
    r"|(?<![a-z\d])(?:(?:1[.p]5|3(?:\.0)?|7)t|\d(?:[.p]\d+)?mm|(?:[45]|[124]0|[124]00)x|\dx\d(?:mm)?)(?![a-z\d])"
)
_OCCASION = re.compile(f"(?i){_TIME}")
_COUNTED = re.compile(rf"(?i){_TIME}|(?<![a-z])(?:slice|patch|tile|crop|aug|[xyz])[-_ ]?\d++(?![a-z])")
# These number the patients themselves, unless another number does.
_MAYBE_COUNTED = re.compile(r"(?i)(?<![a-z])(?:img|image|scan|[dtv])[-_ ]?\d++(?![a-z])")
_ANOTHER_ID = re.compile(r"(?<![A-Za-z])(?:(?i:id|vol|volume|m|mouse|rat|animal)|[A-Z]{2,})[-_ ]?\d")
# A UUID or a checksum, in which `ed`, `cc` and `339d` mean nothing.
HASH = r"(?<![a-z\d])(?:[\da-f]{8}(?:[-_][\da-f]{4}){3}[-_][\da-f]{12}|(?=\d*[a-f])[\da-f]{8,})(?![a-z\d])"
YEAR_FIRST = re.compile(rf"^{_YEAR}[-_. ]")


def without_occasions(name: str, is_dated: bool = False) -> str:
    """Return `mouse7` for `week2_mouse7_left`. A name keeps its last number. One that `is_dated` starts with a year."""
    rest = _WORD.sub("", name)
    for pattern in (_COUNTED, _MAYBE_COUNTED, *[YEAR_FIRST] * is_dated):
        for found in reversed(list(pattern.finditer(rest))):
            shorter = rest[: found.start()] + rest[found.end() :]
            rest = shorter if re.search(_ANOTHER_ID if pattern is _MAYBE_COUNTED else r"\d", shorter) else rest
    return rest.strip("_-. ") or name


def occasions_in(name: str) -> list[str]:
    """Return `frame12` for `p1_frame12_slice3`. The last number is that of the slice itself, whatever it is called."""
    name = re.sub(f"(?i){HASH}", "0", name)
    counted = [found[0] for found in _OCCASION.finditer(name) if re.search(r"\d", name[found.end() :])]
    return [*counted, *(found[0] for found in _WORD.finditer(name) if ".rf." not in found[0])]


def names_occasion(folder: str) -> bool:
    """Tell whether a name says nothing else, as `pre`, `month6` or `2021` do."""
    return not re.search(r"\w", re.sub(rf"(?i)^(?:[tv]\d|{_YEAR})$|_", "", _COUNTED.sub("", _WORD.sub("", folder))))


def are_times(folders: Collection[str]) -> bool:
    """`M00`, `M06` and `M12` are months, since nobody counts mice from 0 and with gaps."""
    numbers = {int(name[1:]) for name in folders if re.fullmatch(r"(?i)[mdw]\d{1,3}", name)}
    return len(numbers) == len(folders) and 0 in numbers and max(numbers) >= 2 * len(numbers)
