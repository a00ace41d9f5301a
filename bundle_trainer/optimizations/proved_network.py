"""Use a folded network only once it has given what torch gives, on a window of a real case."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from bundle_trainer.compat.torch import join_leaves, leaves_of
from bundle_trainer.events import emit
from bundle_trainer.optimizations.folding import can_fold, folded, is_cpu_batch

Network = Callable[[torch.Tensor], Any]
# In float32 no output may be further off than this share of the largest. In bfloat16 it holds for their whole vector.
_ROUNDING, _BFLOAT16_ROUNDING = 1e-4, 0.02
# Of a larger window only the middle is taken, or the proof would cost more than a case gains.
_MOST_VOXELS, _SIDES = 2**19, {2: 512, 3: 64}
_VOXELS_A_THREAD = 2**15
_IN_PRECISION = {
    torch.bfloat16: "The network computes in bfloat16, which may change voxels at the borders of a mask.",
    torch.float32: "The network computes in float32, since bfloat16 did not repeat its outputs closely enough.",
}


def proved(network: nn.Module, image: torch.Tensor, window: Sequence[int], in_bfloat16: bool) -> Network | None:
    """Return the quickest form of a network that agrees with it on the `window` in the middle of a batch's first image.

    That is the network itself if no other does, and None if it fails on this image, which then proves nothing.
    """
    if not can_fold(network) or not is_cpu_batch(image) or any(part.training for part in network.modules()):
        return network
    if (found := _sample(network, image, window)) is None:
        return None
    sample, expected = found
    for dtype in [torch.bfloat16] * in_bfloat16 + [torch.float32]:
        with suppress(Exception):  # A bundle's own code may count on the order of a tensor's memory, or on its type.
            twin = folded(network, dtype)
            if _agrees(_in_parts(twin, sample.clone(), 1), expected, dtype):
                if in_bfloat16:
                    emit("notice", _IN_PRECISION[dtype])
                return _falling_back(twin, network)
    emit("notice", "The network runs as it is, since `bt`'s quicker layers did not repeat its outputs.")
    return network


@torch.no_grad()
def _sample(network: nn.Module, image: torch.Tensor, window: Sequence[int]) -> tuple[torch.Tensor, Any] | None:
    """Return a batch that the network takes, and its outputs. A transformer may take only the whole window."""
    smaller = [min(side, _SIDES[len(window)]) for side in window]
    for sides in [smaller] * (math.prod(window) > _MOST_VOXELS) + [window]:
        spare = [side - length for side, length in zip(sides, image.shape[2:], strict=True)]
        sample = functional.pad(image[:1], [end for each in reversed(spare) for end in (each // 2, each - each // 2)])
        sample = torch.cat([sample, sample.flip(2) / 2])  # A second one shows whether they are computed apart.
        with suppress(Exception):
            return sample, network(sample.clone())
    return None


def _agrees(found: Any, expected: Any, dtype: torch.dtype) -> bool:
    def is_close(one: torch.Tensor, other: torch.Tensor) -> bool:
        if (one.shape, one.dtype) != (other.shape, other.dtype):
            return False
        if dtype == torch.bfloat16:
            return bool((one - other).square().sum() <= _BFLOAT16_ROUNDING**2 * other.square().sum())
        return bool((one - other).abs().max() <= _ROUNDING * other.abs().max())

    pairs = zip(leaves_of(found), leaves_of(expected), strict=True)
    return all(is_close(one, other) for one, other in pairs)


def _in_parts(twin: Network, batch: torch.Tensor, size: int) -> Any:
    """The features of a few windows stay in the processor's cache, and in memory that the allocator uses again."""
    outputs = list(map(twin, batch.split(size)))
    return outputs[0] if len(outputs) == 1 else join_leaves(torch.cat, outputs)


def _falling_back(twin: Network, network: nn.Module) -> Network:
    def infer(x: torch.Tensor) -> Any:
        if is_cpu_batch(x) and not torch.is_autocast_enabled("cpu"):
            with suppress(RuntimeError):  # At another size, a view may need the channels first after all.
                return _in_parts(twin, x.clone(), max(1, _VOXELS_A_THREAD * torch.get_num_threads() // x[0, 0].numel()))
        return network(x)

    return infer
