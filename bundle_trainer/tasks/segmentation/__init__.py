"""A class for each voxel, or with `overlap` any number of them. The work on masks is done in `masks`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from bundle_trainer.data.labels import LabelSchema
from bundle_trainer.tasks.task import Task
from bundle_trainer.tasks.values import (
    ChancesOf,
    ConfidenceMeter,
    Decoder,
    EnsembleDisagreement,
    Loaded,
    Maps,
    OutputOptions,
    PostprocessingContext,
    Prediction,
    Result,
    ResultContext,
    Scorer,
    Slabs,
    TruthDifference,
    Validated,
    Writer,
)

if TYPE_CHECKING:
    import torch

    from bundle_trainer.data.checks.facts import ImageFacts
    from bundle_trainer.data.checks.likeness import TrainingDistribution
    from bundle_trainer.data.grid import Scan
    from bundle_trainer.scores.table import ScoreTable
    from bundle_trainer.tasks.comparison import Comparison


@dataclass(frozen=True)
class Segmentation(Task):
    """Unless the classes overlap, the first output is the background."""

    name: ClassVar[str] = "segmentation"
    known: ClassVar[bool] = True
    main_metric: ClassVar[str] = "dice"
    class_metric: ClassVar[str] = "dice"

    @property
    def labels(self) -> LabelSchema:
        return LabelSchema("masks", overlap=self.overlap)

    @property
    def classes_are_values(self) -> bool:
        return not self.overlap

    def default_values(self, count: int) -> tuple[int, ...]:
        return tuple(range(1, count + 1) if self.overlap else range(count))

    def describe(self, classes: Sequence[str]) -> str:
        return f"Segments {', '.join(classes if self.overlap else classes[1:])}."

    def postprocessing(self, context: PostprocessingContext) -> list[Any]:
        from bundle_trainer.tasks.segmentation.postprocessing import mask_steps

        return mask_steps(self, context)

    def fits(self, logits: torch.Tensor, inputs: torch.Tensor) -> bool:
        return logits.ndim == inputs.ndim

    def unflip(self, logits: torch.Tensor, axes: Sequence[int]) -> torch.Tensor:
        return logits.flip(list(axes))

    def decode(self, logits: torch.Tensor, loaded: Loaded) -> Prediction:
        from bundle_trainer.tasks.segmentation.decoding import decode

        return decode(logits, loaded, self.overlap)

    def decode_slabs(self, slabs: Slabs, loaded: Loaded, maps: Maps = None) -> Prediction | None:
        from bundle_trainer.tasks.segmentation.decoding import decode_slabs

        return decode_slabs(slabs, loaded, self.overlap, self.activated, maps)

    def probability_maps(self, logits: torch.Tensor, loaded: Loaded) -> Scan:
        from bundle_trainer.tasks.segmentation.decoding import probability_maps

        return probability_maps(logits, loaded, self.overlap, self.activated)

    def chances(self, logits: torch.Tensor, loaded: Loaded) -> ChancesOf | None:
        from bundle_trainer.tasks.segmentation.chances import chances_of

        return chances_of(logits, loaded, self.overlap, self.activated)

    def tally(self, count: int) -> EnsembleDisagreement:
        from bundle_trainer.tasks.segmentation.trust import MaskDisagreement

        return MaskDisagreement(count, self.overlap, self.activated)

    def meter(self) -> ConfidenceMeter:
        from bundle_trainer.tasks.segmentation.trust import ExpectedDice

        return ExpectedDice(self.overlap, self.activated)

    def judged(
        self, prediction: Prediction, labels: LabelSchema, known: TrainingDistribution, image: ImageFacts | None
    ) -> Prediction:
        from bundle_trainer.tasks.segmentation.trust import judged

        return judged(prediction, labels, known, image)

    def result(self, prediction: Prediction, context: ResultContext) -> Result:
        from bundle_trainer.tasks.segmentation.result import SegmentationResult

        return SegmentationResult.of(prediction, context)

    def comparison(self, labels: LabelSchema) -> Comparison:
        from bundle_trainer.tasks.comparison import MaskComparison

        return MaskComparison()

    def writer(self, writing: OutputOptions) -> Writer:
        from bundle_trainer.tasks.segmentation.writing import MaskWriter

        return MaskWriter(writing)

    def targets(self, given: Any, label: Any) -> Mapping[int, tuple[float, ...]]:
        from bundle_trainer.tasks.segmentation.truths import targets

        return targets(given, label)

    def truth_difference(
        self, validated: Any, label: Any, loaded: Loaded, count: int, decode: Decoder
    ) -> TruthDifference | None:
        from bundle_trainer.tasks.segmentation.truths import truth_difference

        return truth_difference(self, validated, label, loaded, count, decode)

    def decodes_truth(self, validated: Any, label: Any, loaded: Loaded, count: int, decode: Decoder) -> bool:
        from bundle_trainer.tasks.segmentation.truths import decodes_truth

        return decodes_truth(self, validated, label, loaded, count, decode)

    def scorer(self, classes: Sequence[str], total: int, tolerance: float) -> Scorer:
        from bundle_trainer.tasks.segmentation.scoring import MaskScorer

        return MaskScorer(classes, self.overlap, total, tolerance)

    def score_table(self, classes: Sequence[str], total: int, by_patient: bool) -> ScoreTable:
        from bundle_trainer.scores.masks import MaskTable, PatientTable

        return PatientTable(classes, self.overlap) if by_patient else MaskTable(classes, self.overlap, total)

    def add_validated(self, table: Any, name: str, validated: Validated) -> None:
        from bundle_trainer.tasks.segmentation.scoring import add_validated

        add_validated(table, name, validated)
