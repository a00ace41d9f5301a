"""Put a loader's dataset on the disk cache, or leave it the bundle's own."""

import logging
import multiprocessing
import os
import time
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch
from monai.data import CacheDataset

from bundle_trainer import failures
from bundle_trainer.compat.ignite import handlers_of
from bundle_trainer.components.sources import Sources
from bundle_trainer.errors import TrainingError
from bundle_trainer.events import emit
from bundle_trainer.machine import MOST_CACHING_JOBS
from bundle_trainer.training import signals
from bundle_trainer.training.cache.dataset import CachedDataset, fill_in_memory
from bundle_trainer.training.cache.keys import Unkeyable, code_key, known_code
from bundle_trainer.training.cache.proof import fault_of
from bundle_trainer.training.cache.store import Store
from bundle_trainer.training.speed.unit import Feed, Unit, cores_of_rank, memory_of_rank
from bundle_trainer.training.worker.context import WorkerContext
from bundle_trainer.training.worker.loader import Failed
from bundle_trainer.training.worker.loop import TrainingLoop
from bundle_trainer.training.worker.ranks import Ranks

# The share of a rank's memory that the jobs may take, and what each takes as a multiple of the entry that it writes.
_JOBS_SHARE, _PER_STORED_BYTE = 0.5, 4
# Cases for each job. Fewer do not repay a fork.
_FORK_FROM = 8
_log = logging.getLogger("bundle_trainer")
_Prepare = Callable[[list[int]], Iterator[Failed | None]]


def open_store() -> Store | None:
    store = Store.default()
    if not store.limit:
        return None
    try:
        store.create()
    except OSError as error:
        emit("warning", f"The cache in {store.folder} cannot be used: {error.strerror}. Set BT_CACHE_DIR to move it.")
        return None
    return store


def _jobs_that_fit(cached: CachedDataset, context: WorkerContext) -> int:
    """A scan may be largest as it is read, or after its resampling."""
    profile, stored = context.run.split.profile, max(cached.stored_sizes().values(), default=1)
    each = max(_PER_STORED_BYTE * stored, profile.bytes_to_prepare if profile else 0)
    return min(MOST_CACHING_JOBS, int(_JOBS_SHARE * memory_of_rank(context) / each))


def fill(cached: CachedDataset, original: Any, ranks: Ranks, cores: int, most_jobs: int = MOST_CACHING_JOBS) -> None:
    """Prepare now what the bundle would have cached before training. The rest is cached when first used."""
    missing = [index for index in range(len(cached)) if not cached.is_stored(index)]
    ahead = original.cache_num if isinstance(original, CacheDataset) else 0
    share = [index for index in missing if index < ahead and index % ranks.size == ranks.rank]

    jobs = max(1, min(cores, most_jobs, len(share)))
    # Reading and most transforms use one core, so cases side by side beat threads within a case.
    forks = jobs > 1 and len(share) >= _FORK_FROM * jobs and cached.may_fork
    if share:
        _log.info("Speed: caching with %d %s", jobs, "processes" if forks else "threads")
    with _processes(cached, jobs) if forks else _threads(cached, jobs, max(1, cores // jobs)) as prepare:
        for done, failure in enumerate(prepare(share), 1):
            if failure:
                raise TrainingError(failure.message) from RuntimeError(failure.trace)
            emit("progress", "Caching", done=done, total=len(share))


def _prepare(cached: CachedDataset, index: int) -> Failed | None:
    try:
        if not cached.trouble.value:
            cached.prepared(index)
    except Exception as error:
        return Failed(failures.loading_failure(error, [failures.case_name(cached, index)]), traceback.format_exc())
    return None


@contextmanager
def _threads(cached: CachedDataset, jobs: int, cores_each: int) -> Iterator[_Prepare]:
    before = torch.get_num_threads()
    pool = ThreadPoolExecutor(jobs, initializer=torch.set_num_threads, initargs=(cores_each,))
    try:
        yield partial(pool.map, partial(_prepare, cached))
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(before)


_inherited: list[CachedDataset] = []


def _start_process(cached: CachedDataset, parent: int) -> None:
    signals.serve(parent)
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork.
    _inherited.append(cached)


def _prepare_inherited(index: int) -> Failed | None:
    return _prepare(_inherited[0], index)


@contextmanager
def _processes(cached: CachedDataset, jobs: int) -> Iterator[_Prepare]:
    """Small cases are mostly Python's work, at which threads only take turns."""
    others = multiprocessing.active_children()
    pool = ProcessPoolExecutor(jobs, multiprocessing.get_context("fork"), _start_process, (cached, os.getpid()))
    try:
        yield partial(pool.map, _prepare_inherited)
    except BrokenProcessPool:
        raise TrainingError(
            "A process died while it cached cases: the machine ran out of memory, or a file crashed its reader. "
            "Run `bt check` on the data, or ask for more memory."
        ) from None
    finally:
        for worker in set(multiprocessing.active_children()) - set(others):
            worker.kill()  # They ignore SIGTERM, so a broken pool would wait for them for ever.
        pool.shutdown(cancel_futures=True)


class TroubleWatch:
    """A callback that says, once, why cases are not being cached. A loader worker cannot say it itself."""

    def __init__(self, datasets: list[CachedDataset]) -> None:
        self._datasets = datasets

    def on_epoch_end(self, training: object) -> None:
        if troubled := next((each for each in self._datasets if each.trouble.value), None):
            self._datasets = []
            folder, reason = troubled.store.folder, troubled.trouble.value.decode()
            emit("warning", f"The cache in {folder} leaves cases out, because {reason}.")

    on_train_begin = on_epoch_end


class DiskCache(Unit[Feed]):
    """Serves both engines. `datasets` are those that it has cached, in `seconds`."""

    def __init__(self) -> None:
        self.datasets: list[CachedDataset] = []
        self.seconds = 0.0
        self._proved: set[str] = set()
        self._open_store, self._code_key = cache(open_store), cache(code_key)

    def apply(self, feed: Feed) -> Iterator[str]:
        started, own = time.perf_counter(), feed.loader.dataset
        originals = own.datasets if isinstance(own, Sources) else [own]
        caches = [self._filled(original, feed) for original in originals]
        served = list(map(_served, caches, originals))
        for cached, dataset in zip(caches, served, strict=True):
            if cached:
                until = "" if dataset is cached else ", up to the bundle's own code"
                yield f"disk cache for the {feed.side} cases{until}"
                if cached.lists_places:
                    yield "crop centres, listed once"

        def follow_changes() -> None:
            files = _may_write_files(feed.context)
            for place, cached in enumerate(caches):
                if cached and not cached.is_current(files):
                    _log.info("Speed: the %s cases or their transforms have changed", feed.side)
                    renewed = self._on_disk(originals[place], feed)
                    caches[place] = renewed if renewed and not fault_of(renewed) else None
                    served[place] = _served(caches[place], originals[place])
                    supply_them()

        def supply_them() -> None:
            feed.supply.dataset = Sources(served) if isinstance(own, Sources) else served[0]

        supply_them()
        feed.supply.follow_changes = follow_changes
        self.seconds += time.perf_counter() - started

    def _on_disk(self, dataset: Any, feed: Feed) -> CachedDataset | None:
        if not (store := self._open_store()):
            return None
        code = self._code_key(feed.context.record.bundle)
        try:
            return CachedDataset(dataset, store, code, not feed.collates_plainly, feed.functions)
        except Unkeyable as reason:
            _log.info("Speed: no disk cache, because %s.", reason)
            return None

    def _filled(self, dataset: Any, feed: Feed) -> CachedDataset | None:
        context, cached = feed.context, self._on_disk(dataset, feed)
        # Nodes may each have their own cache, so every rank tries it, and all act on what any finds.
        fault = fault_of(cached, context.ranks.rank) if cached and cached.transforms_key not in self._proved else None
        if fault := next(filter(None, context.ranks.gather(fault)), None):
            emit("notice", f"The disk cache is not used for the {feed.side} cases, because {fault}.")
            return None
        if cached:
            self._proved.add(cached.transforms_key)
            fill(cached, dataset, context.ranks, cores_of_rank(context), _jobs_that_fit(cached, context))
            self.datasets.append(cached)
        context.ranks.sum(0)  # Each has filled its share.
        is_useless = cached and cached.trouble.value and not any(map(cached.is_stored, range(len(cached))))
        return None if is_useless else cached


def _served(cached: CachedDataset | None, original: Any) -> Any:
    if cached:
        return cached.served()
    fill_in_memory(original)
    return original


def _may_write_files(context: WorkerContext) -> bool:
    """A handler may rewrite labels between epochs. Without one, looking at every file each time would only cost."""
    modules = {str(getattr(each, "__module__", None)) for engine in context.engines for each in handlers_of(engine)}
    return context.has_own_callbacks or not all(each.startswith("ignite.") or known_code(each) for each in modules)


class ReportTrouble(Unit[TrainingLoop]):
    def __init__(self, disk_cache: DiskCache) -> None:
        self._disk_cache = disk_cache

    def apply(self, training: TrainingLoop) -> Iterator[str]:
        training.callbacks.append(TroubleWatch(self._disk_cache.datasets))
        yield from ()
