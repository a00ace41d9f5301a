"""Put runs back as they were when a resume comes to nothing."""

import shutil
from collections.abc import Sequence
from pathlib import Path

from bundle_trainer.errors import InputError
from bundle_trainer.files import atomic_write
from bundle_trainer.runs.run import BEFORE, VALIDATION, Run

# All that changes before the first new weights or checkpoint. The record comes last, as it vouches for the others.
_FILES = ("config.json", "sources.json", "model.json", "metrics.jsonl", BEFORE, VALIDATION, "run.json")


class Undo:
    """Remembers a run before a resume changes it. `with_bundle` adds its copy of the bundle."""

    def __init__(self, run: Run, with_bundle: bool) -> None:
        self.run, self._with_bundle = run, with_bundle
        self.status, self._saved = run.record.status, _saved(run)
        copied = [path for path in run.bundle_copy.rglob("*") if path.is_file()] if with_bundle else []
        paths = [*copied, *(run.folder / name for name in _FILES)]
        self._contents = {path: _content(path) for path in paths}

    @property
    def is_possible(self) -> bool:
        """Tell whether the run has saved nothing new since."""
        return _saved(self.run) == self._saved

    def apply(self) -> None:
        self.run.update(replanning=True)
        if self._with_bundle:
            shutil.rmtree(self.run.bundle_copy, ignore_errors=True)
        for path, content in self._contents.items():
            if content is None:
                path.unlink(missing_ok=True)
            elif content != _content(path):
                path.parent.mkdir(parents=True, exist_ok=True)
                with atomic_write(path) as file:
                    file.write(content)


def is_due(undos: Sequence[Undo], error: Exception) -> bool:
    """Undo what was refused, and what would leave a finished run failed. A planned run just records its failure."""
    before = {undo.status for undo in undos}
    is_refusal = isinstance(error, InputError) and before != {"planned"}
    return (is_refusal or before == {"finished"}) and all(undo.is_possible for undo in undos)


def _content(path: Path) -> bytes | None:
    return path.read_bytes() if path.exists() else None


def _saved(run: Run) -> list[tuple[Path, int]]:
    return [(path, path.stat().st_mtime_ns) for path in (*run.checkpoints, *run.model.parent.glob("*.pt"))]
