"""Slide MONAI's windows over an image, and give the result a slab at a time, as soon as each is complete."""

import math
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any

import torch
from monai.data.utils import compute_importance_map, dense_patch_slices
from monai.inferers import SlidingWindowInferer
from monai.utils import PytorchPadMode, ensure_tuple_rep, fall_back_tuple
from torch.nn import functional

from bundle_trainer.compat.monai import scan_interval

Network = Callable[[torch.Tensor], torch.Tensor]
# The outputs of one batch of windows, beyond which the batch is made smaller.
_MOST_VALUES = 2**27


class OtherShape(Exception):
    """The network's output is not a map of its window."""


def can_stream(inferer: Any, image: torch.Tensor) -> bool:
    if type(inferer) is not SlidingWindowInferer or inferer.with_coord:
        return False
    return isinstance(inferer.roi_size, int) or len(inferer.roi_size) == image.ndim - 1


def slabs(
    inferer: SlidingWindowInferer, image: torch.Tensor, network: Network, device: torch.device, outputs: int
) -> Iterator[torch.Tensor]:
    """Yield what `inferer` would give for one image, in pieces along its first axis after the channels.

    Only the outputs within one window's depth are held. `outputs` is about how many channels the network gives.
    """
    shape = image.shape[1:]
    window = fall_back_tuple(inferer.roi_size, shape)
    spare = [max(side - length, 0) for side, length in zip(window, shape, strict=True)]
    padding = [end for each in reversed(spare) for end in (each // 2, each - each // 2)]
    if any(padding):
        image = functional.pad(image[None], padding, PytorchPadMode(inferer.padding_mode).value, inferer.cval)[0]
    inner = [slice(each // 2, each // 2 + length) for each, length in zip(spare, shape, strict=True)]
    for start, slab in _stitched(inferer, image, window, network, device, outputs):
        rows = slice(max(0, inner[0].start - start), max(0, inner[0].stop - start))
        if (kept := slab[(slice(None), rows, *inner[1:])]).numel():
            yield kept


def _stitched(
    inferer: SlidingWindowInferer,
    image: torch.Tensor,
    window: tuple[int, ...],
    network: Network,
    device: torch.device,
    outputs: int,
) -> Iterator[tuple[int, torch.Tensor]]:
    """Windows come in the order of their first row. Slabs lie between the rows at which any begins or ends."""
    shape = image.shape[1:]
    places = dense_patch_slices(
        shape, window, scan_interval(shape, window, ensure_tuple_rep(inferer.overlap, len(shape)))
    )
    weight = compute_importance_map(window, inferer.mode, inferer.sigma_scale, device)
    ends = dict(pairwise(sorted({row for place in places for row in (place[0].start, place[0].stop)})))
    # By its first row, each slab's weighted sum of outputs and the sum of its weights.
    sums: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def complete_before(row: int) -> Iterator[tuple[int, torch.Tensor]]:
        for start in sorted(each for each in sums if each < row):
            total, weights = sums.pop(start)
            yield start, total.div_(weights)

    at_once = max(1, min(inferer.sw_batch_size, _MOST_VALUES // (outputs * math.prod(window))))
    for first in range(0, len(places), at_once):
        batch = places[first : first + at_once]
        yield from complete_before(batch[0][0].start)
        results = network(torch.stack([image[(slice(None), *place)] for place in batch]).to(device))
        if not isinstance(results, torch.Tensor) or results.shape[2:] != window:
            raise OtherShape
        for (rows, *others), result in zip(batch, results, strict=True):
            for start in (each for each in ends if rows.start <= each < rows.stop):
                if start not in sums:
                    size = (ends[start] - start, *shape[1:])
                    sums[start] = torch.zeros(len(result), *size, device=device), torch.zeros(size, device=device)
                part, (total, weights) = slice(start - rows.start, ends[start] - rows.start), sums[start]
                total[(slice(None), slice(None), *others)].addcmul_(result[:, part], weight[part])
                weights[(slice(None), *others)].add_(weight[part])
    yield from complete_before(shape[0])
