"""Give a sheet a row for each patient, from that patient's slices."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from monai.transforms import SpatialPad

from bundle_trainer.scores.overlays import Slice
from bundle_trainer.scores.sheet import Sheet


def stacked(slices: Sequence[torch.Tensor]) -> torch.Tensor:
    """Return slices, with their channels first, as one volume. Smaller ones are padded around their centre."""
    pad = SpatialPad(np.max([each.shape[1:] for each in slices], 0).tolist())
    padded = [each if list(each.shape[1:]) == pad.spatial_size else pad(each) for each in slices]
    return torch.stack([each.as_subclass(torch.Tensor) for each in padded], -1)


class PatientSheet(Sheet):
    """Counts each patient's pixels, so that slices may come in any order and on any rank, and none need be kept."""

    def __init__(self, names: Sequence[str], overlap: bool) -> None:
        super().__init__(names, overlap, total=0)
        self._counts: dict[str, np.ndarray] = {}
        self._shown: dict[str, tuple[int, Slice]] = {}

    def add_slice(self, patient: str, image: torch.Tensor, predicted: torch.Tensor, truth: torch.Tensor) -> None:
        pairs = [(self._region(predicted, at), self._region(truth, at)) for at in self._classes().values()]
        counts = np.array([[int(each.sum()) for each in (found & true, found, true)] for found, true in pairs])
        self._add(patient, counts, (int(counts[:, 1:].sum()), self._cut(image, predicted, truth, False, 1)))

    def absorb(self, other: Sheet) -> None:
        assert isinstance(other, PatientSheet)
        for patient, counts in other._counts.items():
            self._add(patient, counts, other._shown[patient])

    def _add(self, patient: str, counts: np.ndarray, shown: tuple[int, Slice]) -> None:
        self._counts[patient] = counts + self._counts.get(patient, 0)
        self._shown[patient] = max(self._shown.get(patient, shown), shown, key=lambda each: each[0])

    def pooled(self) -> Sheet:
        sheet = Sheet(self.names, self.overlap, len(self._counts))
        for patient, counts in self._counts.items():
            dice = [2 * both / (found + true) if found + true else None for both, found, true in counts.tolist()]
            sheet.rows.append({"case": patient, "dice": dict(zip(self._classes(), dice, strict=True))})
            if scored := [value for value in dice if value is not None]:
                sheet.gallery.offer(patient, sum(scored) / len(scored), partial(self._picture, patient))
        return sheet

    def _picture(self, patient: str) -> Slice:
        return self._shown[patient][1]
