"""Score models and folders of masks, and compare them."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Evaluation:
    """`scores` is the content of `scores.json` in `folder`. `true_masks` has the file of each case that has one."""

    folder: Path
    scores: dict[str, Any]
    true_masks: dict[str, str] = field(repr=False)
