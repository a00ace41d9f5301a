"""A class for each image."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from bundle_trainer.bundle import code
from bundle_trainer.bundle.transforms import Step, as_transform
from bundle_trainer.data.case import Case
from bundle_trainer.data.names import main_path
from bundle_trainer.errors import InputError
from bundle_trainer.scores.csv_rows import write_row
from bundle_trainer.tasks.masks.postprocessing import mapping
from bundle_trainer.tasks.task import Task
from bundle_trainer.tasks.values import (
    AGREEMENT,
    Decoder,
    Ending,
    Loaded,
    Prediction,
    Scored,
    Scorer,
    Steps,
    TruthDifference,
    Validated,
    Writer,
)

if TYPE_CHECKING:
    import torch

    from bundle_trainer.scores.classes import ClassTable

_TABLE = "predictions.csv"
_SAVER = {
    "_target_": "ClassificationSaver",
    "output_dir": code.reference("output_dir"),
    "batch_transform": code.IMAGE_METADATA_OF_BATCH,
    "output_transform": code.PREDICTIONS_OF_ENGINE,
}


@dataclass(frozen=True)
class Classification(Task):
    """With `pointed`, a case's label is a mask that points at what to classify, and whose value is the class.

    `threshold` is the probability from which validation takes an output for a yes, if it decides that way.
    """

    name: ClassVar[str] = "classification"
    known: ClassVar[bool] = True
    main_metric: ClassVar[str] = "accuracy"
    class_metric: ClassVar[str] = "f1"

    pointed: bool = False
    threshold: float | None = None

    @property
    def label_is_class(self) -> bool:
        return not self.pointed

    @property
    def classes_are_values(self) -> bool:
        return not self.pointed

    def class_count(self, outputs: int) -> int:
        """A single output tells the second of two classes from the first."""
        return max(outputs, 2)

    def describe(self, classes: Sequence[str]) -> str:
        return f"Tells apart {', '.join(classes)}."

    def postprocessing(self, ending: Ending) -> list[Any]:
        steps = [step for step in ending.own if not (ending.relabels and _maps_prediction(step))]
        nodes = [as_transform(step) for step in steps]
        if self.overlap:
            decides_otherwise = self.threshold is not None and any(step.kind == "AsDiscrete" for step in steps)
            activation = [] if self.activated else [{"_target_": "Activationsd", "keys": "pred", "sigmoid": True}]
            deciding = [*activation, {"_target_": "AsDiscreted", "keys": "pred", "threshold": self._yes_from}]
            return nodes if nodes and not decides_otherwise else deciding
        last = next((step for step in reversed(steps) if step.changes("pred") and step.kind != "EnsureType"), None)
        ends_in_number = not nodes or (last and last.argument("argmax") is True and not last.argument("to_onehot"))
        nodes = nodes or [{"_target_": "AsDiscreted", "keys": "pred", "argmax": True}]
        written = {output: ending.restored[value] for output, value in enumerate(ending.values)}
        changed = {output: value for output, value in written.items() if output != value}
        return [*nodes, mapping("pred", changed)] if changed and ends_in_number else nodes

    def savers(self) -> list[Any]:
        return [_SAVER]

    def fits(self, logits: torch.Tensor, inputs: torch.Tensor) -> bool:
        return logits.ndim <= 2

    def decode(self, logits: torch.Tensor, loaded: Loaded, postprocessing: Steps) -> Prediction:
        return self._decided(logits)

    def writer(self, folder: Path, classes: Sequence[str], one_class_each: bool) -> Writer:
        return _TableWriter(folder / _TABLE, classes, several=self.overlap and not one_class_each and len(classes) > 2)

    def targets(self, given: Any, label: Any) -> Mapping[int, tuple[float, ...]]:
        return {given: tuple(_numbers(label))} if isinstance(given, int) else {}

    def truth_difference(
        self, validated: Any, label: Any, loaded: Loaded, count: int, decode: Decoder
    ) -> TruthDifference | None:
        return None if _numbers(validated) == _numbers(label) or _class_of(validated) == _class_of(label) else "other"

    def scorer(self, classes: Sequence[str], total: int, tolerance: float) -> Scorer:
        return _ClassScorer(self.score_table(classes, total, by_patient=False))

    def score_table(self, classes: Sequence[str], total: int, by_patient: bool) -> ClassTable:
        from bundle_trainer.scores.classes import ClassTable

        return ClassTable(classes, total)

    def add_validated(self, table: Any, name: str, validated: Validated) -> None:
        decided = self._decided(validated.logits)
        table.add(name, validated.image, decided.probabilities, _class_of(validated.truth), decided.chosen)

    @property
    def _yes_from(self) -> float:
        return 0.5 if self.threshold is None else self.threshold

    def _decided(self, logits: torch.Tensor) -> Prediction:
        outputs = logits.float().flatten()
        if not self.activated:
            outputs = outputs.sigmoid() if self.overlap or len(outputs) == 1 else outputs.softmax(0)
        chances: list[float] = outputs.tolist()
        affirmed = tuple(output for output, chance in enumerate(chances) if chance >= self._yes_from)
        if len(chances) == 1:
            return Prediction(
                probabilities=[1 - chances[0], chances[0]], chosen=len(affirmed), affirmed=(1,) * len(affirmed)
            )
        return Prediction(probabilities=chances, chosen=chances.index(max(chances)), affirmed=affirmed)


def _maps_prediction(step: Step) -> bool:
    return step.kind == "MapLabelValue" and step.keys == ("pred",)


def _numbers(label: Any) -> list[float]:
    import torch

    return [float(number) for number in torch.as_tensor(label).flatten()]


def _class_of(label: Any) -> int:
    """Return the class in a label that is its number, or has an entry for each class."""
    numbers = _numbers(label)
    if len(numbers) == 1:
        return round(numbers[0])
    if sum(number > 0.5 for number in numbers) != 1:
        raise InputError("`bt` scores only classifiers that choose one of several classes. Use `bt predict`.")
    return numbers.index(max(numbers))


class _TableWriter:
    """One row for each image. With `several`, a row names every class that reaches the threshold."""

    def __init__(self, file: Path, classes: Sequence[str], several: bool) -> None:
        self._file, self._classes, self._several = file, classes, several
        self._begun = False

    def place(self, case: Case) -> Path:
        return self._file

    def write(self, case: Case, prediction: Prediction) -> None:
        chances = dict(zip(self._classes, prediction.probabilities or (), strict=True))
        if self._several:
            predicted = "; ".join(self._classes[each] for each in prediction.affirmed)
        else:
            predicted = self._classes[prediction.chosen]
        with self._file.open("a" if self._begun else "w", encoding="utf-8", newline="") as table:
            if not self._begun:
                write_row(table, ["case", "image", "predicted", *(f"probability_{name}" for name in chances)])
            write_row(table, [case.name, main_path(case.fields), predicted, *(round(p, 6) for p in chances.values())])
        self._begun = True


class _ClassScorer:
    def __init__(self, table: ClassTable) -> None:
        self.table = table
        self.units: dict[str, str] = {}
        self.notes: list[str] = []
        self._validation_hits: list[bool] = []

    def expect(self, cases: Sequence[Case], patients: Mapping[str, str]) -> Sequence[Case]:
        return cases

    def add(self, scored: Scored) -> None:
        import torch

        case, truth = scored.case, _class_of(scored.label)
        if not 0 <= truth < len(self.table.names):
            raise InputError(f"its class is {truth}, but the model knows {', '.join(self.table.names)}.")
        voxels = torch.from_numpy(scored.voxels()[:1].astype("float32"))
        self.table.add(case.name, voxels, scored.prediction.probabilities or (), truth, scored.prediction.chosen)
        if case.group:
            self.table.rows[-1]["group"] = case.group
        if validated := scored.validated:
            outputs = _numbers(validated.predicted)
            predicted = outputs.index(max(outputs)) if len(outputs) > 1 else round(outputs[0])
            self._validation_hits.append(predicted == _class_of(validated.truth))

    def trace(self, bundle_value: float) -> list[tuple[str, float | None]]:
        if not self._validation_hits:
            return []
        accuracy = sum(self._validation_hits) / len(self._validation_hits)
        by_entry = 1 - 2 * (1 - accuracy) / len(self.table.names)
        if abs(by_entry - bundle_value) < AGREEMENT:
            return [("It counts each entry of the one-hot vectors. Counted by case", accuracy)]
        return [("That is another measure. As the share of cases that it has right", accuracy)]
