"""How well probabilities tell the cases that have something from those that do not."""

import math
from typing import Any

import numpy as np

_BINS, _MOST_POINTS = 10, 100


class Ranking:
    """The true and the false alarms at each distinct probability, from the highest down."""

    def __init__(self, chances: np.ndarray, truth: np.ndarray) -> None:
        self.levels, places = np.unique(-chances, return_inverse=True)
        self.hits = np.cumsum(np.bincount(places, truth, len(self.levels)))
        self.alarms = np.cumsum(np.bincount(places, ~truth, len(self.levels)))
        self.has_both = bool(truth.any() and not truth.all())

    def roc(self) -> np.ndarray:
        """Return rows of the share of false alarms and the sensitivity."""
        return np.stack([np.append(0, each / each[-1]) for each in (self.alarms, self.hits)], 1)

    def auc(self) -> float:
        if not self.has_both:
            return math.nan
        false, true = self.roc().T
        return float(np.diff(false) @ (true[1:] + true[:-1]) / 2)

    def average_precision(self) -> float:
        if not self.has_both:
            return math.nan
        return float(np.diff(self.hits, prepend=0) @ (self.hits / (self.hits + self.alarms)) / self.hits[-1])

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


def calibration_error(chances: np.ndarray, truth: np.ndarray) -> float:
    """Return how far the probabilities lie from the true shares, in the mean over cases."""
    if not len(chances):
        return math.nan
    return float(np.abs(np.bincount(_tenths(chances), chances - truth)).sum() / len(chances))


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
