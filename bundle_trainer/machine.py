"""What this process has of the machine: its cores, memory and time, its children and its cache folder."""

import ctypes
import math
import os
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import platformdirs

_PR_SET_PDEATHSIG = 1
_CPU_QUOTA = Path("/sys/fs/cgroup/cpu.max")
_MEMORY_LIMIT = Path("/sys/fs/cgroup/memory.max")
# Cases that one process prepares for the cache side by side.
MOST_CACHING_JOBS = 8
_noted: list[float] = []


def usable_cores() -> int:
    """Return the cores that a scheduler or container has left to this process."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with suppress(OSError, ValueError):  # Without a quota, the file is absent or says `max`.
        quota, period = map(int, _CPU_QUOTA.read_text().split())
        return min(cores, math.ceil(quota / period))
    return cores


def usable_memory() -> int:
    """Return the bytes of memory that the machine has, or that a container or Slurm has left to this process."""
    import psutil

    total = psutil.virtual_memory().total
    total = min(total, int(os.environ.get("SLURM_MEM_PER_NODE") or 0) * 2**20 or total)
    with suppress(OSError, ValueError):  # Without a limit, the file is absent or says `max`.
        return min(total, int(_MEMORY_LIMIT.read_text()))
    return total


def cores_for_each(procs: int) -> int:
    """Return one process's share of the cores. A task of srun has been given its own already."""
    own, tasks = (int(os.environ.get(f"SLURM_{name}", 0)) for name in ("CPUS_PER_TASK", "STEP_NUM_TASKS"))
    if own and tasks > 1 and "TORCHELASTIC_RUN_ID" not in os.environ:
        return min(usable_cores(), own)
    return max(1, usable_cores() // procs)


def note_start() -> None:
    """Count the next run's time from now, and not from when its slow imports are done."""
    _noted[:] = [time.time()]


def take_start() -> float:
    return _noted.pop() if _noted else time.time()


def die_with_parent() -> None:
    """A `preexec_fn` by which Linux ends a child when this process ends, even by SIGKILL."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def run_captured(command: Sequence[str], **options: Any) -> subprocess.CompletedProcess[str]:
    """Run a child that cannot outlive this process, and return its exit code and its output as text."""
    text: dict[str, Any] = {"capture_output": True, "encoding": "utf-8", "errors": "replace"}
    return subprocess.run(command, stdin=subprocess.DEVNULL, check=False, preexec_fn=die_with_parent, **text | options)


def cache_dir() -> Path:
    """Return the folder for what can be computed again. It may not exist yet."""
    chosen = os.environ.get("BT_CACHE_DIR", "").strip()
    return Path(chosen).expanduser().absolute() if chosen else platformdirs.user_cache_path("bundle_trainer")
