"""Run a command of an export in a process that cannot import `bundle_trainer`, and explain its failure."""

import os
import re
import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from bundle_trainer import failures
from bundle_trainer.machine import run_captured

_NOT_INSTALLED = "raise ModuleNotFoundError(f'No module named {__name__!r}', name=__name__)\n"
_ERROR_LINE = re.compile(r"^(?:\w+\.)*(\w*(?:Error|Exception)\b.*)", re.MULTILINE)


class StockFailure(Exception):
    """The command failed. `lack` is what this machine lacks, if that is the reason."""

    def __init__(self, cause: str, lack: str | None) -> None:
        super().__init__(cause)
        self.lack = lack


def run_stock(command: Sequence[str], root: Path, device: torch.device, without: Sequence[str] = ()) -> None:
    """The command's first word, `python`, stands for this interpreter. It cannot import the modules `without`."""
    with TemporaryDirectory() as shadow:
        for module in ("bundle_trainer", *without):
            Path(shadow, f"{module}.py").write_text(_NOT_INSTALLED, encoding="utf-8")
        inherited = [
            str(Path(entry).absolute()) for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry
        ]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join([shadow, *inherited])}
        if device.type != "cuda":
            environment["CUDA_VISIBLE_DEVICES"] = ""
        done = run_captured([sys.executable, *command[1:]], cwd=root, env=environment)
    if done.returncode == -signal.SIGKILL:
        raise StockFailure("It was killed.", "The system killed its process, as it does when memory runs out.")
    if done.returncode:
        raise _failure(done.stderr, done.returncode)


def _failure(log: str, code: int) -> StockFailure:
    """Python prints the innermost error first, and MONAI's layers after it."""
    errors = _ERROR_LINE.findall(log[max(log.find("Traceback"), 0) :])
    if not errors:
        return StockFailure(f"It ended with code {code}. {log.strip()[-300:]}", None)
    text = "\n".join(errors)
    if "bundle_trainer" in text and "ModuleNotFoundError" in text:
        lack: str | None = "Its configs or scripts need bundle_trainer itself."
    elif optional := next((error for error in errors if error.startswith("OptionalImportError")), None):
        lack = failures.lack(RuntimeError(text)) or f"It needs a package that is missing. {optional[:300]}"
    else:
        lack = failures.lack(RuntimeError(text))
    telling = [error for error in errors if "applying transform" not in error and "Caught " not in error]
    return StockFailure((telling or errors)[0][:400], lack)
