"""Follow a real label through the bundle's transforms, and back out through prediction's."""

from typing import Any

import numpy as np
import torch
from monai.data.utils import to_affine_nd

from bundle_trainer.data.grid import Scan, resample
from bundle_trainer.scores.dice import DiceCounts, region
from bundle_trainer.tasks.segmentation.flip_detection import fits_better_reoriented
from bundle_trainer.tasks.segmentation.grid import Grid
from bundle_trainer.tasks.task import Task
from bundle_trainer.tasks.values import Decoder, Loaded, TruthDifference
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


def truth_difference(
    task: Task, validated: Any, label: Any, loaded: Loaded, count: int, decode: Decoder
) -> TruthDifference | None:
    grid = Grid.of(loaded)
    if count * grid.scan.array.size > _MOST_VALUES and len(validated) > 1:
        return None
    ours = grid.place_label(label)
    least = _SAME_GRID if sorted(validated.shape[1:]) == sorted(ours.shape[1:]) else _OTHER_GRID

    def difference(theirs: np.ndarray) -> TruthDifference | None:
        if is_misoriented(theirs, ours, task.overlap):
            return "turned"
        # Validation may crop a part of the label away, so the question is whether what it keeps is there.
        return None if _share_found(task, theirs, ours, count) >= least else "other"

    found = difference(grid.place(validated))
    # `Transposed` leaves the affine as it was, so only undoing the steps tells where its voxels belong.
    decoded = _decoded(task, validated, loaded, count, decode) if found else None
    return found if decoded is None else difference(decoded)


def decodes_truth(task: Task, validated: Any, label: Any, loaded: Loaded, count: int, decode: Decoder) -> bool:
    if (predicted := _decoded(task, validated, loaded, count, decode)) is None:
        return True
    grid = Grid.of(loaded)
    placed = grid.place(validated)
    # A clean-up may remove most of the label, so the question is whether what is predicted is true.
    if _share_found(task, predicted, placed, count) >= _ROUND_TRIP:
        return True
    if label is None:
        return False
    ours = grid.place_label(label)
    return _share_found(task, predicted, ours, count) > max(_share_found(task, placed, ours, count), _OTHER_GRID)


def is_misoriented(mask: np.ndarray, label: np.ndarray, overlap: bool) -> bool:
    """Tell whether a mask on a label's grid would fit that clearly better if it were mirrored or turned."""

    def numbered(channels: np.ndarray) -> np.ndarray:
        return np.asarray(channels.any(0) if overlap else channels.argmax(0) if len(channels) > 1 else channels[0])

    return fits_better_reoriented(numbered(mask), numbered(label))


def _decoded(task: Task, validated: Any, loaded: Loaded, count: int, decode: Decoder) -> np.ndarray | None:
    """Return the prediction from outputs that equal validation's label, unless that cannot be tried."""
    is_large = count * max(Grid.of(loaded).scan.array.size, validated[0].numel()) > _MOST_VALUES
    if is_large or validated.shape[1:] != loaded.image.shape[1:]:
        return None
    mask = bare(validated).cpu().float().round()
    regions = torch.stack([region(mask, output, count, task.overlap) for output in range(count)]).float()
    return decode(regions if task.activated else 20 * regions - 10).outputs


def _share_found(task: Task, part: np.ndarray, whole: np.ndarray, count: int) -> float:
    """Return the share of the foreground of `part` that has the same class in `whole`."""
    masks = [torch.from_numpy(np.ascontiguousarray(each)) for each in (part, whole)]
    classes = range(0 if task.overlap else 1, count)
    regions = ((region(masks[0], at, count, task.overlap), region(masks[1], at, count, task.overlap)) for at in classes)
    both, in_part, in_whole = DiceCounts().add("", regions).sum(0).tolist()
    return both / in_part if in_part else float(not in_whole)
