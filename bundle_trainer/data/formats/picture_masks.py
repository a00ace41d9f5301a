"""Get one number for each pixel from a mask that was saved as a picture."""

from dataclasses import replace

import numpy as np

from bundle_trainer.data.grid import Scan
from bundle_trainer.errors import InputError

_IN_COLOUR = "it is in colour, but a mask holds one number a pixel. Save it in grey, or with a palette."
# Nobody chooses greys below this to show classes in, so they are the values.
_DARK = 32
# JPEG's artefacts stay within this of black and white, but for the pixels along an edge.
_ARTEFACTS = 48


def is_grey(picture: Scan) -> bool:
    """Tell whether a picture's colours are all equal. The channel after them is transparency."""
    colours = picture.array[:3] if len(picture.array) >= 3 else picture.array[:1]
    return not picture.bands and all(np.array_equal(colours[0], colour) for colour in colours[1:])


def from_colours(mask: Scan) -> Scan:
    if len(mask.array) in (2, 4) and np.ptp(mask.array[-1]) and not np.ptp(mask.array[:-1], axis=(1, 2)).any():
        return replace(mask, array=mask.array[-1:])  # One colour, painted on a transparent layer.
    if not is_grey(mask):
        raise InputError(_IN_COLOUR)
    return replace(mask, array=mask.array[:1])


def from_palette(mask: Scan, palette: np.ndarray, format: str) -> Scan:
    """The indices are the classes, unless the palette is merely how a picture in grey was stored."""
    indices = mask.array[:1]
    used = np.flatnonzero(np.bincount(indices.ravel(order="K")))
    colours = palette[used].astype(int)
    are_distinct = len(np.unique(colours, axis=0)) == len(used)
    if are_distinct and (colours == colours[:, :1]).all():
        greys = colours[:, 0]
        if format == "GIF" or (np.diff(greys) < 0).any() or 0 < greys.max() < _DARK:
            return replace(mask, array=palette[:, 0][indices])
    shown = {int(index): f"#{bytes(colour.tolist()).hex()}" for index, colour in zip(used, colours, strict=True)}
    return replace(mask, array=indices, palette=shown if are_distinct else {})


def from_jpeg(mask: Scan) -> Scan:
    """Return a mask of black and white as it was before compression. Other values cannot be told from artefacts."""
    if np.ptp(mask.array, axis=0).max() > _ARTEFACTS:
        raise InputError(_IN_COLOUR)
    grey = mask.array[len(mask.array) // 2]
    if not grey.any():
        return replace(mask, array=grey[None])
    if grey.max() == 1:
        note = "is a JPEG of 0 and 1, whose outlines compression moves. Export it again from its source, as PNG."
        return replace(mask, array=grey[None], notes={**mask.notes, "jpeg": note})
    if not _is_black_and_white(grey):
        raise InputError(
            "it is a JPEG with other greys than black and white, so its classes cannot be told from the artefacts of "
            "compression. Export it again from its source, as PNG."
        )
    note = "is a JPEG, which blurs values, so it is read as 0 and 255, divided at 128. PNG would keep it exact."
    return replace(mask, array=(grey[None] >= 128) * np.uint8(255), notes={**mask.notes, "jpeg": note})


def _is_black_and_white(grey: np.ndarray) -> bool:
    """Greys may lie along the edges of what is white. A patch of grey, or a grey line by itself, is a class."""
    from scipy import ndimage

    white = grey > 255 - _ARTEFACTS
    if not white.any():
        return False
    if ndimage.minimum_filter((grey > _ARTEFACTS // 3) & (grey < 255 - _ARTEFACTS // 3), 4).any():
        return False
    middle = (grey > 2 * _ARTEFACTS) & ~white
    return not middle.any() or bool(ndimage.maximum_filter(white, 5)[middle].mean() > 0.9)
