"""Keep `models/model.pt` at the best validation, with its scores and pictures, and compare it with the start."""

import copy
import logging
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

import torch
from ignite.engine import Engine, Events
from monai.engines import SupervisedEvaluator

from bundle_trainer.data.names import main_path, stem
from bundle_trainer.data.stacking import patients_by_image
from bundle_trainer.evaluation.validation import EvaluatorOutputs
from bundle_trainer.events import emit
from bundle_trainer.files import write_json
from bundle_trainer.model.making import model_of_run
from bundle_trainer.model.run_weights import keep_weights
from bundle_trainer.model.weights import load_weights, require_finite
from bundle_trainer.runs import BEFORE, VALIDATION, weights
from bundle_trainer.runs.record import Best
from bundle_trainer.scores.table import ScoreTable
from bundle_trainer.training.callbacks.checkpoints import Pace
from bundle_trainer.training.worker.loop import TrainingLoop


class Examples:
    """Watches the evaluator of a known task. What it cannot score is left alone, and never fails a run."""

    def __init__(self, training: TrainingLoop) -> None:
        run, evaluator = training.run, training.evaluator
        split = run.split
        self._cases = {main_path(case.fields): case.name for case in split.val}
        self._patients = {} if training.record.settings.per_slice else patients_by_image(split.val, dimensions=2)
        self._model = model_of_run(run)
        self._table: ScoreTable | None = None
        self._by_patient = False
        self._readable = self._model.task.known and isinstance(evaluator, SupervisedEvaluator)
        if evaluator and self._readable:
            self._following = EvaluatorOutputs(evaluator)
            evaluator.add_event_handler(Events.STARTED, lambda: setattr(self, "_table", None))
            evaluator.add_event_handler(Events.ITERATION_COMPLETED, self._watch)

    def _watch(self, evaluator: Engine) -> None:
        try:
            if self._readable:
                self._add(evaluator)
        except Exception:
            logging.getLogger("bundle_trainer").info("The report will show no single cases.", exc_info=True)
            self._readable = False

    def _add(self, evaluator: Engine) -> None:
        task, files, batch = self._model.task, evaluator.data_loader.current_cases(), self._following.take()
        if self._table is None:
            self._by_patient = bool(self._patients) and task.labels.can_be_stacked and batch[0].truth.ndim == 3
            total = len(evaluator.data_loader) * len(files)
            self._table = task.score_table(self._model.classes, total, self._by_patient)
        for file, validated in zip(files, batch, strict=True):
            name = self._patients[file] if self._by_patient else self._cases.get(file) or stem(file)
            task.add_validated(self._table, name, validated)

    def on_baseline_end(self, training: TrainingLoop) -> None:
        self.write(training, BEFORE)

    def on_validation_end(self, training: TrainingLoop) -> None:
        """A resume repeats an epoch whose file it lacks."""
        best = training.best
        is_best = best and (best.epoch, best.value) == (training.epoch, training.tally.scores.get(best.metric))
        if is_best and training.ranks.of_first(not training.run.scores(VALIDATION)):
            self.write(training, VALIDATION)

    def write(self, training: TrainingLoop, name: str) -> None:
        tables = training.ranks.gather(self._table if self._readable else None)
        if not training.ranks.first or not (table := tables[0]) or None in tables:
            return
        # With fewer batches than ranks, every rank has validated them all.
        is_shared = getattr(getattr(training.evaluator, "data_loader", None), "shared", True)
        for other in filter(None, tables[1:] if is_shared else ()):
            table.absorb(other)
        table = table.finished()
        examples = table.gallery.draw() if name == VALIDATION else []
        content = table.summary(intervals=False) | training.run.scores_mark | {"examples": examples}
        write_json(training.run.folder / name, content)


class BestWeights:
    def __init__(self) -> None:
        self._pace = Pace()

    def on_train_begin(self, training: TrainingLoop) -> None:
        if training.ranks.first:
            weights.recover_weights(training.run)
        training.best = training.ranks.of_first(training.record.best if training.run.model.exists() else None)
        if training.record.rescore:
            _score_again(training)

    def on_validation_end(self, training: TrainingLoop) -> None:
        require_finite(training.network)
        found = _as_best(training, training.tally.scores.get(training.metric or ""), training.epoch)
        best = training.best
        # Of equal scores the later wins. A score that never moves says nothing against the longer training.
        is_tie = best and found and best.value == found.value and best.epoch <= found.epoch
        if found and (best is None or best.is_worse_than(found.value) or is_tie):
            since = (best.since or best.epoch) if best and best.value == found.value else found.epoch
            found = found.model_copy(update={"since": since if since < found.epoch else None})
            training.best, training.improved = found, not found.since
            if training.ranks.first:
                keep_weights(training.run, training.network, found.epoch, best=found)
                training.lap("saving")

    def on_epoch_record(self, training: TrainingLoop) -> None:
        if training.best is None and training.ranks.of_first(training.last or self._pace.due):
            with self._pace.saving():
                _save_latest(training)

    def on_train_end(self, training: TrainingLoop) -> None:
        if not training.ranks.of_first(training.run.model.exists()):
            _save_latest(training)
        if training.evaluator and training.best is None:
            emit(
                "warning",
                f"Validation gave no finite value for {training.metric or 'a key metric'}, so the last epoch's weights "
                "were kept. Check that the validation cases hold the classes that it scores.",
            )


def _as_best(training: TrainingLoop, value: object, epoch: int) -> Best | None:
    if training.metric is None or not isinstance(value, int | float):
        return None
    return Best(epoch=epoch, metric=training.metric, value=value, lower_is_better=training.lower_is_better)


def _save_latest(training: TrainingLoop) -> None:
    with training.evaluating():
        if training.ranks.first:
            keep_weights(training.run, training.network, training.epochs_begun, best=None)


def _score_again(training: TrainingLoop) -> None:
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


class Baseline:
    def on_train_begin(self, training: TrainingLoop) -> None:
        evaluator, metric = training.evaluator, training.metric
        # Only rank 0 has written down what was loaded.
        fresh = training.ranks.of_first(training.run.record.weights.loaded and not training.run.checkpoints)
        if not (evaluator and metric and fresh):
            return
        emit("notice", "Scoring the starting weights.")
        value = training.score_aside()
        if isinstance(value, int | float):
            emit("notice", f"Before training: {metric} {value:.4f}")
            if training.ranks.first:
                training.run.update(before=value)
        training.fire("on_baseline_end")

    def on_train_end(self, training: TrainingLoop) -> None:
        best, before = training.best, training.run.record.before
        if best and before is not None and best.is_worse_than(before):
            emit(
                "warning",
                f"Training made the model worse: {best.metric} was {before:.4f} at the start, and at best "
                f"{best.value:.4f} since. Keep the starting weights, or try a lower --lr or --freeze.",
            )
