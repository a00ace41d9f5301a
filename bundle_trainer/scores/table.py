"""A row of scores for each case, and their means per class and over all, with bootstrap intervals."""

import copy
import math
import warnings
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar, Self

import numpy as np

from bundle_trainer.scores.overlays import Gallery

RESAMPLES = 1000
Row = dict[str, Any]
# Each row of the argument says how often each case counts. Its row of the result has the value for each class, and
# last over all classes.
Metric = Callable[[np.ndarray], np.ndarray]
_WEIGHTS_AT_ONCE = 2**19


class ScoreTable(ABC):
    """`names` are the model's classes, and `total` is the number of rows to expect."""

    task: ClassVar[str]
    # What `case_scores` gives, as a column's title.
    case_metric: ClassVar[str]
    lower_is_better: ClassVar[bool] = False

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
        metrics = self.metrics(rows)
        with empty_means_allowed():
            means = {name: metric(np.ones((1, len(rows))))[0] for name, metric in metrics.items()}
            bounds = _bootstrap(metrics, rows, means) if intervals else {}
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
    def metrics(self, rows: Sequence[Row]) -> dict[str, Metric]: ...

    @abstractmethod
    def case_scores(self, rows: Sequence[Row]) -> list[float | None]:
        """Return one number for how well each case went."""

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


def patient_numbers(rows: Sequence[Row]) -> np.ndarray:
    numbers = np.zeros(len(rows), int)
    for number, places in enumerate(patients_in(rows)):
        numbers[places] = number
    return numbers


def batches_of(draws: int, cases: int) -> Iterator[int]:
    """Yield how many draws to score at once, so that the memory does not grow with their number."""
    size = max(1, _WEIGHTS_AT_ONCE // cases)
    return (min(size, draws - start) for start in range(0, draws, size))


def drawn_patients(rows: Sequence[Row], draws: int) -> Iterator[np.ndarray]:
    """Yield the weights of bootstrap samples of the patients."""
    patients, random = patient_numbers(rows), np.random.default_rng(0)
    count = patients.max() + 1
    for size in batches_of(draws, len(rows)):
        drawn = random.integers(count, size=(size, count)) + count * np.arange(size)[:, None]
        yield np.bincount(drawn.ravel(), minlength=size * count).reshape(size, count)[:, patients].astype(float)


def interval_of(estimate: np.ndarray, draws: np.ndarray, is_inflated: bool = False) -> np.ndarray:
    """Return the 95% percentile interval, widened where it would not hold the estimate.

    A sum of absolute errors `is_inflated` by chance, and every draw adds that once more. So its interval is turned
    round below the estimate, and only has the draws' spread above it.
    """
    low, middle, high = np.nanpercentile(draws, [2.5, 50, 97.5], axis=0)
    if is_inflated:
        low, high = np.maximum(0, np.minimum(low, 2 * estimate - high)), estimate + high - middle
    return np.stack([np.minimum(low, estimate), np.maximum(high, estimate)])


def _bootstrap(
    metrics: Mapping[str, Metric], rows: Sequence[Row], means: Mapping[str, np.ndarray]
) -> dict[str, np.ndarray]:
    if len(patients_in(rows)) < 2:
        return {}
    draws = [{name: metric(weights) for name, metric in metrics.items()} for weights in drawn_patients(rows, RESAMPLES)]
    return {
        name: interval_of(means[name], np.concatenate([draw[name] for draw in draws]), name == "calibration_error")
        for name in metrics
    }


def ratio(above: np.ndarray, below: np.ndarray) -> np.ndarray:
    """It is NaN where nothing is counted."""
    return np.divide(above, below, out=np.full(np.broadcast(above, below).shape, math.nan), where=below > 0)


def weighted_mean(weights: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return the mean of each column over the cases where it is not NaN."""
    known = ~np.isnan(values)
    return ratio(weights @ np.where(known, values, 0), weights @ known.astype(float))


def with_mean(of_classes: Metric) -> Metric:
    """Add the mean over the classes that have a value."""

    def metric(weights: np.ndarray) -> np.ndarray:
        values = of_classes(weights)
        return np.column_stack([values, np.nanmean(values, 1)])

    return metric


def _number(value: float) -> float | None:
    return float(value) if math.isfinite(value) else None


def _pair(ends: np.ndarray) -> list[float] | None:
    return ends.tolist() if np.isfinite(ends).all() else None
