"""Turn a run into a bundle."""

import re
from pathlib import Path
from typing import TYPE_CHECKING

from bundle_trainer.api.models import caveats, choose_device, folder_of, open_run, proof_faults
from bundle_trainer.api.training import plan
from bundle_trainer.errors import InputError
from bundle_trainer.files import require_empty, staged_folder
from bundle_trainer.runs import Run
from bundle_trainer.runs.events import Listener, emit, listening
from bundle_trainer.runs.group import open_one_run
from bundle_trainer.runs.model import Model
from bundle_trainer.settings import Settings

if TYPE_CHECKING:
    from bundle_trainer.model.export.usage import Usage


def export(
    run: Run | Path | str,
    folder: Path | str,
    *,
    version: str | None = None,
    authors: str | None = None,
    torchscript: bool = False,
    onnx: bool = False,
    check: bool = True,
    on_event: Listener | None = None,
) -> Path:
    """Write a complete bundle into `folder`, which must be new or empty, and return that folder.

    With `check`, the bundle is first tried under stock MONAI. One event has the outcome in `values["trial"]`.
    """
    opened = open_one_run(folder_of(run), "A bundle holds one model. Export one fold")
    target = Path(folder).expanduser().resolve()
    if version is not None and not re.fullmatch(r"\d+\.\d+\.\d+([-+][\w.+-]+)?", version):
        raise InputError(f"--version cannot be {version!r}: give three numbers, such as 1.0.0.")
    require_empty(target)
    if target.is_relative_to(opened.record.bundle):
        raise InputError(f"{target} lies inside the bundle, which `bt` never changes. Choose a folder outside it.")
    from bundle_trainer.model.export import write_bundle
    from bundle_trainer.model.export.metadata import Identity

    formats = [name for name, wanted in (("TorchScript", torchscript), ("ONNX", onnx)) if wanted]
    with listening(on_event):
        model = open_run(opened)
        caveats(opened)
        for fault in proof_faults([model]):
            emit("warning", fault)
        if changed := [line for line in opened.changed_validation_files() if not line.endswith("is gone")]:
            emit("warning", f"The card's scores are those from training, and since then {'; '.join(changed[:3])}.")
        with staged_folder(target, last="configs") as staging:
            usage = write_bundle(opened, model, staging, Identity(target.name, version, authors), formats)
            _try(opened, model, staging, usage, check)
    return target


def _try(run: Run, model: Model, root: Path, usage: "Usage", check: bool) -> None:
    from bundle_trainer.model.export.trial import Trial, report, try_export

    def plan_fine_tuning(bundle: Path) -> Model:
        settings = run.record.settings
        planned = plan(
            bundle,
            config=[usage.stage] if usage.stage else [],
            id=usage.ids,
            task=settings.task,
            allow_pickle=settings.allow_pickle,
            on_event=lambda event: None,  # What the plan says of the config was said when the run was planned.
        )
        assert planned.model
        return planned.model

    if check:
        emit("notice", "Trying the export under stock MONAI.")
        report(try_export(model, run.split, root, usage, choose_device(Settings()), plan_fine_tuning), model)
    else:
        report(Trial("skipped"), model)
