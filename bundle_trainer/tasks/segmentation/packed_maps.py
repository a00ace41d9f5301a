"""Hold a scan's probabilities in 16 bits and compressed, since those of many classes would not fit into memory."""

from collections.abc import Iterator, Sequence
from typing import Self

import numpy as np
import torch
from isal import isal_zlib

from bundle_trainer.data.grid import Scan

# The level that stands for a probability of 1.
CERTAIN = 2**16 - 1
_PART = 2**22


class PackedMaps:
    """Takes rows of all classes, along the network's first axis, and gives each class whole.

    `sources` has the network's axis for each axis of the `grid`. Unless the classes `overlap`, the likeliest takes what
    rounding leaves over, so that they still add up to 1.
    """

    def __init__(self, grid: Scan, sources: Sequence[int], overlap: bool) -> None:
        self.grid, self._sources, self._overlap, self.count = grid, sources, overlap, 0
        # Some rows, and the levels of each class that has any there. Most classes are nowhere near.
        self._parts: list[tuple[np.ndarray, dict[int, bytes]]] = []

    @classmethod
    def of(cls, maps: Scan, overlap: bool) -> Self:
        packed, values = cls(maps, range(len(maps.shape)), overlap), torch.from_numpy(maps.array)
        for rows in torch.arange(maps.shape[0]).split(max(1, _PART // values[:, 0].numel())):
            packed.add(rows, values[:, rows])
        return packed

    def add(self, rows: torch.Tensor, probabilities: torch.Tensor) -> None:
        self.count = len(probabilities)
        present = (probabilities.flatten(1).amax(1) * CERTAIN > 0.5).nonzero()[:, 0]
        levels = probabilities.index_select(0, present).mul_(CERTAIN).round_().clamp_(0, CERTAIN)
        if len(present) and not self._overlap:
            levels.scatter_add_(0, levels.max(0, keepdim=True).indices, CERTAIN - levels.sum(0, keepdim=True))
        classes = zip(present.tolist(), levels.cpu().numpy().astype(np.uint16, order="C"), strict=True)
        self._parts.append((rows.numpy(), {output: isal_zlib.compress(each.data, 1) for output, each in classes}))

    def __iter__(self) -> Iterator[np.ndarray]:
        """Yield each class's levels, with the grid's axes."""
        shape = [self.grid.shape[axis] for axis in np.argsort(self._sources)]
        for output in range(self.count):
            levels = np.zeros(shape, np.uint16)
            for rows, packed in self._parts:
                if output in packed:
                    levels[rows] = np.frombuffer(isal_zlib.decompress(packed[output]), np.uint16).reshape(
                        -1, *shape[1:]
                    )
            yield levels.transpose(self._sources)
