"""What this process has of the machine: its cores, its time, its children and its cache folder."""

import ctypes
import os
import signal
import sys
import time
from pathlib import Path

import platformdirs

_PR_SET_PDEATHSIG = 1
_noted: list[float] = []


def usable_cores() -> int:
    """Return the cores that a scheduler or container has left to this process."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def note_start() -> None:
    """Count the next run's time from now, and not from when its slow imports are done."""
    _noted[:] = [time.time()]


def take_start() -> float:
    return _noted.pop() if _noted else time.time()


def die_with_parent() -> None:
    """A `preexec_fn` by which Linux ends a child when this process ends, even by SIGKILL."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def cache_dir() -> Path:
    """Return the folder for what can be computed again. It may not exist yet."""
    chosen = os.environ.get("BT_CACHE_DIR", "").strip()
    return Path(chosen).expanduser().absolute() if chosen else platformdirs.user_cache_path("bundle_trainer")
