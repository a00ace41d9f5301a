"""Find out whether a mask was mirrored, turned or shifted. A bundle's code can do that and keep no record of it."""

from collections.abc import Iterator
from itertools import permutations, product

import numpy as np

_SAMPLES = 4000
# Turning a mask that lies right may improve its fit by chance, but not by this share of its voxels.
_BETTER = 0.1


def turns(mask: np.ndarray, shape: tuple[int, ...]) -> Iterator[np.ndarray]:
    """Yield a view of a mask, channels first, for each way to mirror and turn it that gives it the spatial `shape`."""
    for axes in permutations(range(1, mask.ndim)):
        if (turned := mask.transpose(0, *axes)).shape[1:] == shape:
            for steps in product((1, -1), repeat=len(shape)):
                yield turned[(slice(None), *(slice(None, None, step) for step in steps))]


def follows_from(given: np.ndarray, converted: np.ndarray) -> bool:
    """Tell whether each voxel's channels follow from its whole number in `given`, so that nothing has moved."""
    places = (given - given.min()).astype(np.intp)
    table = np.zeros((len(converted), places.max() + 1), converted.dtype)
    table[:, places] = converted
    return np.array_equal(table[:, places], converted)


def undo_reorientation(given: np.ndarray, converted: np.ndarray) -> np.ndarray | None:
    """Return a converted label as `given` lies, if it is that mirrored or turned, with its values changed or not."""
    coarse = (slice(None, None, 4),) * given.ndim

    def fits(view: np.ndarray) -> bool:
        return follows_from(given[coarse], view[(slice(None), *coarse)]) and follows_from(given, view)

    if converted.shape[1:] == given.shape and fits(converted):
        return None
    return next((view.copy() for view in turns(converted, given.shape) if fits(view)), None)


def is_shifted(given: np.ndarray, converted: np.ndarray) -> bool:
    """Tell whether a converted label has another size than `given`, and not only by a change at the far ends."""
    shared = tuple(slice(min(sizes)) for sizes in zip(given.shape, converted.shape[1:], strict=True))
    return converted[0].size != given.size and not follows_from(given[shared], converted[(slice(None), *shared)])


def fits_better_reoriented(mask: np.ndarray, label: np.ndarray) -> bool:
    """Both have a class number for each voxel of one grid, with 0 for the background."""
    marked = np.flatnonzero(mask)
    if not len(marked) or mask.shape != label.shape:
        return False
    points = np.unravel_index(marked[:: len(marked) // _SAMPLES + 1], mask.shape)
    as_it_lies, *others = (np.mean(view[0][points] == mask[points]) for view in turns(label[None], label.shape))
    return bool(max(others) > as_it_lies + _BETTER)
