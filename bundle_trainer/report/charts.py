"""Place a run's curves and plots in the coordinates of a small SVG."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from bundle_trainer.runs.record import Record

WIDTH, HEIGHT = 420, 210
LEFT, RIGHT, TOP, BOTTOM = 44, 406, 14, 180
_NOT_CURVES = ("epoch", "seconds", "lr", "train_loss")
MOST_CHARTS = 6
# A plot whose axes share a scale: its side, and its margin to the left and below.
SIDE, MARGIN = 250, 58
_MOST_SERIES = 8


@dataclass(frozen=True)
class Point:
    x: float
    y: float
    epoch: int
    value: float


@dataclass(frozen=True)
class Chart:
    """The ticks are pairs of a coordinate and its label."""

    title: str
    points: list[Point]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    best: Point | None
    before: Point | None


def curves(rows: Sequence[dict[str, Any]], record: Record) -> list[Chart]:
    """Return the key metric, the loss, and then the bundle's other metrics."""
    best = record.best
    others = [name for row in rows for name in row if name not in _NOT_CURVES]
    charts = []
    for name in dict.fromkeys([*([best.metric] if best else []), "train_loss", *others]):
        series = {row["epoch"]: row[name] for row in rows if isinstance(row.get(name), int | float)}
        is_key = best is not None and name == best.metric
        if series:
            start = {0: record.before} if is_key and record.before is not None else {}
            charts.append(_chart(name, start | series, best.epoch if best and is_key else None))
    return charts[:MOST_CHARTS]


def _chart(title: str, series: dict[int, float], best: int | None) -> Chart:
    levels = _ticks(min(series.values()), max(series.values()))
    last = max(series)

    def x(epoch: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * epoch / last, 1)

    def y(value: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * (value - levels[0]) / (levels[-1] - levels[0]), 1)

    points = {epoch: Point(x(epoch), y(value), epoch, value) for epoch, value in series.items()}
    epochs = [tick for tick in _ticks(0, max(last, 4)) if tick <= last and tick == int(tick)]
    return Chart(
        title,
        list(points.values()),
        [(x(tick), f"{tick:g}") for tick in epochs],
        [(y(level), f"{level:.4g}") for level in levels],
        None if best is None else points.get(best),
        points.get(0),
    )


def square_plot(plot: dict[str, Any]) -> dict[str, Any]:
    """Return a plot of the scores with its `ticks`, and its points counted from the top left of its square."""
    series = dict(list(plot["series"].items())[:_MOST_SERIES])
    values = [value for points in series.values() for point in points for value in point]
    levels = _ticks(0, 1) if plot["joined"] else _ticks(min(values), max(values))

    def along(value: float) -> float:
        return round(SIDE * (value - levels[0]) / (levels[-1] - levels[0]), 1)

    placed = {name: [(along(x), round(SIDE - along(y), 1)) for x, y in points] for name, points in series.items()}
    return plot | {"series": placed, "ticks": [(along(level), f"{level:.4g}") for level in levels]}


def _ticks(low: float, high: float) -> list[float]:
    """Return about five round numbers that span the range."""
    if high - low <= 1e-9 * abs(high):
        low, high = low - 0.05 * (abs(low) or 1), high + 0.05 * (abs(high) or 1)
    power = 10 ** math.floor(math.log10((high - low) / 5))
    step = next(factor * power for factor in (1, 2, 5, 10, 20) if factor * power * 5 >= high - low)
    return [round(count * step, 12) for count in range(math.floor(low / step), math.ceil(high / step) + 1)]
