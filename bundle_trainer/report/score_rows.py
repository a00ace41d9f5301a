"""Lay out scores per class, for the terminal and the page alike."""

from dataclasses import dataclass
from typing import Any

_TITLES = {"hd95": "HD95", "f1": "F1", "auc": "AUC", "surface_dice": "Surface Dice"}
# A mean of these over different structures says nothing.
_SIZES = ("volume", "true_volume")


@dataclass(frozen=True)
class Cell:
    text: str
    detail: str = ""


def number(value: float | None, digits: int = 3) -> str:
    if value is None:
        return "n/a"
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.{1 if abs(value) >= 10 else digits}f}"


def class_table(scores: dict[str, Any], before: dict[str, Any] | None = None) -> list[list[Cell]]:
    """Return a header, a row for each class and one for all. `before` adds the starting weights' first metric."""
    units = scores.get("units", {})
    metrics = [metric for metric in scores["mean"] if metric != "loss"]
    header = [Cell("Class"), Cell("Cases")]
    header += [Cell(f"{_title(metrics[0])} before")] if before else []
    header += [Cell(_title(metric) + (f" ({units[metric]})" if metric in units else "")) for metric in metrics]

    def row(name: str, cases: int, own: dict[str, Any], earlier: dict[str, Any] | None) -> list[Cell]:
        cells = [Cell(name), Cell(f"{cases:,}")]
        if before:
            cells.append(Cell(number(earlier["mean"].get(metrics[0]) if earlier else None)))
        for metric in metrics:
            is_mean_of_sizes = own is scores and metric in _SIZES
            cells.append(Cell("") if is_mean_of_sizes else _score(own, metric, digits=2 if metric in units else 3))
        return cells

    rows = [
        row(name, own["cases"], own, before and before["classes"].get(name)) for name, own in scores["classes"].items()
    ]
    if len(rows) > 1:
        rows.append(row("All", len(scores["cases"]), scores, before))
    return [header, *rows]


def _score(scores: dict[str, Any], metric: str, digits: int) -> Cell:
    mean, interval = number(scores["mean"][metric], digits), scores["interval"].get(metric)
    if not interval or metric in _SIZES:
        return Cell(mean)
    return Cell(mean, f"({number(interval[0], digits)} to {number(interval[1], digits)})")


def _title(metric: str) -> str:
    return _TITLES.get(metric, metric.replace("_", " ").capitalize())
