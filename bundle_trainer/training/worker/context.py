"""What the parts of one worker share. The worker makes it once, and passes it by hand."""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from ignite.engine import Engine

from bundle_trainer.bundle.config import Config
from bundle_trainer.compat.process_state import as_found
from bundle_trainer.runs import Run
from bundle_trainer.training.signals import StopSignal
from bundle_trainer.training.worker.own_weights import OwnLoads
from bundle_trainer.training.worker.ranks import Ranks


class WorkerContext:
    """One process's execution of a run folder.

    `started` is when the command began. `callback_objects` are the callbacks that were given from Python as objects.
    """

    # `attach` sets these, once MONAI has built them. `built` holds all that it has, under its own spelling of the ids.
    built: Mapping[str, Any]
    trainer: Engine
    evaluator: Engine | None
    network: torch.nn.Module
    device: torch.device
    ranks: Ranks
    # The user or the bundle has callbacks, which may look at anything.
    has_own_callbacks: bool

    def __init__(self, run: Run, started: float, stop_signal: StopSignal, callback_objects: Sequence[Any] = ()) -> None:
        self.run = run
        self.started = started
        self.stop_signal = stop_signal
        self.callback_objects = callback_objects
        # As it was when this worker began. `run.record` is as it is now.
        self.record = run.record
        self.config = Config(run.read("config.json"))
        # The record's, until `--speed max` fills in what the user has left open.
        self.settings = self.record.settings
        # What to undo when the run ends.
        self.cleanup = ExitStack()
        self.own_loads = OwnLoads()

    @property
    def engines(self) -> list[Engine]:
        return [self.trainer, self.evaluator] if self.evaluator else [self.trainer]

    @contextmanager
    def executing(self) -> Iterator[None]:
        """Serve the statements of the run's config in this block, and then clean up."""
        folder = self.run.folder.resolve()
        _executing[folder] = self
        try:
            with as_found(), self.cleanup:
                yield
        finally:
            del _executing[folder]


# A statement in `config.json` can name only its run's folder, so this is the one place where a context is looked up.
_executing: dict[Path, WorkerContext] = {}
_under_stock_monai: dict[Path, WorkerContext] = {}


def context_of(folder: str, first_statement: bool = False) -> WorkerContext:
    """Return the context of the worker that executes a folder. Where stock MONAI executes it, make one."""
    path = Path(folder).resolve()
    if path in _executing:
        return _executing[path]
    if first_statement and path in _under_stock_monai:  # This process has executed the folder before.
        _under_stock_monai.pop(path).cleanup.close()
    if path not in _under_stock_monai:
        _under_stock_monai[path] = WorkerContext(Run(Path(folder)), time.time(), StopSignal())
    return _under_stock_monai[path]
