"""Tell several annotators' masks of one structure from the masks of several structures."""

import re
from collections.abc import Collection, Mapping
from itertools import combinations

import numpy as np

from bundle_trainer.data.names import MASK_WORDS, words

_PERSON = "rater|reader|observer|obs|annotator|expert|radiologist|grader|doctor|dr"
_ORDINAL = r"\d+ (?:st|nd|rd|th)|first|second|third"
_ANNOTATOR = re.compile(
    rf"\b(?:(?:{_ORDINAL}) (?:{_PERSON}|ho|manual)|(?:{_PERSON}|manual) ?(?:\d+|[a-z]{{1,2}})?|consensus|staple)\b"
)


def names_annotator(name: str) -> bool:
    return bool(_ANNOTATOR.search(" ".join(words(name))))


def without_annotator(name: str) -> str:
    return _ANNOTATOR.sub("", " ".join(words(name)))


def by_two_annotators(names: Collection[str]) -> tuple[str, str] | None:
    """Return two names that differ only in who drew them, as `liver_rater1` and `liver_rater2` do."""
    drawn: dict[tuple[str, ...], str] = {}
    for name in sorted(names):
        structure = tuple(word for word in without_annotator(name).split() if word not in MASK_WORDS)
        if (first := drawn.setdefault(structure, name)) != name and any(map(names_annotator, (first, name))):
            return first, name
    return None


def outlined_twice(masks: Mapping[str, np.ndarray]) -> list[tuple[str, str]]:
    sizes = {name: int(np.count_nonzero(mask)) for name, mask in masks.items()}
    return [
        (one, other)
        for one, other in combinations(sorted(masks), 2)
        if mostly_agree(sizes[one], sizes[other], int(np.count_nonzero(masks[one] & masks[other])))
    ]


def mostly_agree(size: int, other_size: int, shared: int) -> bool:
    """One structure within another is no second outline of it."""
    if not shared:
        return False
    dice, inside = 2 * shared / (size + other_size), shared / min(size, other_size)
    return dice == 1 or (dice > 0.85 and inside < 1) or (dice > 0.5 and inside < 0.95)


def two_annotators(pair: tuple[str, str]) -> str:
    return f"{pair[0]} and {pair[1]} look like two annotators' masks of one structure."
