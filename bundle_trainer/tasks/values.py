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
    from bundle_trainer.data.legends import Legend
    from bundle_trainer.scores.table import ScoreTable
    from bundle_trainer.tasks.segmentation.packed_maps import PackedMaps

# Scores that differ by less are the same but for rounding.
AGREEMENT = 1e-3
BETWEEN_FLAGS = " | "
# The hidden folder in which each case has its part of `objects.csv`.
OBJECT_PARTS = ".bt/objects"
# How validation's label differs from the case's: it is mirrored or turned, or differs in another way.
TruthDifference = Literal["turned", "other"]
# Which probabilities are wanted beside a mask: exact ones, or ones that may be packed into 16 bits.
Maps = Literal["exact", "packed"] | None
# Computes the outputs for one case, in pieces along the first axis after the channels.
Slabs = Callable[[], Iterable["torch.Tensor"]]
# Gives the probability of an output at some voxels of a mask, by their indices along each axis.
ChancesOf = Callable[[int, tuple["np.ndarray", ...]], "np.ndarray"]


def object_part(case: str) -> str:
    return f"{OBJECT_PARTS}/{case}.csv"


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

    `postprocessing` builds the steps that undo this very preprocessing. `rows_first` tells that a picture was loaded
    with its axes swapped. An image that was `given` in memory has the name of a file, but none to read.
    """

    data: dict[str, Any]
    image: torch.Tensor
    source: Any
    files: list[str]
    postprocessing: Callable[[], Sequence[Any]]
    rows_first: bool = False
    given: Scan | None = None


@dataclass(frozen=True)
class Prediction:
    """On the image's own grid: `mask` holds the user's label values, and `outputs` the network's classes.

    `maps` has the probability of each class there, and `chances` looks up some, if that was asked for.
    For a whole image: the one class that is `chosen`, all that are `affirmed` where each reaches its own of the
    `thresholds`, or the `measured` values.
    An ensemble's `disagreement` is 0 where all its members predict the same. `flags` are the reasons for doubt.
    """

    mask: Scan | None = None
    outputs: np.ndarray | None = None
    probabilities: list[float] | None = None
    chosen: int = 0
    affirmed: tuple[int, ...] = ()
    thresholds: tuple[float, ...] = ()
    measured: list[float] | None = None
    maps: Scan | PackedMaps | None = None
    chances: ChancesOf | None = None
    disagreement: float | None = None
    confidence: float | None = None
    flags: tuple[str, ...] = ()

    @property
    def trust(self) -> dict[str, Any]:
        """The last cells of its row in a table."""
        apart = {} if self.disagreement is None else {"disagreement": float(f"{self.disagreement:.4g}")}
        confidence = None if self.confidence is None else round(self.confidence, 4)
        return apart | {"confidence": confidence, "flags": BETWEEN_FLAGS.join(self.flags)}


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
    A prediction that comes from a file was never `loaded`.
    """

    case: Case
    loaded: Loaded | None
    image: Scan
    voxels: Callable[[], np.ndarray]
    prediction: Prediction
    label: Any
    validated: Validated | None = None
    # The voxels that are not known, as the label's file has them.
    ignored: np.ndarray | None = None
    # Where classes overlap: those that each value of the predicted mask stands for.
    painted: LabelTable | None = None
    # Whether the case leaves each output's class undrawn.
    undrawn: Sequence[bool] = ()


Decoder = Callable[["torch.Tensor"], Prediction]


@dataclass(frozen=True)
class OutputOptions:
    """How a model's predictions are to be written.

    `one_class_each` tells that every case of the training had a single class for its label.
    """

    model: str
    labels: LabelSchema
    one_class_each: bool = False
    format: str | None = None
    probabilities: bool = False
    objects: bool = False


class EnsembleDisagreement(Protocol):
    """Measures how far the members of an ensemble differ on one case."""

    def vote(self, outputs: torch.Tensor) -> torch.Tensor:
        """Return as little of one member's outputs, or of a slab of them, as `add` needs."""

    def add(self, members: Sequence[torch.Tensor], ensemble: torch.Tensor) -> None: ...

    @property
    def disagreement(self) -> float: ...


class Writer(Protocol):
    """Gives each case its own files, if any, and a row of the `table`, which starts with `first_columns`.

    `legend` names the values in those files.
    """

    table: str
    legend: Legend | None
    first_columns: tuple[str, str]

    def files(self, case: Case) -> list[str]:
        """Return the names of a case's files, the main one first."""

    def companions(self, case: Case) -> list[str]:
        """Return the names of the files that would describe an earlier prediction, whichever options wrote them."""

    def require_writable(self, cases: Sequence[Case]) -> None:
        """Refuse now what cannot be written later."""

    def write(self, case: Case, prediction: Prediction, folder: Path) -> dict[str, Any]:
        """Write a case's files, and return its row."""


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


@dataclass(frozen=True, kw_only=True, eq=False)
class Result:
    """What `Predictor.predict` gives for one image. Each task adds its own fields, and docs/python.md lists them."""

    confidence: float | None
    flags: list[str]
    disagreement: float | None


@dataclass(frozen=True)
class ResultContext:
    """`in_own_axes` gives an array on the image's grid, channels first, the axes of the array that the user gave.

    `maps` computes the probabilities on that grid, if the prediction lacks them.
    """

    labels: LabelSchema
    fields: Mapping[str, Any]
    flags: list[str]
    in_own_axes: Callable[[np.ndarray], np.ndarray]
    maps: Callable[[], Scan | None]
    one_class_each: bool = False

    def common(self, prediction: Prediction) -> dict[str, Any]:
        flags = [*self.flags, *prediction.flags]
        return {"confidence": prediction.confidence, "flags": flags, "disagreement": prediction.disagreement}


class ConfidenceMeter(Protocol):
    """Hears the outputs for one case, whole or a slab at a time."""

    def add(self, outputs: torch.Tensor) -> None: ...

    @property
    def confidence(self) -> float: ...
