"""The task that `bt` does not know, and with it all that a known task must answer."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Self

from bundle_trainer.data.labels import LabelSchema, LabelTable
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
class Task:
    """With `overlap`, each output answers yes or no by itself. With `activated`, the outputs are probabilities."""

    name: ClassVar[str] = "unknown"
    known: ClassVar[bool] = False
    # What stands for all cases, and what stands for one class on a model card.
    main_metric: ClassVar[str] = ""
    class_metric: ClassVar[str] = ""
    # The names of its classes, where those are not the network's outputs.
    own_classes: ClassVar[tuple[str, ...]] = ()
    # What the rows of a table of scores are.
    row_title: ClassVar[str] = "Class"
    # Whether a result may depend on the size of the field of view, which must then be one that training has seen.
    needs_known_extent: ClassVar[bool] = False

    overlap: bool = False
    activated: bool = False

    def __str__(self) -> str:
        return f"{self.name}, each class by itself" if self.overlap else self.name

    @property
    def labels(self) -> LabelSchema:
        """What the task says of its labels, before any class has a name."""
        return LabelSchema(overlap=self.overlap)

    @property
    def classes_are_values(self) -> bool:
        """Tell whether each class stands for one label value, so that the data's name for that value is its name."""
        return False

    def main_metric_in(self, means: Collection[str]) -> str:
        """Return the one of these metrics that stands for all cases."""
        return self.main_metric

    def class_count(self, outputs: int) -> int:
        return outputs

    def default_values(self, count: int) -> tuple[int, ...]:
        """Return the label value of each class, where nothing converts the labels."""
        return tuple(range(count))

    def values_in(self, table: LabelTable, defaults: Sequence[int]) -> tuple[int, ...]:
        """Return the label value that stands for each class alone, or for as few others as can be."""
        values: list[int] = []
        for number, default in enumerate(defaults):
            origins = [(len(row), value != default, value) for value, row in table.items() if number in row]
            if origins:
                values.append(min(origins)[-1])
            else:
                values.append(default if default not in {*table, *values} else max(*table, *values, *defaults) + 1)
        return tuple(values)

    def describe(self, classes: Sequence[str]) -> str:
        """Return a sentence on what a model does."""
        return ""

    def output_format(self) -> dict[str, Any]:
        """Return what an export's metadata must say of its outputs for `guess` to find this task again."""
        return {}

    def after_validation(self, scores: Mapping[str, Any] | None) -> Self:
        """Return the task with whatever it takes from the scores of the weights that were kept."""
        return self

    def in_ensemble(self, tasks: Sequence[Self]) -> Self:
        """Return the task for the mean outputs of several models, given that of each."""
        return self

    # Only a known task has the behaviour below.

    def postprocessing(self, context: PostprocessingContext) -> list[Any]:
        """Return the transforms with which stock MONAI ends in the user's label values."""
        raise NotImplementedError

    def savers(self) -> list[Any]:
        """Return the handlers that an inference config of `bt`'s own making needs to write its results."""
        return []

    def fits(self, logits: torch.Tensor, inputs: torch.Tensor) -> bool:
        """Tell whether a batch of outputs has the shape of this task's."""
        raise NotImplementedError

    def unflip(self, logits: torch.Tensor, axes: Sequence[int]) -> torch.Tensor:
        """Return the outputs for a mirrored input as they apply to the input itself."""
        return logits

    def decode(self, logits: torch.Tensor, loaded: Loaded) -> Prediction:
        raise NotImplementedError

    def decode_slabs(self, slabs: Slabs, loaded: Loaded, maps: Maps = None) -> Prediction | None:
        """Return what `decode` would, up to ties and in less memory. If it cannot, return None and compute no slab."""
        return None

    def probability_maps(self, logits: torch.Tensor, loaded: Loaded) -> Scan | None:
        """Return the probability of each class on the image's own grid, if the outputs are maps."""
        return None

    def chances(self, logits: torch.Tensor, loaded: Loaded) -> ChancesOf | None:
        """Return a way to read those at a few voxels, which costs nothing until it is used."""
        return None

    def tally(self, count: int) -> EnsembleDisagreement:
        """Return a new one, for a model of `count` classes."""
        raise NotImplementedError

    def meter(self) -> ConfidenceMeter | None:
        """Return a new one, unless a prediction has its confidence by itself."""
        return None

    def judged(
        self, prediction: Prediction, labels: LabelSchema, known: TrainingDistribution, image: ImageFacts | None
    ) -> Prediction:
        """Return it with a flag, and less confidence, for each way in which it is unlike the training labels."""
        return prediction

    def result(self, prediction: Prediction, context: ResultContext) -> Result:
        raise NotImplementedError

    def comparison(self, labels: LabelSchema) -> Comparison:
        """Return the way to compare what stock MONAI has written with `bt`'s own predictions."""
        raise NotImplementedError

    def writer(self, writing: OutputOptions) -> Writer:
        raise NotImplementedError

    def targets(self, given: Any, label: Any) -> Mapping[int, tuple[float, ...]]:
        """Return what the loss gets for each value of a label: `label` is `given` after the bundle's transforms."""
        raise NotImplementedError

    def truth_difference(
        self, validated: Any, label: Any, loaded: Loaded, count: int, decode: Decoder
    ) -> TruthDifference | None:
        """Tell how validation's label for a case differs from the one that `bt evaluate` scores against."""
        raise NotImplementedError

    def decodes_truth(self, validated: Any, label: Any, loaded: Loaded, count: int, decode: Decoder) -> bool:
        """Tell whether outputs that equal validation's label end in a prediction of it, or of the case's `label`."""
        return True

    def scorer(self, classes: Sequence[str], total: int, tolerance: float) -> Scorer:
        raise NotImplementedError

    def score_table(self, classes: Sequence[str], total: int, by_patient: bool) -> ScoreTable:
        """Return an empty table for `add_validated`."""
        raise NotImplementedError

    def add_validated(self, table: Any, name: str, validated: Validated) -> None:
        """Score a case as the bundle's evaluator has it, under its own name or its patient's."""
        raise NotImplementedError
