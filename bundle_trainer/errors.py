"""The failures that `bt` explains, each with its exit code."""

import difflib
import warnings
from collections.abc import Iterable
from contextlib import AbstractContextManager


class BtError(Exception):
    """A failure whose message names the cause and the remedy, so that it needs no traceback."""

    exit_code = 1
    # What `--json` prints for this failure, where there is more to tell than the message.
    details: dict[str, object] | None = None


class TrainingError(BtError):
    """Training started and failed."""


class OutOfResources(TrainingError):
    """The memory or the disk did not suffice, which says nothing about the bundle or the data."""


class OutOfMemory(OutOfResources):
    """It was the memory of the device or of the machine."""


class RankLost(TrainingError):
    """This rank is sound, but another one has gone."""


class Bug(BtError):
    """`bt`'s own code failed, which no change to the bundle, the data or the options is known to mend."""

    @classmethod
    def of(cls, what: str) -> "Bug":
        return cls(f"This is a bug in `bt`. Please report it, with the output of `bt env`.\n{what}")


class InputError(BtError):
    """The options, the bundle, the data or the weights cannot be used as given."""

    exit_code = 2


class MetricMissed(BtError):
    """The run finished, but its best score is worse than `--min-metric`."""

    exit_code = 3


class Interrupted(BaseException):
    """A signal stopped the run. Like KeyboardInterrupt, it passes through a bundle's `except Exception`."""

    def __init__(self, signal_number: int, message: str = "Interrupted.") -> None:
        super().__init__(message)
        self.signal_number = signal_number
        self.exit_code = 128 + signal_number


def suggest(wrong: str, valid: Iterable[str]) -> str:
    """Return a sentence with the valid names nearest to a wrong one, or with the first few if none is near."""
    names = list(valid)
    return did_you_mean(wrong, names) or f"Valid names: {', '.join(names[:12])}{', ...' if len(names) > 12 else ''}."


def did_you_mean(wrong: str, valid: Iterable[str]) -> str | None:
    near = difflib.get_close_matches(wrong, list(valid), n=3)
    return f"Did you mean {' or '.join(near)}?" if near else None


def quiet_libraries() -> AbstractContextManager[object]:
    """Spare the user other libraries' warnings. This filter comes last, so `python -W` and the tests still see them."""
    return warnings.catch_warnings(action="ignore", append=True)
