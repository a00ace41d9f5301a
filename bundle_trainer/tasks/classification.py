"""A class for each image."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar

from bundle_trainer.bundle.transforms import Step, as_transform
from bundle_trainer.data.labels import LabelSchema, mapping
from bundle_trainer.errors import InputError
from bundle_trainer.tasks.values import (
    AGREEMENT,
    Decoder,
    Loaded,
    OutputOptions,
    PostprocessingContext,
    Prediction,
    Result,
    ResultContext,
    Scored,
    Scorer,
    TruthDifference,
    Validated,
    Writer,
)
from bundle_trainer.tasks.whole_images import ImageScorer, TableWriter, WholeImageTask, numbers_of, probability_cells

if TYPE_CHECKING:
    import torch

    from bundle_trainer.scores.whole_images import ClassTable
    from bundle_trainer.tasks.comparison import Comparison


@dataclass(frozen=True, kw_only=True, eq=False)
class ClassificationResult(Result):
    classes: tuple[str, ...]
    probabilities: dict[str, float]


@dataclass(frozen=True)
class Classification(WholeImageTask):
    """With `pointed`, a case's label is a mask that points at what to classify, and whose value is the class.

    `threshold` is the probability from which validation takes an output for a yes, if it decides that way.
    """

    name: ClassVar[str] = "classification"
    main_metric: ClassVar[str] = "accuracy"
    class_metric: ClassVar[str] = "f1"

    pointed: bool = False
    threshold: float | None = None

    @property
    def labels(self) -> LabelSchema:
        return LabelSchema(None if self.pointed else "classes", overlap=self.overlap)

    @property
    def classes_are_values(self) -> bool:
        return not self.pointed

    def class_count(self, outputs: int) -> int:
        """A single output tells the second of two classes from the first."""
        return max(outputs, 2)

    def describe(self, classes: Sequence[str]) -> str:
        return f"Distinguishes {', '.join(classes)}."

    def postprocessing(self, context: PostprocessingContext) -> list[Any]:
        steps = [step for step in context.own if not (context.relabels and _maps_prediction(step))]
        nodes = [as_transform(step) for step in steps]
        if self.overlap:
            decides_otherwise = self.threshold is not None and any(step.kind == "AsDiscrete" for step in steps)
            activation = [] if self.activated else [{"_target_": "Activationsd", "keys": "pred", "sigmoid": True}]
            deciding = [*activation, {"_target_": "AsDiscreted", "keys": "pred", "threshold": self._yes_from}]
            return nodes if nodes and not decides_otherwise else deciding
        last = next((step for step in reversed(steps) if step.changes("pred") and step.kind != "EnsureType"), None)
        ends_in_number = not nodes or (last and last.argument("argmax") is True and not last.argument("to_onehot"))
        nodes = nodes or [{"_target_": "AsDiscreted", "keys": "pred", "argmax": True}]
        written = {output: values[0] for output, values in enumerate(context.labels.written_values)}
        changed = {output: value for output, value in written.items() if output != value}
        return [*nodes, mapping("pred", changed)] if changed and ends_in_number else nodes

    def writer(self, writing: OutputOptions) -> Writer:
        def cells(prediction: Prediction) -> dict[str, Any]:
            named = "; ".join(self._predicted(prediction, writing.labels, writing.one_class_each))
            return {"predicted": named, **probability_cells(writing.labels.names, prediction)}

        return TableWriter(writing, cells)

    def result(self, prediction: Prediction, context: ResultContext) -> Result:
        return ClassificationResult(
            classes=self._predicted(prediction, context.labels, context.one_class_each),
            probabilities=dict(zip(context.labels.names, prediction.probabilities or (), strict=True)),
            **context.common(prediction),
        )

    def _predicted(self, prediction: Prediction, labels: LabelSchema, one_class_each: bool) -> tuple[str, ...]:
        """Where classes may overlap, that is every one which reaches the threshold."""
        several = self.overlap and not one_class_each and len(labels.names) > 2
        return tuple(labels.names[each] for each in (prediction.affirmed if several else [prediction.chosen]))

    def comparison(self, labels: LabelSchema) -> Comparison:
        from bundle_trainer.tasks.comparison import ClassComparison

        return ClassComparison(labels, self.threshold or 0.5)

    def targets(self, given: Any, label: Any) -> Mapping[int, tuple[float, ...]]:
        return {given: tuple(numbers_of(label))} if isinstance(given, int) else {}

    def truth_difference(
        self, validated: Any, label: Any, loaded: Loaded, count: int, decode: Decoder
    ) -> TruthDifference | None:
        return (
            None if numbers_of(validated) == numbers_of(label) or _class_of(validated) == _class_of(label) else "other"
        )

    def scorer(self, classes: Sequence[str], total: int, tolerance: float) -> Scorer:
        return _ClassScorer(self.score_table(classes, total, by_patient=False))

    def score_table(self, classes: Sequence[str], total: int, by_patient: bool) -> ClassTable:
        from bundle_trainer.scores.whole_images import ClassTable

        return ClassTable(classes, total)

    def add_validated(self, table: Any, name: str, validated: Validated) -> None:
        decided = self.decided(validated.logits.float().flatten())
        table.add(name, validated.image, decided.probabilities, _class_of(validated.truth), decided.chosen)

    @property
    def _yes_from(self) -> float:
        return 0.5 if self.threshold is None else self.threshold

    def decided(self, outputs: torch.Tensor) -> Prediction:
        if not self.activated:
            outputs = outputs.sigmoid() if self.overlap or len(outputs) == 1 else outputs.softmax(0)
        chances: list[float] = outputs.tolist()
        affirmed = tuple(output for output, chance in enumerate(chances) if chance >= self._yes_from)
        if len(chances) == 1:
            both, chosen = [1 - chances[0], chances[0]], len(affirmed)
            decided = Prediction(probabilities=both, affirmed=(1,) * chosen, thresholds=(self._yes_from,))
            return replace(decided, chosen=chosen, confidence=both[chosen])
        highest = max(chances)
        return Prediction(probabilities=chances, chosen=chances.index(highest), affirmed=affirmed, confidence=highest)


def _maps_prediction(step: Step) -> bool:
    return step.kind == "MapLabelValue" and step.keys == ("pred",)


def _class_of(label: Any) -> int:
    """Return the class in a label that is its number, or has an entry for each class."""
    numbers = numbers_of(label)
    if len(numbers) == 1:
        return round(numbers[0])
    if sum(number > 0.5 for number in numbers) != 1:
        raise InputError("its label has no single class. For any number of them in an image, use --task findings.")
    return numbers.index(max(numbers))


class _ClassScorer(ImageScorer["ClassTable"]):
    def __init__(self, table: ClassTable) -> None:
        super().__init__(table)
        self._validation_hits: list[bool] = []

    def _add(self, scored: Scored, image: Callable[[], torch.Tensor]) -> None:
        truth, prediction = _class_of(scored.label), scored.prediction
        if not 0 <= truth < len(self.table.names):
            raise InputError(f"its class is {truth}, but the model knows {', '.join(self.table.names)}.")
        self.table.add(scored.case.name, image, prediction.probabilities or (), truth, prediction.chosen)
        self.table.threshold = next(iter(prediction.thresholds), None)
        if validated := scored.validated:
            outputs = numbers_of(validated.predicted)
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
