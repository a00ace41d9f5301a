"""Leave the best validation's scores per case and class, and three pictures, for the report."""

import logging
from typing import Any

import torch
from ignite.engine import Engine, Events
from monai.engines import SupervisedEvaluator
from monai.engines.utils import IterationEvents

from bundle_trainer.bundle import Bundle
from bundle_trainer.bundle.config import Config
from bundle_trainer.data.names import main_path, stem
from bundle_trainer.data.slices import patients_by_image
from bundle_trainer.files import write_json
from bundle_trainer.plan.classes import class_names
from bundle_trainer.runs import BEFORE, VALIDATION
from bundle_trainer.runtime.training import Training
from bundle_trainer.scores.patients import PatientSheet
from bundle_trainer.scores.sheet import Sheet
from bundle_trainer.scores.summary import summarise
from bundle_trainer.tasks.guess import decide_task

_KEYS = ("image", "pred", "label")


class Examples:
    """Watches an evaluator that gives masks or classes. Whatever else it gives is left alone, and never fails a run."""

    def __init__(self, training: Training) -> None:
        run, config = training.run, Config(training.run.read("config.json"))
        split = run.split
        self._cases = {main_path(case.fields): case.name for case in split.val}
        self._patients = {} if training.record.settings.per_slice else patients_by_image(split.val, dimensions=2)
        record, metadata = training.record, run.read("metadata.json")
        task = decide_task(Bundle(record.bundle, metadata, (), None, config, record.ids, ()), record.settings.task)
        self._overlap = task.overlap
        self._names = lambda count: class_names(record, metadata, task, split, config, count)
        self._sheet: Sheet | None = None
        self._logits: Any = None
        self._readable = isinstance(evaluator := training.evaluator, SupervisedEvaluator)
        if evaluator and self._readable:
            evaluator.add_event_handler(Events.STARTED, lambda: setattr(self, "_sheet", None))
            evaluator.add_event_handler(IterationEvents.FORWARD_COMPLETED, self._note_logits)
            evaluator.add_event_handler(Events.ITERATION_COMPLETED, self._watch)

    def _note_logits(self, evaluator: Engine) -> None:
        logits = evaluator.state.output.get("pred")
        self._count = logits.shape[1] if isinstance(logits, torch.Tensor) and logits.ndim > 1 else 0
        self._logits = logits if self._count > 1 and logits.ndim == 2 else None

    def _watch(self, evaluator: Engine) -> None:
        try:
            if self._readable:
                self._add(evaluator)
        except Exception:
            logging.getLogger("bundle_trainer").info("The report will show no single cases.", exc_info=True)
            self._readable = False

    def _add(self, evaluator: Engine) -> None:
        files = evaluator.data_loader.current_cases()
        chances = None if self._logits is None else _plain(self._logits).float().softmax(1).tolist()
        items = evaluator.state.output
        if isinstance(items, dict):  # The evaluator does not take its batches apart.
            items = [
                dict(zip(_KEYS, each, strict=True)) for each in zip(*(_plain(items[key]) for key in _KEYS), strict=True)
            ]
        first = self._sheet is None
        if self._sheet is None:
            names, total = self._names(self._count), len(evaluator.data_loader) * len(files)
            are_slices = self._patients and not chances and items[0]["label"].ndim == 3
            self._sheet = PatientSheet(names, self._overlap) if are_slices else Sheet(names, self._overlap, total)
        for place, (file, item) in enumerate(zip(files, items, strict=True)):
            name = self._cases.get(file) or stem(file)
            image, predicted, truth = (_plain(item[key]) for key in _KEYS)
            if chances:
                self._sheet.add_class(name, image, chances[place], int(truth.argmax() if truth.numel() > 1 else truth))
                continue
            if first and any(bool((mask % 1).any()) for mask in (predicted.float(), truth.float())):
                raise ValueError("The evaluator's outputs are not masks.")
            if isinstance(self._sheet, PatientSheet):
                self._sheet.add_slice(self._patients[file], image, predicted, truth)
                continue
            affine = getattr(item["image"], "affine", None)
            self._sheet.add_mask(name, image, predicted, truth, None if affine is None else affine.cpu().numpy())

    def on_baseline_end(self, training: Training) -> None:
        self._write(training, BEFORE)

    def on_validation_end(self, training: Training) -> None:
        if (best := training.best) and training.tally.scores.get(best.metric) == best.value:
            self._write(training, VALIDATION)

    def _write(self, training: Training, name: str) -> None:
        sheets = training.ranks.gather(self._sheet if self._readable else None)
        if not training.ranks.first or not (sheet := sheets[0]) or None in sheets:
            return
        # With fewer batches than ranks, every rank has validated them all.
        for other in filter(None, sheets[1:] if getattr(training.evaluator.data_loader, "shared", True) else ()):  # type: ignore[union-attr]
            sheet.absorb(other)
        sheet = sheet.pooled() if isinstance(sheet, PatientSheet) else sheet
        examples = sheet.gallery.draw() if name == VALIDATION else []
        content = summarise(sheet, intervals=False) | {
            "epoch": training.best and training.best.epoch,
            "examples": examples,
        }
        write_json(training.run.folder / name, content)


def _plain(value: Any) -> torch.Tensor:
    return torch.as_tensor(value).detach().as_subclass(torch.Tensor)
