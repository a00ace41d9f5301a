"""Place a run's curves and plots in the coordinates of a small SVG."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import quantiles
from typing import Any, TypeVar

from bundle_trainer.runs.record import Record

WIDTH, HEIGHT = 420, 210
LEFT, RIGHT, TOP, BOTTOM = 44, 406, 14, 180
_NOT_CURVES = ("epoch", "seconds", "lr", "train_loss")
MOST_CHARTS = 6
# A plot whose axes share a scale: its side, and its margin to the left and below.
SIDE, MARGIN = 250, 58
_MOST_SERIES = 8
# Of a group's runs, this many get a colour and a name, and this many are drawn at all.
MOST_NAMED, _MOST_DRAWN = 7, 50
# A box plot: where its rows begin, and the height of each.
ROW_LEFT, ROW_HEIGHT = 110, 34
_MOST_DOTS = 300
Item = TypeVar("Item")


@dataclass(frozen=True)
class Point:
    x: float
    y: float
    epoch: int
    value: float


@dataclass(frozen=True)
class Curve:
    name: str
    points: list[Point]
    best: Point | None


@dataclass(frozen=True)
class Chart:
    """The ticks are pairs of a coordinate and its label."""

    title: str
    curves: list[Curve]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    before: Point | None


History = tuple[Sequence[dict[str, Any]], Record]


def curves(rows: Sequence[dict[str, Any]], record: Record) -> list[Chart]:
    """Return the key metric, the loss, and then the bundle's other metrics."""
    return overlaid({"": (rows, record)})


def overlaid(runs: Mapping[str, History]) -> list[Chart]:
    """Return the same charts, with a curve in each for every run. One that has nothing to show there has no points.

    A value that was measured only once gets no chart.
    """
    runs = dict(list(runs.items())[:_MOST_DRAWN])
    keys = [record.best.metric for _, record in runs.values() if record.best]
    others = [name for rows, _ in runs.values() for row in rows for name in row if name not in _NOT_CURVES]
    charts = []
    for metric in dict.fromkeys([*keys, "train_loss", *others]):
        series = {name: _series(metric, *history) for name, history in runs.items()}
        bests = {name: best.epoch for name, (_, own) in runs.items() if (best := own.best) and best.metric == metric}
        if any(len(each) > 1 for each in series.values()):
            charts.append(_chart(metric, series, bests))
    return charts[:MOST_CHARTS]


def _series(metric: str, rows: Sequence[dict[str, Any]], record: Record) -> dict[int, float]:
    series = {row["epoch"]: row[metric] for row in rows if isinstance(row.get(metric), int | float)}
    is_key = record.best is not None and metric == record.best.metric
    return {0: record.before} | series if series and is_key and record.before is not None else series


def _chart(title: str, series: Mapping[str, dict[int, float]], bests: Mapping[str, int]) -> Chart:
    values = [value for each in series.values() for value in each.values()]
    levels, last = _ticks(min(values), max(values)), max(epoch for each in series.values() for epoch in each)

    def x(epoch: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * epoch / last, 1)

    def y(value: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * (value - levels[0]) / (levels[-1] - levels[0]), 1)

    placed = {
        name: {epoch: Point(x(epoch), y(value), epoch, value) for epoch, value in each.items()}
        for name, each in series.items()
    }
    epochs = [tick for tick in _ticks(0, max(last, 4)) if tick <= last and tick == int(tick)]
    return Chart(
        title,
        [Curve(name, list(points.values()), points.get(bests.get(name, -1))) for name, points in placed.items()],
        [(x(tick), f"{tick:g}") for tick in epochs],
        [(y(level), f"{level:.4g}") for level in levels],
        next(iter(placed.values())).get(0) if len(placed) == 1 else None,
    )


def square_plot(plot: dict[str, Any]) -> dict[str, Any]:
    """Return a plot of the scores with its `ticks`, and its points counted from the top left of its square.

    Its axes share a scale, unless it has its `own_x`.
    """
    series = dict(list(plot["series"].items())[:_MOST_SERIES])
    values = [value for points in series.values() for point in points for value in point]
    levels = _ticks(0, 1) if plot["joined"] else _ticks(min(values), max(values))

    across = _ticks(0, max(values[::2]) or 1) if plot.get("own_x") else levels

    def along(value: float, scale: list[float]) -> float:
        return round(SIDE * (value - scale[0]) / (scale[-1] - scale[0]), 1)

    placed = {
        name: [(along(x, across), round(SIDE - along(y, levels), 1)) for x, y in points]
        for name, points in series.items()
    }
    x_ticks, ticks = ([(along(level, scale), f"{level:.4g}") for level in scale] for scale in (across, levels))
    return plot | {"series": placed, "ticks": ticks, "x_ticks": x_ticks}


def box_plot(title: str, series: Mapping[str, Mapping[str, float]]) -> dict[str, Any]:
    """Return a row for each series of values by case, with its quartiles and a dot for each case."""
    values = [value for each in series.values() for value in each.values()]
    levels = _ticks(min(values), max(values))

    def x(value: float) -> float:
        return round(ROW_LEFT + (RIGHT - ROW_LEFT) * (value - levels[0]) / (levels[-1] - levels[0]), 1)

    rows = {}
    for name, own in series.items():
        ranked = sorted(own.items(), key=lambda item: item[1])
        quartiles = quantiles(own.values(), method="inclusive") if len(own) > 1 else [*own.values()] * 3
        # Dots are scattered across their row by the golden ratio, so that equal values do not hide each other.
        dots = [(x(value), round(at * 0.618 % 1, 2), case, value) for at, (case, value) in enumerate(thinned(ranked))]
        rows[name] = {"box": list(map(x, quartiles)), "quartiles": quartiles, "dots": dots}
    return {"title": title, "rows": rows, "ticks": [(x(level), f"{level:.4g}") for level in levels]}


def thinned(items: Sequence[Item]) -> Sequence[Item]:
    """Return as many as are worth drawing, evenly spaced from the first to the last."""
    if len(items) <= _MOST_DOTS:
        return items
    return [items[round(at * (len(items) - 1) / (_MOST_DOTS - 1))] for at in range(_MOST_DOTS)]


def _ticks(low: float, high: float) -> list[float]:
    """Return about five round numbers that span the range."""
    if high - low <= 1e-9 * abs(high):
        low, high = low - 0.05 * (abs(low) or 1), high + 0.05 * (abs(high) or 1)
    power = 10 ** math.floor(math.log10((high - low) / 5))
    step = next(factor * power for factor in (1, 2, 5, 10, 20) if factor * power * 5 >= high - low)
    return [round(count * step, 12) for count in range(math.floor(low / step), math.ceil(high / step) + 1)]
