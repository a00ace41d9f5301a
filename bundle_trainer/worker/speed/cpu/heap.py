"""Keep a step's freed memory for the next step."""

from collections.abc import Iterator

from bundle_trainer.worker.batches.serving import Batches
from bundle_trainer.worker.context import WorkerContext
from bundle_trainer.worker.loop.training import Training
from bundle_trainer.worker.speed.common import process
from bundle_trainer.worker.speed.unit import Unit, on_cpu


class KeepFreedMemory(Unit[Training]):
    def applies(self, context: WorkerContext) -> bool:
        # A forked worker would make a heap that is written to again and again exist twice.
        loaders = [engine.data_loader for engine in context.engines]
        return on_cpu(context) and all(isinstance(each, Batches) and not each.workers for each in loaders)

    def apply(self, training: Training) -> Iterator[str]:
        process.release_freed_memory()
        if process.keep_freed_memory():
            yield "freed memory is kept for the next step"
