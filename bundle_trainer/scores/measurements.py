"""Score measurements, in the units of their columns."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from bundle_trainer.scores.curves import plot
from bundle_trainer.scores.dice import mean_of
from bundle_trainer.scores.images import Image, ImageTable
from bundle_trainer.scores.table import Row, Statistic, by_class


class MeasurementTable(ImageTable):
    """An error is the prediction less the truth, so a bias above zero says that predictions are too high."""

    task = "measurement"
    case_metric = "Absolute error"

    def add(self, case: str, image: Image, predicted: Sequence[float], truth: Sequence[float]) -> None:
        row = self._row(predicted, dict(zip(self.names, truth, strict=True)))
        self.rows.append({"case": case, **row})
        told = (f"{name} {row['truth'][name]:.4g}, taken for {row['predicted'][name]:.4g}" for name in self.names)
        self._offer(case, image, -sum(map(abs, row["error"].values())), "; ".join(told))

    def _row(self, predicted: Sequence[float], truth: dict[str, float]) -> Row:
        named = dict(zip(self.names, predicted, strict=True))
        return {"truth": truth, "predicted": named, "error": {name: named[name] - truth[name] for name in named}}

    def _merged(self, rows: Sequence[Row]) -> Row:
        return self._row(self._mean_of(rows, "predicted"), rows[0]["truth"])

    def _plots(self) -> list[dict[str, Any]]:
        points = {name: [(row["truth"][name], row["predicted"][name]) for row in self.rows] for name in self.names}
        return [plot(name, "True", "Predicted", {name: np.array(each)}, joined=False) for name, each in points.items()]

    def _cases_by_class(self) -> dict[str, int]:
        return dict.fromkeys(self.names, len(self.rows))

    def case_score(self, row: Row) -> float | None:
        return mean_of(map(abs, row["error"].values()))

    def statistic(self, rows: Sequence[Row]) -> Statistic:
        errors, truths = (by_class(rows, key, self.names) for key in ("error", "truth"))

        def statistic(chosen: np.ndarray) -> dict[str, np.ndarray]:
            error, truth = errors[chosen], truths[chosen]
            squared, varies = (error**2).mean(0), np.ptp(truth, axis=0) > 0
            unexplained = np.divide(squared, truth.var(0), out=np.full_like(squared, math.nan), where=varies)
            scores = {"mae": np.abs(error).mean(0), "rmse": squared**0.5, "bias": error.mean(0), "r2": 1 - unexplained}
            return {metric: np.append(values, np.nanmean(values)) for metric, values in scores.items()}

        return statistic
