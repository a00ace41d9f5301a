"""What a bundle's folder holds: its configs, its `metadata.json`, and the weights that `large_files.yml` lists."""

import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from bundle_trainer.bundle.merge import SUFFIXES, read_mapping
from bundle_trainer.errors import InputError

_ALSO = {"inference": ("infer", "predict", "prediction", "inference_config", "config_inference", "infer_config")}


def configs_in(folder: Path) -> list[Path]:
    return sorted(file for file in folder.glob("[!.]*") if file.suffix in SUFFIXES and file.stem != "metadata")


def config_file(root: Path, stem: str) -> Path | None:
    """Return the bundle's config of this name or a usual other one, whether it is JSON or YAML."""
    files = (root / "configs" / f"{each}{suffix}" for each in (stem, *_ALSO.get(stem, ())) for suffix in SUFFIXES)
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


def read_metadata(root: Path) -> dict[str, Any]:
    file = root / "configs" / "metadata.json"
    return read_mapping(file) if file.exists() else {}


def data_format(metadata: Mapping[str, Any], side: str) -> dict[str, dict[str, Any]]:
    """Return what the metadata says of each of the network's `inputs` or `outputs`."""
    formats = metadata.get("network_data_format")
    described = formats.get(side) if isinstance(formats, dict) else None
    items = described.items() if isinstance(described, dict) else ()
    return {name: item for name, item in items if isinstance(item, dict)}


def class_names(metadata: Mapping[str, Any]) -> list[str]:
    """Return the names of the first output's channels."""
    first = next(iter(data_format(metadata, "outputs").values()), {})
    names = first.get("channel_def")
    return [str(name).strip() for name in names.values()] if isinstance(names, dict) else []


def listed_packages(metadata: Mapping[str, Any]) -> set[str]:
    lists = [metadata.get(f"{kind}_packages_version") for kind in ("required", "optional")]
    return {name for packages in lists if isinstance(packages, dict) for name in packages}


def absent_weights(root: Path) -> dict[str, str]:
    """Return each file's address. The list only helps to give advice, so one that cannot be read counts as empty."""
    listed: dict[str, str] = {}
    for file in root.glob("large_files.*"):
        with suppress(yaml.YAMLError, OSError, LookupError, TypeError):
            entries = yaml.safe_load(file.read_bytes())["large_files"]
            listed |= {str(entry["path"]): str(entry.get("url", "")) for entry in entries}
    return {path: url for path, url in listed.items() if path.endswith((".pt", ".pth")) and not (root / path).exists()}


def how_to_get(root: Path) -> str:
    """Return a sentence if the bundle lacks weights that it lists."""
    if not (absent := absent_weights(root)):
        return ""
    files = [f"{path} ({url})" if "://" in url else path for path, url in absent.items()]
    return (
        f"The bundle lists {' and '.join(files[:3])}, which it lacks. "
        "A published bundle comes with its weights by: bt get NAME DIR"
    )
