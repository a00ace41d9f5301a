"""Score each of an image's findings by itself, over the cases of which it is known."""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import Any

import numpy as np

from bundle_trainer.scores.curves import Ranking, calibration_error, probability_plots
from bundle_trainer.scores.dice import mean_of
from bundle_trainer.scores.images import Image, ImageTable
from bundle_trainer.scores.table import Row, Statistic, by_class


class FindingTable(ImageTable):
    """A row's `truth` is null where it is unknown. Rows that come without thresholds get the best for all rows."""

    task = "findings"
    case_metric = "Probability of the true answers"

    def __init__(self, names: Sequence[str], total: int) -> None:
        super().__init__(names, total)
        self._thresholds: dict[str, Sequence[float]] = {}

    def add(
        self,
        case: str,
        image: Image,
        chances: Sequence[float],
        truth: Sequence[float],
        thresholds: Sequence[float] = (),
    ) -> None:
        known = {name: round(value) if value >= 0 else None for name, value in zip(self.names, truth, strict=True)}
        self.rows.append({"case": case, **self._row(chances, known, thresholds)})
        self._thresholds[case] = thresholds
        pairs = [(name, true, chances[at]) for at, (name, true) in enumerate(known.items()) if true is not None]
        if pairs:
            name, true, chance = max(pairs, key=lambda pair: abs(pair[1] - pair[2]))
            caption = f"{name} is {'present' if true else 'absent'}, at probability {chance:.3f}"
            self._offer(case, image, 1 - abs(true - chance), caption)

    def _row(self, chances: Sequence[float], truth: dict[str, int | None], thresholds: Sequence[float]) -> Row:
        decided = {name: int(own >= least) for name, own, least in zip(self.names, chances, thresholds, strict=False)}
        return {"truth": truth, "predicted": decided, "probability": dict(zip(self.names, chances, strict=True))}

    def _merged(self, rows: Sequence[Row]) -> Row:
        return self._row(self._mean_of(rows, "probability"), rows[0]["truth"], self._thresholds[rows[0]["case"]])

    def summary(self, intervals: bool) -> dict[str, Any]:
        """Folds each have their own thresholds, of which the mean is given."""
        thresholds = [fmean(each) for each in zip(*self._thresholds.values(), strict=False)]
        if not all(row["predicted"] for row in self.rows):
            thresholds = [Ranking(*pair).best_threshold() for pair in self._known().values()]
            for row in self.rows:
                row |= self._row(list(row["probability"].values()), row["truth"], thresholds)
                self._thresholds[row["case"]] = thresholds
        return super().summary(intervals) | {"thresholds": dict(zip(self.names, thresholds, strict=True))}

    def _known(self) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        chances, truth = (by_class(self.rows, key, self.names).T for key in ("probability", "truth"))
        columns = zip(self.names, chances, truth, strict=True)
        return {name: (own[true >= 0], true[true >= 0] == 1) for name, own, true in columns}

    def _plots(self) -> list[dict[str, Any]]:
        return probability_plots(self._known())

    def _cases_by_class(self) -> dict[str, int]:
        return {name: len(truth) for name, (_, truth) in self._known().items()}

    def case_score(self, row: Row) -> float | None:
        return mean_of(
            None if true is None else abs(1 - true - row["probability"][name]) for name, true in row["truth"].items()
        )

    def statistic(self, rows: Sequence[Row]) -> Statistic:
        tables = np.stack([by_class(rows, key, self.names) for key in ("probability", "predicted", "truth")])

        def statistic(chosen: np.ndarray) -> dict[str, np.ndarray]:
            columns = [_scores(*tables[:, chosen, place]) for place in range(len(self.names))]
            by_metric = {metric: [each[metric] for each in columns] for metric in columns[0]}
            return {metric: np.append(values, np.nanmean(values)) for metric, values in by_metric.items()}

        return statistic


def _scores(chances: np.ndarray, predicted: np.ndarray, truth: np.ndarray) -> dict[str, float]:
    known = truth >= 0
    chances, said, present = chances[known], predicted[known] == 1, truth[known] == 1
    ranking = Ranking(chances, present)
    return {
        "auc": ranking.auc(),
        "average_precision": ranking.average_precision(),
        "sensitivity": float(said[present].mean()) if present.any() else math.nan,
        "specificity": float(1 - said[~present].mean()) if not present.all() else math.nan,
        "calibration_error": calibration_error(chances, present),
    }
