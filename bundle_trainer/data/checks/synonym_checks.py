"""Find one structure that the masks call by several names, each of which would become a class."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from itertools import combinations
from pathlib import Path

import numpy as np

from bundle_trainer.data.case import Finding
from bundle_trainer.data.categories import spelled_alike
from bundle_trainer.data.checks.class_checks import IMPLAUSIBLE, Drawn
from bundle_trainer.data.formats.segments import names_in_mask, segment_key
from bundle_trainer.data.labels import LabelMap
from bundle_trainer.data.names import paths, structures, words

_SIDES = {**dict.fromkeys(("l", "lt", "left"), "left"), **dict.fromkeys(("r", "rt", "right"), "right")}
# What a program calls a structure until somebody names it.
_UNNAMED = re.compile(r"(segment|roi|label|structure|newstructure|untitled)\d*")
# In units of the spread within a class. That of the sizes, which are logarithms, counts as at least the second.
_ALIKE, _LEAST_SPREAD = 2.5, 0.2


def check_synonyms(
    masks: Sequence[Drawn], segments: Mapping[str, int], mapped: LabelMap, by_look: bool
) -> Iterator[Finding]:
    """For classes that are taken from the masks. With `by_look`, their place and size count as well as their names."""
    holding = {
        name: {at for at, mask in enumerate(masks) if own in mask.facts.counts} for name, own in segments.items()
    }
    names = [name for name, value in segments.items() if value and mapped(value) and holding[name]]
    names.sort(key=lambda name: (bool(_UNNAMED.fullmatch(segment_key(name))), -len(holding[name]), name))
    listed = cache(lambda at: _listed_names(masks[at]))
    same = {name: [name] for name in names}
    for one, other in combinations(names, 2):
        if one not in same or other not in same or mapped(segments[one]) == mapped(segments[other]):
            continue
        own = set[int]().union(*(holding[name] for name in same[one]))
        if not own.isdisjoint(holding[other]) or len(_sides(one) | _sides(other)) > 1:
            continue
        pair = [(segments[name], [masks[at] for at in holding[name]]) for name in (one, other)]
        is_alike = _named_alike(one, other) or (by_look and _look_alike(pair, len(masks)))
        if is_alike and not any({segment_key(one), segment_key(other)} <= listed(at) for at in own | holding[other]):
            same[one] += same.pop(other)
    if groups := [group for group in same.values() if len(group) > 1]:
        moves = {segments[name]: mapped(segments[first]) for first, *others in groups for name in others}
        shown = "; ".join(" and ".join(map(repr, group)) for group in groups)
        count = len({0}.union(*(mask.values for mask in masks)))
        message = (
            f"These names are never in one mask, and are spelled alike or have the same place and size: {shown}. "
            f"If they mean one structure, pass --label-map {LabelMap({**mapped.pairs, **moves})}. "
            f"If they are classes, pass --classes {count}."
        )
        yield Finding("error", None, message, IMPLAUSIBLE)


def check_unused_synonyms(masks: Sequence[Drawn], segments: Mapping[str, int]) -> Iterator[Finding]:
    """Where the classes are given, a class under another spelling would count as background."""
    unused = [name for name, value in segments.items() if not value]
    pairs = [(own, name) for own in unused for name, value in segments.items() if value and _spelled_alike(own, name)]
    for own, name in pairs:
        for mask in (mask for mask in masks if segments[name] not in mask.facts.counts):
            if segment_key(own) in (listed := _listed_names(mask)) and segment_key(name) not in listed:
                message = f"It has no {name!r}, and its {own!r} would count as background. Rename that segment."
                yield Finding("error", mask.case.name, message, "synonym")


def _listed_names(mask: Drawn) -> set[str]:
    """A file that lists two names tells them apart, even if it leaves one empty."""
    label = mask.case.fields["label"]
    names: Collection[str] = structures(label)
    with suppress(Exception):  # The check names a damaged file.
        names = names or names_in_mask(Path(paths(label)[0])) or ()
    return set(map(segment_key, names))


def _sides(name: str) -> set[str]:
    return {_SIDES[word] for word in words(name) if word in _SIDES}


def _spelled_alike(one: str, other: str) -> bool:
    """`Lt Parotid` is `Parotid_L`, and `tumour` is `tumor`, but `GTVn` is not `GTVp`, nor `carotid` `parotid`."""
    first, second = (" ".join(sorted(word for word in words(name) if word not in _SIDES)) for name in (one, other))
    signs = {re.sub(r"\w", "", segment_key(name)) for name in (one, other)}
    starts = [[word.removeprefix("o")[:1] for word in name.split()] for name in (first, second)]  # As in oedema.
    is_alike = first == second or (starts[0] == starts[1] and len(first) > 4 and spelled_alike(first, second))
    return is_alike and len(signs) == 1 and _sides(one) == _sides(other)


def _named_alike(one: str, other: str) -> bool:
    """One may also add a letter or a number to the other, as `GTVp` and `GTV-1` do."""
    short, long = sorted(map(segment_key, (one, other)), key=len)
    is_added = short.isalpha() and len(short) > 2 and re.fullmatch(rf"{short}([a-z]|\d+)", long)
    return _spelled_alike(one, other) or bool(is_added and _sides(one) == _sides(other))


def _look_alike(pair: Sequence[tuple[int, Sequence[Drawn]]], cases: int) -> bool:
    """Rare classes miss each other by chance, and those of different body parts come with different others."""
    counts = [len(masks) for _, masks in pair]
    if sum(counts) < 4 or (2 * sum(counts) < cases and counts[0] * counts[1] < 3 * cases):
        return False
    first, second = (_usual_others(value, masks) for value, masks in pair)
    if 2 * len(first & second) < len(first | second):
        return False
    sizes = [[[np.log(mask.facts.counts[value])] for mask in masks] for value, masks in pair]
    places = [[own for mask in masks if (own := mask.facts.layout.centres.get(value))] for value, masks in pair]
    are_placed = all(places) and len({len(own) for each in places for own in each}) == 1
    return are_placed and _overlap(sizes, _LEAST_SPREAD) and _overlap(places, 0)


def _usual_others(value: int, masks: Sequence[Drawn]) -> set[int]:
    counts = Counter(other for mask in masks for other in mask.facts.counts.keys() - {0, value})
    return {other for other, count in counts.items() if 2 * count > len(masks)}


def _overlap(groups: Sequence[Sequence[Sequence[float]]], least_spread: float) -> bool:
    middles = [np.median(group, axis=0) for group in groups]
    strays = np.concatenate([np.subtract(group, middle) for group, middle in zip(groups, middles, strict=True)])
    spread = max(float(np.linalg.norm(strays, axis=1).mean()), least_spread)
    return bool(np.linalg.norm(middles[0] - middles[1]) <= _ALIKE * spread + 1e-6)
