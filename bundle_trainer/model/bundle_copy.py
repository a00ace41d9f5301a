"""Keep in a run what its model needs of the bundle, so that no later edit of the bundle changes a prediction."""

import json
import os
import re
import shutil
from contextlib import suppress
from pathlib import Path

from bundle_trainer.bundle.code import absolute_paths
from bundle_trainer.bundle.config import Config
from bundle_trainer.bundle.transforms import loader_transforms
from bundle_trainer.data.fingerprints import bundle_files
from bundle_trainer.data.names import scan_suffix
from bundle_trainer.model import Model

# Code may open a small file beside it under a name that it computes.
_SMALL = 2**18
# Or any file in a folder that it names, as in f"assets/{site}.json", "*.json" or site + ".json".
_COMPUTED_NAME = re.compile(r"(?:.*[{*%].*)?(\.\w+)")
_LINKED_FROM = 2**26
_NOT_READ = (".pyc", ".log", ".ipynb")


def copy_bundle(model: Model, folder: Path) -> None:
    """Copy the bundle's code, configs and small files, and any other file that they name. Old weights stay behind."""
    folder.mkdir()
    for file in _needed(model):
        (copy := folder / file.relative_to(model.root)).parent.mkdir(parents=True, exist_ok=True)
        if file.stat().st_size >= _LINKED_FROM:
            with suppress(OSError):  # The run may lie on another disk.
                os.link(file.resolve(), copy)
        if not copy.exists():
            shutil.copyfile(file, copy)


def files_outside(model: Model) -> list[Path]:
    """Return the files that a prediction reads by an absolute path, which no copy of the bundle can stand in for."""
    named = {Path(path) for text in _used_texts(model) for path in absolute_paths(text)}
    return sorted(filter(os.path.isfile, named))


def _needed(model: Model) -> list[Path]:
    files = [
        file for file in bundle_files(model.root) if file.name[0] != "." and file.is_file() and os.access(file, os.R_OK)
    ]
    code = [file.read_text(encoding="utf-8", errors="replace") for file in files if file.suffix == ".py"]
    configs = [json.dumps(each.config, ensure_ascii=False) for each in (model.training, model.inference) if each]
    mentioned, used = _names(*code, *configs), _names(*_used_texts(model))
    computed = {match[1] for name in mentioned if (match := _COMPUTED_NAME.fullmatch(name))}

    def is_needed(file: Path) -> bool:
        if file.suffix == ".py" or file.name in used:
            return True
        if scan_suffix(file) or file.suffix in _NOT_READ or file.stem == "model":
            return False
        top, *below = file.relative_to(model.root).parts
        is_beside_code = not below or top in ("docs", "models") or (model.root / top) in code_folders
        if below and file.parent.name in mentioned and file.suffix in computed:
            return True
        return top == "configs" or file.name in mentioned or (is_beside_code and file.stat().st_size <= _SMALL)

    code_folders = {file.parent for file in files if file.suffix == ".py"}
    return list(filter(is_needed, files))


def _used_texts(model: Model) -> list[str]:
    """Return the texts from which the network and the transforms are built. They may name even a scan or weights."""
    config, parts = Config(model.inference.config), model.inference.parts
    used = [config[id] for id in config.reachable(parts.network, parts.preprocessing, parts.postprocessing)]
    if bundle := model.bundle:
        ids = bundle.config.reachable(*loader_transforms(bundle.config, bundle.ids.val_loader))
        used += [bundle.config[id] for id in ids]
    return [text for text in used if isinstance(text, str)]


def _names(*texts: str) -> set[str]:
    return {name for text in texts for name in re.split(r"""[/\\'"]""", text)}
