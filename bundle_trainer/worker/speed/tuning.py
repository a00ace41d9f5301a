"""The optimisations, in the order in which they are applied. Each change is listed in the log."""

import logging
from collections.abc import Sequence

from ignite.engine import Engine

from bundle_trainer.runs.events import emit
from bundle_trainer.worker.batches.serving import Supply
from bundle_trainer.worker.cache.prefix import works_on_gpu
from bundle_trainer.worker.context import WorkerContext
from bundle_trainer.worker.loop.training import Training
from bundle_trainer.worker.speed.common import (
    caching,
    feeding,
    imports,
    metadata,
    optimizers,
    outputs,
    searching,
    transforms,
)
from bundle_trainer.worker.speed.cpu import heap, networks
from bundle_trainer.worker.speed.cuda import compiling, loss_lag, numerics, transfers
from bundle_trainer.worker.speed.unit import Feed, Target, Unit


class Tuning:
    """Four lists of units, each for the moment at which its target exists. With `--speed off`, none applies."""

    def __init__(self, context: WorkerContext) -> None:
        self._context = context
        self._cache = caching.DiskCache()
        self._on_device = transfers.CasesOnDevice()

    @property
    def caching_seconds(self) -> float:
        return self._cache.seconds

    def start(self) -> None:
        """Settle the precision, and tune the transforms before any has run."""
        units = [
            numerics.MixedPrecision(),
            transforms.QuickReading(),
            imports.LateImports(),
            transforms.ResampleByAxis(),
            transforms.ArgmaxByMax(),
        ]
        self._apply(units, self._context)

    def networks(self) -> None:
        """Tune the networks and optimizers, once their weights are loaded and their ranks joined."""
        units = [
            networks.QuickLayers(),
            optimizers.UpdateTogether(),
            optimizers.FusedOptimizers(),
            numerics.FastKernels(),
        ]
        self._apply(units, self._context)

    def supply(self, engine: Engine, side: str) -> Supply:
        """Decide how an engine gets its batches, and fill the cache for it."""
        loader = engine.data_loader
        supply = Supply(loader.dataset, self._context.settings.workers, loader.pin_memory)
        if works_on_gpu(loader.dataset):
            if supply.workers:
                emit("notice", f"The {side} transforms work on the GPU, which a worker cannot, so they get none.")
            supply.on_device, supply.workers, supply.pinned = True, 0, False
        units = [
            feeding.ReseedInPlace(),
            self._cache,
            metadata.BatchesWithoutMetadata(),
            self._on_device,
            feeding.FitWorkers(),
            feeding.LastingWorkers(),
            feeding.NoPinning(),
            transfers.LoadingThread(),
            transfers.PinnedBatches(),
        ]
        self._apply(units, Feed(self._context, engine, side, supply))
        return supply

    def loop(self, training: Training) -> None:
        """Tune the steps, just before the callbacks are attached."""
        units = [
            caching.ReportTrouble(self._cache),
            networks.BareTraining(),
            networks.FoldedValidation(),
            loss_lag.LaggingLoss(),
            loss_lag.AccuracyOnDevice(),
            outputs.BareAccuracy(),
            outputs.DropLastCase(),
            searching.SearchOnlyIfNeeded(),
            compiling.Compile(),
            heap.KeepFreedMemory(),
        ]
        self._apply(units, training)

    def _apply(self, units: Sequence[Unit[Target]], target: Target) -> None:
        if self._context.settings.speed == "off":
            return
        for unit in units:
            if unit.applies(self._context):
                for change in unit.apply(target):
                    logging.getLogger("bundle_trainer").info("Speed: %s", change)
