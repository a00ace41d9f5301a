"""What a pass receives and returns, and the one function that applies passes to a config."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any

from bundle_trainer.bundle import Bundle
from bundle_trainer.bundle.config import Config
from bundle_trainer.bundle.discovery import Ids
from bundle_trainer.data.case import Split
from bundle_trainer.data.labels import LabelSchema
from bundle_trainer.data.undrawn import DRAWN, leave_classes_open, lists_drawn
from bundle_trainer.runs.record import Compute
from bundle_trainer.settings import Settings
from bundle_trainer.tasks.spec import BundleSpec

# Ids that the planner adds to every config.
RUN_FOLDER = "bt_run"
DEVICE = "bt_device"


@dataclass(frozen=True)
class Change:
    """Edits to the config, by id, and their reason. A warning is shown on every run, not only in `--dry-run`."""

    reason: str
    edits: Mapping[str, Any] = field(default_factory=dict)
    warning: bool = False


@dataclass(frozen=True)
class Draft:
    """A plan in the making. `config` holds the changes so far; `bundle.config` is as the bundle has it."""

    bundle: Bundle
    spec: BundleSpec
    settings: Settings
    compute: Compute
    split: Split
    folder: Path
    config: Config

    @property
    def ids(self) -> Ids:
        return self.bundle.ids

    @property
    def labels(self) -> LabelSchema:
        return self.spec.labels

    def apply(self, *passes: "Pass") -> list[Change]:
        return rewrite(self.config, (each(self) for each in passes))

    @property
    def validates(self) -> bool:
        return self.ids.evaluator is not None and self.settings.val_split != 0

    @property
    def unknown(self) -> str | None:
        """If the masks leave anything open, how the refusal of that would begin."""
        return unknown_by(self.settings, self.split) if self.labels.are_masks else None

    @property
    def has_undrawn_classes(self) -> bool:
        return self.labels.are_masks and leave_classes_open(self.split.cases, self.settings.undrawn)

    def used(self) -> list[str]:
        """Return every id that the run will build."""
        return self.config.reachable("initialize", self.ids.run, "finalize", *self.ids.engines)

    def statements(self) -> list[str]:
        """Return the id of each statement that the run executes, in order."""
        return [step for id in ("initialize", self.ids.run, "finalize") for step in self.config.steps(id)]

    def components(self) -> list[str]:
        return [id for id in self.used() if self.config.kind(id)]


Pass = Callable[[Draft], Iterable[Change]]


def unknown_by(settings: Settings, split: Split) -> str | None:
    if settings.ignore_label is not None:
        return f"The label {settings.ignore_label} cannot be ignored"
    if undrawn := ",".join(kind for kind in settings.undrawn if kind != "none"):
        return f"--undrawn {undrawn} cannot apply"
    if lists_drawn(split.cases):
        return f"The field `{DRAWN}` cannot apply"
    return "The scans without masks cannot be used (--unlabelled none leaves them out)" if split.unlabelled else None


def warning(reason: str, edits: Mapping[str, Any] | None = None) -> Change:
    return Change(reason, edits or {}, warning=True)


def rewrite(config: Config, passes: Iterable[Iterable[Change]]) -> list[Change]:
    """Apply each change as it comes, so that a pass sees its own edits and those before it. Return them all."""
    changes = []
    for change in chain.from_iterable(passes):
        config.update(change.edits)
        changes.append(change)
    return changes
