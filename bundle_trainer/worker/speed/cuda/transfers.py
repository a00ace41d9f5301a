"""Spare the GPU its wait for batches: hold the cases there, or load and send each batch ahead."""

from collections.abc import Iterator
from typing import Any

import torch
from monai.data import ThreadDataLoader
from monai.engines import default_prepare_batch
from monai.transforms import Randomizable
from monai.utils import TransformBackends

from bundle_trainer.worker.cache.dataset import CachedDataset
from bundle_trainer.worker.cache.prefix import PLAIN_DATASETS, is_monais_own, steps_within
from bundle_trainer.worker.context import WorkerContext
from bundle_trainer.worker.speed.unit import Feed, Unit, at_max, on_cuda

# The rest of the GPU's memory is for the network's activations.
_CACHE_SHARE = 0.25


def fits_on_device(cached: CachedDataset, free_bytes: int, taken: int = 0) -> bool:
    """Tell whether the cases fit on the GPU beside those `taken`, and every remaining transform runs there."""
    sizes = cached.stored_sizes()
    fits = len(sizes) == len(cached) and taken + sum(sizes.values()) < _CACHE_SHARE * free_bytes
    return fits and all(map(_runs_in_torch, cached.rest))


def _runs_in_torch(transform: Any) -> bool:
    """A `Lambda` claims to, whatever its function does."""
    return is_monais_own(transform) and TransformBackends.TORCH in getattr(transform, "backend", ())


class CasesOnDevice(Unit[Feed]):
    """Serves both engines, which share one part of the memory."""

    def __init__(self) -> None:
        self._taken = 0

    def applies(self, context: WorkerContext) -> bool:
        return on_cuda(context) and at_max(context) and not context.settings.workers

    def apply(self, feed: Feed) -> Iterator[str]:
        supply, device = feed.supply, feed.context.device
        if not feed.collates_plainly:  # The bundle's own code gets its cases on the host, as it was written for.
            return
        free_bytes, _ = torch.cuda.mem_get_info(device)
        if isinstance(supply.dataset, CachedDataset) and fits_on_device(supply.dataset, free_bytes, self._taken):
            self._taken += sum(supply.dataset.stored_sizes().values())
            supply.dataset.hold_on(device)
            supply.on_device, supply.workers, supply.pinned = True, 0, False
            yield f"{feed.side} cases and their augmentation on the GPU"


class LoadingThread(Unit[Feed]):
    """Gives a `ThreadDataLoader` its thread, where that cannot change what either thread draws."""

    def applies(self, context: WorkerContext) -> bool:
        return on_cuda(context)

    def apply(self, feed: Feed) -> Iterator[str]:
        loader, evaluator = feed.loader, feed.context.evaluator
        if not isinstance(loader, ThreadDataLoader) or feed.supply.workers or feed.engine is evaluator:
            return
        is_plain = feed.collates_plainly and type(loader.dataset) in PLAIN_DATASETS
        steps = steps_within(loader.dataset.transform) if is_plain else []
        validated = getattr(getattr(evaluator and evaluator.data_loader, "dataset", None), "transform", None)
        shares_draws = any(isinstance(step, Randomizable) for step in steps_within(validated))
        if is_plain and not shares_draws and all(map(_keeps_to_itself, steps)):
            feed.supply.thread_on = feed.context.device
            yield "training batches loaded by a thread"


def _keeps_to_itself(step: Any) -> bool:
    """MONAI's transforms draw from their own generators. One of them turns metadata off for the whole process."""
    is_known = is_monais_own(step) or type(step).__module__.startswith("bundle_trainer.")
    return is_known and "LowResolution" not in type(step).__name__


class PinnedBatches(Unit[Feed]):
    def applies(self, context: WorkerContext) -> bool:
        return on_cuda(context)

    def apply(self, feed: Feed) -> Iterator[str]:
        supply = feed.supply
        # Pinning takes a thread beside the workers; without workers it would only add a copy.
        if not (supply.workers or supply.pinned):
            return
        supply.pinned = True
        yield f"pinned {feed.side} batches"
        if feed.context.settings.non_blocking is not False and feed.engine.prepare_batch is default_prepare_batch:
            supply.ahead_to = feed.context.device
            yield f"{feed.side} batches sent ahead of their step"
