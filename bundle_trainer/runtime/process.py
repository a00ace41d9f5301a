"""The stored names of `worker.process`."""

from bundle_trainer.bundle.importing import import_from
from bundle_trainer.worker.process import prepare, require_needs

__all__ = ["import_from", "prepare", "require_needs"]
