"""What an optimisation is, and what it works on."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Generic, TypeVar

from ignite.engine import Engine

from bundle_trainer.machine import cores_for_each, usable_memory
from bundle_trainer.training.cache.keys import Functions, label_functions
from bundle_trainer.training.worker.batches import LoaderOptions
from bundle_trainer.training.worker.context import WorkerContext

Target = TypeVar("Target")


class Unit(ABC, Generic[Target]):
    """One optimisation of a `Target`: the worker's context, a `Feed` or the training loop."""

    def applies(self, context: WorkerContext) -> bool:
        """Tell whether the run's device and settings call for it."""
        return True

    @abstractmethod
    def apply(self, target: Target) -> Iterator[str]:
        """Change what it recognises, and yield a line for the log for each change."""


@dataclass
class Feed:
    """How one engine is to get its batches. `side` is "training" or "validation"."""

    context: WorkerContext
    engine: Engine
    side: str
    supply: LoaderOptions

    @property
    def loader(self) -> Any:
        return self.engine.data_loader

    @cached_property
    def functions(self) -> Functions:
        return label_functions(self.context.config, self.context.built)

    @property
    def collates_plainly(self) -> bool:
        """Tell whether the loader only stacks its items. Another function may crop them, or draw random numbers."""
        return str(getattr(self.loader.collate_fn, "__module__", "")).startswith(("monai.", "torch."))


def on_cpu(context: WorkerContext) -> bool:
    return context.device.type == "cpu"


def on_cuda(context: WorkerContext) -> bool:
    return context.device.type == "cuda"


def at_max(context: WorkerContext) -> bool:
    """Tell whether the numbers may change."""
    return context.settings.speed == "max"


def memory_of_rank(context: WorkerContext) -> float:
    return usable_memory() / context.record.compute.procs


def cores_of_rank(context: WorkerContext) -> int:
    return cores_for_each(context.record.compute.procs)
