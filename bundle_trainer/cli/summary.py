"""Show a plan before training, and a run, a cross-validation or a sweep after it."""

import json
import shlex
from dataclasses import asdict
from pathlib import Path

from bundle_trainer import api
from bundle_trainer.bundle.config import Config
from bundle_trainer.cli.output import Output
from bundle_trainer.report.command import cross_validation_of
from bundle_trainer.report.tables import sweep_tables, verdict
from bundle_trainer.runs import Run, advice
from bundle_trainer.runs.folds import CrossValidation
from bundle_trainer.runs.sweep import PRUNING, Sweep
from bundle_trainer.training.launch import torchrun
from bundle_trainer.training.plan import Plan
from bundle_trainer.wording import duration, plural


def show_plan(output: Output, plan: Plan) -> None:
    record, split = plan.record, plan.split
    launcher = torchrun.command(record.compute.procs, record.settings, Path("TEMP")) if record.world_size > 1 else None
    cases = {"train": len(split.train), "val": len(split.val)}
    changes = [asdict(change) for change in plan.changes]
    hooks, unread = api.hooks(plan), plan.unread_callbacks
    document = {"cases": cases, "launcher": launcher, "changes": changes, "hooks": hooks, "unread_callbacks": unread}
    output.document(record.model_dump(mode="json") | document)
    output.facts(
        {
            "Bundle": record.bundle,
            "Config": ", ".join(file.name for file in plan.bundle.files),
            "Cases": f"{cases['train']} to train, {cases['val']} to validate" if split.train else "the bundle's own",
            "Epochs": record.epochs or "as the bundle computes them",
            "Weights": record.weights.source,
            "Seed": record.seed,
            "Compute": record.compute,
            "Launch": shlex.join(launcher) if launcher else "in this process",
            "Run folder": record.folder,
        }
    )
    output.results.print("\nChanges to the config", style="bold")
    for id in plan.bundle.overridden:
        output.results.print(f"--set\n    {id} = {_short(plan.bundle.config.get(id))}")
    for change in plan.changes:
        output.results.print(change.reason, style="yellow" if change.warning else None)
        for id, value in change.edits.items():
            output.results.print(f"    {id} = {_short(value)}", style="dim")
    output.facts({hook: ", ".join(names) for hook, names in hooks.items()}, "Callbacks, in the order in which they run")
    if unread:
        output.results.print(f"Not listed, because that would run the bundle's code: {', '.join(unread)}")
    output.say("\nDry run: nothing was written.")


def _short(value: object) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 100 else f"{text[:97]}..."


def show_run(output: Output, run: Run) -> None:
    record = run.record
    output.document(record.model_dump(mode="json"))
    if record.status == "planned":
        if not record.settings.slurm:
            output.say(f"Planned {run.folder}. Start it with: {run.command('resume')}")
        return
    early = f", stopped by {record.stopped_by}" if record.stopped_by else ""
    seconds = duration(run.training_seconds)
    output.say(f"Finished {plural(record.epochs_done, 'epoch')} in {seconds}{early}.", "green")
    best = record.best
    score = f"Best {best.metric} {best.value:.4f}, at epoch {best.epoch}." if best else "Kept the last epoch's weights."
    if best and record.before is not None:
        verdict = ", which is better" if best.is_worse_than(record.before) else ""
        score += f" Before training: {record.before:.4f}{verdict}."
    output.results.print(f"{score}\nModel: {run.model}")
    if run.report.exists():
        output.results.print(f"Report: {run.report}")
    if spent := advice.shares(record):
        where = ", ".join(f"{activity} {share:.0%}" for activity, share in spent.items() if share >= 0.05)
        output.say(f"Time: {where}.")
        if remedy := advice.advice(record, _interval_id(run)):
            output.say(f"To save time: {remedy}")
    if best and run.read("split.json")["val"]:
        output.say(f"To score each case: {run.command('evaluate')}")
    if "unlabelled" in run.read("split.json"):
        output.say(f"To draft the missing masks: {run.command('predict')} --split unlabelled --out drafts")
    longer = record.epochs if record.stopped_by == PRUNING else 2 * record.epochs_done
    if since := advice.level_since(record, run.metrics):
        output.say(f"The score has hardly improved since epoch {since}.")
    else:
        output.say(f"To train longer: {run.command('resume')} --epochs {longer}")


def _interval_id(run: Run) -> str | None:
    config = Config(run.read("config.json"))
    handlers = (id for id in config.components(run.record.ids.trainer) if config.kind(id) == "ValidationHandler")
    return next((config.source(f"{id}#interval") for id in handlers), None)


def show_folds(output: Output, folds: CrossValidation) -> None:
    summary = folds.summary()
    output.document(summary)
    if summary["status"] == "planned":
        command = folds.command("resume")
        output.say(f"Planned {len(summary['folds'])} folds in {folds.folder}. To train them here: {command}")
        return
    rows = {
        f"Fold {fold['fold']}": f"{best['value']:.4f}, at epoch {best['epoch']}" if (best := fold["best"]) else None
        for fold in summary["folds"]
    }
    if summary["mean"] is not None:
        rows["Mean"] = f"{summary['mean']:.4f} ± {summary['std']:.4f} (standard deviation)"
    rows["Runs"] = str(folds.folder)
    if folds.report.exists():
        rows["Report"] = str(folds.report)
    output.facts(rows, f"Best {summary['metric'] or 'score'}")
    output.say(f"Next, to score each case with the fold that has not trained on it: {folds.command('evaluate')}")


def show_sweep(output: Output, sweep: Sweep) -> None:
    summary = sweep.summary()
    output.document(summary)
    if summary["status"] == "planned":
        output.say(f"Planned the sweep in {sweep.folder}. To train it here: {sweep.command('resume')}")
        return
    for header, *rows in sweep_tables(sweep):
        output.results.print()
        output.table([cell.text for cell in header], rows)
    output.results.print("\n".join(["", *filter(None, [verdict(sweep)]), *summary["notes"]]))
    if sweep.report.exists():
        output.results.print(f"Report: {sweep.report}")
    if best := summary["best"]:
        output.say(f"To tell whether the trials really differ: {sweep.command('compare')}")
        if command := cross_validation_of(sweep.run(best["trial"]).record):
            output.say(f"To cross-validate the best, on cases that include these: {command}")
