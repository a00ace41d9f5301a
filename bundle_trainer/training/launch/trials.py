"""Train a sweep's runs side by side, each by `bt resume` in a process of its own, on a device of its own."""

import json
import os
import signal
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from bundle_trainer.errors import Interrupted
from bundle_trainer.events import emit
from bundle_trainer.machine import cores_for_each, die_with_parent
from bundle_trainer.runs import Run
from bundle_trainer.runs.record import Compute
from bundle_trainer.training import signals

# What a trial prints is passed on line by line.
_PLAIN_TEXT = {"PYTHONIOENCODING": "utf-8", "TERM": "dumb"}


@dataclass(frozen=True)
class Slot:
    """Where one trial trains. `cores` are its share of the CPU, where several trials divide that."""

    device: str
    gpu: int | None = None
    cores: tuple[int, ...] = ()

    @property
    def options(self) -> list[str]:
        return ["--device", self.device] if self.gpu is None else ["--gpus", str(self.gpu)]

    def __str__(self) -> str:
        return f"the {self.device.upper()}" if self.gpu is None else f"GPU {self.gpu}"


def slots_of(compute: Compute) -> list[Slot]:
    """Return a slot for each GPU, or for each process on the CPU."""
    count = compute.procs
    cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") and count > 1 else []
    each = len(cores) // count
    return [
        Slot(compute.device, compute.gpus[at] if compute.gpus else None, tuple(cores[at * each : (at + 1) * each]))
        for at in range(count)
    ]


class TrialProcess:
    """`others` is the number of trials that may train beside this one."""

    def __init__(self, run: Run, slot: Slot, others: int) -> None:
        self.run, self.slot = run, slot
        self._scratch = tempfile.TemporaryDirectory(prefix="bt-")
        self._result, self._progress = (Path(self._scratch.name, name) for name in ("result", "progress"))
        self._relayed, self._is_stopping = 0, False
        threads = {"OMP_NUM_THREADS": str(cores_for_each(others + 1))} if others else {}
        with self._result.open("wb") as result, self._progress.open("wb") as progress:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "bundle_trainer", "resume", run.folder, "--json", *slot.options],
                env=threads | os.environ | _PLAIN_TEXT,
                stdin=subprocess.DEVNULL,
                stdout=result,
                stderr=progress,
                start_new_session=True,  # Ctrl-C reaches it once, through `stop`.
                preexec_fn=self._prepare,
            )

    def _prepare(self) -> None:
        die_with_parent()
        if self.slot.cores:
            os.sched_setaffinity(0, self.slot.cores)

    def has_ended(self) -> bool:
        """Also pass on the lines that it has printed since."""
        has_ended = self._process.poll() is not None
        with self._progress.open("rb") as file:
            file.seek(self._relayed)
            for line in (line for line in file if line.endswith(b"\n")):
                self._relayed += len(line)
                emit("notice", f"{self.run.folder.name}: {line.decode(errors='replace').rstrip()}")
        return has_ended

    def stop(self) -> None:
        """Ask it to save and leave."""
        if not self._is_stopping:
            self._is_stopping = True
            self._process.terminate()

    @property
    def error(self) -> str | None:
        """Why it has failed. One that was asked to stop has not."""
        code = self._process.returncode
        if code == 0 or any(code in (-number, Interrupted(number).exit_code) for number in signals.STOP_SIGNALS):
            return None
        if code < 0:
            return f"Its process was ended by {signal.Signals(-code).name}."
        try:
            return str(json.loads(self._result.read_bytes())["error"])
        except (ValueError, KeyError):
            return f"Its process ended with code {code}."

    def close(self) -> None:
        if self._process.poll() is None:
            signals.kill_tree(self._process.pid)
        self._process.wait()
        self._scratch.cleanup()
