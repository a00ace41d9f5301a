"""The first statements in `config.json`, which prepare the process."""

import torch

from bundle_trainer.bundle.importing import import_from
from bundle_trainer.training.worker import process
from bundle_trainer.training.worker.context import context_of

__all__ = ["import_from", "prepare", "require_needs"]


def require_needs(folder: str) -> None:
    process.require_needs(context_of(folder, first_statement=True))


def prepare(folder: str, process_group: bool) -> torch.device:
    return process.prepare(context_of(folder), process_group)
