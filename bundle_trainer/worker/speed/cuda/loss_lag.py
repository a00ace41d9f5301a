"""Spare the host its wait for the GPU's loss after each step."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from ignite.engine import Engine, Events
from monai import handlers
from monai.engines import IterationEvents, SupervisedTrainer

from bundle_trainer.compat.ignite import handlers_of, remove_handlers
from bundle_trainer.compat.monai import is_housekeeping
from bundle_trainer.worker.context import WorkerContext
from bundle_trainer.worker.loop.precision import scale_nothing, widen_outputs
from bundle_trainer.worker.loop.training import Training
from bundle_trainer.worker.speed.unit import Unit, on_cuda

LAG = 16
_REPORTERS = (handlers.StatsHandler, handlers.TensorBoardStatsHandler)
_BLIND = (handlers.LrScheduleHandler, handlers.ValidationHandler, handlers.CheckpointSaver, handlers.LogfileHandler)


def stop_reading_each_loss(trainer: Engine) -> bool:
    """Where nothing but logs looks at a step's output, stop splitting it into items, and log every `LAG`-th step.

    A trainer with postprocessing, metrics or handlers of its own is left as it is.
    """

    def is_known(part: Any) -> bool:
        is_ours = part in (trainer, scale_nothing, widen_outputs)
        return is_ours or is_housekeeping(part) or type(part) in (*_REPORTERS, *_BLIND)

    present = handlers_of(trainer)
    reporters = [part for part in present if type(part) in _REPORTERS]
    # `from_engine` can read a whole batch as one item. A function of the bundle's may not.
    readable = all(not each.iteration_log or "from_engine" in repr(each.output_transform) for each in reporters)
    if type(trainer) is not SupervisedTrainer or not all(map(is_known, present)) or not readable:
        return False
    remove_handlers(trainer, IterationEvents.MODEL_COMPLETED)
    for reporter in reporters:
        reporter.output_transform = partial(_as_one_item, reporter.output_transform)
        if reporter.iteration_log is True:
            trainer.remove_event_handler(reporter.iteration_completed, Events.ITERATION_COMPLETED)
            trainer.add_event_handler(Events.ITERATION_COMPLETED(every=LAG), reporter.iteration_completed)
    return True


def _as_one_item(read: Callable[[Any], Any], output: Any) -> Any:
    """Of a batch that was not split, `from_engine` gives a tuple, which no reporter logs."""
    return read([output])


class LaggingLoss(Unit[Training]):
    def applies(self, context: WorkerContext) -> bool:
        return on_cuda(context)

    def apply(self, training: Training) -> Iterator[str]:
        if stop_reading_each_loss(training.trainer):
            training.losses.lag = LAG
            yield f"the loss is read every {LAG} steps"
