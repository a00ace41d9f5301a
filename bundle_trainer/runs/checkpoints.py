"""Name a run's checkpoints, and find the one to go on from."""

import zipfile
import zlib
from pathlib import Path

from bundle_trainer.events import emit
from bundle_trainer.runs.run import Run


def next_checkpoint(run: Run, epoch: int) -> Path:
    earlier = run.checkpoints
    number = int(earlier[0].stem.partition("-")[0]) + 1 if earlier else 1
    return run.checkpoint_folder / f"{number:08}-epoch-{epoch}.pt"


def newest_intact(run: Run) -> Path | None:
    return next(filter(is_intact, run.checkpoints), None)


def set_aside_newer(run: Run, sound: Path) -> None:
    """Rename the damaged checkpoints that `newest_intact` passed over."""
    for path in run.checkpoints:
        if path > sound:
            emit("warning", f"The checkpoint {path.name} is damaged. Falling back to {sound.name}, the one before.")
            path.rename(path.with_suffix(".damaged"))


def is_intact(path: Path) -> bool:
    """Compare the checksums in a file of torch's, which torch writes but does not check."""
    with path.open("rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                return archive.testzip() is None
        except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, RuntimeError, OSError):
            return False
