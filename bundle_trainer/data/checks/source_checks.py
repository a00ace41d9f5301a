"""Judge whether the masks of all sites and sources mean the same by each value."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from bundle_trainer.data.case import Finding
from bundle_trainer.data.checks.class_checks import MOST_PAIRED, Drawn, body_side
from bundle_trainer.data.labels import LabelMap
from bundle_trainer.data.names import paths, plain, structures, words
from bundle_trainer.data.unlabelled import count_patients
from bundle_trainer.settings import Settings

FEWEST_PATIENTS = 3
_KIND = "numbering"
_SOURCE = re.compile(r"(site|cent(er|re)|hospital|institution|cohort|source|dataset|collection|annotator)(id|name)?")
_ORGAN = re.compile(
    r"(liver|spleen|kidney|pancreas|lung|heart|brain|prostate|bladder|gallbladder|stomach|colon|rectum|aorta|thyroid"
    r"|trachea|hippocampus|femur|tibia|mandible|parotid|uterus|duodenum|adrenal)s?"
)
# In units of the spread within a source: below the first, two classes are alike, and above the second they differ.
_ALIKE, _UNLIKE = 2.5, 5


@dataclass(frozen=True)
class _Usual:
    """Each class's median centre and logarithmic size, from the mean of a mask's classes, and how far they stray."""

    places: np.ndarray
    sizes: np.ndarray
    place_spread: float
    size_spread: float


def by_source(masks: Sequence[Drawn], settings: Settings) -> dict[tuple[str, str], list[Drawn]]:
    """Sort the masks by each way to tell where a case is from: `--data`, folders, how its name starts, or a column."""
    sources = defaultdict(list)
    for mask in masks:
        case, path = mask.case, Path(mask.image)
        found = {(str(len(folder.parts)), str(folder)) for folder in path.parents[:4]}
        found |= {("the list", str(case.origin).partition(" row ")[0].partition(",")[0])} if case.origin else set()
        found |= {("the names that start with", start[0])} if (start := re.match(r"[^\W\d_]+", case.name)) else set()
        found |= {("--data", str(each)) for each in (*settings.data, *settings.val_data) if path.is_relative_to(each)}
        found |= {(key, str(cell)) for key, cell in case.fields.items() if _SOURCE.fullmatch(plain(key)) and cell}
        for key in found:
            sources[key].append(mask)
    return dict(sources)


def source_name(kind: str, source: str) -> str:
    return source if kind.isdecimal() else f"{kind} {source}"


def check_numbering(masks: Sequence[Drawn], settings: Settings) -> Iterator[Finding]:
    """Find a value that stands for one structure in some masks, and for another in others."""
    masks, mapped = [mask for mask in masks if mask.values], LabelMap(settings.label_map)
    if doubt := _named_otherwise(masks) or next(_placed_otherwise(masks, mapped, settings), None):
        count = len({0}.union(*(mask.values for mask in masks)))
        remedy = f"Give each structure one value in all masks. If they have that, pass --classes {count}."
        yield Finding("error", None, f"{doubt} {remedy}", _KIND)


def _named_otherwise(masks: Sequence[Drawn]) -> str | None:
    """A mask of one value may name its organ. One that the image names too may only say where a lesion is."""
    first: dict[int, tuple[str, str]] = {}
    for mask in (mask for mask in masks if len(mask.values) == 1 and not structures(mask.case.fields.get("label"))):
        own = [word for file in paths(mask.case.fields.get("label")) for word in words(file)]
        named = (_ORGAN.fullmatch(word) for word in Counter(own) - Counter(words(mask.image)))
        if len(organs := {found[1] for found in named if found}) == 1:
            (organ,), (value,) = organs, mask.values
            usual, case = first.setdefault(value, (organ, mask.case.name))
            if organ != usual:
                return f"By the masks' names, {value} is {usual} in {case} but {organ} in {mask.case.name}."
    return None


def _placed_otherwise(masks: Sequence[Drawn], mapped: LabelMap, settings: Settings) -> Iterator[str]:
    """Compare each source with the largest of its kind."""
    largest: dict[str, tuple[str, list[Drawn]]] = {}
    sources = by_source([mask for mask in masks if len(mask.facts.layout.centres) > 1], settings)
    for (kind, source), own in sorted(sources.items(), key=lambda item: (-len(item[1]), item[0])):
        if count_patients([mask.case for mask in own]) < FEWEST_PATIENTS:
            continue
        first, others = largest.setdefault(kind, (source, own))
        sides = [{side for mask in each for side in body_side(mask.case)} for each in (own, others)]
        if source != first and sides[0] == sides[1] and (moved := _moved_value(own, others, mapped)):
            yield (
                f"In the {len(own):,} masks of {source_name(kind, source)}, the value {moved[0]} has the place and "
                f"the size that {moved[1]} has in those of {source_name(kind, first)}."
            )
        around = {(inner, outer) for outer, inner in _usually_nested(others)}
        for inner, outer in sorted(_usually_nested(own) & around):
            if mapped(inner) != mapped(outer) and mapped(inner) and mapped(outer):
                yield (
                    f"In the {len(own):,} masks of {source_name(kind, source)}, the value {inner} lies within {outer}, "
                    f"but around it in those of {source_name(kind, first)}."
                )


def _usually_nested(masks: Sequence[Drawn]) -> set[tuple[int, int]]:
    """A ring and its core have one centre, and may have one size."""
    counts = Counter(pair for mask in masks for pair in mask.facts.layout.nested)
    return {pair for pair, count in counts.items() if count >= 0.6 * len(masks)}


def _moved_value(own: Sequence[Drawn], others: Sequence[Drawn], mapped: LabelMap) -> tuple[int, int] | None:
    """The classes must fit well in another order, and badly in theirs. A mirrored or rotated scan keeps its sizes."""
    from scipy.optimize import linear_sum_assignment

    values = sorted(_usual_values(own, mapped) & _usual_values(others, mapped))[:MOST_PAIRED]
    one, other = _usual(own, values), _usual(others, values)
    if not (one and other) or one.places.shape != other.places.shape:
        return None
    places = np.linalg.norm(one.places[:, None] - other.places, axis=2) / max(one.place_spread, other.place_spread)
    sizes = np.abs(one.sizes[:, None] - other.sizes)
    costs = np.hypot(places, sizes / max(one.size_spread, other.size_spread))
    pairs = [(at, to) for at, to in zip(*linear_sum_assignment(costs), strict=True) if at != to]
    if not all(costs[at, to] < _ALIKE and sizes[at, to] < sizes[at, at] + 0.2 for at, to in pairs):
        return None
    moved = ((values[at], values[to]) for at, to in pairs if costs[at, at] > _UNLIKE)
    return next(((old, new) for old, new in moved if mapped(old) != mapped(new)), None)


def _usual_values(masks: Sequence[Drawn], mapped: LabelMap) -> set[int]:
    counts = Counter(value for mask in masks for value in mask.facts.layout.centres if mapped(value) in mask.values)
    return {value for value, count in counts.items() if count >= 0.6 * len(masks)}


def _usual(masks: Sequence[Drawn], values: Sequence[int]) -> _Usual | None:
    whole = [mask.facts for mask in masks if mask.facts.layout.centres.keys() >= set(values)]
    if (
        len(values) < 2
        or len(whole) < FEWEST_PATIENTS
        or len({len(each.layout.centres[values[0]]) for each in whole}) > 1
    ):
        return None
    places = np.array([[each.layout.centres[value] for value in values] for each in whole])
    sizes = np.log([[each.counts[value] for value in values] for each in whole])
    places, sizes = places - places.mean(1, keepdims=True), sizes - sizes.mean(1, keepdims=True)
    place, size = np.median(places, axis=0), np.median(sizes, axis=0)
    # Classes that enclose each other have one centre, so a spread is never below a hundredth of a picture's side.
    spread = max(np.median(np.linalg.norm(places - place, axis=2)), np.linalg.norm(place, axis=1).mean() / 5, 0.01)
    return _Usual(place, size, float(spread), max(float(np.median(np.abs(sizes - size))), 0.2))
