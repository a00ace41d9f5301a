"""Runs that belong together: the folds of a cross-validation."""

import json
import statistics
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from bundle_trainer.data.wording import plural
from bundle_trainer.errors import InputError
from bundle_trainer.files import write_json
from bundle_trainer.runs.folder import Folder
from bundle_trainer.runs.record import FORMAT, Record, Status
from bundle_trainer.runs.run import Run
from bundle_trainer.runs.state import DEVICES
from bundle_trainer.runs.upgrade import refuse_later_format
from bundle_trainer.settings import flag
from bundle_trainer.settings.groups import FLAGS, RESUMABLE

SUMMARY = "folds.json"
_SHARED = [
    name for name in FLAGS if name not in (*RESUMABLE, "fold", "out", "nodes", "node_rank", "rendezvous", "slurm")
]
_LEAST_ADVANCED_FIRST: tuple[Status, ...] = ("running", "failed", "interrupted", "planned", "finished")


@dataclass(frozen=True)
class Request:
    """What a resume asks of every run of a group. With `spares_finished`, its time limit is for the others alone."""

    options: dict[str, Any] = field(default_factory=dict)
    force: bool = False
    spares_finished: bool = False

    def options_for(self, record: Record) -> dict[str, Any]:
        """Leave out the limits that would make a run go on, although it has done all that the group is asked."""
        is_whole = record.epochs_done == record.epochs and record.stopped_by not in ("--max-iterations", "--time-limit")
        has_done_it = is_whole and self.options.get("epochs") == record.epochs
        idle = ("epochs", "time_limit") if has_done_it else ("time_limit",) * self.spares_finished
        return {name: each for name, each in self.options.items() if record.status != "finished" or name not in idle}

    def then(self, later: "Request") -> "Request":
        replaced = DEVICES if later.options.keys() & DEVICES else ()
        earlier = {name: value for name, value in self.options.items() if name not in replaced}
        return Request(
            earlier | later.options, self.force or later.force, self.spares_finished or later.spares_finished
        )


@dataclass(frozen=True)
class RunGroup(Folder):
    """A folder with the runs `fold_0`, `fold_1` and so on. Like a run, it reads the disk for every answer."""

    @classmethod
    def find(cls, folder: Path | str) -> "RunGroup | None":
        """Return the group in a folder, if it holds one. One of a later format is refused."""
        group = cls(Path(folder).expanduser().resolve())
        if not ((group.folder / SUMMARY).is_file() and any(group.folder.glob("fold_*/"))):
            return None
        with suppress(OSError, ValueError):  # The runs can still predict, and a resume names the damaged file.
            refuse_later_format(json.loads((group.folder / SUMMARY).read_bytes()), group.folder)
        return group

    def place(self, number: int) -> Path:
        return self.folder / f"fold_{number}"

    @property
    def runs(self) -> list[Run]:
        return [self._fold(number) for number in range(self._fold(0).record.settings.folds or 0)]

    def _fold(self, number: int) -> Run:
        place = self.place(number)
        if not place.is_dir():
            raise InputError(f"{place} is gone. Restore it from a backup, or use the other folds one by one.")
        run = Run.open(place)
        if (held := run.record.settings.fold) != number:
            raise InputError(f"{place} holds fold {held}, not fold {number}. Restore the right one from a backup.")
        return run

    @property
    def min_metric(self) -> float | None:
        value = self.read(SUMMARY)["min_metric"]
        return None if value is None else float(value)

    @property
    def request(self) -> Request | None:
        """What a resume has asked for, until every run has it in its own record."""
        stored = self.read(SUMMARY).get("request")
        return Request(stored["options"], stored["force"], stored.get("spares_finished", False)) if stored else None

    @property
    def status(self) -> Status:
        states = {run.status for run in self.runs}
        if self.request:
            states.add("interrupted")
        return next(status for status in _LEAST_ADVANCED_FIRST if status in states)

    def summary(self) -> dict[str, Any]:
        """Return each fold's best score and, once all have finished, their mean and sample standard deviation."""
        runs, status = self.runs, self.status
        bests = [run.record.best for run in runs]
        values = [best.value for best in bests if best]
        whole = status == "finished" and len(values) == len(runs)
        return {
            "format": FORMAT,
            "status": status,
            "folder": str(self.folder),
            "metric": next((best.metric for best in bests if best), None),
            "mean": statistics.fmean(values) if whole else None,
            "std": statistics.stdev(values) if whole else None,
            "min_metric": self.min_metric,
            "folds": [
                {"fold": fold, "folder": str(run.folder), "status": run.status, "best": best and best.model_dump()}
                for fold, (run, best) in enumerate(zip(runs, bests, strict=True))
            ],
        }

    def create(self, min_metric: float | None) -> None:
        write_json(self.folder / SUMMARY, {"format": FORMAT, "status": "planned", "min_metric": min_metric})

    def store(self, request: Request | None, min_metric: float | None) -> None:
        """Store what is asked of the group. Keys that a later version wrote stay."""
        content = self.read(SUMMARY) | {"min_metric": min_metric}
        content.pop("request", None)
        self._write(content | {"request": asdict(request)} if request else content)

    def refresh(self) -> None:
        """Store the summary, for scripts. `bt` itself asks the runs."""
        self._write(self.read(SUMMARY) | self.summary())

    def _write(self, content: dict[str, Any]) -> None:
        if content != self.read(SUMMARY):
            write_json(self.folder / SUMMARY, content)

    @property
    def missed_min_metric(self) -> str | None:
        """Say how the mean of a finished group misses `--min-metric`, if it does."""
        least, summary = self.min_metric, self.summary()
        best, mean = self.runs[0].record.best, summary["mean"]
        if least is None or summary["status"] != "finished":
            return None
        if best is None or mean is None:
            return f"The folds gave no mean score, which misses --min-metric {least:g}."
        if best.model_copy(update={"value": mean}).is_worse_than(least):
            return f"The mean {best.metric}, {mean:.4f}, misses --min-metric {least:g}."
        return None

    @property
    def caveat(self) -> str | None:
        """Say why the runs' weights are not those of a finished cross-validation, if they are not."""
        runs = self.runs
        if behind := [run for run in runs if run.status != "finished"]:
            states = "; ".join(f"{run.folder.name} is {run.progress}" for run in behind)
            return (
                f"The cross-validation has not finished: {states}. Every fold counts alike all the same. "
                f"To finish it: {self.command('resume')}"
            )
        first = runs[0].record.settings
        for run in runs[1:]:
            own = run.record.settings
            if other := [flag(name) for name in _SHARED if getattr(own, name) != getattr(first, name)]:
                return f"{run.folder.name} was trained with another {', '.join(other)} than fold_0, and counts alike."
        # Under a time limit, each fold's count follows from its pace.
        by_time = all(run.record.settings.time_limit for run in runs)
        if len({run.record.epochs for run in runs}) > 1 and not by_time:
            lengths = ", ".join(str(run.record.epochs) for run in runs)
            longest = max(run.record.epochs or 0 for run in runs)
            return (
                f"The folds were trained to different lengths: {lengths} epochs. Every fold counts alike all the same. "
                f"To give each {plural(longest, 'epoch')}: {self.command('resume')} --epochs {longest}"
            )
        return None


def open_runs(folder: Path | str) -> Run | RunGroup:
    """Return the run or the group in a folder. Both have `runs`, `status` and `caveat`."""
    return RunGroup.find(folder) or Run.open(folder)


def open_one_run(folder: Path | str, reason: str) -> Run:
    """Return the run in a folder. A group is refused for `reason`, which ends by asking for one of its runs."""
    found = open_runs(folder)
    if isinstance(found, RunGroup):
        raise InputError(f"{reason}, such as {found.place(0)}.")
    return found
