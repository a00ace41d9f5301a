"""Spend less on a step's output: on its metadata, and on holding it."""

import copy
from collections.abc import Iterator
from typing import Any

from ignite.engine import Engine, Events
from ignite.metrics import Accuracy
from monai.data import MetaTensor, decollate_batch, get_track_meta
from monai.engines import IterationEvents

from bundle_trainer.compat.ignite import convert_metric_input, handlers_of, replace_handler
from bundle_trainer.compat.monai import decollating_handler
from bundle_trainer.compat.torch import map_leaves
from bundle_trainer.tensors import bare
from bundle_trainer.worker.context import WorkerContext
from bundle_trainer.worker.loop.training import Training
from bundle_trainer.worker.speed.unit import Unit


def _split(value: Any, metas: dict[int, list[Any]]) -> Any:
    if type(value) is not MetaTensor or not value.is_batch or value.ndim < 2:
        return decollate_batch(value)
    if id(value.meta) not in metas:
        metas[id(value.meta)] = decollate_batch(value.meta)
    items = [each.as_subclass(MetaTensor).copy_meta_from(value, copy_attr=False) for each in bare(value).detach()]
    if len(metas[id(value.meta)]) != len(items):
        return decollate_batch(value)
    for item, meta in zip(items, metas[id(value.meta)], strict=True):
        item.meta = {key: copy.copy(each) if type(each) in (list, dict) else each for key, each in meta.items()}
        item.is_batch = False
    for item, operations in zip(items, value.applied_operations, strict=False):
        item.applied_operations = operations
    return items


def _items(batch: Any, metas: dict[int, list[Any]]) -> list[dict[Any, Any]] | None:
    """Return what `decollate_batch` would, or None for anything but a dict of equally long lists and of numbers."""
    if type(batch) is not dict:
        return None
    parts = {key: _split(value, metas) for key, value in batch.items()}
    sizes = {len(each) for each in parts.values() if type(each) is list}
    if len(sizes) != 1 or not all(type(each) in (list, float, int, str) for each in parts.values()):
        return None
    return [{key: each[at] if type(each) is list else each for key, each in parts.items()} for at in range(*sizes)]


def split_metadata_once(engine: Engine) -> bool:
    """The batch, the image and the prediction share their metadata, which MONAI takes apart twice for each of them."""
    stock = decollating_handler(engine)
    if stock is None:
        return False

    def split(engine: Engine) -> None:
        metas: dict[int, list[Any]] = {}
        batch, output = _items(engine.state.batch, metas), _items(engine.state.output, metas)
        if batch and output and get_track_meta():
            engine.state.batch, engine.state.output = batch, output
        else:
            stock(engine)

    replace_handler(engine, IterationEvents.MODEL_COMPLETED, stock, split)
    return True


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


class LessMetadata(Unit[Training]):
    def apply(self, training: Training) -> Iterator[str]:
        for engine in training.context.engines:
            if split_metadata_once(engine):
                yield "a batch's metadata is split once"
            if score_bare_tensors(engine):
                yield "accuracy without metadata"


class DropLastCase(Unit[Training]):
    def applies(self, context: WorkerContext) -> bool:
        return context.evaluator is not None

    def apply(self, training: Training) -> Iterator[str]:
        drop_last_validation_case(training.trainer, training.evaluator)
        yield "the last validation case is let go"
