"""Make several updates from one batch, or one update from several batches."""

import copy
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

from ignite.engine import Engine

from bundle_trainer.compat.monai import own_step
from bundle_trainer.components.parts import step_in_epoch
from bundle_trainer.errors import InputError


def require_count(name: str, count: Any) -> None:
    if type(count) is not int or count < 1:
        raise InputError(f"`{name}` must be a whole number of at least 1, not {count!r}.")


class Updates:
    """A trainer's `iteration_update`. `step` is the one that it had, if any.

    MONAI accumulates by the trainer's `accumulation_steps`. This spares the ranks their exchange until the update.
    """

    def __init__(self, substeps: int = 1, step: Callable[[Engine, Any], Any] | None = None) -> None:
        require_count("substeps", substeps)
        self.substeps, self.step = substeps, step

    def __call__(self, engine: Engine, batch: Any) -> Any:
        step, state = self.step or own_step(engine), engine.state
        batches_per_update = getattr(engine, "accumulation_steps", 1)
        if batches_per_update > 1:
            if self.substeps > 1:
                raise InputError("Substeps and accumulation are opposites. Use one of them.")
            updates_now = step_in_epoch(state) % batches_per_update == 0
            with nullcontext() if updates_now else getattr(engine.network, "no_sync", nullcontext)():
                return step(engine, batch)
        for _ in range(self.substeps - 1):
            # A step takes `state.batch` apart, and its postprocessing may write into it.
            state.batch = copy.copy(batch) if isinstance(batch, dict | list) else batch
            step(engine, state.batch)
        state.batch = batch
        return step(engine, batch)
