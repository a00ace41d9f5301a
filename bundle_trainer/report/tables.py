"""Lay out scores per class, and the runs of a cross-validation or a sweep, for the terminal and the page alike."""

import textwrap
from dataclasses import dataclass
from typing import Any

from bundle_trainer.runs import Run
from bundle_trainer.runs.folds import CrossValidation
from bundle_trainer.runs.sweep import Sweep
from bundle_trainer.settings.varying import SEED, spelled
from bundle_trainer.tasks import task_of_scores
from bundle_trainer.wording import duration, plural

_TITLES = {
    "hd95": "HD95",
    "f1": "F1",
    "auc": "AUC",
    "surface_dice": "Surface Dice",
    "mae": "MAE",
    "scaled_mae": "Scaled MAE",
    "rmse": "RMSE",
    "r2": "R²",
    "object_f1": "Object F1",
    "pq": "PQ",
}
# A mean of these over different structures says nothing.
_SIZES = ("volume", "true_volume")
_BY_OBJECT = ("object_f1", "pq", "count_error", "missed_objects", "false_objects")
# For a stored unit: the one for a microscope, how many of those it has, and the size below which to use that.
_MICRO_UNITS = {"ml": ("µm³", 1e12, 1e-4), "mm²": ("µm²", 1e6, 0.25)}
# The space between two columns on a terminal.
_GAP = 3


@dataclass(frozen=True)
class Cell:
    text: str
    detail: str = ""

    def __str__(self) -> str:
        return f"{self.text} {self.detail}".strip()


# A header, and then the rows.
Table = list[list[Cell]]


def number(value: float | None, digits: int = 3) -> str:
    if value is None:
        return "n/a"
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.{1 if abs(value) >= 10 else digits}f}"


def shown_units(scores: dict[str, Any]) -> dict[str, tuple[str, float]]:
    """Return the unit in which to show each metric that has one, and the factor from the stored values to that."""
    units = scores.get("units", {})
    if micro := _MICRO_UNITS.get(units.get("volume")):
        unit, factor, limit = micro
        largest = max((own["mean"]["true_volume"] or 0 for own in scores["classes"].values()), default=0)
        if 0 < largest < limit:
            return {"hd95": ("µm", 1000), "volume": (unit, factor), "true_volume": (unit, factor)}
    return {metric: (unit, 1) for metric, unit in units.items()}


def _metric_groups(scores: dict[str, Any]) -> list[list[str]]:
    """The scores by object have a table of their own. That with the first metric comes first."""
    groups: dict[bool, list[str]] = {}
    for metric in [metric for metric in scores["mean"] if metric != "loss"] or ["loss"]:
        groups.setdefault(metric in _BY_OBJECT and "object_f1" in scores["mean"], []).append(metric)
    return list(groups.values())


def class_table(
    scores: dict[str, Any],
    before: dict[str, Any] | None = None,
    counted: str = "Cases",
    group: int = 0,
    units: dict[str, tuple[str, float]] | None = None,
) -> Table:
    """Return a header, a row for each class and one for all. `before` adds the starting weights' first metric."""
    units, metrics = units or shown_units(scores), _metric_groups(scores)[group]
    header = [Cell(task_of_scores(scores).row_title), Cell(counted)]
    header += [Cell(f"{metric_title(metrics[0])} before")] if before else []
    header += [Cell(metric_title(metric) + (f" ({units[metric][0]})" if metric in units else "")) for metric in metrics]

    def row(name: str, cases: int, own: dict[str, Any], earlier: dict[str, Any] | None) -> list[Cell]:
        scored, measured = _counts(scores, None if own is scores else name) or (cases, cases)
        cells = [Cell(name), Cell(f"{scored:,} of {measured:,}" if scored < measured else f"{scored:,}")]
        if before:
            cells.append(Cell(number(earlier["mean"].get(metrics[0]) if earlier else None)))
        for metric in metrics:
            is_mean_of_sizes = own is scores and metric in _SIZES
            digits, factor = (2, units[metric][1]) if metric in units else (3, 1)
            cells.append(Cell("") if is_mean_of_sizes else _score(own, metric, digits, factor))
        return cells

    rows = [
        row(name, own["cases"], own, before and before["classes"].get(name)) for name, own in scores["classes"].items()
    ]
    if len(rows) != 1:
        rows.append(row("All", len(scores["cases"]), scores, before))
    return [header, *rows]


def _counts(scores: dict[str, Any], name: str | None = None) -> tuple[int, int] | None:
    """Return in how many masks a class, or any, has a Dice, and in how many a volume, which may be 0."""
    rows = scores["cases"]
    if not (rows and isinstance(rows[0].get("dice"), dict)):
        return None
    scored, measured = (
        sum(any(value is not None for own, value in row.get(key, {}).items() if name in (None, own)) for row in rows)
        for key in ("dice", "volume")
    )
    return scored, measured


def tables(scores: dict[str, Any], before: dict[str, Any] | None = None) -> list[Table]:
    """Return the table of the classes, and those by object, size, patient and subgroup where the scores have them."""
    found = [class_table(scores, before)]
    if scores.get("objects"):
        found += [class_table(scores, group=1), *filter(None, [_size_table(scores)])]
    if "by_patient" in scores:
        found.append(class_table(scores["by_patient"], counted="Patients"))
    if "subgroups" in scores:
        by_name = {row["case"]: row for row in scores["cases"]}
        groups = {
            name or "(blank)": each | {"cases": [by_name[case] for case in each["cases"]]}
            for name, each in scores["subgroups"].items()
        }
        rows = {name: class_table(each, units=shown_units(scores))[-1][1:] for name, each in groups.items()}
        found.append(
            [[Cell(scores["by"]), *class_table(scores)[0][1:]], *([Cell(name), *row] for name, row in rows.items())]
        )
    return found


def many_objects(scores: dict[str, Any]) -> dict[str, Any]:
    """Return the pooled scores of the classes that have several objects in a case, unlike an organ."""
    rows = scores["cases"]
    return {
        name: own
        for name, own in scores.get("objects", {}).items()
        if own["true"] > 1.5 * sum(bool(row["true_objects"].get(name)) for row in rows)
    }


def _size_table(scores: dict[str, Any]) -> Table:
    if "units" not in scores:
        return []
    unit, factor = shown_units(scores).get("hd95", ("", 1))
    rows = [
        [
            name,
            f"{size['from'] * factor:.4g} to {size['to'] * factor:.4g}",
            *(f"{size[key]:,}" for key in ("true", "found", "touched")),
            number(size["sensitivity"]),
        ]
        for name, own in many_objects(scores).items()
        for size in own["by_size"]
    ]
    header = ["Class", f"Diameter ({unit})", "True objects", "Found", "Touched", "Sensitivity"]
    return _cells([header, *rows]) if rows else []


def fitted(table: Table, width: int) -> Table:
    """Break the titles between their words, and leave out intervals from the last column on, until the table fits."""

    def widths(rows: Table) -> list[int]:
        return [
            max(map(len, [*title.text.split(), *map(str, cells)]), default=0)
            for title, *cells in zip(*rows, strict=True)
        ]

    for kept in reversed(range(len(table[0]))):
        if sum(widths(table)) + _GAP * (len(table[0]) - 1) > width:
            table = [[*row[:kept], *(Cell(cell.text) for cell in row[kept:])] for row in table]
    titles = [Cell(textwrap.fill(title.text, own or 1)) for title, own in zip(table[0], widths(table), strict=True)]
    return [titles, *table[1:]]


def main_figure(scores: dict[str, Any]) -> tuple[str, Cell] | None:
    """Return the one score that stands for all cases, after its title."""
    metric = task_of_scores(scores).main_metric_in(scores["mean"])
    return (metric_title(metric), _score(scores, metric, 3)) if metric in scores["mean"] else None


def headline(scores: dict[str, Any]) -> str | None:
    if not (figure := main_figure(scores)):
        return None
    title, cell = figure
    cases = counts[0] if (counts := _counts(scores)) else len(scores["cases"])
    return f"{title} {str(cell).replace('(', '(95% CI ')} on {plural(cases, 'case')}."


def explanations(scores: dict[str, Any]) -> list[str]:
    """Say where the scores come from, and what their intervals are."""
    masks = task_of_scores(scores).labels.are_masks
    intervals = ", with 95% bootstrap intervals" if scores["interval"] else ""
    if "notes" not in scores:
        grid = ", on the network's grid" if masks else ""
        return [f"Means from the best epoch's validation{grid}{intervals}."]
    # How the scores relate to training's own is nothing for a caption.
    notes = [note for note in scores["notes"] if note != scores.get("versus_training")]
    if not masks:
        return [f"Means{intervals}.", *notes]
    return [f"Means on each image's own grid{intervals}.", *notes]


def remarks(scores: dict[str, Any]) -> list[str]:
    """Return a sentence on each thing that the tables rest on and do not show."""
    said = []
    if any(counts[0] < counts[1] for name in scores["classes"] if (counts := _counts(scores, name))):
        said.append("Where a class is in neither mask, a case counts only for volumes and missed and false objects.")
    if "tolerance" in scores and (length := shown_units(scores).get("hd95")):
        said.append(f"The surface Dice allows {scores['tolerance'] * length[1]:g} {length[0]}.")
    if scores.get("objects"):
        said.append("Objects match at an IoU of 0.5 or more. Missed and false objects are counted per case.")
    if thresholds := scores.get("thresholds"):
        title = (
            "Each fold decides by its own thresholds. Their means" if scores.get("thresholds_vary") else "Thresholds"
        )
        said.append(f"{title}: {', '.join(f'{name} {value:.3g}' for name, value in thresholds.items())}.")
    if patients := scores.get("by_patient"):
        said.append("A patient's prediction is the mean of those for that patient's cases.")
        if mixed := patients["with_mixed_truth"]:
            said.append(f"Left out there: {plural(mixed, 'patient')} whose cases have different labels.")
    return said


def _score(scores: dict[str, Any], metric: str, digits: int, factor: float = 1) -> Cell:
    value, interval = scores["mean"][metric], scores["interval"].get(metric)
    mean = number(value and value * factor, digits)
    if not interval or metric in _SIZES:
        return Cell(mean)
    return Cell(mean, f"({number(interval[0] * factor, digits)} to {number(interval[1] * factor, digits)})")


def metric_title(metric: str) -> str:
    return _TITLES.get(metric, metric.replace("_", " ").capitalize())


def fold_table(folds: CrossValidation) -> Table:
    summary = folds.summary()
    rows = [["Fold", "Status", "Training cases", "Validation cases", summary["metric"] or "Score", "Epochs", "Time"]]
    for run in folds.runs:
        counts = [f"{len(run.read('split.json')[side]):,}" for side in ("train", "val")]
        rows.append([run.folder.name, run.status, *counts, *_progress(run)])
    if summary["mean"] is not None:
        rows.append(["Mean ± SD", "", "", "", f"{number(summary['mean'], 4)} ± {number(summary['std'], 4)}", "", ""])
    return _cells(rows)


def sweep_tables(sweep: Sweep) -> list[Table]:
    """Return the table of the trials and, where both the seed and something else vary, that of the means."""
    trials, ranking = sweep.trials, sweep.ranking
    names, metric = list(trials[0].values), next((each.best.metric for each in trials if each.best), "Score")
    rows = [["Trial", *names, "Status", metric, "Epochs", "Time"]]
    rows += [[trial.name, *trial.values.values(), trial.status, *_progress(trial.run)] for trial in trials]
    if not (ranking and SEED in names and len(names) > 1):
        return [_cells(rows)]
    means = [[*ranking[0].values, "Seeds", f"Mean {metric}", "SD"]]
    for each in ranking:
        spread = number(each.std, 4)
        means.append([*each.values.values(), str(len(each.trials)), number(each.mean, 4), spread])
    return [_cells(rows), _cells(means)]


def verdict(sweep: Sweep) -> str | None:
    if not (ranking := sweep.ranking):
        return None
    best, trial = ranking[0], ranking[0].trials[0]
    assert trial.best
    so_far, metric = "" if sweep.status == "finished" else " so far", trial.best.metric
    if len(best.trials) == 1:
        return f"The best{so_far} is {trial}, with {metric} {number(best.mean, 4)}."
    mean = f"a mean {metric} of {number(best.mean, 4)} ± {number(best.std, 4)}"
    over = f"{mean} over {plural(len(best.trials), 'seed')}"
    if not best.values:
        return f"The trials have {over}. The best{so_far} is {trial}."
    return f"The best{so_far} is {spelled(best.values)}, with {over}. Its best trial is {trial.name}."


def _progress(run: Run | None) -> list[str]:
    if run is None:
        return ["", "", ""]
    record, seconds = run.record, run.training_seconds
    score = number(record.best.value, 4) if record.best else ""
    return [score, f"{record.epochs_done}/{record.epochs or '?'}", duration(seconds)]


def _cells(rows: list[list[str]]) -> Table:
    return [[Cell(text) for text in row] for row in rows]
