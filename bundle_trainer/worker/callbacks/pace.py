"""Keep a kind of saving from taking more than its share of the time."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

SAVING_SHARE = 0.03


class Pace:
    def __init__(self) -> None:
        self._next = 0.0

    @property
    def due(self) -> bool:
        return time.monotonic() >= self._next

    @contextmanager
    def saving(self) -> Iterator[None]:
        start = time.monotonic()
        yield
        self._next = start + (time.monotonic() - start) / SAVING_SHARE
