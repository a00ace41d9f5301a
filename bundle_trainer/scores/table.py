"""A row of scores for each case, and their means per class and over all, with bootstrap intervals."""

import copy
import math
import warnings
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, ClassVar, Self

import numpy as np

from bundle_trainer.scores.overlays import Gallery

RESAMPLES = 1000
Row = dict[str, Any]
# For the cases at some positions: each metric's value for each class, and last over all classes.
Statistic = Callable[[np.ndarray], dict[str, np.ndarray]]


class ScoreTable(ABC):
    """`names` are the model's classes, and `total` is the number of rows to expect."""

    task: ClassVar[str]
    # What `case_score` gives, as a column's title.
    case_metric: ClassVar[str]

    def __init__(self, names: Sequence[str], total: int) -> None:
        self.names = list(names)
        self.rows: list[Row] = []
        self.gallery = Gallery(total)

    def absorb(self, other: Self) -> None:
        """Add the rows of another rank."""
        self.rows += other.rows
        self.gallery.absorb(other.gallery)

    def finished(self) -> "ScoreTable":
        """Return the table once no more cases will come."""
        return self

    def summary(self, intervals: bool) -> dict[str, Any]:
        """Return the table as a document. A value that does not apply is null."""
        rows = sorted(self.rows, key=lambda row: row["case"])
        statistic = self.statistic(rows)
        with empty_means_allowed():
            means = statistic(np.arange(len(rows)))
            bounds = _bootstrap(statistic, rows) if intervals else {}
        return {
            "task": self.task,
            "cases": rows,
            "mean": {metric: _number(values[-1]) for metric, values in means.items()},
            "interval": {metric: _pair(ends[:, -1]) for metric, ends in bounds.items()},
            "classes": {
                name: {
                    "cases": cases,
                    "mean": {metric: _number(values[place]) for metric, values in means.items()},
                    "interval": {metric: _pair(ends[:, place]) for metric, ends in bounds.items()},
                }
                for place, (name, cases) in enumerate(self._cases_by_class().items())
            },
        }

    def subgroups(self, column: str) -> dict[str, dict[str, Any]]:
        """Return the means for each value of one of the cases' own columns."""
        members = defaultdict(list)
        for row in self.rows:
            members[str(row.get("columns", {}).get(column, ""))].append(row)
        return {
            value: self.summary_of(rows, intervals=True) | {"cases": [row["case"] for row in rows]}
            for value, rows in sorted(members.items())
        }

    def summary_of(self, rows: list[Row], intervals: bool) -> dict[str, Any]:
        """Return the means of other rows than the table's own, without what a subclass adds to a summary."""
        other = copy.copy(self)
        other.rows = rows
        return ScoreTable.summary(other, intervals)

    @abstractmethod
    def statistic(self, rows: Sequence[Row]) -> Statistic: ...

    @abstractmethod
    def case_score(self, row: Row) -> float | None:
        """Return one number for how well a case went."""

    @abstractmethod
    def _cases_by_class(self) -> dict[str, int]:
        """Return each class that is scored, with the number of cases that it applies to."""


@contextmanager
def empty_means_allowed() -> Iterator[None]:
    """The mean of no values is NaN, as intended."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Mean of empty slice|All-NaN (slice|axis)", RuntimeWarning)
        yield


def by_class(rows: Sequence[Row], key: str, names: Collection[str]) -> np.ndarray:
    """Return a row's values by name, since another model's may stand in another order. What is missing is NaN."""
    return np.array([[row[key].get(name) for name in names] for row in rows], float)


def patients_in(rows: Sequence[Row]) -> list[list[int]]:
    """Return the positions of each patient's rows. Those are not independent, so they are drawn together."""
    members: dict[Any, list[int]] = {}
    for place, row in enumerate(rows):
        members.setdefault(row.get("group") or place, []).append(place)
    return list(members.values())


def _bootstrap(statistic: Statistic, rows: Sequence[Row]) -> dict[str, np.ndarray]:
    """Return 95% percentile intervals."""
    groups = patients_in(rows)
    if len(groups) < 2:
        return {}

    @lru_cache(RESAMPLES if len(groups) < 8 else 0)  # Among a few patients, the same draws come again and again.
    def scores(drawn: tuple[int, ...]) -> dict[str, np.ndarray]:
        return statistic(np.concatenate([groups[at] for at in drawn]))

    random = np.random.default_rng(0)
    draws = [scores(tuple(random.integers(len(groups), size=len(groups)).tolist())) for _ in range(RESAMPLES)]
    return {metric: np.nanpercentile([draw[metric] for draw in draws], [2.5, 97.5], axis=0) for metric in draws[0]}


def _number(value: float) -> float | None:
    return float(value) if math.isfinite(value) else None


def _pair(ends: np.ndarray) -> list[float] | None:
    return ends.tolist() if np.isfinite(ends).all() else None
