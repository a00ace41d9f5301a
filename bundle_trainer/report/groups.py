"""Lay out the runs of a cross-validation or a sweep, for the terminal and the page alike."""

from bundle_trainer.data.wording import duration, plural
from bundle_trainer.report.score_rows import Cell, Table, number
from bundle_trainer.runs import Run
from bundle_trainer.runs.folds import CrossValidation
from bundle_trainer.runs.sweep import Sweep
from bundle_trainer.settings.varying import SEED, spelled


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
