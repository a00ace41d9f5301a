"""The states of a run, and what a request to resume makes of each.

    planned ─▶ running ─▶ finished ─▶ interrupted, when it is extended or must be scored again
                 │  ▲
                 ▼  │
        interrupted, failed

A `RunGroup` is as far as the least advanced of its runs, except that a sweep goes on without a trial that has failed.
Through any sequence of commands, stops and kills:

1. Finished epochs are never lost. Those after the last sound checkpoint are trained again. Where a run's checkpoints
   are gone, it is refused rather than begun anew.
2. `best` is the score of `models/model.pt` on the validation cases as the run last accepted them. No command uses a
   `model.pt` that is not the recorded one.
3. A refusal leaves every byte alone, but for the log, and for a `model.pt` that was restored. Nor does a failure cost a
   run its being finished, unless something new was saved first.
4. A request to a group holds for all of its runs or for none, and is stored before any of them trains.
"""

from collections.abc import Mapping
from typing import Any

from bundle_trainer.errors import InputError
from bundle_trainer.runs.record import Record
from bundle_trainer.settings import Settings

DEVICES = ("device", "gpus", "procs")
_LIMITS = ("epochs", "max_iterations", "time_limit")


def requested_settings(record: Record, given: Mapping[str, Any]) -> Settings:
    """Return the settings that a run goes on with, after the options of a resume."""
    saved = record.settings
    reset: dict[str, Any] = {"nodes": 1, "node_rank": 0, "rendezvous": None, "slurm": False, "out": record.folder}
    if saved.slurm and record.compute.device == "cuda":
        reset |= {"device": "cuda", "gpus": None}
    if given.keys() & DEVICES:
        reset |= {"device": "auto", "gpus": None, "procs": None}
    if given.get("amp") is False:
        reset["amp_dtype"] = None
    if record.status == "finished" and given.keys() & _LIMITS:
        # The limit that ended the run would end it again at once.
        reset |= {"max_iterations": None, "time_limit": None}
        if "time_limit" in given and record.epochs_done == record.epochs:
            reset["epochs"] = None
    return saved.replace(**{**reset, **given})


def extends(record: Record, settings: Settings, given: Mapping[str, Any]) -> bool:
    """Tell whether a resume moves the run's end. An end that the run has passed already is refused."""
    changed = {name for name in _LIMITS if getattr(settings, name) != getattr(record.settings, name)}
    if settings.epochs == record.epochs and not record.stopped_by:
        changed.discard("epochs")
    was_cut_short = record.status == "finished" and record.stopped_by and record.epochs_done <= (settings.epochs or 0)
    if not (changed or "time_limit" in given or (was_cut_short and given.keys() & _LIMITS)):
        return False
    whole_epochs = record.epochs_done - (record.stopped_by in ("--max-iterations", "--time-limit"))
    time_decides = settings.time_limit and not settings.epochs
    if not time_decides and (settings.epochs or record.epochs or 0) <= whole_epochs:
        raise InputError(f"The run has done {record.epochs_done} epochs. --epochs is the new total, so give more.")
    return True
