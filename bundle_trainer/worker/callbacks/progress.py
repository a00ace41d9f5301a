"""Tell the watcher how far the run has come."""

import time

from ignite.engine import Engine, Events

from bundle_trainer.runs.events import emit
from bundle_trainer.worker.callbacks.limits import TimeLimit
from bundle_trainer.worker.loop.training import RECORDING, Training

_INTERVAL = 0.5


class Progress:
    rank, order = 0, RECORDING

    def __init__(self) -> None:
        self._next = 0.0
        self._stopping = False

    def on_train_begin(self, training: Training) -> None:
        if training.evaluator:
            training.evaluator.add_event_handler(Events.ITERATION_COMPLETED, self._validating, training)

    def _is_due(self, training: Training) -> bool:
        if training.context.stop_signal.number and not self._stopping:
            self._stopping = True
            emit("notice", "Stopping at the next safe point. Press Ctrl-C again to stop at once.")
        if due := time.monotonic() >= self._next:
            self._next = time.monotonic() + _INTERVAL
        return due

    def _validating(self, evaluator: Engine, training: Training) -> None:
        if self._is_due(training):
            emit("progress", "Validating", done=evaluator.state.iteration, total=evaluator.state.epoch_length)

    def on_batch_end(self, training: Training) -> None:
        if self._is_due(training):
            state, tally = training.trainer.state, training.tally
            emit(
                "step",
                epoch=state.epoch,
                epochs=state.max_epochs,
                step=state.iteration - (state.epoch - 1) * (state.epoch_length or 0),
                steps=state.epoch_length,
                loss=tally.loss_sum / tally.losses if tally.losses else None,
                seconds_left=_seconds_left(training),
            )

    def on_epoch_record(self, training: Training) -> None:
        emit(
            "epoch",
            row=training.row,
            epochs=training.trainer.state.max_epochs,
            metric=training.metric,
            best=training.improved,
            seconds_left=0 if training.last else _seconds_left(training),
        )


def _seconds_left(training: Training) -> float | None:
    state, settings = training.trainer.state, training.record.settings
    limit = next(iter(training.callbacks.find(TimeLimit)), None)
    if limit and limit.fit and not limit.has_time_to_spare:
        return max(0, limit.left)
    if not state.epoch_length or training.steps < 2:
        return None
    total = state.max_epochs * state.epoch_length
    steps = min(total, settings.max_iterations or total) - state.iteration
    left = steps * sum(training.seconds.values()) / training.steps
    return max(0, min(left, limit.left) if limit else left)
