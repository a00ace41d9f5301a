"""A number for each object. The network finds cores and rims, and the bundle's own script tells the objects apart."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar

from bundle_trainer.bundle import head
from bundle_trainer.data.labels import NUMBERED, LabelSchema
from bundle_trainer.errors import InputError
from bundle_trainer.tasks.segmentation import Segmentation
from bundle_trainer.tasks.values import (
    ChancesOf,
    ConfidenceMeter,
    Decoder,
    EnsembleDisagreement,
    Loaded,
    OutputOptions,
    PostprocessingContext,
    Prediction,
    Result,
    ResultContext,
    Scorer,
    TruthDifference,
    Writer,
)

if TYPE_CHECKING:
    import torch

    from bundle_trainer.data.checks.facts import ImageFacts
    from bundle_trainer.data.checks.likeness import TrainingDistribution
    from bundle_trainer.data.grid import Scan
    from bundle_trainer.scores.table import ScoreTable
    from bundle_trainer.tasks.comparison import Comparison

OUTPUTS = ("background", "core", "rim")
SEPARATING = "scripts.instances.SeparateObjectsd"


@dataclass(frozen=True)
class Instances(Segmentation):
    """To all else it has one class beside the background, whatever the network's outputs."""

    name: ClassVar[str] = "instances"
    main_metric: ClassVar[str] = "object_f1"
    class_metric: ClassVar[str] = "object_f1"
    own_classes: ClassVar[tuple[str, ...]] = NUMBERED.names

    @property
    def labels(self) -> LabelSchema:
        return LabelSchema("masks", numbered=True)

    @property
    def classes_are_values(self) -> bool:
        return False

    def class_count(self, outputs: int) -> int:
        return len(self.own_classes)

    def describe(self, classes: Sequence[str]) -> str:
        return "Finds objects, and gives each a number of its own."

    def output_format(self) -> dict[str, Any]:
        return {"num_channels": len(OUTPUTS), "channel_def": head.channel_def(OUTPUTS)}

    def postprocessing(self, context: PostprocessingContext) -> list[Any]:
        steps = [step.node for step in context.own]
        if not any(isinstance(step, dict) and step.get("_target_") == SEPARATING for step in steps):
            raise InputError(f"The postprocessing of the inference config lacks {SEPARATING}. Restore it.")
        return steps

    def decode(self, logits: torch.Tensor, loaded: Loaded) -> Prediction:
        from bundle_trainer.tasks.instances.objects import noting_dropped, with_chances

        flags: list[str] = []
        prediction = super().decode(logits, noting_dropped(loaded, flags))
        return with_chances(replace(prediction, flags=(*flags, *prediction.flags)), self.chances(logits, loaded))

    def probability_maps(self, logits: torch.Tensor, loaded: Loaded) -> Scan:
        from bundle_trainer.tasks.instances.objects import of_foreground

        return super().probability_maps(of_foreground(logits), loaded)

    def chances(self, logits: torch.Tensor, loaded: Loaded) -> ChancesOf | None:
        from bundle_trainer.tasks.instances.objects import of_foreground

        return super().chances(of_foreground(logits), loaded)

    def tally(self, count: int) -> EnsembleDisagreement:
        return super().tally(len(OUTPUTS))

    def meter(self) -> ConfidenceMeter:
        from bundle_trainer.tasks.instances.objects import ExpectedForeground

        return ExpectedForeground(overlap=False, activated=False)

    def judged(
        self, prediction: Prediction, labels: LabelSchema, known: TrainingDistribution, image: ImageFacts | None
    ) -> Prediction:
        from bundle_trainer.tasks.instances.objects import as_one_class

        judged = super().judged(as_one_class(prediction), labels, known, image)
        return replace(prediction, confidence=judged.confidence, flags=judged.flags)

    def result(self, prediction: Prediction, context: ResultContext) -> Result:
        from bundle_trainer.tasks.instances.objects import result_of

        return result_of(prediction, context)

    def comparison(self, labels: LabelSchema) -> Comparison:
        from bundle_trainer.tasks.instances.scoring import InstanceComparison

        return InstanceComparison()

    def writer(self, writing: OutputOptions) -> Writer:
        from bundle_trainer.tasks.instances.objects import InstanceWriter

        return InstanceWriter(writing)

    def targets(self, given: Any, label: Any) -> Mapping[int, tuple[float, ...]]:
        return {}

    def truth_difference(
        self, validated: Any, label: Any, loaded: Loaded, count: int, decode: Decoder
    ) -> TruthDifference | None:
        from bundle_trainer.tasks.instances.scoring import as_cores

        return super().truth_difference(validated.clamp(max=1), label.clip(max=1), loaded, count, as_cores(decode))

    def decodes_truth(self, validated: Any, label: Any, loaded: Loaded, count: int, decode: Decoder) -> bool:
        from bundle_trainer.tasks.instances.scoring import as_cores

        label = None if label is None else label.clip(max=1)
        return super().decodes_truth(validated.clamp(max=1), label, loaded, count, as_cores(decode))

    def scorer(self, classes: Sequence[str], total: int, tolerance: float) -> Scorer:
        from bundle_trainer.tasks.instances.scoring import InstanceScorer

        return InstanceScorer(classes, total, tolerance)

    def score_table(self, classes: Sequence[str], total: int, by_patient: bool) -> ScoreTable:
        from bundle_trainer.tasks.instances.table import InstanceTable

        return InstanceTable(classes, self.overlap, total)
