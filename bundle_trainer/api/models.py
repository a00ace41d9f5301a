"""Find the models behind a `RUN_OR_BUNDLE` argument."""

from pathlib import Path
from typing import TYPE_CHECKING

from bundle_trainer.api.folds import CrossValidation
from bundle_trainer.bundle.merge import merge
from bundle_trainer.errors import InputError
from bundle_trainer.inference.config import config_file
from bundle_trainer.inference.model import Model
from bundle_trainer.launch.devices import choose_compute
from bundle_trainer.runs import Run
from bundle_trainer.runs.events import emit
from bundle_trainer.settings import Settings, flag

if TYPE_CHECKING:
    import torch

Target = Run | CrossValidation | Path | str


def folder_of(target: Target) -> Path:
    return target.folder if isinstance(target, Run | CrossValidation) else Path(target).expanduser().resolve()


def open_models(target: Target, settings: Settings) -> list[Model]:
    """Return the model of a run or a bundle, or those of a cross-validation's folds."""
    models = _models(folder_of(target), settings)
    root, bundle = models[0].root, models[0].bundle
    notes = merge([file], {}, root).migrations if (file := config_file(root, "inference")) else ()
    for note in dict.fromkeys([*(bundle.migrations if bundle else ()), *notes]):
        emit("warning", note)
    return models


def _models(folder: Path, settings: Settings) -> list[Model]:
    folds = CrossValidation.find(folder)
    if not folds and not (folder / "run.json").exists():
        return [Model.of_bundle(folder, settings)]
    for name in ("weights", "set", "config", "id"):
        if getattr(settings, name):
            raise InputError(f"{flag(name)} is for a bundle. A run has its own weights and config, so drop it.")
    runs = folds.runs if folds else [Run.open(folder)]
    for run in runs:
        run.warn_of_unknown_keys()
    return [Model.of_run(run) for run in runs]


def choose_device(settings: Settings) -> "torch.device":
    import torch

    compute = choose_compute(settings)
    return torch.device("cuda", compute.gpus[0]) if compute.gpus else torch.device(compute.device)


def make_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot create {folder}: {error.strerror}. Choose another --out.") from None
