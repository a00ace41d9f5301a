"""Keep account of where a run's time goes, over all its resumes."""

import time

from bundle_trainer.runs.advice import ACTIVITIES
from bundle_trainer.worker.loop.training import RECORDING, Training


class Timing:
    rank, order = 0, RECORDING

    def __init__(self, caching: float) -> None:
        self._before = {"caching": caching}

    def on_train_begin(self, training: Training) -> None:
        elapsed = time.time() - training.context.started
        self._before["start-up"] = elapsed - self._before["caching"] - sum(training.seconds.values())

    def on_train_end(self, training: Training) -> None:
        parts = (training.record.seconds, self._before, training.seconds)
        training.run.update(seconds={name: round(sum(part.get(name, 0) for part in parts), 3) for name in ACTIVITIES})

    on_interrupt = on_train_end
