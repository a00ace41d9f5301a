"""End a run early: after a number of steps, without improvement, in time, or when it lags behind a search."""

import math
import statistics
import time
from typing import Any

from bundle_trainer.errors import InputError
from bundle_trainer.events import emit
from bundle_trainer.runs import Run
from bundle_trainer.runs.record import Best, Record
from bundle_trainer.runs.sweep import PRUNING, Sweep
from bundle_trainer.training.worker.loop import TrainingLoop

# A slow starter gets this share of its epochs, and a median needs this many finished trials.
_GRACE, _LEAST_FINISHED = 0.25, 3


class IterationLimit:
    def __init__(self, steps: int) -> None:
        self.steps = steps

    def on_batch_end(self, training: TrainingLoop) -> None:
        if training.trainer.state.iteration >= self.steps:
            training.stop("--max-iterations")


class Patience:
    """Stops after a number of validations in a row without a better score."""

    per_extension = True

    def __init__(self, validations: int) -> None:
        self.validations = validations
        self._waited = 0

    def on_validation_end(self, training: TrainingLoop) -> None:
        # After a resume, the best on record may be of this very epoch, or of one that is still to be repeated.
        is_new = (best := training.best) and (best.since or best.epoch) >= training.trainer.state.epoch
        self._waited = 0 if is_new else self._waited + 1
        if self._waited >= self.validations:
            training.stop("--patience")

    def state_dict(self) -> dict[str, Any]:
        return {"waited": self._waited}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._waited = state["waited"]


class TimeLimit:
    """Stops early enough to validate and save within a budget, and with `fit` makes the epochs fill that budget.

    It fills it with no more than `useful_samples`, counted over all ranks, unless the run has been extended past those.
    """

    per_extension = True

    def __init__(self, seconds: float, fit: bool, started: float, useful_samples: int | None = None) -> None:
        self.seconds, self.fit, self.useful_samples = seconds, fit, useful_samples
        self._since = started
        self._announced = self.has_time_to_spare = False

    @property
    def left(self) -> float:
        return self.seconds - (time.time() - self._since)

    def on_batch_end(self, training: TrainingLoop) -> None:
        if training.ranks.first and self.left <= self._closing(training) + _step_seconds(training):
            training.stop("--time-limit")

    def on_epoch_trained(self, training: TrainingLoop) -> None:
        state = training.trainer.state
        if not self.fit or training.stopped_by:
            return
        epoch = sum(training.seconds.values()) / training.steps * state.epoch_length
        # Whatever is left over may go to the closing validation, which `epoch` already holds a share of.
        spare = (
            self.left - self._closing(training) + training.seconds["validation"] / training.steps * state.epoch_length
        )
        epochs = training.ranks.of_first(state.epoch + max(0, math.floor(0.99 * spare / epoch)))
        batch = getattr(training.trainer.data_loader, "batch_size", None) or 1
        useful = math.ceil((self.useful_samples or 0) / (batch * training.ranks.size * state.epoch_length))
        self.has_time_to_spare = state.epoch <= useful < epochs
        if self.has_time_to_spare:
            epochs = useful
        # Rebuilding replays the schedule from its start, so a small change far from the end is not worth it.
        if abs(epochs - state.max_epochs) > 0.05 * (epochs - state.epoch):
            state.max_epochs = epochs
            if epochs > state.epoch:
                training.schedules.rebuild(epochs)
        if self._announced:
            return
        self._announced = True
        if self.has_time_to_spare:
            emit(
                "notice",
                f"The time limit leaves room for all of the bundle's useful_samples, which are {epochs} epochs.",
            )
        else:
            schedule = ", and the learning-rate schedule follows" if training.schedules.follow_epochs else ""
            emit(
                "notice", f"At this pace the time limit allows {epochs} epochs{schedule}. The count is kept up to date."
            )

    def _closing(self, training: TrainingLoop) -> float:
        """Estimate the time for the last validation and save."""
        validation = 0.0
        if training.validations:
            validation = training.seconds["validation"] / training.validations
        elif training.evaluator:
            validation = (training.evaluator.state.epoch_length or 0) * _step_seconds(training)
        return 1.1 * validation + min(3.0, 0.05 * self.seconds)

    def state_dict(self) -> dict[str, Any]:
        return {"used": self.seconds - self.left}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._since -= state["used"]


def _step_seconds(training: TrainingLoop) -> float:
    return (training.seconds["data"] + training.seconds["compute"]) / training.steps


def may_be_pruned(record: Record) -> bool:
    """A trial that somebody has extended is wanted, whatever its score."""
    sweep = Sweep.find(record.folder.parent)
    is_trial = sweep and record.folder.name.startswith(f"{Sweep.member}_") and sweep.is_search
    return bool(is_trial) and not record.extension_count


class Pruning:
    """Holds the best score so far against the median of the others', at the same share of each one's epochs.

    It reads the others' folders, so it works alike beside a `bt sweep` and in a job array.
    """

    rank = 0

    def on_validation_end(self, training: TrainingLoop) -> None:
        best, state = training.best, training.trainer.state
        share = state.epoch / state.max_epochs
        if best is None or not _GRACE <= share < 1:
            return
        try:
            finished = [each.run for each in Sweep(training.run.folder.parent).trials if each.status == "finished"]
        except InputError:  # Another trial's damaged file is no reason to lose this one.
            return
        scores = [score for run in finished if run and (score := _best_by(run, share, best)) is not None]
        if len(scores) >= _LEAST_FINISHED and best.is_worse_than(statistics.median(scores)):
            training.stop(PRUNING)


def _best_by(run: Run, share: float, like: Best) -> float | None:
    last = share * (run.record.epochs or 0) + 1e-9
    scores = [row[like.metric] for row in run.metrics if row["epoch"] <= last and row.get(like.metric) is not None]
    return (min if like.lower_is_better else max)(scores, default=None)
