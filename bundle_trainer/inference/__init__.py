"""Predict with a trained model."""

from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class Predictions:
    """The files of all cases that are `done` or `kept`, and the reason for each image that failed.

    `kept` are the cases that the same model had predicted into this folder before. `skipped` has the reason for each
    file that is no image to predict for. `warnings` are all that were given.
    An ensemble gives each image's `disagreement` between its folds, the most doubtful first.
    `confidence` is in that order too, and `flags` has the reasons for doubt of each case that has any.
    Of scans without a mask, `to_correct` are those whose drafts are most worth correcting.
    """

    folder: Path
    files: list[Path] = field(default_factory=list)
    done: list[str] = field(default_factory=list)
    failed: dict[str, str] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    disagreement: dict[str, float] = field(default_factory=dict)
    kept: list[str] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)
    confidence: dict[str, float] = field(default_factory=dict)
    flags: dict[str, list[str]] = field(default_factory=dict)
    to_correct: list[str] = field(default_factory=list)
