"""Cross-validation: a child run for each fold, in one folder."""

import shlex
import statistics
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bundle_trainer.api.resuming import resume
from bundle_trainer.api.training import plan, tried
from bundle_trainer.bundle import Bundle
from bundle_trainer.errors import InputError, Interrupted, MetricMissed
from bundle_trainer.files import write_json
from bundle_trainer.launch.joined import outer_launch
from bundle_trainer.launch.slurm import write_script
from bundle_trainer.plan.folder import choose_folder, write_plan
from bundle_trainer.runs import Run
from bundle_trainer.runs.events import Event, Listener, current_listener, emit, listening
from bundle_trainer.runs.record import FORMAT
from bundle_trainer.runs.upgrade import refuse_later_format
from bundle_trainer.settings import Settings, settle

SUMMARY = "folds.json"


@dataclass(frozen=True)
class CrossValidation:
    """A folder with the runs `fold_0`, `fold_1` and so on. Like a run, it reads the disk for every answer."""

    folder: Path

    @classmethod
    def find(cls, folder: Path | str) -> "CrossValidation | None":
        """Return the cross-validation in a folder, if it holds one. One of a later format is refused."""
        path = Path(folder).expanduser().resolve()
        if not ((path / SUMMARY).is_file() and (path / "fold_0").is_dir()):
            return None
        try:
            stored = Run(path).read(SUMMARY)
        except InputError:  # The folds can still predict, and a resume names the damaged file.
            stored = None
        refuse_later_format(stored, path)
        return cls(path)

    @property
    def runs(self) -> list[Run]:
        count = Run.open(self.folder / "fold_0").record.settings.folds or 0
        return [Run.open(self.folder / f"fold_{fold}") for fold in range(count)]

    @property
    def min_metric(self) -> float | None:
        value = Run(self.folder).read(SUMMARY).get("min_metric")
        return None if value is None else float(value)

    def summary(self) -> dict[str, Any]:
        """Return each fold's best score and, once all have finished, their mean and sample standard deviation."""
        runs = self.runs
        bests, states = [run.record.best for run in runs], [run.status for run in runs]
        status = next((one for one in ("running", "failed", "interrupted", "planned") if one in states), "finished")
        values = [best.value for best in bests if best]
        whole = status == "finished" and len(values) == len(runs)
        return {
            "format": FORMAT,
            "status": status,
            "folder": str(self.folder),
            "metric": next((best.metric for best in bests if best), None),
            "mean": statistics.fmean(values) if whole else None,
            "std": statistics.stdev(values) if whole else None,
            "min_metric": self.min_metric,
            "folds": [
                {"fold": fold, "folder": str(run.folder), "status": state, "best": best and best.model_dump()}
                for fold, (run, state, best) in enumerate(zip(runs, states, bests, strict=True))
            ],
        }


def prepare_folds(
    bundle: Path | str,
    settings: Settings | Path | str | None = None,
    *,
    on_event: Listener | None = None,
    **options: Any,
) -> CrossValidation:
    """Check and plan every fold before any trains, and write their run folders."""
    chosen = settle(settings, options)
    if not chosen.folds or chosen.fold is not None:
        raise InputError("Cross-validation needs --folds N, without --fold.")
    if outer_launch(chosen) or (chosen.nodes > 1 and not chosen.slurm):
        raise InputError("--folds starts its own runs. Under another launcher, start each with --folds N --fold K.")
    found = Bundle.read(bundle, chosen)
    if found.ids.evaluator is None or not chosen.data:
        raise InputError("--folds needs cases from --data, and a bundle with an evaluator to score them.")
    folder = choose_folder(found, chosen.out)
    with listening(on_event), listening(_once(current_listener())):
        plans = [
            plan(bundle, chosen.replace(fold=fold, out=folder / f"fold_{fold}", min_metric=None))
            for fold in range(chosen.folds)
        ]
        for run in map(write_plan, [tried(each) for each in plans]):
            if chosen.slurm:
                emit("notice", f"Submit it with: sbatch {shlex.quote(str(write_script(run)))}")
    write_json(folder / SUMMARY, {"min_metric": chosen.min_metric})
    folds = CrossValidation(folder)
    write_json(folder / SUMMARY, folds.summary())
    return folds


def cross_validate(
    bundle: Path | str,
    settings: Settings | Path | str | None = None,
    *,
    on_event: Listener | None = None,
    **options: Any,
) -> CrossValidation:
    """Train `folds` runs, one after the other. `min_metric` applies to their mean, and `time_limit` to each."""
    chosen = settle(settings, options)
    folds = prepare_folds(bundle, chosen, on_event=on_event)
    return folds if chosen.slurm else resume_folds(folds, on_event=on_event)


def resume_folds(folds: CrossValidation, *, on_event: Listener | None = None, **options: Any) -> CrossValidation:
    """Train the folds that have not finished. `options` are those of `resume`, and apply to every fold."""
    least = Settings.gather(min_metric=options.pop("min_metric", folds.min_metric)).min_metric
    runs = folds.runs
    try:
        with listening(on_event):
            for fold, run in enumerate(runs):
                if run.status != "finished" or options.keys() - {"force"}:
                    emit("notice", f"Fold {fold} ({fold + 1} of {len(runs)})")
                    resume(run, **options)
    except Interrupted as stop:
        raise Interrupted(
            stop.signal_number, f"Stopped. Continue with: {Run(folds.folder).command('resume')}"
        ) from None
    finally:
        summary = folds.summary() | {"min_metric": least}
        # Keys that a later version wrote stay.
        write_json(folds.folder / SUMMARY, Run(folds.folder).read(SUMMARY) | summary)
    best, mean = runs[0].record.best, summary["mean"]
    if least is not None and (not best or mean is None or best.model_copy(update={"value": mean}).is_worse_than(least)):
        score = "The folds gave no mean score, which" if mean is None else f"The mean {summary['metric']}, {mean:.4f},"
        missed = MetricMissed(f"{score} misses --min-metric {least:g}.")
        missed.details = summary
        raise missed
    return folds


def _once(listener: Listener | None) -> Listener:
    """All folds hold the same cases, so they would repeat each other's warnings."""
    told: set[str] = set()

    def listen(event: Event) -> None:
        if listener and not (event.kind in ("warning", "notice") and event.text in told):
            told.add(event.text)
            listener(event)

    return listen
