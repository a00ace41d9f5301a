"""Show a cross-validation or a sweep."""

from bundle_trainer.cli.output import Output
from bundle_trainer.report.command import cross_validation_of
from bundle_trainer.report.groups import sweep_tables, verdict
from bundle_trainer.runs.folds import CrossValidation
from bundle_trainer.runs.sweep import Sweep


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
