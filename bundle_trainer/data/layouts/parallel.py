"""Read folders that lie side by side and hold equal file names, each for one field of the cases."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from bundle_trainer.data.case import Case
from bundle_trainer.data.groups import slice_order
from bundle_trainer.data.layouts.tree import Entry
from bundle_trainer.data.names import PICTURES, new_case, scan_suffix, stem, visible_files
from bundle_trainer.data.spacing import with_spacing
from bundle_trainer.errors import InputError, suggest


def read_parallel(root: Path, folders: Mapping[str, str], spacing: Path | str | None = None) -> list[dict[str, Any]]:
    """Return the fields of each case, in the order of their names. `folders` gives each field's folder."""
    root = Path(os.path.normpath(root.expanduser().absolute()))
    files = {field: _by_name(root, folder) for field, folder in folders.items()}
    names = sorted({name for found in files.values() for name in found}, key=slice_order)
    for field, found in files.items():
        if missing := [name for name in names if name not in found]:
            other = next(each[missing[0]] for each in files.values() if missing[0] in each)
            raise InputError(
                f"{root / folders[field]} has no file named like {other} ({len(missing):,} missing in all). "
                "Add it, or move that file away."
            )
    cases = [new_case({field: found[name] for field, found in files.items()}) for name in names]
    return [dict(case.fields) for case in with_spacing(cases, root, root / spacing if spacing else None)]


def _by_name(root: Path, name: str) -> dict[str, str]:
    if not (folder := root / name).is_dir():
        present = sorted(path.name for path in root.iterdir() if path.is_dir()) if root.is_dir() else []
        raise InputError(f"{folder} is not a folder. {suggest(name, present) if present else 'Correct the root.'}")
    found: dict[str, str] = {}
    for file in filter(scan_suffix, map(str, visible_files(folder))):
        if found.setdefault(stem(file), file) != file:
            raise InputError(f"{found[stem(file)]} and {file} have one name. Keep one of them.")
    if not found:
        raise InputError(f"{folder} holds no pictures or arrays. Name the folder that does.")
    return found


def further_fields(images: Sequence[Entry], unpaired: Sequence[Entry]) -> dict[Entry, dict[str, Entry]]:
    """Return each image's namesakes in the folders beside its own. A folder counts only if it serves every image."""
    namesakes: dict[tuple[tuple[str, ...], str], dict[str, Entry]] = {}
    for entry in unpaired:
        if entry.folders and scan_suffix(entry.path) in (*PICTURES, ".npy"):
            namesakes.setdefault((entry.folders[:-1], entry.stem), {})[entry.folders[-1]] = entry
    found = {image: namesakes.get((image.folders[:-1], image.stem), {}) if image.folders else {} for image in images}
    everywhere = set.intersection(*map(set, found.values())) if found else set()
    names = sorted(everywhere - {"image", "label", "spacing"})
    return {image: {name: beside[name] for name in names} for image, beside in found.items()}


def with_fields(case: Case, further: Mapping[str, Entry]) -> Case:
    return replace(case, fields={**case.fields, **{name: entry.path for name, entry in further.items()}})
