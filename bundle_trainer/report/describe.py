"""Describe a bundle, or this machine."""

import platform
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from bundle_trainer.bundle import Bundle, head
from bundle_trainer.bundle.config import Config
from bundle_trainer.bundle.contents import class_names, data_format, listed_packages, read_metadata
from bundle_trainer.bundle.dangling import dangling_in
from bundle_trainer.bundle.discovery import Ids
from bundle_trainer.bundle.forms import Form, InStages, Outline, Unsupported
from bundle_trainer.errors import InputError
from bundle_trainer.machine import usable_cores
from bundle_trainer.runs.record import installed_version, versions
from bundle_trainer.settings import Settings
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
    # None where there is no trainer, or one in each of the `stages`.
    ids: Ids | None
    epochs: int | None
    weights: Path | None
    missing_packages: list[str]
    # Named by the metadata, which is often wrong, but not seen to be used in training.
    listed_packages: list[str]
    migrations: tuple[str, ...] = ()
    task: str = "unknown"
    # The network's class.
    network: str | None = None
    form: Form = "config"
    # What stands in the way of `bt train` with these configs.
    obstacle: str | None = None
    stages: tuple["Description", ...] = ()


def describe_bundle(root: Path, settings: Settings) -> Description:
    try:
        return _trainable(Bundle.read(root, settings), settings)
    except InStages as staged:
        return _in_stages(root, settings, staged)
    except Unsupported as unsupported:
        return _without_trainer(root, settings, unsupported)


def _from_metadata(root: Path, missing: list[str]) -> Description:
    metadata = read_metadata(root)
    return Description(
        name=str(metadata.get("name") or root.name),
        version=metadata.get("version"),
        description=metadata.get("description"),
        configs=(),
        multi_gpu_config=None,
        inputs=data_format(metadata, "inputs"),
        classes=class_names(metadata),
        ids=None,
        epochs=None,
        weights=None,
        missing_packages=missing,
        listed_packages=sorted(
            name for name in listed_packages(metadata) - set(missing) if not installed_version(name)
        ),
    )


def _trainable(bundle: Bundle, settings: Settings) -> Description:
    config, ids = bundle.config, bundle.ids
    dangling = dangling_in(config, bundle.metadata, config.reachable("initialize", ids.run, "finalize"))
    return replace(
        _from_metadata(bundle.root, bundle.missing_packages()),
        configs=bundle.files,
        multi_gpu_config=bundle.overlay,
        ids=ids,
        epochs=config.value(ids.epochs) if ids.epochs else None,
        weights=bundle.weights,
        migrations=bundle.migrations,
        task=str(decide_task(bundle, settings.task)),
        network=_network_class(config, ids.network),
        obstacle=bundle.explain(dangling) if dangling else None,
    )


def _in_stages(root: Path, settings: Settings, staged: InStages) -> Description:
    stages = []
    for files in staged.stages:
        try:
            stages.append(_trainable(Bundle.read(root, settings.replace(config=files)), settings))
        except InputError as error:  # As when --set names an id that only another stage has.
            stages.append(replace(_from_metadata(root, []), configs=tuple(files), obstacle=str(error)))
    if not any(stage.ids for stage in stages):
        raise InputError(stages[0].obstacle)
    missing = sorted({name for stage in stages for name in stage.missing_packages})
    configs = tuple(dict.fromkeys(file for stage in stages for file in stage.configs))
    return replace(
        _from_metadata(root, missing), configs=configs, form="stages", obstacle=str(staged), stages=tuple(stages)
    )


def _without_trainer(root: Path, settings: Settings, unsupported: Unsupported) -> Description:
    outline = Outline.read(root, unsupported.files, settings.set)
    stated = _from_metadata(root, outline.missing_packages())
    return replace(
        stated,
        configs=tuple(unsupported.files),
        inputs=stated.inputs or outline.inputs,
        classes=stated.classes or outline.classes,
        epochs=outline.epochs,
        weights=outline.weights,
        migrations=outline.migrations,
        network=_network_class(outline.config, outline.network),
        form=unsupported.form,
        obstacle=str(unsupported),
    )


def _network_class(config: Config, network: str | None) -> str | None:
    definition = head.definition(config, network) if network else None
    return config.kind(definition) if definition else None


def describe_machine() -> dict[str, Any]:
    import psutil
    import torch

    from bundle_trainer.devices.cuda import faults_of

    numbers = range(torch.cuda.device_count())
    faults = faults_of(numbers)

    def described(number: int) -> str:
        if number in faults:
            return f"{number}: cannot be used: {faults[number]}"
        gpu = torch.cuda.get_device_properties(number)
        return f"{number}: {gpu.name}, {gpu.total_memory / 2**30:.0f} GiB"

    return versions() | {
        "platform": platform.platform(),
        "cores": usable_cores(),
        "memory": f"{psutil.virtual_memory().total / 2**30:.0f} GiB",
        "cuda": torch.version.cuda,
        "gpus": list(map(described, numbers)),
        "mps": torch.backends.mps.is_available(),
    }
