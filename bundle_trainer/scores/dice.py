"""Dice from counted voxels, so that a patient's slices may come in any order and on any rank."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    import torch


class DiceCounts:
    """For each case or patient and each class: the voxels that are in both masks, predicted, and true."""

    def __init__(self) -> None:
        self.counts: dict[str, np.ndarray] = {}

    def add(self, name: str, regions: Iterable[tuple[torch.Tensor, torch.Tensor]]) -> np.ndarray:
        """Count the predicted and the true region of each class, and return those counts."""
        counts = np.array(
            [[int(each.count_nonzero()) for each in (found & true, found, true)] for found, true in regions]
        )
        self.counts[name] = counts + self.counts.get(name, 0)
        return counts

    def absorb(self, other: DiceCounts) -> None:
        for name, counts in other.counts.items():
            self.counts[name] = counts + self.counts.get(name, 0)

    def dice(self, name: str, skip_absent: bool = False) -> list[float | None]:
        """Return the Dice of each class: None if it is in neither mask, and 0 if it is in only one.

        With `skip_absent`, a class that the truth lacks is None whatever was predicted, as in MONAI's `MeanDice`.
        """
        return [
            2 * both / (found + true) if true or (found and not skip_absent) else None
            for both, found, true in self.counts[name].tolist()
        ]

    def mean(self, skip_absent: bool = False, first_class: int = 0) -> float | None:
        """Return the mean over cases of each case's mean over its classes."""
        return mean_of(mean_of(self.dice(name, skip_absent)[first_class:]) for name in sorted(self.counts))


def without_outputs(mask: torch.Tensor, left_out: Sequence[bool]) -> torch.Tensor:
    """Make some classes background, in a mask of output numbers or with a channel for each output."""
    outputs = [output for output, is_left_out in enumerate(left_out) if is_left_out]
    mask = mask.clone() if outputs else mask
    for output in outputs:
        if len(mask) == 1:
            mask[mask == output] = 0
        else:
            mask[0] += mask[output]
            mask[output] = 0
    return mask


def mean_of(values: Iterable[float | None]) -> float | None:
    """Return the mean of the values that apply."""
    present = [value for value in values if value is not None]
    return fmean(present) if present else None


def region(
    mask: torch.Tensor, output: int, outputs: int, overlap: bool, ignored: torch.Tensor | None = None
) -> torch.Tensor:
    """Return the voxels of one output, from a mask of class numbers or one with a channel for each output."""
    if ignored is not None:
        return region(mask, output, outputs, overlap) & ~ignored.to(mask.device)
    if len(mask) == outputs:
        return mask[output] > 0.5
    if len(mask) != 1:
        raise ValueError(f"a mask has {len(mask)} channels, but there are {outputs} classes")
    return mask[0] == output + overlap
