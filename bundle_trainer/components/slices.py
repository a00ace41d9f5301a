"""A dataset of slices in parallel folders."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from monai.data import CacheDataset, Dataset

from bundle_trainer.data.layouts.parallel import read_parallel


def slice_dataset(
    root: Path | str,
    folders: Mapping[str, str] | None = None,
    transform: Any = None,
    spacing: Path | str | None = None,
    cache_rate: float = 0.0,
) -> Dataset:
    """Return the cases below `root`, with a field for each of `folders`: by default `image` from img, `label` from gt.

    `spacing` is a file, from `root`; by default the `spacing.json`, `.csv` or `.pkl` in or beside it. `cache_rate` is
    the share to hold in memory. The result is one of MONAI's own datasets, which is what the disk cache takes.
    """
    cases = read_parallel(Path(root), folders or {"image": "img", "label": "gt"}, spacing)
    return (
        CacheDataset(cases, transform, cache_rate=cache_rate, progress=False)
        if cache_rate
        else Dataset(cases, transform)
    )
