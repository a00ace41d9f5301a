"""Make the `Model` of a planned run, of a run of format 1, or of a bundle."""

import copy
import logging
import os
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import chdir
from pathlib import Path
from typing import Any

from bundle_trainer.bundle import Bundle, code, head
from bundle_trainer.bundle.config import Config
from bundle_trainer.bundle.contents import config_file, how_to_get, read_metadata
from bundle_trainer.bundle.ensemble import undo_ensemble
from bundle_trainer.bundle.inference import find_parts
from bundle_trainer.bundle.label_reading import LabelReading
from bundle_trainer.bundle.merge import SUFFIXES, merge
from bundle_trainer.bundle.transforms import loader_steps
from bundle_trainer.data import fingerprints
from bundle_trainer.data.case import Split
from bundle_trainer.data.channels.naming import (
    ALIASES,
    declared_aliases,
    declared_channels,
    is_numbered,
    is_renumbered,
    name_channels,
)
from bundle_trainer.data.channels.ordering import as_declared
from bundle_trainer.data.labels import LabelMap
from bundle_trainer.data.layouts.datalist import read_json
from bundle_trainer.errors import InputError
from bundle_trainer.events import emit
from bundle_trainer.model import Inference, Model, Routes, Training, format_of, stored_model
from bundle_trainer.model.inference_config import inference_alone, inference_of
from bundle_trainer.rewriting.adapt import adapt
from bundle_trainer.rewriting.labels import converters
from bundle_trainer.rewriting.updates import routed
from bundle_trainer.runs import Run
from bundle_trainer.runs.record import Adaptation
from bundle_trainer.settings import Settings
from bundle_trainer.tasks import Task
from bundle_trainer.tasks.guess import decide_inference_task, decide_task


def make_model(found: Bundle, task: Task, split: Split, settings: Settings, adaptation: Adaptation | None) -> Model:
    """Return the model that training `found` will give. It lies in the bundle until a run stores it."""
    if found.overlay in found.files:  # A model runs in one process.
        found = Bundle.read(found.root, settings)
    bundle = adapt(found, adaptation)[0]
    config, engines = bundle.config, bundle.ids.engines[::-1]
    model = Model(
        root=bundle.root,
        weights=settings.weights or bundle.root / "models" / "model.pt",
        name=bundle.name,
        task=task,
        label_map=settings.label_map,
        align_images=settings.align_images,
        image_format=format_of([case.fields for case in split.train]) or _exported_format(bundle.metadata),
        profile=split.profile,
        named=_named(split, task, settings),
        adaptation=adaptation,
        routes=Routes(
            inputs=tuple(routed(config, engines, settings, "inputs")),
            outputs=settings.outputs,
            truth=tuple(routed(config, engines, settings, "truth")),
        ),
        allow_pickle=settings.allow_pickle,
        metadata=bundle.metadata,
        training=_training(bundle),
    )
    return completed(_with_channels(model, split, settings))


def trained_for(weights: Path) -> tuple[Sequence[str], Sequence[str]]:
    """Return the classes and the channels of the run or bundle in which these weights lie, if they do."""
    if (run := Run(home := weights.parent.parent)).model_file.is_file():
        model = stored_model(run)
        return model.classes, model.channels
    if (file := home / "configs" / "metadata.json").is_file() and isinstance(metadata := read_json(file), dict):
        return tuple(head.class_names(metadata)), declared_channels(metadata)
    return (), ()


def _exported_format(metadata: dict[str, Any]) -> str | None:
    return made.get("image_format") if isinstance(made := metadata.get("provenance"), dict) else None


def _named(split: Split, task: Task, settings: Settings) -> dict[int, str]:
    if task.labels.are_columns:
        return dict(enumerate(split.columns))
    return {} if split.segments else LabelMap(settings.label_map).names(split.classes)


def _with_channels(model: Model, split: Split, settings: Settings) -> Model:
    """Name the inputs as the cases do, else as the bundle does. The metadata carries the names into an export."""
    cases, declared = (*split.train, *split.val), declared_channels(model.metadata)
    if not cases:
        return model.replace(channels=declared, channel_aliases=declared_aliases(model.metadata))
    bundle, namings = model.bundle, name_channels(cases, settings.images)
    assert bundle
    count = head.size(bundle.config, bundle.ids.network, head.INPUTS) or len(declared)
    if own := as_declared(cases, declared):
        namings = tuple(dict.fromkeys((own, *namings)))
    elif all(map(is_numbered, namings)) and len(declared) == count > 1 and not (namings and is_numbered(declared)):
        namings = (declared, *(names for names in namings if len(names) == count))
    names, metadata = namings[0] if namings else (), copy.deepcopy(model.metadata)
    if names and count in (0, len(names)):
        inputs = metadata.setdefault("network_data_format", {}).setdefault("inputs", {})
        described = head.described(metadata, "inputs") or inputs.setdefault("image", {})
        described.update(num_channels=len(names), channel_def=head.channel_def(names))
        described.pop(ALIASES, None)
        if telling := [list(each) for each in namings[1:] if is_renumbered(each) or not is_numbered(each)]:
            described[ALIASES] = telling
    chosen = {"chosen_images": settings.images, "chosen_labels": settings.labels}
    return model.replace(channels=names, channel_aliases=namings[1:], metadata=metadata, **chosen)


def completed(model: Model, **evidence: Any) -> Model:
    """Return a model with the classes and the inference config that follow from its training and from `evidence`."""
    model = model.replace(evidence=model.evidence.model_copy(update=evidence))
    bundle = model.bundle
    assert bundle
    model = _with_classes(model, head.size(bundle.config, bundle.ids.network, head.OUTPUTS))
    try:
        inference = inference_of(model)
    except Exception as error:  # A config that `bt` cannot follow this far must still train.
        logging.getLogger("bundle_trainer").info("No inference config was made.", exc_info=True)
        inference = Inference(warnings=(f"`bt` cannot make an inference config for {model.name}: {error!r}",))
    return model.replace(inference=inference)


def model_of_run(run: Run) -> Model:
    """Return the stored model. A run of format 1 has none, so its model is made from the bundle as that is now."""
    record = run.record
    if record.stores_model:
        model = stored_model(run)
        if changes := fingerprints.changes(model.outside):
            emit("warning", f"The model reads files outside the run, and since training {'; '.join(changes[:5])}.")
        return model
    record.require_bundle()
    own = {path: mark for path, mark in run.read("sources.json").items() if _is_code(Path(path), record.bundle)}
    if changes := fingerprints.changes(own):
        emit("warning", f"The bundle is not as it was in training: {'; '.join(changes[:5])}.")
    with chdir(record.directory):
        bundle = Bundle.read(record.bundle, record.settings)
        task = decide_task(bundle, record.settings.task)
        model = make_model(bundle, task, run.split, record.settings, record.adaptation)
    return model.replace(weights=run.model, run=run.folder)


def model_of_bundle(root: Path, settings: Settings) -> Model:
    """`settings` may name other weights, and `set` ids of the training config or, without one, of inference."""
    file = config_file(root, "inference")
    if config_file(root, "train") or settings.config:
        bundle = Bundle.read(root, settings)
        # The bundle's own configs turn its outputs into label values, whatever the cases at hand may need.
        # Only the background of overlapping classes has no output, and gets its value from the export's map.
        task = decide_task(bundle, settings.task)
        own = LabelReading.of(bundle.metadata).label_map if task.labels.overlap else {}
        model = make_model(bundle, task, Split(), settings.replace(label_map=own, ignore_label=None), None)
    elif file:
        model = _inference_only(root, file, settings)
    else:
        raise InputError(f"{root} is neither a run nor a bundle: it has no run.json and no configs/inference.json.")
    if not model.weights.exists():
        remedy = "" if settings.weights else how_to_get(root)
        remedy = remedy or "Download the bundle's weights, train it, or give --weights."
        raise InputError(f"{model.weights} does not exist. {remedy}")
    return model


def _inference_only(root: Path, file: Path, settings: Settings) -> Model:
    config, _, migrations = merge([file], settings.set, root)
    undo_ensemble(config)
    parts, metadata = find_parts(config), read_metadata(root)
    model = Model(
        root=root,
        weights=settings.weights or root / "models" / "model.pt",
        name=root.name,
        task=decide_inference_task(config, parts.network, metadata, settings.task) if parts else Task(),
        channels=declared_channels(metadata),
        metadata=metadata,
    )
    if not parts:  # It can still run as it is.
        return model.replace(inference=Inference(config=config.content, file=file.name))
    model = _with_classes(model, head.size(config, parts.network, head.OUTPUTS))
    inference = inference_alone(model, config, parts, file.name)
    return model.replace(inference=inference.model_copy(update={"warnings": migrations}))


def _training(bundle: Bundle) -> Training:
    config = Config(bundle.config.content)
    original = merge(bundle.files, {}, bundle.root).config if bundle.overridden else config
    for id in bundle.overridden:  # A relative path of the user's starts where the command was given.
        if isinstance(text := config.get(id), str) and re.search(r"[./]", text) and os.path.exists(text):  # noqa: PTH110
            config[id] = code.literal(str(Path(text).absolute()))
    files = tuple(file.name for file in bundle.files)
    defaults = {id: original.get(given) for given, id in bundle.config.overridden.items()}
    return Training(config=config.content, ids=bundle.ids, files=files, defaults=defaults, migrations=bundle.migrations)


def _with_classes(model: Model, outputs: int | None) -> Model:
    """Name the classes and give each its label value. Where the data names a value, that is truer than the bundle."""
    task, table = model.task, model.evidence.labels
    outputs = model.evidence.outputs or outputs or len(head.output_names(model.metadata, None))
    count = task.class_count(outputs) if outputs else 0
    names = task.own_classes or head.output_names(model.metadata, count)
    if outputs == 1 < count and len(described := head.output_names(model.metadata, None)) == 1:
        names = (f"not {described[0]}", described[0])
    listed = head.described(model.metadata, "outputs").get("label_values")
    values = tuple(listed) if isinstance(listed, list) and len(listed) == count else task.default_values(count)
    values = task.values_in(table, values) if table and not model.labels.regions else values
    if task.labels.are_columns:
        names = tuple(model.named.get(output, name) for output, name in enumerate(names))
    elif task.classes_are_values and not listed and not (model.adaptation and model.adaptation.names):
        origins = Counter(table.values())
        is_converted = not table and _converts_labels(model)
        named = {} if is_converted else model.named
        names = tuple(
            named.get(value, name) if origins[(number,)] <= 1 else name
            for number, (value, name) in enumerate(zip(values, names, strict=True))
        )
    return model.replace(classes=head.distinct(names), values=values)


def _converts_labels(model: Model) -> bool:
    bundle = model.bundle
    return bool(bundle and converters(loader_steps(bundle.config, bundle.ids.train_loader), lambdas=False))


def _is_code(path: Path, root: Path) -> bool:
    return path.is_relative_to(root) and path.suffix in (".py", *SUFFIXES)
