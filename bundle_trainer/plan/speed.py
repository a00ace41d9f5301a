"""Keep a CacheDataset from filling memory while it is built, so that the worker can use the disk cache instead."""

from collections.abc import Iterator

from bundle_trainer.plan.draft import Change, Draft

# MONAI reads any text with "thread" in it as: cache each case when it is first used.
DEFERRED = "threads, unless bt caches"


def defer_caches(draft: Draft) -> Iterator[Change]:
    config, ids = draft.config, draft.ids
    datasets = [config.source(f"{loader}#dataset") for loader in (ids.train_loader, ids.val_loader) if loader]
    eager = [id for id in datasets if config.kind(id) == "CacheDataset" and not config[id].get("runtime_cache")]
    if draft.settings.speed != "off" and (own := [id for id in eager if _is_monais(config[id]["_target_"])]):
        yield Change("the disk cache takes over, where it can", {f"{id}#runtime_cache": DEFERRED for id in own})


def _is_monais(target: str) -> bool:
    return "." not in target or target.startswith("monai.")
