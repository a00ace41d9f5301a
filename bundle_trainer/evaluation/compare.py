"""Tell whether models, or folders of masks, differ on the same cases."""

import itertools
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from bundle_trainer.data.formats.segments import segment_key
from bundle_trainer.data.legends import Legend
from bundle_trainer.data.names import DESCRIPTION
from bundle_trainer.errors import InputError
from bundle_trainer.evaluation import Evaluation
from bundle_trainer.evaluation.evaluate import EvaluationOptions, evaluate_target
from bundle_trainer.evaluation.mask_folders import FOR_MASKS, is_mask_folder, legend_in
from bundle_trainer.evaluation.statistics import differences, holm
from bundle_trainer.events import emit
from bundle_trainer.report.tables import metric_title, number
from bundle_trainer.runs.folder import Folder, Target, folder_of
from bundle_trainer.runs.sweep import Sweep
from bundle_trainer.scores.pairing import paired
from bundle_trainer.scores.table import Row, ScoreTable, patients_in
from bundle_trainer.settings import flag
from bundle_trainer.tasks import table_of_scores, task_of_scores
from bundle_trainer.wording import first_few, plural

Scores = dict[str, Any]
_LOWER_IS_BETTER = ("hd95", "mae", "scaled_mae", "rmse", "calibration_error")
_NEITHER_IS_BETTER = ("volume", "true_volume", "bias", "loss")
_LEVEL, _MOST_CHANGED = 0.05, 5


def compare_targets(targets: Sequence[Target], options: EvaluationOptions) -> dict[str, Any]:
    members = list(map(_names_of, targets))
    names = [name for own in members for name in own]
    folders = list(map(folder_of, names))
    if len(set(folders)) < max(2, len(folders)):
        raise InputError("Name two or more runs, bundles or folders of masks to compare, and each only once.")
    if not any(map(is_mask_folder, folders)) and (
        given := [name for name in FOR_MASKS if getattr(options.settings, name)]
    ):
        raise InputError(f"{flag(given[0])} is for a folder of masks. A model has its own classes, so drop it.")
    evaluations = _all_scored(dict(zip(names, folders, strict=True)), options)
    scored = {name: _named_as(evaluations[0], each) for name, each in zip(names, evaluations, strict=True)}
    for name in names[1:]:
        _require_alike(names[0], scored[names[0]], name, scored[name])
    _require_one_reading(dict(zip(names, folders, strict=True)), scored)
    idle = _never_true(list(scored.values()))
    scored = {name: _without(each, idle) for name, each in scored.items()}
    first = scored[names[0]]
    # A class that only one side knows does not apply to the other's cases.
    classes = {name: None for each in scored.values() for name in each["classes"]}
    table, main = table_of_scores(first | {"classes": classes}), task_of_scores(first).main_metric_in(first["mean"])
    in_mixed_units = ("mae", "rmse") if main == "scaled_mae" else ()
    metrics = [main, *(each for each in first["mean"] if each not in (main, *_NEITHER_IS_BETTER, *in_mixed_units))]
    compared = [
        *itertools.combinations([own[0] for own in members], 2),
        *((own[0], each) for own in members for each in own[1:]),
    ]
    families = {metric: len(compared) * (1 if metric == main else len(metrics) - 1) for metric in metrics}
    grouped = _with_one_grouping({name: each["cases"] for name, each in scored.items()})
    rows = dict(zip(grouped, paired(list(grouped.values())), strict=True))
    means = {
        name: (each if rows[name] == grouped[name] else table.summary_of(rows[name], intervals=False))["mean"]
        for name, each in scored.items()
    }
    pairs: list[dict[str, Any]] = [
        {"a": a, "b": b, "metric": metric, "difference": found.value, "interval": found.interval, "p": found.p}
        for a, b in compared
        for metric, found in differences(table, rows[a], rows[b], families).items()
    ]
    pairs.sort(key=lambda pair: metrics.index(pair["metric"]))
    deciding = [pair for pair in pairs if pair["metric"] == main]
    for family in (deciding, pairs[len(deciding) :]):
        for pair, corrected in zip(family, holm([pair["p"] for pair in family]), strict=True):
            pair |= {"p": corrected, "uncorrected_p": pair["p"]}
    patients = len(patients_in(rows[names[0]]))
    for pair in deciding:
        pair |= {
            "verdict": _verdict(pair, patients),
            "changed_most": _changed_most(table, rows[pair["a"]], rows[pair["b"]]),
        }
    return {
        "pairs": pairs,
        "means": {name: {metric: own[metric] for metric in metrics} for name, own in means.items()},
        "case_metric": table.case_metric,
        "cases": len(first["cases"]),
        "patients": patients,
        "notes": [f"{name}: {note}" for name, each in scored.items() for note in each["trained_on"]]
        + _on_choice(members, options)
        + _on_empty_cases(table, grouped, main)
        + [f"No true mask has {first_few(idle)}, and not all sides know it, so it counts for none."] * bool(idle),
    }


def _names_of(target: Target) -> list[str]:
    """A sweep stands for its finished trials, the best one first."""
    name = str(target.folder if isinstance(target, Folder) else target)
    if not (sweep := Sweep.find(name)):
        return [name]
    ranked = [trial.name for candidate in sweep.ranking for trial in candidate.trials]
    finished = [trial.name for trial in sweep.trials if trial.status == "finished"]
    if not finished:
        raise InputError(f"No trial of {name} has finished. Go on with: {sweep.command('resume')}")
    return [str(Path(name, trial)) for trial in dict.fromkeys([*ranked[:1], *finished])]


def _on_choice(members: Sequence[Sequence[str]], options: EvaluationOptions) -> list[str]:
    chosen = "These cases also chose it, so its lead is optimistic." if not options.settings.data else ""
    return [
        f"{own[0]} is its sweep's best, and is compared with each other trial. {chosen}".strip()
        for own in members
        if len(own) > 1
    ]


def _on_empty_cases(table: ScoreTable, given: Mapping[str, list[Row]], metric: str) -> list[str]:
    credited, left_out = (paired(list(given.values()), credits_empty) for credits_empty in (True, False))
    cases = {a["case"] for sides in zip(credited, left_out, strict=True) for a, b in zip(*sides, strict=True) if a != b}
    if not cases:
        return []
    means = (table.summary_of(rows, intervals=False)["mean"][metric] for rows in left_out)
    without = ", ".join(f"{number(mean, 4)} for {name}" for name, mean in zip(given, means, strict=True))
    return [
        f"In {plural(len(cases), 'case')}, only some sides predict a class that the truth lacks. Those score 0 there, "
        f"and the others 1, with no distance or error. Without those scores, the {metric_title(metric)} is {without}."
    ]


def _all_scored(folders: Mapping[str, Path], options: EvaluationOptions) -> list[Evaluation]:
    """A folder of masks is scored against the true ones as the first model reads those."""
    scored = {name: _scored(name, folder, options) for name, folder in folders.items() if not is_mask_folder(folder)}
    for (first, one), (second, other) in itertools.pairwise(scored.items()):
        if apart := {*one.reading["undrawn"]} - {"none"} ^ {*other.reading["undrawn"]} - {"none"}:
            raise InputError(
                f"Only one of {first} and {second} goes by --undrawn {min(apart)}, so its scores would leave out "
                f"what the other's count. Score both alike, with --undrawn {min(apart)} or --undrawn none."
            )
    if scored:
        options = replace(options, settings=options.settings.replace(**next(iter(scored.values())).reading))
    for task in (task_of_scores(each.scores) for each in scored.values()):
        if task.labels.numbered:
            options = replace(options, settings=options.settings.replace(task=task.name))
    return [scored.get(name) or _scored(name, folder, options) for name, folder in folders.items()]


def _scored(name: str, folder: Path, options: EvaluationOptions) -> Evaluation:
    emit("notice", f"Scoring {name}")
    own = {} if is_mask_folder(folder) else dict.fromkeys((*FOR_MASKS, "task"))
    with TemporaryDirectory(prefix="bt-") as scratch:
        settings = options.settings.replace(out=scratch, **own)
        evaluation = evaluate_target(folder, replace(options, settings=settings))
    if not task_of_scores(evaluation.scores).known:
        raise InputError(f"`bt` does not know the task of {name}, so it has no score for each case to compare.")
    return evaluation


def _named_as(first: Evaluation, other: Evaluation) -> Scores:
    """A case is named after its first channel, which two sides may choose differently. Its files tell it."""
    by_file, rows = {file: name for name, file in first.files.items()}, other.scores["cases"]
    names = [by_file.get(other.files.get(row["case"], "")) for row in rows]
    order = [row["case"] for row in first.scores["cases"]]
    if Counter(names) != Counter(order):
        return other.scores
    renamed = {name: row | {"case": name} for name, row in zip(names, rows, strict=True)}
    return other.scores | {"cases": [renamed[name] for name in order]}


def _require_alike(first: str, one: Scores, second: str, other: Scores) -> None:
    if one["task"] != other["task"]:
        raise InputError(
            f"The task of {first} is {one['task']}, and that of {second} is {other['task']}. Give alike ones."
        )
    if not task_of_scores(one).labels.are_masks and (apart := sorted(one["classes"].keys() ^ other["classes"].keys())):
        raise InputError(
            f"Only one of {first} and {second} gives {first_few(apart)}. Compare models of the same outputs."
        )
    cases = [{row["case"] for row in each["cases"]} for each in (one, other)]
    if apart := sorted(cases[0] ^ cases[1]):
        raise InputError(
            f"{first} and {second} are not scored on the same cases: only one of them has {first_few(apart)}. "
            "Name cases that neither has trained on with --data, and their patients with --group-by."
        )
    for row, twin in zip(one["cases"], other["cases"], strict=True):
        if not _same_truth(row, twin):
            raise InputError(
                f"{first} and {second} do not have the same truth for {row['case']}: their classes or labels differ. "
                "Give both the same --data, --label-map, --ignore-label and --regions."
            )


def _require_one_reading(folders: Mapping[str, Path], scored: Mapping[str, Scores]) -> None:
    """Where the true masks do not name their values, each side takes them for its own, and those may differ."""
    volumes: dict[str, tuple[str, list[float]]] = {}
    for side, scores in scored.items():
        legend = legend_in(folders[side]) if is_mask_folder(folders[side]) else Legend()
        own = {f"class_{value}": name for value, name in legend.names.items()}
        for title in scores["classes"] if "true_volume" in scores["mean"] else ():
            if not re.fullmatch(r"class_\d+", name := own.get(title, title)):
                found = sorted(row["true_volume"][title] for row in scores["cases"])
                first, known = volumes.setdefault(segment_key(name), (side, found))
                if not np.allclose(found, known, rtol=1e-6, atol=0):
                    raise InputError(
                        f"{first} and {side} take different values of the true masks for {name}. Name those values "
                        f'in a {DESCRIPTION} beside the data, like {{"labels": {{"liver": 1}}}}.'
                    )


def _same_truth(row: Row, twin: Row) -> bool:
    """A mask's classes may have other names on the two sides, so their true volumes tell."""
    if "true_volume" not in row:
        return bool(row["truth"] == twin["truth"])
    one, other = (sorted(filter(None, each["true_volume"].values())) for each in (row, twin))
    return len(one) == len(other) and bool(np.allclose(one, other, rtol=1e-6, atol=0))


def _never_true(sides: Sequence[Scores]) -> list[str]:
    """Return the classes of masks that only some sides know, and that would count against those alone."""
    rows = [row for each in sides for row in each["cases"] if "true_volume" in row]
    true = {name for row in rows for name, volume in row["true_volume"].items() if volume}
    known = [set(each["classes"]) for each in sides]
    return sorted(set.union(*known) - set.intersection(*known) - true) if rows else []


def _without(scores: Scores, classes: Sequence[str]) -> Scores:
    if scores["classes"].keys().isdisjoint(classes):
        return scores

    def kept(cell: Any) -> Any:
        return {name: each for name, each in cell.items() if name not in classes} if isinstance(cell, dict) else cell

    rows = [{key: kept(cell) for key, cell in row.items()} for row in scores["cases"]]
    return scores | table_of_scores(scores | {"classes": kept(scores["classes"])}).summary_of(rows, intervals=False)


def _with_one_grouping(rows: Mapping[str, list[Row]]) -> dict[str, list[Row]]:
    """One run may know the patients where another does not. The coarsest grouping holds for all."""
    coarsest = min(rows.values(), key=lambda each: len(patients_in(each)))
    return {
        name: [row | {"group": model.get("group")} for row, model in zip(own, coarsest, strict=True)]
        for name, own in rows.items()
    }


def _verdict(pair: Mapping[str, Any], patients: int) -> str:
    a, b, metric = pair["a"], pair["b"], metric_title(pair["metric"])
    chance = "p < 0.001" if pair["p"] < 0.001 else f"p = {pair['p']:.3f}"
    evidence = f"{chance}, from {plural(patients, 'patient')}"
    if pair["p"] >= _LEVEL:
        return f"The data cannot tell whether {a} or {b} has the better {metric} ({evidence})."
    better, worse = (b, a) if (pair["difference"] < 0) == (pair["metric"] in _LOWER_IS_BETTER) else (a, b)
    return f"{better} has a better {metric} than {worse}, by {number(abs(pair['difference']), 4)} ({evidence})."


def _changed_most(table: ScoreTable, first: Sequence[Row], second: Sequence[Row]) -> list[dict[str, Any]]:
    both = zip((row["case"] for row in first), table.case_scores(first), table.case_scores(second), strict=True)
    changes = {case: (a, b) for case, a, b in both if a is not None and b is not None and abs(a - b) > 0}
    ranked = sorted(changes, key=lambda case: -abs(changes[case][1] - changes[case][0]))
    return [{"case": case, "a": changes[case][0], "b": changes[case][1]} for case in ranked[:_MOST_CHANGED]]
