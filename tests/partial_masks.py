"""Small scans with two organs, whose masks may be missing, skip slices or lack a class."""

from pathlib import Path

import numpy as np
from scan_files import save

AFFINE = np.diag([1.5, 1.5, 4.0, 1])
X, Y, Z = np.indices((32, 28, 12))


def scan(number):
    random, mask = np.random.default_rng(number), np.zeros(X.shape, np.uint8)
    for x, radius, value in ((9, 6, 1), (23, 4, 2)):
        mask[(np.hypot(X - x - number % 3, Y - 13 - number % 2) < radius) & (Z > 0) & (Z < 11)] = value
    return (np.take([100, 300, 200], mask) + random.normal(0, 10, X.shape)).astype(np.float32), mask


def every_third_slice(mask):
    return mask * (Z % 3 == 1)


def without_second_class(mask):
    return mask * (mask != 2)


def write(root, numbers, drawn=np.asarray, name="case{:02}", images="images", labels="labels"):
    """`drawn` makes each mask from the true one. With None, there are no masks."""
    for number in numbers:
        image, mask = scan(number)
        save(Path(root, images, f"{name.format(number)}.nii.gz"), image, AFFINE)
        if drawn:
            save(Path(root, labels, f"{name.format(number)}.nii.gz"), drawn(mask).astype(np.uint8), AFFINE)
    return Path(root).absolute()


def names(cases):
    return [case.name for case in cases]
