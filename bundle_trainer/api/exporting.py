"""Turn a run into a bundle."""

import re
from pathlib import Path

from bundle_trainer.api.folds import CrossValidation
from bundle_trainer.api.models import folder_of, open_run
from bundle_trainer.errors import InputError
from bundle_trainer.files import require_empty
from bundle_trainer.runs import Run
from bundle_trainer.runs.events import Listener, emit, listening


def export(
    run: Run | Path | str,
    folder: Path | str,
    *,
    version: str | None = None,
    torchscript: bool = False,
    onnx: bool = False,
    on_event: Listener | None = None,
) -> Path:
    """Write a complete bundle into `folder`, which must be new or empty, and return that folder."""
    if folds := CrossValidation.find(folder_of(run)):
        raise InputError(f"A bundle holds one model. Export one fold, such as {folds.runs[0].folder}.")
    opened, target = Run.open(folder_of(run)), Path(folder).expanduser().resolve()
    if version is not None and not re.fullmatch(r"\d+\.\d+\.\d+([-+][\w.+-]+)?", version):
        raise InputError(f"--version cannot be {version!r}: give three numbers, such as 1.0.0.")
    require_empty(target)
    if target.is_relative_to(opened.record.bundle):
        raise InputError(f"{target} lies inside the bundle, which `bt` never changes. Choose a folder outside it.")
    from bundle_trainer.model.export import write_bundle

    with listening(on_event):
        if opened.status != "finished" and opened.model.exists():
            emit("warning", f"The run is {opened.status}. These are its weights of epoch {opened.weights_epoch}.")
        write_bundle(opened, open_run(opened), target, version, ["TorchScript"] * torchscript + ["ONNX"] * onnx)
    return target
