"""Follow the bundle's engines, call the callbacks, and bring all ranks to the same stop."""

import time
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import torch
from ignite.engine import Engine, Events

from bundle_trainer.compat.ignite import replace_run
from bundle_trainer.components.callbacks import name_of
from bundle_trainer.components.loop import Loop
from bundle_trainer.components.parts import optimizers_of, step_in_epoch
from bundle_trainer.errors import BtError, Interrupted, TrainingError
from bundle_trainer.runs import Run
from bundle_trainer.runs.record import Best, Record
from bundle_trainer.scores.numbers import numbers
from bundle_trainer.worker import extensions, signals
from bundle_trainer.worker.distributed.ranks import Ranks
from bundle_trainer.worker.loop.schedules import Schedules
from bundle_trainer.worker.loop.step_losses import Losses
from bundle_trainer.worker.loop.validation import run_evaluator
from bundle_trainer.worker.seeding import derive, seed_all

# The `order` of the callbacks that write down what all the others have done.
RECORDING = 100
_EXPLAINED = (BtError, MemoryError, torch.OutOfMemoryError)


@dataclass
class Tally:
    """The epoch so far, over all ranks."""

    loss_sum: float = 0.0
    losses: int = 0
    seconds: float = 0.0
    lr: float | None = None
    scores: dict[str, Any] = field(default_factory=dict)


class NamingLoop(Loop):
    """A loop that says which of the user's callbacks failed, and where."""

    def fire(self, hook: str) -> None:
        for callback, method in self.callbacks.calls[hook]:
            try:
                method(self)
            except Exception as error:
                # These have better explanations than a place in the user's code.
                if type(callback).__module__.startswith("bundle_trainer.") or isinstance(error, _EXPLAINED):
                    raise
                reason = extensions.failure(error)
                raise TrainingError(f"Callback {name_of(callback)} failed in {hook}. {reason}") from error


@dataclass(kw_only=True, eq=False, repr=False)
class Training(NamingLoop):
    """What a callback sees in a run. docs/callbacks.md says when each hook fires."""

    run: Run
    record: Record
    ranks: Ranks
    schedules: Schedules
    metric: str | None = None
    lower_is_better: bool = False
    # Random transforms that the engines apply themselves, as in `prepare_batch` or postprocessing.
    random_parts: list[Any] = field(default_factory=list)
    losses: Losses = field(default_factory=Losses)
    tally: Tally = field(default_factory=Tally)
    best: Best | None = None
    improved: bool = False
    last: bool = False
    # Where this process's time went, and how many steps and validations it made in that time.
    seconds: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    steps: int = 0
    validations: int = 0
    _validated_at: int = -1
    _clock: float = field(default_factory=time.perf_counter)

    def attach(self) -> None:
        """Listen after the bundle's own handlers."""
        trainer = self.trainer
        self._listen()
        trainer.add_event_handler(Events.STARTED, self._begin)
        trainer.add_event_handler(Events.GET_BATCH_COMPLETED, self._before_batch)
        trainer.add_event_handler(Events.ITERATION_COMPLETED, self._after_batch)
        trainer.add_event_handler(Events.EPOCH_COMPLETED, self._end_epoch)
        trainer.add_event_handler(Events.COMPLETED, self._end)
        for engine in filter(None, (trainer, self.evaluator)):
            # With any listener, Ignite no longer raises by itself, and the bundle's may swallow the error.
            engine.add_event_handler(Events.EXCEPTION_RAISED, _reraise)
        if self.evaluator:
            # Whoever starts a validation, the bundle's handler or the last epoch, comes through here.
            self._run_evaluator = replace_run(self.evaluator, self.validate)
        self.fire("on_process_start")

    def lap(self, activity: str) -> None:
        """Book the time since the last lap."""
        now = time.perf_counter()
        self.seconds[activity] += now - self._clock
        self.tally.seconds += now - self._clock
        self._clock = now

    def validate(self, global_epoch: int = 1) -> None:
        assert self.evaluator
        self.lap("compute")
        with self.evaluating():
            self.ranks.share_buffers(self.network)
            self._seed("validation")
            run_evaluator(self.evaluator, self._run_evaluator, global_epoch)
            self.lap("validation")
            self.validations += 1
            if self.steps:  # A bundle may also validate before the first step.
                self._validated_at = self.iteration
                self.scores = self.tally.scores = self.ranks.of_first(numbers(self.evaluator.state.metrics))
                self.fire("on_validation_end")

    def _after_forward(self, evaluator: Engine) -> None:
        if self.steps:
            super()._after_forward(evaluator)

    def _seed(self, *position: object) -> None:
        seed_all(seed := derive(self.record.seed, *position, self.ranks.rank), self.device)
        for number, part in enumerate(self.random_parts):
            part.set_random_state(seed=derive(seed, number))

    def _begin(self) -> None:
        self._clock = time.perf_counter()
        self.fire("on_train_begin")
        self._clock = time.perf_counter()
        signals.request.deferred = True
        if self.last:  # The run was killed between its last checkpoint and saying so.
            self.trainer.terminate()

    def _before_batch(self) -> None:
        self.lap("data")
        self.steps += 1
        self._seed("step", self.trainer.state.iteration)
        self.tally.lr = next((float(each.param_groups[0]["lr"]) for each in optimizers_of(self.trainer)), None)

    def _after_batch(self) -> None:
        self.losses.note(self.trainer)
        self.fire("on_batch_end")
        self._hold_termination()
        signal_number = 0 if self._between_updates else self._agree(read_losses=False)
        self.lap("compute")
        if step_in_epoch(self.trainer.state) == 0 or self._between_updates:
            return  # The end of the epoch decides, or the next update.
        if self.stopped_by:
            self._end_epoch()
        elif signal_number:
            self._interrupt(signal_number)

    def _hold_termination(self) -> None:
        if self.trainer.should_terminate:  # One of the bundle's handlers, perhaps on this rank alone.
            self.trainer.should_terminate = False
            self.stop("the bundle's own stopping rule")

    def _agree(self, read_losses: bool = True) -> int:
        """Pool the loss and any wish to stop, in one exchange. Return the number of a signal that some rank got."""
        self._hold_termination()
        number, losses = signals.request.number, self.losses.read(self.trainer, now=read_losses)
        total, count, wishes, signalled = self.ranks.sum(sum(losses), len(losses), bool(self._wish), bool(number))
        self.tally.loss_sum += total
        self.tally.losses += int(count)
        if wishes and not self.stopped_by:
            self.stopped_by = next(filter(None, self.ranks.gather(self._wish)))
        return max(self.ranks.gather(number)) if signalled else 0

    def _end_epoch(self) -> None:
        state, tally = self.trainer.state, self.tally
        self.fire("on_epoch_trained")
        self._decide_last()
        is_whole = not state.epoch_length or state.iteration % state.epoch_length == 0
        measured = {
            "epoch": state.epoch,
            "train_loss": tally.loss_sum / tally.losses if tally.losses else None,
            "lr": tally.lr,
            "seconds": round(tally.seconds, 3),
        }
        self.row = measured | (numbers(state.metrics) if is_whole else {}) | tally.scores | measured
        self.fire("on_epoch_end")
        signal_number = self._decide_last()  # A callback that has seen the row may want no further step.
        self.row = numbers(self.row | {name: value for name, value in tally.scores.items() if name not in self.row})
        if is_whole:
            self.tally = Tally()
        self.fire("on_epoch_record")
        self.lap("saving")
        self.improved = False
        if self.last:
            self.trainer.terminate()
        elif signal_number:
            self._interrupt(signal_number)

    def _decide_last(self) -> int:
        """Agree whether this epoch is the last, which always validates. Return the number of any signal."""
        state, signal_number = self.trainer.state, self._agree()
        self.last = bool(self.stopped_by) or state.epoch >= state.max_epochs
        if self.last and self.evaluator and self._validated_at != state.iteration:
            self.validate(state.epoch)
        self.lap("compute")
        return signal_number

    def _interrupt(self, number: int) -> None:
        self._agree()
        self.fire("on_interrupt")
        self.ranks.sum(0)  # No rank leaves before the checkpoint is written.
        raise Interrupted(number)

    def _end(self) -> None:
        if not self.last:
            raise TrainingError("The trainer ended without completing an epoch. Check the bundle's handlers and data.")
        self.fire("on_train_end")
        if self.ranks.first:
            self.run.update(status="finished", stopped_by=self.stopped_by, error=None)
        self.ranks.sum(0)


def _reraise(engine: Engine, error: BaseException) -> None:
    raise error
