"""How well probabilities tell the cases that have something from those that do not."""

from typing import Any

import numpy as np
from scipy import sparse

from bundle_trainer.scores.table import ratio

_BINS, _MOST_POINTS = 10, 100


class Ranking:
    """The cases by their probability, from the highest down. Each row of `weights` says how often each case counts.

    A case whose `truth` is neither 1 nor 0 does not count.
    """

    def __init__(self, chances: np.ndarray, truth: np.ndarray) -> None:
        self.levels, places = np.unique(-chances, return_inverse=True)
        self._has, self._lacks = (
            sparse.csr_array(
                (np.equal(truth, value).astype(float), (places, np.arange(len(truth)))), (len(self.levels), len(truth))
            )
            for value in (1, 0)
        )
        self._once = np.ones((1, len(truth)))
        self.has_both = bool((truth == 1).any() and (truth == 0).any())

    def _counts(self, weights: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
        """Return the true and the false alarms that each level adds, with a column for each row of weights."""
        columns = np.ascontiguousarray((self._once if weights is None else weights).T)
        return self._has @ columns, self._lacks @ columns

    def roc(self) -> np.ndarray:
        """Return rows of the share of false alarms and the sensitivity."""
        return np.stack([np.append(0, each.cumsum() / each.sum()) for each in self._counts(None)[::-1]], 1)

    def auc(self, weights: np.ndarray | None = None) -> np.ndarray:
        hits, alarms = self._counts(weights)
        return ratio(np.einsum("ij,ij->j", alarms, hits.cumsum(0) - hits / 2), hits.sum(0) * alarms.sum(0))

    def average_precision(self, weights: np.ndarray | None = None) -> np.ndarray:
        hits, alarms = self._counts(weights)
        precision = hits.cumsum(0) / np.maximum((hits + alarms).cumsum(0), 1)
        return ratio(np.einsum("ij,ij->j", hits, precision), hits.sum(0) * (alarms.sum(0) > 0))

    def best_threshold(self) -> float:
        """Return the threshold with the greatest sum of sensitivity and specificity, midway between two cases."""
        if not self.has_both or len(self.levels) < 2:
            return 0.5
        false, true = self.roc()[1:-1].T
        best = int(np.argmax(true - false))
        return float(-self.levels[best : best + 2].mean())


def _reliability(chances: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """Return a row for each tenth of the scale that has cases: their mean probability and true share."""
    bins = _tenths(chances)
    return np.array([(chances[bins == at].mean(), truth[bins == at].mean()) for at in np.unique(bins)])


def _tenths(chances: np.ndarray) -> np.ndarray:
    return np.minimum((chances * _BINS).astype(int), _BINS - 1)


def calibration_error(chances: np.ndarray, truth: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return how far the probabilities lie from the true shares, in the mean over the cases whose truth is no NaN."""
    known = ~np.isnan(truth)
    gaps = np.eye(_BINS)[_tenths(chances)] * np.where(known, chances - truth, 0)[:, None]
    return ratio(np.abs(weights @ gaps).sum(1), weights @ known.astype(float))


def probability_plots(columns: dict[str, tuple[np.ndarray, np.ndarray]]) -> list[dict[str, Any]]:
    """Return the ROC curves and the calibration, given the probabilities and the truth of each class."""
    rankings = {name: Ranking(*pair) for name, pair in columns.items()}
    told = [name for name, ranking in rankings.items() if ranking.has_both]
    curves = {name: rankings[name].roc() for name in told}
    shares = {name: _reliability(*columns[name]) for name in told}
    plots = [
        plot("ROC", "1 - specificity", "Sensitivity", curves, joined=True),
        plot("Calibration", "Probability", "True share", shares, joined=True),
    ]
    return plots if told else []


def plot(title: str, x: str, y: str, series: dict[str, np.ndarray], joined: bool) -> dict[str, Any]:
    """Describe a plot whose axes share a scale. Of many points, an even sample is kept."""
    most = _MOST_POINTS if joined else 10 * _MOST_POINTS
    kept = {
        name: rows[np.unique(np.linspace(0, len(rows) - 1, most).round().astype(int))] for name, rows in series.items()
    }
    points = {name: [[float(f"{value:.5g}") for value in row] for row in rows] for name, rows in kept.items()}
    return {"title": title, "x": x, "y": y, "joined": joined, "series": points}
