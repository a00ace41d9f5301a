"""Look inside built engines, at their handlers."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ignite.engine import Engine, Events
from ignite.metrics import Metric


def _owner(function: Any) -> Any:
    function = inspect.unwrap(function)  # Ignite wraps a handler whose event has a filter.
    return getattr(function, "__self__", function)


def handlers_of(engine: Engine) -> list[Any]:
    """Return the objects that listen to an engine. Ignite has no public way to list them."""
    owners = [_owner(function) for entries in engine._event_handlers.values() for function, *_ in entries]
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
