"""What a run and a group of runs share: JSON files, each held to its shape, a lock, and a place in a command."""

import json
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path, PurePath
from typing import Annotated, Any

from filelock import FileLock, Timeout
from pydantic import BaseModel, Field, StrictFloat, StrictInt, TypeAdapter, ValidationError

from bundle_trainer.data.case import Finding, Profile
from bundle_trainer.errors import InputError
from bundle_trainer.events import emit

# Long enough for the loader workers of a killed run, which share its lock, to notice and leave.
_LOCK_PATIENCE = 3


class _Split(BaseModel):
    train: list[dict[str, Any]]
    val: list[dict[str, Any]]


class _Case(BaseModel):
    name: str
    group: str | None


class _Findings(BaseModel):
    findings: list[Finding]
    profile: Profile | None
    classes: dict[int, str]
    segments: dict[str, int]
    fits_patch: bool
    trained_contents: list[str] = []
    validated_contents: dict[str, str | None] = {}
    unlabelled_contents: list[str] = []
    train: list[_Case]
    val: list[_Case]


class _Config(BaseModel):
    run: Any


class _Scores(BaseModel):
    epoch: int | None
    mean: dict[str, Any]
    classes: dict[str, dict[str, Any]]
    cases: list[dict[str, Any]]


class _Evaluation(_Scores):
    data: list[str]


class _Row(BaseModel):
    epoch: StrictInt
    seconds: StrictFloat


class _Choice(BaseModel):
    topic: str
    value: str
    reason: str


class _Request(BaseModel):
    options: dict[str, Any]
    force: bool


class _Group(BaseModel):
    min_metric: float | None
    request: _Request | None = None


class _Sweep(_Group):
    vary: dict[str, str | list[str]]
    count: int
    search: bool
    chosen: list[dict[str, str]]
    settings: dict[str, Any]
    errors: dict[str, str]


class _Postprocessing(BaseModel):
    least_sizes: dict[str, float] = {}
    together: bool
    classes: list[str]
    folds: list[dict[str, int]]


# `run.json` and `model.json` have types of their own. The shape of `metrics.jsonl` is that of one line.
_SHAPES: dict[str, Any] = {
    "split.json": _Split,
    "findings.json": _Findings,
    "config.json": _Config,
    "metadata.json": dict[str, Any],
    "sources.json": Annotated[dict[str, str | None], Field(min_length=1)],
    "before.json": _Scores,
    "validation.json": _Scores,
    "scores.json": _Evaluation,
    "examples.json": list[dict[str, Any]],
    "metrics.jsonl": _Row,
    "plan.json": list[_Choice],
    "folds.json": _Group,
    "sweep.json": _Sweep,
    "postprocessing.json": _Postprocessing,
}


def require_shape(name: str, content: Any) -> None:
    """Raise a ValueError that tells the first way in which `content` is not that of the file `name`."""
    try:
        _adapter(PurePath(name).name).validate_python(content)
    except ValidationError as error:
        fault = error.errors()[0]
        place = ".".join(map(str, fault["loc"]))
        if fault["type"] == "missing":
            raise ValueError(f"it lacks `{place}`") from None
        raise ValueError(f"`{place}` has a wrong value" if place else "it holds something else") from None


@cache
def _adapter(name: str) -> TypeAdapter[Any]:
    return TypeAdapter(_SHAPES.get(name, Any))


@dataclass(frozen=True)
class Folder:
    folder: Path

    @property
    def report(self) -> Path:
        return self.folder / "report.html"

    def read(self, name: str) -> Any:
        """Return the content of one of the folder's JSON files."""
        try:
            return self._load(name)
        except (OSError, ValueError) as error:
            raise InputError(f"{self._unreadable(name, error)} Restore it from a backup.") from None

    def read_if_sound(self, name: str) -> Any:
        """Return the content of a file that can be done without, or None. A damaged one gets a warning."""
        try:
            return self._load(name)
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (OSError, ValueError) as error:
            emit("warning", f"{self._unreadable(name, error)} It is ignored.")
            return None

    def _load(self, name: str) -> Any:
        content = json.loads((self.folder / name).read_bytes())
        require_shape(name, content)
        return content

    def _unreadable(self, name: str, error: Exception) -> str:
        return f"Cannot read {self.folder / name}: {getattr(error, 'strerror', None) or error}."

    def command(self, verb: str) -> str:
        """Return a `bt` command on this folder, ready to paste."""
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


Target = Folder | Path | str


def folder_of(target: Target) -> Path:
    return target.folder if isinstance(target, Folder) else Path(target).expanduser().resolve()
