"""What passes between a task and those who predict and score with it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Protocol

from bundle_trainer.data.labels import LabelSchema, LabelTable

if TYPE_CHECKING:
    import numpy as np
    import torch

    from bundle_trainer.bundle.transforms import Step
    from bundle_trainer.data.case import Case
    from bundle_trainer.data.grid import Scan
    from bundle_trainer.scores.table import ScoreTable

# Scores that differ by less are the same but for rounding.
AGREEMENT = 1e-3
# How validation's label differs from the case's: it is mirrored or turned, or differs in another way.
TruthDifference = Literal["turned", "other"]
# Builds the postprocessing, for a task that runs it.
Steps = Callable[[], Sequence[Any]]
# Computes the outputs for one case, in pieces along the first axis after the channels.
Slabs = Callable[[], Iterable["torch.Tensor"]]


@dataclass(frozen=True)
class PostprocessingContext:
    """All that decides the postprocessing of an inference config.

    `own` is the bundle's, and `validated` is validation's. With `relabels`, the `labels` overrule what `own` writes.
    Without `invert`, `Invertd` fails.
    """

    own: Sequence[Step]
    validated: Sequence[Step]
    preprocessing: Sequence[Step]
    preprocessing_id: str
    image_key: str
    labels: LabelSchema
    relabels: bool
    invert: bool = True


@dataclass(frozen=True)
class Loaded:
    """A case after the preprocessing. `image` goes to the network, and `source` has the metadata of `files`.

    `rows_first` tells that a picture was loaded with its axes swapped.
    """

    data: dict[str, Any]
    image: torch.Tensor
    source: Any
    files: list[str]
    rows_first: bool = False


@dataclass(frozen=True)
class Prediction:
    """On the image's own grid: `mask` holds the user's label values, and `outputs` the network's classes.

    `maps` has the probability of each class there, if that was asked for. For a whole image: the one class that is
    `chosen`, all that are `affirmed` where each reaches its own of the `thresholds`, or the `measured` values.
    An ensemble's `disagreement` is 0 where all its members predict the same.
    """

    mask: Scan | None = None
    outputs: np.ndarray | None = None
    probabilities: list[float] | None = None
    chosen: int = 0
    affirmed: tuple[int, ...] = ()
    thresholds: tuple[float, ...] = ()
    measured: list[float] | None = None
    maps: Scan | None = None
    disagreement: float | None = None


@dataclass(frozen=True)
class Validated:
    """What the bundle's evaluator made of one case. `predicted` and `truth` have been through its postprocessing.

    `ignored` marks the voxels that no score may count, without an axis for channels. `label` is the truth before
    the postprocessing.
    """

    image: Any
    logits: torch.Tensor
    predicted: Any
    truth: Any
    ignored: torch.Tensor | None = None
    label: Any = None


@dataclass(frozen=True)
class Scored:
    """A case with its prediction, and its label as the loss would get it, but on the image's own grid.

    `image` is that grid. Few cases are shown in a picture, so its `voxels` are read only when they are asked for.
    """

    case: Case
    loaded: Loaded
    image: Scan
    voxels: Callable[[], np.ndarray]
    prediction: Prediction
    label: Any
    validated: Validated | None
    # The voxels of `--ignore-label`, as the label's file has them.
    ignored: np.ndarray | None = None
    # Where classes overlap: those that each value of the predicted mask stands for.
    painted: LabelTable | None = None


Decoder = Callable[["torch.Tensor"], Prediction]


@dataclass(frozen=True)
class OutputOptions:
    """Where and how a model's predictions are to be written.

    `one_class_each` tells that every case of the training had a single class for its label.
    """

    folder: Path
    model: str
    labels: LabelSchema
    one_class_each: bool = False
    format: str | None = None
    probabilities: bool = False
    is_ensemble: bool = False


class EnsembleDisagreement(Protocol):
    """Measures how far the members of an ensemble differ on one case."""

    def vote(self, outputs: torch.Tensor) -> torch.Tensor:
        """Return as little of one member's outputs, or of a slab of them, as `add` needs."""

    def add(self, members: Sequence[torch.Tensor], ensemble: torch.Tensor) -> None: ...

    @property
    def disagreement(self) -> float: ...


class Writer(Protocol):
    def places(self, case: Case) -> list[Path]:
        """Return the files that will hold a case's prediction, the main one first."""

    def begin(self, cases: Sequence[Case], overwrite: bool) -> None:
        """Refuse now what cannot be written later."""

    def write(self, case: Case, prediction: Prediction) -> None: ...


class Scorer(Protocol):
    """Fills `table`. `units` are those of its metrics, and `notes` say what the scores assume."""

    units: dict[str, str]

    @property
    def notes(self) -> list[str]: ...

    @property
    def table(self) -> ScoreTable: ...

    def expect(self, cases: Sequence[Case], patients: Mapping[str, str]) -> Sequence[Case]:
        """Return the next cases in the order in which to add them. `patients` has the patient of each slice."""

    def add(self, scored: Scored) -> None: ...

    def trace(self, bundle_value: float) -> list[tuple[str, float | None]]:
        """Return the main metric after each known difference between the bundle's score and ours, with its name."""
