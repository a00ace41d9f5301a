"""Tell whether two models differ on the same cases, with the patient as the unit of chance."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
from scipy import stats

from bundle_trainer.scores.table import Row, ScoreTable, empty_means_allowed, patients_in

_RESAMPLES = 4999


@dataclass(frozen=True)
class Difference:
    """The second model's score less the first's, with a 95% interval, and a p-value that nothing has corrected."""

    value: float
    interval: tuple[float, float] | None
    p: float


def differences(
    table: ScoreTable, first: Sequence[Row], second: Sequence[Row], metrics: Sequence[str], resamples: int = _RESAMPLES
) -> dict[str, Difference]:
    """Both have a row for each case, in one order. A metric that either lacks is left out.

    The interval comes from drawing patients, and the p-value from letting the two models change places on some.
    """
    statistic, patients = table.statistic([*first, *second]), patients_in(first)
    count = len(patients)
    places = [*map(np.array, patients), *(np.add(each, len(first)) for each in patients)]

    @cache  # Every metric gets the same draws.
    def scores(drawn: bytes) -> dict[str, float]:
        chosen = np.concatenate([places[at] for at in np.frombuffer(drawn, np.int32)])
        return {metric: values[-1] for metric, values in statistic(chosen).items()}

    def of(metric: str) -> Difference | None:
        def difference(one: np.ndarray, other: np.ndarray) -> float:
            before, after = (scores(np.sort(each).astype(np.int32).tobytes())[metric] for each in (one, other))
            return after - before

        sides = np.arange(count), np.arange(count) + count
        if not math.isfinite(value := difference(*sides)):
            return None
        if count < 2:
            return Difference(float(value), None, 1.0)
        common = {"vectorized": False, "n_resamples": resamples, "random_state": 0}
        drawn = stats.bootstrap(sides, difference, paired=True, method="percentile", **common).bootstrap_distribution
        low, high = np.nanpercentile(drawn, [2.5, 97.5])  # An AUC does not exist for a draw of one class.

        def size(one: np.ndarray, other: np.ndarray) -> float:
            return float(np.nan_to_num(abs(difference(one, other)), nan=math.inf))

        swapped = stats.permutation_test(sides, size, permutation_type="samples", alternative="greater", **common)
        return Difference(float(value), (float(low), float(high)), float(swapped.pvalue))

    with empty_means_allowed(), warnings.catch_warnings():
        warnings.simplefilter("ignore", stats.DegenerateDataWarning)  # Of SciPy's own interval, which is not used.
        return {metric: found for metric in metrics if (found := of(metric))}


def holm(chances: Sequence[float]) -> list[float]:
    """Correct p-values for their number, so that 5% is the chance that any of them misleads."""
    order = np.argsort(chances)
    corrected = np.maximum.accumulate(np.take(chances, order) * np.arange(len(order), 0, -1)).clip(max=1)
    return [float(corrected[rank]) for rank in np.argsort(order)]
