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
    """Return the pairs of masks that mostly agree. One structure within another is no such pair."""
    pairs = []
    for one, other in combinations(sorted(masks), 2):
        smaller, larger = sorted(np.count_nonzero(masks[name]) for name in (one, other))
        if shared := np.count_nonzero(masks[one] & masks[other]):
            dice, inside = 2 * shared / (smaller + larger), shared / smaller
            if dice == 1 or (dice > 0.85 and inside < 1) or (dice > 0.5 and inside < 0.95):
                pairs.append((one, other))
    return pairs


def two_annotators(pair: tuple[str, str]) -> str:
    return f"{pair[0]} and {pair[1]} look like two annotators' masks of one structure."
