"""Divide cases by a seed: groups stay together, classes stay in proportion, and listing order plays no part."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

from bundle_trainer.data.case import Case
from bundle_trainer.errors import InputError
from bundle_trainer.wording import plural

Cases = tuple[Case, ...]


class TooFewCases(InputError):
    """There are not enough cases or groups for two sides."""


def hold_out(cases: Sequence[Case], share: float, seed: int) -> tuple[Cases, Cases]:
    """Return the training and validation cases, with about `share` in validation and neither side empty."""
    groups = _interleaved(cases, seed)
    if len(groups) < 2:
        remedy = "Add cases, or give --val-data or --val-split 0."
        remedy += " If they are of several patients, choose those with --group-by." if len(cases) > 1 else ""
        raise TooFewCases(f"{_count(cases, groups)} cannot be split. {remedy}")
    sizes = list(accumulate(len(group) for group in groups[:-1]))
    cut = 1 + min(range(len(sizes)), key=lambda place: abs(sizes[place] - share * len(cases)))
    return _flat(groups[cut:]), _flat(groups[:cut])


def take_fold(cases: Sequence[Case], fold: int, folds: int, seed: int) -> tuple[Cases, Cases]:
    """Return the sides of one fold. Over all folds, each case is validated once."""
    strata = _strata(cases, seed)
    if sum(map(len, strata)) < folds:
        count = _count(cases, [group for stratum in strata for group in stratum])
        raise InputError(f"{count} cannot fill {folds} folds. Lower --folds, or add cases.")
    totals = [0] * folds
    train: list[Cases] = []
    val: list[Cases] = []
    for stratum in strata:
        shares = [0] * folds
        for group in sorted(stratum, key=len, reverse=True):
            emptiest = min(zip(shares, totals, range(folds), strict=True))[2]
            shares[emptiest] += len(group)
            totals[emptiest] += len(group)
            (val if emptiest == fold else train).append(group)
    return _flat(train), _flat(val)


def sample(cases: Sequence[Case], count: int, seed: int) -> Cases:
    """Return at most `count` cases, from as many classes as possible."""
    alone = [replace(case, group=None) for case in cases]
    chosen = {group[0].name for group in _interleaved(alone, seed)[:count]}
    return tuple(case for case in cases if case.name in chosen)


def _stratum(case: Case) -> str:
    """Return a classification case's class. A mask or a measurement is no class."""
    label = None if case.is_measured else case.fields.get("label")
    if isinstance(label, list) and all(isinstance(item, int | float) and item in (-1, 0, 1) for item in label):
        return str([int(item == 1) for item in label])
    if isinstance(label, int) or (isinstance(label, float) and label.is_integer()):
        return str(int(label))
    return label if isinstance(label, str) and not label.startswith("/") else ""


def _strata(cases: Sequence[Case], seed: int) -> list[list[Cases]]:
    """Return the shuffled groups of each class. A group counts for the class of most of its cases."""
    groups = defaultdict(list)
    for case in sorted(cases, key=lambda case: case.name):
        groups[f"case {case.name}" if case.group is None else f"group {case.group}"].append(case)
    strata = defaultdict(list)
    # A hash shuffles alike on every version of Python and NumPy.
    for key in sorted(groups, key=lambda key: hashlib.sha256(f"{seed} {key!a}".encode()).digest()):
        strata[Counter(map(_stratum, groups[key])).most_common(1)[0][0]].append(tuple(groups[key]))
    return list(strata.values())


def _interleaved(cases: Sequence[Case], seed: int) -> list[Cases]:
    """Order groups so that any leading part has the classes in proportion, and both ends have every class."""
    places = [
        (_position(rank, len(stratum)), group) for stratum in _strata(cases, seed) for rank, group in enumerate(stratum)
    ]
    return [group for _, group in sorted(places, key=lambda pair: pair[0])]


def _position(rank: int, count: int) -> float:
    """Spread a class's groups from 0 to 1. An only group goes last, so that it trains."""
    if rank == count - 1:
        return 1.0
    return 0.0 if rank == 0 else (rank + 0.5) / count


def _flat(groups: Sequence[Cases]) -> Cases:
    return tuple(sorted((case for group in groups for case in group), key=lambda case: case.name))


def _count(cases: Sequence[Case], groups: Sequence[Cases]) -> str:
    count = plural(len(cases), "case")
    return count if len(groups) == len(cases) else f"{count} in {plural(len(groups), 'group')}"
