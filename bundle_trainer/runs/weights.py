"""Keep `models/model.pt` and `run.json` in agreement, and tell when they are not.

New weights are written aside, then recorded, and only then renamed. `recover_weights` ends that after a crash.
"""

import hashlib
from collections.abc import Callable
from itertools import count
from pathlib import Path
from typing import Any
from zipfile import is_zipfile

from bundle_trainer.errors import InputError
from bundle_trainer.files import durable_rename
from bundle_trainer.runs.checkpoints import is_intact
from bundle_trainer.runs.record import WeightsChecksum
from bundle_trainer.runs.run import Run


def replace_weights(run: Run, write: Callable[[Path], None], epoch: int, tensors: str, **changes: Any) -> None:
    """Make what `write` saves the run's model. `changes` enter the record in the same step."""
    run.model.parent.mkdir(exist_ok=True)
    write(fresh := run.model.with_name(".fresh.partial"))
    kept = WeightsChecksum(epoch=epoch, sha256=sha256_of(fresh), tensors=tensors)
    durable_rename(fresh, aside := _aside(run, kept))
    run.update(kept=kept, **changes)
    durable_rename(aside, run.model)


def recover_weights(run: Run) -> None:
    """Finish a replacement that a crash cut short, and remove what is left of any that was never recorded."""
    if aside := recorded_aside(run):
        durable_rename(aside, run.model)
    for pattern in (".kept-*.pt", ".best-*.pt", ".*.partial"):
        for leftover in run.model.parent.glob(pattern):
            leftover.unlink()


def recorded_aside(run: Run) -> Path | None:
    """Return the weights that the record names, if they still wait to be renamed."""
    record = run.record
    if record.kept:
        aside = _aside(run, record.kept)
    elif record.best:  # As format 1 named them.
        aside = run.model.with_name(f".best-{record.best.epoch}-{record.best.value!r}.pt")
    else:
        return None
    return aside if aside.exists() else None


def weights_fault(run: Run) -> str | None:
    """Say what is wrong with `model.pt`, if anything. A run that has saved no weights yet has no fault.

    Format 1 recorded no checksum, so there only those inside the file are compared.
    """
    record = run.record
    if recorded_aside(run):
        return "was being replaced when the run was killed"
    if not run.model.exists():
        return "is missing" if record.kept or record.best or record.status == "finished" else None
    if record.kept and sha256_of(run.model) == record.kept.sha256:
        return None
    if not is_intact(run.model):
        return "is damaged"
    return "is not the file that training saved" if record.kept else None


def refuse_damaged(file: Path) -> None:
    """Refuse a run's damaged file as `--weights`, which torch would load without a word."""
    if file.is_file() and (file.parent.parent / "run.json").is_file() and is_zipfile(file) and not is_intact(file):
        raise InputError(f"{file} is damaged: its checksums do not match. Restore it from a backup.")


def as_found(run: Run) -> WeightsChecksum | None:
    """Return the record's entry for sound weights, making one where format 1 has none."""
    if (kept := run.record.kept) or not run.model.exists():
        return kept
    return WeightsChecksum(epoch=run.weights_epoch, sha256=sha256_of(run.model))


def set_aside_faulty(run: Run) -> Path | None:
    """Move a `model.pt` that is about to be replaced, as somebody may have put it there on purpose."""
    if not run.model.exists():
        return None
    places = (run.model.with_name(f"model.rejected-{number}") for number in count(1))
    return run.model.rename(next(place for place in places if not place.exists()))


def _aside(run: Run, kept: WeightsChecksum) -> Path:
    return run.model.with_name(f".kept-{kept.sha256[:16]}.pt")


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
