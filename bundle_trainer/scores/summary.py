"""Sum up the rows of a sheet: means per class and over all, with bootstrap intervals."""

import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from monai.metrics import compute_confusion_matrix_metric, compute_roc_auc

from bundle_trainer.scores.sheet import Sheet

RESAMPLES = 1000
MASK_METRICS = ("dice", "hd95", "surface_dice", "volume", "true_volume")
# For the cases at some positions: each metric's value for each class, and last over all classes.
Statistic = Callable[[np.ndarray], dict[str, np.ndarray]]


def summarise(sheet: Sheet, intervals: bool) -> dict[str, Any]:
    """Return the sheet as a document. A value that does not apply is null."""
    rows = sorted(sheet.rows, key=lambda row: row["case"])
    masks = "dice" in rows[0]
    names = list(rows[0]["dice" if masks else "probability"])
    statistic = _of_masks(rows) if masks else _of_classes(rows, names)
    with warnings.catch_warnings(action="ignore"):  # An empty mean is NaN, as intended.
        means = statistic(np.arange(len(rows)))
        bounds = _bootstrap(statistic, rows) if intervals else {}
    document: dict[str, Any] = {
        "task": "segmentation" if masks else "classification",
        "cases": rows,
        "mean": {metric: _number(values[-1]) for metric, values in means.items()},
        "interval": {metric: _pair(ends[:, -1]) for metric, ends in bounds.items()},
        "classes": {
            name: {
                "cases": sum(row["dice"][name] is not None if masks else row["truth"] == name for row in rows),
                "mean": {metric: _number(values[place]) for metric, values in means.items()},
                "interval": {metric: _pair(ends[:, place]) for metric, ends in bounds.items()},
            }
            for place, name in enumerate(names)
        },
    }
    if not masks:
        document["confusion"] = _confusion(*_numbered(rows, names), len(names)).tolist()
    return document


def _of_masks(rows: Sequence[dict[str, Any]]) -> Statistic:
    """As in MONAI, the overall mean is over cases, of each case's mean over the classes that apply to it."""
    tables = {
        metric: np.array([list(row[metric].values()) for row in rows], float)
        for metric in MASK_METRICS
        if metric in rows[0]
    }

    def statistic(chosen: np.ndarray) -> dict[str, np.ndarray]:
        return {
            metric: np.append(np.nanmean(table[chosen], 0), np.nanmean(np.nanmean(table[chosen], 1)))
            for metric, table in tables.items()
        }

    return statistic


def _numbered(rows: Sequence[dict[str, Any]], names: list[str]) -> tuple[np.ndarray, np.ndarray]:
    truth, predicted = (np.array([names.index(row[key]) for row in rows]) for key in ("truth", "predicted"))
    return truth, predicted


def _confusion(truth: np.ndarray, predicted: np.ndarray, count: int) -> np.ndarray:
    return np.bincount(truth * count + predicted, minlength=count * count).reshape(count, count)


def _of_classes(rows: Sequence[dict[str, Any]], names: list[str]) -> Statistic:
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
        return {
            "accuracy": np.append(hits / true, hits.sum() / len(chosen)),
            "f1": np.append(f1, np.nanmean(f1)),
            "auc": np.append(auc, np.nanmean(auc)),
        }

    return statistic


def _bootstrap(statistic: Statistic, rows: Sequence[dict[str, Any]]) -> dict[str, np.ndarray]:
    """Return 95% percentile intervals. The cases of one patient are not independent, so groups are drawn whole."""
    members: dict[Any, list[int]] = {}
    for place, row in enumerate(rows):
        members.setdefault(row.get("group") or place, []).append(place)
    groups = list(members.values())
    if len(groups) < 2:
        return {}
    random = np.random.default_rng(0)
    draws = [
        statistic(np.concatenate([groups[at] for at in random.integers(len(groups), size=len(groups))]))
        for _ in range(RESAMPLES)
    ]
    return {metric: np.nanpercentile([draw[metric] for draw in draws], [2.5, 97.5], axis=0) for metric in draws[0]}


def _number(value: float) -> float | None:
    return float(value) if math.isfinite(value) else None


def _pair(ends: np.ndarray) -> list[float] | None:
    return ends.tolist() if np.isfinite(ends).all() else None
