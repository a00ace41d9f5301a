"""Find the axes along which a mirrored scan would teach something false."""

import re
from collections.abc import Iterator, Mapping
from itertools import combinations
from statistics import median

import numpy as np

from bundle_trainer.autoconfig.cohort import ClassExtent, Cohort
from bundle_trainer.data.channels.clues import tokens

# Two classes may be each other's mirror image if their volumes differ by less than this factor.
_ALIKE = 3
# A class keeps to a side if, in this share of the cases, it lies this far from the middle.
_MOSTLY, _ASIDE = 0.8, 0.08
_SIDE = re.compile(r"left|right|l|r|lt|rt")


def unmirrorable(cohort: Cohort) -> dict[int, str]:
    """Return each axis that must not be mirrored, with the first reason against it."""
    reasons: dict[int, str] = {}
    for axis, reason in _objections(cohort):
        reasons.setdefault(axis, reason)
    return reasons


def _objections(cohort: Cohort) -> Iterator[tuple[int, str]]:
    seen = {name: cases for name, cases in zip(cohort.names, cohort.sightings, strict=False) if cases}
    for (name, cases), (other, other_cases) in combinations(seen.items(), 2):
        for axis in _axes_between(cases, other_cases, cohort.rank):
            yield axis, f"it would swap the places of {name} and {other}, which are of like size"
    for name, cases in seen.items():
        places = np.array([one.place for one in cases.values()])
        for axis in _one_sided(places, _ASIDE, _MOSTLY):
            yield axis, f"{name} is unilateral, and may have an unlabelled contralateral counterpart"
    for name in cohort.names:
        if any(map(_SIDE.fullmatch, tokens(name))):
            for side_axis in [0] if cohort.is_oriented else range(cohort.rank):
                yield side_axis, f"{name} is named after a side"


def _axes_between(cases: Mapping[str, ClassExtent], others: Mapping[str, ClassExtent], rank: int) -> list[int]:
    """Return the axes that set two classes of about one size apart, the same way round in most cases."""
    volumes = sorted(median(one.volume for one in each.values()) for each in (cases, others))
    if volumes[1] > _ALIKE * volumes[0]:
        return []
    offsets = np.array([np.subtract(cases[name].centre, others[name].centre) for name in cases if name in others])
    if not len(offsets):  # As with scans of either knee. Nothing tells along which axis they differ.
        return list(range(rank))
    along = offsets / np.maximum(np.linalg.norm(offsets, axis=1, keepdims=True), 1e-9)
    return _one_sided(along, 0.4, 0.5)


def _one_sided(rows: np.ndarray, distance: float, share: float) -> list[int]:
    """Return the columns in which this share of the rows lies at least so far to one and the same side of 0."""
    return np.flatnonzero(np.maximum((rows > distance).mean(0), (rows < -distance).mean(0)) >= share).tolist()
