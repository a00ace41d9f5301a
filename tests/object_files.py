"""Pictures and volumes of round objects, some of which touch."""

from pathlib import Path

import numpy as np
from scan_files import save

AFFINE = np.diag([-1.5, 1.5, 2.0, 1])


def cells(number, shape=(48, 40)):
    """Return an image and its mask. Each object is brightest in its middle, and the first two touch."""
    random, grid = np.random.default_rng(number), np.indices(shape)
    centres = [(8, 9), (16, 10), (36, 10), (12, 29), (33, 29)][: 3 + number % 3]
    centres = [
        (*(each + random.integers(-1, 2, 2) * (at > 1)), *np.divide(shape[2:], 2)) for at, each in enumerate(centres)
    ]
    distances = np.array([np.linalg.norm((grid.T - centre).T, axis=0) for centre in centres])
    mask = np.where(distances.min(0) < 5, 1 + distances.argmin(0), 0)
    return np.where(mask, 240 - 25 * distances.min(0), 10).round() + random.integers(0, 10, shape), mask


def write_cells(root, count=10, shape=(48, 40)):
    ending = ".png" if len(shape) == 2 else ".nii.gz"
    for number in range(count):
        for folder, array in zip(("images", "labels"), cells(number, shape), strict=True):
            save(Path(root, folder, f"c{number}{ending}"), array.astype(np.uint8), AFFINE)
    return Path(root).absolute()


def write_object_files(root, count=10, image="c{0}/images/c{0}.png", masks="c{0}/masks/{1}.png"):
    for number in range(count):
        array, mask = cells(number)
        save(Path(root, image.format(number)), array)
        for value in range(1, mask.max() + 1):
            save(Path(root, masks.format(number, f"{number}{value}f")), 255 * (mask == value))
    return Path(root).absolute()
