"""Keep `models/model.pt` at the best validation so far, or at the latest epoch where there is no score."""

from pathlib import Path

from bundle_trainer.files import durable_rename
from bundle_trainer.model.weights import require_finite, save_weights
from bundle_trainer.runs.events import emit
from bundle_trainer.runs.record import Best
from bundle_trainer.worker.callbacks.pace import Pace
from bundle_trainer.worker.loop.training import Training


class BestWeights:
    """Writes new weights aside, records them in `run.json`, and only then renames them.

    Wherever a crash falls, the next start can make the file and the record agree.
    """

    def __init__(self) -> None:
        self._pace = Pace()

    def on_train_begin(self, training: Training) -> None:
        training.best = training.record.best
        if training.ranks.first:
            if training.best and (aside := _aside(training, training.best)).exists():
                durable_rename(aside, training.run.model)
            folder = training.run.model.parent
            for leftover in (*folder.glob(".best-*.pt"), *folder.glob(".*.partial")):
                leftover.unlink()
            if not training.run.model.exists():
                training.best = None
        training.best = training.ranks.of_first(training.best)

    def on_validation_end(self, training: Training) -> None:
        require_finite(training.network)
        value = training.tally.scores.get(training.metric or "")
        if training.metric is None or not isinstance(value, int | float):
            return
        if training.best is None or training.best.is_worse_than(value):
            epoch, lower = training.trainer.state.epoch, training.lower_is_better
            training.best = Best(epoch=epoch, metric=training.metric, value=value, lower_is_better=lower)
            training.improved = True
            if training.ranks.first:
                save_weights(training.network, aside := _aside(training, training.best))
                training.run.update(best=training.best)
                durable_rename(aside, training.run.model)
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


def _save_latest(training: Training) -> None:
    with training.evaluating():
        if training.ranks.first:
            save_weights(training.network, training.run.model)


def _aside(training: Training, best: Best) -> Path:
    return training.run.model.with_name(f".best-{best.epoch}-{best.value!r}.pt")
