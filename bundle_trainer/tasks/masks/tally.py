"""Measure how far the masks of an ensemble's members lie from the ensemble's own."""

from collections.abc import Sequence

import torch


class MaskTally:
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
