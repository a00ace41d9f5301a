"""Train on the batches of several loaders in one epoch."""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import monai.data
import torch
from torch.utils.data import ConcatDataset, DataLoader, DistributedSampler, IterableDataset, Sampler

from bundle_trainer.components.parts import place
from bundle_trainer.errors import InputError

_BATCHING = ("batch_size", "shuffle", "sampler", "batch_sampler", "drop_last", "collate_fn")


class Sources(ConcatDataset):
    """The sources' datasets end to end. An item comes with the number of its source."""

    def __init__(self, datasets: Sequence[Any]) -> None:
        super().__init__(datasets)
        self.data = [item for each in datasets for item in _cases(each)]

    def __getitem__(self, index: int) -> tuple[int, Any]:
        return bisect_right(self.cumulative_sizes, index), super().__getitem__(index)


def _cases(dataset: Any) -> Sequence[Any]:
    data = getattr(dataset, "data", None)
    return data if isinstance(data, list) and len(data) == len(dataset) else [None] * len(dataset)


class _Turns(Sampler[list[int]]):
    """Every source's batches, spread evenly over the epoch. All ranks draw from the same source at a step."""

    def __init__(self, loaders: Sequence[DataLoader], starts: Sequence[int]) -> None:
        self.samplers: list[Any] = [loader.batch_sampler for loader in loaders]
        self.starts = starts
        self.rank, self.num_replicas = place()

    def _sharers(self, batches: Any) -> int:
        divided = any(hasattr(each, "num_replicas") for each in (batches, getattr(batches, "sampler", None)))
        return 1 if divided else self.num_replicas

    def __len__(self) -> int:
        return sum(-(-len(each) // self._sharers(each)) for each in self.samplers)

    def __iter__(self) -> Iterator[list[int]]:
        turns = []
        for batches, start in zip(self.samplers, self.starts, strict=False):
            # One draw from the global generator decides each order, so seeding that is enough to repeat an epoch.
            seed, sampler = int(torch.randint(2**31, ())), getattr(batches, "sampler", None)
            if isinstance(sampler, DistributedSampler):
                sampler.set_epoch(seed)
            elif isinstance(generator := getattr(sampler, "generator", None), torch.Generator):
                generator.manual_seed(seed)
            drawn, sharers = list(batches), self._sharers(batches)
            share = -(-len(drawn) // sharers)
            for turn in range(share):
                batch = drawn[(turn * sharers + self.rank % sharers) % len(drawn)]
                turns.append(((turn + 0.5) / share, [start + index for index in batch]))
        return (batch for _, batch in sorted(turns, key=lambda turn: turn[0]))


class _Collate:
    def __init__(self, collates: Mapping[str, Callable[[list[Any]], Any]]) -> None:
        self.collates = list(collates.items())

    def __call__(self, items: Sequence[tuple[int, Any]]) -> dict[str, Any]:
        name, collate = self.collates[items[0][0]]
        batch = collate([item for _, item in items])
        if not isinstance(batch, Mapping):
            raise InputError(f"The source {name} gives no dictionaries. Let its items have fields, such as `image`.")
        return {**batch, "source": name}


class MixedLoader(monai.data.DataLoader):
    """A `DataLoader` for the source `name` that also serves the batches of `others`, which are loaders by their names.

    Each batch is from one source, and names it in the field `source`. The workers are this loader's.
    """

    def __init__(self, dataset: Any, others: Mapping[str, DataLoader], name: str = "main", **options: Any) -> None:
        if name in others:
            raise InputError(f"Two sources are named {name}. Rename one.")
        own = monai.data.DataLoader(dataset, **{key: options.pop(key) for key in _BATCHING if key in options})
        loaders = {name: own, **others}
        for source, loader in loaders.items():
            if getattr(loader, "batch_sampler", None) is None or isinstance(loader.dataset, IterableDataset):
                raise InputError(f"The source {source} must be a DataLoader that draws batches from a list of cases.")
            if not len(loader):
                raise InputError(f"The source {source} has no batch. Give it cases, or lower its batch_size.")
        joined = Sources([loader.dataset for loader in loaders.values()])
        turns = _Turns(list(loaders.values()), [0, *joined.cumulative_sizes])
        collate = _Collate({source: loader.collate_fn for source, loader in loaders.items()})
        super().__init__(joined, batch_sampler=turns, collate_fn=collate, **options)
        self.sources = tuple(loaders)
