"""Turn a bundle, cases and settings into a plan, running none of the bundle's code."""

from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

from bundle_trainer.bundle import Bundle
from bundle_trainer.data.case import Split
from bundle_trainer.model import Model
from bundle_trainer.rewriting import (
    PASSES,
    statements,
)
from bundle_trainer.rewriting.adapt import adapt
from bundle_trainer.rewriting.draft import Change, Draft
from bundle_trainer.runs.record import Adaptation, Compute, Record, Weights, versions
from bundle_trainer.settings import Settings
from bundle_trainer.tasks import Task
from bundle_trainer.tasks.spec import spec_of


@dataclass(frozen=True)
class Plan:
    """All that a run folder will hold before training, and the reason for each change to the bundle's config."""

    bundle: Bundle
    record: Record
    split: Split
    config: dict[str, Any]
    changes: tuple[Change, ...]
    # The user's callbacks or their classes, and the names of those that only the bundle's code can tell about.
    callbacks: tuple[Any, ...] = ()
    unread_callbacks: tuple[str, ...] = ()
    # None where only the config is planned anew, for a resume.
    model: Model | None = None

    @property
    def warnings(self) -> list[str]:
        return [change.reason for change in self.changes if change.warning]


def _seed_of(bundle: Bundle, settings: Settings) -> int:
    return statements.bundle_seed(bundle.config, bundle.ids.run) if settings.seed is None else settings.seed


def make_plan(
    bundle: Bundle,
    task: Task,
    split: Split,
    settings: Settings,
    compute: Compute,
    folder: Path,
    adaptation: Adaptation | None = None,
) -> Plan:
    """Apply each pass in turn. A pass sees the edits of those before it."""
    bundle, changes = adapt(bundle, adaptation)
    draft = Draft(bundle, spec_of(bundle, task), settings, compute, split, folder, bundle.config.copy())
    changes += draft.apply(*PASSES)
    epochs = draft.config.value(bundle.ids.epochs) if bundle.ids.epochs else None
    record = Record(
        folder=folder,
        bundle=bundle.root,
        created=datetime.now().astimezone().isoformat(timespec="seconds"),
        epochs=epochs if isinstance(epochs, int) else None,
        world_size=compute.world_size,
        weights=Weights(source=bundle.start_weights(settings)),
        adaptation=adaptation,
        seed=_seed_of(bundle, settings),
        compute=compute,
        working_dir=Path.cwd(),
        ids=bundle.ids,
        settings=settings,
        versions=versions(),
    )
    return Plan(bundle, record, split, draft.config.content, tuple(changes))
