"""Any number of findings in an image, each present or absent by itself."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import median
from typing import TYPE_CHECKING, Any, ClassVar, Self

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
from bundle_trainer.tasks.whole_images import ImageScorer, TableWriter, WholeImageTask, numbers_of, probability_cells

if TYPE_CHECKING:
    import torch

    from bundle_trainer.scores.whole_images import FindingTable

_UNCHOSEN = 0.5


@dataclass(frozen=True, kw_only=True, eq=False)
class FindingsResult(Result):
    findings: dict[str, bool]
    probabilities: dict[str, float]


@dataclass(frozen=True)
class MultiLabel(WholeImageTask):
    """`thresholds` has the probability from which each finding counts as present, once validation has chosen it."""

    name: ClassVar[str] = "findings"
    main_metric: ClassVar[str] = "auc"
    class_metric: ClassVar[str] = "auc"
    row_title: ClassVar[str] = "Finding"

    overlap: bool = True
    thresholds: Sequence[float] = ()

    def __str__(self) -> str:
        return self.name

    @property
    def labels(self) -> LabelSchema:
        return LabelSchema("findings", overlap=self.overlap)

    def describe(self, classes: Sequence[str]) -> str:
        levels = ", ".join(f"{threshold:.4g}" for threshold in self.thresholds)
        return f"Gives the probability of {', '.join(classes)}." + (f" Thresholds: {levels}." if levels else "")

    def output_format(self) -> dict[str, Any]:
        return {"format": "findings", "thresholds": list(self.thresholds)}

    def after_validation(self, scores: Mapping[str, Any] | None) -> Self:
        return replace(self, thresholds=tuple((scores or {}).get("thresholds", {}).values()))

    def in_ensemble(self, tasks: Sequence[Self]) -> Self:
        return replace(self, thresholds=tuple(map(median, zip(*(task.thresholds for task in tasks), strict=False))))

    def postprocessing(self, context: PostprocessingContext) -> list[Any]:
        return [{"_target_": "Activationsd", "keys": "pred", "sigmoid": not self.activated}]

    def decided(self, outputs: torch.Tensor) -> Prediction:
        chances: list[float] = (outputs.double() if self.activated else outputs.double().sigmoid()).tolist()
        thresholds = tuple(self.thresholds) if len(self.thresholds) == len(chances) else (_UNCHOSEN,) * len(chances)
        affirmed = tuple(output for output, chance in enumerate(chances) if chance >= thresholds[output])
        margins = (
            (own - level) / (1 - level) if own > level else 1 - own / level if level else 0
            for own, level in zip(chances, thresholds, strict=True)
        )
        least = (1 + min(margins)) / 2
        return Prediction(probabilities=chances, affirmed=affirmed, thresholds=thresholds, confidence=least)

    def result(self, prediction: Prediction, context: ResultContext) -> Result:
        names = context.labels.names
        return FindingsResult(
            findings={name: output in prediction.affirmed for output, name in enumerate(names)},
            probabilities=dict(zip(names, prediction.probabilities or (), strict=True)),
            **context.common(prediction),
        )

    def writer(self, writing: OutputOptions) -> Writer:
        def cells(prediction: Prediction) -> dict[str, Any]:
            named = "; ".join(writing.labels.names[each] for each in prediction.affirmed)
            return {"predicted": named, **probability_cells(writing.labels.names, prediction)}

        return TableWriter(writing, cells)

    def scorer(self, classes: Sequence[str], total: int, tolerance: float) -> Scorer:
        scorer = _FindingScorer(self.score_table(classes, total, by_patient=False))
        scorer.notes.append(
            "Sensitivity and specificity are at thresholds chosen on the validation cases, and are optimistic on those."
            if self.thresholds
            else f"No validation has chosen thresholds, so sensitivity and specificity are at {_UNCHOSEN}."
        )
        return scorer

    def score_table(self, classes: Sequence[str], total: int, by_patient: bool) -> FindingTable:
        from bundle_trainer.scores.whole_images import FindingTable

        return FindingTable(classes, total)

    def add_validated(self, table: Any, name: str, validated: Validated) -> None:
        chances = self.decided(validated.logits.flatten()).probabilities
        table.add(name, validated.image, chances, numbers_of(validated.label))


class _FindingScorer(ImageScorer["FindingTable"]):
    def _add(self, scored: Scored, image: Callable[[], torch.Tensor]) -> None:
        prediction, truth = scored.prediction, numbers_of(scored.label)
        self.table.add(scored.case.name, image, prediction.probabilities or (), truth, prediction.thresholds)
