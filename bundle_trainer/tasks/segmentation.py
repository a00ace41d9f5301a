"""A class for each voxel, or with `overlap` any number of them."""

from dataclasses import dataclass
from typing import ClassVar

from bundle_trainer.tasks.task import Task


@dataclass(frozen=True)
class Segmentation(Task):
    """Unless the classes overlap, the first output is the background."""

    name: ClassVar[str] = "segmentation"
    known: ClassVar[bool] = True

    @property
    def label_is_mask(self) -> bool:
        return True
