"""Run `bt` commands for the fault drill, each in a fork of a process that has done its imports. It needs Linux."""

import ctypes
import gc
import importlib
import json
import os
import sys
import time
import traceback
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, NoReturn

import drill_tripwire
import psutil
from drill_checks import Broken
from drill_tripwire import Order

from bundle_trainer.cli import main
from bundle_trainer.optimizations.process import import_quickly

_PR_SET_CHILD_SUBREAPER = 36
# Seconds. A command needs a few, so only what would never end is given up, however busy the machine is.
PATIENCE = 600
# CPU seconds in which a process must notice that `bt` has gone.
_AFTERLIFE = 1


@dataclass(frozen=True)
class Done:
    code: int
    output: str
    journal: list[dict[str, Any]]

    def noted(self, kind: str) -> list[dict[str, Any]]:
        return [entry for entry in self.journal if entry["kind"] == kind]


def prepare_process() -> None:
    """Import as `bt` does, and adopt whatever a command leaves behind, so that no process can go unseen."""
    import_quickly()
    importlib.import_module("bundle_trainer.api")  # With this loaded, `bt` does not start itself again.
    importlib.import_module("torch._dynamo")  # An optimizer imports it, which is slow where calls are counted.
    if ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0):
        raise OSError("The drill cannot adopt orphaned processes here.")


def import_as(done: Done) -> None:
    """Import what a command imported on its way, which later commands then need not."""
    for name in done.noted("end")[0]["modules"]:
        if name not in sys.modules:
            with suppress(ImportError):  # Some modules are made, not found.
                importlib.import_module(name)
    gc.freeze()


def bt(arguments: list[str], order: Order, in_ranks: bool = False) -> Done:
    """Run a command in the watched folder, and wait for every process that it has started."""
    journal, output = Path(order.journal), Path(order.journal).with_suffix(".log")
    journal.write_text("")
    sys.stdout.flush()
    if not (pid := os.fork()):
        _become_bt(arguments, replace(order, pid=os.getpid()), output, in_ranks)
    code = _wait_for_all(pid)
    return Done(code, output.read_text(), [json.loads(line) for line in journal.read_text().splitlines()])


def _become_bt(arguments: list[str], order: Order, output: Path, in_ranks: bool) -> NoReturn:
    code: Any = 1
    try:
        with output.open("w") as file:
            os.dup2(file.fileno(), 1)
            os.dup2(file.fileno(), 2)
        os.chdir(order.watched)
        os.environ[drill_tripwire.ORDER] = json.dumps(asdict(order))
        sys.argv = ["bt", *arguments]
        if not in_ranks:
            drill_tripwire.arm()
        main()
    except SystemExit as stop:
        code = stop.code or 0
        drill_tripwire.mark("end")
        sys.setprofile(None)
        order.note("end", modules=list(sys.modules) if order.survey else [])
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stdout.flush()
        os._exit(code)


def _wait_for_all(pid: int) -> int:
    code, deadline = None, time.monotonic() + PATIENCE
    at_end: dict[psutil.Process, float] = {}
    while time.monotonic() < deadline:
        try:
            ended, status = os.waitpid(-1, os.WNOHANG)
        except ChildProcessError:
            assert code is not None
            return code
        if ended == pid:
            code = os.waitstatus_to_exitcode(status)
        elif not ended:
            if code is not None and _any_works_on(at_end):
                break
            time.sleep(0.02)
    left = psutil.Process().children(recursive=True)
    for process in left:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(left)
    raise Broken("a command never ended" if code is None else "a process outlived bt")


def _any_works_on(at_end: dict[psutil.Process, float]) -> bool:
    """`at_end` keeps the CPU time that each process had used when it was first seen without `bt`."""
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            used = sum(process.cpu_times()[:2])
            if used - at_end.setdefault(process, used) > _AFTERLIFE:
                return True
    return False
