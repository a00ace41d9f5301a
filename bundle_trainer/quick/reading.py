"""Quicker ways to the voxels that MONAI reads from a NIfTI file."""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import numpy as np
from isal import igzip
from monai.data import NibabelReader
from monai.transforms import LoadImaged

from bundle_trainer.compat.monai import readers_of
from bundle_trainer.compat.nibabel import reading_gzip_with
from bundle_trainer.compat.patching import change_class
from bundle_trainer.data.grid import in_c_order


def quick_gzip() -> AbstractContextManager[None]:
    """Within the block, nibabel reads `.gz` files with ISA-L."""
    return reading_gzip_with(partial(igzip.IGzipFile, mode="rb"))


class NibabelReaderInOrder(NibabelReader):
    """MONAI would bring the voxels into torch's order one by one, after it has made them floats."""

    def get_data(self, img: Any) -> tuple[np.ndarray, dict[Any, Any]]:
        array, meta = super().get_data(img)
        return in_c_order(array) if isinstance(array, np.ndarray) and array.ndim == 3 else array, meta


def read_in_order(built: Iterable[Any]) -> bool:
    loads = [part for part in built if isinstance(part, LoadImaged)]
    stock = [reader for load in loads for reader in readers_of(load) if type(reader) is NibabelReader]
    for reader in stock:
        change_class(reader, NibabelReaderInOrder)
    return bool(stock)
