"""Turn a run into a bundle."""

import re
from pathlib import Path

from bundle_trainer.api.models import caveats, folder_of, open_run
from bundle_trainer.errors import InputError
from bundle_trainer.files import require_empty
from bundle_trainer.runs import Run
from bundle_trainer.runs.events import Listener, listening
from bundle_trainer.runs.group import open_one_run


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
    opened = open_one_run(folder_of(run), "A bundle holds one model. Export one fold")
    target = Path(folder).expanduser().resolve()
    if version is not None and not re.fullmatch(r"\d+\.\d+\.\d+([-+][\w.+-]+)?", version):
        raise InputError(f"--version cannot be {version!r}: give three numbers, such as 1.0.0.")
    require_empty(target)
    if target.is_relative_to(opened.record.bundle):
        raise InputError(f"{target} lies inside the bundle, which `bt` never changes. Choose a folder outside it.")
    from bundle_trainer.model.export import write_bundle

    with listening(on_event):
        model = open_run(opened)
        caveats(opened)
        write_bundle(opened, model, target, version, ["TorchScript"] * torchscript + ["ONNX"] * onnx)
    return target
