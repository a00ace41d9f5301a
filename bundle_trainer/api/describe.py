"""Describe a bundle, or this machine."""

import platform
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bundle_trainer.bundle import Bundle
from bundle_trainer.bundle.discovery import Ids
from bundle_trainer.machine import usable_cores
from bundle_trainer.runs.record import installed_version, versions
from bundle_trainer.settings import settle
from bundle_trainer.tasks.guess import decide_task


@dataclass(frozen=True)
class Description:
    """What a bundle expects, and what was discovered in it."""

    name: str
    version: str | None
    description: str | None
    configs: tuple[Path, ...]
    multi_gpu_config: Path | None
    inputs: dict[str, dict[str, Any]]
    classes: list[str]
    ids: Ids
    epochs: int | None
    weights: Path | None
    missing_packages: list[str]
    # Named by the metadata, which is often wrong, but not seen to be used in training.
    listed_packages: list[str]
    migrations: tuple[str, ...] = ()
    task: str = "unknown"


def inspect(bundle: Path | str, **options: Any) -> Description:
    """Describe a bundle without running any of its code. `options` may be `config`, `set` and `id`."""
    settings = settle(None, options)
    found = Bundle.read(bundle, settings)
    metadata, missing = found.metadata, found.missing_packages()
    listed = [metadata.get(f"{kind}_packages_version") for kind in ("required", "optional")]
    names = {name for packages in listed if isinstance(packages, dict) for name in packages}
    return Description(
        name=str(metadata.get("name") or found.name),
        version=metadata.get("version"),
        description=metadata.get("description"),
        configs=found.files,
        multi_gpu_config=found.overlay,
        inputs=found.data_format("inputs"),
        classes=found.classes,
        ids=found.ids,
        epochs=found.config.value(found.ids.epochs) if found.ids.epochs else None,
        weights=found.weights,
        missing_packages=missing,
        listed_packages=sorted(name for name in names - set(missing) if not installed_version(name)),
        migrations=found.migrations,
        task=str(decide_task(found, settings.task)),
    )


def env() -> dict[str, Any]:
    """Return the versions and devices that a bug report should name."""
    import psutil
    import torch

    gpus = [torch.cuda.get_device_properties(number) for number in range(torch.cuda.device_count())]
    return versions() | {
        "platform": platform.platform(),
        "cores": usable_cores(),
        "memory": f"{psutil.virtual_memory().total / 2**30:.0f} GiB",
        "cuda": torch.version.cuda,
        "gpus": [f"{number}: {gpu.name}, {gpu.total_memory / 2**30:.0f} GiB" for number, gpu in enumerate(gpus)],
        "mps": torch.backends.mps.is_available(),
    }
