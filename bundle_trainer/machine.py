"""What this process has of the machine: its cores, and its time."""

import os
import time

_noted: list[float] = []


def usable_cores() -> int:
    """Return the cores that a scheduler or container has left to this process."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def note_start() -> None:
    """Count the next run's time from now, and not from when its slow imports are done."""
    _noted[:] = [time.time()]


def take_start() -> float:
    return _noted.pop() if _noted else time.time()
