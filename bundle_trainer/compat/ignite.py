"""Reach into Ignite: an engine's handlers and its run, a metric's input, and its view of the ranks."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import ignite.distributed.utils as ignite_dist
import torch
from ignite.engine import Engine, Events
from ignite.metrics import Accuracy, Metric

from bundle_trainer.compat.patching import replaced_attribute


def _owner(function: Any) -> Any:
    function = inspect.unwrap(function, stop=inspect.ismethod)  # Ignite wraps a handler whose event has a filter.
    return getattr(function, "__self__", function)


def handlers_of(engine: Engine, event: Any = None) -> list[Any]:
    """Return the objects that listen to an engine, or to one of its events. Ignite has no public way to list them."""
    heard = [entries for each, entries in engine._event_handlers.items() if event is None or each == event]
    owners = [_owner(function) for entries in heard for function, *_ in entries]
    return list({id(owner): owner for owner in owners}.values())


def detach(engine: Engine, handler: Any) -> None:
    for entries in engine._event_handlers.values():
        entries[:] = [entry for entry in entries if _owner(entry[0]) is not handler]


@contextmanager
def muted(evaluator: Engine) -> Iterator[None]:
    """Let an evaluator compute its metrics without its handlers acting on them, as a scheduler or early stop would."""
    ends = (Events.EPOCH_COMPLETED, Events.COMPLETED)
    before = {event: list(evaluator._event_handlers[event]) for event in ends}
    for event, entries in before.items():
        evaluator._event_handlers[event] = [entry for entry in entries if isinstance(_owner(entry[0]), Metric)]
    try:
        yield
    finally:
        evaluator._event_handlers.update(before)


def find_handler(engine: Engine, event: Any, qualified_name: str) -> Callable[..., Any] | None:
    """Return the function of that name among an event's handlers."""
    functions = (function for function, *_ in engine._event_handlers[event])
    return next((each for each in functions if getattr(each, "__qualname__", "") == qualified_name), None)


def add_first_handler(engine: Engine, event: Any, handler: Callable[[], None]) -> None:
    engine.add_event_handler(event, handler)
    entries = engine._event_handlers[event]
    entries.insert(0, entries.pop())


def remove_handlers(engine: Engine, event: Any) -> None:
    engine._event_handlers[event].clear()


def replace_run(engine: Engine, run: Callable[..., Any]) -> Callable[..., Any]:
    """Make whoever runs this engine call `run` instead. Return what they called until now."""
    before, engine.run = engine.run, run
    return before


def run_one_step(engine: Engine, batch: Any) -> Any:
    """Call an engine's step by itself, outside a run."""
    return engine._process_function(engine, batch)


def forget_failed_run(engine: Engine) -> None:
    """Let an engine start afresh after an error. Ignite would go on with the generator that has just failed."""
    engine._internal_run_generator = None


def convert_metric_input(metric: Metric, convert: Callable[[Any], Any]) -> None:
    """Apply `convert` after the metric's own `output_transform`."""
    own = metric._output_transform
    metric._output_transform = lambda output: convert(own(output))


def count_on_device(metric: Accuracy, device: torch.device) -> None:
    """Let an accuracy read nothing from the device until it is computed, not even to check its input."""
    update, compute = metric.update, metric.compute
    has_other_values = torch.zeros((), dtype=torch.bool, device=device)

    def note_values(output: Sequence[torch.Tensor]) -> None:
        for values in output:
            has_other_values.logical_or_((values != values**2).any().to(device))

    def update_there(output: Sequence[torch.Tensor]) -> None:
        metric._num_correct = metric._num_correct.to(device)  # A checkpoint restores it on the host.
        update(output)

    def check_and_compute() -> float:
        if has_other_values:
            raise ValueError("Accuracy takes predictions and labels of one shape only if they hold 0 and 1.")
        return compute()

    metric._device = device
    vars(metric).update(update=update_there, compute=check_and_compute, _check_binary_multilabel_cases=note_values)


@contextmanager
def as_single_process() -> Iterator[None]:
    """Let MONAI's and Ignite's metrics see no other ranks. A rank with no case would leave theirs waiting."""
    with (
        replaced_attribute(ignite_dist, "_model", ignite_dist._SerialModel()),
        replaced_attribute(ignite_dist, "_need_to_sync", False),
    ):
        yield
