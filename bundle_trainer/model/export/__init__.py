"""Write a run as a complete bundle that needs nothing of `bt` and tells nothing of the cases."""

import re
import shutil
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import torch

from bundle_trainer.data.fingerprints import code_files
from bundle_trainer.data.names import case_files, scan_suffix
from bundle_trainer.errors import InputError
from bundle_trainer.files import staged_folder, write_json
from bundle_trainer.model.building import build_network, inside
from bundle_trainer.model.export import card, configs, programs
from bundle_trainer.runs import Run
from bundle_trainer.runs.events import emit
from bundle_trainer.runs.model import Model
from bundle_trainer.settings import flag

_CPU = torch.device("cpu")
# The slash in `@bundle_root + '/data'` starts no absolute path.
_APPENDED = re.compile(r"""(?<=\+)\s*['"]+/""")


def write_bundle(run: Run, model: Model, folder: Path, version: str | None, formats: Sequence[str]) -> None:
    """Create `folder`, whole or not at all. `formats` are the keys of `programs.WRITERS` to add."""
    with staged_folder(folder) as staging:
        for name in ("configs", "docs", "models"):
            (staging / name).mkdir(parents=True)
        shutil.copyfile(run.model, staging / "models" / "model.pt")
        configs.write_configs(model, staging / "configs")
        for file in _companions(model.root, staging):
            (copy := staging / file.relative_to(model.root)).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, copy)
        metadata = card.new_metadata(model, run, folder.name, version)
        write_json(staging / "configs" / "metadata.json", metadata)
        (staging / "docs" / "README.md").write_text(card.model_card(metadata, staging), encoding="utf-8")
        _refuse_private(run, staging)
        _warn_of_gaps(run, staging)
        if not any(staging.glob("LICEN[CS]E*")):
            emit("warning", f"{model.name} has no LICENSE, so the export has none. Add one before you share it.")
        if model.inference.config or formats:
            with inside(model):
                network = build_network(model, _CPU)
                for name in formats:
                    programs.write(name, network, model, staging / "models")
        else:
            emit("warning", f"{model.name} has no inference config, and `bt` cannot make one for its task.")


def _warn_of_gaps(run: Run, staging: Path) -> None:
    if routes := [flag(name) for name in ("inputs", "outputs", "truth") if getattr(run.record.settings, name)]:
        emit(
            "warning",
            f"The export's configs do not hold the run's {' and '.join(routes)}. Before you use it, see that its "
            "inference config gives the network the same inputs, and takes the same output.",
        )
    if any(b"bundle_trainer." in file.read_bytes() for file in staging.glob("configs/*.[jy]*")):
        emit("warning", "The export's configs name components of bundle_trainer, so its users must install that.")


def _companions(root: Path, staging: Path) -> list[Path]:
    """Return the bundle's code, its licences and the files that its configs name. Old weights stay behind."""
    written = "".join(file.read_text(encoding="utf-8") for file in (staging / "configs").iterdir())
    named = [
        file
        for folder in ("configs", "models", "scripts")
        for file in (root / folder).rglob("[!.]*")
        if file.name in written and not file.name.startswith("model") and not scan_suffix(file)
    ]
    licences = [file for folder in (root, root / "docs") for file in folder.glob("*") if "licen" in file.name.lower()]
    files = [*code_files(root), *licences, *named, *root.glob("NOTICE*"), *root.glob("configs/*.conf")]
    return [
        file
        for file in dict.fromkeys(files)
        if file.is_file() and not (staging / file.relative_to(root)).exists() and not configs.lists_files(file)
    ]


def _refuse_private(run: Run, staging: Path) -> None:
    """The bundle's own code or expressions may name the user's files, and only the user can rewrite those."""
    record, split = run.record, run.read("split.json")
    files = [file for case in split["train"] + split["val"] for file in case_files(case)]
    folders = {run.folder, record.bundle, *record.settings.data, *record.settings.val_data}
    private = {str(folder) for folder in folders | {file.parent for file in files} if len(folder.parts) > 2}
    # A name that many cases share, such as `image.nii.gz`, tells nothing.
    names = Counter(file.name for file in files)
    private |= {name for name, count in names.items() if len(name) > 8 and count <= 2}
    for file in staging.rglob("*"):
        if file.is_file() and file.parent.name != "models":
            text = _APPENDED.sub("", file.read_text(encoding="utf-8", errors="replace"))
            if found := next((each for each in private if each in text), None):
                raise InputError(
                    f"{file.relative_to(staging)} would give away {found}. "
                    f"Remove that from {run.bundle_copy if record.stores_model else record.bundle}, and export again."
                )
