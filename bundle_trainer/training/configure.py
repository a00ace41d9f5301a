"""Give cases a bundle of their own, or fit the user's bundle to them."""

import json
import math
import shlex
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from bundle_trainer.autoconfig import instances
from bundle_trainer.autoconfig.adapting import fit_bundle
from bundle_trainer.autoconfig.cohort import Cohort, best_orientation, summarise_cohort
from bundle_trainer.autoconfig.recipe import Choice
from bundle_trainer.autoconfig.resnets import ResNetLayout, imagenet_layout
from bundle_trainer.autoconfig.whole_images import Targets, plan_whole_images
from bundle_trainer.autoconfig.writing import write_bundle, write_whole_image_bundle
from bundle_trainer.bundle import Bundle
from bundle_trainer.data.case import Split
from bundle_trainer.data.channels.clues import described, modality, tokens
from bundle_trainer.data.channels.naming import declared_channels, is_numbered, name_channels
from bundle_trainer.data.checks.check import Check
from bundle_trainer.data.checks.facts import ImageFacts
from bundle_trainer.data.columns import column_profiles
from bundle_trainer.data.dataset import Dataset
from bundle_trainer.data.labels import LabelKind, LabelSchema
from bundle_trainer.data.names import paths
from bundle_trainer.data.undrawn import leave_classes_open
from bundle_trainer.devices import choose_compute
from bundle_trainer.devices.child import in_child
from bundle_trainer.errors import InputError
from bundle_trainer.events import emit, listening
from bundle_trainer.files import require_empty, staged_folder, write_json
from bundle_trainer.model.published import with_local_weights
from bundle_trainer.rewriting.classes import classes_of_images, classes_of_masks
from bundle_trainer.runs.record import OWN_BUNDLE, PLAN, Compute
from bundle_trainer.settings import Settings, flag
from bundle_trainer.tasks.guess import task_of_run
from bundle_trainer.tasks.spec import as_described
from bundle_trainer.training.cache.store import Store
from bundle_trainer.training.checking import surveyed
from bundle_trainer.training.run_folder import refuse_taken

Result = TypeVar("Result")
# The options that take the place of a planned value.
_OVERRULING = {"epochs": "epochs", "batch_size": "batch_size", "lr": "learning_rate"}


def write_planned_bundle(target: Path, settings: Settings) -> Path:
    require_empty(target)
    with staged_folder(target) as staging:
        _configure(staging, with_local_weights(settings), Dataset(settings))
    return target


@contextmanager
def configured(bundle: Path | str | None, settings: Settings, data: Dataset) -> Iterator[tuple[Path | str, Settings]]:
    """Yield the bundle to plan a run from, and its settings. One that is planned here lasts only for the block."""
    settings = with_local_weights(settings)
    if bundle is not None:
        if settings.gpu_memory:
            raise InputError("--gpu-memory is for a bundle that `bt` plans. Drop it, or leave out the bundle.")
        yield bundle, _adapted(bundle, settings, data) if settings.adapt else settings
        return
    if settings.out:
        refuse_taken(settings.out.resolve())
    with tempfile.TemporaryDirectory(prefix="bt-") as scratch:
        (folder := Path(scratch, OWN_BUNDLE)).mkdir()
        yield folder, _configure(folder, settings, data)


def _configure(folder: Path, settings: Settings, data: Dataset) -> Settings:
    """Write a bundle for the cases, and return the settings with what their description adds."""
    from bundle_trainer.autoconfig import device

    _refuse_unfit(settings)
    if settings.batch_size == "auto":  # The plan's own batch is chosen to fit.
        settings = settings.replace(batch_size=None)
    settings = as_described(settings, None)
    data = data.under(settings)
    kind = data.label_kind()
    check = surveyed(data, kind)
    orientation = best_orientation(_training_images(check).values())
    channels = _channel_names(check, settings)
    if kind:
        cohort = summarise_cohort(_training_images(check), {}, channels, {}, orientation=orientation)
        outputs, targets = _whole_image_targets(check.split, kind, settings)
        if kind == "measurements":
            extents = summarise_cohort(check.images, {}, channels, {}, orientation=orientation).extents
            targets = replace(targets, largest=tuple(map(max, zip(*extents, strict=True))))
        budget = _on_device(settings, device.measure_budget)
        imagenet = _imagenet_layout(settings) if cohort.rank == 2 and len(cohort.channels) in (1, 3) else None
        choices = plan_whole_images(cohort, _training_images(check).values(), targets, budget, imagenet)
        write_whole_image_bundle(folder, choices, cohort, outputs, channels)
    else:
        classes = classes_of_masks(check.split, settings)
        cohort = _cohort(check, classes, settings, orientation)
        cohort = instances.of_typical_object(cohort) if classes.numbered else cohort
        cache = math.inf if settings.speed == "off" else Store.default().capacity() or math.inf
        planning = partial(device.fitting_recipe, cohort, cache=cache, encoder=_imagenet_layout(settings))
        recipe = _on_device(settings, planning)
        if classes.numbered:
            recipe = instances.write_instance_bundle(folder, recipe, cohort, channels, check)
        else:
            write_bundle(folder, recipe, cohort, classes, channels)
        choices = recipe.choices
    _tell_plan(folder, choices, settings)
    return settings


def _tell_plan(folder: Path, choices: Sequence[Choice], settings: Settings) -> None:
    """Show each choice in short, and keep it with its reason for the report."""
    given = {id: f"--set {id}" for id in settings.set}
    given |= {id: flag(name) for name, id in _OVERRULING.items() if getattr(settings, name)}
    rows = []
    for choice in choices:
        options = ", ".join(given[id] for id in choice.values if id in given)
        value = (choice.summary or choice.reason) + f" (overruled by {options})" * bool(options)
        rows.append({"topic": choice.topic, "value": value, "reason": choice.reason})
    write_json(folder / PLAN, rows)
    table = {row["topic"]: row["value"] for row in rows}
    emit("notice", "\n".join(f"{topic}: {value}" for topic, value in table.items()), table=table)


def _whole_image_targets(split: Split, kind: LabelKind, settings: Settings) -> tuple[LabelSchema, Targets]:
    if settings.regions or (settings.classes and kind != "classes"):
        raise InputError(f"The labels are {kind}, so {'--regions' if settings.regions else '--classes'} cannot apply.")
    if kind == "classes":
        outputs, counts = classes_of_images(split, settings), Counter(case.fields.get("label") for case in split.train)
        return outputs, Targets(kind, outputs.names, counts=tuple(counts[value] for value in outputs.values))
    columns = column_profiles(split, split.train)
    names = tuple(column.name for column in columns)
    return LabelSchema(kind, names, tuple(range(len(names)))), Targets(kind, names, columns=columns)


def _imagenet_layout(settings: Settings) -> ResNetLayout | None:
    """Any other weights must fit the planned network as it is."""
    from bundle_trainer.model.weights import read_weights

    if not settings.weights or settings.allow_pickle:
        return None
    return imagenet_layout(read_weights(settings.weights))


def _refuse_unfit(settings: Settings) -> None:
    if not settings.data:
        raise InputError("Name a bundle to train, or give cases with --data PATH, from which one is planned.")
    for name in ("config", "id", "adapt"):
        if getattr(settings, name):
            raise InputError(f"{flag(name)} works on a bundle of yours. Name one, or drop {flag(name)}.")
    if settings.val_split == "bundle":
        raise InputError("--val-split bundle needs a bundle with cases of its own. Name one, or give a share.")
    if settings.task == "overlapping-segmentation" and not settings.regions:
        raise InputError("Without a bundle, classes overlap as --regions says. Add that, or drop --task.")
    if settings.task == "unknown":
        raise InputError("No bundle can be planned for --task unknown. Name a bundle, or another task.")


def _channel_names(check: Check, settings: Settings) -> tuple[str, ...]:
    """One file for each case has a name only if its description, or the name of every file, gives a modality."""
    namings = name_channels(check.split.train, settings.images)
    if namings and not is_numbered(namings[0]):
        return namings[0]
    files = [own for case in check.split.train if len(own := paths(case.fields.get("image"))) == 1]
    found = {modality(tokens(" ".join(described(own)) or Path(own[0]).name)) for own in files}
    return tuple(name for name in found if name) if len(found) == 1 else ()


def _training_images(check: Check) -> dict[str, ImageFacts]:
    cases = (*check.split.train, *check.split.unlabelled)
    images = {case.name: check.images[case.name] for case in cases if case.name in check.images}
    if not images:
        raise InputError("No training image is in a format that `bt` reads. `bt check --data PATH` tells why.")
    return images


def _cohort(check: Check, classes: LabelSchema, settings: Settings, orientation: str | None) -> Cohort:
    outputs = dict(zip(classes.names, classes.regions or [(value,) for value in classes.values], strict=True))
    in_files = {
        name: [raw for raw in classes.in_files if classes.label_map(raw) in values]
        for name, values in outputs.items()
        if classes.overlap or values != (0,)
    }
    channels = _channel_names(check, settings)
    images = _training_images(check)
    known = sum(share.voxels or 0 for share in check.profile.classes)
    voxels = sum(
        math.prod(check.images[case.name].shape)
        for case in (*check.split.train, *check.split.val)
        if case.name in check.images
    )
    lack_classes = leave_classes_open(check.split.train, settings.undrawn)
    return replace(
        summarise_cohort(images, check.anatomies, channels, in_files, classes.overlap, orientation, lack_classes),
        unlabelled=sum(case.name in images for case in check.split.unlabelled),
        has_gaps=settings.ignore_label is not None or "slices" in settings.undrawn,
        is_scribbled=settings.ignore_label is not None and 2 * known < voxels,
    )


def _on_device(settings: Settings, job: Callable[[Settings, Compute], Result]) -> Result:
    """Do a job that tries the training device. With a GPU, it must be one that pickles."""
    from bundle_trainer.autoconfig.device import is_elsewhere

    with listening(lambda event: None):  # Planning the run tells of the device.
        compute = choose_compute(settings)
    if is_elsewhere(settings, compute):
        if not settings.gpu_memory:
            raise InputError("--slurm cannot try the node's GPU. Say how large it is, as in --gpu-memory 24G.")
        emit("notice", "The plan is for a GPU that is not here, so its pace is a guess and no step has been tried.")
    elif compute.gpus:
        return in_child(job, settings, compute)
    return job(settings, compute)


def _adapted(root: Path | str, settings: Settings, data: Dataset) -> Settings:
    """Return the settings with `--adapt` spelled out as `--set`, under the user's own values."""
    if not settings.data:
        raise InputError("--adapt fits the bundle to the cases of --data. Add --data, or drop --adapt.")
    bundle = Bundle.read(root, settings)
    if not task_of_run(bundle, settings).labels.are_masks:
        raise InputError("--adapt needs a bundle that segments. Drop it, or name the task with --task.")
    settings = as_described(settings, bundle)
    check = surveyed(data.under(settings, declared_channels(bundle.metadata)))
    classes = classes_of_masks(check.split, settings.replace(classes=None))
    edits: dict[str, Any] = {}
    for choice in fit_bundle(bundle, partial(_cohort, check, classes, settings)):
        emit("notice", f"--adapt, {choice.topic.lower()}: {choice.reason}")
        for id, value in choice.values.items():
            emit("notice", f"    --set {shlex.quote(f'{id}={json.dumps(value)}')}")
        edits |= choice.values
    return settings.replace(adapt=False, set=edits | settings.set)
