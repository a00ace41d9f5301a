"""The task that `bt` does not know, and with it all that a known task must answer."""

from dataclasses import dataclass
from typing import ClassVar


@dataclass(frozen=True)
class Task:
    """With `overlap`, each output answers yes or no by itself. With `activated`, the outputs are probabilities."""

    name: ClassVar[str] = "unknown"
    known: ClassVar[bool] = False

    overlap: bool = False
    activated: bool = False

    def __str__(self) -> str:
        return f"{self.name}, each class by itself" if self.overlap else self.name

    @property
    def label_is_mask(self) -> bool:
        return False

    @property
    def label_is_class(self) -> bool:
        return False
