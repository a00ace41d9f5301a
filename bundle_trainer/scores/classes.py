"""Score the classes of whole images."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from bundle_trainer.scores.curves import Ranking, calibration_error, probability_plots
from bundle_trainer.scores.images import Image, ImageTable
from bundle_trainer.scores.table import Row, Statistic, by_class


class ClassTable(ImageTable):
    """`threshold` decides for the second of two classes, where that has the only output. Else the likeliest wins."""

    task = "classification"
    case_metric = "Probability of the true class"
    threshold: float | None = None

    def add(
        self, case: str, image: Image, probabilities: Sequence[float], truth: int, chosen: int | None = None
    ) -> None:
        self.rows.append({"case": case, **self._row(probabilities, self.names[truth], chosen)})
        self._offer(case, image, probabilities[truth])

    def _row(self, probabilities: Sequence[float], truth: str, chosen: int | None) -> Row:
        predicted = self.names[int(np.argmax(probabilities)) if chosen is None else chosen]
        return {
            "truth": truth,
            "predicted": predicted,
            "probability": dict(zip(self.names, probabilities, strict=True)),
        }

    def _merged(self, rows: Sequence[Row]) -> Row:
        chances = self._mean_of(rows, "probability")
        return self._row(
            chances, rows[0]["truth"], None if self.threshold is None else int(chances[1] >= self.threshold)
        )

    def summary(self, intervals: bool) -> dict[str, Any]:
        confusion = _confusion(*_numbered(self.rows, self.names), len(self.names))
        return super().summary(intervals) | {"confusion": confusion.tolist()}

    def _plots(self) -> list[dict[str, Any]]:
        """Of two classes, the first's curves would only mirror the second's."""
        truth, chances = _numbered(self.rows, self.names)[0], by_class(self.rows, "probability", self.names)
        shown = list(enumerate(self.names))[1 if len(self.names) == 2 else 0 :]
        return probability_plots({name: (chances[:, place], truth == place) for place, name in shown})

    def case_score(self, row: Row) -> float | None:
        return float(row["probability"][row["truth"]])

    def statistic(self, rows: Sequence[Row]) -> Statistic:
        return _of_classes(rows, self.names)

    def _cases_by_class(self) -> dict[str, int]:
        return {name: sum(row["truth"] == name for row in self.rows) for name in self.names}


def _numbered(rows: Sequence[Row], names: list[str]) -> tuple[np.ndarray, np.ndarray]:
    truth, predicted = (np.array([names.index(row[key]) for row in rows]) for key in ("truth", "predicted"))
    return truth, predicted


def _confusion(truth: np.ndarray, predicted: np.ndarray, count: int) -> np.ndarray:
    return np.bincount(truth * count + predicted, minlength=count * count).reshape(count, count)


def _of_classes(rows: Sequence[Row], names: list[str]) -> Statistic:
    """A class's accuracy is the share of its cases that were recognised. The others are means over the classes."""
    (truth, predicted), chances = _numbered(rows, names), by_class(rows, "probability", names)

    def statistic(chosen: np.ndarray) -> dict[str, np.ndarray]:
        matrix = _confusion(truth[chosen], predicted[chosen], len(names))
        hits, true, said = matrix.diagonal(), matrix.sum(1), matrix.sum(0)
        each_against_rest = [(chances[chosen, place], truth[chosen] == place) for place in range(len(names))]
        each_class = {
            "f1": np.divide(2 * hits, true + said, out=np.full(len(names), math.nan), where=true + said > 0),
            "auc": [Ranking(*pair).auc() for pair in each_against_rest],
            "calibration_error": [calibration_error(*pair) for pair in each_against_rest],
        }
        recognised = np.divide(hits, true, out=np.full(len(names), math.nan), where=true > 0)
        means = {metric: np.append(values, np.nanmean(values)) for metric, values in each_class.items()}
        return {"accuracy": np.append(recognised, hits.sum() / len(chosen)), **means}

    return statistic
