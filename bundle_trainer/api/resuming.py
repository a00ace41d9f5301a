"""Start a planned run, continue a broken one, or extend a finished one."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from bundle_trainer.api.reopening import decide
from bundle_trainer.api.training import require_min_metric
from bundle_trainer.errors import InputError, suggest
from bundle_trainer.files import remove_unfinished
from bundle_trainer.launch import launch
from bundle_trainer.machine import take_start
from bundle_trainer.report import ensure_report
from bundle_trainer.runs import Run, undo
from bundle_trainer.runs.events import Listener, emit, listening
from bundle_trainer.runs.folder import Folder
from bundle_trainer.runs.state import requested_settings
from bundle_trainer.settings import flag
from bundle_trainer.settings.callback_specs import is_stand_in
from bundle_trainer.settings.groups import RESUMABLE
from bundle_trainer.worker.extensions import set_objects_apart
from bundle_trainer.worker.signals import StopSignal


def resume(run: Run | Path | str, *, force: bool = False, on_event: Listener | None = None, **options: Any) -> Run:
    """Continue a run from its saved plan and split, and return it finished.

    `options` may change the settings in `RESUMABLE`. `force` accepts data or a bundle that has changed, the loss of
    the best weights, and settings that this version does not know.
    `callback` takes the objects that the run was started with, if any.
    """
    opened = Run.open(run.folder if isinstance(run, Run) else run)
    given, objects = read_options(opened, options)
    with listening(on_event):
        return require_min_metric(continue_run(opened, given, force, objects, StopSignal()))


def read_options(run: Run, options: Mapping[str, Any]) -> tuple[dict[str, Any], list[Any]]:
    """Return the settings that a resume was given, and its callback objects."""
    held, objects = set_objects_apart({"callback": options.get("callback") or ()})
    given = {name: value for name, value in options.items() if value is not None and name != "callback"}
    for name in given.keys() - RESUMABLE:
        raise InputError(f"A resume cannot change {flag(name)}. {suggest(name, RESUMABLE)}")
    if given.get("batch_size") == "auto":
        raise InputError("--batch-size auto is for a new run. To change this one's, give a number.")
    if any(each not in filter(is_stand_in, run.record.settings.callback) for each in held["callback"]):
        raise InputError("A resume cannot change the callbacks. Give only the objects that the run began with.")
    return given, objects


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
                if undo.is_due([way_back], error):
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
