"""Show scores case by case: ranked, as a distribution, and as predicted against true sizes."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from bundle_trainer.report import charts
from bundle_trainer.report.tables import Cell, Table, many_objects, metric_title, number, shown_units
from bundle_trainer.tasks import table_of_scores, task_of_scores
from bundle_trainer.wording import first_few, plural

Row = dict[str, Any]
_WORST, _MOST_ROWS = 3, 1000
# Beyond so many classes, a case has only its mean.
_MOST_CLASSES = 8


@dataclass(frozen=True)
class Ranking:
    """The rows that have a score, each with that score, from the worst to the best."""

    title: str
    rows: list[tuple[Row, float]]


def ranking(scores: dict[str, Any]) -> Ranking:
    if not (task_of_scores(scores).known and scores["cases"]):
        return Ranking("", [])
    table = table_of_scores(scores)
    pairs = zip(scores["cases"], table.case_scores(scores["cases"]), strict=True)
    rows = [(row, value) for row, value in pairs if value is not None and math.isfinite(value)]
    return Ranking(table.case_metric, sorted(rows, key=lambda pair: pair[1], reverse=table.lower_is_better))


def worst_cases(scores: dict[str, Any]) -> Iterator[str]:
    ranked = ranking(scores)
    if len(ranked.rows) > 1:
        worst = ", ".join(f"{row['case']} ({number(value)})" for row, value in ranked.rows[:_WORST])
        yield f"Worst by {ranked.title if ranked.title.istitle() else ranked.title.lower()}: {worst}."
    if flagged := list(scores.get("flags", ())):
        yield f"Flagged as doubtful, {plural(len(flagged), 'case')}: {first_few(flagged, _WORST)}."


def case_table(scores: dict[str, Any]) -> Table:
    """Return a header and a row for each case, the worst first."""
    ranked = ranking(scores)
    if not ranked.rows:
        return []
    (metric, names), many = _by_class(scores), many_objects(scores)

    def cells(row: Row, value: float) -> dict[str, str]:
        own = {ranked.title: number(value)}
        own |= {f"{name} {metric_title(metric)}": number(row[metric].get(name)) for name in names if len(names) > 1}
        if "true_objects" in row and many:
            counts = {kind: [row[f"{kind}_objects"].get(name) for name in many] for kind in ("true", "missed", "false")}
            own |= {
                f"{kind.capitalize()} objects": "n/a" if set(each) == {None} else f"{sum(filter(None, each)):,}"
                for kind, each in counts.items()
            }
        if isinstance(row.get("truth"), str):
            own |= {"True": row["truth"], "Predicted": row["predicted"]}
        elif "truth" in row and len(row["truth"]) <= _MOST_CLASSES / 2:
            for name, true in row["truth"].items():
                own |= {f"True {name}": _value(true), f"Predicted {name}": _value(row["predicted"][name])}
        return own

    rows = [(row["case"], cells(row, value)) for row, value in ranked.rows[:_MOST_ROWS]]
    return [[Cell("Case"), *map(Cell, rows[0][1])], *([Cell(case), *map(Cell, own.values())] for case, own in rows)]


def distribution(scores: dict[str, Any]) -> dict[str, Any] | None:
    ranked = ranking(scores)
    if len(ranked.rows) < 2:
        return None
    metric, names = _by_class(scores)
    series = {
        name: {row["case"]: value for row, _ in ranked.rows if (value := row[metric].get(name)) is not None}
        for name in names
    }
    series = {name: own for name, own in series.items() if own}
    return charts.box_plot(ranked.title, series or {"All": {row["case"]: value for row, value in ranked.rows}})


def sizes(scores: dict[str, Any]) -> list[dict[str, Any]]:
    """Return a plot for each class. If there are too many, those with the lowest Dice have one."""
    if "true_volume" not in scores["mean"]:
        return []
    (unit, factor), classes, plots = shown_units(scores)["volume"], scores["classes"], {}
    for name in classes:
        pairs = ((row["true_volume"].get(name), row["volume"].get(name)) for row in scores["cases"])
        if len(points := sorted((x * factor, y * factor) for x, y in pairs if None not in (x, y))) > 1 and any(
            map(any, points)
        ):
            axes = {"x": f"True ({unit})", "y": f"Predicted ({unit})"}
            plots[name] = {
                "title": f"Size of {name}",
                **axes,
                "series": {name: charts.thinned(points)},
                "joined": False,
            }
    shown = sorted(plots, key=lambda name: classes[name]["mean"]["dice"] or 0)[: charts.MOST_CHARTS]
    return [plot for name, plot in plots.items() if name in shown]


def froc(scores: dict[str, Any]) -> list[dict[str, Any]]:
    curves = {name: own["froc"] for name, own in many_objects(scores).items() if own["froc"]}
    series = {name: [(0, 0), *((at["false_objects"], at["sensitivity"]) for at in own)] for name, own in curves.items()}
    axes = {"x": "False objects per case", "y": "Sensitivity"}
    return [{"title": "FROC", **axes, "series": series, "joined": True, "own_x": True}] if series else []


def _by_class(scores: dict[str, Any]) -> tuple[str, list[str]]:
    """Return the main metric, and the classes for which each case shows it."""
    metric, names = task_of_scores(scores).main_metric, list(scores["classes"])
    return metric, names if metric in scores["cases"][0] and len(names) <= _MOST_CLASSES else []


def _value(value: float | None) -> str:
    return str(value) if isinstance(value, int) else number(value)
