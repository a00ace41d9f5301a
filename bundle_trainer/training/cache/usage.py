"""Show and clear the cache."""

from dataclasses import dataclass
from pathlib import Path

from bundle_trainer.machine import cache_dir
from bundle_trainer.training.cache.store import Store


@dataclass(frozen=True)
class CacheUse:
    """The cache of transformed cases. Sizes are in bytes."""

    folder: Path
    entries: int
    size: int
    limit: int


def cache_use(clear: bool) -> CacheUse:
    store = Store.default()
    if clear:
        store.clear()
        for file in cache_dir().glob("checks/facts.sqlite*"):
            file.unlink(missing_ok=True)
    sizes = [stat.st_size for stat in store.entries().values()]
    return CacheUse(cache_dir(), len(sizes), sum(sizes), store.limit)
