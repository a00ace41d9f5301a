"""Quicker ways to the results of MONAI's NIfTI reader, `Spacing` and `AsDiscrete`."""

from collections.abc import Iterable
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import monai.transforms as mt
import numpy as np
import torch
from isal import igzip
from monai.data import MetaTensor, NibabelReader, get_track_meta
from monai.transforms import LoadImaged
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from bundle_trainer.compat.monai import readers_of
from bundle_trainer.compat.nibabel import reading_gzip_with
from bundle_trainer.compat.patching import change_class, shared
from bundle_trainer.data.grid import in_c_order
from bundle_trainer.tensors import bare

_ROUNDING = 1e-12
_TIE = 1e-6
# A few rows at a time, or the copies of a scan in float64 would be the peak of a run's memory.
_SLAB_BYTES = 8 * 2**20


@shared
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


@dataclass(frozen=True)
class _Grid:
    """The arguments of `affine_grid`, in place of its three float64 coordinates for every voxel."""

    theta: torch.Tensor
    size: list[int]
    align_corners: bool

    def line(self, axis: int) -> torch.Tensor:
        """Return one axis's coordinates from torch's own arithmetic, because rounding decides ties in a label."""
        rank = len(self.size) - 2
        thin = [1, 1, *(self.size[2 + each] if each == axis else 2 for each in range(rank))]
        grid = functional.affine_grid(self.theta, thin, self.align_corners)[0, ..., rank - 1 - axis]
        return grid.movedim(axis, 0).flatten(1)[:, 0]


def _sample_by_axis(image: torch.Tensor, grid: _Grid, mode: str, padding_mode: str) -> torch.Tensor | None:
    """Resample one axis at a time, in float64 and to float32. None where that would not give `grid_sample`'s result."""
    matrix = grid.theta[0, :, :-1]
    shear = (matrix - matrix.diagonal().diag()).abs().max()
    if shear > _ROUNDING or padding_mode != "border" or mode not in ("nearest", "bilinear") or min(grid.size[2:]) < 2:
        return None
    places = {}
    for axis, size in enumerate(image.shape[2:]):
        line = grid.line(axis)
        place = (line + 1) / 2 * (size - 1) if grid.align_corners else ((line + 1) * size - 1) / 2
        places[axis + 2] = place.clamp(0, size - 1)
        if mode == "nearest" and ((place % 1 - 0.5).abs() < _TIE).any():
            if shear or image.ndim != 5:  # torch's 2D kernel orders its arithmetic differently.
                return None
            ramp = torch.arange(size, dtype=line.dtype).view(1, 1, 1, 1, size)
            at = functional.pad(line.view(1, 1, 1, -1, 1), (0, 2))
            places[axis + 2] = functional.grid_sample(ramp, at, "nearest", "border", grid.align_corners).flatten()
    result = image.new_empty(*image.shape[:2], *map(len, places.values()), dtype=torch.float32)
    rest = sorted(list(places)[1:], key=lambda dim: len(places[dim]) / image.shape[dim])  # Shrink first.
    rows = max(1, _SLAB_BYTES // (8 * max(image[:, :, 0].numel(), result[:, :, 0].numel())))
    for target, place in zip(result.split(rows, 2), places[2].split(rows), strict=True):
        slab = _sample_along(image, 2, place, mode)
        for dim in rest:
            slab = _sample_along(slab, dim, places[dim], mode)
        target.copy_(slab)
    return result


def _sample_along(image: torch.Tensor, dim: int, place: torch.Tensor, mode: str) -> torch.Tensor:
    if mode == "nearest":
        return image.index_select(dim, place.round().long())
    low = place.floor().long()
    above = image.index_select(dim, (low + 1).clamp(max=image.shape[dim] - 1)).double()
    return image.index_select(dim, low).double().lerp_(above, (place - low).view(-1, *[1] * (image.ndim - 1 - dim)))


class _NotByAxis(Exception):
    """Only MONAI's own way gives the right result."""


class _Separable(TorchFunctionMode):
    """Within this thread and block, answer `affine_grid` and `grid_sample` together, from the voxels of `image`."""

    def __init__(self, image: torch.Tensor) -> None:
        super().__init__()
        self._image = image

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is functional.affine_grid:
            theta, size = args[:2]
            if theta.dtype != torch.float64 or len(size) != self._image.ndim + 1:
                raise _NotByAxis
            return _Grid(theta, [int(each) for each in size], bool(kwargs.get("align_corners")))
        if func is functional.grid_sample and isinstance(grid := args[1], _Grid):
            result = _sample_by_axis(self._image[None], grid, kwargs["mode"], kwargs["padding_mode"])
            if result is None:
                raise _NotByAxis
            return result
        return func(*args, **kwargs)


class SpatialResample(mt.SpatialResample):
    """Named as its parent, because the name goes into the record from which a transform is inverted."""

    def __call__(self, img: Any, *args: Any, **kwargs: Any) -> Any:
        is_spline = isinstance(kwargs.get("mode", self.mode), int) or isinstance(self.mode, int)
        if type(img) is MetaTensor and img.is_cpu and img.ndim in (3, 4) and not is_spline and not kwargs.get("lazy"):
            # MONAI works out the grid and the metadata from an image without channels, and so copies no voxel.
            outline = bare(img)[:0].as_subclass(MetaTensor).copy_meta_from(img)
            with suppress(_NotByAxis), _Separable(bare(img)):
                result = super().__call__(outline, *args, **kwargs)
                if len(result):  # Otherwise there was nothing to resample.
                    return result
        return super().__call__(img, *args, **kwargs)


def resample_by_axis(built: Iterable[Any]) -> bool:
    spacings = [part.spacing_transform if type(part) is mt.Spacingd else part for part in built]
    resamplers = [each.sp_resample for each in spacings if type(each) is mt.Spacing]
    stock = [each for each in resamplers if type(each) is mt.SpatialResample]
    for resampler in stock:
        change_class(resampler, SpatialResample)
    return bool(stock)


class AsDiscrete(mt.AsDiscrete):
    """On the CPU, `max` is ten times as fast as `argmax` along the first axis, and comparing beats scattering."""

    def __call__(
        self, img: Any, argmax: Any = None, to_onehot: Any = None, threshold: Any = None, rounding: Any = None
    ) -> Any:
        stock = partial(super().__call__, img, argmax, to_onehot, threshold, rounding)
        others = self.kwargs or any(each is not None for each in (threshold, rounding, self.threshold, self.rounding))
        if others or not isinstance(img, MetaTensor) or not get_track_meta() or not img.numel():
            return stock()
        values, classes = bare(img), self.to_onehot if to_onehot is None else to_onehot
        if self.argmax if argmax is None else argmax:
            values = values.detach().max(0, keepdim=True).indices
        if classes is not None:
            values = values.long()
            low, high = values.aminmax()
            if type(classes) is not int or values.shape[:1] != (1,) or low < 0 or high >= classes:
                return stock()  # For its error.
            values = values == torch.arange(classes, device=values.device).view(-1, *[1] * (values.ndim - 1))
        return values.to(torch.float, copy=True).as_subclass(MetaTensor).copy_meta_from(img)


def argmax_by_max(built: Iterable[Any]) -> bool:
    converters = [part.converter if type(part) is mt.AsDiscreted else part for part in built]
    stock = [each for each in converters if type(each) is mt.AsDiscrete]
    for converter in stock:
        change_class(converter, AsDiscrete)
    return bool(stock)
