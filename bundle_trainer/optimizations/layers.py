"""Quicker routes through the layers that run far below a CPU's speed. The sums are the same, in another order.

A route depends on a layer and its input alone, never on the machine or on a timing. So two runs with one seed agree to
the bit, and a resume takes the routes that its run began with. Only what wins with both AVX2 and AVX-512 is kept.
"""

import math
from typing import Any

import torch
from monai.data import MetaTensor
from torch import nn
from torch.nn import functional

from bundle_trainer.compat.patching import change_class
from bundle_trainer.compat.torch import writable_view
from bundle_trainer.tensors import bare

FEW_CHANNELS = 4
_LEAST_VALUES, _KERNEL_CHANNELS, _PART_BYTES = 2**16, 8, 8 * 2**20
# Up to this product of its first four sizes, torch gives a batch of one to a kernel of its own, which is far slower.
_TORCH_AVOIDS_ONEDNN = 20480


def _applies(x: torch.Tensor, least_values: int = _LEAST_VALUES) -> bool:
    plain = type(x) in (torch.Tensor, MetaTensor) and x.is_cpu and x.dtype == torch.float32 and x.ndim == 5
    return (
        plain
        and x.numel() >= least_values
        and not torch.is_autocast_enabled("cpu")
        and torch.backends.mkldnn.is_available()
    )


def _in_order(layer: Any, x: torch.Tensor) -> bool:
    """Whoever has laid out a network otherwise expects its outputs that way too."""
    return bool(x.is_contiguous() and layer.weight.is_contiguous())


def _is_channels_last(x: torch.Tensor) -> bool:
    return not x.is_contiguous() and x.is_contiguous(memory_format=torch.channels_last_3d)


def like(result: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    return result.as_subclass(MetaTensor).copy_meta_from(x, copy_attr=False) if isinstance(x, MetaTensor) else result


def _part_size(*tensors: torch.Tensor) -> int:
    """Return how many volumes to take at a time, so that the copies stay in the processor's cache."""
    return max(1, _PART_BYTES // max(tensor[0].nbytes for tensor in tensors))


def _slices(volumes: torch.Tensor) -> torch.Tensor:
    """Turn volumes into one channels-last batch of their slices, with an empty slice between two volumes."""
    count, channels, depth, height, width = volumes.shape
    slices = volumes.new_empty(count, depth + 1, height, width, channels)
    slices[:, :depth], slices[:, depth] = volumes.movedim(1, -1), 0
    return slices.flatten(0, 1)[:-1].movedim(-1, 1)


def _onednn(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    """Convolve with a padding of 1."""
    return torch.mkldnn_convolution(x, weight.contiguous(), bias, [1] * 3, [1] * 3, [1] * 3, 1)


def _by_slices(x: torch.Tensor, gradient: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """Take the weight gradient slice by slice, with oneDNN's much better 2D kernel."""
    plane = weight[:, :, 0].contiguous(memory_format=torch.channels_last)
    planes, size = [torch.zeros_like(plane) for _ in range(3)], _part_size(x, gradient)
    layout = [1, 1], [1, 1], [1, 1], False, [0, 0], 1, [False, True, False]
    for inputs, outputs in zip(map(_slices, x.split(size)), map(_slices, gradient.split(size)), strict=True):
        pairs = (inputs[:-1], outputs[1:]), (inputs, outputs), (inputs[1:], outputs[:-1])
        for depth, (below, above) in enumerate(pairs):
            planes[depth] = planes[depth] + torch.ops.aten.convolution_backward(above, below, plane, None, *layout)[1]
    return torch.stack(planes, dim=2).contiguous()


class _Convolution(torch.autograd.Function):
    """A 3×3×3 convolution that avoids oneDNN's slow 3D kernel for the weight gradient."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        ctx.save_for_backward(x, weight)
        return _convolve(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (x, weight), gradient = ctx.saved_tensors, bare(gradient)
        of_x = of_weight = of_bias = None
        if ctx.needs_input_grad[0]:
            of_x = _convolve(gradient.contiguous(), weight.flip(2, 3, 4).transpose(0, 1), None)
        if ctx.needs_input_grad[1]:
            of_weight = _by_slices(x, gradient, weight)
        if ctx.needs_input_grad[2]:
            of_bias = gradient.sum((0, 2, 3, 4))
        return of_x, of_weight, of_bias


def _convolve(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    """oneDNN pads channels to eight. With fewer, several volumes of the batch take the place of the padding."""
    batch, (outputs, inputs) = len(x), weight.shape[:2]
    most = max(1, _KERNEL_CHANNELS // max(inputs, outputs))
    together = max(count for count in range(1, most + 1) if batch % count == 0)
    if together == 1:
        return _onednn(x, weight, bias)
    blocks = torch.einsum("ab,oi...->aobi...", torch.eye(together), weight).flatten(2, 3).flatten(0, 1)
    stacked = x.view(batch // together, together * inputs, *x.shape[2:])
    result = _onednn(stacked, blocks, None if bias is None else bias.repeat(together))
    return writable_view(result, (batch, outputs, *x.shape[2:]))


class Conv3d(nn.Conv3d):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        is_narrow = max(self.in_channels, self.out_channels) <= FEW_CHANNELS
        is_avoided = len(input) == 1 and math.prod(input.shape[:4]) <= _TORCH_AVOIDS_ONEDNN
        if not (is_narrow or is_avoided) or not _applies(input) or not _in_order(self, input) or input.shape[2] < 2:
            return super().forward(input)
        return like(_Convolution.apply(bare(input), self.weight, self.bias), input)


def doubling_kernel(weight: torch.Tensor) -> torch.Tensor:
    """Turn a transposed convolution's 3×3×3 weights into ordinary 2×2×2 ones, for each output and its eight corners."""
    # Along each axis an even output takes tap 1 of its own voxel; an odd one takes tap 2, and tap 0 of the next.
    taps = functional.pad(weight, (0, 1) * 3)
    for dim in (2, 3, 4):
        taps = taps.index_select(dim, torch.tensor([1, 3, 2, 0]))
    return taps.view(*weight.shape[:2], *[2] * 6).permute(1, 2, 4, 6, 0, 3, 5, 7)


class _Doubling(torch.autograd.Function):
    """A transposed convolution to a few channels, as an ordinary one to eight times as many, interleaved.

    A few volumes at a time, because oneDNN's padded copy of a whole batch would be the peak of the step's memory.
    """

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        ctx.save_for_backward(x, weight)
        outputs, (depth, height, width) = weight.shape[1], x.shape[2:]
        kernel = doubling_kernel(weight).flatten(0, 3)
        result = x.new_empty(len(x), outputs, 2 * depth, 2 * height, 2 * width)
        size, biases = _part_size(x, result), None if bias is None else bias.repeat_interleave(8)
        for volumes, target in zip(x.split(size), result.split(size), strict=True):
            parts = _onednn(volumes, kernel, biases)[:, :, 1:, 1:, 1:].unflatten(1, (outputs, 2, 2, 2))
            target = target.view(-1, outputs, depth, 2, height, 2, width, 2).permute(0, 1, 3, 5, 7, 2, 4, 6)
            for odd in (0, 1):  # Each copy then runs along a whole row.
                target[:, :, :, :, odd] = parts[:, :, :, :, odd]
        return result

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (x, weight), gradient = ctx.saved_tensors, bare(gradient)
        layout = [2] * 3, [1] * 3, [1] * 3, True, [1] * 3, 1
        size = max(2, _part_size(x, gradient))
        of_x, of_weight, _ = zip(
            *(
                torch.ops.aten.convolution_backward(above, below, weight, None, *layout, [True, True, False])
                for above, below in zip(gradient.split(size), x.split(size), strict=True)
            ),
            strict=True,
        )
        return (
            torch.cat(of_x),
            torch.stack(of_weight).sum(0),
            gradient.sum((0, 2, 3, 4)) if ctx.needs_input_grad[2] else None,
        )


class ConvTranspose3d(nn.ConvTranspose3d):
    def forward(self, input: torch.Tensor, output_size: list[int] | None = None) -> torch.Tensor:
        any_layout = not torch.is_grad_enabled()
        if not _applies(input) or not (any_layout or _in_order(self, input)) or output_size is not None:
            return super().forward(input, output_size)
        return like(_Doubling.apply(bare(input), self.weight, self.bias), input)


class _OneSlope(torch.autograd.Function):
    """PReLU's backward pass without its scalar loop, and without a gradient of the slope for every voxel."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, slope: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(x, slope)
        return functional.prelu(x, slope)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        (x, slope), gradient = ctx.saved_tensors, bare(gradient)
        if torch.is_grad_enabled():  # A second derivative is wanted.
            return gradient * torch.where(x > 0, 1, slope), (gradient * x.clamp(max=0)).sum().view(1)
        # Flattened in the order in which they lie in memory, the parts need no copy.
        laid_out = [each.movedim(1, -1) if _is_channels_last(x) else each for each in (x, gradient)]
        parts = zip(*(each.split(_part_size(x)) for each in laid_out), strict=True)
        of_slope = torch.stack([below.clamp(max=0).flatten().dot(above.flatten()) for below, above in parts])
        return torch.ops.aten.leaky_relu_backward(gradient, x, slope.item(), False), of_slope.sum().view(1)


class PReLU(nn.PReLU):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if not _applies(input):
            return super().forward(input)
        return like(_OneSlope.apply(bare(input), self.weight), input)


def _replacement(layer: nn.Module) -> type[nn.Module] | None:
    if type(layer) is nn.PReLU:
        return PReLU if layer.num_parameters == 1 else None
    if type(layer) not in (nn.Conv3d, nn.ConvTranspose3d):
        return None
    shape = (layer.kernel_size, layer.padding, layer.dilation, layer.groups, layer.padding_mode)
    if shape != ((3, 3, 3), (1, 1, 1), (1, 1, 1), 1, "zeros"):
        return None
    if isinstance(layer, nn.Conv3d):
        return Conv3d if layer.stride == (1, 1, 1) else None
    assert isinstance(layer, nn.ConvTranspose3d)
    doubles = (layer.stride, layer.output_padding) == ((2, 2, 2), (1, 1, 1))
    return ConvTranspose3d if doubles and layer.out_channels <= FEW_CHANNELS else None


def reroute_layers(network: nn.Module) -> int:
    """Give each recognised layer its quicker class, and return their number. Names and weights stay as they are."""
    quicker = {layer: kind for layer in network.modules() if (kind := _replacement(layer))}
    for layer, kind in quicker.items():
        change_class(layer, kind)
    return len(quicker)
