"""What a run tells whoever watches it, in the same process or through files."""

import json
import logging
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

Kind = Literal["run", "notice", "warning", "progress", "step", "epoch", "failure"]


@dataclass(frozen=True)
class Event:
    """One piece of news.

    `run`: `text` is the run folder. `notice`, `warning`, `failure`: `text` is for the user.
    The one that ends an export's trial has its outcome in `values["trial"]`, and the planner's has its choices in
    `values["table"]`.
    `progress`: `values` has `done` and `total` of the work named in `text`.
    `step`: `values` has `epoch`, `epochs`, `step`, `steps`, `loss` and `seconds_left`.
    `epoch`: `values` has the `row` of `metrics.jsonl`, `epochs`, the key `metric`, `best` and `seconds_left`.
    """

    kind: Kind
    text: str = ""
    values: dict[str, Any] = field(default_factory=dict)
    time: float = field(default_factory=time.time)


Listener = Callable[[Event], None]
_listener: ContextVar[Listener | None] = ContextVar("listener", default=None)
_log = logging.getLogger("bundle_trainer")
_log.addHandler(logging.NullHandler())


def emit(kind: Kind, text: str = "", **values: Any) -> None:
    if kind in ("notice", "warning"):
        _log.log(logging.INFO if kind == "notice" else logging.WARNING, text)
    forward(Event(kind, text, values))


def forward(event: Event) -> None:
    if listener := _listener.get():
        listener(event)


def current_listener() -> Listener | None:
    return _listener.get()


@contextmanager
def listening(listener: Listener | None) -> Iterator[None]:
    """Send events to `listener`. With None, whoever listens already goes on listening."""
    token = _listener.set(listener or _listener.get())
    try:
        yield
    finally:
        _listener.reset(token)


def file_listener(folder: Path, rank: int) -> Listener:
    """Return a listener that appends to a file of this rank's own, as appends on NFS are not atomic."""

    def write(event: Event) -> None:
        if rank == 0 or event.kind == "failure":
            with (folder / f"{rank}.jsonl").open("a", encoding="utf-8") as file:
                file.write(json.dumps(asdict(event)) + "\n")

    return write


class Tail:
    """Reads the events that ranks write to a folder from now on."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._offsets = {file: file.stat().st_size for file in folder.glob("*.jsonl")}

    def read(self) -> list[Event]:
        events = []
        for path in self._folder.glob("*.jsonl"):
            with path.open("rb") as file:
                file.seek(self._offsets.setdefault(path, 0))
                for line in file:
                    if line.endswith(b"\n"):
                        self._offsets[path] += len(line)
                        events.append(Event(**json.loads(line)))
        return sorted(events, key=lambda event: event.time)


def without_repeats() -> AbstractContextManager[None]:
    """Tell each warning and notice once in this block, for plans that hold the same cases."""
    listener, told = current_listener(), set()

    def listen(event: Event) -> None:
        if listener and not (event.kind in ("warning", "notice") and event.text in told):
            told.add(event.text)
            listener(event)

    return listening(listen)


@contextmanager
def noting_warnings(warnings: list[str]) -> Iterator[list[str]]:
    """Add each warning of this block to a list, once, so that a result holds all that its watcher has heard."""
    listener, known = current_listener(), set(warnings)

    def listen(event: Event) -> None:
        if event.kind == "warning" and event.text not in known:
            known.add(event.text)
            warnings.append(event.text)
        if listener:
            listener(event)

    with listening(listen):
        yield warnings
