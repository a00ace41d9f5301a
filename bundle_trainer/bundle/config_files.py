"""Find the config files in a bundle's folder, by their names alone."""

import re
import shlex
from collections.abc import Iterable, Sequence
from pathlib import Path

from bundle_trainer.bundle.merge import SUFFIXES
from bundle_trainer.errors import InputError


def configs_in(folder: Path) -> list[Path]:
    return sorted(file for file in folder.glob("[!.]*") if file.suffix in SUFFIXES and file.stem != "metadata")


def config_file(root: Path, stem: str) -> Path | None:
    """Return the bundle's config of this name, whether it is JSON or YAML."""
    files = (root / "configs" / f"{stem}{suffix}" for suffix in SUFFIXES)
    return next((file for file in files if file.is_file()), None)


def locate(root: Path, name: Path) -> Path:
    """Return the file that `--config` names."""
    for candidate in (root / "configs" / name, root / name, name.expanduser().absolute()):
        if candidate.is_file():
            return candidate
    raise InputError(f"--config {name}: no such file. The bundle's configs are {names(configs_in(root / 'configs'))}.")


def is_overlay(file: Path) -> bool:
    """Tell whether a config is meant for several GPUs."""
    return bool(re.search(r"multi_?gpu|mgpu", file.stem))


def overlay_of(files: Sequence[Path]) -> Path | None:
    """Return the overlay of the last config that has one: multi_gpu_train.json for train.json."""
    for file in reversed(files):
        for candidate in configs_in(file.parent):
            if candidate.stem == f"multi_gpu_{file.stem}":
                return candidate
    return None


def names(files: Iterable[Path]) -> str:
    return ", ".join(file.name for file in files) or "none"


def as_flags(root: Path, files: Iterable[Path]) -> str:
    """Return what the user types to merge these files."""
    typed = (file.name if file.parent == root / "configs" else str(file) for file in files)
    return " ".join(f"--config {shlex.quote(name)}" for name in typed)
