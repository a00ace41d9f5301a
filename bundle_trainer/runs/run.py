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

from bundle_trainer import __version__
from bundle_trainer.data.case import Split
from bundle_trainer.data.saved import restore
from bundle_trainer.errors import InputError
from bundle_trainer.files import atomic_write, write_json
from bundle_trainer.runs.events import emit
from bundle_trainer.runs.model import Model
from bundle_trainer.runs.record import Record, Status
from bundle_trainer.runs.upgrade import Key, later_version, put_back, read_record, unknown_values, upgrade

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
        return read_record(self.read("run.json"), self.folder)

    def update(self, **changes: Any) -> None:
        """Change the record. Keys that this version does not know stay, for the version that wrote them."""
        content = self.record.model_copy(update=changes).model_dump(mode="json")
        put_back(content, self.unknown_values)
        write_json(self.folder / "run.json", content)

    @property
    def unknown_values(self) -> dict[Key, Any]:
        """What `run.json` holds beyond the record that this version of `bt` knows."""
        content = self.read("run.json")
        known = read_record(content, self.folder).model_dump(mode="json")
        return unknown_values(upgrade(content), known)

    def warn_of_unknown_keys(self) -> None:
        if keys := [".".join(key) for key in self.unknown_values]:
            emit("warning", f"{self._origin()} This `bt`, {__version__}, ignores: {', '.join(keys)}.")

    def refuse_unknown_settings(self) -> None:
        """Refuse to train on without a setting that the run began with. An empty one was not given."""
        given = [
            f"{key[-1]}={json.dumps(value)}"
            for key, value in self.unknown_values.items()
            if key[0] == "settings" and value not in (None, [], {})
        ]
        if given:
            raise InputError(
                f"{self._origin()} This `bt`, {__version__}, would train on without its settings {', '.join(given)}. "
                "Upgrade `bt`, or pass --force to do without them."
            )

    def _origin(self) -> str:
        if later := later_version(self.read("run.json")):
            return f"{self.folder} was written by a later version of `bt`, {later}."
        return f"{self.folder / 'run.json'} has unknown keys, as a later version of `bt` may write."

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
    def bundle_copy(self) -> Path:
        """The bundle's code and small files as they were in training."""
        return self.folder / "bundle"

    @property
    def stored_model(self) -> Model:
        places = {"root": self.bundle_copy, "weights": self.model, "run": self.folder}
        try:
            return Model.model_validate(self.read("model.json") | places)
        except (ValueError, TypeError) as error:
            raise InputError(f"{self.folder / 'model.json'} is damaged. Restore it from a backup.\n{error}") from None

    def store_model(self, model: Model) -> None:
        write_json(self.folder / "model.json", model.model_dump(mode="json"))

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
