"""Predict with a trained model."""

from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class Predictions:
    """The files that were written, how many images they cover, and the reason for each image that failed.

    `warnings` tell of unfinished training, of images unlike the training data, and of how channels were put together.
    An ensemble gives each image's `disagreement` between its folds, the most doubtful first.
    """

    folder: Path
    files: list[Path] = field(default_factory=list)
    done: list[str] = field(default_factory=list)
    failed: dict[str, str] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    disagreement: dict[str, float] = field(default_factory=dict)
