"""Outline the pixels of a slice, so that every rule for filling a polygon gives them back.

An outline runs along the pixels' edges, but a hair inside them: some programs round its corners to pixels. A hole is
joined to the outside by a slit between two columns, which is DICOM's keyhole, since not all programs subtract an
outline that lies within another.
"""

from collections.abc import Iterator

import numpy as np
from scipy import ndimage

_REACH = 0.48
_SIDES = ((1, 0), (-1, 0), (0, 1), (0, -1))
# A pixel, and the direction in which one of its sides faces.
_Side = tuple[int, int, int, int]


def outlines(pixels: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the corners of a polygon for each piece, in the pixels' own coordinates."""
    sides = _open_sides(np.pad(pixels, 1))
    waiting = set(sides)
    for start in sorted(sides):
        if start in waiting:
            yield np.array(list(_corners(start, sides, waiting))) - 1


def _open_sides(inside: np.ndarray) -> set[_Side]:
    sides: set[_Side] = set()
    for dx, dy in _SIDES:
        places = np.argwhere(inside & ~np.roll(inside, (-dx, -dy), (0, 1)))
        sides.update((x, y, dx, dy) for x, y in places.tolist())
    gaps, _ = ndimage.label(~inside, np.ones((3, 3)))
    for number, (columns, rows) in list(enumerate(ndimage.find_objects(gaps), 1))[1:]:  # The first is the outside.
        x, y = columns.start + int(np.argmax(gaps[columns, rows.start] == number)), rows.start - 1
        while inside[x - 1, y] and inside[x, y]:
            sides.update([(x - 1, y, 1, 0), (x, y, -1, 0)])
            y -= 1
    return sides


def _corners(start: _Side, sides: set[_Side], waiting: set[_Side]) -> Iterator[tuple[float, float]]:
    """Walk along the open sides until the first comes round again, and take each from those that are `waiting`."""
    side = start
    while side in waiting:
        waiting.remove(side)
        x, y, out_x, out_y = side
        on_x, on_y = -out_y, out_x
        if (x, y, on_x, on_y) in sides:
            yield x + _REACH * (out_x + on_x), y + _REACH * (out_y + on_y)
            side = x, y, on_x, on_y
        elif (ahead := (x + on_x, y + on_y, out_x, out_y)) in sides:
            side = ahead
        else:
            yield x + on_x + _REACH * (out_x - on_x), y + on_y + _REACH * (out_y - on_y)
            side = x + on_x + out_x, y + on_y + out_y, -on_x, -on_y
