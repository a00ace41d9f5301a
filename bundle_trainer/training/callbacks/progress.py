"""Record how far a run has come and where its time went: for the watcher, `metrics.jsonl` and the record."""

import sys
import time

import torch
from ignite.engine import Engine, Events

from bundle_trainer.components.parts import optimizers_of
from bundle_trainer.events import emit
from bundle_trainer.runs.advice import ACTIVITIES
from bundle_trainer.runs.record import Observed, ObservedOptimiser
from bundle_trainer.training.callbacks.stopping import TimeLimit
from bundle_trainer.training.worker.loop import RECORDING, TrainingLoop
from bundle_trainer.training.worker.precision import precision_of

_INTERVAL = 0.5


class Progress:
    rank, order = 0, RECORDING

    def __init__(self) -> None:
        self._next = 0.0
        self._stopping = False

    def on_train_begin(self, training: TrainingLoop) -> None:
        if training.evaluator:
            training.evaluator.add_event_handler(Events.ITERATION_COMPLETED, self._validating, training)

    def _is_due(self, training: TrainingLoop) -> bool:
        if training.context.stop_signal.number and not self._stopping:
            self._stopping = True
            emit("notice", "Stopping at the next safe point. Press Ctrl-C again to stop at once.")
        if due := time.monotonic() >= self._next:
            self._next = time.monotonic() + _INTERVAL
        return due

    def _validating(self, evaluator: Engine, training: TrainingLoop) -> None:
        if self._is_due(training):
            emit("progress", "Validating", done=evaluator.state.iteration, total=evaluator.state.epoch_length)

    def on_batch_end(self, training: TrainingLoop) -> None:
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

    def on_epoch_record(self, training: TrainingLoop) -> None:
        emit(
            "epoch",
            row=training.row,
            epochs=training.trainer.state.max_epochs,
            metric=training.metric,
            best=training.improved,
            seconds_left=0 if training.last else _seconds_left(training),
        )


def _seconds_left(training: TrainingLoop) -> float | None:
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


class History:
    rank, order = 0, RECORDING

    def __init__(self) -> None:
        self._batch = 0
        self._before: Observed | None = None
        self._optimisers: tuple[ObservedOptimiser, ...] = ()
        self._sizes: set[tuple[int, ...] | None] = set()

    def on_train_begin(self, training: TrainingLoop) -> None:
        if (seen := training.record.observed) and seen.batch:
            self._batch, self._sizes = seen.batch, {seen.size}
        state = training.trainer.state
        self._before = seen if state.iteration else None
        # A resume has put back the checkpoint's values by now, whatever the config says.
        self._optimisers = (self._before and self._before.optimisers) or tuple(
            map(_observe, optimizers_of(training.trainer))
        )
        # A run that had ended keeps the row of its last epoch, even if a stop cut that epoch short.
        done = training.epochs_begun if training.last else state.epoch
        if (earlier := training.record.epochs_done) > training.epochs_begun:
            epochs = f"Epoch {earlier} is" if earlier == done + 1 else f"Epochs {done + 1} to {earlier} are"
            emit("notice", f"{epochs} in no checkpoint, and will be trained again.")
        training.run.rewind_metrics(done)
        training.run.update(epochs_done=done, epochs=state.max_epochs)

    def on_batch_end(self, training: TrainingLoop) -> None:
        images = training.batch.get("image") if isinstance(training.batch, dict) else None
        if isinstance(images, torch.Tensor) and images.ndim > 2:
            self._batch = max(self._batch, len(images))
            self._sizes.add(tuple(images.shape[2:]))

    def on_epoch_record(self, training: TrainingLoop) -> None:
        training.run.append_metrics(training.row)
        progress = {"epochs_done": training.row["epoch"], "epochs": training.trainer.state.max_epochs}
        training.run.update(**progress, observed=self._observed(training))

    def _observed(self, training: TrainingLoop) -> Observed:
        precision = precision_of(training.trainer, training.network, training.context.settings, training.device)
        before = self._before
        return Observed(
            network=type(training.network).__name__,
            parameters=sum(
                each.numel() for each in training.network.parameters() if not torch.nn.parameter.is_lazy(each)
            ),
            steps=training.iteration,
            batch=self._batch or None,
            size=next(iter(self._sizes)) if len(self._sizes) == 1 else None,
            mixed_precision=precision != "float32",
            precisions=tuple(dict.fromkeys([*(before.precisions if before else ()), precision])),
            computes=tuple(dict.fromkeys([*(before.computes if before else ()), str(training.record.compute)])),
            optimisers=self._optimisers,
        )


def _observe(optimizer: torch.optim.Optimizer) -> ObservedOptimiser:
    groups = optimizer.param_groups
    rates = [
        float(group.get("max_lr") or group.get("initial_lr") or group["lr"])
        for group in groups
        if group.get("lr") is not None
    ]
    numbers = {name: value for name, value in groups[0].items() if name in optimizer.defaults and _are_numbers(value)}
    return ObservedOptimiser(
        name=type(optimizer).__name__,
        rates=tuple(dict.fromkeys(rates)),
        arguments=numbers | ({"lr": rates[0]} if rates else {}),
        kernel_factor=vars(sys.modules.get(type(optimizer).__module__, sys)).get("_KERNEL_RATE"),
    )


def _are_numbers(value: object) -> bool:
    return all(type(each) in (int, float) for each in (value if isinstance(value, tuple | list) else [value]))


class Timing:
    rank, order = 0, RECORDING

    def __init__(self, caching: float) -> None:
        self._before = {"caching": caching}

    def on_train_begin(self, training: TrainingLoop) -> None:
        elapsed = time.time() - training.context.started
        self._before["start-up"] = elapsed - self._before["caching"] - sum(training.seconds.values())

    def on_train_end(self, training: TrainingLoop) -> None:
        parts = (training.record.seconds, self._before, training.seconds)
        training.run.update(seconds={name: round(sum(part.get(name, 0) for part in parts), 3) for name in ACTIVITIES})

    on_interrupt = on_train_end
