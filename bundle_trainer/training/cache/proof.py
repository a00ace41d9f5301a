"""Compute cases afresh, and hold them against themselves and against their entries. This catches what no key can."""

import pickle
import random
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from monai.transforms import Randomizable

from bundle_trainer import failures
from bundle_trainer.compat.process_state import own_generators
from bundle_trainer.tensors import bare
from bundle_trainer.training.cache import entry
from bundle_trainer.training.cache.dataset import CachedDataset

# CPU seconds. Once they are spent, only what is needed for an answer is still computed.
_BUDGET = 0.25
# Of an array's largest value. Sums round differently with other threads, or on another machine.
_ROUNDING = 1e-5


@dataclass(frozen=True)
class Fault:
    """Why the entries cannot be used. If they are only `stale`, new ones will do."""

    reason: str
    stale: bool = False


def prove(cached: CachedDataset, rank: int = 0, ranks: int = 1) -> Fault | None:
    """Try this rank's smallest stored case, and more of them if they are quick and pass through the user's code."""
    deadline = time.process_time() + _BUDGET
    if changed := cached.ledger.outdated():
        return Fault(f"{changed} has changed", stale=True)
    sizes = cached.stored_sizes()
    indices = sorted(sizes, key=sizes.__getitem__) or list(range(len(cached)))
    share = indices[rank::ranks] or indices[:1]
    with own_generators(), _own_shared_generator():
        for index in share if sizes and cached.own_code else share[:1]:
            if fault := _try_case(cached, index, deadline):
                return fault
            if time.process_time() > deadline:
                break
    return None


def _try_case(cached: CachedDataset, index: int, deadline: float) -> Fault | None:
    name, stored = failures.case_name(cached, index), cached.stored(index)
    try:
        first, drew = _afresh(cached, index)
        matches = stored is not None and _same(first, stored)
        # An entry that matches is itself a second computation, which a large case need not repeat.
        if drew or not matches or time.process_time() < deadline:
            second, drew = _afresh(cached, index)  # The first draw may have been that of an import.
            if drew:
                return Fault("the transforms that it would keep draw random numbers")
            if not _same(first, second):
                return Fault(f"the transforms that it would keep gave two different results for {name}")
    except Exception as error:
        # Without an entry to hide it, training meets the same error, and explains it.
        return None if stored is None else Fault(f"{name} can no longer be computed ({failures.cause(error)})")
    if stored is None:
        cached.keep(index, first)
    elif not matches:
        return Fault(f"the transforms now give another result for {name}", stale=True)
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
