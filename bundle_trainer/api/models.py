"""Find the models behind a `RUN_OR_BUNDLE` argument."""

from pathlib import Path
from typing import TYPE_CHECKING

from bundle_trainer.api.folds import CrossValidation
from bundle_trainer.errors import InputError
from bundle_trainer.launch.devices import choose_compute
from bundle_trainer.plan.model import completed, model_of_bundle, model_of_run
from bundle_trainer.runs import Run
from bundle_trainer.runs.events import emit
from bundle_trainer.runs.model import Model
from bundle_trainer.settings import Settings, flag

if TYPE_CHECKING:
    import torch

Target = Run | CrossValidation | Path | str


def folder_of(target: Target) -> Path:
    return target.folder if isinstance(target, Run | CrossValidation) else Path(target).expanduser().resolve()


def open_models(target: Target, settings: Settings) -> list[Model]:
    """Return the model of a run or a bundle, or those of a cross-validation's folds, and say what is amiss in them."""
    folder = folder_of(target)
    folds = CrossValidation.find(folder)
    if folds or (folder / "run.json").exists():
        for name in ("weights", "set", "config", "id", "task"):
            if getattr(settings, name):
                raise InputError(f"{flag(name)} is for a bundle. A run has its own weights and config, so drop it.")
        models = [open_run(run) for run in (folds.runs if folds else [Run.open(folder)])]
    else:
        models = [model_of_bundle(folder, settings)]
        for note in models[0].inference.notes:
            emit("notice", note)
    faults = [
        f"Before training, on {proof.case}: {fault}"
        for each in models
        if (proof := each.proof)
        for fault in proof.faults
    ]
    migrations = training.migrations if (training := models[0].training) else ()
    for text in dict.fromkeys([*migrations, *models[0].inference.warnings, *faults[:3]]):
        emit("warning", text)
    return models


def open_run(run: Run) -> Model:
    if not run.model.exists():
        raise InputError(f"{run.folder} has no weights yet. Train it with: {run.command('resume')}")
    run.warn_of_unknown_keys()
    model = model_of_run(run)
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
