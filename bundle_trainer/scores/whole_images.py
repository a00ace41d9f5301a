"""Score the classes, findings or measurements of whole images."""

import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from statistics import fmean
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from bundle_trainer.scores.curves import Ranking, calibration_error, plot, probability_plots
from bundle_trainer.scores.dice import mean_of
from bundle_trainer.scores.overlays import Slice, plane_of
from bundle_trainer.scores.table import Row, ScoreTable, Statistic, by_class, patients_in

if TYPE_CHECKING:
    import torch

# Few cases are shown, so an image may be left to be read when it is wanted.
Image: TypeAlias = "torch.Tensor | Callable[[], torch.Tensor]"


class ImageTable(ScoreTable):
    """Each row has the `truth` of its case."""

    def summary(self, intervals: bool) -> dict[str, Any]:
        document = super().summary(intervals) | {"plots": self._plots()}
        patients = [[self.rows[place] for place in places] for places in patients_in(self.rows)]
        alike = [rows for rows in patients if all(row["truth"] == rows[0]["truth"] for row in rows)]
        if len(patients) == len(self.rows) or not alike:
            return document
        merged = [{"case": rows[0].get("group") or rows[0]["case"], **self._merged(rows)} for rows in alike]
        by_patient = self.summary_of(merged, intervals) | {"with_mixed_truth": len(patients) - len(alike)}
        return document | {"by_patient": by_patient}

    @abstractmethod
    def _plots(self) -> list[dict[str, Any]]: ...

    @abstractmethod
    def _merged(self, rows: Sequence[Row]) -> Row:
        """Return what the mean prediction for one patient's cases comes to."""

    def _mean_of(self, rows: Sequence[Row], key: str) -> list[float]:
        return [fmean(row[key][name] for row in rows) for name in self.names]

    def _offer(self, case: str, image: Image, score: float, caption: str = "") -> None:
        """Of a volume, the middle slice is shown."""

        def cut() -> Slice:
            voxels = image() if callable(image) else image
            return Slice(plane_of(voxels[0], voxels.shape[-1] // 2, flip=False))

        self.gallery.offer(case, score, cut, caption)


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


class FindingTable(ImageTable):
    """A row's `truth` is null where it is unknown. Rows that come without thresholds get the best for all rows."""

    task = "findings"
    case_metric = "Probability of the true labels"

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
