"""The optimisations of `--speed`, in the order in which they apply. Each replaces only what it recognises."""

import logging
from collections.abc import Sequence

from ignite.engine import Engine

from bundle_trainer.events import emit
from bundle_trainer.training.cache.keys import works_on_gpu
from bundle_trainer.training.speed import caching, cpu, cuda, loading, steps
from bundle_trainer.training.speed.unit import Feed, Target, Unit
from bundle_trainer.training.worker.batches import LoaderOptions
from bundle_trainer.training.worker.context import WorkerContext
from bundle_trainer.training.worker.loop import TrainingLoop


class Tuning:
    """Four lists of units, each for the moment at which its target exists. With `--speed off`, none applies."""

    def __init__(self, context: WorkerContext) -> None:
        self._context = context
        self._cache = caching.DiskCache()
        self._on_device = cuda.CasesOnDevice()

    @property
    def caching_seconds(self) -> float:
        return self._cache.seconds

    def start(self) -> None:
        """Settle the precision, and tune the transforms before any has run."""
        units = [
            cuda.MixedPrecision(),
            loading.QuickReading(),
            loading.LateImports(),
            loading.ResampleByAxis(),
            loading.ArgmaxByMax(),
        ]
        self._apply(units, self._context)

    def networks(self) -> None:
        """Tune the networks and optimizers, once their weights are loaded and their ranks joined."""
        units = [
            cpu.QuickLayers(),
            steps.UpdateTogether(),
            steps.FusedOptimizers(),
            cuda.FastKernels(),
        ]
        self._apply(units, self._context)

    def supply(self, engine: Engine, side: str) -> LoaderOptions:
        """Decide how an engine gets its batches, and fill the cache for it."""
        loader = engine.data_loader
        supply = LoaderOptions(loader.dataset, self._context.settings.workers, loader.pin_memory)
        if works_on_gpu(loader.dataset):
            if supply.workers:
                emit("notice", f"The {side} transforms work on the GPU, which a worker cannot, so they get none.")
            supply.on_device, supply.workers, supply.pinned = True, 0, False
        units = [
            loading.ReseedInPlace(),
            self._cache,
            steps.BatchesWithoutMetadata(),
            self._on_device,
            loading.FitWorkers(),
            loading.LastingWorkers(),
            loading.NoPinning(),
            cuda.LoadingThread(),
            cuda.PinnedBatches(),
        ]
        self._apply(units, Feed(self._context, engine, side, supply))
        return supply

    def loop(self, training: TrainingLoop) -> None:
        """Tune the steps, just before the callbacks are attached."""
        units = [
            caching.ReportTrouble(self._cache),
            cpu.BareTraining(),
            cpu.FoldedValidation(),
            cuda.LaggingLoss(),
            cuda.AccuracyOnDevice(),
            steps.BareAccuracy(),
            steps.DropLastCase(),
            steps.SearchOnlyIfNeeded(),
            cuda.Compile(),
            cpu.KeepFreedMemory(),
        ]
        self._apply(units, training)

    def _apply(self, units: Sequence[Unit[Target]], target: Target) -> None:
        if self._context.settings.speed == "off":
            return
        for unit in units:
            if unit.applies(self._context):
                for change in unit.apply(target):
                    logging.getLogger("bundle_trainer").info("Speed: %s", change)
