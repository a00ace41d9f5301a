"""A number for each image, such as an age, or several such."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar

from bundle_trainer.data.labels import LabelSchema
from bundle_trainer.tasks.values import (
    OutputOptions,
    PostprocessingContext,
    Prediction,
    Result,
    ResultContext,
    Scored,
    Scorer,
    Validated,
    Writer,
)
from bundle_trainer.tasks.whole_images import ImageScorer, TableWriter, WholeImageTask, numbers_of

if TYPE_CHECKING:
    import torch

    from bundle_trainer.data.checks.facts import ImageFacts
    from bundle_trainer.data.checks.likeness import TrainingDistribution
    from bundle_trainer.scores.whole_images import MeasurementTable


@dataclass(frozen=True, kw_only=True, eq=False)
class MeasurementResult(Result):
    measurements: dict[str, float]


@dataclass(frozen=True)
class Measurement(WholeImageTask):
    """The network's outputs are the measurements as they stand."""

    name: ClassVar[str] = "measurement"
    main_metric: ClassVar[str] = "mae"
    class_metric: ClassVar[str] = "mae"
    row_title: ClassVar[str] = "Measurement"
    needs_known_extent: ClassVar[bool] = True

    def main_metric_in(self, means: Collection[str]) -> str:
        return "scaled_mae" if "scaled_mae" in means else "mae"

    @property
    def labels(self) -> LabelSchema:
        return LabelSchema("measurements", overlap=self.overlap)

    def describe(self, classes: Sequence[str]) -> str:
        return f"Measures {', '.join(classes)}."

    def output_format(self) -> dict[str, Any]:
        return {"format": "measurement"}

    def postprocessing(self, context: PostprocessingContext) -> list[Any]:
        return [{"_target_": "EnsureTyped", "keys": "pred"}]

    def decided(self, outputs: torch.Tensor) -> Prediction:
        return Prediction(measured=outputs.tolist())

    def judged(
        self, prediction: Prediction, labels: LabelSchema, known: TrainingDistribution, image: ImageFacts | None
    ) -> Prediction:
        flags = (
            f"Its {column.name} lies far outside the training labels, {column.least:.4g} to {column.most:.4g}."
            for column, value in zip(
                known.profile.columns if known.profile else (), prediction.measured or (), strict=False
            )
            if not column.least - column.deviation <= value <= column.most + column.deviation
        )
        return replace(prediction, flags=(*prediction.flags, *flags))

    def result(self, prediction: Prediction, context: ResultContext) -> Result:
        measurements = dict(zip(context.labels.names, prediction.measured or (), strict=True))
        return MeasurementResult(measurements=measurements, **context.common(prediction))

    def writer(self, writing: OutputOptions) -> Writer:
        def cells(prediction: Prediction) -> dict[str, Any]:
            values = zip(writing.labels.names, prediction.measured or (), strict=True)
            return {f"predicted_{name}": float(f"{value:.7g}") for name, value in values}

        return TableWriter(writing, cells)

    def scorer(self, classes: Sequence[str], total: int, tolerance: float) -> Scorer:
        return _MeasurementScorer(self.score_table(classes, total, by_patient=False))

    def score_table(self, classes: Sequence[str], total: int, by_patient: bool) -> MeasurementTable:
        from bundle_trainer.scores.whole_images import MeasurementTable

        return MeasurementTable(classes, total)

    def add_validated(self, table: Any, name: str, validated: Validated) -> None:
        table.add(name, validated.image, numbers_of(validated.logits), numbers_of(validated.label))


class _MeasurementScorer(ImageScorer["MeasurementTable"]):
    def _add(self, scored: Scored, image: Callable[[], torch.Tensor]) -> None:
        truth = numbers_of(scored.label)
        self.table.add(scored.case.name, image, scored.prediction.measured or (), truth)
        if truth != numbers_of(scored.case.fields["label"]):
            self._note("The bundle's transforms change the labels. The scores are in the units that those give.")
        if len(truth) > 1:
            self._note("Of all measurements together, only the scaled MAE and R² are free of their units.")
