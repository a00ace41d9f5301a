"""Name the files of an export that hold or run its model, and the packages that its inference config needs."""

import sys
from collections.abc import Mapping
from pathlib import Path

from bundle_trainer.bundle.config import Config
from bundle_trainer.bundle.ensemble import fold_files
from bundle_trainer.bundle.inference import WEIGHTS
from bundle_trainer.bundle.requirements import distribution_of, outside_modules
from bundle_trainer.data.names import PICTURES
from bundle_trainer.data.seen_scans import SEEN_SCANS
from bundle_trainer.export.programs import FORMATS
from bundle_trainer.export.script import SCRIPT
from bundle_trainer.export.usage import Usage
from bundle_trainer.runs.record import installed_version

FILES, PACKAGES = "shipped_files", "required_packages_version"
# The metadata has keys of their own for these.
_ALWAYS = {"monai", "torch", "numpy"}


def shipped_files(folds: int, sizes: Mapping[str, str], has_script: bool, knows_scans: bool) -> dict[str, str]:
    """Return what each file holds. `sizes` has those that the network takes in each of the formats."""
    files = {WEIGHTS: "The weights" if folds == 1 else "The first fold's weights"}
    if folds > 1:
        files |= {file: f"The weights of fold {fold}" for fold, file in enumerate(fold_files(folds))}
    network = "The network alone" if folds == 1 else "The mean of the folds' networks"
    files |= {FORMATS[name].file: f"{network}, as {name}, for {size}" for name, size in sizes.items()}
    if knows_scans:
        files[f"models/{SEEN_SCANS}"] = "A hash of each training and validation scan, by which `bt` finds data leakage"
    return files | ({SCRIPT: "All steps from an image to its mask, without MONAI"} if has_script else {})


def needed_packages(root: Path, inference: Config, usage: Usage) -> dict[str, str]:
    """Return each package that the card's command needs beside MONAI, with the version that was at hand."""
    modules = outside_modules(root, inference, "initialize", "run", "finalize") | {"fire", "ignite"}
    modules |= {"yaml"} if not usage.configs[0].endswith(".json") else set()
    if usage.layout:
        modules.add("PIL" if usage.layout.ending in PICTURES else "nibabel")
    names = sorted(map(distribution_of, modules - _ALWAYS - sys.stdlib_module_names))
    return {name: installed_version(name) or "unknown" for name in names}
