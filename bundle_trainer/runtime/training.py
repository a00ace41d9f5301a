"""Follow the bundle's engines, call the callbacks, and bring all ranks to the same stop."""

import time
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import torch
from ignite.engine import Engine, Events

from bundle_trainer.errors import Interrupted, TrainingError
from bundle_trainer.runs import Run
from bundle_trainer.runs.record import Best, Record
from bundle_trainer.runtime import signals
from bundle_trainer.runtime.losses import Losses
from bundle_trainer.runtime.ranks import Ranks
from bundle_trainer.runtime.schedules import Schedules
from bundle_trainer.runtime.seeding import derive, seed_all
from bundle_trainer.runtime.validation import numbers, run_evaluator


@dataclass
class Tally:
    """The epoch so far, over all ranks."""

    loss_sum: float = 0.0
    losses: int = 0
    seconds: float = 0.0
    lr: float | None = None
    scores: dict[str, Any] = field(default_factory=dict)


@dataclass
class Training:
    """What a callback sees. Each hook is called with it, on every rank, in the order of `callbacks`.

    on_train_begin     the engine has started; a checkpoint is restored by the first callback
    on_baseline_end    the starting weights have been scored
    on_batch_end       after each step
    on_validation_end  after each validation, with `tally.scores`
    on_epoch_trained   after an epoch's last step and any validation that was due, before `last` is decided
    on_epoch_end       with `row` complete, also for an epoch that a stop cut short
    on_interrupt       a signal ends the run
    on_train_end       the run has finished
    """

    run: Run
    record: Record
    ranks: Ranks
    device: torch.device
    trainer: Engine
    evaluator: Engine | None
    network: torch.nn.Module
    schedules: Schedules
    metric: str | None = None
    lower_is_better: bool = False
    callbacks: list[Any] = field(default_factory=list)
    # Random transforms that the engines apply themselves, as in `prepare_batch` or postprocessing.
    random_parts: list[Any] = field(default_factory=list)
    losses: Losses = field(default_factory=Losses)
    tally: Tally = field(default_factory=Tally)
    row: dict[str, Any] = field(default_factory=dict)
    best: Best | None = None
    improved: bool = False
    last: bool = False
    stopped_by: str | None = None
    # Where this process's time went, and how many steps and validations it made in that time.
    seconds: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    steps: int = 0
    validations: int = 0
    _wish: str | None = None
    _validated_at: int = -1
    _clock: float = field(default_factory=time.perf_counter)

    def stop(self, reason: str) -> None:
        """End the run as finished, validated and saved, on all ranks. Any rank may ask."""
        self._wish = self._wish or reason

    def attach(self) -> None:
        """Listen after the bundle's own handlers."""
        trainer = self.trainer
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
            self._run_evaluator, self.evaluator.run = self.evaluator.run, self.validate

    def fire(self, hook: str) -> None:
        for callback in self.callbacks:
            if method := getattr(callback, hook, None):
                method(self)

    def lap(self, activity: str) -> None:
        """Book the time since the last lap."""
        now = time.perf_counter()
        self.seconds[activity] += now - self._clock
        self.tally.seconds += now - self._clock
        self._clock = now

    def validate(self, global_epoch: int = 1) -> None:
        assert self.evaluator
        self.lap("compute")
        self.ranks.share_buffers(self.network)
        self._seed("validation")
        run_evaluator(self.evaluator, self._run_evaluator, global_epoch)
        self.lap("validation")
        self.validations += 1
        if self.steps:  # A bundle may also validate before the first step.
            self._validated_at = self.trainer.state.iteration
            self.tally.scores = self.ranks.of_first(numbers(self.evaluator.state.metrics))
            self.fire("on_validation_end")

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
        optimizers = (part for part in vars(self.trainer).values() if isinstance(part, torch.optim.Optimizer))
        self.tally.lr = next((float(each.param_groups[0]["lr"]) for each in optimizers), None)

    def _after_batch(self) -> None:
        state = self.trainer.state
        self.losses.note(self.trainer)
        self.fire("on_batch_end")
        signal_number = self._agree(read_losses=False)
        self.lap("compute")
        step = state.iteration % state.epoch_length if state.epoch_length else state.iteration
        if step == 0:
            return  # The epoch is complete, and its end decides.
        if self.stopped_by:
            self._end_epoch()
        elif signal_number and step % getattr(self.trainer, "accumulation_steps", 1) == 0:
            self._interrupt(signal_number)

    def _agree(self, read_losses: bool = True) -> int:
        """Pool the loss and any wish to stop, in one exchange. Return the number of a signal that some rank got."""
        if self.trainer.should_terminate:  # One of the bundle's handlers, perhaps on this rank alone.
            self.trainer.should_terminate = False
            self.stop("the bundle's own stopping rule")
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
        signal_number = self._agree()
        self.last = bool(self.stopped_by) or state.epoch >= state.max_epochs
        if self.last and self.evaluator and self._validated_at != state.iteration:
            self.validate(state.epoch)
        self.lap("compute")
        self.row = {
            "epoch": state.epoch,
            "train_loss": tally.loss_sum / tally.losses if tally.losses else None,
            "lr": tally.lr,
            "seconds": round(tally.seconds, 3),
        }
        is_whole = not state.epoch_length or state.iteration % state.epoch_length == 0
        own = (numbers(state.metrics) if is_whole else {}) | tally.scores
        self.row |= {name: value for name, value in own.items() if name not in self.row}
        if is_whole:
            self.tally = Tally()
        self.fire("on_epoch_end")
        self.lap("saving")
        self.improved = False
        if self.last:
            self.trainer.terminate()
        elif signal_number:
            self._interrupt(signal_number)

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
