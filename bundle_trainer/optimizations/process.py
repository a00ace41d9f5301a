"""Speed that belongs to the whole process: its imports, its exit and its allocator. This imports no torch."""

import ctypes
import gc
import os
import platform
import sys
from collections.abc import Mapping
from functools import cache
from pathlib import Path

from bundle_trainer.compat.lazy_imports import deferring

_M_TRIM_THRESHOLD, _M_MXFAST, _M_MMAP_MAX = -1, 1, -4
# glibc's per-thread cache pins small blocks between freed tensors, which then cannot be used again: a heap that is
# never returned grows by a third. Huge pages make the first touch of the heap cheap.
_TUNABLES = "glibc.malloc.tcache_count=0:glibc.malloc.hugetlb=1"
_SLIVER_SIZES, _STOCK = range(24, 121, 16), 8000


def _has_glibc() -> bool:
    return sys.platform == "linux" and platform.libc_ver()[0] == "glibc"


def cpu_environment(present: Mapping[str, str]) -> dict[str, str]:
    """Return the variables, read only when a process starts, that suit training on the CPU and are not set yet."""
    # A thread that spins for long while it waits makes a step ten times as slow once anything else wants its core.
    wanted = {} if "OMP_WAIT_POLICY" in present else {"GOMP_SPINCOUNT": "30000"}
    wanted |= {"GLIBC_TUNABLES": _TUNABLES} if _has_glibc() else {}
    return {name: value for name, value in wanted.items() if name not in present}


def may_have_gpu() -> bool:
    """Guess without importing torch. A wrong guess costs a little speed, and nothing else."""
    return os.environ.get("CUDA_VISIBLE_DEVICES") != "" and any(
        Path("/dev", name).exists() for name in ("nvidiactl", "dxg", "kfd")
    )


def restart_for_cpu() -> None:
    """Replace this process by the same command under `cpu_environment`, unless that is in force already."""
    if missing := cpu_environment(os.environ):
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | missing)


def keep_freed_memory() -> bool:
    """Keep freed tensors in the heap. Otherwise each one goes back to the system, and is paged in again."""
    if not _has_glibc():
        return False
    mallopt = ctypes.CDLL(None).mallopt
    kept = all([mallopt(_M_MMAP_MAX, 0), mallopt(_M_TRIM_THRESHOLD, -1), mallopt(_M_MXFAST, 0)])
    _stock_small_blocks()
    return kept


@cache
def _stock_small_blocks() -> None:
    """Leave glibc many small free blocks, which it hands out before any newer ones.

    Aligning a tensor leaves a sliver on each side of it. If a small object moves into one, the freed tensor's place
    is a few bytes short for the next of its size, and a step's heap grows to twice what the step holds.
    """
    libc = ctypes.CDLL(None)
    libc.malloc.restype, libc.free.argtypes = ctypes.c_void_p, [ctypes.c_void_p]
    blocks = [libc.malloc(size) for size in _SLIVER_SIZES for _ in range(2 * _STOCK)]
    for block in blocks[::2]:  # Those in between keep them from merging.
        libc.free(block)


def release_freed_memory() -> None:
    if _has_glibc():
        ctypes.CDLL(None).malloc_trim(0)


def import_quickly() -> None:
    """Import without collecting garbage, and leave the million objects out of every later collection."""
    gc.disable()
    try:
        with deferring():
            import monai.bundle  # noqa: F401
    finally:
        gc.freeze()
        gc.enable()
