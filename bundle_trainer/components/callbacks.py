"""The hooks, and the collection that checks callbacks and keeps them in the order in which they run."""

import inspect
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from bundle_trainer.errors import InputError, suggest

# In the order of a run. docs/extending.md says when each fires.
HOOKS = (
    "on_process_start",
    "on_train_begin",
    "on_baseline_end",
    "on_epoch_begin",
    "on_batch_begin",
    "on_gradients",
    "on_optimizer_step",
    "on_batch_end",
    "on_eval_begin",
    "on_prediction",
    "on_validation_end",
    "on_eval_end",
    "on_epoch_trained",
    "on_epoch_end",
    "on_epoch_record",
    "on_interrupt",
    "on_train_end",
)


def name_of(callback: Any) -> str:
    return (callback if isinstance(callback, type) else type(callback)).__name__


def declared(callback: Any, name: str, default: Any = None) -> Any:
    """Return an attribute of a callback or of its class, which cannot tell the value of a property."""
    value = getattr(callback, name, default)
    return default if inspect.isdatadescriptor(value) else value


def check(callback: Any) -> None:
    """Refuse a callback, or its class, that would fail later or never be called."""
    name = name_of(callback)
    methods = [each for each in dir(callback) if each.startswith("on_") and callable(getattr(callback, each))]
    faults = [f"{each} is no hook. {suggest(each, HOOKS)}" for each in methods if each not in HOOKS]
    for hook in HOOKS:
        if declared(callback, hook) is not None and not _takes_one(callback, hook):
            faults.append(f"{hook} must be a plain method with one argument: def {hook}(self, training).")
    order, rank = declared(callback, "order", 0), declared(callback, "rank")
    if not isinstance(order, int | float) or order != order:
        faults.append(f"`order` must be a number, not {order!r}.")
    if rank is not None and (type(rank) is not int or rank < 0):
        faults.append(f"`rank` must be None or the number of a rank, not {rank!r}.")
    if hasattr(callback, "state_dict") != hasattr(callback, "load_state_dict"):
        faults.append("to keep its state, it needs both state_dict and load_state_dict.")
    if not methods and not faults:
        faults.append("it has no hook. A callback is an object with methods such as on_epoch_end(self, training).")
    if faults:
        raise InputError("\n".join(f"Callback {name}: {fault}" for fault in faults))


def _takes_one(callback: Any, hook: str) -> bool:
    method = getattr(callback, hook)
    unbound = isinstance(callback, type) and inspect.isfunction(inspect.getattr_static(callback, hook))
    try:
        inspect.signature(method).bind(*[None] * (1 + unbound))
    except TypeError:
        return False
    # Calling one of these would run none of its code.
    return not (inspect.iscoroutinefunction(method) or inspect.isgeneratorfunction(method))


def by_hook(callbacks: Iterable[Any]) -> dict[str, list[Any]]:
    """Return each hook's callbacks, or classes of callbacks, by `order` and then as given."""
    ordered = sorted(callbacks, key=lambda each: declared(each, "order", 0))
    found = {hook: [each for each in ordered if declared(each, hook) is not None] for hook in HOOKS}
    found["on_eval_end"].reverse()  # Whoever put other weights in place last must take them out first.
    return found


def listing(callbacks: Iterable[Any]) -> dict[str, list[str]]:
    """Return the names under each hook that has any."""

    def label(callback: Any) -> str:
        rank = declared(callback, "rank")
        return name_of(callback) + ("" if rank is None else f" (rank {rank})")

    return {hook: [label(each) for each in found] for hook, found in by_hook(callbacks).items() if found}


def _load(name: str, callback: Any, state: Any) -> None:
    callback.load_state_dict(state)


class Callbacks:
    """A list of callbacks. `calls` holds, for each hook, only the methods that run on this rank."""

    def __init__(self, callbacks: Iterable[Any] = (), rank: int = 0) -> None:
        self._rank, self._all = rank, list[Any]()
        self._unclaimed: dict[str, Any] = {}
        self._load: Callable[[str, Any, Any], None] = _load
        self._sort()
        self.extend(callbacks)

    def append(self, callback: Any) -> None:
        """Add a callback, at any time. It is called from the next hook on."""
        if isinstance(callback, type):
            raise InputError(f"{callback.__name__} is a class. Give an object of it: {callback.__name__}().")
        check(callback)
        if any(callback is each for each in self._all):
            raise InputError(f"This {name_of(callback)} is a callback already. Add it once, or make a second one.")
        self._all.append(callback)
        self._sort()
        self._hand_out()

    def extend(self, callbacks: Iterable[Any]) -> None:
        if isinstance(callbacks, str) or not isinstance(callbacks, Iterable):
            raise InputError(f"Give callbacks as a list of objects, not as a single {name_of(callbacks)}.")
        for callback in list(callbacks):
            self.append(callback)

    def remove(self, callback: Any) -> None:
        self._all = [each for each in self._all if each is not callback]
        self._sort()

    def find(self, wanted: Any) -> list[Any]:
        """Return the callbacks of a class, of a class's name, or with a hook; or the very object, if it is here."""
        if isinstance(wanted, str):
            return by_hook(self._all)[wanted] if wanted in HOOKS else [each for each in self if name_of(each) == wanted]
        return [each for each in self if each is wanted or (isinstance(wanted, type) and isinstance(each, wanted))]

    def __contains__(self, wanted: Any) -> bool:
        return bool(self.find(wanted))

    def __iter__(self) -> Iterator[Any]:
        return iter(tuple(self._all))

    def __len__(self) -> int:
        return len(self._all)

    def __repr__(self) -> str:
        return f"Callbacks([{', '.join(map(name_of, self))}])"

    def __str__(self) -> str:
        return "\n".join(f"{hook}: {', '.join(names)}" for hook, names in listing(self).items()) or "No callbacks."

    def stateful(self) -> dict[str, Any]:
        """Return this rank's callbacks that have state, under names that survive a resume."""
        seen: Counter[str] = Counter()
        found = {}
        for callback in self._all:
            seen[name := name_of(callback)] += 1
            if hasattr(callback, "state_dict") and self._runs_here(callback):
                found[name if seen[name] == 1 else f"{name} {seen[name]}"] = callback
        return found

    def restore(self, states: Mapping[str, Any], load: Callable[[str, Any, Any], None] = _load) -> None:
        """Give each callback its saved state: now, or when it is added."""
        self._unclaimed, self._load = dict(states), load
        self._hand_out()

    def _hand_out(self) -> None:
        for name, callback in self.stateful().items():
            if name in self._unclaimed:
                self._load(name, callback, self._unclaimed.pop(name))

    def _runs_here(self, callback: Any) -> bool:
        return declared(callback, "rank") in (None, self._rank)

    def _sort(self) -> None:
        # A new table, so that a hook that is firing goes on with the old one.
        self.calls = {
            hook: tuple((each, getattr(each, hook)) for each in found if self._runs_here(each))
            for hook, found in by_hook(self._all).items()
        }
