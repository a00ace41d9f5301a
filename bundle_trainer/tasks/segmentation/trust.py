"""Tell how far a mask can be trusted: by the network's probabilities, an ensemble's members and the training masks."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from bundle_trainer.data.checks.facts import ImageFacts
from bundle_trainer.data.checks.likeness import TrainingDistribution
from bundle_trainer.data.labels import LabelSchema
from bundle_trainer.tasks.values import Prediction
from bundle_trainer.tensors import bare

_PART = 2**22
_UNSURE = 0.8


def judged(
    prediction: Prediction, labels: LabelSchema, known: TrainingDistribution, image: ImageFacts | None
) -> Prediction:
    """A class that is missing, or of an implausible size, counts as wholly wrong."""
    assert prediction.mask and prediction.confidence is not None
    mask, flags = prediction.mask.array, list(prediction.flags)
    confidence = min(prediction.confidence, 1 - (prediction.disagreement or 0))
    if flags and not mask.any():  # Postprocessing has emptied it, and the network's confidence is in what was there.
        confidence = min(confidence, 1 - prediction.confidence)
    if confidence < _UNSURE and mask.any():
        flags.append(f"The network is unsure of it, and expects a Dice of {confidence:.2f}.")
    values, counts = np.unique(mask[mask != 0], return_counts=True)
    voxels = {labels.label_map(value): count for value, count in zip(values.tolist(), counts.tolist(), strict=True)}
    doubts = known.compare_mask(voxels, _comparable(labels), image) if image else {}
    if doubts:
        confidence *= 1 - len(doubts) / len({*voxels, *doubts})
    elif not voxels and not _may_be_empty(known):
        flags, confidence = [*flags, "The mask is empty."], 0
    return replace(prediction, confidence=confidence, flags=(*doubts.values(), *flags))


def _comparable(labels: LabelSchema) -> dict[int, str]:
    """Name the label values that a mask holds as the labels do. Those that the bundle merges, it does not."""
    rows = list(labels.table.values())
    values = (value for value in labels.restored if value and rows.count(labels.table.get(value, ())) <= 1)
    return {value: labels.by_value.get(value, f"label {labels.restored[value]}") for value in values}


def _may_be_empty(known: TrainingDistribution) -> bool:
    """Where a run has not counted its empty masks, there may have been some unless one class was in all."""
    profile = known.profile
    if profile and profile.empty_masks is not None:
        return profile.empty_masks > 0
    return bool(profile and all(each.cases < profile.train + profile.val for each in profile.classes if each.value))


class MaskDisagreement:
    """The disagreement is 1 less the mean Dice of each member with the ensemble, over the classes that either has.

    The masks are those on the network's grid, before any postprocessing.
    """

    def __init__(self, count: int, overlap: bool, activated: bool) -> None:
        self._count, self._overlap, self._threshold = count, overlap, 0.5 if activated else 0.0
        # For each member and class: the voxels that it shares with the ensemble, and the sizes of both.
        self._counts = torch.zeros(())

    def vote(self, outputs: torch.Tensor) -> torch.Tensor:
        if self._overlap:
            return (outputs > self._threshold).flatten(1)
        return outputs.max(0).indices.flatten().to(torch.int16)

    def add(self, members: Sequence[torch.Tensor], ensemble: torch.Tensor) -> None:
        sizes = self._sizes(ensemble)
        counts = [torch.stack([self._shared(own, ensemble), self._sizes(own) + sizes]) for own in members]
        self._counts = self._counts + torch.stack(counts).cpu().double()

    @property
    def disagreement(self) -> float:
        shared, sizes = self._counts.unbind(1)
        return float(1 - (2 * shared / sizes).nanmean().nan_to_num(1))

    def _shared(self, one: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
        return self._sizes(one & other if self._overlap else one[one == other])

    def _sizes(self, vote: torch.Tensor) -> torch.Tensor:
        return vote.count_nonzero(1) if self._overlap else vote.bincount(minlength=self._count)[1:]


class ExpectedDice:
    """The Dice that the mask would have if the network's probabilities were right, over the classes that it shows.

    An empty mask is as sure as its most doubtful voxel.
    """

    def __init__(self, overlap: bool, activated: bool) -> None:
        self._overlap, self._activated = overlap, activated
        # For each class: the probability inside its mask, that everywhere, and the size of the mask.
        self._sums, self._highest = torch.zeros(()), 0.0

    def add(self, outputs: torch.Tensor) -> None:
        for part in bare(outputs).flatten(1).split(max(1, _PART // len(outputs)), 1):
            chances = part.float()
            if not self._activated:
                chances = chances.sigmoid() if self._overlap else chances.softmax(0)
            chosen = chances > 0.5 if self._overlap else chances == chances.amax(0)
            chances, chosen = (chances, chosen) if self._overlap else (chances[1:], chosen[1:])
            sums = torch.stack([(chances * chosen).sum(1), chances.sum(1), chosen.sum(1)])
            self._sums, self._highest = self._sums + sums.cpu().double(), max(self._highest, float(chances.max()))

    @property
    def confidence(self) -> float:
        inside, everywhere, size = self._sums[:, self._sums[2] > 0]
        return float((2 * inside / (everywhere + size)).mean()) if len(size) else 1 - self._highest
