"""Find the models behind a `RUN_OR_BUNDLE` argument."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from bundle_trainer.api.published import with_local_weights
from bundle_trainer.errors import InputError
from bundle_trainer.launch.devices import choose_compute
from bundle_trainer.plan.model import completed, model_of_bundle, model_of_run
from bundle_trainer.runs import VALIDATION, Run, weights
from bundle_trainer.runs.events import emit
from bundle_trainer.runs.group import RunGroup, open_runs
from bundle_trainer.runs.model import Model
from bundle_trainer.settings import Settings, flag

if TYPE_CHECKING:
    import torch

Target = Run | RunGroup | Path | str


def folder_of(target: Target) -> Path:
    return target.folder if isinstance(target, Run | RunGroup) else Path(target).expanduser().resolve()


def open_models(target: Target, settings: Settings) -> list[Model]:
    """Return the model of a run or a bundle, or those of a cross-validation's folds, and say what is amiss in them."""
    folder = folder_of(target)
    if holds_runs(folder):
        for name in ("weights", "set", "config", "id", "task"):
            if getattr(settings, name):
                raise InputError(f"{flag(name)} is for a bundle. A run has its own weights and config, so drop it.")
        found = open_runs(folder)
        models = [open_run(run, found) for run in found.runs]
    else:
        settings = with_local_weights(settings)
        models = [model_of_bundle(folder, settings)]
        if settings.weights:  # The bundle's thresholds are those of its own weights.
            weights.refuse_damaged(settings.weights)
            models = [each.model_copy(update={"task": each.task.after_validation(None)}) for each in models]
        if settings.weights and ((trained := settings.weights.parent.parent) / "run.json").exists():
            emit(
                "warning",
                "These weights are a run's, but the label values and the transforms are the bundle's. "
                f"To use them as they were trained, name {trained} in place of the bundle.",
            )
        for note in models[0].inference.notes:
            emit("notice", note)
    migrations = training.migrations if (training := models[0].training) else ()
    for text in dict.fromkeys([*migrations, *models[0].inference.warnings, *proof_faults(models)]):
        emit("warning", text)
    return models


def proof_faults(models: Sequence[Model]) -> list[str]:
    proofs = [model.proof for model in models if model.proof]
    return [f"Before training, on {proof.case}: {fault}" for proof in proofs for fault in proof.faults][:3]


def holds_runs(folder: Path) -> bool:
    return (
        any((place / "run.json").exists() for place in (folder, folder / "fold_0")) or RunGroup.find(folder) is not None
    )


def caveats(target: Target) -> list[str]:
    """Warn where a target's weights are not those of finished training, and return the warning."""
    folder = folder_of(target)
    if holds_runs(folder) and (caveat := open_runs(folder).caveat):
        emit("warning", caveat)
        return [caveat]
    return []


def open_run(run: Run, within: Run | RunGroup | None = None) -> Model:
    """Return a run's model, with the weights that it recorded."""
    # A live run may be replacing the file just now, and has verified it at its start.
    if run.status != "running" and (fault := weights.weights_fault(run)):
        from bundle_trainer.model import kept

        if not kept.can_restore(run):
            raise kept.lost(run, fault)
        with run.lock():
            kept.restore(run)
    if not run.model.exists():
        raise InputError(f"{run.folder} has no weights yet. Train it with: {(within or run).command('resume')}")
    run.warn_of_flaws()
    model = model_of_run(run)
    model = model.model_copy(update={"task": model.task.after_validation(run.scores(VALIDATION))})
    if run.record.stores_model:
        return model
    from bundle_trainer.model.label_trial import try_labels

    # Format 1 kept nothing of what the bundle makes of the labels.
    trial = try_labels(model, run.split, run.record.settings, training=False)
    return completed(model, labels=trial.table) if trial else model


def choose_device(settings: Settings) -> "torch.device":
    import torch

    compute = choose_compute(settings)
    return torch.device("cuda", compute.gpus[0]) if compute.gpus else torch.device(compute.device)


def make_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot create {folder}: {error.strerror}. Choose another --out.") from None
