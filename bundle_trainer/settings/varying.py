"""Read `--vary`, and give a trial its settings."""

import itertools
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from bundle_trainer.errors import InputError
from bundle_trainer.settings.combined import Settings
from bundle_trainer.settings.file import NUMBER, read_scalar
from bundle_trainer.settings.flags import flag
from bundle_trainer.settings.groups import FLAGS, GROUP_OF, ClusterSettings

# Slurm's largest job array, unless a cluster allows more.
MOST_TRIALS = 1000
SEED = "seed"
# The value of each varied name in one trial, as it would be typed.
Values = dict[str, str]
# What marks an id of the bundle that has the name of an option.
_ID = "set:"
_RANGE = re.compile(rf"(?P<low>{NUMBER})\s*(?:\.\.|:)\s*(?P<high>{NUMBER})")
_FIXED = {
    "all trials validate on one split": ("val_data", "val_split", "fold", "folds", "split_seed", "group_by"),
    "the scores would not be comparable": (
        "labels",
        "label_map",
        "ignore_label",
        "undrawn",
        "regions",
        "task",
        "per_slice",
    ),
    "it belongs to the sweep as a whole": (
        *("device", "gpus", "procs", "gpu_memory", "out", "min_metric"),
        *(name for name, group in GROUP_OF.items() if group is ClusterSettings),
    ),
    "an id of the bundle is varied by its own name, as in --vary network_def#dropout=0,0.2": ("set", "id"),
}


@dataclass(frozen=True)
class Range:
    low: float
    high: float

    @property
    def is_whole(self) -> bool:
        return isinstance(self.low, int) and isinstance(self.high, int)

    @property
    def is_logarithmic(self) -> bool:
        return 0 < 10 * self.low <= self.high * (1 + 1e-9)


Choices = tuple[str, ...] | Range
Vary = Mapping[str, Any] | Sequence[str] | str


def read_vary(given: Vary) -> dict[str, Choices]:
    """Take `NAME=A,B` texts, or a mapping from each name to such a text or to a list of values."""
    if isinstance(given, Mapping):
        pairs = list(given.items())
    else:
        pairs = [text.partition("=")[::2] for text in ([given] if isinstance(given, str) else given)]
    if not pairs:
        raise InputError("Say what differs between the trials, as in --vary lr=1e-3,3e-3.")
    varied: dict[str, Choices] = {}
    for text, values in pairs:
        if (name := _name(text)) in varied:
            raise InputError(f"--vary names {name} twice. List all its values at once.")
        varied[name] = _choices(name, values)
    return varied


def _name(text: str) -> str:
    option = text.strip().lstrip("-").replace("-", "_")
    for reason, names in _FIXED.items():
        if option in names:
            raise InputError(f"--vary cannot vary {flag(option)}: {reason}.")
    return option if option in FLAGS else text.strip()


def _choices(name: str, given: Any) -> Choices:
    if isinstance(given, str) and (ends := _RANGE.fullmatch(given.strip())):
        low, high = read_scalar(ends["low"]), read_scalar(ends["high"])
        assert isinstance(low, int | float) and isinstance(high, int | float)
        if not -math.inf < low < high < math.inf:
            raise InputError(f"--vary {name}={given} is no range. Give the lower end first.")
        return Range(low, high)
    if isinstance(given, str):
        values = _split(given)
    else:
        values = [typed(name, value) for value in (given if isinstance(given, list | tuple | range) else [given])]
    if not name or len(values) < 2 or not all(values):
        raise InputError(
            f"--vary {name} needs two or more values, as in --vary lr=1e-3,3e-3, or a range, as in lr=1e-4..1e-2."
        )
    meanings = [read_scalar(value) for value in values]
    if twice := [value for value, meaning in zip(values, meanings, strict=True) if meanings.count(meaning) > 1]:
        raise InputError(f"--vary {name} has the value {twice[-1]} twice. To repeat a trial, add --vary seed=0,1.")
    return tuple(values)


def _split(text: str) -> list[str]:
    """A comma within brackets belongs to its value."""
    values, depth = [""], 0
    for letter in text:
        depth += (letter in "([{") - (letter in ")]}")
        if letter == "," and not depth:
            values.append("")
        else:
            values[-1] += letter
    return [value.strip() for value in values]


def typed(name: str, value: Any) -> str:
    """Spell a value from Python as it would be typed."""
    if isinstance(value, list | tuple):
        return f"[{','.join(typed(name, item) for item in value)}]"
    is_number = isinstance(value, int | float) and name in FLAGS
    return f"{value}{FLAGS[name].unit}" if is_number else str(value)


def as_typed(varied: Mapping[str, Choices]) -> dict[str, str | list[str]]:
    """Return what `read_vary` reads back."""
    return {
        name: f"{each.low!r}..{each.high!r}" if isinstance(each, Range) else list(each) for name, each in varied.items()
    }


def grid(varied: Mapping[str, Choices]) -> list[Values]:
    """Return every combination. The last name changes fastest."""
    lists = []
    for name, choices in varied.items():
        if isinstance(choices, Range):
            raise InputError(f"--vary {name} is a range. Add --trials N to search it, or list its values with commas.")
        lists.append(choices)
    if (count := math.prod(map(len, lists))) > MOST_TRIALS:
        raise InputError(f"That makes {count:,} trials, and the limit is {MOST_TRIALS:,}. Search with --trials N.")
    return [dict(zip(varied, values, strict=True)) for values in itertools.product(*lists)]


def varied_settings(base: Settings, values: Values) -> Settings:
    """`none` leaves an option out, and brackets hold the items of one that takes several."""
    options: dict[str, Any] = {}
    ids = {name.removeprefix(_ID): text for name, text in values.items() if name not in FLAGS}
    for name in values.keys() & FLAGS.keys():
        text = values[name]
        if read_scalar(text) is None:
            options[name] = getattr(GROUP_OF[name], name)
        else:
            options[name] = _split(text[1:-1]) if text.startswith("[") and text.endswith("]") else text
    others = {id: value for id, value in base.set.items() if id not in ids}
    return base.replace(**options, set=others | ids)  # Last, so that no other --set covers them.


def spelled(values: Values) -> str:
    return ", ".join(f"{name}={text}" for name, text in values.items())
