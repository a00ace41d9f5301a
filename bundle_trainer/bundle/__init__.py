"""A MONAI bundle as `bt` reads it: metadata, one merged config, and the ids of its parts."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bundle_trainer.bundle import head
from bundle_trainer.bundle.config import Config, literal
from bundle_trainer.bundle.discovery import Ids, discover
from bundle_trainer.bundle.merge import SUFFIXES, merge, read_mapping
from bundle_trainer.bundle.requirements import missing_packages
from bundle_trainer.errors import InputError
from bundle_trainer.settings import Settings

_OVERLAY = re.compile(r"multi_?gpu|mgpu")
_WORKFLOW = re.compile(r"^class \w+\([\w.]*(Bundle|Pythonic)Workflow\)", re.MULTILINE)


@dataclass(frozen=True)
class Bundle:
    """A bundle with the user's `--config`, `--set` and `--id` applied. Reading one runs none of its code."""

    root: Path
    metadata: dict[str, Any]
    files: tuple[Path, ...]
    overlay: Path | None
    config: Config
    ids: Ids
    overridden: tuple[str, ...]
    migrations: tuple[str, ...] = ()

    @classmethod
    def read(cls, root: Path | str, settings: Settings | None = None, *, distributed: bool = False) -> "Bundle":
        """Read a bundle. With `distributed`, its multi-GPU overlay is merged in, below the user's values."""
        settings = settings or Settings()
        root = Path(root).expanduser().resolve()
        if not root.is_dir():
            raise InputError(f"{root} is not a folder. Give the bundle's folder, or make one with `bt new seg3d DIR`.")
        files = [_locate(root, name) for name in settings.config] or [_default_config(root)]
        overlay = None if any(_OVERLAY.search(file.stem) for file in files) else _overlay(files)
        if distributed and overlay:
            # A later stage builds on the earlier stage's overlay too.
            files = [each for file in files for each in (file, _overlay([file])) if each]
        config, overridden, migrations = merge(files, settings.set, root)
        if "bundle_root" not in overridden:
            config["bundle_root"] = literal(str(root))
        metadata_file = root / "configs" / "metadata.json"
        metadata = read_mapping(metadata_file) if metadata_file.exists() else {}
        return cls(root, metadata, tuple(files), overlay, config, discover(config, settings.id), overridden, migrations)

    @property
    def name(self) -> str:
        return self.root.name

    @property
    def weights(self) -> Path | None:
        """The bundle's own pretrained weights, if it has any. Each stage has the file that its saver names."""
        names = []
        if self.files[0].stem.startswith("train_"):
            savers = [id for id in self.ids.savers if self.ids.network in self.config.reachable(f"{id}#save_dict")]
            names = [self.config.value(f"{id}#{kind}_filename") for id in savers for kind in ("key_metric", "final")]
        paths = (self.root / "models" / name for name in (*names, "model.pt") if isinstance(name, str))
        return next((path for path in paths if path.exists() or path.is_symlink()), None)

    def data_format(self, side: str) -> dict[str, dict[str, Any]]:
        """Return what the metadata says of each of the network's `inputs` or `outputs`."""
        formats = self.metadata.get("network_data_format")
        described = formats.get(side) if isinstance(formats, dict) else None
        items = described.items() if isinstance(described, dict) else ()
        return {name: item for name, item in items if isinstance(item, dict)}

    @property
    def classes(self) -> list[str]:
        """The names of the first output's channels, from the metadata."""
        names = head.described(self.metadata, "outputs").get("channel_def")
        return [str(name).strip() for name in names.values()] if isinstance(names, dict) else []

    def missing_packages(self) -> list[str]:
        return missing_packages(self.root, self.config, "initialize", self.ids.run)


def _configs(folder: Path) -> list[Path]:
    return sorted(file for file in folder.glob("[!.]*") if file.suffix in SUFFIXES)


def _names(files: Iterable[Path]) -> str:
    return ", ".join(file.name for file in files if file.stem != "metadata") or "none"


def _default_config(root: Path) -> Path:
    configs = _configs(root / "configs")
    if found := [file for file in configs if file.stem == "train"]:
        return found[0]
    if not configs:
        raise InputError(f"{root} is not a MONAI bundle: it has no configs/train.json. Give the folder above configs/.")
    if stages := [file for file in configs if file.stem.startswith("train") and not _OVERLAY.search(file.stem)]:
        raise InputError(f"{root.name} trains in stages: {_names(stages)}. Choose one with --config.")
    if workflow := next((file for file in sorted(root.glob("scripts/*.py")) if _defines_workflow(file)), None):
        raise InputError(
            f"{root.name} has no training config: it runs the Python workflow in {workflow.relative_to(root)}, "
            "which `bt` cannot steer. Start it with `python -m monai.bundle run_workflow`, as its README says."
        )
    raise InputError(
        f"{root.name} has no configs/train.json, .yaml or .yml, so it may be for inference only. "
        f"If one of its configs trains ({_names(configs)}), name it with --config."
    )


def _defines_workflow(file: Path) -> bool:
    return file.is_file() and bool(_WORKFLOW.search(file.read_text(errors="replace")))


def _locate(root: Path, name: Path) -> Path:
    for candidate in (root / "configs" / name, root / name, name.expanduser().absolute()):
        if candidate.is_file():
            return candidate
    raise InputError(f"--config {name}: no such file. The bundle's configs are {_names(_configs(root / 'configs'))}.")


def _overlay(files: list[Path]) -> Path | None:
    """Return the overlay of the last config that has one: multi_gpu_train.json for train.json."""
    for file in reversed(files):
        for candidate in _configs(file.parent):
            if candidate.stem == f"multi_gpu_{file.stem}":
                return candidate
    return None
