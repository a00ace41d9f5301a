"""Notice masks that show the right structures under each other's values, or under the background's."""

from collections import Counter

import numpy as np

_LEAST_DICE = 0.4


class ClassOverlaps:
    """Counts the voxels of each pair of a given and a true label value, over all cases."""

    def __init__(self) -> None:
        self._voxels = Counter[tuple[int, int]]()

    def add(self, given: np.ndarray, truth: np.ndarray, blank: int = 0) -> None:
        """`blank` counts further voxels, which are background in both."""
        drawn = (given > 0) | (truth > 0)
        self._voxels[0, 0] += blank + int((~drawn).sum())
        given, truth = (each[drawn].astype(np.int64).clip(0) for each in (given, truth))
        pairs, counts = np.unique(given << 32 | truth, return_counts=True)
        self._voxels.update({divmod(pair, 2**32): n for pair, n in zip(pairs.tolist(), counts.tolist(), strict=True)})

    def true_voxels(self, value: int) -> int:
        return sum(voxels for (_, true), voxels in self._voxels.items() if true == value)

    def swaps(self) -> dict[tuple[int, int], float]:
        """Return the Dice of each given value with another true one, where that is far above what either has itself."""
        return {pair: dice for pair, dice in self._misplaced().items() if all(pair)}

    def inversion(self) -> tuple[int, int] | None:
        """Return a given and a true value, if each lies on the other masks' background."""
        pairs = self._misplaced()
        given, true = [one for one, other in pairs if not other], [other for one, other in pairs if not one]
        return (given[0], true[0]) if given and true else None

    def _misplaced(self) -> dict[tuple[int, int], float]:
        given, true = Counter[int](), Counter[int]()
        for (one, other), voxels in self._voxels.items():
            given[one] += voxels
            true[other] += voxels
        dice = {pair: 2 * n / (given[pair[0]] + true[pair[1]]) for pair, n in self._voxels.items() if n}
        return {
            (one, other): found
            for (one, other), found in sorted(dice.items())
            if found > max(_LEAST_DICE, 3 * dice.get((one, one), 0), 3 * dice.get((other, other), 0))
        }
