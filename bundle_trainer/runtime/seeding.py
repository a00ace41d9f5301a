"""The statement in `config.json` just before the networks are built."""

from bundle_trainer.training.worker import process
from bundle_trainer.training.worker.context import context_of


def seed_networks(folder: str) -> None:
    process.seed_networks(context_of(folder))
