"""Put the user's cases where the bundle expects its own, in a dataset that the worker can put on the disk cache."""

import re
from collections.abc import Iterator, Sequence
from itertools import takewhile
from typing import Any

from bundle_trainer.bundle import code
from bundle_trainer.bundle.config import Config
from bundle_trainer.bundle.transforms import array_loader, loader_steps, loader_transforms
from bundle_trainer.data.case import Case
from bundle_trainer.data.names import scan_suffix
from bundle_trainer.errors import InputError
from bundle_trainer.rewriting.draft import RUN_FOLDER, Change, Draft, warning

# MONAI reads any text with "thread" in it as: cache each case when it is first used.
DEFERRED = "threads, unless bt caches"


def inject_cases(draft: Draft) -> Iterator[Change]:
    """Point the data slots at `split.json`. Inside the config, a `#` or `$` in a file name would be syntax."""
    config, ids, settings = draft.config, draft.ids, draft.settings
    if not ids.evaluator and (settings.val_data or settings.val_split or settings.fold is not None):
        yield warning(
            "The bundle has no evaluator, so nothing is validated: all cases train and the last epoch is kept."
        )
    slots = _slots(draft)
    kept = [slot for side, slot in (("train", ids.train_data), ("val", ids.val_data)) if slot and side not in slots]
    share_a_list = len({config.source(slot) for slot in slots.values()}) < len(slots)
    displaced = config.reachable(*slots.values())
    readers = [id for id in displaced if _reads_files(config, id)]
    for side, slot in slots.items():
        # Other ids, such as the length of an epoch, may be computed from the list behind the slot.
        source = config.source(slot)
        yield _injection(
            draft, side, slot, target=slot if share_a_list or source in config.reachable(*kept) else source
        )

    needed = set(config.reachable("initialize", ids.run, *ids.engines))
    unused = set(displaced) - needed
    if stale := [step for step in config.steps("finalize") if unused.intersection(config.reachable(step))]:
        yield Change("skip the closing of data that is no longer opened", dict.fromkeys(stale, code.NOTHING))
    still_reading = [id for id in readers if id in needed and config[id] == draft.bundle.config[id]]
    if still_reading and not kept:
        yield warning(
            f"Besides your cases, the bundle still reads its own data through `{still_reading[0]}`. "
            f"If that data is absent, give that id a value with --set '{still_reading[0]}=...'."
        )
    follows_score = any(config.kind(id) == "ReduceLROnPlateau" for id in draft.components())
    if follows_score and ids.evaluator and not draft.validates:
        raise InputError("The bundle's learning rate follows its validation score. Drop --val-split 0.")


def _slots(draft: Draft) -> dict[str, str]:
    """Return the id that takes the cases, for each side that does not keep the bundle's own."""
    ids = draft.ids
    replaced = {"train": draft.split.train, "val": ids.evaluator and (draft.split.val or not draft.validates)}
    slots = {}
    for side, slot in (("train", ids.train_data), ("val", ids.val_data)):
        if not replaced[side]:
            continue
        if slot is None:
            raise InputError(f"The bundle's {side} dataset was not found. Name its case list with --id {side}_data=ID.")
        slots[side] = slot
    if len(slots) == 2 and slots["train"] == slots["val"]:
        raise InputError(
            f"The bundle trains and validates on one dataset, `{ids.train_data}`, so the cases cannot be split. "
            "Give the evaluator's loader a dataset of its own with --set."
        )
    return slots


def _injection(draft: Draft, side: str, slot: str, target: str) -> Change:
    """Write one side's cases at `target`, which is `slot` or the id that it refers to."""
    config = draft.config
    loader = draft.ids.train_loader if side == "train" else draft.ids.val_loader
    count = len(getattr(draft.split, side))
    edits = {target: replacement(config, target, _cases(draft, side, slot, loader))}
    for subset in config.components(str(loader), stop=[slot]):
        if "indices" in config[subset] and (inner := config[subset].get("dataset")):
            if not isinstance(inner, str):
                raise InputError(f"`{subset}` picks the author's cases by number. Replace it with --set.")
            edits[subset] = inner  # Its indices count the author's cases.
    if not count and config.get(f"{loader}#shuffle"):
        edits[f"{loader}#shuffle"] = False  # A shuffling loader refuses an empty dataset.
    return Change(f"{count} cases for {'training' if side == 'train' else 'validation'}", edits)


def _cases(draft: Draft, side: str, slot: str, loader: str | None) -> Any:
    stored = code.stored_cases(RUN_FOLDER, side)
    if side == "train" and draft.split.unlabelled:
        stored += f" + {code.as_python(code.stored_cases(RUN_FOLDER, 'unlabelled'))}"
    return cases_as_taken(draft.bundle.config, stored, getattr(draft.split, side), slot, loader)


def cases_as_taken(config: Config, cases: str, given: Sequence[Case], slot: str, loader: str | None) -> Any:
    """Return the code `cases` in the form that the bundle's transforms begin with: fields, paths or arrays."""
    steps = loader_steps(config, loader)
    if steps and _takes_paths(config, steps[0].id, loader):
        if lacking := next((case for case in given if "image" not in case.fields), None):
            raise InputError(f"The bundle takes one image for each case, and {lacking.name} has no field `image`.")
        return code.images_of(cases)
    fields = given[0].fields if given else {}
    keys = [code.literal(key) for key, value in fields.items() if isinstance(value, str) and scan_suffix(value)]
    if keys and (reader := array_loader(config, slot, keys)) and not any(step.kind == "LoadImage" for step in steps):
        load = [reader, {"_target_": "ToNumpyd", "keys": keys}]
        return {"_target_": "Dataset", "data": cases, "transform": {"_target_": "Compose", "transforms": load}}
    return cases


def _takes_paths(config: Config, first: str, loader: str | None) -> bool:
    """Only MONAI's own `LoadImage`, at the very start of one of MONAI's datasets, certainly gets a whole case."""
    datasets = [id for id in config.components(loader) if "transform" in config[id]] if loader else []
    before = takewhile(lambda id: id != first, config.reachable(*loader_transforms(config, loader)))
    return (
        config.kind(first) == "LoadImage"
        and all(re.match(r"monai\.|\w+$", str(config[id]["_target_"])) for id in (first, *datasets))
        and not any(code.has_lambda(config[id]) for id in before)
    )


def replacement(config: Config, slot: str, cases: Any) -> Any:
    if not config.kind(slot):
        return cases
    # A dataset that finds its own files, such as DecathlonDataset, gives way and leaves its transform.
    kept = {key: value for key, value in config[slot].items() if key in ("transform", "cache_rate", "cache_num")}
    return {"_target_": "CacheDataset" if kept.keys() - {"transform"} else "Dataset", "data": cases, **kept}


def _reads_files(config: Config, id: str) -> bool:
    finds_its_own = (config.kind(id) or "").endswith("Dataset") and "data" not in config[id]
    return finds_its_own or code.reads_files(config[id])


def defer_caches(draft: Draft) -> Iterator[Change]:
    config, ids = draft.config, draft.ids
    datasets = [config.source(f"{loader}#dataset") for loader in (ids.train_loader, ids.val_loader) if loader]
    eager = [id for id in datasets if config.kind(id) == "CacheDataset" and not config[id].get("runtime_cache")]
    if draft.settings.speed != "off" and (own := [id for id in eager if _is_monais(config[id]["_target_"])]):
        yield Change("the disk cache takes over, where it can", {f"{id}#runtime_cache": DEFERRED for id in own})


def _is_monais(target: str) -> bool:
    return "." not in target or target.startswith("monai.")
