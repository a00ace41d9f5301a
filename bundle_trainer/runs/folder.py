"""What a run and a group of runs share: JSON files, a lock, and a place in a command."""

import json
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from bundle_trainer.errors import InputError
from bundle_trainer.runs.events import emit
from bundle_trainer.runs.shapes import require_shape

# Long enough for the loader workers of a killed run, which share its lock, to notice and leave.
_LOCK_PATIENCE = 3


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
