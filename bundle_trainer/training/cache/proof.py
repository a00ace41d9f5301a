"""Compute a case afresh, since some of MONAI's transforms draw random numbers without saying so."""

import pickle
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from monai.transforms import Randomizable

from bundle_trainer import failures
from bundle_trainer.compat.process_state import own_generators
from bundle_trainer.tensors import bare
from bundle_trainer.training.cache import entry
from bundle_trainer.training.cache.dataset import CachedDataset

# Of an array's largest value. Sums round differently with other threads, or on another machine.
_ROUNDING = 1e-5


def fault_of(cached: CachedDataset, rank: int = 0) -> str | None:
    """Try a small stored case, which is another for each rank. Return why the entries cannot be used, if so."""
    sizes = cached.stored_sizes()
    indices = sorted(sizes, key=sizes.__getitem__) or range(len(cached))
    with own_generators(), _own_shared_generator():
        return _try_case(cached, indices[rank % len(indices)]) if indices else None


def _try_case(cached: CachedDataset, index: int) -> str | None:
    name, stored = failures.case_name(cached, index), cached.stored(index)
    try:
        first, drew = _afresh(cached, index)
        matches = stored is not None and _same(first, stored)
        if drew or not matches:  # An entry that matches is itself a second computation.
            second, drew = _afresh(cached, index)  # The first draw may have been that of an import.
            if drew:
                return "the transforms that it would keep draw random numbers"
            if not _same(first, second):
                return f"the transforms that it would keep gave two different results for {name}"
    except Exception as error:
        # Without an entry to hide it, training meets the same error, and explains it.
        return None if stored is None else f"{name} can no longer be computed ({failures.cause(error)})"
    if stored is None:
        cached.keep(index, first)
    elif not matches:
        return f"the transforms now give another result for {name}. Empty it with `bt cache --clear`"
    return None


def _afresh(cached: CachedDataset, index: int) -> tuple[Any, bool]:
    """Return a case as its entry would give it, and whether a shared generator was used for it."""
    before = _generator_states()
    item = entry.decode(entry.encode(cached.compute(index)))
    return item, _generator_states() != before


def _generator_states() -> bytes:
    states = random.getstate(), np.random.get_state(), torch.get_rng_state().numpy(), Randomizable.R.get_state()
    return pickle.dumps(states)


@contextmanager
def _own_shared_generator() -> Iterator[None]:
    """Put back the generator of all of MONAI's transforms that nobody has seeded."""
    state = Randomizable.R.get_state()
    try:
        yield
    finally:
        Randomizable.R.set_state(state)


def _same(one: Any, other: Any) -> bool:
    if type(one) is not type(other):
        return False
    if isinstance(one, dict):
        return one.keys() == other.keys() and all(_same(one[key], other[key]) for key in one)
    if isinstance(one, list | tuple):
        return len(one) == len(other) and all(map(_same, one, other))
    if isinstance(one, torch.Tensor):
        return _same(bare(one).numpy(), bare(other).numpy()) and _same(vars(one), vars(other))
    if isinstance(one, np.ndarray | np.generic | float):
        return _same_numbers(np.asarray(one), np.asarray(other))
    return bool(one == other)


def _same_numbers(one: np.ndarray, other: np.ndarray) -> bool:
    if (one.dtype, one.shape) != (other.dtype, other.shape):
        return False
    if np.array_equal(one, other):
        return True
    if one.dtype.kind not in "fc":
        return False
    largest = np.abs(one[np.isfinite(one)]).max(initial=0)
    return np.allclose(one, other, rtol=0, atol=_ROUNDING * largest, equal_nan=True)
