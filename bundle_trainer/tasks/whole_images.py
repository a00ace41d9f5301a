"""What the tasks share whose network gives a few numbers for a whole image."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Generic, TypeVar

from bundle_trainer.bundle import code
from bundle_trainer.data.case import Case
from bundle_trainer.data.labels import LabelSchema
from bundle_trainer.data.names import main_path
from bundle_trainer.errors import InputError
from bundle_trainer.tasks.task import Task
from bundle_trainer.tasks.values import (
    Decoder,
    EnsembleDisagreement,
    Loaded,
    OutputOptions,
    Prediction,
    Scored,
    TruthDifference,
)

if TYPE_CHECKING:
    import torch

    from bundle_trainer.data.legends import Legend
    from bundle_trainer.scores.whole_images import ImageTable
    from bundle_trainer.tasks.comparison import Comparison

Table = TypeVar("Table", bound="ImageTable")
_SAVER = {
    "_target_": "ClassificationSaver",
    "output_dir": code.reference("output_dir"),
    "batch_transform": code.IMAGE_METADATA_OF_BATCH,
    "output_transform": code.PREDICTIONS_OF_ENGINE,
}


@dataclass(frozen=True)
class WholeImageTask(Task):
    known: ClassVar[bool] = True

    def savers(self) -> list[Any]:
        return [_SAVER]

    def fits(self, logits: torch.Tensor, inputs: torch.Tensor) -> bool:
        return logits.ndim <= 2

    def decode(self, logits: torch.Tensor, loaded: Loaded) -> Prediction:
        return self.decided(logits.float().flatten())

    def decided(self, outputs: torch.Tensor) -> Prediction:
        raise NotImplementedError

    def comparison(self, labels: LabelSchema) -> Comparison:
        from bundle_trainer.tasks.comparison import NumberComparison

        return NumberComparison()

    def tally(self, count: int) -> EnsembleDisagreement:
        return _Spread(self)

    def truth_difference(
        self, validated: Any, label: Any, loaded: Loaded, count: int, decode: Decoder
    ) -> TruthDifference | None:
        import numpy as np

        theirs, ours = numbers_of(validated), numbers_of(label)
        return None if len(theirs) == len(ours) and np.allclose(theirs, ours) else "other"


class _Spread:
    """The disagreement is the members' standard deviation, of the probability or measurement in which it is largest."""

    def __init__(self, task: WholeImageTask) -> None:
        self._task = task
        self.disagreement = 0.0

    def vote(self, outputs: torch.Tensor) -> torch.Tensor:
        decided = self._task.decided(outputs.float().flatten())
        return outputs.new_tensor(decided.measured or decided.probabilities)

    def add(self, members: Sequence[torch.Tensor], ensemble: torch.Tensor) -> None:
        import torch

        self.disagreement = float(torch.stack(list(members)).std(0).max())


def numbers_of(label: Any) -> list[float]:
    import torch

    return [float(number) for number in torch.as_tensor(label, dtype=torch.float64).flatten()]


class TableWriter:
    """One row for each image, whose `cells` follow from its prediction."""

    table, first_columns = "predictions.csv", ("case", "image")
    legend: Legend | None = None

    def __init__(self, writing: OutputOptions, cells: Callable[[Prediction], Mapping[str, Any]]) -> None:
        if writing.format:
            raise InputError("--format is for masks, but this model's predictions are a table. Drop it.")
        self._cells = cells

    def files(self, case: Case) -> list[str]:
        return []

    companions = files

    def require_writable(self, cases: Sequence[Case]) -> None:
        """Any case can be a row."""

    def write(self, case: Case, prediction: Prediction, folder: Path) -> dict[str, Any]:
        return {"case": case.name, "image": main_path(case.fields), **self._cells(prediction), **prediction.trust}


def probability_cells(classes: Sequence[str], prediction: Prediction) -> dict[str, float]:
    chances = zip(classes, prediction.probabilities or (), strict=True)
    return {f"probability_{name}": round(chance, 6) for name, chance in chances}


class ImageScorer(Generic[Table]):
    """Subclasses `_add` a row, given the case and a way to its image."""

    def __init__(self, table: Table) -> None:
        self.table = table
        self.units: dict[str, str] = {}
        self.notes: list[str] = []

    def expect(self, cases: Sequence[Case], patients: Mapping[str, str]) -> Sequence[Case]:
        return cases

    def add(self, scored: Scored) -> None:
        import torch

        self._add(scored, lambda: torch.from_numpy(scored.voxels()[:1].astype("float32")))
        if scored.case.group:
            self.table.rows[-1]["group"] = scored.case.group

    def _add(self, scored: Scored, image: Callable[[], torch.Tensor]) -> None:
        raise NotImplementedError

    def trace(self, bundle_value: float) -> list[tuple[str, float | None]]:
        return []

    def _note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)
