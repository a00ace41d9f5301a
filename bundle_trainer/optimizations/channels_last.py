"""Convolve and normalise for inference on the CPU with the channels last, which spares oneDNN two copies a layer."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from bundle_trainer.compat.torch import packed_convolution
from bundle_trainer.optimizations.layers import FEW_CHANNELS, doubling_kernel
from bundle_trainer.optimizations.winograd import SLICES, winograd

Step = Callable[[torch.Tensor], torch.Tensor]
# oneDNN computes so many output channels at once, however few a layer has.
_LANES = 16
# Below these channels, or values in a slice, Winograd's mixing costs what its multiplications save.
_WIDE, _LEAST_SLICE_VALUES = 32, 2**15
_PLAIN, _DOUBLING = ((1, 1, 1), (1, 1, 1), (1, 1, 1), 1), ((1, 1, 1), (1, 1, 1), (2, 2, 2), (1, 1, 1), 1)
_MOST_TERMS, _LEAST_TERMS = 256, 8
_VALUES_A_THREAD = 2**17


def _layout(x: torch.Tensor) -> torch.memory_format:
    return torch.channels_last_3d if x.ndim == 5 else torch.channels_last


def channels_first(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Copy in blocks that stay in the processor's cache, or torch would read the whole once for each channel."""
    if not _is_last(x):
        return x.to(dtype).contiguous()
    result, voxels = torch.empty(x.shape, dtype=dtype), _VALUES_A_THREAD * torch.get_num_threads() // x.shape[1] + 1
    for sample, target in zip(x.flatten(2), result.flatten(2), strict=True):
        for source, block in zip(sample.split(voxels, 1), target.split(voxels, 1), strict=True):
            block.copy_(source)
    return result


def convolution(layer: Any, slope: float | None, dtype: torch.dtype) -> Step:
    """Return what computes a convolution of any kind in `dtype`, and with a `slope` the leaky ReLU after it."""
    weight, bias = layer.weight.detach().to(dtype), None if layer.bias is None else layer.bias.detach().to(dtype)
    geometry = (layer.padding, *[layer.output_padding] * layer.transposed, layer.stride, layer.dilation, layer.groups)
    step = packed_convolution(weight, bias, geometry, slope, layer.transposed)
    is_cube, along_rows = layer.kernel_size == (3, 3, 3), (layer.kernel_size, *geometry[:-1])
    if is_cube and geometry == _DOUBLING and layer.out_channels <= FEW_CHANNELS:
        step = _doubling(weight, bias, slope)
    elif is_cube and geometry == _PLAIN and min(weight.shape[:2]) >= _WIDE and dtype == torch.float32:
        step = _where(_has_tiles, winograd(weight, bias, slope), step)
    elif [each[-1] for each in along_rows] == [3, 1, 1, 1] and layer.groups == 1 and 2 * len(weight) <= _LANES:
        count = 4 if 4 * len(weight) <= _LANES else 2
        step = _where(lambda x: x.shape[-1] % count == 0, _several_voxels(weight, bias, geometry, slope, count), step)
    return lambda x: step(x.to(dtype, memory_format=_layout(x)))


def _where(fits: Callable[[torch.Tensor], bool], special: Step, plain: Step) -> Step:
    return lambda x: special(x) if fits(x) else plain(x)


def _has_tiles(x: torch.Tensor) -> bool:
    return x.shape[2] % SLICES == 0 and x[0, :, 0].numel() >= _LEAST_SLICE_VALUES


def _several_voxels(
    weight: torch.Tensor, bias: torch.Tensor | None, geometry: Sequence[Any], slope: float | None, count: int
) -> Step:
    """Fill the lanes with the next voxels of a row. With the channels last, that is where they lie in memory."""
    padding, stride, *rest = geometry
    shifted = torch.cat([functional.pad(weight, (place, count - 1 - place)) for place in range(count)])
    biases = None if bias is None else bias.repeat(count)
    wide = packed_convolution(shifted, biases, (padding, (*stride[:-1], count), *rest), slope)

    def convolve(x: torch.Tensor) -> torch.Tensor:
        result = wide(x).movedim(1, -1)
        return result.reshape(*result.shape[:-2], -1, len(weight)).movedim(-1, 1)

    return convolve


def _doubling(weight: torch.Tensor, bias: torch.Tensor | None, slope: float | None) -> Step:
    """Compute a transposed convolution to a few channels as an ordinary one to eight times as many, interleaved."""
    kernel, outputs = doubling_kernel(weight).movedim(0, 3).flatten(0, 3), weight.shape[1]
    corners = packed_convolution(kernel, None if bias is None else bias.repeat(8), _PLAIN, slope)
    # torch copies value by value, so two neighbours with all their channels travel as few large values.
    carrier = {4: torch.int32, 8: torch.int64, 16: torch.complex128}[math.gcd(2 * outputs * weight.itemsize, 16)]

    def convolve(x: torch.Tensor) -> torch.Tensor:
        parts = corners(x).movedim(1, -1).view(carrier)[:, 1:, 1:, 1:].unflatten(-1, (2, 2, -1))
        result = parts.permute(0, 1, 4, 2, 5, 3, 6).contiguous().view(x.dtype)
        return result.view(len(x), *(2 * side for side in x.shape[2:]), outputs).movedim(-1, 1)

    return convolve


def _normalised(x: torch.Tensor, groups: int, weight: Any, bias: Any, eps: float, in_place: bool) -> torch.Tensor:
    """torch adds up all voxels of a channels-last tensor one by one, and so loses every digit on a large window.

    Here no such sum has more than a few hundred terms.
    """
    terms, channels = math.gcd(x[0, 0].numel(), _MOST_TERMS), x.shape[1]
    if terms < _LEAST_TERMS:
        return functional.group_norm(x.contiguous(), groups, weight, bias, eps)
    x = x.contiguous(memory_format=_layout(x))
    result = x if in_place else torch.empty_like(x)
    for sample, target in zip(x.split(1), result.split(1), strict=True):
        columns = sample.movedim(1, -1).view(terms, -1)
        unused = torch.zeros(2, columns.shape[1])  # With these in float32, so are the statistics.
        statistics = torch.batch_norm_update_stats(columns, unused[0], unused[1], 0)
        means, variances = (each.view(-1, channels) for each in statistics)
        mean = _of_groups(means, groups)
        variance = _of_groups(variances + (means - mean).square_(), groups)
        out = (target, torch.empty(0), torch.empty(0))
        torch.native_batch_norm(sample, weight, bias, mean, variance, False, 0, eps, out=out)
    return result


def _of_groups(rows: torch.Tensor, groups: int) -> torch.Tensor:
    """Return for each channel the mean over all rows and all channels of its group."""
    return rows.mean(0).view(groups, -1).mean(1).repeat_interleave(rows.shape[1] // groups)


class Norms(TorchFunctionMode):
    """Within this thread and block, norms that take their statistics from the input do so quickly and exactly.

    It catches the functions, and so also serves a bundle's own layers.
    """

    def __init__(self, in_place: bool = False) -> None:
        super().__init__()
        self._in_place = in_place

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = kwargs or {}  # These functions hand over all their other arguments by name.
        if func not in (functional.group_norm, functional.instance_norm, functional.batch_norm) or not _is_last(
            args[0]
        ):
            return func(*args, **given)
        rest = given["weight"], given["bias"], given["eps"], self._in_place
        if func is functional.group_norm:
            return _normalised(args[0], args[1], *rest)
        if func is functional.instance_norm and given["use_input_stats"] and given["running_mean"] is None:
            return _normalised(args[0], args[0].shape[1], *rest)
        return func(args[0].contiguous() if given.get("training") else args[0], *args[1:], **given)


def _is_last(x: torch.Tensor) -> bool:
    return x.ndim in (4, 5) and x.stride(1) == 1 and not x.is_contiguous()
