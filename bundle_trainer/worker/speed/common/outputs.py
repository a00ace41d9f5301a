"""Spend less on a step's output: on its metadata, and on holding it."""

from collections.abc import Iterator

from ignite.engine import Engine, Events
from ignite.metrics import Accuracy
from monai.data import MetaTensor

from bundle_trainer.compat.ignite import convert_metric_input, handlers_of
from bundle_trainer.compat.torch import map_leaves
from bundle_trainer.tensors import bare
from bundle_trainer.worker.context import WorkerContext
from bundle_trainer.worker.loop.training import Training
from bundle_trainer.worker.speed.unit import Unit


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


class BareAccuracy(Unit[Training]):
    def apply(self, training: Training) -> Iterator[str]:
        for engine in training.context.engines:
            if score_bare_tensors(engine):
                yield "accuracy without metadata"


class DropLastCase(Unit[Training]):
    def applies(self, context: WorkerContext) -> bool:
        return context.evaluator is not None

    def apply(self, training: Training) -> Iterator[str]:
        drop_last_validation_case(training.trainer, training.evaluator)
        yield "the last validation case is let go"
