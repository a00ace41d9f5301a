"""The content of `run.json`."""

import platform
from importlib import metadata
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict

from bundle_trainer import __version__
from bundle_trainer.bundle.discovery import Ids
from bundle_trainer.data.labels import LabelSchema
from bundle_trainer.errors import InputError
from bundle_trainer.settings import Settings

FORMAT = 2
# The folder in which a run keeps a bundle that was planned for it.
OWN_BUNDLE = "auto"
# The file of such a bundle that lists the planner's choices.
PLAN = "docs/plan.json"
_OF_SCHEMA = ("names", "values", "overlap", "regions", "painted_in_order")
Status = Literal["planned", "running", "finished", "interrupted", "failed"]


class _Frozen(BaseModel):
    model_config = ConfigDict(frozen=True)


class Compute(_Frozen):
    """Where a run trains: `procs` processes on each of `nodes` machines."""

    device: Literal["cpu", "cuda", "mps"] = "cpu"
    gpus: tuple[int, ...] = ()
    procs: int = 1
    nodes: int = 1

    @property
    def world_size(self) -> int:
        return self.procs * self.nodes

    def __str__(self) -> str:
        if self.device == "cuda":
            local = f"GPU{'s' * (len(self.gpus) > 1)} {','.join(map(str, self.gpus))}"
        else:
            local = f"the {self.device.upper()}" if self.procs == 1 else f"{self.procs} CPU processes"
        return local if self.nodes == 1 else f"{local} on each of {self.nodes} nodes"


class Best(_Frozen):
    """The validation that chose `models/model.pt`."""

    epoch: int
    metric: str
    value: float
    lower_is_better: bool = False
    # The first epoch with this value, if that is an earlier one. `--patience` counts from there.
    since: int | None = None

    def is_worse_than(self, value: float) -> bool:
        return value < self.value if self.lower_is_better else value > self.value


class WeightsChecksum(_Frozen):
    """What `models/model.pt` must be. `sha256` is the file's. `tensors` identifies the same weights in any file."""

    epoch: int
    sha256: str
    tensors: str | None = None


class Weights(_Frozen):
    """The weights that training started from. `source` is None for a start from scratch."""

    source: Path | None = None
    loaded: int = 0
    total: int = 0
    # The bundle's own code loaded them. `source` is then None if they came from no file of torch's.
    by_bundle: bool = False


class ObservedOptimiser(_Frozen):
    """`rates` are those of its groups before any schedule. Muon gives kernels `kernel_factor` times as much."""

    name: str
    rates: tuple[float, ...]
    arguments: dict[str, float | tuple[float, ...]] = {}
    kernel_factor: float | None = None


class Observed(_Frozen):
    """What training has shown, and no config tells for certain.

    `batch` is the most inputs that one process took in a step, and `size` is that of each, if it was always the same.
    """

    network: str
    parameters: int
    steps: int
    batch: int | None = None
    size: tuple[int, ...] | None = None
    mixed_precision: bool = False
    # Each type and each place that training has used, since a resume may change them.
    precisions: tuple[str, ...] = ()
    computes: tuple[str, ...] = ()
    optimisers: tuple[ObservedOptimiser, ...] = ()


class Adaptation(_Frozen):
    """What `--classes` and `--channels` came to. What is empty stays as the bundle has it.

    `before` names the bundle's own outputs. The fields beside it and `channels` store `labels`, the new classes.
    """

    names: tuple[str, ...] = ()
    values: tuple[int, ...] = ()
    before: tuple[str, ...] = ()
    masks: bool = True
    overlap: bool = False
    channels: int | None = None
    regions: tuple[tuple[int, ...], ...] = ()
    painted_in_order: bool = False

    @classmethod
    def to(cls, labels: LabelSchema, before: tuple[str, ...] = (), channels: int | None = None) -> "Adaptation":
        shared = {name: getattr(labels, name) for name in _OF_SCHEMA}
        return cls(**shared, masks=labels.are_masks, before=before, channels=channels)

    @property
    def labels(self) -> LabelSchema:
        return LabelSchema("masks" if self.masks else "classes", **{name: getattr(self, name) for name in _OF_SCHEMA})

    @property
    def reshapes(self) -> bool:
        """Tell whether more than names change."""
        return bool(self.channels) or self.values != tuple(range(len(self.before)))


class Record(_Frozen):
    """What a run is, and how far it has come."""

    format: int = FORMAT
    status: Status = "planned"
    folder: Path
    bundle: Path
    # The bundle lies within the run, and moves with it.
    has_own_bundle: bool = False
    created: str
    epochs: int | None = None
    epochs_done: int = 0
    world_size: int = 1
    best: Best | None = None
    kept: WeightsChecksum | None = None
    # Counts each change of `models/model.pt` or of the run's files. Scores of another revision are outdated.
    revision: int = 0
    # `best` is unknown until the worker has scored the weights again.
    rescore: bool = False
    # A resume has changed this record, and has yet to make the config and the stored model follow.
    replanning: bool = False
    # A resume has accepted changed files.
    forced: bool = False
    # A checkpoint has been written.
    checkpointed: bool = False
    weights: Weights = Weights()
    # The starting weights' value of the metric that `best` names.
    before: float | None = None
    adaptation: Adaptation | None = None
    # A run of format 1 has no `model.json` until it is resumed.
    stores_model: bool = True
    # Why the run ended before its last epoch, and why it failed.
    stopped_by: str | None = None
    error: str | None = None
    # The stored name of `extension_count`.
    leg: int = 0
    # Where the time went, by activity.
    seconds: dict[str, float] = {}
    observed: Observed | None = None
    mlflow_run: str | None = None
    seed: int
    compute: Compute
    # Relative paths in the bundle's config start here.
    working_dir: Path
    ids: Ids
    settings: Settings
    versions: dict[str, str | None]

    @property
    def extension_count(self) -> int:
        """How often the run has been extended. Each extension gets a new time limit and new patience."""
        return self.leg

    @property
    def directory(self) -> Path:
        """Where the bundle runs: in `working_dir`, for as long as that exists."""
        return self.working_dir if self.working_dir.is_dir() else Path.cwd()

    @property
    def missed_min_metric(self) -> str | None:
        """Say how a finished run misses `--min-metric`, if it does."""
        best, least = self.best, self.settings.min_metric
        if least is None or self.status != "finished":
            return None
        if best is None:
            return f"Validation gave no score to compare with --min-metric {least:g}."
        if best.is_worse_than(least):
            return f"The best {best.metric}, {best.value:.4f}, misses --min-metric {least:g}."
        return None

    def require_bundle(self) -> None:
        if not self.bundle.is_dir():
            raise InputError(f"The run's bundle, {self.bundle}, is gone. Put it back, or link to it from there.")


def versions() -> dict[str, str | None]:
    """Return the versions that decide a result, without importing the libraries."""
    found: dict[str, str | None] = {"bundle_trainer": __version__, "python": platform.python_version()}
    for name in ("monai", "torch", "pytorch-ignite", "numpy", "nibabel"):
        found[name] = installed_version(name)
    return found


def installed_version(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except (metadata.PackageNotFoundError, ValueError):
        return None
