"""The run folder: its files, its status and its lock."""

import json
import os
import shlex
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from bundle_trainer.data.case import Split
from bundle_trainer.data.saved import restore
from bundle_trainer.errors import InputError
from bundle_trainer.files import atomic_write, write_json
from bundle_trainer.runs.record import FORMAT, Record, Status

# Long enough for the loader workers of a killed run, which share its lock, to notice and leave.
_LOCK_PATIENCE = 3
# Scores per case and class: of the starting weights, and of the best validation.
BEFORE, VALIDATION = "before.json", "validation.json"
EVALUATIONS = "evaluations"


@dataclass(frozen=True)
class Run:
    """A run folder. Every property reads the disk, so it shows a live run as it is now."""

    folder: Path

    @classmethod
    def open(cls, folder: Path | str) -> "Run":
        run = cls(Path(folder).expanduser().resolve())
        if not (run.folder / "run.json").is_file():
            raise InputError(f"{run.folder} is not a run: it has no run.json. Give a folder that `bt train` made.")
        return run

    @property
    def record(self) -> Record:
        content = self.read("run.json")
        try:
            if content["format"] > FORMAT:
                raise InputError(f"{self.folder} has format {content['format']}, from a newer `bt`. Upgrade `bt`.")
            return Record.model_validate(content | {"folder": self.folder})
        except (ValueError, LookupError, TypeError) as error:
            raise InputError(f"{self.folder / 'run.json'} is damaged. Restore it from a backup.\n{error}") from None

    def update(self, **changes: Any) -> None:
        write_json(self.folder / "run.json", self.record.model_copy(update=changes).model_dump(mode="json"))

    def read(self, name: str) -> Any:
        """Return the content of one of the run's JSON files."""
        try:
            return json.loads((self.folder / name).read_bytes())
        except (OSError, ValueError) as error:
            raise InputError(f"Cannot read {self.folder / name}: {error}. Restore it from a backup.") from None

    @property
    def status(self) -> Status:
        """The recorded status, except that a killed run, which could not say so, counts as interrupted."""
        status = self.record.status
        return "interrupted" if status == "running" and not self.is_live() else status

    @property
    def config_file(self) -> Path:
        return self.folder / "config.json"

    @property
    def model(self) -> Path:
        return self.folder / "models" / "model.pt"

    @property
    def split(self) -> Split:
        """The cases that `--data` gave. Those that the bundle found for itself are left out."""
        return restore(self.read("split.json"), self.read("findings.json"))

    @property
    def weights_epoch(self) -> int:
        """The epoch that `model` is from."""
        record = self.record
        return record.best.epoch if record.best else record.epochs_done

    def scores(self, name: str) -> dict[str, Any] | None:
        """Return a file of scores, unless it is absent or later training has replaced the weights that it scored."""
        content = self.read(name) if (self.folder / name).exists() else None
        return content if content and content["epoch"] == self.weights_epoch else None

    @property
    def report(self) -> Path:
        return self.folder / "report.html"

    @property
    def log(self) -> Path:
        return self.folder / "train.log"

    @property
    def checkpoints(self) -> list[Path]:
        """The checkpoints, newest first."""
        return sorted((self.folder / "checkpoints").glob("[0-9]*.pt"), reverse=True)

    @property
    def metrics(self) -> list[dict[str, Any]]:
        """One row for each epoch. A line that a crash has damaged is left out."""
        file, rows = self.folder / "metrics.jsonl", []
        for line in file.read_bytes().split(b"\n")[:-1] if file.exists() else ():
            with suppress(ValueError):
                rows.append(json.loads(line))
        return rows

    def append_metrics(self, row: dict[str, Any]) -> None:
        with (self.folder / "metrics.jsonl").open("a", encoding="utf-8") as file:
            file.write(json.dumps(row) + "\n")
            file.flush()
            os.fsync(file.fileno())

    def rewind_metrics(self, epoch: int) -> None:
        """Drop the rows after `epoch`, which a resume is about to train again."""
        rows = [row for row in self.metrics if row["epoch"] <= epoch]
        with atomic_write(self.folder / "metrics.jsonl") as file:
            file.writelines(json.dumps(row).encode() + b"\n" for row in rows)

    def command(self, verb: str) -> str:
        """Return a `bt` command on this run, ready to paste."""
        inside = self.folder.is_relative_to(Path.cwd())
        path = str(self.folder.relative_to(Path.cwd()) if inside else self.folder)
        return shlex.join(["bt", verb, f"./{path}" if path.startswith("-") else path])

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Keep other `bt` commands from writing here. The system frees the lock when its holder dies."""
        try:
            held = FileLock(self.folder / ".lock").acquire(timeout=_LOCK_PATIENCE)
        except Timeout:
            raise InputError(f"Another `bt` is training {self.folder}. Wait for it, or stop it first.") from None
        except OSError as error:
            raise InputError(f"Cannot write in {self.folder}: {error.strerror}. Copy the run elsewhere.") from None
        with held:
            yield

    def is_live(self) -> bool:
        try:
            with FileLock(self.folder / ".lock").acquire(timeout=0):
                return False
        except (Timeout, OSError):
            return True
