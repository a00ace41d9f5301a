"""Hold masks that number their objects against the truth, and against an export's. Their numbers need not agree."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from bundle_trainer.data.grid import Scan
from bundle_trainer.scores.objects import Matching, Objects
from bundle_trainer.tasks.comparison import Agreement, MaskComparison, Predictions
from bundle_trainer.tasks.instances.objects import as_one_class
from bundle_trainer.tasks.instances.table import InstanceTable
from bundle_trainer.tasks.segmentation.scoring import MaskScorer
from bundle_trainer.tasks.values import Decoder, Scored

# Rounding may part or join two objects, which leaves three without a match.
_UNMATCHED_SHARE = 0.03


class InstanceScorer(MaskScorer):
    def __init__(self, classes: Sequence[str], total: int, tolerance: float) -> None:
        super().__init__(classes, False, total, tolerance)
        self.table = InstanceTable(classes, False, total)

    def add(self, scored: Scored) -> None:
        super().add(replace(scored, validated=None))  # What it would trace is a Dice.


class InstanceComparison(MaskComparison):
    def can_fail(self, expected: Predictions) -> bool:
        return super().can_fail({name: as_one_class(each) for name, each in expected.items()})

    def _compare(self, written: Scan, expected: Scan) -> Agreement:
        agreement = super()._compare(*(replace(each, array=np.minimum(each.array, 1)) for each in (written, expected)))
        if agreement.difference:
            return agreement
        theirs, ours = (Objects.numbered(each.array.reshape(expected.shape)) for each in (written, expected))
        found = int(Matching.of(theirs, ours, voxel=1, rank=len(expected.shape)).is_found.sum())
        if theirs.count + ours.count - 2 * found <= _UNMATCHED_SHARE * (theirs.count + ours.count):
            return agreement
        told = f"its mask has {theirs.count:,} objects, of which {found:,} match the {ours.count:,} of `bt predict`"
        return replace(agreement, difference=told)


def as_cores(decode: Decoder) -> Decoder:
    """Return a decoder between logits and masks of one class, which takes all of that for cores."""
    return lambda logits: as_one_class(decode(torch.cat([logits, logits.amin(0, keepdim=True)])))
