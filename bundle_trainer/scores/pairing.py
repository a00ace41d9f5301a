"""Give several sets of masks a score in the same cases, so that their means can be compared."""

import copy
import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from bundle_trainer.scores.table import Row

# Of the scores that a class lacks where it is in neither mask.
_PERFECT = {"dice": 1.0, "hd95": 0.0, "surface_dice": 1.0, "object_f1": 1.0, "pq": 1.0, "count_error": 0.0}


def paired(sides: Sequence[Sequence[Row]], credits_empty: bool = True) -> list[list[Row]]:
    """Each side has a row for each case, in one order. A score that only some sides have is left out for all.

    But with `credits_empty`, a side scores perfectly where it rightly lacks a class that another side predicts.
    """
    result = [copy.deepcopy(list(rows)) for rows in sides]
    if not all("true_volume" in rows[0] for rows in sides):
        return result
    for (one, ours), (other, theirs) in itertools.permutations(zip(sides, result, strict=True), 2):
        for (name, twin), at, metric in itertools.product(_same_classes(one, other), range(len(one)), _PERFECT):
            if one[at][metric][name] is None and other[at][metric][twin] is not None:
                if credits_empty and one[at]["true_volume"][name] == 0:
                    ours[at][metric][name] = _PERFECT[metric]
                else:
                    theirs[at][metric][twin] = None
    return result


def _same_classes(one: Sequence[Row], other: Sequence[Row]) -> Iterator[tuple[str, str]]:
    """Where two sides name a class differently, its true volumes tell."""
    ours, theirs = (
        {name: [row["true_volume"][name] or 0 for row in rows] for name in rows[0]["true_volume"]}
        for rows in (one, other)
    )
    for name, volumes in ours.items():
        alike = (twin for twin, own in theirs.items() if np.allclose(volumes, own, rtol=1e-6, atol=0))
        if twin := name if name in theirs and np.allclose(volumes, theirs[name], atol=0) else next(alike, None):
            yield name, twin
