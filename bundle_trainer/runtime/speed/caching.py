"""Put a loader's dataset on the disk cache, or leave it the bundle's own."""

import logging
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from monai.data import CacheDataset

from bundle_trainer.errors import TrainingError
from bundle_trainer.plan.speed import DEFERRED
from bundle_trainer.runs.events import emit
from bundle_trainer.runtime import failures
from bundle_trainer.runtime.cache.dataset import CachedDataset
from bundle_trainer.runtime.cache.keys import Unkeyable
from bundle_trainer.runtime.cache.store import Store
from bundle_trainer.runtime.ranks import Ranks

# Each thread holds a whole scan in float64.
_MOST_THREADS = 8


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


def on_disk(dataset: Any, store: Store | None, code: str) -> CachedDataset | None:
    try:
        return CachedDataset(dataset, store, code) if store else None
    except Unkeyable as reason:
        logging.getLogger("bundle_trainer").info("Speed: no disk cache, because %s.", reason)
        return None


def fill_in_memory(dataset: Any) -> None:
    """Let a CacheDataset, which the planner told to wait, fill itself as the bundle meant it to."""
    if type(dataset) is CacheDataset and dataset.runtime_cache == DEFERRED:
        dataset.runtime_cache = False
        dataset.set_data(dataset.data)


def fill(cached: CachedDataset, original: Any, ranks: Ranks, cores: int) -> None:
    """Prepare now what the bundle would have cached before training. The rest is cached when first used."""
    missing = [index for index in range(len(cached)) if not cached.is_stored(index)]
    ahead = original.cache_num if isinstance(original, CacheDataset) else 0
    share = [index for index in missing if index < ahead and index % ranks.size == ranks.rank]

    def prepare(index: int) -> None:
        if not cached.trouble.value:
            try:
                cached.prepared(index)
            except Exception as error:
                raise TrainingError(failures.loading_failure(error, [failures.case_name(cached, index)])) from error

    threads, before = min(cores, _MOST_THREADS), torch.get_num_threads()
    # Reading and most transforms use one core, so cases side by side beat threads within a case.
    pool = ThreadPoolExecutor(threads, initializer=torch.set_num_threads, initargs=(max(1, cores // threads),))
    try:
        for done, _ in enumerate(pool.map(prepare, share), 1):
            emit("progress", "Caching", done=done, total=len(share))
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(before)


class TroubleWatch:
    """A callback that says, once, why cases are not being cached. A loader worker cannot say it itself."""

    def __init__(self, datasets: list[CachedDataset]) -> None:
        self._datasets = datasets

    def on_epoch_end(self, training: object = None) -> None:
        if troubled := next((each for each in self._datasets if each.trouble.value), None):
            self._datasets = []
            folder, reason = troubled.store.folder, troubled.trouble.value.decode()
            emit("warning", f"The cache in {folder} leaves cases out, because {reason}. BT_CACHE_DIR moves it.")

    on_train_begin = on_epoch_end
