"""The stored names of `worker.attach`."""

from bundle_trainer.worker.attach import attach

__all__ = ["attach"]
