"""The stored names of `worker.seeding`."""

from bundle_trainer.worker.seeding import seed_networks

__all__ = ["seed_networks"]
