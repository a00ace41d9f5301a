"""Plan a run, write its folder, and train it."""

import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from bundle_trainer.bundle import Bundle
from bundle_trainer.data.case import Split
from bundle_trainer.data.channels.naming import declared_channels
from bundle_trainer.data.dataset import Dataset
from bundle_trainer.data.legends import is_reordered
from bundle_trainer.devices import choose_compute
from bundle_trainer.errors import InputError, MetricMissed
from bundle_trainer.evaluation.leakage import with_seen_by_weights
from bundle_trainer.events import emit, without_repeats
from bundle_trainer.machine import take_start
from bundle_trainer.model.making import make_model, trained_for
from bundle_trainer.rewriting.adapt import adapt
from bundle_trainer.rewriting.checks import require_parts
from bundle_trainer.rewriting.draft import unknown_by
from bundle_trainer.runs import Run
from bundle_trainer.runs.weights import refuse_damaged
from bundle_trainer.settings import Settings, flag
from bundle_trainer.tasks import Task
from bundle_trainer.tasks.guess import task_of_run
from bundle_trainer.tasks.spec import as_described
from bundle_trainer.training.batch_size import fitting_batch_size
from bundle_trainer.training.checking import adaptation_for, checked_split
from bundle_trainer.training.configure import configured
from bundle_trainer.training.hooks import preview
from bundle_trainer.training.launch import launch
from bundle_trainer.training.launch.slurm import write_script
from bundle_trainer.training.plan import Plan, make_plan
from bundle_trainer.training.rounds import origin_of
from bundle_trainer.training.run_folder import choose_folder, moved_to, write_plan


def plan_run(bundle: Path | str | None, settings: Settings, callback_objects: list[Any]) -> Plan:
    origin = origin_of(bundle, settings)
    with configured(origin.bundle, origin.settings, origin.data) as (root, chosen):
        return plan_from(root, chosen, origin.data, callback_objects, origin.is_own, origin.earlier)


def plan_from(
    bundle: Path | str,
    settings: Settings,
    data: Dataset,
    callback_objects: list[Any],
    is_own: bool,
    earlier: Run | None = None,
) -> Plan:
    """A bundle that `is_own` was planned, and the run will keep it. After an `earlier` run, its classes stay."""
    compute = choose_compute(settings)
    found = Bundle.read(bundle, settings, distributed=compute.world_size > 1)
    require_parts(found)
    folder = choose_folder(found, settings.out)
    callbacks, unread = preview(found, settings, compute, callback_objects)
    if settings.weights:
        refuse_damaged(settings.weights)
    if settings.weights and not settings.allow_pickle:  # Unpickling runs code, so it is left to the worker.
        from bundle_trainer.model.weights import read_weights

        read_weights(settings.weights)
    settings = as_described(settings, found, goes_on=earlier is not None)
    task = task_of_run(found, settings)
    data = data.under(settings, declared_channels(found.metadata))
    adaptation = earlier.record.adaptation if earlier else adaptation_for(found, task, data)
    split = with_seen_by_weights(
        _cases(adapt(found, adaptation)[0], task, data), settings, found.start_weights(settings)
    )
    if split.train and not split.val and found.ids.evaluator and settings.val_split is None:
        settings = settings.replace(val_split=0, val_data=())
    planned = make_plan(found, task, split, settings, compute, folder, adaptation)
    model = make_model(found, task, split, settings, adaptation)
    if settings.weights and is_reordered(channels := trained_for(settings.weights)[1], model.channels):
        raise InputError(
            f"These weights take {', '.join(channels)}, but would be given {', '.join(model.channels)}. "
            "Repeat --images for each channel, in their order."
        )
    for text in dict.fromkeys([*planned.warnings, *model.inference.warnings]):
        emit("warning", text)
    planned = moved_to(planned, folder, with_bundle=is_own)
    return replace(planned, model=model, callbacks=tuple(callbacks), unread_callbacks=tuple(unread))


def with_batch_size(bundle: Path | str, settings: Settings, data: Dataset, callback_objects: list[Any]) -> Settings:
    """Return the settings with a number in the place of `--batch-size auto`."""
    if settings.batch_size != "auto":
        return settings
    planned = plan_from(bundle, settings, data, callback_objects, is_own=False)
    return settings.replace(batch_size=fitting_batch_size(planned))


def tried(planned: Plan) -> Plan:
    """Return a plan whose labels have been through the bundle's transforms, which planning alone never runs."""
    from bundle_trainer.verification.labels import with_tried_labels

    model, split, settings = planned.model, planned.split, planned.record.settings
    assert model
    if settings.regions or unknown_by(settings, split):
        from bundle_trainer.verification.ignored_voxels import try_ignoring
        from bundle_trainer.verification.loss import try_loss

        try_loss(model, split, settings)
        try_ignoring(model, split, settings)
    return replace(planned, model=with_tried_labels(model, split, settings))


def _cases(bundle: Bundle, task: Task, data: Dataset) -> Split:
    settings = data.settings
    if not settings.data:
        for name in ("val_split", "fold", "folds", "split_seed", "group_by", "limit"):
            if getattr(settings, name) is not None and not (
                name == "val_split" and settings.val_split in (0, "bundle")
            ):
                raise InputError(f"{flag(name)} works on the cases of --data. Add --data, or drop {flag(name)}.")
        if not settings.val_data:
            for name in ("images", "labels", "align_images", "skip_bad"):
                if getattr(settings, name):
                    raise InputError(f"{flag(name)} works on the cases of --data. Add --data, or drop {flag(name)}.")
            return Split()
    if settings.folds and settings.fold is None:
        emit("notice", f"This is fold 0 of {settings.folds}. `bt train` and `api.cross_validate` train them all.")
    return checked_split(bundle, task, data)


def prepare_run(bundle: Path | str | None, settings: Settings, callback_objects: list[Any]) -> Run:
    origin = origin_of(bundle, settings)
    with without_repeats(), configured(origin.bundle, origin.settings, origin.data) as (root, chosen):
        chosen = with_batch_size(root, chosen, origin.data, callback_objects)
        planned = plan_from(root, chosen, origin.data, callback_objects, origin.is_own, origin.earlier)
        run = write_plan(tried(planned))
    train, val = len(planned.split.train), len(planned.split.val)
    cases = f"{train} cases, with {val} more for validation," if train else "its own data,"
    emit("notice", f"Plan: {planned.bundle.name} on {cases} using {planned.record.compute}.")
    if planned.record.settings.slurm:
        emit("notice", f"Submit it with: sbatch {shlex.quote(str(write_script(run)))}")
    return run


def train_run(bundle: Path | str | None, settings: Settings, callback_objects: list[Any]) -> Run:
    started = take_start()

    @contextmanager
    def claim() -> Iterator[Run]:
        run = prepare_run(bundle, settings, callback_objects)
        with run.lock():
            yield run

    if settings.slurm:
        return prepare_run(bundle, settings, callback_objects)
    return require_min_metric(launch(claim, settings, started, callback_objects))


def require_min_metric(run: Run) -> Run:
    if missed := run.record.missed_min_metric:
        raise MetricMissed(missed)
    return run
