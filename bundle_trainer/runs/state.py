"""The states of a run, what a request to resume makes of each, and the way back if a resume comes to nothing.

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

import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from bundle_trainer.errors import InputError
from bundle_trainer.files import atomic_write
from bundle_trainer.runs.record import Record
from bundle_trainer.runs.run import BEFORE, VALIDATION, Run
from bundle_trainer.settings import Settings

DEVICES = ("device", "gpus", "procs")
_LIMITS = ("epochs", "max_iterations", "time_limit")
# All that changes before the first new weights or checkpoint. The record comes last, as it vouches for the others.
_FILES = ("config.json", "sources.json", "model.json", "metrics.jsonl", BEFORE, VALIDATION, "run.json")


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


class Undo:
    """Remembers a run before a resume changes it. `with_bundle` adds its copy of the bundle."""

    def __init__(self, run: Run, with_bundle: bool) -> None:
        self.run, self._with_bundle = run, with_bundle
        self.status, self._saved = run.record.status, _saved(run)
        copied = [path for path in run.bundle_copy.rglob("*") if path.is_file()] if with_bundle else []
        paths = [*copied, *(run.folder / name for name in _FILES)]
        self._contents = {path: _content(path) for path in paths}

    @property
    def is_possible(self) -> bool:
        """Tell whether the run has saved nothing new since."""
        return _saved(self.run) == self._saved

    def apply(self) -> None:
        self.run.update(replanning=True)
        if self._with_bundle:
            shutil.rmtree(self.run.bundle_copy, ignore_errors=True)
        for path, content in self._contents.items():
            if content is None:
                path.unlink(missing_ok=True)
            elif content != _content(path):
                path.parent.mkdir(parents=True, exist_ok=True)
                with atomic_write(path) as file:
                    file.write(content)


def is_due(undos: Sequence[Undo], error: Exception) -> bool:
    """Undo what was refused, and what would leave a finished run failed. A planned run just records its failure."""
    before = {undo.status for undo in undos}
    is_refusal = isinstance(error, InputError) and before != {"planned"}
    return (is_refusal or before == {"finished"}) and all(undo.is_possible for undo in undos)


def _content(path: Path) -> bytes | None:
    return path.read_bytes() if path.exists() else None


def _saved(run: Run) -> list[tuple[Path, int]]:
    return [(path, path.stat().st_mtime_ns) for path in (*run.checkpoints, *run.model.parent.glob("*.pt"))]
