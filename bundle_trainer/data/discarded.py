"""Tell the folders in which people keep the scans that they have discarded."""

import re
from collections.abc import Collection

from bundle_trainer.data.names import words
from bundle_trainer.data.sides import IDLE_WORDS

_SURE = re.compile(r"(excluded?|exclusions?|discard(ed)?|unused|ignored?|(do not|dont|not) used?|to delete)( .*)?")
_DOUBTFUL = re.compile(
    r"reject(s|ed)?|trash|junk|bad|old|obsolete|deprecated|backups?|duplicates?|removed|deleted|corrupt(ed)?|unusable"
)
# Beside one of these, such a word is a class: of quality, or of age.
_OPPOSITE = re.compile(r"accept(ed)?|good|usable|ok|young|new|fresh|acute|recent")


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
