"""The statements in `config.json` that let an old bundle's code run."""

from pathlib import Path

from ignite.engine import Engine

from bundle_trainer.compat.old_bundles import cast_whole_labels, migrated
from bundle_trainer.runs import Run
from bundle_trainer.worker.process import current_scope


def apply(folder: str) -> None:
    """The statement in `config.json` that keeps the migrations in force until the run ends."""
    record = Run(Path(folder)).record
    current_scope().cleanup.enter_context(migrated(record.bundle, record.settings.allow_pickle))


def accept_whole_labels(trainer: Engine) -> None:
    cast_whole_labels(getattr(trainer, "loss_function", None))
