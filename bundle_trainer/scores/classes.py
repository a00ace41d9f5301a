"""Score the classes of whole images, with MONAI's metrics."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from monai.metrics import compute_confusion_matrix_metric, compute_roc_auc

from bundle_trainer.scores.overlays import Slice, plane_of
from bundle_trainer.scores.table import Row, ScoreTable, Statistic


class ClassTable(ScoreTable):
    task = "classification"

    def add(
        self, case: str, image: torch.Tensor, probabilities: Sequence[float], truth: int, chosen: int | None = None
    ) -> None:
        """Unless a threshold has `chosen` a class, the likeliest is predicted."""
        predicted = self.names[int(np.argmax(probabilities)) if chosen is None else chosen]
        chances = dict(zip(self.names, probabilities, strict=True))
        self.rows.append({"case": case, "truth": self.names[truth], "predicted": predicted, "probability": chances})
        place = image.shape[-1] // 2
        self.gallery.offer(case, probabilities[truth], lambda: Slice(plane_of(image[0], place, flip=False)))

    def summary(self, intervals: bool) -> dict[str, Any]:
        confusion = _confusion(*_numbered(self.rows, self.names), len(self.names))
        return super().summary(intervals) | {"confusion": confusion.tolist()}

    def _statistic(self, rows: Sequence[Row]) -> Statistic:
        return _of_classes(rows, self.names)

    def _cases_by_class(self) -> dict[str, int]:
        return {name: sum(row["truth"] == name for row in self.rows) for name in self.names}


def _numbered(rows: Sequence[Row], names: list[str]) -> tuple[np.ndarray, np.ndarray]:
    truth, predicted = (np.array([names.index(row[key]) for row in rows]) for key in ("truth", "predicted"))
    return truth, predicted


def _confusion(truth: np.ndarray, predicted: np.ndarray, count: int) -> np.ndarray:
    return np.bincount(truth * count + predicted, minlength=count * count).reshape(count, count)


def _of_classes(rows: Sequence[Row], names: list[str]) -> Statistic:
    """A class's accuracy is the share of its cases that were recognised. F1 and AUC are macro averages."""
    truth, predicted = _numbered(rows, names)
    chances = torch.tensor([list(row["probability"].values()) for row in rows])

    def statistic(chosen: np.ndarray) -> dict[str, np.ndarray]:
        matrix = _confusion(truth[chosen], predicted[chosen], len(names))
        hits, true, said = matrix.diagonal(), matrix.sum(1), matrix.sum(0)
        counts = np.stack([hits, said - hits, len(chosen) - said - true + hits, true - hits], -1)
        f1 = compute_confusion_matrix_metric("f1 score", torch.tensor(counts).double()).numpy()
        auc = [
            compute_roc_auc(chances[chosen, place], torch.tensor(truth[chosen] == place).float())
            if 0 < true[place] < len(chosen)
            else math.nan
            for place in range(len(names))
        ]
        recognised = np.divide(hits, true, out=np.full(len(names), math.nan), where=true > 0)
        return {
            "accuracy": np.append(recognised, hits.sum() / len(chosen)),
            "f1": np.append(f1, np.nanmean(f1)),
            "auc": np.append(auc, np.nanmean(auc)),
        }

    return statistic
