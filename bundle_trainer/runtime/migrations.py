"""The stored names of `worker.migrations`."""

from bundle_trainer.worker.migrations import accept_whole_labels, apply

__all__ = ["accept_whole_labels", "apply"]
