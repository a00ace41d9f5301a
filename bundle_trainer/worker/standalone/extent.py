"""Work out how long a `Trainer` runs, from data that may not know its own length."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sized
from contextlib import suppress
from typing import Any

from bundle_trainer.components.updates import require_count
from bundle_trainer.errors import InputError


def require_batches(data: Any) -> None:
    if isinstance(data, Mapping | str) or not isinstance(data, Iterable):
        raise InputError(f"The data must be an iterable of batches, such as a list, not a {type(data).__name__}.")


def length_of(data: Any) -> int | None:
    require_batches(data)
    length = None
    with suppress(TypeError):  # A DataLoader of a stream has the method, but no length.
        length = len(data) if isinstance(data, Sized) else None
    if length == 0:
        raise InputError("The data is empty. Give at least one batch.")
    return length


def extent(data: Any, epochs: int | None, iterations: int | None, accumulate: int) -> tuple[int | None, int]:
    """Return the length of an epoch, where that is known, and the number of epochs."""
    for name, count in (("epochs", epochs), ("iterations", iterations)):
        if count is not None:
            require_count(name, count)
    length = length_of(data)
    if length is not None:
        return length, epochs or math.ceil((iterations or length) / length)
    if iterations and not epochs:
        return iterations, 1
    if accumulate > 1:
        raise InputError("`accumulate` must know where the data ends. Give a list, or `iterations` alone.")
    if isinstance(data, Iterator) and (epochs or 1) > 1:
        raise InputError("The data can be read only once. For several epochs, give a list or a DataLoader.")
    return None, epochs or 1
