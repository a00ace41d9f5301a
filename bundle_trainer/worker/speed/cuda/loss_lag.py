"""Spare the host its waits for the GPU in a step: for the loss, the logs and the training accuracy."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from ignite.engine import Engine, Events
from ignite.metrics import Accuracy
from monai.engines import IterationEvents

from bundle_trainer.compat.ignite import add_first_handler, count_on_device, handlers_of, remove_handlers
from bundle_trainer.compat.monai import decollating_handler, postprocessing_of
from bundle_trainer.worker.cache.prefix import steps_within
from bundle_trainer.worker.context import WorkerContext
from bundle_trainer.worker.loop.training import Training
from bundle_trainer.worker.speed.common.watchers import REPORTERS, has_only_known_watchers
from bundle_trainer.worker.speed.unit import Unit, on_cuda

LAG = 16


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


class LaggingLoss(Unit[Training]):
    def applies(self, context: WorkerContext) -> bool:
        return on_cuda(context)

    def apply(self, training: Training) -> Iterator[str]:
        training.losses.lag = LAG
        yield f"each loss is read {LAG} steps late"
        if stop_reading_each_loss(training.trainer):
            yield f"the bundle logs every {LAG} steps"


class AccuracyOnDevice(Unit[Training]):
    def applies(self, context: WorkerContext) -> bool:
        return on_cuda(context)

    def apply(self, training: Training) -> Iterator[str]:
        for metric in handlers_of(training.trainer):
            if type(metric) is Accuracy:
                count_on_device(metric, training.device)
                yield "the training accuracy is counted on the GPU"
