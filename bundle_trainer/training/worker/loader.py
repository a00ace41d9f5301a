"""Load one batch with the seeds that it is given, in a worker or in the training process."""

import gc
import os
import pickle
import traceback
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np
from monai.transforms import Compose, Randomizable
from monai.utils import MAX_SEED
from torch.utils.data import DataLoader, Dataset, get_worker_info

from bundle_trainer import failures
from bundle_trainer.compat.monai import CACHED_ITEMS
from bundle_trainer.compat.process_state import own_generators
from bundle_trainer.training import signals
from bundle_trainer.training.worker.seeding import derive, seed_host

# A batch to load: each item's index in the dataset, and the seed of its augmentation.
BatchSpec = list[tuple[Any, int]]


def _inner(part: Any) -> Iterator[Any]:
    for value in vars(part).values():
        yield from (each for each in (value if type(value) in (list, tuple) else [value]) if _is_random(each))


def _is_random(part: Any) -> bool:
    return isinstance(part, Randomizable)


def _family(part: Any) -> list[Any]:
    return [part, *(each for inner in _inner(part) for each in _family(inner))]


def _in_place(part: Any) -> Callable[[int], None]:
    """A `Compose` draws a seed for each of its transforms. Any other passes its own seed on to those within it."""
    composes = isinstance(part, Compose)
    inner = [_in_place(each) for each in (filter(_is_random, part.transforms) if composes else _inner(part))]

    def reseed(seed: int) -> None:
        if "R" in vars(part):  # Otherwise it is the generator of the class, which MONAI leaves alone too.
            part.R.seed(seed % MAX_SEED)
        for each in inner:
            each(int(part.R.randint(MAX_SEED, dtype="uint32")) if composes else seed)

    return reseed


def reseeder(part: Any, in_place: bool = True) -> Callable[[int], object]:
    """Return a function with the effect of `part.set_random_state`: a quick one, if a trial shows that it has."""

    def stock(seed: int) -> None:
        part.set_random_state(seed=seed)

    def after(reseed: Callable[[int], None], seed: int) -> list[int]:
        reseed(seed)
        return [int(each.R.randint(MAX_SEED, dtype="uint32")) for each in family]

    if not in_place or not isinstance(part, Compose):
        return stock
    family = _family(part)
    # Only MONAI's own are known to keep all their random state in `R`.
    known = all(type(each).set_random_state.__module__.startswith("monai.") for each in family)
    if not known or not all(type(each.R) is np.random.RandomState for each in family):
        return stock
    quick, expected = _in_place(part), after(stock, 1)
    stock(2)
    return quick if after(quick, 1) == expected else stock


@dataclass(frozen=True)
class Failed:
    """An error as plain text. Raised inside a worker, it would come back buried in torch's own."""

    message: str
    trace: str


class _Packed:
    """A batch that is pickled at once, and arrives as itself.

    A worker's queue would pickle it in a thread, where a full /dev/shm is only printed and the trainer waits for ever.
    """

    def __init__(self, batch: Any) -> None:
        self.pickled = bytes(ForkingPickler.dumps(batch))

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (self.pickled,)


class Loading(Dataset):
    """Loads one whole batch for a `BatchSpec`, in a worker or in this process.

    Beside the training thread it must leave the global generators alone, and so may not `seed_globals`.
    """

    def __init__(self, loader: DataLoader, dataset: Any, in_place: bool = False, seed_globals: bool = True) -> None:
        self.in_place, self.seed_globals = in_place, seed_globals
        self.dataset, self.collate, self.batched = dataset, loader.collate_fn, loader.batch_sampler is not None
        self.own_init = loader.worker_init_fn
        self.random = _random_parts(loader.dataset)
        self.parent = os.getpid()

    @cached_property
    def _reseeders(self) -> list[Callable[[int], object]]:
        """Made on first use, because a worker that is spawned could not be sent them."""
        return [reseeder(part, self.in_place) for part in self.random]

    def start_worker(self, number: int) -> None:
        gc.freeze()  # The parent's garbage may hold tensors on a GPU, which only the parent can free.
        signals.serve(self.parent)
        if self.own_init and not getattr(self.own_init, "__module__", "").startswith("monai."):
            self.own_init(number)

    def __getitem__(self, spec: BatchSpec) -> Any:
        items, suspects = [], []
        try:
            with own_generators() if self.seed_globals else nullcontext():
                for index, seed in spec:
                    suspects = [index]
                    if self.seed_globals:
                        seed_host(seed)
                    # A random transform inside a `Lambda` is out of `Compose`'s reach, and draws from this.
                    Randomizable.R.seed(derive(seed, "shared"))
                    for number, reseed in enumerate(self._reseeders):
                        reseed(derive(seed, number))
                    items.append(self.dataset[index])
                suspects = [index for index, _ in spec]
                batch = self.collate(items if self.batched else items[0])
            return batch if get_worker_info() is None else _Packed(batch)
        except Exception as error:
            cases = [failures.case_name(self.dataset, index) for index in suspects]
            return Failed(failures.loading_failure(error, cases), traceback.format_exc())


def _random_parts(dataset: Any) -> list[Randomizable]:
    """Return what holds random state in a dataset and in those that it wraps."""
    found = []
    for name, part in getattr(dataset, "__dict__", {}).items():
        for each in part if isinstance(part, list | tuple) and name != CACHED_ITEMS else [part]:
            if isinstance(each, Dataset):
                found += _random_parts(each)
            if hasattr(type(each), "set_random_state") and not isinstance(each, Dataset):
                found.append(each)
    return [dataset, *found] if hasattr(type(dataset), "set_random_state") else found
