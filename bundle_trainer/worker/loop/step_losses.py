"""Read each step's loss, and end the run when it is not a number."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from ignite.engine import Engine

from bundle_trainer.components.loop import losses_of
from bundle_trainer.errors import TrainingError
from bundle_trainer.tensors import bare

# A scaler skips the odd step that overflows. This many in a row is no longer that.
_OVERFLOWS = 20


@dataclass(frozen=True)
class _Step:
    """`arrival` tells when the GPU has copied the losses to the host."""

    losses: dict[str, Any]
    when: str
    cases: Callable[[], list[str]]
    arrival: torch.cuda.Event | None


class Losses:
    """The steps whose losses are still to be read. A GPU has long finished the step that lies `lag` back."""

    def __init__(self) -> None:
        self.lag = 0
        self._unread: list[_Step] = []
        self._overflows = 0

    def note(self, trainer: Engine) -> None:
        state, loader = trainer.state, trainer.data_loader
        cases = partial(loader.cases_of, loader.current) if hasattr(loader, "cases_of") else list
        losses, arrival = losses_of(state.output), None
        if on_gpu := [name for name, loss in losses.items() if torch.is_tensor(loss) and loss.is_cuda]:
            losses |= {name: bare(losses[name]).to("cpu", non_blocking=True) for name in on_gpu}
            arrival = torch.cuda.Event()
            arrival.record()
        self._unread.append(_Step(losses, f"in epoch {state.epoch}, step {state.iteration}", cases, arrival))

    def read(self, trainer: Engine, now: bool) -> list[float]:
        """Return the main loss of each step that is due. `now`, all of them are."""
        due = len(self._unread) if now else max(0, len(self._unread) - self.lag)
        steps, self._unread, sound = self._unread[:due], self._unread[due:], []
        scaled = trainer.scaler is not None and trainer.scaler.is_enabled()
        for step in steps:
            if step.arrival:
                step.arrival.synchronize()
            values = {name: float(loss) for name, loss in step.losses.items()}
            broken = next((name for name, value in values.items() if not math.isfinite(value)), None)
            self._overflows = self._overflows + 1 if broken else 0
            if not broken:
                sound += list(values.values())[:1]
            elif not scaled or self._overflows >= min(_OVERFLOWS, max(2, trainer.state.epoch_length or _OVERFLOWS)):
                named = ", ".join(step.cases()) or "streamed data"
                raise TrainingError(
                    f"The {broken} is non-finite ({values[broken]}) {step.when}, on {named}.\n"
                    "Look for NaN voxels in these cases with `bt check`. If they are sound, start again with a lower "
                    f"--lr{' or with --no-amp' if scaled else ''}."
                )
        return sound
