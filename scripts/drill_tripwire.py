"""Kill `bt` from inside, at a place that is counted and not timed, so that the machine's load does not move it.

Marks cut a command into stretches: there is one at each step, each validation and each change to a file.
A place is a stretch and a number of calls and returns into it. The fault drill reads the journal that is written here.
"""

import inspect
import json
import os
import signal
import sys
import threading
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from traceback import walk_stack
from types import FrameType
from typing import Any

import psutil

ORDER = "DRILL_ORDER"
_RECORDS = ("run.json", "metrics.jsonl", "folds.json")


@dataclass(frozen=True)
class Place:
    phase: str
    stretch: int
    calls: int


@dataclass(frozen=True)
class Order:
    """What to do in one command. With `survey`, the length of every stretch is noted."""

    watched: str
    journal: str
    pid: int = 0
    survey: bool = False
    place: Place | None = None
    alone: bool = False

    @classmethod
    def given(cls) -> "Order":
        values = json.loads(os.environ[ORDER])
        return cls(**values | {"place": values["place"] and Place(**values["place"])})

    def note(self, kind: str, **values: Any) -> None:
        with Path(self.journal).open("a") as file:
            file.write(json.dumps({"kind": kind, **values}) + "\n")


@dataclass
class Tripwire:
    order: Order
    owner: int = field(default_factory=os.getpid)
    passed: Counter[str] = field(default_factory=Counter)
    # For each thread: the stretch that is being counted, and its calls so far.
    counting: dict[int, dict[str, Any]] = field(default_factory=dict)
    calls: Counter[int] = field(default_factory=Counter)

    def audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "subprocess.Popen" and "monai.bundle" in arguments[1]:
            self.mark("stock MONAI")
        if event == "open":
            changes = arguments[2] & (os.O_WRONLY | os.O_RDWR)
        else:
            changes = event in ("os.rename", "os.remove", "os.mkdir", "os.rmdir")
        if changes and not isinstance(arguments[0], int):
            path = Path(os.fsdecode(arguments[0])).absolute()
            if path.is_relative_to(self.order.watched):
                writes = event == "open" and not is_log(path)
                self.mark(_phase_of(path.relative_to(self.order.watched)), writes)

    def mark(self, phase: str, writes: bool = False) -> None:
        if os.getpid() != self.owner:  # A loader worker.
            return
        sys.setprofile(None)
        thread, place = threading.get_ident(), self.order.place
        if place and self.counting:  # The stretch was shorter than in the survey.
            self._kill(inspect.currentframe())
        if ended := self.counting.pop(thread, None):
            self.order.note("stretch", **ended, calls=self.calls.pop(thread, 0))
        self.passed[phase] += 1
        if self.order.survey or (place and (place.phase, place.stretch) == (phase, self.passed[phase])):
            self.counting[thread] = {"phase": phase, "stretch": self.passed[phase], "writes": writes}
            sys.setprofile(self._count)

    def _count(self, frame: FrameType, event: str, argument: object) -> None:
        thread = threading.get_ident()
        self.calls[thread] += 1
        if self.order.place and self.calls[thread] >= self.order.place.calls:
            self._kill(frame)

    def _kill(self, frame: FrameType | None) -> None:
        stack = [(each.f_code.co_filename.rpartition("/bundle_trainer/"), line) for each, line in walk_stack(frame)]
        lines = [f"{name}:{line}" for (_, is_ours, name), line in stack if is_ours]
        unfinished = [
            Path(file.path).name
            for file in psutil.Process().open_files()
            if file.mode != "r" and file.path.startswith(self.order.watched) and not is_log(Path(file.path))
        ]
        self.order.note("kill", line=lines[0] if lines else "", writing=unfinished)
        bt = psutil.Process(self.order.pid)
        # Either the whole job dies, as on a lost node, or `bt` alone, and the rest must follow by themselves.
        doomed = {self.order.pid} if self.order.alone else {each.pid for each in (bt, *bt.children(recursive=True))}
        for pid in sorted(doomed, key=lambda pid: pid == self.owner):
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        sys.setprofile(None)  # A rank gets here when only its launcher was killed.
        self.owner = 0


def is_log(path: Path) -> bool:
    """Tell whether a file stays open while a run goes on, and holds no result."""
    return path.name in ("train.log", ".lock") or path.parent.name in ("tensorboard", ".events")


def _phase_of(path: Path) -> str:
    top, *inner = path.parts or ("",)
    if "export" in top:
        return "export"
    if top == "cache":
        return "cache"
    if top.startswith("."):  # The run's folder, before it gets its name.
        return "plan"
    if "checkpoints" in inner:
        return "checkpoint"
    if "models" in inner:
        return "weights"
    return "record" if any(name in path.name for name in _RECORDS) else "other files"


_armed: list[Tripwire] = []


def arm() -> None:
    """Carry out the order in the environment, in this process."""
    _armed.append(wire := Tripwire(Order.given()))
    os.register_at_fork(after_in_child=lambda: sys.setprofile(None))
    sys.addaudithook(wire.audit)


def mark(phase: str) -> None:
    for wire in _armed:
        wire.mark(phase)


class Marks:
    """A callback that marks steps and validations, and notes each epoch that is begun."""

    rank = 0

    def on_process_start(self, training: Any) -> None:
        if not _armed:  # A rank is not forked from the drill.
            arm()

    def on_epoch_begin(self, training: Any) -> None:
        Order.given().note("epoch", run=training.run.folder.name, epoch=training.epoch)

    def on_batch_begin(self, training: Any) -> None:
        mark("step")

    def on_eval_begin(self, training: Any) -> None:
        mark("validation")
