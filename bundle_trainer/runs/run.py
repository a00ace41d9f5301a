"""The run folder: its files and its status."""

import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bundle_trainer import __version__
from bundle_trainer.data.case import Split
from bundle_trainer.data.fingerprints import changes
from bundle_trainer.data.names import case_files
from bundle_trainer.data.saved import restore
from bundle_trainer.errors import InputError
from bundle_trainer.events import emit
from bundle_trainer.files import atomic_write, write_json
from bundle_trainer.runs.folder import require_shape
from bundle_trainer.runs.postprocessing import Postprocessed
from bundle_trainer.runs.record import OWN_BUNDLE, Record, Status
from bundle_trainer.runs.upgrade import Key, later_version, put_back, read_record, unknown_values, upgrade

# Scores per case and class: of the starting weights, and of the best validation.
BEFORE, VALIDATION = "before.json", "validation.json"
EVALUATIONS = "evaluations"
# Any other file among the checkpoints is the user's, and is neither read nor removed.
_CHECKPOINT = re.compile(r"\d{8}-epoch-\d+\.pt")


@dataclass(frozen=True)
class Run(Postprocessed):
    """A run folder. Every property reads the disk, so it shows a live run as it is now."""

    @classmethod
    def open(cls, folder: Path | str) -> "Run":
        run = cls(Path(folder).expanduser().resolve())
        if not (run.folder / "run.json").is_file():
            if (run.folder / "fold_0" / "run.json").is_file() and not (run.folder / "folds.json").exists():
                raise InputError(f"{run.folder} has folds but no folds.json. Restore that file, or name one fold.")
            if (run.folder / "trial_0" / "run.json").is_file() and not (run.folder / "sweep.json").exists():
                raise InputError(f"{run.folder} has trials but no sweep.json. Restore that file, or name one trial.")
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

    def warn_of_flaws(self) -> None:
        """Name what every command reads past: unknown keys in the record, and damaged lines of metrics."""
        if keys := [".".join(key) for key in self.unknown_values]:
            emit("warning", f"{self._origin()} This `bt`, {__version__}, ignores: {', '.join(keys)}.")
        if damaged := [str(number) for number, row in enumerate(self._metric_lines(), 1) if row is None]:
            lines = f"line {damaged[0]}" if len(damaged) == 1 else f"{len(damaged)} lines, from line {damaged[0]}"
            emit("warning", f"{self.folder / 'metrics.jsonl'} is damaged in {lines}. That is left out.")
        if self.record.status == "finished" and not (self.folder / "metrics.jsonl").exists():
            emit("warning", f"{self.folder / 'metrics.jsonl'} is missing, so the history of its epochs is lost.")

    def require_sound_files(self) -> None:
        """Refuse now what the worker would trip over."""
        for name in ("config.json", "metadata.json"):
            self.read(name)
        _ = self.split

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

    @property
    def status(self) -> Status:
        """The recorded status, except that a killed run, which could not say so, counts as interrupted."""
        status = self.record.status
        return "interrupted" if status == "running" and not self.is_live() else status

    @property
    def progress(self) -> str:
        record = self.record
        return f"{self.status}, with {record.epochs_done} of {record.epochs or 'its'} epochs done"

    @property
    def runs(self) -> list["Run"]:
        return [self]

    @property
    def caveat(self) -> str | None:
        """Say why the weights are not those of a finished run, if they are not."""
        if self.status == "finished":
            return None
        return f"The run is {self.progress}. These are its weights of epoch {self.weights_epoch}."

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
    def model_file(self) -> Path:
        return self.folder / "model.json"

    @property
    def split(self) -> Split:
        """The cases that `--data` gave. Those that the bundle found for itself are left out."""
        fields, described = self.read("split.json"), self.read("findings.json")
        for side in ("train", "val", "unlabelled"):
            count = len(fields.get(side, ()))
            if described.get(side) and count != len(described[side]):
                raise InputError(
                    f"{self.folder / 'split.json'} has {count} cases under `{side}`, but the run was "
                    f"planned with {len(described[side])}. Restore it from a backup."
                )
        return restore(fields, described)

    @property
    def sources(self) -> dict[str, str | None]:
        """The fingerprint of each file that the run was planned from. Those of its own bundle are stored relative."""
        return {str(self.folder / path): mark for path, mark in self.read("sources.json").items()}

    @property
    def validation_files(self) -> dict[str, str | None]:
        """The fingerprint of each file of a validation case, as the run last accepted it."""
        files = {str(file) for case in self.split.val for file in case_files(case.fields)}
        return {path: mark for path, mark in self.sources.items() if path in files}

    def changed_validation_files(self) -> list[str]:
        """Describe each of those files that has changed since."""
        return changes(self.validation_files)

    def warn_of_newer_lists(self) -> None:
        settings, planned = self.record.settings, (self.folder / "split.json").stat().st_mtime
        for file in (*settings.data, *settings.val_data):
            if file.is_file() and file.stat().st_mtime > planned:
                kept = "The run keeps the cases and labels that it began with."
                emit("warning", f"{file} was saved after the run was planned. {kept}")

    def accept_sources(self, fingerprints: Mapping[str, str | None]) -> None:
        """Take changed files for the run's own. The starting weights were scored on the earlier ones."""
        (self.folder / BEFORE).unlink(missing_ok=True)
        self.store_sources(fingerprints)

    def store_sources(self, fingerprints: Mapping[str, str | None]) -> None:
        own = f"{self.folder / OWN_BUNDLE}/"
        marks = {
            path.replace(own, f"{OWN_BUNDLE}/", 1) if path.startswith(own) else path: mark
            for path, mark in fingerprints.items()
        }
        write_json(self.folder / "sources.json", marks)

    def make_subfolders(self) -> None:
        """An archive may have left out the empty ones."""
        for name in ("checkpoints", "models", "outputs"):
            (self.folder / name).mkdir(exist_ok=True)

    @property
    def weights_epoch(self) -> int:
        """The epoch that `model` is from."""
        record = self.record
        known = record.best or record.kept
        return known.epoch if known else record.epochs_done

    @property
    def scores_mark(self) -> dict[str, int]:
        """What a file of scores holds to tell which weights it scored, and on which files."""
        return {"epoch": self.weights_epoch, "revision": self.record.revision}

    @property
    def marks(self) -> list[dict[str, int]]:
        return [self.scores_mark]

    def scores(self, name: str) -> dict[str, Any] | None:
        """Return a file of scores, unless it is absent or damaged, or the model or the cases have changed since."""
        if content := self.read_if_sound(name):
            chosen = components.to_json() if (components := self.kept_components) else None
            if name not in (VALIDATION, BEFORE) and content.get("postprocessing") != chosen:
                return None
            mark = {"epoch": content["epoch"], "revision": content.get("revision", 0)}
            return content if mark == self.scores_mark else None
        return None

    @property
    def log(self) -> Path:
        return self.folder / "train.log"

    @property
    def checkpoint_folder(self) -> Path:
        return self.folder / "checkpoints"

    @property
    def checkpoints(self) -> list[Path]:
        """The checkpoints, newest first."""
        files = self.checkpoint_folder.glob("*.pt")
        return sorted((file for file in files if _CHECKPOINT.fullmatch(file.name)), reverse=True)

    @property
    def has_lost_checkpoints(self) -> bool:
        """Tell whether finished epochs had a checkpoint, and now have none."""
        record = self.record
        return record.checkpointed and record.epochs_done > 0 and not self.checkpoints

    @property
    def metrics(self) -> list[dict[str, Any]]:
        """One row for each epoch. A damaged line is left out."""
        return [row for row in self._metric_lines() if row is not None]

    @property
    def training_seconds(self) -> float:
        """The time of all epochs so far."""
        return float(sum(row["seconds"] for row in self.metrics))

    def _metric_lines(self) -> list[dict[str, Any] | None]:
        """What follows the last line break is still being written, or was when the run was killed."""
        file = self.folder / "metrics.jsonl"
        return [_row(line) for line in file.read_bytes().split(b"\n")[:-1]] if file.exists() else []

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


def _row(line: bytes) -> dict[str, Any] | None:
    try:
        row: dict[str, Any] = json.loads(line)
        require_shape("metrics.jsonl", row)
    except ValueError:
        return None
    return row
