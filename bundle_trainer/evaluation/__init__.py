"""Score models and folders of masks, and compare them."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Evaluation:
    """`scores` is the content of `scores.json` in `folder`."""

    folder: Path
    scores: dict[str, Any]
