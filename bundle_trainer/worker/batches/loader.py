"""Load one batch with the seeds that it is given, in a worker or in the training process."""

import gc
import os
import pickle
import traceback
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property
from multiprocessing.reduction import ForkingPickler
from typing import Any

from monai.transforms import Randomizable
from torch.utils.data import DataLoader, Dataset, get_worker_info

from bundle_trainer import failures
from bundle_trainer.compat.monai import CACHED_ITEMS
from bundle_trainer.worker import signals
from bundle_trainer.worker.batches.reseeding import reseeder
from bundle_trainer.worker.seeding import derive, own_generators, seed_host

# A batch to load: each item's index in the dataset, and the seed of its augmentation.
BatchSpec = list[tuple[Any, int]]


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
