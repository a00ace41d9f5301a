"""Make batches at less cost: quicker imports and transforms, and loader workers that fit the machine."""

from collections.abc import Iterator
from functools import partial

from bundle_trainer.compat import lazy_imports
from bundle_trainer.compat.process_state import own_generators
from bundle_trainer.compat.torch import leaves_of
from bundle_trainer.components.sources import Sources
from bundle_trainer.data.fingerprints import digest
from bundle_trainer.data.names import case_files
from bundle_trainer.optimizations.transforms import argmax_by_max, quick_gzip, read_in_order, resample_by_axis
from bundle_trainer.training.cache.dataset import CachedDataset
from bundle_trainer.training.cache.keys import Unkeyable, describe
from bundle_trainer.training.speed.unit import Feed, Unit, cores_of_rank, memory_of_rank, on_cpu, on_cuda
from bundle_trainer.training.worker.batches import own_workers
from bundle_trainer.training.worker.context import WorkerContext

_MOST_WORKERS = 8
# What the validation batches that wait for their turn may take: so many bytes, and no more than this share of memory.
_MOST_WAITING, _WAITING_SHARE = 2 * 2**30, 0.125


class LateImports(Unit[WorkerContext]):
    def applies(self, context: WorkerContext) -> bool:
        return lazy_imports.is_in_force()

    def apply(self, context: WorkerContext) -> Iterator[str]:
        yield "optional libraries imported on first use"


class QuickReading(Unit[WorkerContext]):
    def apply(self, context: WorkerContext) -> Iterator[str]:
        context.cleanup.enter_context(quick_gzip())
        yield "ISA-L for gzip"
        if read_in_order(context.built.values()):
            yield "NIfTI voxels reordered in blocks"


class ResampleByAxis(Unit[WorkerContext]):
    def apply(self, context: WorkerContext) -> Iterator[str]:
        if resample_by_axis(context.built.values()):
            yield "resampling axis by axis"


class ArgmaxByMax(Unit[WorkerContext]):
    def applies(self, context: WorkerContext) -> bool:
        return on_cpu(context)

    def apply(self, context: WorkerContext) -> Iterator[str]:
        if argmax_by_max(context.built.values()):
            yield "max in place of argmax"


def fitted_workers(own: int, device: str, cores: int) -> int:
    """Return the workers for a rank with `cores` cores, where the bundle asks for `own`."""
    if not own:
        return 0  # The bundle's transforms may work on the GPU, which a forked worker cannot.
    if device == "cpu":
        # The network uses every core, so a worker only takes turns with it, and pays for forking and copying.
        return min(own, cores // 6)
    return max(1, min(max(own, _MOST_WORKERS), cores - 1))


def _batch_bytes(feed: Feed) -> int:
    """Load the case with the largest files, and return the size of a batch of such cases."""
    dataset = feed.supply.dataset
    try:
        with own_generators():
            cases = getattr(dataset, "data", None)
            sizes = [_size_on_disk(case) for case in cases] if isinstance(cases, list | tuple) else [0]
            item = dataset[sizes.index(max(sizes))]
    except Exception:  # If the case is at fault, validation meets the same error, and explains it.
        return 0
    return (feed.loader.batch_size or 1) * sum(getattr(each, "nbytes", 0) for each in leaves_of(item))


def _size_on_disk(case: object) -> int:
    return sum(file.stat().st_size for file in case_files({"case": case}))


def _workers_that_fit(feed: Feed) -> int:
    """Validation's batches are whole scans, and each worker keeps several of them ready."""
    room = min(_MOST_WAITING, _WAITING_SHARE * memory_of_rank(feed.context))
    return int(room / max(1, _batch_bytes(feed)) / (feed.loader.prefetch_factor or 2))


class FitWorkers(Unit[Feed]):
    def apply(self, feed: Feed) -> Iterator[str]:
        supply, loader = feed.supply, feed.loader
        if supply.on_device:
            return
        if supply.workers is None:
            supply.workers = fitted_workers(own_workers(loader), feed.context.device.type, cores_of_rank(feed.context))
        if supply.workers and feed.engine is feed.context.evaluator:
            supply.workers = min(supply.workers, _workers_that_fit(feed))
        if supply.workers != loader.num_workers:
            yield f"{supply.workers} {feed.side} workers in place of {loader.num_workers}"


def _held_by_workers(feed: Feed) -> str | None:
    """Identify all that a worker has a copy of. None if some is unknown code, or a cache too large to read."""
    dataset, loader = feed.supply.dataset, feed.loader
    parts = dataset.datasets if isinstance(dataset, Sources) else [dataset]
    # The cases and first steps of a CachedDataset never change: another dataset takes its place.
    changeable = [each.rest if isinstance(each, CachedDataset) else each for each in parts]
    try:
        return digest(describe([changeable, loader.collate_fn, loader.worker_init_fn], feed.functions, may_draw=True))
    except Unkeyable:
        return None


class LastingWorkers(Unit[Feed]):
    def apply(self, feed: Feed) -> Iterator[str]:
        if feed.supply.workers and not feed.loader.persistent_workers and _held_by_workers(feed):
            feed.supply.held_by_workers = partial(_held_by_workers, feed)
            yield f"{feed.side} workers that last while their dataset stays the same"


class NoPinning(Unit[Feed]):
    """Pinned memory serves only a copy to a GPU."""

    def applies(self, context: WorkerContext) -> bool:
        return not on_cuda(context)

    def apply(self, feed: Feed) -> Iterator[str]:
        feed.supply.pinned = False
        yield from ()


class ReseedInPlace(Unit[Feed]):
    def apply(self, feed: Feed) -> Iterator[str]:
        feed.supply.reseed_in_place = True
        yield f"random {feed.side} transforms reseeded in place, where they are MONAI's"
