"""Undo the progress that a bundle restores from a checkpoint of its own: epochs, optimizer state and schedules."""

from dataclasses import dataclass
from typing import Any

from ignite.handlers.param_scheduler import BaseParamScheduler
from monai.engines import Trainer
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from bundle_trainer.worker.loop.state import refill, storable

HOLDS_PROGRESS = Trainer | Optimizer | LRScheduler | BaseParamScheduler
_COUNTERS = ("iteration", "epoch", "epoch_length", "max_epochs", "max_iters")


def name_of_progress(part: Any) -> str:
    if isinstance(part, Trainer):
        return "epoch count"
    return "optimizer" if isinstance(part, Optimizer) else "schedule"


class ProgressGuard:
    """Compares the parts that it is shown with how they were at its last check. `undone` says what it has put back."""

    def __init__(self) -> None:
        self.undone: set[str] = set()
        self._marks: dict[int, _Mark] = {}

    def note(self, built: Any) -> None:
        """Follow an object, and those that it holds, as a handler may hold its scheduler."""
        for part in (built, *getattr(built, "__dict__", {}).values()):
            if issubclass(type(part), HOLDS_PROGRESS) and id(part) not in self._marks:
                self._marks[id(part)] = _mark(part)

    def check(self, has_read: bool) -> None:
        """If any part has moved on without training, put all of them back. `has_read` tells of a checkpoint at hand."""
        marks = list(self._marks.values())
        restored = [mark.part for mark in marks if _is_restored(mark, has_read)]
        if restored and not any(map(_has_trained, marks)):
            self.undone.update(map(name_of_progress, restored))
            for mark in marks:
                _put_back(mark)
        self._marks = {id(mark.part): _mark(mark.part) for mark in marks}

    def schedules_under_way(self) -> list[Any]:
        """Return the schedulers that were built at a later step than their first."""
        return [mark.part for mark in self._marks.values() if _position(mark.part) > 1]


@dataclass(frozen=True)
class _Mark:
    """A part at one moment. `sign` is what tells later whether it has moved on."""

    part: Any
    state: dict[str, Any]
    sign: Any


def _mark(part: Any) -> _Mark:
    if isinstance(part, Trainer):
        counters = {name: value for name, value in vars(part.state).items() if name in _COUNTERS}
        return _Mark(part, counters, part.state.output)
    sign = getattr(part, "state", None) if isinstance(part, Optimizer) else _position(part)
    return _Mark(part, storable(part.state_dict()), sign)


def _position(scheduler: Any) -> int:
    return max(0, getattr(scheduler, "last_epoch", getattr(scheduler, "event_index", 0)))


def _has_trained(mark: _Mark) -> bool:
    """A bundle may run a first stage itself, whose progress is real."""
    return isinstance(mark.part, Trainer) and mark.part.state.output is not mark.sign


def _is_restored(mark: _Mark, has_read: bool) -> bool:
    """A setting that the bundle merely changes, such as a rate, is no progress."""
    part = mark.part
    if isinstance(part, Trainer):
        return part.state.epoch > mark.state["epoch"] or part.state.iteration > mark.state["iteration"]
    if isinstance(part, Optimizer):  # Loading replaces the table of state, and an update only fills it.
        return getattr(part, "state", None) is not mark.sign
    # Without a checkpoint, a single step is how some schedulers begin.
    steps_allowed = 0 if has_read else 1
    return _position(part) - mark.sign > steps_allowed


def _put_back(mark: _Mark) -> None:
    part = mark.part
    if isinstance(part, Trainer):
        vars(part.state).update(mark.state)
        return
    part.load_state_dict(refill(mark.state, part.state_dict()))
    if isinstance(part, Optimizer):
        for group in part.param_groups:  # A scheduler that is yet to be built at a later step would miss it.
            if "lr" in group:
                group.setdefault("initial_lr", group["lr"])
