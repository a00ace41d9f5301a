"""What the folds of a cross-validation and the trials of a sweep share: one folder, and requests to all their runs."""

import json
from abc import ABC, abstractmethod
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Self

from bundle_trainer.errors import InputError
from bundle_trainer.files import write_json
from bundle_trainer.runs.folder import Folder
from bundle_trainer.runs.record import FORMAT, Record, Status
from bundle_trainer.runs.run import Run
from bundle_trainer.runs.state import DEVICES
from bundle_trainer.runs.upgrade import refuse_later_format

LEAST_ADVANCED_FIRST: tuple[Status, ...] = ("running", "failed", "interrupted", "planned", "finished")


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
class RunGroup(Folder, ABC):
    """A folder of numbered runs. Like a run, it reads the disk for every answer."""

    # What one of its runs is called, and the file that makes the folder a group.
    member: ClassVar[str]
    file: ClassVar[str]

    @classmethod
    def find(cls, folder: Path | str) -> Self | None:
        """Return the group in a folder, if it holds one. One of a later format is refused."""
        group = cls(Path(folder).expanduser().resolve())
        if not ((group.folder / cls.file).is_file() and any(group.folder.glob(f"{cls.member}_*/"))):
            return None
        with suppress(OSError, ValueError):  # The runs can still predict, and a resume names the damaged file.
            refuse_later_format(json.loads((group.folder / cls.file).read_bytes()), group.folder)
        return group

    @property
    @abstractmethod
    def runs(self) -> list[Run]: ...

    @property
    @abstractmethod
    def status(self) -> Status: ...

    @abstractmethod
    def summary(self) -> dict[str, Any]: ...

    @property
    @abstractmethod
    def missed_min_metric(self) -> str | None:
        """Say how a finished group misses `--min-metric`, if it does."""

    def place(self, number: int) -> Path:
        return self.folder / f"{self.member}_{number}"

    def run(self, number: int) -> Run:
        if not (place := self.place(number)).is_dir():
            raise InputError(f"{place} is gone. Restore it from a backup, or use the other {self.member}s one by one.")
        return Run.open(place)

    @property
    def min_metric(self) -> float | None:
        value = self.read(self.file)["min_metric"]
        return None if value is None else float(value)

    @property
    def request(self) -> Request | None:
        """What a resume has asked for, until every run has it in its own record."""
        stored = self.read(self.file).get("request")
        return Request(stored["options"], stored["force"], stored.get("spares_finished", False)) if stored else None

    def create(self, min_metric: float | None, **more: Any) -> None:
        write_json(self.folder / self.file, {"format": FORMAT, "status": "planned", "min_metric": min_metric, **more})

    def store(self, request: Request | None, min_metric: float | None) -> None:
        """Store what is asked of the group. Keys that a later version wrote stay."""
        content = self.read(self.file) | {"min_metric": min_metric}
        content.pop("request", None)
        self._write(content | {"request": asdict(request)} if request else content)

    def refresh(self) -> None:
        """Store the summary, for scripts. `bt` itself asks the runs."""
        self.update(**self.summary())

    def update(self, **changes: Any) -> None:
        self._write(self.read(self.file) | changes)

    def _write(self, content: dict[str, Any]) -> None:
        if content != self.read(self.file):
            write_json(self.folder / self.file, content)
