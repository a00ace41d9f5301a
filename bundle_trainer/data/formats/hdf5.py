"""Read the arrays `image` and `label` of an HDF5 file. Like NumPy's, they have no position."""

from pathlib import Path
from typing import Any

import numpy as np

from bundle_trainer.data.limits import limit_voxels
from bundle_trainer.data.names import IMAGE_WORDS, MASK_WORDS
from bundle_trainer.errors import InputError
from bundle_trainer.extras import extra

_IMAGES, _MASKS = {*IMAGE_WORDS, "raw", "data"}, MASK_WORDS


def _open(path: str | Path) -> Any:
    return extra("h5py", "HDF5 files").File(path, "r")


def _arrays(file: Any, names: set[str]) -> list[str]:
    return [name for name in file if name.lower() in names and getattr(file.get(name), "ndim", 0) > 1]


def contents(path: str) -> tuple[bool, bool]:
    """Tell whether a file holds an image, and a mask. A damaged one counts as both, so that the check names it."""
    try:
        with _open(path) as file:
            return bool(_arrays(file, _IMAGES)), bool(_arrays(file, _MASKS))
    except OSError:
        return True, True


def read_array(path: Path, as_mask: bool) -> np.ndarray:
    with _open(path) as file:
        own, other = (_MASKS, _IMAGES) if as_mask else (_IMAGES, set[str]())
        # A file of its own may call a mask `data`, but then it is no case by itself.
        found = _arrays(file, own) or (_arrays(file, other & {"data"}) if len(file) == 1 else [])
        if len(found) != 1:
            wanted = "label" if as_mask else "image"
            raise InputError(f"it holds {', '.join(file) or 'nothing'}, but one array is needed. Name it `{wanted}`.")
        limit_voxels(file[found[0]].shape)
        return np.asarray(file[found[0]])
