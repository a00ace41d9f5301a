"""Tell why a launch failed, from what its ranks reported and from torchrun's log."""

import re
import signal

from bundle_trainer.compat.torchrun import failed_exits
from bundle_trainer.errors import BtError, InputError, Interrupted, TrainingError
from bundle_trainer.runs.events import Event
from bundle_trainer.worker.signals import STOP_SIGNALS

_HINTS = {
    signal.SIGKILL: " The system does that when memory runs out: lower --batch-size or --workers, or ask for more.",
    signal.SIGABRT: " NCCL does that when a rank hangs. If a step may really take that long, raise --rank-timeout.",
}


def is_own(failure: Event) -> bool:
    """Tell a rank's own fault from its reaction to the loss of another rank, or to torchrun's SIGTERM after it."""
    return failure.values["own"]


def _silent_exits(failures: list[Event], log: str) -> list[tuple[int, int]]:
    """Return the rank and exit code of each that ended without a word, and not at torchrun's hand.

    torchrun's own "first failure" is no guide: it polls, so a rank that only noticed the loss may come first.
    """
    reported = {each.values["rank"] for each in failures}
    exits = [each for each in failed_exits(log) if not each.forced and -each.code not in STOP_SIGNALS]
    return [(each.rank, each.code) for each in exits if each.rank not in reported]


def cause(failures: list[Event], stop_signal: int, log: str) -> BtError | Interrupted:
    silent = _silent_exits(failures, log)
    # No rank kills another, so whatever the others report after a SIGKILL is its consequence.
    killed = [each for each in silent if each[1] == -signal.SIGKILL]
    if not killed and (own := next(filter(is_own, failures), None)):
        if own.values["exit_code"] == InputError.exit_code:
            return InputError(own.text)
        return TrainingError(f"Rank {own.values['rank']}: {own.text}")
    if stop_signal:
        return Interrupted(stop_signal)
    if silent:
        rank, code = (killed or silent)[-1]
        if code > 0:
            return TrainingError(f"The process of rank {rank} ended with exit code {code} and gave no reason.")
        killer = signal.Signals(-code)
        return TrainingError(f"The process of rank {rank} was killed by {killer.name}.{_HINTS.get(killer, '')}")
    if stopped := next((each for each in failures if each.values["exit_code"] > 128), None):
        return Interrupted(stopped.values["exit_code"] - 128)
    if failures:
        return TrainingError(f"Rank {failures[0].values['rank']}: {failures[0].text}")
    if exited := failed_exits(log):
        return TrainingError(f"The process of rank {exited[-1].rank} was stopped from outside before it could save.")
    last_error = (re.findall(r"^\S*(?:Error|Exception): .*", log, re.MULTILINE) or ["it gave no reason"])[-1]
    return TrainingError(f"torchrun failed: {last_error[:400]}\nWith several nodes, check --rendezvous on each.")
