"""Optimisations for CUDA: fewer waits between host and GPU, cheaper arithmetic, and compiling."""

import logging
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from ignite.engine import Engine, Events
from ignite.metrics import Accuracy
from monai.data import ThreadDataLoader
from monai.engines import IterationEvents, SupervisedTrainer, default_prepare_batch
from monai.transforms import Randomizable
from monai.utils import TransformBackends

from bundle_trainer.compat.ignite import add_first_handler, count_on_device, handlers_of, remove_handlers
from bundle_trainer.compat.monai import decollating_handler, postprocessing_of
from bundle_trainer.compat.torch import map_leaves, run_what_fails_to_compile
from bundle_trainer.settings import Settings
from bundle_trainer.tensors import bare
from bundle_trainer.training.cache.dataset import CachedDataset
from bundle_trainer.training.cache.keys import PLAIN_DATASETS, is_monais_own, steps_within
from bundle_trainer.training.speed.steps import REPORTERS, has_only_known_watchers
from bundle_trainer.training.speed.unit import Feed, Unit, at_max, on_cuda
from bundle_trainer.training.worker.context import WorkerContext
from bundle_trainer.training.worker.loop import TrainingLoop

# The rest of the GPU's memory is for the network's activations.
_CACHE_SHARE = 0.25
LAG = 16
# Compiling takes a minute or two and saves a fraction of each step.
_WORTH_COMPILING = 30 * 60


def fits_on_device(cached: CachedDataset, free_bytes: int, taken: int = 0) -> bool:
    """Tell whether the cases fit on the GPU beside those `taken`, and every remaining transform runs there."""
    sizes = cached.stored_sizes()
    fits = len(sizes) == len(cached) and taken + sum(sizes.values()) < _CACHE_SHARE * free_bytes
    return fits and all(map(_runs_in_torch, cached.rest))


def _runs_in_torch(transform: Any) -> bool:
    """A `Lambda` claims to, whatever its function does."""
    return is_monais_own(transform) and TransformBackends.TORCH in getattr(transform, "backend", ())


class CasesOnDevice(Unit[Feed]):
    """Serves both engines, which share one part of the memory."""

    def __init__(self) -> None:
        self._taken = 0

    def applies(self, context: WorkerContext) -> bool:
        return on_cuda(context) and at_max(context) and not context.settings.workers

    def apply(self, feed: Feed) -> Iterator[str]:
        supply, device = feed.supply, feed.context.device
        if not feed.collates_plainly:  # The bundle's own code gets its cases on the host, as it was written for.
            return
        free_bytes, _ = torch.cuda.mem_get_info(device)
        if isinstance(supply.dataset, CachedDataset) and fits_on_device(supply.dataset, free_bytes, self._taken):
            self._taken += sum(supply.dataset.stored_sizes().values())
            supply.dataset.hold_on(device)
            supply.on_device, supply.workers, supply.pinned = True, 0, False
            yield f"{feed.side} cases and their augmentation on the GPU"


class LoadingThread(Unit[Feed]):
    """Gives a `ThreadDataLoader` its thread, where that cannot change what either thread draws."""

    def applies(self, context: WorkerContext) -> bool:
        return on_cuda(context)

    def apply(self, feed: Feed) -> Iterator[str]:
        loader, evaluator = feed.loader, feed.context.evaluator
        if not isinstance(loader, ThreadDataLoader) or feed.supply.workers or feed.engine is evaluator:
            return
        is_plain = feed.collates_plainly and type(loader.dataset) in PLAIN_DATASETS
        steps = steps_within(loader.dataset.transform) if is_plain else []
        validated = getattr(getattr(evaluator and evaluator.data_loader, "dataset", None), "transform", None)
        shares_draws = any(isinstance(step, Randomizable) for step in steps_within(validated))
        if is_plain and not shares_draws and all(map(_keeps_to_itself, steps)):
            feed.supply.thread_on = feed.context.device
            yield "training batches loaded by a thread"


def _keeps_to_itself(step: Any) -> bool:
    """MONAI's transforms draw from their own generators. One of them turns metadata off for the whole process."""
    is_known = is_monais_own(step) or type(step).__module__.startswith("bundle_trainer.")
    return is_known and "LowResolution" not in type(step).__name__


class PinnedBatches(Unit[Feed]):
    def applies(self, context: WorkerContext) -> bool:
        return on_cuda(context)

    def apply(self, feed: Feed) -> Iterator[str]:
        supply = feed.supply
        # Pinning takes a thread beside the workers; without workers it would only add a copy.
        if not (supply.workers or supply.pinned):
            return
        supply.pinned = True
        yield f"pinned {feed.side} batches"
        if feed.context.settings.non_blocking is not False and feed.engine.prepare_batch is default_prepare_batch:
            supply.ahead_to = feed.context.device
            yield f"{feed.side} batches sent ahead of their step"


def stop_reading_each_loss(trainer: Engine) -> bool:
    """Where nothing but logs looks at a step's loss, leave it on the device, and log every `LAG`-th step.

    MONAI reads the loss as it splits a step's output into items. A trainer with other code than MONAI's in its
    handlers, metrics or postprocessing is left as it is, since that may count on a number.
    """
    present, postprocessing = handlers_of(trainer), postprocessing_of(trainer)
    reporters = [part for part in present if type(part) in REPORTERS]
    if not has_only_known_watchers(trainer):
        return False
    if any("loss" in getattr(step, "keys", ()) for step in steps_within(postprocessing)):
        return False
    if postprocessing is None and not any(type(part) is Accuracy for part in present):
        remove_handlers(trainer, IterationEvents.MODEL_COMPLETED)
        for reporter in reporters:
            reporter.output_transform = partial(_as_one_item, reporter.output_transform)
    elif decollating_handler(trainer):
        _split_all_but_the_loss(trainer)
    for reporter in reporters:
        if reporter.iteration_log is True:
            trainer.remove_event_handler(reporter.iteration_completed, Events.ITERATION_COMPLETED)
            trainer.add_event_handler(Events.ITERATION_COMPLETED(every=LAG), reporter.iteration_completed)
    return True


def _as_one_item(read: Callable[[Any], Any], output: Any) -> Any:
    """Of a batch that was not split, `from_engine` gives a tuple, which no reporter logs."""
    return read([output])


def _split_all_but_the_loss(trainer: Engine) -> None:
    held = []

    def take_out() -> None:
        held.append(trainer.state.output.pop("loss").detach())

    def put_back() -> None:
        loss = held.pop()
        for item in trainer.state.output:
            item["loss"] = loss

    add_first_handler(trainer, IterationEvents.MODEL_COMPLETED, take_out)
    trainer.add_event_handler(IterationEvents.MODEL_COMPLETED, put_back)


class LaggingLoss(Unit[TrainingLoop]):
    def applies(self, context: WorkerContext) -> bool:
        return on_cuda(context)

    def apply(self, training: TrainingLoop) -> Iterator[str]:
        training.losses.lag = LAG
        yield f"each loss is read {LAG} steps late"
        if stop_reading_each_loss(training.trainer):
            yield f"the bundle logs every {LAG} steps"


class AccuracyOnDevice(Unit[TrainingLoop]):
    def applies(self, context: WorkerContext) -> bool:
        return on_cuda(context)

    def apply(self, training: TrainingLoop) -> Iterator[str]:
        for metric in handlers_of(training.trainer):
            if type(metric) is Accuracy:
                count_on_device(metric, training.device)
                yield "the training accuracy is counted on the GPU"


def with_gpu_defaults(settings: Settings, bfloat16: bool) -> Settings:
    """Choose mixed precision and channels-last where the user has not chosen."""
    changes: dict[str, Any] = {"channels_last": settings.channels_last is not False}
    if settings.amp is not False and settings.amp_dtype is None:
        changes["amp_dtype"] = "bfloat16" if bfloat16 else "float16"
    return settings.replace(**changes)


class MixedPrecision(Unit[WorkerContext]):
    def applies(self, context: WorkerContext) -> bool:
        return on_cuda(context) and at_max(context)

    def apply(self, context: WorkerContext) -> Iterator[str]:
        since_ampere = torch.cuda.get_device_capability(context.device)[0] >= 8
        context.settings = with_gpu_defaults(context.settings, bfloat16=since_ampere)
        if context.settings.amp_dtype:
            yield f"mixed precision in {context.settings.amp_dtype}"
        if context.settings.channels_last:
            yield "channels-last"


class FastKernels(Unit[WorkerContext]):
    def applies(self, context: WorkerContext) -> bool:
        return on_cuda(context) and at_max(context)

    def apply(self, context: WorkerContext) -> Iterator[str]:
        context.cleanup.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        torch.set_float32_matmul_precision("high")
        if context.settings.deterministic:
            yield "TF32"
        else:
            torch.backends.cudnn.deterministic, torch.backends.cudnn.benchmark = False, True
            yield "TF32 and cuDNN autotuning"


class CompileWhenLong:
    """A callback that compiles the network once the first epoch has shown that the run is long enough."""

    def __init__(self, backend: str = "inductor") -> None:
        self.backend = backend
        self._decided = False

    def on_epoch_end(self, training: TrainingLoop) -> None:
        trainer, state = training.trainer, training.trainer.state
        if self._decided or type(trainer) is not SupervisedTrainer or trainer.compile or not state.epoch_length:
            return
        self._decided = True
        left = (state.max_epochs * state.epoch_length - state.iteration) * training.seconds["compute"] / training.steps
        if training.ranks.of_first(left > _WORTH_COMPILING):
            run_what_fails_to_compile()
            trainer.inferer = _with_compiled(trainer.inferer, torch.compile(trainer.network, backend=self.backend))
            logging.getLogger("bundle_trainer").info("Speed: torch.compile")


def _with_compiled(inferer: Callable[..., Any], compiled: Callable[..., Any]) -> Callable[..., Any]:
    """The compiler needs plain tensors. MONAI's own `compile` flag gives it those, but fails for a batch above 1."""

    def infer(inputs: Any, _: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        inputs, args, kwargs = map_leaves(torch.Tensor, bare, (inputs, args, kwargs))
        return inferer(inputs, compiled, *args, **kwargs)

    return infer


class Compile(Unit[TrainingLoop]):
    def applies(self, context: WorkerContext) -> bool:
        return on_cuda(context) and at_max(context)

    def apply(self, training: TrainingLoop) -> Iterator[str]:
        training.callbacks.append(CompileWhenLong())
        yield from ()  # The callback says so if it compiles.
