"""Reseed MONAI's random transforms in place. Their own way builds a new generator for each, at ten times the cost."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from monai.transforms import Compose, Randomizable
from monai.utils import MAX_SEED


def _inner(part: Any) -> Iterator[Any]:
    for value in vars(part).values():
        yield from (each for each in (value if type(value) in (list, tuple) else [value]) if _is_random(each))


def _is_random(part: Any) -> bool:
    return isinstance(part, Randomizable)


def _family(part: Any) -> list[Any]:
    return [part, *(each for inner in _inner(part) for each in _family(inner))]


def _in_place(part: Any) -> Callable[[int], None]:
    """A `Compose` draws a seed for each of its transforms. Any other passes its own seed on to those within it."""
    composes = isinstance(part, Compose)
    inner = [_in_place(each) for each in (filter(_is_random, part.transforms) if composes else _inner(part))]

    def reseed(seed: int) -> None:
        if "R" in vars(part):  # Otherwise it is the generator of the class, which MONAI leaves alone too.
            part.R.seed(seed % MAX_SEED)
        for each in inner:
            each(int(part.R.randint(MAX_SEED, dtype="uint32")) if composes else seed)

    return reseed


def reseeder(part: Any, in_place: bool = True) -> Callable[[int], object]:
    """Return a function with the effect of `part.set_random_state`: a quick one, if a trial shows that it has."""

    def stock(seed: int) -> None:
        part.set_random_state(seed=seed)

    def after(reseed: Callable[[int], None], seed: int) -> list[int]:
        reseed(seed)
        return [int(each.R.randint(MAX_SEED, dtype="uint32")) for each in family]

    if not in_place or not isinstance(part, Compose):
        return stock
    family = _family(part)
    # Only MONAI's own are known to keep all their random state in `R`.
    known = all(type(each).set_random_state.__module__.startswith("monai.") for each in family)
    if not known or not all(type(each.R) is np.random.RandomState for each in family):
        return stock
    quick, expected = _in_place(part), after(stock, 1)
    stock(2)
    return quick if after(quick, 1) == expected else stock
