"""Follow the bundle's engines, call the callbacks, and bring all ranks to the same stop."""

import math
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from ignite.engine import Engine, Events

from bundle_trainer.compat.ignite import muted, replace_run
from bundle_trainer.components.loop import NamingLoop, TrainerLoop, losses_of
from bundle_trainer.components.parts import optimizers_of
from bundle_trainer.errors import Interrupted, TrainingError
from bundle_trainer.events import emit
from bundle_trainer.runs import Run
from bundle_trainer.runs.record import Best, Record
from bundle_trainer.tensors import bare, numbers
from bundle_trainer.training.worker.context import WorkerContext
from bundle_trainer.training.worker.pretrained import Start
from bundle_trainer.training.worker.ranks import Ranks
from bundle_trainer.training.worker.schedules import Schedules
from bundle_trainer.training.worker.seeding import derive, seed_all
from bundle_trainer.training.worker.validation import run_evaluator

# A scaler skips the odd step that overflows. This many in a row is no longer that.
_OVERFLOWS = 20
# The `order` of the callbacks that write down what all the others have done.
RECORDING = 100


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
                    "Look for NaN voxels in these cases with `bt check`. If they have none, start again with a lower "
                    f"--lr{' or with --no-amp' if scaled else ''}."
                )
        return sound


@dataclass
class EpochStats:
    """The epoch so far, over all ranks."""

    loss_sum: float = 0.0
    losses: int = 0
    seconds: float = 0.0
    lr: float | None = None
    scores: dict[str, Any] = field(default_factory=dict)


@dataclass(kw_only=True, eq=False, repr=False)
class TrainingLoop(NamingLoop, TrainerLoop):
    """What a callback sees in a run. docs/extending.md says when each hook fires."""

    context: WorkerContext
    schedules: Schedules
    metric: str | None = None
    lower_is_better: bool = False
    # Random transforms that the engines apply themselves, as in `prepare_batch` or postprocessing.
    random_parts: list[Any] = field(default_factory=list)
    losses: Losses = field(default_factory=Losses)
    tally: EpochStats = field(default_factory=EpochStats)
    best: Best | None = None
    improved: bool = False
    last: bool = False
    # Where this process's time went, and how many steps and validations it made in that time.
    seconds: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    steps: int = 0
    validations: int = 0
    _validated_at: int = -1
    _first_epoch: int = 1
    # The signal that some rank has got, or 0.
    _agreed_signal: int = 0
    _clock: float = field(default_factory=time.perf_counter)

    @property
    def run(self) -> Run:
        return self.context.run

    @property
    def record(self) -> Record:
        return self.context.record

    @property
    def ranks(self) -> Ranks:
        return self.context.ranks

    @property
    def epochs_begun(self) -> int:
        """The number of epochs that have had a step. After a resume within an epoch, `epoch` is one less."""
        length = self.trainer.state.epoch_length
        return -(-self.iteration // length) if length else self.epoch

    def attach(self, start: Start) -> None:
        """Listen after the bundle's own handlers."""
        trainer = self.trainer

        def run_trainer(*args: Any, **kwargs: Any) -> Any:
            start.before_run()
            # The statement that runs the trainer may have added handlers of its own.
            trainer.remove_event_handler(self._begin, Events.STARTED)
            trainer.add_event_handler(Events.STARTED, self._begin, start)
            return stock_run(*args, **kwargs)

        stock_run = replace_run(trainer, run_trainer)
        self._listen()
        trainer.add_event_handler(Events.STARTED, self._begin, start)
        trainer.add_event_handler(Events.GET_BATCH_COMPLETED, self._before_batch)
        for engine in self.context.engines:
            # With any listener, Ignite no longer raises by itself, and the bundle's may swallow the error.
            engine.add_event_handler(Events.EXCEPTION_RAISED, _reraise)
        if self.evaluator:
            # Whoever starts a validation, the bundle's handler or the last epoch, comes through here.
            self._run_evaluator = replace_run(self.evaluator, self.validate)
        self.fire("on_process_start")
        start.watch_until_started()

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

    def score_aside(self, global_epoch: int = 1) -> Any:
        """Return the key metric before the first step, unseen by the bundle's handlers and by the epoch's row."""
        if not (self.evaluator and self.metric):
            return None
        seconds = self.tally.seconds
        with muted(self.evaluator):
            self.validate(global_epoch)
        self.tally.seconds = seconds
        return self.ranks.of_first(numbers(self.evaluator.state.metrics)).get(self.metric)

    def _after_forward(self, evaluator: Engine) -> None:
        if self.steps:
            super()._after_forward(evaluator)

    def _seed(self, *position: object) -> None:
        seed_all(seed := derive(self.record.seed, *position, self.ranks.rank), self.device)
        for number, part in enumerate(self.random_parts):
            part.set_random_state(seed=derive(seed, number))

    def _begin(self, start: Start) -> None:
        start.settle()
        self._clock = time.perf_counter()
        self.fire("on_train_begin")
        self._clock = time.perf_counter()
        self._first_epoch = self.epoch + 1
        self.context.stop_signal.deferred = True  # Until now there was nothing to save, and so nothing to wait for.
        if self.last:  # The run was killed between its last checkpoint and saying so.
            self.trainer.terminate()

    def _before_batch(self) -> None:
        self.lap("data")
        if not self.steps and self.epoch != self._first_epoch:
            emit(
                "warning",
                f"A handler moved the trainer from epoch {self._first_epoch} to epoch {self.epoch} after training had "
                "begun, so the run goes on from there. `bt` undoes only what is restored up to Events.STARTED.",
            )
        self.steps += 1
        self._seed("step", self.trainer.state.iteration)
        self.tally.lr = next((float(each.param_groups[0]["lr"]) for each in optimizers_of(self.trainer)), None)

    def _after_batch(self) -> None:
        self.losses.note(self.trainer)
        self.fire("on_batch_end")
        self._hold_termination()
        if not self._between_updates:
            self._agree(read_losses=self._epoch_is_whole)  # No validation may follow a loss that is still unread.
        self.lap("compute")
        if not self._may_cut_epoch:
            return
        if self.stopped_by:
            self._end_epoch()
        elif self._agreed_signal:
            self._interrupt()

    def _hold_termination(self) -> None:
        if self.trainer.should_terminate:  # One of the bundle's handlers, perhaps on this rank alone.
            self.trainer.should_terminate = False
            self.stop("the bundle's own stopping rule")

    def _agree(self, read_losses: bool = True) -> None:
        """Pool the loss, any request to stop and any signal, in one exchange."""
        self._hold_termination()
        signal_number = self.context.stop_signal.number
        losses = self.losses.read(self.trainer, now=read_losses)
        total, count, requests, signals = self.ranks.sum(
            sum(losses), len(losses), bool(self.stop_request), bool(signal_number)
        )
        self.tally.loss_sum += total
        self.tally.losses += int(count)
        if requests and not self.stopped_by:
            self.stopped_by = next(filter(None, self.ranks.gather(self.stop_request)))
        if signals:
            self._agreed_signal = max(self.ranks.gather(signal_number))

    @property
    def _epoch_is_whole(self) -> bool:
        """Tell an epoch that has had all its steps from one that a stop cuts short."""
        state = self.trainer.state
        return not state.epoch_length or state.iteration % state.epoch_length == 0

    def _measure_epoch(self) -> dict[str, Any]:
        self._decide_last()
        state, tally = self.trainer.state, self.tally
        measured = {
            "epoch": state.epoch,
            "train_loss": tally.loss_sum / tally.losses if tally.losses else None,
            "lr": tally.lr,
            "seconds": round(tally.seconds, 3),
        }
        training_metrics = numbers(state.metrics) if self._epoch_is_whole else {}
        # What was measured here comes first in the row, and no metric of the same name replaces it.
        return measured | training_metrics | tally.scores | measured

    def _settle_epoch(self) -> bool:
        self._decide_last()  # A callback that has seen the row may want no further step.
        late_scores = {name: value for name, value in self.tally.scores.items() if name not in self.row}
        self.row = numbers(self.row | late_scores)
        if self._epoch_is_whole:
            self.tally = EpochStats()
        return self.last

    def _end_epoch(self) -> None:
        super()._end_epoch()
        self.lap("saving")
        self.improved = False
        if self._agreed_signal and not self.last:
            self._interrupt()

    def _decide_last(self) -> None:
        """Agree whether this epoch is the last, which always validates."""
        self._agree()
        state = self.trainer.state
        self.last = bool(self.stopped_by) or state.epoch >= state.max_epochs
        if self.last and self.evaluator and self._validated_at != state.iteration:
            self.validate(state.epoch)
        self.lap("compute")

    def _interrupt(self) -> None:
        self._agree()
        self.fire("on_interrupt")
        self.ranks.sum(0)  # No rank leaves before the checkpoint is written.
        raise Interrupted(self._agreed_signal)

    def _end(self) -> None:
        if not self.last:
            raise TrainingError("The trainer ended without completing an epoch. Check the bundle's handlers and data.")
        super()._end()
        if self.ranks.first:
            self.run.update(status="finished", stopped_by=self.stopped_by, error=None)
        self.ranks.sum(0)


def _reraise(engine: Engine, error: BaseException) -> None:
    raise error
