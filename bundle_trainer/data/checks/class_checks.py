"""Judge whether the values of the masks can be classes, and whether all cases mean the same by them."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from statistics import median

import numpy as np

from bundle_trainer.data.annotators import by_two_annotators, two_annotators
from bundle_trainer.data.case import Case, Finding
from bundle_trainer.data.checks.case_checks import finding
from bundle_trainer.data.checks.facts import MaskFacts
from bundle_trainer.data.labels import LabelMap
from bundle_trainer.data.names import main_path, words
from bundle_trainer.wording import listed, plural

IMPLAUSIBLE = "implausible classes"
_STRAY_VOXELS = 8
_DARK, _WHITE = 32, 250
# It takes so many cases to tell what is usual.
_FEWEST_CASES = 8
MOST_PAIRED = 32
_SIDES = {"left", "right", "l", "r", "lt", "rt", "od", "os"}
_Centres = Mapping[int, Sequence[float]]


@dataclass(frozen=True)
class Drawn:
    """A case's mask. `counts` are after `--label-map` and without the ignored value."""

    case: Case
    facts: MaskFacts
    counts: Counter[int]

    @property
    def values(self) -> set[int]:
        return self.counts.keys() - {0}

    @property
    def image(self) -> str:
        return main_path(self.case.fields) or self.case.name


def check_plausible(masks: Sequence[Drawn], mapped: LabelMap) -> Iterator[Finding]:
    """For classes that nothing states, and that would be taken from the masks. Only the first doubt is told."""
    masks = [mask for mask in masks if mask.values]
    values = set[int]().union(*(mask.values for mask in masks))
    if not masks:
        return
    overrule = f"If they are classes, pass --classes {len(values) + 1}."
    if (
        doubt := _blended(masks, values, mapped)
        or _numbered(masks, values)
        or _two_scales(masks)
        or _inverted(masks, mapped)
    ):
        yield Finding("error", None, f"{doubt} {overrule}", IMPLAUSIBLE)
        return
    for mask, value in _strays(masks):
        message = f"the label has {plural(mask.counts[value], 'voxel')} of the value {value}, and no mask has many."
        remedy = f"If that is a slip, pass --label-map {value}=0. If it is a class, pass --classes {len(values) + 1}."
        yield finding(mask.case, IMPLAUSIBLE, f"{message} {remedy}", error=True)


def _blended(masks: Sequence[Drawn], values: set[int], mapped: LabelMap) -> str | None:
    edges = [{value for value in mask.facts.layout.edges if value not in mapped.pairs} & mask.values for mask in masks]
    blended = [mask for mask, own in zip(masks, edges, strict=True) if len(own) >= max(3, len(mask.values) / 2)]
    if max(values) >= _WHITE and len(values) > 1 and set[int]().union(*edges) == values - {max(values)}:
        blended = blended or [mask for mask, own in zip(masks, edges, strict=True) if own]
    if not blended:
        return None
    white = max(values)
    half = white // 2
    return (
        f"The masks hold {len(values) + 1} values, most of them only along edges, as in {blended[0].case.name}: "
        "resizing or compression has blended them. Export them with nearest-neighbour interpolation, or if there is "
        f"one class, threshold them with --label-map 1..{half}=0,{half + 1}..{white}={white}."
    )


def _numbered(masks: Sequence[Drawn], values: set[int]) -> str | None:
    """A class has its usual size or place. An object's number tells neither, or belongs to one case alone."""
    many = [mask for mask in masks if len(mask.facts.counts) > 2]
    if len(values) < 3 or len(masks) < 3 or sum(mask.facts.layout.compact for mask in many) < 0.7 * len(many):
        return None
    cases = Counter(value for mask in masks for value in mask.values)
    counts = Counter(len(mask.values) for mask in masks)
    are_own = len(values) >= _FEWEST_CASES and sum(count == 1 for count in cases.values()) > 0.8 * len(values)
    are_counted = sum(max(mask.values) <= 1.1 * len(mask.values) for mask in masks) >= 0.8 * len(masks)
    if not are_own:
        sizes = [{value: [np.log(mask.counts[value])] for value in mask.values} for mask in masks]
        places = [mask.facts.layout.centres for mask in masks]
        has_variety = len(values) >= 10 or (len(counts) >= 3 and max(counts.values()) < 0.6 * len(masks))
        if not (many and are_counted and has_variety) or _explained(sizes) > 0.5 or _explained(places) > 0.4:
            return None
    return (
        f"The masks hold {len(values):,} values that look like the numbers of objects, as in {masks[0].case.name}. "
        "To tell them apart, pass --task instances. "
        f"To learn all objects as one class, pass --label-map 1..{max(values)}=1."
    )


def _explained(cases: Sequence[Mapping[int, Sequence[float]]]) -> float:
    """Return the share of the variance within cases that the values account for, along the axis where it is least."""
    by_value: dict[int, list[np.ndarray]] = {}
    for case in (case for case in cases if len(case) > 1):
        middle = np.mean(list(case.values()), axis=0)
        for value, row in case.items():
            by_value.setdefault(value, []).append(row - middle)
    groups = [np.array(rows) for rows in by_value.values() if len(rows) > 1]
    if not groups:
        return 0
    within = np.sum([len(rows) * rows.var(0) for rows in groups], axis=0) / sum(len(rows) - 1 for rows in groups)
    total = np.concatenate(groups).var(0, ddof=1)
    spread = total > 0.1 * total.max()  # Organs that lie on a line tell nothing across it.
    return float((1 - within[spread] / total[spread]).min()) if total.max() > 1e-6 else 0


def _two_scales(masks: Sequence[Drawn]) -> str | None:
    """Some programs write a class as 1, and others as white."""
    white = next((mask for mask in masks if max(mask.values) >= _WHITE), None)
    if white is None:
        return None
    own = {value for mask in masks if max(white.values) in mask.values for value in mask.values}
    other = next(
        (mask for mask in masks if own.isdisjoint(mask.values) and not _DARK <= max(mask.values) < _WHITE), None
    )
    if other is None:
        return None
    return (
        f"{white.case.name} has the values {listed(white.values, {})} and {other.case.name} has "
        f"{listed(other.values, {})}, and no mask has both. If those mean the same, map them, as in --label-map "
        f"{max(white.values)}={max(other.values)}."
    )


def _surround(mask: Drawn, mapped: LabelMap) -> int | None:
    """Return the class around all else. A mask of one value throughout has none."""
    value = None if mask.facts.layout.surround is None else mapped(mask.facts.layout.surround)
    return value if len(mask.counts) > 1 and value in mask.counts else None


def _inverted(masks: Sequence[Drawn], mapped: LabelMap) -> str | None:
    ((value, count),) = Counter(_surround(mask, mapped) for mask in masks).most_common(1)
    if not value or count < 0.8 * len(masks):
        return None
    swap = f",0={value}" if any(0 in mask.counts for mask in masks) else ""
    return (
        f"The value {value} fills the border of {plural(count, 'mask')} of {len(masks):,}, as a background does, but "
        f"the background is 0. If {value} is the background, pass --label-map {value}=0{swap}. If it marks what was "
        f"not drawn, pass --ignore-label {value}."
    )


def _strays(masks: Sequence[Drawn]) -> Iterator[tuple[Drawn, int]]:
    """A landmark is as small, but is in most cases."""
    usual = median(max(mask.counts[value] for value in mask.values) for mask in masks)
    most, cases = Counter[int](), Counter(value for mask in masks for value in mask.values)
    for mask in masks:
        most |= mask.counts
    strays = {
        value
        for value, count in cases.items()
        if most[value] <= min(_STRAY_VOXELS, usual / 5) and 2 * count < len(masks)
    }
    return ((mask, value) for mask in masks for value in sorted(strays & mask.values))


def check_annotators(masks: Sequence[Drawn], segments: Mapping[str, int], mapped: LabelMap) -> Iterator[Finding]:
    """Find two classes that are one structure, by their names or because they agree in most cases."""
    values = {name: mapped(value) for name, value in segments.items() if mapped(value)}
    twice = Counter(pair for mask in masks for pair in mask.facts.drawn_twice if values.keys() >= set(pair))
    pairs = [
        pair
        for pair, count in twice.items()
        if 2 * count > sum(any(values[name] in mask.values for name in pair) for mask in masks)
    ]
    for pair in (*filter(None, [by_two_annotators(values)]), *pairs):
        if values[pair[0]] != values[pair[1]]:
            remedy = (
                f"Choose one with --labels, or drop the other with --label-map {segments[pair[1]]}=0. "
                f"If they are classes, pass --classes {len(set(values.values())) + 1}."
            )
            yield Finding("error", None, f"{two_annotators(pair)} {remedy}", IMPLAUSIBLE)
            return


def check_consistent(masks: Sequence[Drawn], mapped: LabelMap) -> Iterator[Finding]:
    """Find the few masks that contradict all others."""
    masks = [mask for mask in masks if mask.values]
    surrounds = [_surround(mask, mapped) for mask in masks]
    filled = [(mask, value) for mask, value in zip(masks, surrounds, strict=True) if value]
    # In patches of tissue, a class reaches the border to every degree.
    if filled and surrounds.count(0) >= 0.2 * len(masks) and surrounds.count(None) <= 0.1 * len(masks):
        for mask, value in filled:
            message = (
                f"the value {value} fills its label's border, where {plural(surrounds.count(0), 'other mask')} have"
            )
            yield finding(
                mask.case, "inverted", f"{message} the background. If it is inverted, save it again.", error=True
            )
    if len(masks) >= _FEWEST_CASES:
        yield from _swapped(masks, mapped)


def _swapped(masks: Sequence[Drawn], mapped: LabelMap) -> Iterator[Finding]:
    """Two classes lie the same way round in nearly all cases, and in the others have each other's place and size."""
    common = Counter(value for mask in masks for value in mask.facts.layout.centres if mapped(value) in mask.values)
    for one, other in combinations(sorted(value for value, _ in common.most_common(MOST_PAIRED)), 2):
        both = [mask for mask in masks if {one, other} <= mask.facts.layout.centres.keys()]
        centres = [mask.facts.layout.centres for mask in both]
        if mapped(one) == mapped(other) or len(both) < _FEWEST_CASES or len({len(own[one]) for own in centres}) > 1:
            continue
        offsets = np.array([np.subtract(own[one], own[other]) for own in centres])
        ratios = np.log([mask.facts.counts[one] / mask.facts.counts[other] for mask in both])
        is_ahead = offsets @ np.linalg.svd(offsets, full_matrices=False)[2][0] > 0
        most = is_ahead if is_ahead.mean() >= 0.5 else ~is_ahead
        usual, ratio = np.median(offsets[most], axis=0), np.median(ratios[most])
        alike, opposite = (
            np.linalg.norm(offsets - way, axis=1) < 0.6 * np.linalg.norm(usual) for way in (usual, -usual)
        )
        # A mirrored patient, or the other knee, keeps its sizes.
        has_own_sizes = (np.abs(ratios - ratio) < np.abs(ratios + ratio)) & (abs(ratio) > 0.3)
        # Where many lie the other way round, only their sizes tell a swap.
        if (alike | opposite).mean() < 0.95 or (alike.mean() < 0.7 and np.mean(has_own_sizes == alike) < 0.95):
            continue
        usual_sides = {body_side(mask.case) for mask, is_alike in zip(both, alike, strict=True) if is_alike}
        odd = (mask for mask, is_odd in zip(both, opposite & ~has_own_sizes, strict=True) if is_odd)
        odd = (mask for mask in odd if body_side(mask.case) in (*usual_sides, frozenset()))
        for mask in (mask for mask in odd if not _is_turned(mask.facts.layout.centres, centres, one, other)):
            message = f"in its label, {one} and {other} lie the other way round than in {alike.sum():,} other cases."
            remedy = "Check that they are not swapped. If it shows the other side, say left or right in its name."
            yield finding(mask.case, "swapped", f"{message} {remedy}", error=True)


def body_side(case: Case) -> frozenset[str]:
    """Return the words for a limb's or an eye's side, in a case's name and cells."""
    texts = (text.rsplit("/", 3)[-3:] for text in case.fields.values() if isinstance(text, str))
    return frozenset(word for parts in texts for part in parts for word in words(part)) & _SIDES


def _is_turned(own: _Centres, cases: Sequence[_Centres], one: int, other: int) -> bool:
    """A turn keeps the distances to a third class, where a swap exchanges them."""
    gain = 0.0
    for third in own.keys() - {one, other}:
        usual, found = (
            np.median(
                [[math.dist(case[value], case[third]) for value in (one, other)] for case in some if third in case],
                axis=0,
            )
            for some in (cases, [own])
        )
        gain += np.abs(found[::-1] - usual).sum() - np.abs(found - usual).sum()
    return bool(gain > 0)
