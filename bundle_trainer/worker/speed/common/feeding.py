"""Make batches at less cost: fit the loader's workers to the machine, and reseed its transforms in place."""

from collections.abc import Iterator

from bundle_trainer.worker.batches.serving import own_workers
from bundle_trainer.worker.context import WorkerContext
from bundle_trainer.worker.speed.unit import Feed, Unit, cores_of_rank, on_cuda

_MOST_WORKERS = 8


def fitted_workers(own: int, device: str, cores: int) -> int:
    """Return the workers for a rank with `cores` cores, where the bundle asks for `own`."""
    if not own:
        return 0  # The bundle's transforms may work on the GPU, which a forked worker cannot.
    if device == "cpu":
        # The network uses every core, so a worker only takes turns with it, and pays for forking and copying.
        return min(own, cores // 6)
    return max(1, min(max(own, _MOST_WORKERS), cores - 1))


class FitWorkers(Unit[Feed]):
    def apply(self, feed: Feed) -> Iterator[str]:
        supply, loader = feed.supply, feed.loader
        if supply.on_device:
            return
        if supply.workers is None:
            supply.workers = fitted_workers(own_workers(loader), feed.context.device.type, cores_of_rank(feed.context))
        if supply.workers != loader.num_workers:
            yield f"{supply.workers} {feed.side} workers in place of {loader.num_workers}"


class LastingWorkers(Unit[Feed]):
    def apply(self, feed: Feed) -> Iterator[str]:
        if feed.supply.workers and not feed.loader.persistent_workers:
            feed.supply.lasting = True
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
