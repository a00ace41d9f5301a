"""Spend less in each step, on any device: on metadata, outputs, the optimizer and DDP's search."""

import inspect
import logging
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from ignite.engine import Engine, Events
from ignite.metrics import Accuracy
from monai import handlers
from monai.data import MetaTensor, list_data_collate
from monai.engines import IterationEvents, SupervisedTrainer, default_prepare_batch
from monai.inferers import SimpleInferer
from monai.transforms import Activationsd, AsDiscreted, EnsureTyped

from bundle_trainer.compat.ignite import add_first_handler, convert_metric_input, handlers_of
from bundle_trainer.compat.monai import is_housekeeping, postprocessing_of, takes_own_step
from bundle_trainer.compat.process_state import own_generators
from bundle_trainer.compat.torch import has_forward_hooks, leaves_of, map_leaves, retire_ddp, switch_to_fused
from bundle_trainer.components.parts import unwrap
from bundle_trainer.optimizations.bare_steps import bare_steps
from bundle_trainer.tensors import bare
from bundle_trainer.training.cache.dataset import CachedDataset
from bundle_trainer.training.cache.keys import is_monais_own, steps_within
from bundle_trainer.training.speed.unit import Feed, Unit, at_max, on_cpu, on_cuda
from bundle_trainer.training.worker.context import WorkerContext
from bundle_trainer.training.worker.loop import TrainingLoop
from bundle_trainer.training.worker.precision import scale_nothing, widen_outputs
from bundle_trainer.training.worker.ranks import AddedDDP

REPORTERS = (handlers.StatsHandler, handlers.TensorBoardStatsHandler)
_BLIND = (handlers.LrScheduleHandler, handlers.ValidationHandler, handlers.CheckpointSaver, handlers.LogfileHandler)
_TRIALS = 3
_FEW_WEIGHTS = 2**21


def has_only_known_watchers(trainer: Engine) -> bool:
    """Any other code in its handlers, metrics or postprocessing may count on all that a stock step gives."""

    def is_known(part: Any) -> bool:
        if type(part) in (*REPORTERS, *_BLIND, Accuracy):
            functions = filter(inspect.isroutine, vars(part).values())
            return all(str(each.__module__).startswith(("monai.", "ignite.")) for each in functions)
        return part in (trainer, scale_nothing, widen_outputs) or is_housekeeping(part)

    return (
        type(trainer) is SupervisedTrainer
        and all(map(is_known, handlers_of(trainer)))
        and all(map(is_monais_own, steps_within(postprocessing_of(trainer))))
    )


def nothing_reads_metadata(trainer: Any) -> bool:
    if not has_only_known_watchers(trainer) or not takes_own_step(trainer):
        return False
    network, ending = unwrap(trainer.network), steps_within(postprocessing_of(trainer))
    return (
        trainer.prepare_batch is default_prepare_batch
        and type(trainer.inferer) is SimpleInferer
        and all(type(step) in (Activationsd, AsDiscreted, EnsureTyped) for step in ending)
        and not any(any(getattr(step, "other", ())) for step in ending)
        and all(map(_is_from_libraries, (network, trainer.loss_function)))
        and not any(map(has_forward_hooks, network.modules()))
    )


def _is_from_libraries(module: Any) -> bool:
    own = ("monai.", "torch.", "bundle_trainer.optimizations.")
    return isinstance(module, torch.nn.Module) and all(
        type(each).__module__.startswith(own) for each in module.modules()
    )


def drop_metadata(cached: CachedDataset) -> bool:
    """Let a dataset give bare tensors, if its random transforms allow that, and a trial gives equal voxels."""
    steps = bare_steps(cached.rest)
    for seed in range(_TRIALS if steps is not None else 0):
        cached.bare_steps = None
        try:
            expected = _drawn(cached, seed)
            cached.bare_steps = steps
            torch.testing.assert_close(_drawn(cached, seed), expected, rtol=0, atol=0, equal_nan=True)
        except Exception:  # If the case is at fault, training meets the same error, and explains it.
            cached.bare_steps = None
            break
    return cached.bare_steps is not None


def _drawn(cached: CachedDataset, seed: int) -> list[torch.Tensor]:
    with own_generators():
        torch.default_generator.manual_seed(seed)
        cached.transform.set_random_state(seed)
        return [bare(each) for each in leaves_of(cached[0]) if isinstance(each, torch.Tensor)]


class BatchesWithoutMetadata(Unit[Feed]):
    def apply(self, feed: Feed) -> Iterator[str]:
        dataset, context = feed.supply.dataset, feed.context
        if feed.engine is not context.trainer or context.has_own_callbacks or not isinstance(dataset, CachedDataset):
            return
        is_free = feed.loader.collate_fn is list_data_collate and nothing_reads_metadata(context.trainer)
        if is_free and drop_metadata(dataset):
            yield "training batches without metadata"


def score_bare_tensors(engine: Engine) -> bool:
    metrics = [each for each in handlers_of(engine) if type(each) is Accuracy]
    for metric in metrics:
        convert_metric_input(metric, lambda inputs: map_leaves(MetaTensor, bare, inputs))
    return bool(metrics)


def drop_last_validation_case(trainer: Engine, evaluator: Engine) -> None:
    """An evaluator would hold its last whole volume, with the prediction, through all of the next epoch."""

    def drop() -> None:
        evaluator.state.batch = evaluator.state.output = None

    trainer.add_event_handler(Events.EPOCH_STARTED, drop)


class BareAccuracy(Unit[TrainingLoop]):
    def apply(self, training: TrainingLoop) -> Iterator[str]:
        for engine in training.context.engines:
            if score_bare_tensors(engine):
                yield "accuracy without metadata"


class DropLastCase(Unit[TrainingLoop]):
    def applies(self, context: WorkerContext) -> bool:
        return context.evaluator is not None

    def apply(self, training: TrainingLoop) -> Iterator[str]:
        drop_last_validation_case(training.trainer, training.evaluator)
        yield "the last validation case is let go"


def _adams(parts: Iterable[Any]) -> list[Any]:
    return [each for each in parts if type(each) in (torch.optim.Adam, torch.optim.AdamW)]


def update_together(parts: Iterable[Any]) -> bool:
    """Choose torch's `foreach`, as it does itself on a GPU. On the CPU, the results are the same to the bit."""
    groups = [group for each in _adams(parts) for group in each.param_groups]
    free = [group for group in groups if group["foreach"] is group["fused"] is None and not group["differentiable"]]
    # It keeps a copy of all the moments at once, and takes no rate that is a tensor.
    free = [group for group in free if sum(each.numel() for each in group["params"]) < _FEW_WEIGHTS]
    free = [group for group in free if not any(map(torch.is_tensor, (group["lr"], *group["betas"])))]
    for group in free:
        group["foreach"] = True
    return bool(free)


def fuse_optimizers(parts: Iterable[Any]) -> bool:
    """Update all parameters in one kernel. With a scaler, that also spares the host a wait in each step.

    Not SGD, whose fused momentum stays uninitialised when the scaler skips the first step.
    """
    fused = False
    for optimizer in _adams(parts):
        if optimizer.state:
            continue
        groups = optimizer.param_groups
        chosen = any(group["foreach"] or group["fused"] is not None or group["differentiable"] for group in groups)
        if not chosen and all(each.is_floating_point() for group in groups for each in group["params"]):
            switch_to_fused(optimizer)
            fused = True
    return fused


class UpdateTogether(Unit[WorkerContext]):
    def applies(self, context: WorkerContext) -> bool:
        return on_cpu(context) and not at_max(context)

    def apply(self, context: WorkerContext) -> Iterator[str]:
        if update_together(vars(context.trainer).values()):
            yield "Adam updates all tensors in one call"


class FusedOptimizers(Unit[WorkerContext]):
    def applies(self, context: WorkerContext) -> bool:
        return at_max(context) and context.device.type != "mps"

    def apply(self, context: WorkerContext) -> Iterator[str]:
        if fuse_optimizers(vars(context.trainer).values()):
            yield "fused optimizers"


class _Watch:
    """Notes which parameters each backward pass reaches.

    Without its search, DDP would wait for ever for one that a later step leaves out. That one then gets a gradient of
    zero, as it has on one device.
    """

    def __init__(self, training: TrainingLoop) -> None:
        self._training = training
        self._parameters = [each for each in training.trainer.network.parameters() if each.requires_grad]
        self._reached: set[int] = set()
        self._left_some_out = False
        self._searches = True
        self._hooks = [each.register_post_accumulate_grad_hook(self._note) for each in self._parameters]
        add_first_handler(training.trainer, IterationEvents.BACKWARD_COMPLETED, self._after_backward)
        training.trainer.add_event_handler(Events.ITERATION_COMPLETED, self._decide)

    def _note(self, parameter: torch.Tensor) -> None:
        self._reached.add(id(parameter))

    def _after_backward(self) -> None:
        if unused := [each for each in self._parameters if id(each) not in self._reached]:
            self._left_some_out = True
            if not self._searches:
                _give_zeros(unused)
        self._reached.clear()

    def _decide(self) -> None:
        training = self._training
        if training.steps != 1:
            return
        if any(training.ranks.gather(self._left_some_out)):
            for hook in self._hooks:
                hook.remove()
            return
        retire_ddp(training.trainer.network)
        training.trainer.network = AddedDDP(training.trainer.network.module, training.device, searches=False)
        self._searches = False
        logging.getLogger("bundle_trainer").info("Speed: DDP does not search for unused parameters")


def _give_zeros(parameters: list[torch.nn.Parameter]) -> None:
    frozen_since = [each.requires_grad_() for each in parameters if not each.requires_grad]
    torch.autograd.backward(parameters, [torch.zeros_like(each) for each in parameters])
    for each in frozen_since:
        each.requires_grad_(False)


class SearchOnlyIfNeeded(Unit[TrainingLoop]):
    def applies(self, context: WorkerContext) -> bool:
        # Without the search, DDP regroups its sums after one step. Three terms would then round otherwise on a resume.
        may_round_otherwise = on_cuda(context) and not context.settings.deterministic
        is_ours = type(getattr(context.trainer, "network", None)) is AddedDDP
        return is_ours and not context.trainer.optim_set_to_none and (context.ranks.size == 2 or may_round_otherwise)

    def apply(self, training: TrainingLoop) -> Iterator[str]:
        _Watch(training)
        yield from ()  # It says so once the first step has shown it.
