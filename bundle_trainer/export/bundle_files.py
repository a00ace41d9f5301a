"""Copy the parent's code and licences into an export, with the files that its code and configs name."""

import re
import shutil
from pathlib import Path

from bundle_trainer.bundle.config import Config
from bundle_trainer.bundle.ensemble import SCRIPT as ENSEMBLE
from bundle_trainer.bundle.merge import SUFFIXES
from bundle_trainer.compat.old_bundles import with_current_names
from bundle_trainer.data.fingerprints import bundle_files
from bundle_trainer.data.names import scan_suffix, texts
from bundle_trainer.export.privacy import lists_cases
from bundle_trainer.export.script import SCRIPT
from bundle_trainer.model import Model

_ALWAYS = ("*.py", "*licen[cs]e*", "notice*", "configs/*.conf")


def copy_bundle_files(model: Model, root: Path) -> None:
    """The configs in `root` must be written first."""
    for file in _companions(model, root):
        copy = root / file.relative_to(model.root)
        if copy.exists():
            continue
        copy.parent.mkdir(parents=True, exist_ok=True)
        if file.suffix == ".py":  # Latin-1 keeps every byte as it is, whatever the real encoding.
            copy.write_bytes(with_current_names(file.read_bytes().decode("latin-1")).encode("latin-1"))
        else:
            shutil.copyfile(file, copy)


def _companions(model: Model, root: Path) -> list[Path]:
    files = [file for file in bundle_files(model.root) if file.is_file() and not file.name.startswith(".")]
    sources = [*(root / "configs").iterdir(), *(file for file in files if file.suffix == ".py")]
    mentioned = _file_names(*(file.read_text(encoding="utf-8", errors="replace") for file in sources))
    needed, is_export = _needed_to_predict(model), "provenance" in model.metadata

    def travels(file: Path) -> bool:
        place = file.relative_to(model.root)
        if is_export and str(place) in (ENSEMBLE, SCRIPT):  # Each export writes its own.
            return False
        if file.name in needed or any(Path(str(place).lower()).match(pattern) for pattern in _ALWAYS):
            return True
        is_merged = model.training is not None and file.name in model.training.files
        is_replaced = file.stem == "model" or (is_merged and file.suffix in SUFFIXES)
        if is_replaced or place.parts[0] == "docs" or file.suffix == ".md" or scan_suffix(file):
            return False
        return file.name in mentioned and not lists_cases(file)

    return list(filter(travels, files))


def _needed_to_predict(model: Model) -> set[str]:
    """Return the files that the network and the transforms name. Even a scan or a table is then part of the model."""
    config, parts = Config(model.inference.config), model.inference.parts
    ids = config.reachable(parts.network, parts.preprocessing, parts.postprocessing)
    return {name for name in _file_names(*texts([config[id] for id in ids])) if "." in name} - {"model.ts"}


def _file_names(*contents: str) -> set[str]:
    """Return whatever could be a file's name in these texts, whether it stands in quotes or bare, as in YAML."""
    separators = (r"""[/\\'"\n]""", r"""[/\\'"\s,\[\]{}]""")
    return {name for text in contents for separator in separators for name in re.split(separator, text)}
