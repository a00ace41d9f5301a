"""Start a process quickly. Only the `bt` program does this: a caller of the API owns its process."""

import sys
from collections.abc import Callable
from pathlib import Path

from bundle_trainer import machine
from bundle_trainer.errors import BtError
from bundle_trainer.optimizations import process
from bundle_trainer.settings import Settings


def suit_process(
    folder: str | None, read_settings: Callable[[], Settings], plans: bool = True, predicts: bool = False
) -> Callable[[], None]:
    """Restart under the CPU's environment where that applies, and return what the command should do first.

    Bad input is left for the command to report.
    """
    machine.note_start()
    # A pipe, as in `--settings <(...)`, could not be read a second time.
    piped = any("/dev/fd" in each or "/dev/stdin" in each or "/proc/" in each for each in sys.argv)
    if piped or not Path(folder or ".").is_dir() or "bundle_trainer.api" in sys.modules:
        return _do_nothing
    try:
        settings = read_settings()
    except BtError:
        return _do_nothing
    if settings.speed == "off":
        return _do_nothing
    if settings.device == "cpu" or settings.procs or (settings.device == "auto" and not process.may_have_gpu()):
        process.restart_for_cpu()
        if predicts:
            process.keep_freed_memory()
    only_ranks_need_monai = not plans and (settings.procs or 1) > 1
    return _do_nothing if only_ranks_need_monai else process.import_quickly


def _do_nothing() -> None:
    pass
