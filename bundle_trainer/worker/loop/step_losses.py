"""Read each step's loss, and end the run when it is not a number."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from ignite.engine import Engine

from bundle_trainer.components.loop import losses_of
from bundle_trainer.errors import TrainingError

# A scaler skips the odd step that overflows. This many in a row is no longer that.
_OVERFLOWS = 20


class Losses:
    """The steps whose losses are still to be read. Reading waits for the GPU, so up to `lag` may gather."""

    def __init__(self) -> None:
        self.lag = 1
        self._unread: list[tuple[dict[str, Any], str, Callable[[], list[str]]]] = []
        self._overflows = 0

    def note(self, trainer: Engine) -> None:
        state, loader = trainer.state, trainer.data_loader
        cases = partial(loader.cases_of, loader.current) if hasattr(loader, "cases_of") else list
        self._unread.append((losses_of(state.output), f"in epoch {state.epoch}, step {state.iteration}", cases))

    def read(self, trainer: Engine, now: bool) -> list[float]:
        """Return the main loss of each unread step, if they are due or wanted `now`."""
        if len(self._unread) < self.lag and not now:
            return []
        unread, self._unread, sound = self._unread, [], []
        scaled = trainer.scaler is not None and trainer.scaler.is_enabled()
        for losses, when, cases in unread:
            values = {name: float(loss) for name, loss in losses.items()}
            broken = next((name for name, value in values.items() if not math.isfinite(value)), None)
            self._overflows = self._overflows + 1 if broken else 0
            if not broken:
                sound += list(values.values())[:1]
            elif not scaled or self._overflows >= min(_OVERFLOWS, max(2, trainer.state.epoch_length or _OVERFLOWS)):
                named = ", ".join(cases()) or "streamed data"
                raise TrainingError(
                    f"The {broken} is non-finite ({values[broken]}) {when}, on {named}.\n"
                    "Look for NaN voxels in these cases with `bt check`. If they are sound, start again with a lower "
                    f"--lr{' or with --no-amp' if scaled else ''}."
                )
        return sound
