"""A class for each image."""

from dataclasses import dataclass
from typing import ClassVar

from bundle_trainer.tasks.task import Task


@dataclass(frozen=True)
class Classification(Task):
    """With `pointed`, a case's label is a mask that points at what to classify, and whose value is the class."""

    name: ClassVar[str] = "classification"
    known: ClassVar[bool] = True

    pointed: bool = False

    @property
    def label_is_class(self) -> bool:
        return not self.pointed
