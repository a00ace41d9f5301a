"""Score masks as they are, and measure beside that what keeping only their largest components would gain."""

import itertools
from collections.abc import Callable, Sequence

import numpy as np
import torch
from scipy import ndimage

from bundle_trainer.data.case import Case
from bundle_trainer.data.grid import Scan
from bundle_trainer.scores.dice import DiceCounts, mean_of, region
from bundle_trainer.tasks.segmentation.kept_components import KeptComponents
from bundle_trainer.tasks.segmentation.scoring import MaskScorer
from bundle_trainer.tasks.values import ChancesOf

# A smaller gain in a mean Dice is not worth a step that could also remove a true piece.
LEAST_GAIN = 1e-4


class ComponentScorer(MaskScorer):
    def __init__(self, classes: Sequence[str], overlap: bool, total: int, tolerance: float) -> None:
        super().__init__(classes, overlap, total, tolerance)
        self._outputs = list(self.table.outputs.values())
        # By whether the largest connected component of all classes together is kept, and whether that of each class is.
        self._counts = {way: DiceCounts() for way in itertools.product((False, True), repeat=2)}

    def add_masks(
        self,
        case: Case,
        image: Scan,
        voxels: Callable[[], torch.Tensor],
        predicted: torch.Tensor,
        truth: torch.Tensor,
        ignored: torch.Tensor,
        chances: ChancesOf | None = None,
    ) -> None:
        count, overlap = len(self.table.names), self.table.overlap
        foreground = _largest_component((predicted[self._outputs] if len(predicted) > 1 else predicted).amax(0) > 0)

        def regions(output: int, together: bool, each: bool) -> tuple[torch.Tensor, torch.Tensor]:
            found = region(predicted, output, count, overlap)
            found = found & foreground if together else found
            found = _largest_component(found) if each else found
            return found & ~ignored[0], region(truth, output, count, overlap, ignored[0])

        for way, counts in self._counts.items():
            counts.add(self._patient(case) or case.name, (regions(output, *way) for output in self._outputs))
        super().add_masks(case, image, voxels, predicted, truth, ignored, chances)

    def best_components(self) -> KeptComponents:
        """All classes are taken together only if that helps some and harms none."""
        gains = self._dice(True, False) - self._dice(False, False)
        together = len(gains) > 1 and bool(gains.mean() > LEAST_GAIN and gains.min() >= 0)
        gains = self._dice(together, True) - self._dice(together, False)
        return KeptComponents(together, tuple(itertools.compress(self.table.outputs, gains > LEAST_GAIN)))

    def _dice(self, together: bool, each: bool) -> np.ndarray:
        """Return the mean of each class. One that a case lacks, and that is not predicted, counts as found."""
        counts = self._counts[together, each]
        by_case = [[1.0 if dice is None else dice for dice in counts.dice(name)] for name in counts.counts]
        return np.array([mean_of(column) for column in zip(*by_case, strict=True)])


def _largest_component(mask: torch.Tensor) -> torch.Tensor:
    """As in MONAI's transform, voxels that share only a corner are connected."""
    voxels = mask.cpu().numpy()
    kept = np.zeros_like(voxels)
    for box in ndimage.find_objects(voxels.view(np.uint8)):
        components = ndimage.label(voxels[box], np.ones((3,) * voxels.ndim))[0]
        kept[box] = components == 1 + np.bincount(components.ravel())[1:].argmax()
    return torch.from_numpy(kept)
