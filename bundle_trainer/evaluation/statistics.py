"""Tell whether two models differ on the same cases, with the patient as the unit of chance."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from bundle_trainer.scores.table import (
    Metric,
    Row,
    ScoreTable,
    batches_of,
    drawn_patients,
    empty_means_allowed,
    interval_of,
    patient_numbers,
)

_RESAMPLES, _LEAST_SWAPS = 1999, 4999
# The swaps for each test of a family, so that a corrected p can fall well below 0.05.
_SWAPS_FOR_EACH = 200
# So many swaps that reach the observed difference give its p to a twentieth, and the rest are spared.
_ENOUGH = 400


@dataclass(frozen=True)
class Difference:
    """The second model's score less the first's, with a 95% interval, and a p-value that nothing has corrected."""

    value: float
    interval: tuple[float, float] | None
    p: float


def differences(
    table: ScoreTable,
    first: Sequence[Row],
    second: Sequence[Row],
    families: Mapping[str, int],
    resamples: int = _RESAMPLES,
) -> dict[str, Difference]:
    """Both have a row for each case, in one order. A metric that either lacks is left out.

    `families` has, for each metric, the number of tests among which its p will be corrected. The interval comes from
    drawing patients, and the p-value from letting the two models change places on some.
    """
    one, other, both = (table.metrics(rows) for rows in (first, second, [*first, *second]))
    patients = patient_numbers(first)

    def change(name: str, weights: np.ndarray) -> np.ndarray:
        return np.asarray(other[name](weights)[:, -1] - one[name](weights)[:, -1])

    with empty_means_allowed():
        values = {name: change(name, np.ones((1, len(first))))[0] for name in families}
        values = {name: value for name, value in values.items() if math.isfinite(value)}
        if not patients.any():
            return {name: Difference(float(value), None, 1.0) for name, value in values.items()}
        draws = [{name: change(name, weights) for name in values} for weights in drawn_patients(first, resamples)]
        found = {}
        for name, value in values.items():
            low, high = interval_of(value, np.concatenate([draw[name] for draw in draws])).tolist()
            swaps = max(_LEAST_SWAPS, _SWAPS_FOR_EACH * families[name])
            found[name] = Difference(float(value), (low, high), _chance(both[name], patients, abs(value), swaps))
    return found


def _chance(metric: Metric, patients: np.ndarray, observed: float, swaps: int) -> float:
    """Return the share of swaps with as large a difference. Few patients are swapped in every possible way."""
    is_exact = patients.max() + 1 <= math.log2(swaps)
    reached = done = 0 if is_exact else 1
    for swapped in _swaps(patients, 2 ** int(patients.max() + 1) if is_exact else swaps, is_exact):
        weights = np.hstack([swapped, 1 - swapped])
        sizes = np.abs(metric(weights)[:, -1] - metric(1 - weights)[:, -1])
        reached, done = reached + int(np.sum(~(sizes < observed * (1 - 1e-9) - 1e-12))), done + len(sizes)
        if reached >= _ENOUGH and not is_exact:
            break
    return float(reached / done)


def _swaps(patients: np.ndarray, count: int, in_turn: bool) -> Iterator[np.ndarray]:
    random, start, width = np.random.default_rng(0), 0, patients.max() + 1
    for size in batches_of(count, max(2 * len(patients), 256)):
        if in_turn:
            swapped = np.arange(start, start := start + size)[:, None] >> np.arange(width) & 1
        else:
            swapped = random.integers(2, size=(size, width), dtype=np.uint8)
        yield swapped[:, patients].astype(float)


def holm(chances: Sequence[float]) -> list[float]:
    """Correct p-values for their number, so that 5% is the chance that any of them misleads."""
    order = np.argsort(chances)
    corrected = np.maximum.accumulate(np.take(chances, order) * np.arange(len(order), 0, -1)).clip(max=1)
    return [float(corrected[rank]) for rank in np.argsort(order)]
