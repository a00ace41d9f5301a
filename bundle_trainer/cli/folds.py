"""Show a cross-validation."""

from bundle_trainer.cli.output import Output
from bundle_trainer.runs.group import RunGroup


def show_folds(output: Output, folds: RunGroup) -> None:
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
    output.facts(rows | {"Runs": str(folds.folder)}, f"Best {summary['metric'] or 'score'}")
