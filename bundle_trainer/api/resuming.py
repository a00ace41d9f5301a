"""Start a planned run, continue a broken one, or extend a finished one."""

from collections.abc import Iterator
from contextlib import chdir, contextmanager
from pathlib import Path
from typing import Any

from bundle_trainer.api.label_trials import with_tried_labels
from bundle_trainer.api.previews import require_objects
from bundle_trainer.api.training import require_min_metric
from bundle_trainer.bundle import Bundle
from bundle_trainer.bundle.code import literal
from bundle_trainer.data import fingerprints
from bundle_trainer.errors import InputError, suggest
from bundle_trainer.files import write_json
from bundle_trainer.launch import launch
from bundle_trainer.launch.devices import choose_compute
from bundle_trainer.machine import take_start
from bundle_trainer.plan import make_plan
from bundle_trainer.plan.draft import RUN_FOLDER
from bundle_trainer.plan.folder import keep_model
from bundle_trainer.plan.model import make_model
from bundle_trainer.runs import Run
from bundle_trainer.runs.events import Listener, emit, listening
from bundle_trainer.runs.record import Compute, Record, versions
from bundle_trainer.settings import Settings, flag
from bundle_trainer.settings.callback_specs import is_stand_in
from bundle_trainer.settings.groups import RESUMABLE
from bundle_trainer.tasks.guess import decide_task
from bundle_trainer.worker.extensions import set_objects_apart

_LIMITS = ("epochs", "max_iterations", "time_limit")
_DEVICES = ("device", "gpus", "procs")
_IN_CONFIG = ("epochs", "time_limit", "batch_size")


def resume(run: Run | Path | str, *, force: bool = False, on_event: Listener | None = None, **options: Any) -> Run:
    """Continue a run from its saved plan and split, and return it finished.

    `options` may change the settings in `RESUMABLE`. `force` accepts data or a bundle that has changed, and
    settings that this version does not know.
    `callback` takes the objects that the run was started with, if any.
    """
    started = take_start()
    opened = Run.open(run.folder if isinstance(run, Run) else run)
    held, objects = set_objects_apart({"callback": options.pop("callback", None) or ()})
    given = {name: value for name, value in options.items() if value is not None}
    for name in given.keys() - RESUMABLE:
        raise InputError(f"A resume cannot change {flag(name)}. {suggest(name, RESUMABLE)}")
    settings = _settings(opened.record, given)

    @contextmanager
    def claim() -> Iterator[Run]:
        with opened.lock():
            _reopen(opened, settings, given, force, objects)
            yield opened

    with listening(on_event):
        if any(each not in filter(is_stand_in, settings.callback) for each in held["callback"]):
            raise InputError("A resume cannot change the callbacks. Give only the objects that the run began with.")
        return require_min_metric(launch(claim, settings, started, objects))


def _settings(record: Record, given: dict[str, Any]) -> Settings:
    saved = record.settings
    reset: dict[str, Any] = {"nodes": 1, "node_rank": 0, "rendezvous": None, "slurm": False, "out": record.folder}
    if saved.slurm and record.compute.device == "cuda":
        reset |= {"device": "cuda", "gpus": None}
    if given.keys() & _DEVICES:
        reset |= {"device": "auto", "gpus": None, "procs": None}
    if given.get("amp") is False:
        reset["amp_dtype"] = None
    if record.status == "finished" and given.keys() & _LIMITS:
        # The limit that ended the run would end it again at once.
        reset |= {"max_iterations": None, "time_limit": None}
        if "time_limit" in given and record.epochs_done == record.epochs:
            reset["epochs"] = None
    return saved.replace(**reset | given)


def _reopen(run: Run, settings: Settings, given: dict[str, Any], force: bool, objects: list[Any]) -> None:
    """Bring the run folder up to date with where it lies and with what the user now asks."""
    record = run.record
    changed = {name for name in _LIMITS if getattr(settings, name) != getattr(record.settings, name)}
    if settings.epochs == record.epochs and not record.stopped_by:
        changed.discard("epochs")
    if record.status == "finished":
        cut_short = record.stopped_by and given.keys() & _LIMITS and record.epochs_done <= (settings.epochs or 0)
        if not (changed or "time_limit" in given or cut_short):
            emit("notice", f"The run has already finished. To train longer: {run.command('resume')} --epochs N")
            run.warn_of_unknown_keys()
            run.update(settings=record.settings.replace(min_metric=settings.min_metric))
            return
    extends = bool(changed) or "time_limit" in given or record.status == "finished"
    whole_epochs = record.epochs_done - (record.stopped_by in ("--max-iterations", "--time-limit"))
    if (
        extends
        and (settings.epochs or record.epochs or 0) <= whole_epochs
        and (settings.epochs or not settings.time_limit)
    ):
        raise InputError(f"The run has done {record.epochs_done} epochs. --epochs is the new total, so give more.")
    if not force:
        run.refuse_unknown_settings()
    run.warn_of_unknown_keys()
    if record.status == "running":
        emit("notice", "The run was killed without warning. If you did not do that, it may have run out of memory.")

    compute = choose_compute(settings)
    require_objects(settings, compute, objects)
    forced = _check_sources(run, record, force)
    if record.status != "planned" and compute.world_size != record.world_size:
        emit(
            "warning",
            f"The run had {record.world_size} and now has {compute.world_size} processes. Each keeps its batch size, "
            "so the total batch and the steps in an epoch change, and the result will differ from an unbroken run's.",
        )
    now = versions()
    if others := [f"{name} {was} to {now.get(name)}" for name, was in record.versions.items() if now.get(name) != was]:
        emit("warning", f"Versions have changed since the run began: {', '.join(others)}.")

    replan = forced or any(getattr(settings, name) != getattr(record.settings, name) for name in _IN_CONFIG)
    if forced or not record.stores_model:
        _store_model(run, record, settings)
    if replan or (compute.device, compute.world_size > 1) != (record.compute.device, record.world_size > 1):
        record = _replan(run, record, settings, compute)
    else:
        write_json(run.config_file, run.read("config.json") | {RUN_FOLDER: literal(str(run.folder))})
    for name in ("models", "checkpoints", "outputs"):  # An archive may have left out the empty ones.
        (run.folder / name).mkdir(exist_ok=True)
    run.update(
        status="interrupted" if record.status == "finished" else record.status,
        settings=settings,
        compute=compute,
        world_size=compute.world_size,
        ids=record.ids,
        stores_model=True,
        epochs=settings.epochs or record.epochs,
        leg=record.extension_count + extends,
    )


def _check_sources(run: Run, record: Record, force: bool) -> bool:
    """Tell whether changed files were accepted."""
    record.require_bundle()
    saved = run.read("sources.json")
    if not (changes := fingerprints.changes(saved)):
        return False
    listed = "".join(f"\n  {change}" for change in changes[:10]) + f"\n  and {len(changes) - 10} more" * (
        len(changes) > 10
    )
    if not force:
        raise InputError(
            f"Files have changed since the run was planned:{listed}\n"
            "Put them back, or pass --force to train on with them as they are."
        )
    emit("warning", f"Training on with changed files:{listed}")
    write_json(run.folder / "sources.json", fingerprints.fingerprints(map(Path, saved)))
    return True


def _store_model(run: Run, record: Record, settings: Settings) -> None:
    """Make the model from the bundle as it will train from now on. The worker then proves it."""
    with chdir(record.directory):
        bundle = Bundle.read(record.bundle, settings)
        model = make_model(bundle, decide_task(bundle, settings.task), run.split, settings, record.adaptation)
    keep_model(run, with_tried_labels(model, run.split, settings.replace(check=False)))


def _replan(run: Run, record: Record, settings: Settings, compute: Compute) -> Record:
    """Write `config.json` again for other devices or another length, with the same cases."""
    split = run.split
    with chdir(record.directory):
        bundle = Bundle.read(record.bundle, settings, distributed=compute.world_size > 1)
    planned = make_plan(bundle, run.stored_model.task, split, settings, compute, run.folder, record.adaptation)
    for text in planned.warnings:
        emit("warning", text)
    write_json(run.config_file, planned.config)
    return record.model_copy(update={"ids": bundle.ids})
