"""Make several updates from one batch, or one update from several batches."""

import copy
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

from ignite.engine import Engine

from bundle_trainer.components.parts import step_in_epoch
from bundle_trainer.errors import InputError


class Updates:
    """A trainer's `iteration_update`. `step` is the one that it had, if any.

    MONAI accumulates by the trainer's `accumulation_steps`. This spares the ranks their exchange until the update.
    """

    def __init__(self, substeps: int = 1, step: Callable[[Engine, Any], Any] | None = None) -> None:
        if type(substeps) is not int or substeps < 1:
            raise InputError(f"`substeps` must be a whole number of at least 1, not {substeps!r}.")
        self.substeps, self.step = substeps, step

    def __call__(self, engine: Engine, batch: Any) -> Any:
        step, state, every = self.step or engine._iteration, engine.state, getattr(engine, "accumulation_steps", 1)
        if every > 1:
            if self.substeps > 1:
                raise InputError("Substeps and accumulation are opposites. Use one of them.")
            with getattr(engine.network, "no_sync", nullcontext)() if step_in_epoch(state) % every else nullcontext():
                return step(engine, batch)
        for _ in range(self.substeps - 1):
            # A step takes `state.batch` apart, and its postprocessing may write into it.
            state.batch = copy.copy(batch) if isinstance(batch, dict | list) else batch
            step(engine, state.batch)
        state.batch = batch
        return step(engine, batch)
