"""The statements in `config.json` that let an old bundle's code run."""

from ignite.engine import Engine

from bundle_trainer.compat.old_bundles import cast_whole_labels
from bundle_trainer.training.worker import process
from bundle_trainer.training.worker.context import context_of


def apply(folder: str) -> None:
    process.apply_migrations(context_of(folder))


def accept_whole_labels(trainer: Engine) -> None:
    cast_whole_labels(getattr(trainer, "loss_function", None))
