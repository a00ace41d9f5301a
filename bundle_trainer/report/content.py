"""Gather what the page of a run, a cross-validation or a sweep shows."""

from typing import Any

from bundle_trainer.data.case import Finding, finding_lines
from bundle_trainer.report import cases, charts, tables
from bundle_trainer.report.command import command_of, cross_validation_of, sweep_command
from bundle_trainer.report.tables import Table
from bundle_trainer.runs import BEFORE, EVALUATIONS, VALIDATION, Run
from bundle_trainer.runs.folder import Folder
from bundle_trainer.runs.folds import CrossValidation
from bundle_trainer.runs.record import PLAN
from bundle_trainer.runs.sweep import Sweep

Content = dict[str, Any]
_ACTIVITIES = {"data": "Waiting for data", "compute": "Training steps"}


def of_run(run: Run) -> Content:
    record, rows, described = run.record, run.metrics, run.read("findings.json")
    findings = [Finding(**finding) for finding in described["findings"]]
    sections = _sections(run, run.scores(VALIDATION), "Validation cases")
    return {
        "record": record,
        "status": run.status,
        "worse": bool(record.best and record.before is not None and record.best.is_worse_than(record.before)),
        "cases": {side: len(cases) for side, cases in run.read("split.json").items()},
        "seconds": run.training_seconds,
        "charts": charts.curves(rows, record),
        "sections": sections,
        "evaluated": next(
            (each["figure"] for each in sections if each["is_validation"] and "notes" in each["scores"]), None
        ),
        "profile": described["profile"],
        "findings": [
            (severity, line) for severity in ("error", "warning") for line in finding_lines(findings, severity)
        ],
        "spent": {
            _ACTIVITIES.get(name, name.capitalize()): seconds
            for name, seconds in sorted(record.seconds.items(), key=lambda item: -item[1])
            if seconds > 0
        },
        "command": command_of(record),
        "plan": _plan(run),
    }


def of_folds(folds: CrossValidation) -> Content:
    runs, summary = folds.runs, folds.summary()
    first = runs[0].record
    whole = first.model_copy(update={"settings": first.settings.replace(fold=None, min_metric=folds.min_metric)})
    return _of_group(runs, {run.folder.name: run for run in runs}) | {
        "kind": "Cross-validation",
        "status": summary["status"],
        "headline": summary["mean"] is not None
        and (f"Mean {summary['metric']}", summary["mean"], f"± {summary['std']:.3f} over the folds"),
        "overview": {"Folds": tables.fold_table(folds)},
        "notes": list(filter(None, [folds.caveat, folds.missed_min_metric])),
        "sections": _sections(folds, folds.pooled_scores(), "All cases, each by the fold that did not train on it"),
        "commands": {"To repeat it": command_of(whole)},
    }


def of_sweep(sweep: Sweep) -> Content:
    summary, ranking = sweep.summary(), sweep.ranking
    ranked = [trial for candidate in ranking for trial in candidate.trials]
    ranked += [trial for trial in sweep.trials if trial not in ranked]
    best = ranked[0].run if ranking else None
    overview = dict(zip(("Trials", "Means over seeds"), tables.sweep_tables(sweep), strict=False))
    commands = {
        "To repeat it": sweep_command(sweep),
        "To cross-validate the best": best and cross_validation_of(best.record),
    }
    return _of_group(sweep.runs, {str(trial): trial.run for trial in ranked if trial.run}) | {
        "kind": "Search" if sweep.is_search else "Sweep",
        "status": summary["status"],
        "headline": bool(ranking) and (f"Best {summary['metric']}", ranking[0].mean, ranked[0].name),
        "overview": overview,
        "notes": [
            *filter(None, [tables.verdict(sweep), sweep.missed_min_metric]),
            *summary["notes"],
            *(f"{trial.name}: {trial.error}" for trial in ranked if trial.error),
        ],
        "sections": _sections(best, best.scores(VALIDATION), f"Validation cases of {best.folder.name}") if best else [],
        "commands": {title: command for title, command in commands.items() if command},
    }


def _of_group(runs: list[Run], drawn: dict[str, Run]) -> Content:
    """The first of `drawn` get a colour of their own."""
    return {
        "record": runs[0].record,
        "count": len(runs),
        "plan": _plan(runs[0]),
        "seconds": sum(run.training_seconds for run in runs),
        "charts": charts.overlaid({name: (run.metrics, run.record) for name, run in drawn.items()}),
    }


def _plan(run: Run) -> list[dict[str, str]]:
    """A bundle outside the run may have been edited since it was planned."""
    record = run.record
    return (Folder(record.bundle).read_if_sound(PLAN) if record.has_own_bundle else None) or []


def _sections(trained: Run | CrossValidation, validation: dict[str, Any] | None, title: str) -> list[Content]:
    """Return the scores of the present weights. Those of `bt evaluate` take the place of training's own."""
    found: dict[str, Content] = {"validation": {"examples": []} | validation} if validation else {}
    for file in sorted(trained.folder.glob(f"{EVALUATIONS}/*/scores.json")):
        if scores := trained.scores(str(file.relative_to(trained.folder))):
            examples = trained.read_if_sound(str(file.with_name("examples.json")))
            found[file.parent.name] = scores | {"examples": examples or []}
    before = trained.read_if_sound(BEFORE)
    return [
        {
            "title": title if name == "validation" else f"Evaluation: {name}",
            "scores": scores,
            "tables": tables.tables(scores, before if name == "validation" else None),
            "note": " ".join([*tables.explanations(scores), *tables.remarks(scores)]),
            "is_validation": name == "validation",
            "figure": tables.main_figure(scores),
            "case_metric": cases.ranking(scores).title,
            "headline": tables.headline(scores),
            "distribution": cases.distribution(scores),
            "plots": list(
                map(
                    charts.square_plot,
                    [*scores.get("plots", []), *cases.froc(scores), *cases.sizes(scores)][: charts.MOST_CHARTS],
                )
            ),
            "cases": cases.case_table(scores),
            "rows": {row["case"]: row for row in scores["cases"]},
        }
        for name, scores in sorted(found.items(), key=lambda item: item[0] != "validation")
    ]


def captioned_tables(shown: Content) -> list[tuple[str, Table]]:
    tables = [(f"{title}.", table) for title, table in shown.get("overview", {}).items()]
    for section in shown["sections"]:
        first, *further = section["tables"]
        tables.append((f"{section['title']}. {section['note']}", first))
        tables += [(f"{section['title']}, continued.", table) for table in further]
    return tables
