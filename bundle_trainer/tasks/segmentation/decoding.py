"""Turn a network's outputs into a mask on the image's own grid."""

import copy
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from monai import transforms
from monai.data import MetaTensor

from bundle_trainer.data.grid import Scan
from bundle_trainer.errors import InputError
from bundle_trainer.tasks.segmentation.grid import Grid
from bundle_trainer.tasks.segmentation.slabs import SlabDecoder
from bundle_trainer.tasks.values import Loaded, Prediction, Slabs
from bundle_trainer.tensors import bare

_CLEANERS, _MUCH_REMOVED = ("KeepLargest", "RemoveSmall"), 0.2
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

    def activate(values: torch.Tensor) -> torch.Tensor:
        return values.sigmoid() if overlap else values.softmax(0)

    data = loaded.data | {"pred": _beside_image(activate(logits) if activates_first else logits.clone(), loaded)}
    grid = Grid.of(loaded)
    maps = grid.place_maps(transforms.Compose(steps[back : back + 1])(data)["pred"])
    unseen = ~maps.any(0)  # The transforms have cropped these voxels away.
    maps = maps if activated or activates_first else activate(torch.from_numpy(maps)).numpy()
    maps[:, unseen] = 0
    if not overlap:
        maps[0, unseen] = 1
        maps /= maps.sum(0)
    return Scan(maps, grid.scan.affine if grid.has_place else None)


def decode_slabs(slabs: Slabs, loaded: Loaded, overlap: bool) -> Prediction | None:
    deciding = SlabDecoder.of(loaded.postprocessing(), loaded.data, loaded.image)
    if deciding is None or deciding.way.shape != Grid.of(loaded).scan.shape:
        return None
    mask = deciding.mask(slabs())
    mask = MetaTensor(mask.float() if deciding.rest else mask, meta=copy.deepcopy(loaded.image.meta))  # type: ignore[attr-defined]
    mask.affine = torch.from_numpy(deciding.way.affine)
    return _finish(mask, loaded, deciding.rest, overlap, decided=True)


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
    if (share := max(removed[each] / size for each, size in before.items())) > _MUCH_REMOVED:
        yield f"Postprocessing removed {share:.0%} of a class."
    if (pieces := data.get("pred_pieces", 1)) > 1:
        yield f"A class is in {pieces} large pieces, where the training masks had one."


def _relabels(step: Any, channels_before: int, channels_after: int, overlap: bool) -> bool:
    """A step that merges exclusive classes still decides between them, so what it gives is what is scored."""
    if overlap:
        return isinstance(step, _RELABELLERS) or channels_after != channels_before
    return isinstance(step, _RELABELLERS) and channels_before == 1
