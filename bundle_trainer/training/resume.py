"""Start a planned run, continue an interrupted one, or extend a finished one. Every refusal comes before any write."""

import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import chdir, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from bundle_trainer.bundle import Bundle
from bundle_trainer.bundle.discovery import Ids
from bundle_trainer.data import fingerprints
from bundle_trainer.data.case import finding_lines
from bundle_trainer.data.checks.check import check_split
from bundle_trainer.data.layouts.medmnist import unpack_again
from bundle_trainer.devices import choose_compute
from bundle_trainer.errors import InputError
from bundle_trainer.events import emit
from bundle_trainer.files import remove_unfinished, write_json
from bundle_trainer.machine import take_start
from bundle_trainer.model import Model, stored_model
from bundle_trainer.model.making import make_model
from bundle_trainer.report import ensure_report
from bundle_trainer.runs import Run, checkpoints, state, weights
from bundle_trainer.runs.folder import Folder
from bundle_trainer.runs.record import Compute, Record, versions
from bundle_trainer.runs.state import Undo, requested_settings
from bundle_trainer.runs.upgrade import stated
from bundle_trainer.settings import Settings
from bundle_trainer.tasks.guess import task_of_run
from bundle_trainer.training.hooks import require_objects
from bundle_trainer.training.launch import launch
from bundle_trainer.training.plan import make_plan
from bundle_trainer.training.prepare import require_min_metric
from bundle_trainer.training.rounds import tell_of_new_masks
from bundle_trainer.training.run_folder import keep_model, placed
from bundle_trainer.training.signals import StopSignal
from bundle_trainer.wording import plural

_IN_CONFIG = ("epochs", "time_limit", "batch_size", "speed")


@dataclass(frozen=True)
class ResumePlan:
    """The changes to a run's record, and the new content of its other files. None leaves a file as it is."""

    run: Run
    changes: dict[str, Any] = field(default_factory=dict)
    config: dict[str, Any] | None = None
    model: Model | None = None
    sources: dict[str, str | None] | None = None
    restores_weights: bool = False

    def prepare(self) -> Undo:
        """Restore `model.pt`, which nobody would want undone, and return the way back from all that follows."""
        if self.restores_weights:
            from bundle_trainer.model import run_weights

            run_weights.restore(self.run)
        return Undo(self.run, with_bundle=self.model is not None)

    def apply(self) -> None:
        """The record changes first. If a crash keeps the other files from following, `replanning` says so."""
        run = self.run
        if self.config is None:
            if self.changes:
                run.update(**self.changes)
            return
        replanning = self.model is not None or self.config != run.read("config.json")
        run.update(**{"kept": weights.as_found(run), **self.changes}, replanning=replanning)
        run.make_subfolders()
        if self.sources:
            run.accept_sources(self.sources)
        if self.model:
            keep_model(run, self.model)
        if replanning:
            write_json(run.config_file, self.config)
            run.update(stores_model=True, replanning=False)


def decide(run: Run, given: Mapping[str, Any], force: bool, objects: Sequence[Any]) -> ResumePlan:
    """Return what brings a run up to date with where it lies and with what the user now asks. Writes nothing."""
    record = run.record
    settings = state.requested_settings(record, given)
    extends = state.extends(record, settings, given)
    run.warn_of_flaws()
    if record.status != "planned":
        tell_of_new_masks(run)
    fault = weights.weights_fault(run)
    is_lost = fault is not None and _accept_loss(run, fault, force)
    restores = bool(fault) and not is_lost
    known, saved = run.sources, run.record.settings
    unpack_again((*saved.data, *saved.val_data), known)
    changed = fingerprints.changes(known)
    if record.status == "finished" and not (extends or is_lost or (changed and force)):
        return _left_finished(run, settings, changed, restores)

    has_checkpoint = _require_checkpoint(run, is_lost)
    if not force:
        run.refuse_unknown_settings()
    run.require_sound_files()
    if run.record.stores_model:
        stored_model(run)
    record.require_bundle()
    compute = choose_compute(settings)
    require_objects(settings, compute, objects)
    sources = _accepted_sources(run, changed, force) if changed else None
    _tell_differences(record, compute)

    changes: dict[str, Any] = {
        "status": "interrupted" if record.status in ("finished", "running") else record.status,
        "settings": settings,
        "compute": compute,
        "world_size": compute.world_size,
        "epochs": settings.epochs or record.epochs,
        "leg": record.extension_count + extends,
    }
    if sources:
        changes |= {"before": None, "forced": True}
    if sources or is_lost:  # Without a checkpoint, the weights are about to be trained again.
        changes |= {"best": None, "rescore": has_checkpoint, "revision": record.revision + 1}
    if is_lost:  # Format 1 has no checksum, and a damaged file must not be given one.
        changes["kept"] = record.kept

    model = _new_model(run, settings) if sources or record.replanning or not record.stores_model else None
    if model and sources and settings.check:
        _require_sound_cases(run, model, settings)
    if model and record.stores_model:
        _warn_of_idle_edits(stored_model(run), model)
    run.warn_of_newer_lists()
    resized = any(getattr(settings, name) != getattr(record.settings, name) for name in _IN_CONFIG)
    moved = (compute.device, compute.world_size > 1) != (record.compute.device, record.world_size > 1)
    if sources or record.replanning or resized or moved:
        config, changes["ids"] = _new_config(run, model or stored_model(run), settings, compute)
    else:
        config = placed(run.read("config.json"), record)
    return ResumePlan(run, changes, config, model, sources, restores)


def _accept_loss(run: Run, fault: str, force: bool) -> bool:
    """Tell whether the run goes on without its best weights. False means that they can be restored."""
    from bundle_trainer.model import run_weights

    if run_weights.can_restore(run):
        return False
    starts_anew = not run.checkpoints and not run.has_lost_checkpoints
    # An earlier resume has accepted the loss, and was stopped before it could replace them.
    was_accepted = run.record.rescore
    if not (starts_anew or ((force or was_accepted) and checkpoints.newest_intact(run))):
        raise run_weights.lost(run, fault)
    emit("warning", f"{run.model} {fault}, and its weights are lost. The run goes on without them.")
    return True


def _left_finished(run: Run, settings: Settings, changed: list[str], restores: bool) -> ResumePlan:
    if changed:
        stale = f"The score of {run.folder.name} is that of files that have changed since:{_listed(changed)}\n"
        if settings.min_metric is not None:
            raise InputError(f"{stale}So --min-metric cannot judge it. Put them back, or score it again with --force.")
        emit("warning", f"{stale}To score it again, pass --force.")
    saved = run.record.settings
    if settings.min_metric == saved.min_metric:
        return ResumePlan(run, restores_weights=restores)
    return ResumePlan(run, {"settings": saved.replace(min_metric=settings.min_metric)}, restores_weights=restores)


def _require_checkpoint(run: Run, weights_are_lost: bool) -> bool:
    """Tell whether there is a checkpoint to go on from. Only a run that never had one may start at epoch 1."""
    if checkpoints.newest_intact(run):
        return True
    if not (run.checkpoints or run.has_lost_checkpoints):
        return False
    record, folder = run.record, run.checkpoint_folder
    cause = f"Every checkpoint in {folder} is damaged" if run.checkpoints else f"The checkpoints in {folder} are gone"
    remedy = "train a new run"
    if run.model.exists() and not weights_are_lost:
        command = shlex.join(["bt", "train", str(record.bundle), "--weights", str(run.model)])
        remedy = f"start a new run from this one's weights, adding your --data and options to: {command}"
    raise InputError(
        f"{cause}, so the run cannot go on from its {plural(record.epochs_done, 'epoch')}. "
        f"Restore one from a backup, or {remedy}"
    )


def _accepted_sources(run: Run, changed: list[str], force: bool) -> dict[str, str | None]:
    if not force:
        raise InputError(
            f"Files have changed since the run was planned:{_listed(changed)}\n"
            "Put them back, or pass --force to train on with them as they are."
        )
    emit("warning", f"Training on with changed files:{_listed(changed)}")
    return fingerprints.fingerprints(map(Path, run.sources))


def _listed(lines: list[str]) -> str:
    shown = [*lines[:10], f"and {len(lines) - 10} more"] if len(lines) > 10 else lines
    return "".join(f"\n  {line}" for line in shown)


def _tell_differences(record: Record, compute: Compute) -> None:
    if record.status == "running":
        emit("notice", "The run was killed without warning. If you did not do that, it may have run out of memory.")
    if record.status != "planned" and compute.world_size != record.world_size:
        emit(
            "warning",
            f"The run had {record.world_size} and now has {compute.world_size} processes. Each keeps its batch size, "
            "so the total batch and the steps in an epoch change, and the result will differ from an unbroken run's.",
        )
    now = versions()
    if others := [f"{name} {was} to {now.get(name)}" for name, was in record.versions.items() if now.get(name) != was]:
        emit("warning", f"Versions have changed since the run began: {', '.join(others)}.")


def _require_sound_cases(run: Run, model: Model, settings: Settings) -> None:
    """Changed files get the check that new ones would."""
    from bundle_trainer.verification.labels import try_labels

    assert model.bundle
    split = replace(run.split, findings=())
    errors = finding_lines(check_split(split, settings, model.spec.expected).errors, "error")
    if (trial := try_labels(model, split, settings, training=True)) and trial.vanishes:
        errors.append(f"The labels vanish: {trial.describe(sorted(trial.targets))}.")
    if errors:
        raise InputError(f"The run cannot go on with its files as they are now:{_listed(errors)}\nFix them first.")


def _warn_of_idle_edits(before: Model, now: Model) -> None:
    """A checkpoint holds the optimizer's settings, and those of each schedule that is not built again."""
    if not (before.bundle and (bundle := now.bundle)):
        return
    old, new, ids = before.bundle.config, bundle.config, bundle.ids
    schedules = [id for id, _ in new.walk() if re.search("LR|Schedule$", str(new.kind(id)))]
    kept = [id for id in schedules if ids.epochs not in new.reachable(id, stop=ids.optimizers)]
    numbers = [id for id in new.reachable(*ids.optimizers, *kept, stop=[ids.network]) if type(new[id]) in (int, float)]
    if edits := [f"`{id}` stays {old[id]}" for id in numbers if id in old and old[id] != new[id]]:
        emit(
            "warning",
            f"The optimizer and its schedule go on from the checkpoint, so for them {' and '.join(edits)}. "
            f"To train with another value, start a new run with --weights {shlex.quote(str(before.weights))}",
        )


def _bundle_of(record: Record, settings: Settings, distributed: bool = False) -> Bundle:
    bundle = Bundle.read(record.bundle, settings, distributed=distributed)
    return replace(bundle, metadata=stated(bundle.metadata, record))


def _new_model(run: Run, settings: Settings) -> Model:
    """Make the model from the bundle as it will train from now on. The worker then proves it."""
    from bundle_trainer.verification.labels import with_tried_labels

    record = run.record
    with chdir(record.directory):
        bundle = _bundle_of(record, settings)
        model = make_model(bundle, task_of_run(bundle, settings), run.split, settings, record.adaptation)
    return with_tried_labels(model, run.split, settings.replace(check=False))


def _new_config(run: Run, model: Model, settings: Settings, compute: Compute) -> tuple[dict[str, Any], Ids]:
    """Plan the config again for other devices or another length, with the same cases."""
    record = run.record
    with chdir(record.directory):
        bundle = _bundle_of(record, settings, distributed=compute.world_size > 1)
    planned = make_plan(bundle, model.task, run.split, settings, compute, run.folder, record.adaptation)
    for text in planned.warnings:
        emit("warning", text)
    return planned.config, bundle.ids


def resume_run(run: Run, given: Mapping[str, Any], force: bool, objects: Sequence[Any]) -> Run:
    """Continue a run with the settings that are `given` anew, and hold it to `--min-metric`."""
    return require_min_metric(continue_run(run, given, force, objects, StopSignal()))


def continue_run(run: Run, given: Mapping[str, Any], force: bool, objects: Sequence[Any], stop: StopSignal) -> Run:
    started = take_start()

    @contextmanager
    def claim() -> Iterator[Run]:
        with run.lock():
            reopening = decide(run, given, force, objects)
            way_back = reopening.prepare()
            try:
                reopening.apply()
                if run.record.status == "finished":
                    say_finished(run)
                yield run
            except Exception as error:
                if state.is_due([way_back], error):
                    way_back.apply()
                    emit("notice", "Nothing new was saved, so the run is as it was.")
                raise
            tidy(run)

    return launch(claim, requested_settings(run.record, given), started, objects, stop)


def tidy(run: Run) -> None:
    """Clear up after a kill, which may also have come between a run's end and its report. The caller holds the lock."""
    remove_unfinished(run.folder)
    ensure_report(run)


def say_finished(target: Folder) -> None:
    emit("notice", f"The run has already finished. To train longer: {target.command('resume')} --epochs N")
