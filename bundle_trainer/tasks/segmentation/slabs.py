"""Decide the classes a slab at a time, so that the outputs never exist whole on the image's own grid."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from monai import transforms
from monai.data import MetaTensor
from monai.data.utils import AFFINE_TOL, no_collation, to_affine_nd

from bundle_trainer.tensors import bare

_PADS = ("Pad", "SpatialPad", "BorderPad", "DivisiblePad")
_CROPS = ("SpatialCrop", "CenterSpatialCrop", "CenterScaleCrop", "CropForeground")
# How far, in voxels, an axis may stray from another over its whole length and still count as parallel to it.
_STRAYING = 1e-4
_SLAB_VALUES = 2**22
Keeper = Callable[[torch.Tensor, torch.Tensor], None]


class NotSeparable(Exception):
    """A transform is unknown, or mixes the axes."""


@dataclass(frozen=True)
class SeparableInverse:
    """For each axis of the grid that `affine` places: the network's axis along which it runs, and a matrix.

    Row `i` of that matrix has the share of each of the network's voxels in voxel `i`.
    """

    sources: tuple[int, ...]
    matrices: tuple[np.ndarray, ...]
    affine: np.ndarray

    @classmethod
    def of(cls, image: MetaTensor) -> Self:
        shape = image.shape[1:]
        way = cls(tuple(range(len(shape))), tuple(map(np.eye, shape)), _affine(image.affine, len(shape)))
        for record in reversed(image.applied_operations):
            if padding := record.get("extra_info", {}).get("pad_info"):  # A crop that also pads.
                way = way.undoing(padding)
            way = way.undoing(record)
        return way

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(len, self.matrices))

    def undoing(self, record: Mapping[str, Any]) -> Self:
        """Return the way that goes on through the inverse of one more transform."""
        kind, extra = record.get("class"), record.get("extra_info", {})
        if kind == "Lambda":
            return self
        if kind in _PADS and not any(extra["padded"][0]):
            return self._widened([(-int(before), -int(after)) for before, after in extra["padded"][1:]])
        if kind in _CROPS:
            return self._widened(np.reshape(extra["cropped"], (-1, 2)).tolist())
        if kind == "Orientation":
            return self._on_grid(extra["original_affine"], record["orig_size"], only_turns=True)
        is_linear = extra.get("mode") in ("bilinear", "trilinear") and extra.get("padding_mode") == "border"
        if kind == "SpatialResample" and is_linear and extra["align_corners"] in (False, "none"):
            return self._on_grid(extra["src_affine"], record["orig_size"], only_turns=False)
        raise NotSeparable

    def _widened(self, margins: Sequence[Sequence[int]]) -> Self:
        """A margin is filled with zeros. One below zero is cut off."""
        if len(margins) != len(self.matrices):
            raise NotSeparable
        matrices, affine = [], self.affine.copy()
        for axis, (matrix, (before, after)) in enumerate(zip(self.matrices, margins, strict=True)):
            matrices.append(np.eye(before + len(matrix) + after, len(matrix), -before) @ matrix)
            affine[:, -1] -= before * affine[:, axis]
        return type(self)(self.sources, tuple(matrices), affine)

    def _on_grid(self, target: Any, sizes: Sequence[int], only_turns: bool) -> Self:
        rank, shape = len(self.matrices), tuple(map(int, sizes))
        affine = _affine(target, rank)
        relation = np.linalg.solve(self.affine, affine)
        pairs = ((relation, np.eye(rank + 1)), (affine, self.affine))
        if not only_turns and shape == self.shape and any(np.allclose(a, b, atol=AFFINE_TOL) for a, b in pairs):
            return type(self)(self.sources, self.matrices, affine)  # MONAI leaves the voxels as they are.
        steps = relation[:rank, :rank]
        along = np.abs(steps).argmax(0)
        straying = np.abs(steps).sum(0) - np.abs(steps).max(0)
        if len(shape) != rank or len(set(along)) < rank or (straying * shape).max() > _STRAYING:
            raise NotSeparable
        matrices = []
        for axis, source in enumerate(along):
            places = steps[source, axis] * np.arange(shape[axis]) + relation[source, -1]
            matrices.append(_interpolated(self.matrices[source], places.round() if only_turns else places))
        return type(self)(tuple(self.sources[source] for source in along), tuple(matrices), affine)


def _interpolated(rows: np.ndarray, places: np.ndarray) -> np.ndarray:
    places = places.clip(0, len(rows) - 1)
    below = places.astype(int)
    share = (places - below)[:, None]
    return np.asarray((1 - share) * rows[below] + share * rows[np.minimum(below + 1, len(rows) - 1)])


def _affine(affine: Any, rank: int) -> np.ndarray:
    return np.asarray(to_affine_nd(rank, np.asarray(affine, float)))


@dataclass(frozen=True)
class SlabDecoder:
    """The start of a postprocessing: voxel-wise steps `before` an `Invertd`, and those `after` it that decide.

    `rest` works on the decided mask.
    """

    before: Sequence[Any]
    way: SeparableInverse
    after: Sequence[Any]
    rest: Sequence[Any]

    @classmethod
    def of(cls, steps: Sequence[Any], data: dict[str, Any], image: Any) -> Self | None:
        """Return None for steps that do more, or for transforms whose inverse is not known."""
        kinds = [type(step) for step in steps]
        if transforms.Invertd not in kinds or transforms.AsDiscreted not in kinds or type(image) is not MetaTensor:
            return None
        inverts, end = kinds.index(transforms.Invertd), kinds.index(transforms.AsDiscreted) + 1
        before, after = steps[:inverts], steps[inverts + 1 : end]
        if not after or not all(map(_is_voxelwise, (*before, *after))) or not _decides(after[-1]):
            return None
        if image.ndim not in (3, 4):
            return None
        if not _inverts_plainly(steps[inverts]) or data.get(steps[inverts].orig_keys[0]) is not image:
            return None
        try:
            return cls(before, SeparableInverse.of(image), after, steps[end:])
        except NotSeparable:
            return None

    def mask(self, slabs: Iterable[torch.Tensor], keep: Keeper | None = None) -> torch.Tensor:
        """`slabs` are the network's outputs, in pieces along its first axis after the channels.

        `keep` gets the values that the steps `after` decide on, with their rows along that axis.
        """
        order = np.argsort(self.way.sources).tolist()
        matrices = [self.way.matrices[axis] for axis in order]
        mask = None
        for rows, values in _carried(self._activated(slabs), matrices):
            decided = _through(self.after, values)
            if mask is None:
                mask = torch.empty(len(decided), *map(len, matrices), dtype=torch.int16)
            mask[:, rows] = decided.to("cpu", torch.int16)
            if keep:
                keep(rows, values)
        assert mask is not None
        return mask.permute(0, *(1 + source for source in self.way.sources))

    def _activated(self, slabs: Iterable[torch.Tensor]) -> Iterator[torch.Tensor]:
        for slab in slabs:
            for part in slab.split(max(1, _SLAB_VALUES // slab[:, 0].numel()), 1):
                yield _through(self.before, part.float())


def _through(steps: Sequence[Any], values: torch.Tensor) -> torch.Tensor:
    data = {"pred": MetaTensor(values)}
    for step in steps:
        data = step(data)
    return bare(data["pred"])


def _carried(slabs: Iterable[torch.Tensor], matrices: Sequence[np.ndarray]) -> Iterator[tuple[torch.Tensor, ...]]:
    """Yield some rows of the other grid and their values, as soon as the slabs have brought all that they need."""
    used, length = matrices[0] != 0, matrices[0].shape[1]
    firsts, lasts = used.argmax(1), np.where(used.any(1), length - 1 - used[:, ::-1].argmax(1), 0)
    waiting = np.argsort(lasts, kind="stable")
    taps, last = list(map(_taps, matrices[:-1])), torch.from_numpy(matrices[-1]).float().T
    keeps_last = np.array_equal(matrices[-1], np.eye(len(last)))
    held, start = None, 0
    for slab in slabs:
        last = last.to(slab)
        held = slab if held is None else torch.cat([held, slab], 1)
        end = start + held.shape[1]
        ready, waiting = np.split(waiting, [np.count_nonzero(lasts[waiting] < end)])
        largest = max(held[:, 0].numel(), len(held) * math.prod(map(len, matrices[1:])))
        for rows in torch.from_numpy(ready).split(max(1, _SLAB_VALUES // largest)) if len(ready) else ():
            places, shares = (each[:, rows] for each in taps[0])
            values = _mixed(held, 1, (places - start).clamp(0, end - start - 1), shares)
            values = values if keeps_last else values @ last
            yield rows, _mixed(values, 2, *taps[1]) if len(taps) == 2 else values
        needed = int(firsts[waiting].min(initial=end))
        held, start = held[:, needed - start :], needed


def _taps(matrix: np.ndarray) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the places and the shares of the few voxels that each row is made of, with the rows last."""
    shares, places = torch.from_numpy(matrix).float().topk(max(1, int(np.count_nonzero(matrix, 1).max())))
    return places.T, shares.T


def _mixed(values: torch.Tensor, axis: int, places: torch.Tensor, shares: torch.Tensor) -> torch.Tensor:
    places, shares = places.to(values.device), shares.to(values).reshape(*shares.shape, *[1] * (values.ndim - 1 - axis))
    result = values.index_select(axis, places[0]).mul_(shares[0])
    for place, share in zip(places[1:], shares[1:], strict=True):
        result.addcmul_(values.index_select(axis, place), share)
    return result


def _is_voxelwise(step: Any) -> bool:
    if type(step) not in (transforms.Activationsd, transforms.AsDiscreted) or step.converter.kwargs:
        return False
    has_function = any(getattr(step, "other", ()))
    return "pred" in step.keys and set(step.keys) <= {"pred", "label"} and not has_function


def _decides(step: transforms.AsDiscreted) -> bool:
    place = step.keys.index("pred")
    return bool(step.argmax[place] or step.threshold[place] is not None)


def _inverts_plainly(step: transforms.Invertd) -> bool:
    """A `Lambda` leaves no record of whether it has an inverse."""
    if step.keys != ("pred",) or step.nearest_interp[0] or step.post_func[0] is not None:
        return False
    inverted = (
        step.transform.flatten().transforms if isinstance(step.transform, transforms.Compose) else [step.transform]
    )
    lambdas = [each for each in inverted if isinstance(each, transforms.Lambdad)]
    return all(inverse is no_collation for each in lambdas for inverse in each.inv_func)
