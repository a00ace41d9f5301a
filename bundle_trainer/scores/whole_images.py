"""Score the classes, findings or measurements of whole images."""

import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from statistics import fmean
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from bundle_trainer.scores.curves import Ranking, calibration_error, plot, probability_plots
from bundle_trainer.scores.dice import mean_of
from bundle_trainer.scores.overlays import Slice, plane_of
from bundle_trainer.scores.table import Metric, Row, ScoreTable, by_class, patients_in, ratio, weighted_mean, with_mean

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

    def case_scores(self, rows: Sequence[Row]) -> list[float | None]:
        return [float(row["probability"][row["truth"]]) for row in rows]

    def metrics(self, rows: Sequence[Row]) -> dict[str, Metric]:
        """A class's accuracy is the share of its cases that were recognised. The others are means over the classes."""
        true, said = (np.eye(len(self.names))[each] for each in _numbered(rows, self.names))
        hits = true * said
        recognised = np.column_stack([np.where(true, hits, math.nan), hits.sum(1)])
        ranked = _of_probabilities(by_class(rows, "probability", self.names), true)
        return {
            "accuracy": partial(weighted_mean, values=recognised),
            "f1": with_mean(lambda weights: ratio(weights @ (2 * hits), weights @ (true + said))),
            "auc": ranked["auc"],
            "calibration_error": ranked["calibration_error"],
        }

    def _cases_by_class(self) -> dict[str, int]:
        return {name: sum(row["truth"] == name for row in self.rows) for name in self.names}


def _numbered(rows: Sequence[Row], names: list[str]) -> tuple[np.ndarray, np.ndarray]:
    truth, predicted = (np.array([names.index(row[key]) for row in rows]) for key in ("truth", "predicted"))
    return truth, predicted


def _confusion(truth: np.ndarray, predicted: np.ndarray, count: int) -> np.ndarray:
    return np.bincount(truth * count + predicted, minlength=count * count).reshape(count, count)


def _of_probabilities(chances: np.ndarray, truth: np.ndarray) -> dict[str, Metric]:
    """Each column is held against the rest."""
    columns = list(zip(chances.T, truth.T, strict=True))
    rankings = [Ranking(*pair) for pair in columns]

    def of_each(scores: Sequence[Metric]) -> Metric:
        return with_mean(lambda weights: np.column_stack([score(weights) for score in scores]))

    return {
        "auc": of_each([ranking.auc for ranking in rankings]),
        "average_precision": of_each([ranking.average_precision for ranking in rankings]),
        "calibration_error": of_each([partial(calibration_error, *pair) for pair in columns]),
    }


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
        varied = {"thresholds_vary": True} if len(set(map(tuple, self._thresholds.values()))) > 1 else {}
        return super().summary(intervals) | {"thresholds": dict(zip(self.names, thresholds, strict=True))} | varied

    def _known(self) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        chances, truth = (by_class(self.rows, key, self.names).T for key in ("probability", "truth"))
        columns = zip(self.names, chances, truth, strict=True)
        return {name: (own[true >= 0], true[true >= 0] == 1) for name, own, true in columns}

    def _plots(self) -> list[dict[str, Any]]:
        return probability_plots(self._known())

    def _cases_by_class(self) -> dict[str, int]:
        return {name: len(truth) for name, (_, truth) in self._known().items()}

    def case_scores(self, rows: Sequence[Row]) -> list[float | None]:
        return [
            mean_of(
                None if true is None else abs(1 - true - row["probability"][name])
                for name, true in row["truth"].items()
            )
            for row in rows
        ]

    def metrics(self, rows: Sequence[Row]) -> dict[str, Metric]:
        chances, said, truth = (by_class(rows, key, self.names) for key in ("probability", "predicted", "truth"))
        ranked = _of_probabilities(chances, truth)
        return {
            "auc": ranked["auc"],
            "average_precision": ranked["average_precision"],
            "sensitivity": with_mean(partial(weighted_mean, values=np.where(truth == 1, said, math.nan))),
            "specificity": with_mean(partial(weighted_mean, values=np.where(truth == 0, 1 - said, math.nan))),
            "calibration_error": ranked["calibration_error"],
        }


class MeasurementTable(ImageTable):
    """An error is the prediction less the truth, so a bias above zero says that predictions are too high."""

    task = "measurement"
    case_metric = "Absolute error"
    lower_is_better = True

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

    def case_scores(self, rows: Sequence[Row]) -> list[float | None]:
        errors = np.abs(by_class(rows, "error", self.names))
        spread = by_class(rows, "truth", self.names).std(0) if len(self.names) > 1 else np.ones(1)
        return list(ratio((errors[:, spread > 0] / spread[spread > 0]).sum(1), (spread > 0).sum()))

    def metrics(self, rows: Sequence[Row]) -> dict[str, Metric]:
        """Of several measurements, `scaled_mae` counts each in units of the standard deviation of its true values."""
        errors, truths = (by_class(rows, key, self.names) for key in ("error", "truth"))
        centred = truths - truths.mean(0)

        def explained(weights: np.ndarray) -> np.ndarray:
            variance = weighted_mean(weights, centred**2) - weighted_mean(weights, centred) ** 2
            return 1 - ratio(weighted_mean(weights, errors**2), variance * (variance > 1e-12 * (truths**2).mean(0)))

        spread = truths.std(0) * (np.ptp(truths, axis=0) > 0)
        scaled = (
            {"scaled_mae": partial(weighted_mean, values=ratio(np.abs(errors), spread))} if len(self.names) > 1 else {}
        )
        metrics: dict[str, Metric] = {
            **scaled,
            "mae": partial(weighted_mean, values=np.abs(errors)),
            "rmse": lambda weights: weighted_mean(weights, errors**2) ** 0.5,
            "bias": partial(weighted_mean, values=errors),
            "r2": explained,
        }
        return {name: with_mean(metric) for name, metric in metrics.items()}
