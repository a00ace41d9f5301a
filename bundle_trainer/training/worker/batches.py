"""Serve an engine the batches of its loader, as a function of the seed and the step alone.

Training reads one endless sequence of passes over the data. Step `s` always gets the same cases with the same
augmentation, whatever the number of workers and wherever the run was last resumed.
"""

import multiprocessing.util
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import cycle, islice
from typing import Any

import torch
from monai.data import ThreadDataLoader
from monai.data.utils import set_rnd
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from bundle_trainer import failures
from bundle_trainer.compat.monai import has_thread_workers
from bundle_trainer.compat.process_state import own_generators
from bundle_trainer.compat.torch import kill_loader_workers
from bundle_trainer.errors import InputError, TrainingError
from bundle_trainer.tensors import bare
from bundle_trainer.training.worker.loader import BatchSpec, Failed, Loading
from bundle_trainer.training.worker.ranks import Ranks
from bundle_trainer.training.worker.seeding import derive, seed_host

_END = object()


def loaded_ahead(load: Callable[[Any], Any], specs: Iterable[Any], device: torch.device) -> Iterator[Any]:
    """Load the next batch in a thread. A new thread would take GPU 0 for its own."""
    with ThreadPoolExecutor(1, initializer=torch.cuda.set_device, initargs=(device,)) as thread:
        waiting: Future[Any] | None = None
        for spec in specs:
            ready, waiting = waiting, thread.submit(load, spec)
            if ready:
                yield ready.result()
        if waiting:
            yield waiting.result()


def sent_ahead(batches: Iterable[tuple[Any, Any]], device: torch.device) -> Iterator[tuple[Any, Any]]:
    """Copy the next batch's image and label on a stream of their own, while the device works on this one."""
    backend = torch.get_device_module(device)
    side = backend.Stream()
    waiting: Any = _END
    sent: list[torch.Tensor] = []

    def release() -> Any:
        backend.current_stream().wait_stream(side)
        for tensor in sent:
            if tensor.is_cuda:  # Its memory must not be handed out again while the main stream reads it.
                bare(tensor).record_stream(backend.current_stream())
        return waiting

    for tag, batch in batches:
        ready: Any = waiting if waiting is _END else release()
        keys = [key for key in ("image", "label") if isinstance(batch, dict) and torch.is_tensor(batch.get(key))]
        with backend.stream(side):
            sent = [batch[key].to(device, non_blocking=True) for key in keys]
        waiting = tag, batch | dict(zip(keys, sent, strict=True)) if keys else batch
        if ready is not _END:
            yield ready
    if waiting is not _END:
        yield release()


def is_supported(loader: Any) -> bool:
    """Tell whether a loader draws batches by index in torch's way. Any other is left to run as it is."""
    return (
        isinstance(loader, DataLoader)
        and type(loader).__iter__ in (DataLoader.__iter__, ThreadDataLoader.__iter__)
        and not isinstance(loader.dataset, IterableDataset)
    )


def own_workers(loader: DataLoader) -> int:
    """Return the loader's worker processes. Threads count as none: they would share the transforms' random state."""
    return 0 if has_thread_workers(loader) else loader.num_workers


@dataclass
class LoaderOptions:
    """How batches are made. `dataset` gives the items of the loader's own; `workers` of None keeps the loader's."""

    dataset: Any
    workers: int | None = None
    pinned: bool = False
    ahead_to: torch.device | None = None
    reseed_in_place: bool = False
    # The cases are held on the GPU, which no worker can reach.
    on_device: bool = False
    # Replaces `dataset`, if the loader's own has changed.
    follow_changes: Callable[[], None] | None = None
    # With this, workers outlive an epoch for as long as it gives the same text.
    held_by_workers: Callable[[], str | None] | None = None
    # Without workers, a thread that uses this device loads the next batch.
    thread_on: torch.device | None = None


def _as_it_is(batch: Any) -> Any:
    return batch


class Batches:
    """Stands in for an engine's loader, and passes on its attributes."""

    def __init__(self, loader: DataLoader, seed: int, ranks: Ranks, supply: LoaderOptions) -> None:
        self.loader, self.seed, self.ranks = loader, seed, ranks
        self.current: BatchSpec = []
        self._specs: list[BatchSpec] = []
        self._running: Any = None
        self.ahead_to, self._supply = supply.ahead_to, supply
        self.workers = own_workers(loader) if supply.workers is None else supply.workers
        if self.workers:  # They share the folder that this process will remove. Each would leave its own behind.
            multiprocessing.util.get_temp_dir()
        self._held_by_workers: str | None = None
        self._start_afresh()

    def _start_afresh(self) -> None:
        loader, supply = self.loader, self._supply
        self._loading = Loading(loader, supply.dataset, supply.reseed_in_place, supply.thread_on is None)
        parallel: dict[str, Any] = {
            "prefetch_factor": loader.prefetch_factor,
            "persistent_workers": loader.persistent_workers or supply.held_by_workers is not None,
            "multiprocessing_context": None if has_thread_workers(loader) else loader.multiprocessing_context,
            "timeout": loader.timeout,
        }
        self._source = DataLoader(
            self._loading,
            batch_size=None,
            sampler=self._specs,
            collate_fn=_as_it_is,
            num_workers=self.workers,
            worker_init_fn=self._loading.start_worker,
            pin_memory=supply.pinned and torch.cuda.is_available(),
            generator=torch.Generator(),
            **(parallel if self.workers else {}),
        )

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__dict__.get("loader"), name)

    def cases_of(self, spec: BatchSpec) -> list[str]:
        return [failures.case_name(self.loader.dataset, index) for index, _ in spec]

    def current_cases(self) -> list[str]:
        return self.cases_of(self.current)

    def close(self) -> None:
        """End the workers now. They ignore SIGTERM, which is how Python would end them at exit."""
        running, self._running = self._running, None
        kill_loader_workers(running)

    def _indices(self, *position: object) -> list[list[Any]]:
        """Draw one pass from the bundle's own sampler."""
        loader, seed = self.loader, derive(self.seed, "order", *position)
        for sampler in (loader.batch_sampler, getattr(loader.batch_sampler, "sampler", None), loader.sampler):
            if isinstance(sampler, DistributedSampler):
                sampler.set_epoch(seed)  # It shuffles with the sum of its epoch and its own fixed seed.
            elif set_epoch := getattr(sampler, "set_epoch", None):
                set_epoch(position[-1])
            if isinstance(generator := getattr(sampler, "generator", None), torch.Generator):
                generator.manual_seed(seed)
        with own_generators():
            seed_host(seed)
            if loader.batch_sampler is None:
                return [[index] for index in loader.sampler]
            return [list(batch) for batch in loader.batch_sampler]

    def _seeded(self, batches: list[list[Any]], *position: object) -> list[BatchSpec]:
        drawn: Counter[Any] = Counter()  # A sampler may draw a case twice, which must not give twins.

        def seed(index: Any) -> int:
            name = str(index)
            drawn[name] += 1
            return derive(self.seed, *position, name, drawn[name])

        return [[(index, seed(index)) for index in batch] for batch in batches]

    def _follow_changes(self) -> None:
        """A handler or callback may have changed the dataset, of which the cache and the workers hold copies."""
        supply = self._supply
        if self._running is not None and self.workers and self.loader.persistent_workers:
            return  # The bundle has asked for workers that keep their first copy.
        if supply.follow_changes:
            supply.follow_changes()
        held = supply.held_by_workers() if supply.held_by_workers else None
        if held is None or held != self._held_by_workers or supply.dataset is not self._loading.dataset:
            self.close()
            self._start_afresh()
        self._held_by_workers = held

    def _load(self, specs: Sequence[BatchSpec]) -> Iterator[Any]:
        self._follow_changes()
        self._specs[:] = specs
        if self._supply.thread_on:
            self._running = loaded_ahead(self._loading.__getitem__, specs, self._supply.thread_on)
        else:
            self._running = iter(self._source)
        loaded = zip(specs, self._running, strict=True)
        for spec, batch in sent_ahead(loaded, self.ahead_to) if self.ahead_to else loaded:
            self.current = spec
            if isinstance(batch, Failed):
                raise TrainingError(batch.message) from RuntimeError(batch.trace)
            yield batch


class TrainingBatches(Batches):
    """The rest of the current epoch, each time that it is iterated."""

    def __init__(self, loader: DataLoader, seed: int, ranks: Ranks, supply: LoaderOptions, state: Any) -> None:
        super().__init__(loader, seed, ranks, supply)
        self._state = state
        self._repeats = getattr(loader, "repeats", 1)
        samplers = (loader.sampler, loader.batch_sampler, getattr(loader.batch_sampler, "sampler", None))
        self._divided = ranks.size == 1 or any(hasattr(each, "num_replicas") for each in samplers)
        if not min(lengths := ranks.gather(len(self._pass(0)))):
            cases = len(loader.dataset)  # type: ignore[arg-type]
            raise InputError(
                f"The loader drops a batch that is not full, so its {cases} cases give none. Lower --batch-size."
                if cases
                else "The bundle found no cases to train on. Give them with --data, or name its folder with --set."
            )
        self._length = max(lengths)

    def __len__(self) -> int:
        return self._length

    def trial_batches(self, sizes: Iterable[int]) -> Iterator[Any]:
        """Yield a batch of each size, from the start of the first pass."""
        items = [item for spec in self._pass(0) for item in spec]
        for size in sizes:
            self.batch_size = size  # A GAN's trainer draws so many latent codes.
            yield from self._load([list(islice(cycle(items), size))])

    def _pass(self, number: int) -> list[BatchSpec]:
        specs = self._seeded(self._indices("train", number), "train", number)
        if self._divided or not specs:
            return specs
        share = -(-len(specs) // self.ranks.size)
        return [specs[(self.ranks.rank + i * self.ranks.size) % len(specs)] for i in range(share)]

    def __iter__(self) -> Iterator[Any]:
        first, length = self._state.iteration, self._state.epoch_length
        steps = Counter(step // self._repeats for step in range(first, first - first % length + length))
        passes = {number: self._pass(number) for number in {place // self._length for place in steps}}
        chosen = [(passes[place // self._length], place % self._length) for place in steps]
        batches = self._load([specs[place % len(specs)] for specs, place in chosen])
        for batch, repeats in zip(batches, steps.values(), strict=True):
            for _ in range(repeats):
                yield batch


class ValidationBatches(Batches):
    """This rank's share of the validation cases. Random transforms repeat themselves, so scores can be compared."""

    def __init__(self, loader: DataLoader, seed: int, ranks: Ranks, supply: LoaderOptions, divide: bool = True) -> None:
        super().__init__(loader, seed, ranks, supply)
        specs = self._seeded(self._indices("val", 0), "val")
        # With fewer batches than ranks, every rank validates all of them by itself.
        self.shared = ranks.size == 1 or (divide and len(specs) >= ranks.size)
        self._share = specs[ranks.rank :: ranks.size] if self.shared else specs

    def __len__(self) -> int:
        return len(self._share)

    def __iter__(self) -> Iterator[Any]:
        return self._load(self._share)


def seed_stream(loader: Any, seed: int) -> Callable[[Any], None]:
    """Return a handler that reseeds an unsupported loader at the start of each epoch, which is all that can be done."""

    def reseed(engine: Any) -> None:
        seed_host(epoch_seed := derive(seed, "stream", engine.state.epoch))
        set_rnd(getattr(loader, "dataset", None), epoch_seed)

    return reseed
