"""Make a batch from whole cases, by cutting a crop from each."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch


class Crops:
    """A loader's `collate_fn`. A crop is a patch with a margin on each side, and has zeros where the scan ends.

    A share `near_class` of the crops lies near a class that the case shows, each class as often as another. The rest
    lies anywhere. `label_cls_indices` lists voxels of the background and of each class, as `ClassesToIndicesd` does.
    Every tensor of a case that lies on the image's grid is cut alike. In a share `widened`, the image goes on with its
    darkest value instead, as a wider field of view would with air.
    """

    def __init__(
        self, patch_size: Sequence[int], margin: Sequence[int], near_class: float, widened: float = 0.0
    ) -> None:
        self.patch, self.margin, self.near_class = torch.tensor(patch_size), torch.tensor(margin), near_class
        self.widened = widened

    def __call__(self, cases: Sequence[Mapping[str, Any]]) -> dict[str, torch.Tensor]:
        crops = [self._crop(case) for case in cases]
        return {key: torch.stack([crop[key] for crop in crops]) for key in crops[0]}

    def _crop(self, case: Mapping[str, Any]) -> dict[str, torch.Tensor]:
        shape = case["image"].shape[1:]
        corner = (self._start(shape, case["label_cls_indices"][1:]) - self.margin).tolist()
        size = (self.patch + 2 * self.margin).tolist()
        source = [slice(max(at, 0), min(at + side, end)) for at, side, end in zip(corner, size, shape, strict=True)]
        target = [slice(part.start - at, part.stop - at) for part, at in zip(source, corner, strict=True)]
        crop = {}
        for key, value in case.items():
            if isinstance(value, torch.Tensor) and value.shape[1:] == shape:
                values = value.as_subclass(torch.Tensor)
                inside, crop[key] = values[(slice(None), *source)], values.new_zeros(len(values), *size)
                if key == "image" and inside.shape != crop[key].shape and torch.rand(()) < self.widened:
                    crop[key] += inside.amin(list(range(1, inside.ndim)), keepdim=True)
                crop[key][(slice(None), *target)] = inside
        return crop

    def _start(self, shape: torch.Size, classes: Sequence[torch.Tensor]) -> torch.Tensor:
        """Return the patch's first voxel. It may overhang a little, so that the edge of a scan is seen as often."""
        spare, overhang = torch.tensor(shape) - self.patch, self.margin // 2
        first, last = spare.clamp(max=0) - overhang, spare.clamp(min=0) + overhang
        present = [voxels.as_subclass(torch.Tensor) for voxels in classes if len(voxels)]
        if present and torch.rand(()) < self.near_class:
            voxels = present[torch.randint(len(present), ())]
            voxel = torch.stack(torch.unravel_index(voxels[torch.randint(len(voxels), ())].long().cpu(), shape))
            # The voxel lies in the middle half of the patch, as far as the scan allows.
            first, last = ((voxel - self.patch * quarters // 4).clamp(first, last) for quarters in (3, 1))
        return first + (torch.rand(len(shape)) * (last - first + 1)).long()
