"""Transforms that derive a field from a mask: signed distances, border weights, or an empty stand-in.

Their `keys` name the field that they add. They are deterministic, so a cache holds their result.
"""

import copy
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from monai.config import KeysCollection
from monai.data import MetaTensor
from monai.transforms import MapTransform
from scipy import ndimage

from bundle_trainer.data.spacing import spacing_of
from bundle_trainer.errors import InputError


def signed_distance(region: np.ndarray, spacing: Sequence[float] | None = None) -> np.ndarray:
    """Return each voxel's distance to the nearest one on the other side of a region's border, negative inside.

    A region that is absent, or fills the image, has no border, and gives zero.
    """
    if not region.any() or region.all():
        return np.zeros(region.shape)
    return ndimage.distance_transform_edt(~region, spacing) - ndimage.distance_transform_edt(region, spacing)


def _regions(label: Any, num_classes: int | None) -> np.ndarray:
    """Return a channel for each class, from a mask of class numbers or from one that has those channels."""
    mask = torch.as_tensor(label).detach().cpu().numpy()
    if len(mask) > 1:
        return mask > 0.5
    if not num_classes:
        raise InputError("The label has one channel, so its classes are unknown. Set num_classes.")
    # Rounded, because a bundle may interpolate its labels.
    values = np.rint(mask[0])
    if values.min() < 0 or values.max() >= num_classes:
        raise InputError(
            f"The label holds {values.min():g} to {values.max():g}, but the classes are 0 to {num_classes - 1}. "
            "Map its values first, as with --label-map, or raise num_classes."
        )
    return np.stack([values == value for value in range(num_classes)])


def _beside(source: Any, array: np.ndarray) -> torch.Tensor:
    """Give an array the position and the history of its source, so that later transforms move both alike."""
    tensor = torch.as_tensor(array, dtype=torch.float32, device=torch.as_tensor(source).device)
    if not isinstance(source, MetaTensor):
        return tensor
    return MetaTensor(tensor, meta=copy.deepcopy(source.meta), applied_operations=list(source.applied_operations))


class SignedDistanceMapd(MapTransform):
    """Add a signed distance map for each class of the field `label_key`, which has its channels first.

    Distances follow the label's affine, so they are in mm for a scan and stay true after resampling. The case's field
    `spacing` gives the size of a pixel in a picture or an array. The argument `spacing` overrules both.
    """

    def __init__(
        self,
        keys: KeysCollection = "distance",
        label_key: str = "label",
        num_classes: int | None = None,
        include_background: bool = True,
        spacing: Sequence[float] | None = None,
    ) -> None:
        super().__init__(keys)
        self.label_key, self.num_classes = label_key, num_classes
        self.include_background, self.spacing = include_background, spacing

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        label = data[self.label_key]
        regions = _regions(label, self.num_classes)[not self.include_background :]
        spacing = self.spacing or _voxel_size(label, spacing_of(data))
        maps = np.stack([signed_distance(region, spacing).astype(np.float32) for region in regions])
        return {**data, **{key: _beside(label, maps) for key in self.keys}}


def _voxel_size(label: Any, listed: Sequence[float]) -> list[float]:
    rank = label.ndim - 1
    steps = label.affine.cpu().numpy()[:-1, :rank] if isinstance(label, MetaTensor) else np.eye(rank)
    # Without a header, the affine leads to the file's pixels, whichever way they have been turned or resized since.
    scale = np.array([*listed, *[1.0] * len(steps)])[: len(steps), None]
    return np.linalg.norm(scale * steps, axis=0).tolist()


class BorderWeightsd(MapTransform):
    """Add U-Net's weight for each pixel: a class term plus `w0 * exp(-d² / (2 * sigma²))`, with `d` in pixels.

    `d` is the distance to the nearest pixel of another class. With `between_objects` it is, as in Ronneberger et al.,
    the sum of the distances to the two nearest objects, and only the background gains weight. The class term is
    `class_weights`, or else gives each class that is present the same total, with a mean of 1.
    """

    def __init__(
        self,
        keys: KeysCollection = "weight",
        label_key: str = "label",
        num_classes: int | None = None,
        w0: float = 10.0,
        sigma: float = 5.0,
        class_weights: Sequence[float] | None = None,
        between_objects: bool = False,
    ) -> None:
        super().__init__(keys)
        if sigma <= 0:
            raise InputError(f"sigma cannot be {sigma}. Give the border's width in pixels, such as 5.")
        self.label_key, self.num_classes, self.w0, self.sigma = label_key, num_classes, w0, sigma
        self.class_weights, self.between_objects = class_weights, between_objects

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        label = data[self.label_key]
        regions = _regions(label, self.num_classes)
        sizes = regions.reshape(len(regions), -1).sum(1)
        by_class = self.class_weights or sizes.sum() / (np.count_nonzero(sizes) * sizes.clip(min=1))
        if len(by_class) != len(regions):
            raise InputError(f"class_weights has {len(by_class)} values for {len(regions)} classes. Give one for each.")
        distance = _gaps(regions) if self.between_objects else _depths(regions)
        weights = np.tensordot(by_class, regions, 1) + self.w0 * np.exp(-(distance**2) / (2 * self.sigma**2))
        return {**data, **{key: _beside(label, weights[None]) for key in self.keys}}


def _depths(regions: np.ndarray) -> np.ndarray:
    depths = np.full(regions.shape[1:], np.inf)
    for region in (region for region in regions if region.any() and not region.all()):
        depths[region] = ndimage.distance_transform_edt(region)[region]
    return depths


def _gaps(regions: np.ndarray) -> np.ndarray:
    nearest = second = np.full(regions.shape[1:], np.inf)
    for objects, count in map(ndimage.label, regions[1:]):
        for number in range(1, count + 1):
            distance = ndimage.distance_transform_edt(objects != number)
            nearest, second = np.minimum(nearest, distance), np.minimum(second, np.maximum(nearest, distance))
    return np.where(regions[0], nearest + second, np.inf)


class BackgroundLabeld(MapTransform):
    """Give a case that lacks one of `keys` a mask of zeros on the grid of `image_key`, which has its channels first."""

    def __init__(self, keys: KeysCollection = "label", image_key: str = "image") -> None:
        super().__init__(keys)
        self.image_key = image_key

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        image = data[self.image_key]
        missing = [key for key in self.keys if data.get(key) is None]
        return {**data, **{key: _beside(image, np.zeros((1, *image.shape[1:]))) for key in missing}}
