"""Save all that a resume needs, and restore it."""

import json
import math
import time
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from bundle_trainer import failures
from bundle_trainer.errors import InputError
from bundle_trainer.events import emit
from bundle_trainer.files import remove_unfinished
from bundle_trainer.model.weights import require_finite, save_tensors
from bundle_trainer.runs import Run, checkpoints
from bundle_trainer.training.worker.loop import RECORDING, EpochStats, TrainingLoop
from bundle_trainer.training.worker.state import capture, is_whole, refill, restore, storable

SAVING_SHARE = 0.03
_KEPT = 2


class Pace:
    def __init__(self) -> None:
        self._next = 0.0

    @property
    def due(self) -> bool:
        return time.monotonic() >= self._next

    @contextmanager
    def saving(self) -> Iterator[None]:
        start = time.monotonic()
        yield
        self._next = start + (time.monotonic() - start) / SAVING_SHARE


class Checkpoints:
    """Saves after each epoch, or less often where that would be slow. Rank 0 writes for all."""

    order = RECORDING

    def __init__(self, parts: Mapping[str, Any], every: int | None) -> None:
        self._parts, self._every, self._pace = parts, every, Pace()
        self._saved_at = -1
        self._cases: int | None = None
        self._warned: set[str] = set()

    def on_train_begin(self, training: TrainingLoop) -> None:
        self._saved_at = training.iteration
        if training.ranks.first:
            self._cases = _cases_mark(training.run)
            remove_unfinished(training.run.checkpoint_folder)

    def on_epoch_record(self, training: TrainingLoop) -> None:
        # The first two are never skipped, so that there is one to fall back on.
        due = training.epoch % self._every == 0 if self._every else self._pace.due or _few(training)
        if training.ranks.of_first(due or training.last):
            self._save(training)

    def on_interrupt(self, training: TrainingLoop) -> None:
        try:
            if self._saved_at != training.iteration:
                self._save(training)
        except Exception as error:  # The run still ends as interrupted, which would hide this.
            emit("warning", f"Nothing was saved at this stop. {failures.cause(error)}")
            raise

    def _save(self, training: TrainingLoop) -> None:
        with self._pace.saving():
            stateful = training.callbacks.stateful()
            own = {name: each for name, each in stateful.items() if not getattr(each, "shared_state", False)}
            by_rank = training.ranks.gather({} if training.ranks.first else capture(own))
            if training.ranks.first:
                self._write(training, [capture(stateful), *by_rank[1:]])
        self._saved_at = training.iteration

    def _write(self, training: TrainingLoop, callbacks: list[dict[str, Any]]) -> None:
        state, scaler = training.trainer.state, training.trainer.scaler
        for name in {name for each in callbacks for name in each if not is_whole(each[name])} - self._warned:
            self._warned.add(name)
            emit(
                "warning",
                f"A resume will lose part of the state of callback {name}. "
                "Let its state_dict hold only numbers, text, tensors, arrays, lists and dicts.",
            )
        for part in self._parts.values():
            if isinstance(part, torch.nn.Module):
                require_finite(part)
        engines = [engine.state for engine in (training.trainer, training.evaluator) if engine]
        content = {
            "epoch": state.epoch,
            "iteration": state.iteration,
            "epoch_length": state.epoch_length,
            "max_epochs": state.max_epochs,
            "leg": training.record.extension_count,
            "asked_epochs": training.record.settings.epochs,
            "cases": self._cases,
            "last": training.last,
            "stopped_by": training.stopped_by,
            "best": training.best.model_dump() if training.best else None,
            "tally": asdict(training.tally),
            "scores": training.scores,
            "engines": [
                storable({name: getattr(each, name) for name in ("best_metric", "best_metric_epoch", "metrics")})
                for each in engines
            ],
            "scaler": scaler.state_dict() if scaler else {},
            "parts": capture(self._parts),
            "callbacks": callbacks[0],
            "callbacks_by_rank": dict(enumerate(callbacks[1:], 1)),
        }
        earlier = training.run.checkpoints
        save_tensors(content, checkpoints.next_checkpoint(training.run, state.epoch))
        if not earlier:
            training.run.update(checkpointed=True)
        for old in earlier[_KEPT - 1 :]:
            old.unlink()


def _cases_mark(run: Run) -> int:
    return zlib.crc32(json.dumps(sorted(case.name for case in run.split.train)).encode())


def _few(training: TrainingLoop) -> bool:
    return training.ranks.first and len(training.run.checkpoints) < _KEPT


class Resume:
    """Restores the newest sound checkpoint. It waits for the engine to start, which resets the counters and scaler."""

    order = -math.inf

    def __init__(self, parts: Mapping[str, Any]) -> None:
        self._parts = parts

    def on_train_begin(self, training: TrainingLoop) -> None:
        run, state = training.run, training.trainer.state
        path = training.ranks.of_first(_newest_sound(run) if training.ranks.first else None)
        if path is None:
            return
        saved = torch.load(run.checkpoint_folder / path.name, map_location="cpu", weights_only=True)
        if saved.get("cases") not in (None, _cases_mark(run)):
            raise InputError(f"{path} is of a run with other training cases. Restore this run's own from a backup.")
        planned_epochs = state.max_epochs
        self._restore_state(training, saved)
        _restore_position(training, saved, planned_epochs)
        if training.ranks.first and not training.record.checkpointed:
            run.update(checkpointed=True)

    def _restore_state(self, training: TrainingLoop, saved: Mapping[str, Any]) -> None:
        trainer, state = training.trainer, training.trainer.state
        restore(self._parts, saved["parts"])
        if trainer.scaler and saved["scaler"]:
            trainer.scaler.load_state_dict(saved["scaler"])
        for engine, values in zip(filter(None, (trainer, training.evaluator)), saved["engines"], strict=False):
            vars(engine.state).update(refill(values))
        training.tally, training.scores = EpochStats(**saved["tally"]), saved.get("scores", {})
        # A record that was restored from a backup may count to the same number again.
        asked = training.record.settings.epochs
        asks_more = saved.get("asked_epochs", asked) != asked and asked not in (None, saved["max_epochs"])
        extended = saved["leg"] != training.record.extension_count or asks_more
        states = saved["callbacks"] | saved.get("callbacks_by_rank", {}).get(training.rank, {})
        for name, callback in training.callbacks.stateful().items():
            if getattr(callback, "per_extension", False) and extended:
                states.pop(name, None)
        training.callbacks.restore(states, lambda name, callback, state: restore({name: callback}, {name: state}))
        if not extended:
            training.last, training.stopped_by = saved["last"], saved["stopped_by"]
            state.max_epochs = saved["max_epochs"]
        elif training.record.settings.epochs is None:
            # A time limit may have taken the run past the bundle's own count, and a new one takes it further.
            further = saved["epoch"] + 1 if training.record.settings.time_limit else 0
            state.max_epochs = max(state.max_epochs, saved["max_epochs"], further)


def _restore_position(training: TrainingLoop, saved: Mapping[str, Any], planned_epochs: int) -> None:
    """Move the trainer to the saved step, and fit the schedules to the length that the run has now."""
    state = training.trainer.state
    if not saved["epoch_length"]:  # A stream tells its length only at the end of its first epoch.
        training.tally = EpochStats()
        emit("notice", "Resuming at the start of epoch 1, with the saved weights.")
        return
    # With another number of ranks, an epoch has another number of steps.
    state.epoch_length = state.epoch_length or saved["epoch_length"]
    state.iteration = saved["iteration"] * state.epoch_length // saved["epoch_length"]
    state.epoch = state.iteration // state.epoch_length
    resized = state.epoch_length != saved["epoch_length"]
    if state.epoch >= state.max_epochs:  # A limit had ended the run on the very last step.
        training.last = True
    if resized or {saved["max_epochs"], planned_epochs} != {state.max_epochs} or training.record.settings.time_limit:
        training.schedules.rebuild(state.max_epochs, {saved["iteration"]: state.iteration} if resized else None)
    step = state.iteration % state.epoch_length
    place = f"in epoch {state.epoch + 1}, after step {step}" if step else f"after epoch {state.epoch}"
    emit("notice", f"Resuming {place}.")
    if state.max_epochs != saved["max_epochs"] and training.schedules.exist:
        emit(
            "notice",
            f"The learning-rate schedule now spans {state.max_epochs} epochs instead of {saved['max_epochs']}. "
            "The rate moves to where that schedule has it by now."
            if training.schedules.follow_epochs
            else "The learning-rate schedule does not depend on the number of epochs, and goes on where it was.",
        )


def _newest_sound(run: Run) -> Path | None:
    sound = checkpoints.newest_intact(run)
    if sound:
        checkpoints.set_aside_newer(run, sound)
    elif run.checkpoints or run.has_lost_checkpoints:  # `bt resume` refuses that earlier, but stock MONAI comes here.
        raise InputError(f"{run.checkpoint_folder} has no intact checkpoint. Restore one from a backup.")
    return sound
