"""Turn a network's outputs into a mask on the image's own grid, and measure how an ensemble's members disagree."""

import copy
from collections.abc import Sequence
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

_PART = 2**22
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
    classes = None
    for step in steps:
        watching = decided and classes is None and (overlap or isinstance(step, _RELABELLERS))
        before = copy.deepcopy(data["pred"]) if watching else None  # A step may work in place.
        data = step(data)
        if before is not None and _relabels(step, len(before), len(data["pred"]), overlap):
            classes = before
        decided = decided or isinstance(step, transforms.AsDiscreted)
    mask = grid.place(data["pred"])
    outputs = mask if classes is None else grid.place(classes)
    if len(mask) > 1 and not overlap:
        raise InputError(f"The postprocessing ends in {len(mask)} channels, not in one mask. Add an argmax to it.")
    if len(mask) > 1:
        mask = (mask * np.arange(1, len(mask) + 1).reshape(-1, *[1] * (mask.ndim - 1))).max(0, keepdims=True)
    return Prediction(Scan(mask, grid.scan.affine if grid.has_place else None), outputs)


def _relabels(step: Any, channels_before: int, channels_after: int, overlap: bool) -> bool:
    """A step that merges exclusive classes still decides between them, so what it gives is what is scored."""
    if overlap:
        return isinstance(step, _RELABELLERS) or channels_after != channels_before
    return isinstance(step, _RELABELLERS) and channels_before == 1


class MaskDisagreement:
    """The disagreement is 1 less the mean Dice of each member with the ensemble, over the classes that either has.

    The masks are those on the network's grid, before any postprocessing.
    """

    def __init__(self, count: int, overlap: bool, activated: bool) -> None:
        self._count, self._overlap, self._threshold = count, overlap, 0.5 if activated else 0.0
        # For each member and class: the voxels that it shares with the ensemble, and the sizes of both.
        self._counts = torch.zeros(())

    def vote(self, outputs: torch.Tensor) -> torch.Tensor:
        if self._overlap:
            return (outputs > self._threshold).flatten(1)
        return outputs.max(0).indices.flatten().to(torch.int16)

    def add(self, members: Sequence[torch.Tensor], ensemble: torch.Tensor) -> None:
        sizes = self._sizes(ensemble)
        counts = [torch.stack([self._shared(own, ensemble), self._sizes(own) + sizes]) for own in members]
        self._counts = self._counts + torch.stack(counts).cpu().double()

    @property
    def disagreement(self) -> float:
        shared, sizes = self._counts.unbind(1)
        return float(1 - (2 * shared / sizes).nanmean().nan_to_num(1))

    def _shared(self, one: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
        return self._sizes(one & other if self._overlap else one[one == other])

    def _sizes(self, vote: torch.Tensor) -> torch.Tensor:
        return vote.count_nonzero(1) if self._overlap else vote.bincount(minlength=self._count)[1:]


class ExpectedDice:
    """The Dice that the mask would have if the network's probabilities were right, over the classes that it shows.

    An empty mask is as sure as its most doubtful voxel.
    """

    def __init__(self, overlap: bool, activated: bool) -> None:
        self._overlap, self._activated = overlap, activated
        # For each class: the probability inside its mask, that everywhere, and the size of the mask.
        self._sums, self._highest = torch.zeros(()), 0.0

    def add(self, outputs: torch.Tensor) -> None:
        for part in bare(outputs).flatten(1).split(max(1, _PART // len(outputs)), 1):
            chances = part.float()
            if not self._activated:
                chances = chances.sigmoid() if self._overlap else chances.softmax(0)
            chosen = chances > 0.5 if self._overlap else chances == chances.amax(0)
            chances, chosen = (chances, chosen) if self._overlap else (chances[1:], chosen[1:])
            sums = torch.stack([(chances * chosen).sum(1), chances.sum(1), chosen.sum(1)])
            self._sums, self._highest = self._sums + sums.cpu().double(), max(self._highest, float(chances.max()))

    @property
    def confidence(self) -> float:
        inside, everywhere, size = self._sums[:, self._sums[2] > 0]
        return float((2 * inside / (everywhere + size)).mean()) if len(size) else 1 - self._highest
