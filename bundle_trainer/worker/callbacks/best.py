"""Keep `models/model.pt` at the best validation so far, or at the latest epoch where there is no score."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

import torch

from bundle_trainer.model.kept import keep_weights
from bundle_trainer.model.weights import load_weights, require_finite
from bundle_trainer.runs import VALIDATION, weights
from bundle_trainer.runs.events import emit
from bundle_trainer.runs.record import Best
from bundle_trainer.worker.callbacks.examples import Examples
from bundle_trainer.worker.callbacks.pace import Pace
from bundle_trainer.worker.loop.training import Training


class BestWeights:
    def __init__(self) -> None:
        self._pace = Pace()

    def on_train_begin(self, training: Training) -> None:
        if training.ranks.first:
            weights.settle(training.run)
        training.best = training.ranks.of_first(training.record.best if training.run.model.exists() else None)
        if training.record.rescore:
            _score_again(training)

    def on_validation_end(self, training: Training) -> None:
        require_finite(training.network)
        found = _as_best(training, training.tally.scores.get(training.metric or ""), training.epoch)
        if found and (training.best is None or training.best.is_worse_than(found.value)):
            training.best, training.improved = found, True
            if training.ranks.first:
                keep_weights(training.run, training.network, found.epoch, best=found)
                training.lap("saving")

    def on_epoch_record(self, training: Training) -> None:
        if training.best is None and training.ranks.of_first(training.last or self._pace.due):
            with self._pace.saving():
                _save_latest(training)

    def on_train_end(self, training: Training) -> None:
        if not training.ranks.of_first(training.run.model.exists()):
            _save_latest(training)
        if training.evaluator and training.best is None:
            emit(
                "warning",
                f"Validation gave no finite value for {training.metric or 'a key metric'}, so the last epoch's weights "
                "were kept. Check that the validation cases hold the classes that it scores.",
            )


def _as_best(training: Training, value: object, epoch: int) -> Best | None:
    if training.metric is None or not isinstance(value, int | float):
        return None
    return Best(epoch=epoch, metric=training.metric, value=value, lower_is_better=training.lower_is_better)


def _save_latest(training: Training) -> None:
    with training.evaluating():
        if training.ranks.first:
            keep_weights(training.run, training.network, training.epochs_begun, best=None)


def _score_again(training: Training) -> None:
    """Score `model.pt` on the cases as they are now. If it is lost, the checkpoint's weights take its place."""
    run, ranks = training.run, training.ranks
    is_sound = ranks.of_first(ranks.first and run.model.exists() and not weights.weights_fault(run))
    epoch = ranks.of_first(run.weights_epoch) if is_sound else training.epochs_begun
    with training.evaluating(), _holding(training.network, run.model) if is_sound else nullcontext():
        training.best = _as_best(training, training.score_aside(epoch), epoch)
        if ranks.first and is_sound:
            run.update(best=training.best, rescore=False)
        elif ranks.first:
            weights.set_aside_faulty(run)
            keep_weights(run, training.network, epoch, best=training.best, rescore=False)
    if best := training.best:
        emit("notice", f"The weights of epoch {epoch}, scored again: {best.metric} {best.value:.4f}")
        for examples in training.callbacks.find(Examples):
            examples.write(training, VALIDATION)


@contextmanager
def _holding(network: torch.nn.Module, file: Path) -> Iterator[None]:
    trained = copy.deepcopy(network.state_dict())
    load_weights(file, network, least=1)
    try:
        yield
    finally:
        network.load_state_dict(trained)
