"""Spare the GPU its wait for batches: hold the cases there, or send each batch ahead."""

from collections.abc import Iterator

import torch
from monai.engines import default_prepare_batch
from monai.utils import TransformBackends

from bundle_trainer.worker.cache.dataset import CachedDataset
from bundle_trainer.worker.context import WorkerContext
from bundle_trainer.worker.speed.unit import Feed, Unit, at_max, on_cuda

# The rest of the GPU's memory is for the network's activations.
_CACHE_SHARE = 0.25


def fits_on_device(cached: CachedDataset, free_bytes: int) -> bool:
    """Tell whether the cases fit on the GPU, and every remaining transform is one of MONAI's that runs there."""
    paths = [cached.store.path(key) for key in cached.keys]
    in_torch = all(
        type(each).__module__.startswith("monai.") and TransformBackends.TORCH in getattr(each, "backend", ())
        for each in cached.rest
    )
    return (
        in_torch
        and all(path.exists() for path in paths)
        and sum(path.stat().st_size for path in paths) < _CACHE_SHARE * free_bytes
    )


class CasesOnDevice(Unit[Feed]):
    def applies(self, context: WorkerContext) -> bool:
        return on_cuda(context) and at_max(context) and not context.settings.workers

    def apply(self, feed: Feed) -> Iterator[str]:
        supply, device = feed.supply, feed.context.device
        free_bytes, _ = torch.cuda.mem_get_info(device)
        if isinstance(supply.dataset, CachedDataset) and fits_on_device(supply.dataset, free_bytes):
            supply.dataset.hold_on(device)
            supply.on_device, supply.workers, supply.pinned = True, 0, False
            yield f"{feed.side} cases and their augmentation on the GPU"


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
