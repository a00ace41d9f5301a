"""The folder through which `bt` and the ranks that it has started on one machine signal to each other."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Scratch:
    folder: Path

    def ask_to_stop(self) -> None:
        (self.folder / "stop").touch()

    @property
    def asked_to_stop(self) -> bool:
        return (self.folder / "stop").exists()

    def mark_done(self, rank: int) -> None:
        (self.folder / f"done-{rank}").touch()

    @property
    def ranks_done(self) -> int:
        return len(list(self.folder.glob("done-*")))
