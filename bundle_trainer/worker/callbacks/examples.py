"""Leave the best validation's scores per case and class, and three pictures, for the report."""

import logging

from ignite.engine import Engine, Events
from monai.engines import SupervisedEvaluator

from bundle_trainer.data.names import main_path, stem
from bundle_trainer.data.slices import patients_by_image
from bundle_trainer.files import write_json
from bundle_trainer.model.validation import Following
from bundle_trainer.plan.model import model_of_run
from bundle_trainer.runs import BEFORE, VALIDATION
from bundle_trainer.scores.table import ScoreTable
from bundle_trainer.worker.loop.training import Training


class Examples:
    """Watches the evaluator of a known task. What it cannot score is left alone, and never fails a run."""

    def __init__(self, training: Training) -> None:
        run, evaluator = training.run, training.evaluator
        split = run.split
        self._cases = {main_path(case.fields): case.name for case in split.val}
        self._patients = {} if training.record.settings.per_slice else patients_by_image(split.val, dimensions=2)
        self._model = model_of_run(run)
        self._table: ScoreTable | None = None
        self._by_patient = False
        self._readable = self._model.task.known and isinstance(evaluator, SupervisedEvaluator)
        if evaluator and self._readable:
            self._following = Following(evaluator)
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
            self._by_patient = bool(self._patients) and task.label_is_mask and batch[0].truth.ndim == 3
            total = len(evaluator.data_loader) * len(files)
            self._table = task.score_table(self._model.classes, total, self._by_patient)
        for file, validated in zip(files, batch, strict=True):
            name = self._patients[file] if self._by_patient else self._cases.get(file) or stem(file)
            task.add_validated(self._table, name, validated)

    def on_baseline_end(self, training: Training) -> None:
        self.write(training, BEFORE)

    def on_validation_end(self, training: Training) -> None:
        if (best := training.best) and training.tally.scores.get(best.metric) == best.value:
            self.write(training, VALIDATION)

    def write(self, training: Training, name: str) -> None:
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
