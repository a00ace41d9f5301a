"""Turn a network's outputs into a mask on the image's own grid."""

import copy
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from monai import transforms
from monai.data import MetaTensor

from bundle_trainer.data.grid import Scan
from bundle_trainer.errors import InputError
from bundle_trainer.tasks.segmentation.grid import Grid
from bundle_trainer.tasks.segmentation.packed_maps import PackedMaps
from bundle_trainer.tasks.segmentation.slabs import SeparableInverse, SlabDecoder
from bundle_trainer.tasks.values import Loaded, Maps, Prediction, Slabs
from bundle_trainer.tensors import bare

_CLEANERS, _MUCH_REMOVED = ("KeepLargest", "RemoveSmall", "MaskIntensity"), 0.2
# Resampling may give a voxel that was cropped away a rounding error's share of its neighbour.
_NOTHING = 1e-12
_RELABELLERS = (transforms.Lambdad, transforms.MapLabelValued)


def decode(logits: torch.Tensor, loaded: Loaded, overlap: bool) -> Prediction:
    return _finish(_beside_image(logits, loaded), loaded, loaded.postprocessing(), overlap, decided=False)


def _beside_image(logits: torch.Tensor, loaded: Loaded) -> torch.Tensor:
    meta = getattr(loaded.image, "meta", None)
    return logits if meta is None else MetaTensor(logits, meta=copy.deepcopy(meta))


def probability_maps(logits: torch.Tensor, loaded: Loaded, overlap: bool, activated: bool) -> Scan:
    """Activate before or after the way back as the postprocessing does, so that the likeliest class is the mask's."""
    steps = loaded.postprocessing()
    back = next((place for place, step in enumerate(steps) if isinstance(step, transforms.Invertd)), len(steps))
    activates_first = not activated and any(isinstance(step, transforms.Activationsd) for step in steps[:back])
    values = _activated(logits, overlap) if activates_first else logits.clone()
    data, grid = loaded.data | {"pred": _beside_image(values, loaded)}, Grid.of(loaded)
    maps = torch.from_numpy(grid.place_maps(transforms.Compose(steps[back : back + 1])(data)["pred"]))
    maps = _probabilities(maps, overlap, activated or activates_first)
    return Scan(maps.numpy(), grid.scan.affine if grid.has_place else None)


def _activated(values: torch.Tensor, overlap: bool) -> torch.Tensor:
    return values.sigmoid() if overlap else values.softmax(0)


def _probabilities(values: torch.Tensor, overlap: bool, activated: bool) -> torch.Tensor:
    """Finish values on the image's grid, perhaps in place. All are 0 where the transforms have cropped it away."""
    unseen = (values.amax(0) < _NOTHING) & (values.amin(0) > -_NOTHING)
    values = values if activated else _activated(values, overlap)
    if unseen.any():
        values.masked_fill_(unseen, 0)
    if not overlap:
        values[0].masked_fill_(unseen, 1)
        values /= values.sum(0)
    return values


def decode_slabs(
    slabs: Slabs, loaded: Loaded, overlap: bool, activated: bool = False, maps: Maps = None
) -> Prediction | None:
    deciding, grid = SlabDecoder.of(loaded.postprocessing(), loaded.data, loaded.image), Grid.of(loaded)
    if deciding is None or deciding.way.shape != grid.scan.shape:
        return None
    if maps and not (grid.is_at(deciding.way.affine) and _leads_to_probabilities(deciding.before, overlap, activated)):
        return None
    way = deciding.way
    packs = maps == "packed" and grid.has_place
    kept = PackedMaps(grid.scan, way.sources, overlap) if packs else _WholeMaps(grid, way)

    def keep(rows: torch.Tensor, values: torch.Tensor) -> None:
        kept.add(rows, _probabilities(values, overlap, activated or bool(deciding.before)))

    mask = deciding.mask(slabs(), keep if maps else None)
    mask = MetaTensor(mask.float() if deciding.rest else mask, meta=copy.deepcopy(loaded.image.meta))  # type: ignore[attr-defined]
    mask.affine = torch.from_numpy(way.affine)
    prediction = _finish(mask, loaded, deciding.rest, overlap, decided=True)
    return replace(prediction, maps=kept.scan() if isinstance(kept, _WholeMaps) else kept) if maps else prediction


def _leads_to_probabilities(steps: Sequence[Any], overlap: bool, activated: bool) -> bool:
    """Tell whether the steps before the way back leave the outputs alone, or activate them as the task does."""
    if len(steps) != 1 or activated:
        return not steps
    place = steps[0].keys.index("pred")
    return (steps[0].sigmoid[place], steps[0].softmax[place]) == (overlap, not overlap)


class _WholeMaps:
    """Collects rows of the probabilities in one array, which has the axes of the image."""

    def __init__(self, grid: Grid, way: SeparableInverse) -> None:
        self._grid, self._order = grid, (0, *(1 + np.argsort(way.sources)).tolist())
        self._values = torch.empty(0)

    def add(self, rows: torch.Tensor, probabilities: torch.Tensor) -> None:
        if not self._values.numel():
            self._values = torch.empty(len(probabilities), *self._grid.scan.shape)
        self._values.permute(self._order)[:, rows] = probabilities.cpu()

    def scan(self) -> Scan:
        return Scan(self._grid.place_maps(self._values), self._grid.scan.affine if self._grid.has_place else None)


def _finish(pred: torch.Tensor, loaded: Loaded, steps: Sequence[Any], overlap: bool, decided: bool) -> Prediction:
    grid, data = Grid.of(loaded), loaded.data | {"pred": pred}
    # The classes are those of the last mask before a step turns them into label values.
    classes, flags = None, list[str]()
    for step in steps:
        watching = decided and classes is None and (overlap or isinstance(step, _RELABELLERS))
        before = copy.deepcopy(data["pred"]) if watching else None  # A step may work in place.
        sizes = _sizes(data["pred"]) if decided and type(step).__name__.startswith(_CLEANERS) else None
        data = step(data)
        flags += _cleaned(sizes, data) if sizes else ()
        if before is not None and _relabels(step, len(before), len(data["pred"]), overlap):
            classes = before
        decided = decided or isinstance(step, transforms.AsDiscreted)
    mask = grid.place(data["pred"])
    outputs = mask if classes is None else grid.place(classes)
    if len(mask) > 1 and not overlap:
        raise InputError(f"The postprocessing ends in {len(mask)} channels, not in one mask. Add an argmax to it.")
    if len(mask) > 1:
        mask = (mask * np.arange(1, len(mask) + 1).reshape(-1, *[1] * (mask.ndim - 1))).max(0, keepdims=True)
    return Prediction(Scan(mask, grid.scan.affine if grid.has_place else None), outputs, flags=tuple(flags))


def _sizes(mask: torch.Tensor) -> Counter[int]:
    """Count the voxels of each class, whether it has a value or a channel."""
    mask = bare(mask).cpu()
    counts = mask.flatten(1).count_nonzero(1) if len(mask) > 1 else mask[mask > 0].long().bincount()
    return +Counter(dict(enumerate(counts.tolist())))


def _cleaned(before: Counter[int], data: dict[str, Any]) -> Iterator[str]:
    """A planned bundle's step also counts the pieces that it has kept."""
    removed = before - _sizes(data["pred"])
    yield from removal_flags(max(removed[each] / size for each, size in before.items()))
    if (pieces := data.get("pred_pieces", 1)) > 1:
        yield f"A class is in {pieces} large pieces, where the training masks had one."


def removal_flags(share: float) -> list[str]:
    return [f"Postprocessing removed {share:.0%} of a class."] if share > _MUCH_REMOVED else []


def _relabels(step: Any, channels_before: int, channels_after: int, overlap: bool) -> bool:
    """A step that merges exclusive classes still decides between them, so what it gives is what is scored."""
    if overlap:
        return isinstance(step, _RELABELLERS) or channels_after != channels_before
    return isinstance(step, _RELABELLERS) and channels_before == 1
