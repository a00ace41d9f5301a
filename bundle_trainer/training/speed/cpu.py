"""Optimisations for the CPU: its allocator, and whole networks whose every layer is known."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from ignite.engine import Engine, Events
from monai import losses
from monai.engines import SupervisedEvaluator, SupervisedTrainer
from monai.inferers import SimpleInferer, SlidingWindowInferer
from monai.networks import eval_mode
from torch import nn

from bundle_trainer.components.parts import unwrap
from bundle_trainer.optimizations import layers, process
from bundle_trainer.optimizations.folding import for_inference, is_cpu_batch, is_known
from bundle_trainer.tensors import bare
from bundle_trainer.training.speed.unit import Unit, on_cpu
from bundle_trainer.training.worker.batches import Batches
from bundle_trainer.training.worker.context import WorkerContext
from bundle_trainer.training.worker.loop import TrainingLoop

_LOSSES = (losses.DiceLoss, losses.DiceCELoss, losses.DiceFocalLoss)


class KeepFreedMemory(Unit[TrainingLoop]):
    def applies(self, context: WorkerContext) -> bool:
        # A forked worker would make a heap that is written to again and again exist twice.
        loaders = [engine.data_loader for engine in context.engines]
        return on_cpu(context) and all(isinstance(each, Batches) and not each.workers for each in loaders)

    def apply(self, training: TrainingLoop) -> Iterator[str]:
        process.release_freed_memory()
        if process.keep_freed_memory():
            yield "freed memory is kept for the next step"


class _Folding:
    """Stands in for an evaluator's inferer, and hands it the folded network."""

    def __init__(self, inferer: Any) -> None:
        self.inferer = inferer
        self._twin: Callable[..., Any] | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__dict__.get("inferer"), name)

    def forget(self) -> None:
        self._twin = None

    def __call__(self, inputs: Any, network: Any, *args: Any, **kwargs: Any) -> Any:
        own = unwrap(network)
        if args or kwargs or not is_cpu_batch(inputs) or torch.is_autocast_enabled("cpu") or not is_known(own):
            return self.inferer(inputs, network, *args, **kwargs)
        self._twin = self._twin or for_inference(own)
        return self.inferer(inputs, self._twin)


def fold_for_validation(evaluator: Any) -> bool:
    fits = (
        type(evaluator) is SupervisedEvaluator
        and evaluator.mode is eval_mode
        and type(evaluator.inferer) in (SimpleInferer, SlidingWindowInferer)
        and is_known(unwrap(evaluator.network))
        and torch.backends.mkldnn.is_available()
    )
    if fits:
        evaluator.inferer = _Folding(evaluator.inferer)
        evaluator.add_event_handler(Events.EPOCH_STARTED | Events.EPOCH_COMPLETED, evaluator.inferer.forget)
    return fits


class _BareInferer(SimpleInferer):
    def __call__(self, inputs: Any, network: Any, *args: Any, **kwargs: Any) -> Any:
        if not is_cpu_batch(inputs) or not is_known(unwrap(network)):
            return network(inputs, *args, **kwargs)
        output = network(bare(inputs), *args, **kwargs)
        return [layers.like(each, inputs) for each in output] if type(output) is list else layers.like(output, inputs)


def train_on_bare_tensors(trainer: Engine) -> bool:
    """Put the metadata back after the network, instead of carrying it through each layer and through the loss."""
    fits = (
        type(trainer) is SupervisedTrainer
        and type(trainer.inferer) is SimpleInferer
        and is_known(unwrap(trainer.network))
    )
    if fits:
        trainer.inferer = _BareInferer()
        if type(trainer.loss_function) in _LOSSES:
            trainer.loss_function.register_forward_pre_hook(lambda _, args: tuple(map(bare, args)))
    return fits


class BareTraining(Unit[TrainingLoop]):
    def applies(self, context: WorkerContext) -> bool:
        return on_cpu(context)

    def apply(self, training: TrainingLoop) -> Iterator[str]:
        if train_on_bare_tensors(training.trainer):
            yield "no metadata inside the network"


class FoldedValidation(Unit[TrainingLoop]):
    def applies(self, context: WorkerContext) -> bool:
        return on_cpu(context)

    def apply(self, training: TrainingLoop) -> Iterator[str]:
        if fold_for_validation(training.evaluator):
            yield "a folded network for validation"


class QuickLayers(Unit[WorkerContext]):
    def applies(self, context: WorkerContext) -> bool:
        return on_cpu(context)

    def apply(self, context: WorkerContext) -> Iterator[str]:
        modules = [part for part in vars(context.trainer).values() if isinstance(part, nn.Module)]
        if rerouted := sum(map(layers.reroute_layers, modules)):
            yield f"quicker routes through {rerouted} layers"
