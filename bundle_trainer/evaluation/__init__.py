"""Score models and folders of masks, and compare them."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Evaluation:
    """`scores` is the content of `scores.json` in `folder`. `files` has the true mask of each case, or its image.

    `reading` has the settings by which the true labels were read.
    """

    folder: Path
    scores: dict[str, Any]
    files: dict[str, str] = field(repr=False)
    reading: dict[str, Any] = field(repr=False)
