"""Turn a bundle, cases and settings into a plan, running none of the bundle's code."""

from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

from bundle_trainer.bundle import Bundle
from bundle_trainer.data.case import Split
from bundle_trainer.plan import (
    boundary,
    cases,
    columns,
    ignoring,
    needs,
    overrides,
    paths,
    patient_scores,
    ranks,
    references,
    repairs,
    speed,
    statements,
    updates,
)
from bundle_trainer.plan.adapt import adapt
from bundle_trainer.plan.draft import Change, Draft, Pass
from bundle_trainer.runs.model import Model
from bundle_trainer.runs.record import Adaptation, Compute, Record, Weights, versions
from bundle_trainer.settings import Settings
from bundle_trainer.tasks import Task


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


PASSES: tuple[Pass, ...] = (
    paths.anchor_inputs,
    cases.inject_cases,
    repairs.repair_loading,
    ignoring.leave_out_ignored,
    overrides.set_epochs,
    overrides.set_batch_size,
    overrides.set_lr,
    overrides.forgo_pretraining,
    patient_scores.score_patients,
    columns.fit_columns,
    boundary.add_boundary_loss,
    updates.set_updates,
    paths.redirect_outputs,
    ranks.set_device,
    ranks.distribute,
    ranks.check_precision,
    speed.defer_caches,
    statements.add_steps,
    repairs.pad_small_images,
    references.check_references,
    overrides.check_effect,
    needs.check_packages,
    needs.check_weights,
)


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
    bundle, changes = adapt(bundle, task, adaptation)
    draft = Draft(bundle, task, settings, compute, split, folder, bundle.config.copy())
    for apply in PASSES:
        for change in apply(draft):
            changes.append(change)
            draft.config.update(change.edits)
    epochs = draft.config.value(bundle.ids.epochs) if bundle.ids.epochs else None
    record = Record(
        folder=folder,
        bundle=bundle.root,
        created=datetime.now().astimezone().isoformat(timespec="seconds"),
        epochs=epochs if isinstance(epochs, int) else None,
        world_size=compute.world_size,
        weights=Weights(source=settings.weights or (bundle.weights if settings.pretrained else None)),
        adaptation=adaptation,
        seed=_seed_of(bundle, settings),
        compute=compute,
        working_dir=Path.cwd(),
        ids=bundle.ids,
        settings=settings,
        versions=versions(),
    )
    return Plan(bundle, record, split, draft.config.content, tuple(changes))
