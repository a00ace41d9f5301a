"""Decide the classes a slab at a time, so that the outputs never exist whole on the image's own grid."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from monai import transforms
from monai.data import MetaTensor
from monai.data.utils import no_collation

from bundle_trainer.tasks.masks.way_back import NoWayBack, WayBack
from bundle_trainer.tensors import bare

_SLAB_VALUES = 2**22


@dataclass(frozen=True)
class Deciding:
    """The start of a postprocessing: voxel-wise steps `before` an `Invertd`, and those `after` it that decide.

    `rest` works on the decided mask.
    """

    before: Sequence[Any]
    way: WayBack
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
            return cls(before, WayBack.of(image), after, steps[end:])
        except NoWayBack:
            return None

    def mask(self, slabs: Iterable[torch.Tensor]) -> torch.Tensor:
        """`slabs` are the network's outputs, in pieces along its first axis after the channels."""
        order = np.argsort(self.way.sources).tolist()
        matrices = [self.way.matrices[axis] for axis in order]
        mask = None
        for rows, values in _carried(self._activated(slabs), matrices):
            decided = _through(self.after, values)
            if mask is None:
                mask = torch.empty(len(decided), *map(len, matrices), dtype=torch.int16)
            mask[:, rows] = decided.to("cpu", torch.int16)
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
    weights: list[torch.Tensor] = []
    held, start = None, 0
    for slab in slabs:
        weights = weights or [torch.from_numpy(each).to(slab.dtype).to(slab.device) for each in matrices]
        held = slab if held is None else torch.cat([held, slab], 1)
        end = start + held.shape[1]
        ready, waiting = np.split(waiting, [np.count_nonzero(lasts[waiting] < end)])
        largest = max(held[:, 0].numel(), len(held) * math.prod(map(len, matrices[1:])))
        for rows in torch.from_numpy(ready).split(max(1, _SLAB_VALUES // largest)) if len(ready) else ():
            values = (weights[0][rows, start:end] @ held.flatten(2)).unflatten(2, held.shape[2:])
            values = values @ weights[-1].T
            yield rows, weights[1] @ values if len(weights) == 3 else values
        needed = int(firsts[waiting].min(initial=end))
        held, start = held[:, needed - start :], needed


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
