"""Carry a mask from wherever the transforms have taken it to the grid of its image's file."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from monai.data import MetaTensor
from monai.data.utils import to_affine_nd

from bundle_trainer.data.formats.scans import read_image
from bundle_trainer.data.grid import Scan, mismatch, resample
from bundle_trainer.data.names import WITHOUT_POSITION, file_format
from bundle_trainer.errors import InputError
from bundle_trainer.tasks.values import Loaded
from bundle_trainer.tensors import bare
from bundle_trainer.wording import times

_PART = 2**22


@dataclass(frozen=True)
class Grid:
    """The voxels of a file as the bundle's loader gave them. `has_place` is false for pictures and arrays."""

    scan: Scan
    has_place: bool
    rows_first: bool

    @classmethod
    def of(cls, loaded: Loaded) -> Self:
        meta = getattr(loaded.source, "meta", {})
        if "spatial_shape" not in meta:  # A transform has dropped the metadata.
            image = loaded.given or read_image(loaded.files[0])
            shape, affine = list(image.shape), image.affine
        elif meta.get("as_closest_canonical"):  # Its spatial shape is that after turning.
            shape, affine = meta["dim"][1 : 1 + len(meta["spatial_shape"])].tolist(), meta["original_affine"]
        else:
            shape, affine = [int(size) for size in meta["spatial_shape"]], meta.get("original_affine")
        if len(shape) == loaded.image.ndim:  # An array's file does not tell its channels from its other axes.
            shape = shape[1:] if shape[0] <= shape[-1] else shape[:-1]
        scan = Scan(np.broadcast_to(0, (1, *shape)), np.eye(4) if affine is None else _whole(affine))
        has_place = not any(file_format(file) in WITHOUT_POSITION for file in loaded.files)
        return cls(scan, has_place, loaded.rows_first)

    def is_at(self, affine: np.ndarray) -> bool:
        """Tell whether voxels of this grid's shape, which `affine` places, are its own."""
        return mismatch(Scan(self.scan.array, _whole(affine)), self.scan) is None

    def place(self, mask: Any) -> np.ndarray:
        """Return a mask of whole numbers on this grid, by nearest neighbour, with the axes of the file."""
        return self._placed(_whole_numbers(bare(mask).cpu()), mask, order=0)

    def place_maps(self, maps: Any) -> np.ndarray:
        """Return the same for values of any kind, linearly."""
        return self._placed(bare(maps).cpu().float().numpy(), maps, order=1)

    def _placed(self, voxels: np.ndarray, mask: Any, order: int) -> np.ndarray:
        voxels = voxels[None] if voxels.shape == self.scan.shape else voxels
        voxels = voxels[..., 0] if voxels.shape[1:] == (*self.scan.shape, 1) else voxels
        affine = _whole(mask.affine.cpu()) if isinstance(mask, MetaTensor) else None
        placed = voxels if affine is None else resample(Scan(voxels, affine), self.scan, order).array
        if placed.shape[1:] != self.scan.shape:
            raise InputError(
                f"the transforms give a mask of {times(placed.shape[1:])} for an image of {times(self.scan.shape)}, "
                "and keep no record of where it lies. Let them keep the image a MetaTensor."
            )
        return placed.swapaxes(1, 2) if self.rows_first else placed

    def place_label(self, label: Any) -> np.ndarray:
        """Return a label on this grid, given one whose axes are those of its file."""
        return self.place(label.swapaxes(-1, -2) if self.rows_first else label)


def _whole_numbers(mask: torch.Tensor) -> np.ndarray:
    """Round a part at a time, and to 16 bits where those do, since a mask may be the largest thing in memory."""
    if mask.dtype == torch.int16:
        return mask.numpy()
    is_small = not mask.is_floating_point() and mask.element_size() == 1
    is_small = is_small or max(-float(mask.min()), float(mask.max())) < 2**15 - 1
    result = torch.empty_like(mask, dtype=torch.int16 if is_small else torch.int32)
    slowest = max(range(mask.ndim), key=lambda axis: mask.stride(axis) * (mask.shape[axis] > 1))
    rows = max(1, _PART * mask.shape[slowest] // mask.numel())
    for target, part in zip(result.split(rows, slowest), mask.split(rows, slowest), strict=True):
        target.copy_(part.float().round())
    return result.numpy()


def _whole(affine: Any) -> np.ndarray:
    return np.asarray(to_affine_nd(3, np.asarray(affine)))
