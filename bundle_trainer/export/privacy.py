"""Keep the paths and the cases of the user, and of the parent's authors, out of an export."""

import json
import re
from collections import Counter
from pathlib import Path, PurePosixPath
from typing import Any

from bundle_trainer.bundle import code
from bundle_trainer.bundle.config import Config
from bundle_trainer.bundle.merge import SUFFIXES, read_mapping
from bundle_trainer.data.names import case_files, scan_suffix, stem, texts, words
from bundle_trainer.errors import InputError
from bundle_trainer.runs import Run

_TABLES = (".csv", ".tsv", ".xlsx")
_WEIGHT_SUFFIXES = (".pt", ".pth", ".ckpt", ".ts", ".safetensors")
# The folder of a bundle for a path whose id has one of these words. Any other path is taken for data.
_FOLDERS = {
    "eval": {"out", "output", "outputs", "result", "results", "log", "logs", "logdir", "outdir", "cache"},
    "models": {"ckpt", "checkpoint", "checkpoints", "model", "models", "weights", "save"},
}


def scrub(config: Config, parent: Path) -> None:
    """Move each absolute path into the bundle, and empty each list of scans. `parent` holds the bundle's files."""
    nodes = list(config.walk())
    for id, node in nodes:
        if id not in config:
            continue
        if path := code.absolute_path(node):
            if id == "bundle_root":
                config[id] = "."
            elif not any(code.appends(other, id) for _, other in nodes):
                config[id] = code.path_below("bundle_root", _place_in_bundle(id, path, parent))
        elif isinstance(node, list) and "_target_" not in repr(node) and names_scans(node):
            config[id] = []


def names_scans(node: Any) -> bool:
    return any(
        scan_suffix(text) and stem(text) and "*" not in text and not code.is_expression(text) for text in texts(node)
    )


def lists_cases(file: Path) -> bool:
    """Tell a list of cases from a config."""
    if file.suffix not in SUFFIXES:
        return file.suffix.lower() in _TABLES
    try:
        content = read_mapping(file)
    except InputError:
        return True  # A list, or nothing that MONAI could read.
    return "_target_" not in json.dumps(content) and names_scans(content)


def refuse_private(run: Run, root: Path) -> None:
    """The bundle's own code or expressions may name the user's files, and only the user can rewrite those."""
    private = _private_names(run)
    for file in root.rglob("*"):
        if file.is_file() and file.parent.name != "models":
            text = code.without_appended(file.read_text(encoding="utf-8", errors="replace"))
            if found := next((name for name in private if name in text), None):
                origin = run.bundle_copy if run.record.stores_model else run.record.bundle
                remedy = f"Remove that from {origin}, and export again."
                if run.record.stores_model and found in run.model_file.read_text(encoding="utf-8"):
                    remedy = f"Remove that from the configs in {run.model_file}, and export again."
                raise InputError(f"{file.relative_to(root)} would give away {found}. {remedy}")


def _place_in_bundle(id: str, path: str, parent: Path) -> str:
    """Return where in a bundle the thing at an absolute path belongs. A file stays a file."""
    whole = PurePosixPath(path.replace("\\", "/"))
    tails = ("/".join(whole.parts[start:]) for start in range(1, len(whole.parts)))
    is_file = bool(re.fullmatch(r"\.[A-Za-z]\w{0,10}", whole.suffix))
    if not re.fullmatch(r"[\w. -]+", whole.name):  # The name goes into code, where it must be plain text.
        is_file = False
    if is_file and (own := next((tail for tail in tails if (parent / tail).is_file()), None)):
        return own
    if is_file and whole.suffix in _WEIGHT_SUFFIXES:
        return f"models/{whole.name}"
    said = words(id.rpartition("#")[2])
    folder = next((folder for folder, signs in _FOLDERS.items() if signs.intersection(said)), "data")
    if is_file:
        return f"{folder}/{'example' + scan_suffix(path) if scan_suffix(path) else whole.name}"
    return f"{folder}/" if path.endswith("/") else folder


def _private_names(run: Run) -> set[str]:
    record, split = run.record, run.split
    files = [file for case in (*split.train, *split.val) for file in case_files(case.fields)]
    folders = {run.folder, record.bundle, *record.settings.data, *record.settings.val_data}
    folders |= {file.parent for file in files}
    # A name that many cases share, such as `image.nii.gz`, tells nothing.
    rare = {name for name, count in Counter(file.name for file in files).items() if len(name) > 8 and count <= 2}
    return rare | {str(folder) for folder in folders if len(folder.parts) > 2}
