"""A trained network with all that it takes to use it, from a run or from a bundle."""

from collections.abc import Mapping
from contextlib import chdir
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from bundle_trainer.bundle import Bundle, head
from bundle_trainer.bundle.config import Config
from bundle_trainer.bundle.merge import SUFFIXES, merge, read_mapping
from bundle_trainer.errors import InputError
from bundle_trainer.inference import config as inference_config
from bundle_trainer.plan import labels
from bundle_trainer.plan.adapt import adapt, adapt_config
from bundle_trainer.plan.classes import class_names
from bundle_trainer.runs import Run, sources
from bundle_trainer.runs.events import emit
from bundle_trainer.settings import Settings
from bundle_trainer.tasks import Task
from bundle_trainer.tasks.guess import decide_inference_task, decide_task


@dataclass(frozen=True)
class Model:
    """`inference` is a config that stock MONAI runs. `bundle` is its training side, where it has one.

    `restored` gives the value in
    the user's files for each value that `--label-map` changed.
    """

    root: Path
    weights: Path
    metadata: dict[str, Any]
    inference: Config
    names: tuple[str, ...]
    task: Task
    bundle: Bundle | None = None
    run: Run | None = None
    restored: Mapping[int, int] = field(default_factory=dict)

    @property
    def values(self) -> list[int]:
        """The label value behind each output, after `--label-map`."""
        values = head.described(self.metadata, "outputs").get("label_values")
        return values if isinstance(values, list) and len(values) == len(self.names) else list(range(len(self.names)))

    @classmethod
    def of_run(cls, run: Run) -> "Model":
        record = run.record
        if not run.model.exists():
            raise InputError(f"{run.folder} has no weights yet. Train it with: {run.command('resume')}")
        record.require_bundle()
        own = {path: mark for path, mark in run.read("sources.json").items() if _is_code(Path(path), record.bundle)}
        if changes := sources.changes(own):
            emit("warning", f"The bundle is not as it was in training: {'; '.join(changes[:5])}.")
        with chdir(record.directory):
            trained = Bundle.read(record.bundle, record.settings)
            original = Bundle.read(record.bundle, record.settings.replace(set={})) if trained.overridden else trained
        task = decide_task(trained, record.settings.task)
        adapted = adapt(trained, task, record.adaptation)[0]
        inference = inference_config.for_training(original, trained, task)
        if adaptation := record.adaptation:
            adapt_config(
                inference, task, adaptation, inference_config.network_id(inference), [["preprocessing"]], labelled=False
            )
            if adaptation.names and task.label_is_mask:
                labels.decode(inference, task, adaptation, "postprocessing", ["preprocessing"])
        profile = run.read("findings.json")["profile"] or {}
        restored = _restored(record.settings.label_map, profile.get("raw_values"))
        if task.label_is_mask:
            labels.relabel(inference, restored, "postprocessing", ["preprocessing"])
        count = head.size(adapted.config, adapted.ids.network, head.OUTPUTS)
        names = class_names(record, adapted.metadata, task, run.split, adapted.config, count)
        return cls(record.bundle, run.model, adapted.metadata, inference, names, task, adapted, run, restored)

    @classmethod
    def of_bundle(cls, folder: Path, settings: Settings) -> "Model":
        """`settings` may name other weights, and `set` ids of the training config or, without one, of inference."""
        root = folder.expanduser().resolve()
        trains = inference_config.config_file(root, "train") or settings.config
        if not trains and not inference_config.config_file(root, "inference"):
            raise InputError(f"{root} is neither a run nor a bundle: it has no run.json and no configs/inference.json.")
        weights = settings.weights or root / "models" / "model.pt"
        if not weights.exists():
            raise InputError(f"{weights} does not exist. Download the bundle's weights, train it, or give --weights.")
        file = root / "configs" / "metadata.json"
        metadata, bundle = read_mapping(file) if file.exists() else {}, None
        if trains:
            bundle = Bundle.read(root, settings)
            task = decide_task(bundle, settings.task)
            inference = inference_config.for_training(Bundle.read(root, settings.replace(set={})), bundle, task)
        else:
            inference = merge(
                [*filter(None, [inference_config.config_file(root, "inference")])], settings.set, root
            ).config
            task = decide_inference_task(inference, inference_config.network_id(inference), metadata, settings.task)
            if task.label_is_mask:
                inference_config.require_masks(inference, task.overlap)
        count = head.size(inference, inference_config.network_id(inference), head.OUTPUTS)
        return cls(root, weights, metadata, inference, head.output_names(metadata, count), task, bundle)


def _is_code(path: Path, root: Path) -> bool:
    return path.is_relative_to(root) and path.suffix in (".py", *SUFFIXES)


def _restored(label_map: Mapping[int, int], in_files: list[int] | None) -> dict[int, int]:
    """Undo the map where one value of the files became one class. A class that was merged keeps its new value."""
    origins: dict[int, list[int]] = {}
    for value in in_files or ():
        origins.setdefault(label_map.get(value, value), []).append(value)
    restored = {new: old[0] for new, old in origins.items() if len(old) == 1 and old != [new]}
    taken = origins.keys() - restored.keys()
    return {} if taken.intersection(restored.values()) else restored
