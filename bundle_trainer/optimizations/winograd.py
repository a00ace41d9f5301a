"""Convolve a volume with half the multiplications, by Winograd's F(4, 3) along its first axis.

Four slices of the output take six 2D convolutions, of mixtures of six slices, where the plain way takes twelve.
"""

from collections.abc import Callable

import torch
from torch.nn import functional

from bundle_trainer.compat.torch import packed_convolution

SLICES, _POINTS = 4, 6
# Polynomials are evaluated at 0, ±1, ±2 and infinity. These are the rows for the image and for the kernel.
_OF_IMAGE = [
    [4, 0, -5, 0, 1, 0],
    [0, -4, -4, 1, 1, 0],
    [0, 4, -4, -1, 1, 0],
    [0, -2, -1, 2, 1, 0],
    [0, 2, -1, -2, 1, 0],
    [0, 4, 0, -5, 0, 1],
]
_OF_KERNEL_24THS = [[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]
# So much goes into one 2D convolution, that all six stay in the processor's cache.
_BYTES_A_THREAD, _MOST_TILES = 2**19, 4


def winograd(
    weight: torch.Tensor, bias: torch.Tensor | None, slope: float | None
) -> Callable[[torch.Tensor], torch.Tensor]:
    """Return a 3×3×3 convolution with a padding of 1, for channels-last volumes of a multiple of `SLICES` slices."""
    planes = torch.einsum("pd,oidhw->poihw", torch.tensor(_OF_KERNEL_24THS).double() / 24, weight.double()).float()
    geometry = ((1, 1), (1, 1), (1, 1), 1)
    # Each output holds the second point once, so that one brings the bias.
    points = [packed_convolution(each, bias if at == 1 else None, geometry, None) for at, each in enumerate(planes)]
    mixing = torch.zeros(_POINTS, _MOST_TILES, SLICES * _MOST_TILES + 2)
    for tile in range(_MOST_TILES):
        mixing[:, tile, SLICES * tile : SLICES * tile + _POINTS] = torch.tensor(_OF_IMAGE)

    def convolve(x: torch.Tensor) -> torch.Tensor:
        depth, volumes = x.shape[2], x.movedim(1, -1)
        result = x.new_empty(*volumes.shape[:-1], len(weight))
        at_once = min(max(1, _BYTES_A_THREAD * torch.get_num_threads() // volumes[0, 0].nbytes), _MOST_TILES)
        for volume, output in zip(volumes, result, strict=True):
            for first in range(0, depth, SLICES * at_once):
                target = output[first : first + SLICES * at_once]
                low, high = max(first - 1, 0), min(first + len(target) + 1, depth)
                shares = mixing[:, : len(target) // SLICES, low - first + 1 : high - first + 1].flatten(0, 1)
                mixed = (shares @ volume[low:high].flatten(1)).view(_POINTS, -1, *volume.shape[1:]).movedim(-1, 2)
                _interpolate([point(each) for point, each in zip(points, mixed, strict=True)], target)
                if slope is not None:
                    functional.leaky_relu_(target, slope)
        return result.movedim(-1, 1)

    return convolve


def _interpolate(values: list[torch.Tensor], target: torch.Tensor) -> None:
    """Write each tile's four slices, from its values at the six points, which this uses up."""
    zero, one, minus_one, two, minus_two, infinity = values
    slices = target.unflatten(0, (-1, SLICES)).movedim(-1, 2).unbind(1)
    odd_one, even_one = one - minus_one, one.add_(minus_one)
    odd_two, even_two = torch.sub(two, minus_two, out=minus_one), two.add_(minus_two)
    torch.add(zero.add_(even_one), even_two, out=slices[0])
    torch.add(odd_one, odd_two, alpha=2, out=slices[1])
    torch.add(even_one, even_two, alpha=4, out=slices[2])
    torch.add(infinity.add_(odd_one), odd_two, alpha=8, out=slices[3])
