"""Tell a run from a cross-validation and from a sweep."""

from pathlib import Path

from bundle_trainer.errors import InputError
from bundle_trainer.runs.folds import CrossValidation
from bundle_trainer.runs.run import Run
from bundle_trainer.runs.sweep import Sweep


def find_group(folder: Path | str) -> CrossValidation | Sweep | None:
    return CrossValidation.find(folder) or Sweep.find(folder)


def open_runs(folder: Path | str) -> Run | CrossValidation | Sweep:
    """Return the run or the group in a folder. Each has `runs` and `status`."""
    return find_group(folder) or Run.open(folder)


def open_trained(folder: Path | str) -> Run | CrossValidation:
    """Return the runs that make one model. Both kinds also have `caveat`, `scores` and `scores_mark`."""
    found = open_runs(folder)
    if isinstance(found, Sweep):
        best = found.summary()["best"]
        example = f"the best, {best['folder']}" if best else f"one of them, such as {found.place(0)}"
        raise InputError(f"{found.folder} is a sweep, whose trials are different models. Name {example}.")
    return found
