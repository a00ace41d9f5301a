"""Write an export in a staged folder, and try it before the folder gets its name."""

import re
from collections.abc import Sequence
from pathlib import Path

import torch

from bundle_trainer.devices import choose_device
from bundle_trainer.errors import InputError
from bundle_trainer.events import emit, listening
from bundle_trainer.export.metadata import BundleIdentity
from bundle_trainer.export.trial import ExportCheck, check_export, report
from bundle_trainer.export.usage import Usage
from bundle_trainer.export.writing import write_bundle
from bundle_trainer.files import require_empty, staged_folder
from bundle_trainer.inference.opening import caveats, require_proved, trained_models
from bundle_trainer.model import Model
from bundle_trainer.runs import Run
from bundle_trainer.runs.folder import Target, folder_of
from bundle_trainer.runs.opening import open_trained
from bundle_trainer.settings import Settings
from bundle_trainer.training.prepare import plan_run


def export_run(
    run: Target,
    folder: Path | str,
    version: str | None,
    authors: str | None,
    formats: Sequence[str],
    check: bool,
    force: bool,
) -> Path:
    opened = open_trained(folder_of(run))
    target = Path(folder).expanduser().resolve()
    if version is not None and not re.fullmatch(r"\d+\.\d+\.\d+([-+][\w.+-]+)?", version):
        raise InputError(f"--version cannot be {version!r}: give three numbers, such as 1.0.0.")
    require_empty(target)
    if any(target.is_relative_to(each.record.bundle) for each in opened.runs):
        raise InputError(f"{target} lies inside the bundle, which `bt` never changes. Choose a folder outside it.")

    models = trained_models(opened)
    if len(models) > 1:
        _require_averaging(models[0], opened.runs[0])
    caveats(opened)
    require_proved(models, force)
    changes = (line for each in opened.runs for line in each.changed_validation_files())
    if changed := [line for line in changes if not line.endswith("is gone")]:
        emit("warning", f"The card's scores are those from training, and since then {'; '.join(changed[:3])}.")
    with staged_folder(target, last="configs") as staging:
        usage = write_bundle(opened, models, staging, BundleIdentity(target.name, version, authors), formats)
        _try(opened.runs[0], models, staging, usage, check)
    return target


def _require_averaging(model: Model, first: Run) -> None:
    """Only where `bt` knows what the outputs are, and MONAI's evaluator computes them, can their mean be proved."""
    if not (model.task.known and model.inference.config and model.inference.parts.evaluator):
        reason = "it has no inference config with an evaluator" if model.task.known else "it does not know the task"
    elif model.routes.inputs != ("image",):
        reason = "the network takes more than `image`"
    else:
        return
    raise InputError(f"`bt` cannot average the folds of {model.name}: {reason}. Export one, such as {first.folder}.")


def _trial_device() -> torch.device:
    try:
        return choose_device(Settings())
    except InputError:
        emit("notice", "The export check runs on the CPU, since the GPU cannot be used. `bt env` tells why.")
        return choose_device(Settings.gather(device="cpu"))


def _try(run: Run, models: Sequence[Model], root: Path, usage: Usage, check: bool) -> None:

    def plan_fine_tuning(bundle: Path) -> Model:
        settings = run.record.settings
        asked = Settings.gather(
            config=[usage.stage] if usage.stage else [],
            id=usage.ids,
            device="cpu",
            task=settings.task,
            allow_pickle=settings.allow_pickle,
        )
        with listening(lambda event: None):  # What the plan says of the config was said when the run was planned.
            planned = plan_run(bundle, asked, [])
        assert planned.model
        return planned.model

    if check:
        emit("notice", "Checking the export under stock MONAI.")
        report(check_export(models, run.split, root, usage, _trial_device(), plan_fine_tuning), models[0])
    else:
        report(ExportCheck("skipped"), models[0])
