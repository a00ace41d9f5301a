"""A MONAI bundle as `bt` reads it: metadata, one merged config, and the ids of its parts."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bundle_trainer.bundle import code, contents, dangling, forms
from bundle_trainer.bundle.config import Config
from bundle_trainer.bundle.contents import class_names, data_format, read_metadata
from bundle_trainer.bundle.discovery import USUAL_RUN_IDS, Ids, PartNotFound, discover
from bundle_trainer.bundle.label_reading import skip_stop_at_zero
from bundle_trainer.bundle.merge import BrokenMacro, merge
from bundle_trainer.bundle.requirements import missing_packages
from bundle_trainer.errors import InputError
from bundle_trainer.settings import Settings


@dataclass(frozen=True)
class Bundle:
    """A bundle with the user's `--config`, `--set` and `--id` applied. Reading one runs none of its code."""

    root: Path
    metadata: dict[str, Any]
    files: tuple[Path, ...]
    overlay: Path | None
    config: Config
    ids: Ids
    migrations: tuple[str, ...] = ()

    @classmethod
    def read(cls, root: Path | str, settings: Settings | None = None, *, distributed: bool = False) -> "Bundle":
        """Read a bundle. With `distributed`, its multi-GPU overlay is merged in, below the user's values."""
        settings = settings or Settings()
        root = Path(root).expanduser().resolve()
        if not root.is_dir():
            raise InputError(f"{root} is not a folder. Give the bundle's folder, or make one with `bt new seg3d DIR`.")
        files = [contents.locate(root, name) for name in settings.config] or [forms.default_config(root)]
        overlay = None if any(map(contents.is_overlay, files)) else contents.overlay_of(files)
        if distributed and overlay:
            # A later stage builds on the earlier stage's overlay too.
            files = [each for file in files for each in (file, contents.overlay_of([file])) if each]
        try:
            config, overridden, migrations = merge(files, settings.set, root)
        except BrokenMacro as error:
            if found := dangling.dangling_macros(error.config):
                raise InputError(dangling.explain(root, files, error.config, found)) from None
            raise
        if "bundle_root" not in overridden:
            config["bundle_root"] = code.literal(str(root))
        skip_stop_at_zero(config)
        metadata = read_metadata(root)
        try:
            ids = discover(config, settings.id)
        except PartNotFound:
            # A part cannot be found, or named with --id, if the reference to it leads nowhere.
            if found := dangling.dangling_in(config, metadata, config.reachable(*USUAL_RUN_IDS)):
                raise InputError(dangling.explain(root, files, config, found)) from None
            if "trainer" not in settings.id and not forms.may_have_trainer(root, config):
                raise forms.unsupported(root, files) from None
            raise
        return cls(root, metadata, tuple(files), overlay, config, ids, migrations)

    @property
    def name(self) -> str:
        return self.root.name

    @property
    def overridden(self) -> tuple[str, ...]:
        """The ids in `config` that hold a value from `--set`."""
        return tuple(self.config.overridden.values())

    @property
    def weights(self) -> Path | None:
        """The bundle's own pretrained weights, if it has any. Each stage has the file that its saver names."""
        names = []
        if self.files[0].stem.startswith("train_"):
            savers = [id for id in self.ids.savers if self.ids.network in self.config.reachable(f"{id}#save_dict")]
            names = [self.config.value(f"{id}#{kind}_filename") for id in savers for kind in ("key_metric", "final")]
        paths = (self.root / "models" / name for name in (*names, "model.pt") if isinstance(name, str))
        return next((path for path in paths if path.exists() or path.is_symlink()), None)

    def start_weights(self, settings: Settings) -> Path | None:
        return settings.weights or (self.weights if settings.pretrained else None)

    def data_format(self, side: str) -> dict[str, dict[str, Any]]:
        return data_format(self.metadata, side)

    @property
    def classes(self) -> list[str]:
        return class_names(self.metadata)

    def missing_packages(self) -> list[str]:
        return missing_packages(self.root, self.config, "initialize", self.ids.run)

    def explain(self, found: Sequence[dangling.Dangling]) -> str:
        """Say what these references lack, and what would mend them."""
        # An overlay that `bt` merged in is none that the user has to name.
        named = [file for file in self.files if not (self.overlay and contents.is_overlay(file))]
        return dangling.explain(self.root, named, self.config, found)
