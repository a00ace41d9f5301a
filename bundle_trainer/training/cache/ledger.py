"""Keep the list of files that the user's code has read for some entries, which no key can know beforehand."""

import inspect
import json
import os
import secrets
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from bundle_trainer.data.fingerprints import stamp
from bundle_trainer.files import atomic_write

_NOT_FILES = ("/proc/", "/sys/", "/dev/fd/", "/dev/null", "/dev/urandom")


def new_generation() -> str:
    return secrets.token_hex(16)


class Ledger:
    """One file for all entries of the same transforms: their generation, and then a line for each file and its stamp.

    The generation is part of their keys. A new one retires them all at once, and leaves a live run its own.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._listed: dict[str, None] = {}
        self.generation = new_generation()
        with suppress(OSError):  # Then no entry can be written either.
            if not path.exists() or not path.stat().st_size:
                self._append([self.generation])  # Of those who do so together, the first decides for all.
            self.generation, *lines = path.read_text(errors="replace").splitlines() or [self.generation]
            self._listed = dict.fromkeys(lines)

    def outdated(self) -> Path | None:
        """Return a listed file that is no longer as it was read, or the ledger's own if it is damaged."""
        for line in self._listed:
            try:
                if line.isalnum():  # The generation of one who came second.
                    continue
                if line != _line(file := json.loads(line)[0]):
                    return Path(file)
            except (ValueError, LookupError, TypeError):
                return self._path
        return None

    def note(self, files: Iterable[str]) -> None:
        if lines := [line for line in map(_line, files) if line not in self._listed]:
            self._append(lines)
            self._listed |= dict.fromkeys(lines)

    def renew(self, generation: str) -> None:
        self.generation, self._listed = generation, {}
        with suppress(OSError), atomic_write(self._path, durable=False) as file:
            file.write(f"{generation}\n".encode())

    def _append(self, lines: list[str]) -> None:
        with self._path.open("ab", buffering=0) as file:
            file.write("".join(f"{line}\n" for line in lines).encode())


def _line(file: str) -> str:
    try:
        return json.dumps(stamp(Path(file), shared=True))
    except OSError:  # Code may do without a file, until it appears.
        return json.dumps([file])


@dataclass
class Opened:
    """Absolute paths. A folder counts as read when it is listed."""

    read: set[str] = field(default_factory=set)
    written: set[str] = field(default_factory=set)


_watched = threading.local()


@contextmanager
def watching_files() -> Iterator[Opened]:
    """Collect what this thread opens through Python. A library's C code opens files unseen."""
    _install_hook()
    _watched.opened = Opened()
    try:
        yield _watched.opened
    finally:
        _watched.opened = None


@cache
def _install_hook() -> None:
    sys.addaudithook(_hear)


def _hear(event: str, arguments: tuple[Any, ...]) -> None:
    if event not in ("open", "os.listdir", "os.scandir") or not (opened := getattr(_watched, "opened", None)):
        return
    frame = inspect.currentframe()
    importing = frame and frame.f_back and "importlib" in frame.f_back.f_code.co_filename
    if importing or not isinstance(arguments[0], str | bytes | os.PathLike):
        return
    path = os.path.abspath(os.fsdecode(arguments[0]))  # noqa: PTH100
    if event == "open" and arguments[2] & (os.O_CREAT | os.O_WRONLY):
        opened.written.add(path)
    elif not path.startswith(_NOT_FILES):
        opened.read.add(path)
