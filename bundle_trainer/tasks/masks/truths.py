"""Follow a real label through the bundle's transforms, and back out through prediction's."""

from typing import Any

import numpy as np
import torch
from monai.data.utils import to_affine_nd

from bundle_trainer.data.grid import Scan, resample
from bundle_trainer.scores.dice import DiceCounts, region
from bundle_trainer.tasks.masks.grid import Grid
from bundle_trainer.tasks.task import Task
from bundle_trainer.tasks.values import Decoder, Loaded
from bundle_trainer.tensors import bare

# Resampling moves borders, and a thin structure is mostly border. A fault leaves next to nothing in common.
_SAME_GRID, _OTHER_GRID, _ROUND_TRIP = 0.99, 0.3, 0.7
# Outputs for all classes on a large grid would take more memory than training does.
_MOST_VALUES = 2**28


def targets(given: np.ndarray, label: Any) -> dict[int, tuple[float, ...]]:
    """Return, for each value of the mask `given`, the median of each of the label's channels there."""
    converted = bare(label).cpu().float().numpy()
    converted = converted[None] if converted.ndim < given.ndim else converted
    meta = getattr(label, "meta", {})
    if "original_affine" in meta:  # A loader may turn what it reads.
        here, there = (np.asarray(to_affine_nd(3, np.asarray(meta[key]))) for key in ("affine", "original_affine"))
        converted = resample(Scan(converted, here), Scan(given, there)).array
    if len(given) > 1 or converted.shape[1:] != given.shape[1:]:
        return {}
    values = [value for value in np.unique(given) if value.is_integer()]
    return {int(value): tuple(np.median(converted[:, given[0] == value], axis=1).tolist()) for value in values}


def same_truth(task: Task, validated: Any, label: Any, loaded: Loaded, count: int) -> bool:
    grid = Grid.of(loaded)
    if count * grid.scan.array.size > _MOST_VALUES and len(validated) > 1:
        return True
    theirs, ours = grid.place(validated), grid.place_label(label)
    # Validation may crop a part of the label away, so the question is whether what it keeps is there.
    is_resampled = sorted(validated.shape[1:]) != sorted(ours.shape[1:])
    return _share_found(task, theirs, ours, count) >= (_OTHER_GRID if is_resampled else _SAME_GRID)


def decodes_truth(task: Task, validated: Any, loaded: Loaded, count: int, decode: Decoder) -> bool:
    grid = Grid.of(loaded)
    is_large = count * max(grid.scan.array.size, validated[0].numel()) > _MOST_VALUES
    if is_large or validated.shape[1:] != loaded.image.shape[1:]:
        return True
    mask = bare(validated).cpu().float().round()
    regions = torch.stack([region(mask, output, count, task.overlap) for output in range(count)]).float()
    predicted = decode(regions if task.activated else 20 * regions - 10).outputs
    assert predicted is not None
    # A clean-up may remove most of the label, so the question is whether what is predicted is true.
    return _share_found(task, predicted, grid.place(validated), count) >= _ROUND_TRIP


def _share_found(task: Task, part: np.ndarray, whole: np.ndarray, count: int) -> float:
    """Return the share of the foreground of `part` that has the same class in `whole`."""
    masks = [torch.from_numpy(np.ascontiguousarray(each)) for each in (part, whole)]
    classes = range(0 if task.overlap else 1, count)
    regions = ((region(masks[0], at, count, task.overlap), region(masks[1], at, count, task.overlap)) for at in classes)
    both, in_part, in_whole = DiceCounts().add("", regions).sum(0).tolist()
    return both / in_part if in_part else float(not in_whole)
