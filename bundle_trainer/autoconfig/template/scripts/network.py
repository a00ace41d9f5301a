"""A U-Net for pictures, for volumes, and for volumes slice by slice. TorchScript can compile it."""

import math
from collections.abc import Sequence

import torch
from torch import nn
from torch.nn import functional

from .precision import compute, has_bfloat16

# Nearly every voxel is background. A network that starts out saying so need not spend its first steps on that.
_BACKGROUND_BIAS = 3.0


def _is_recorded() -> bool:
    """Tell whether the code is being made into TorchScript or ONNX, which must serve every size and device."""
    if torch.jit.is_scripting():
        return True
    return torch.jit.is_tracing() or torch.compiler.is_exporting()


class InstanceNorm(nn.Module):
    """On a GPU, torch's instance norm copies its input out of channels-last. A batch norm of each sample does not."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.ones(width)), nn.Parameter(torch.zeros(width))

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        if not features.is_cuda or _is_recorded():
            return functional.instance_norm(features, weight=self.weight, bias=self.bias)
        samples = features.split(1)
        return torch.cat([functional.batch_norm(each, None, None, self.weight, self.bias, True) for each in samples])


def _enlarge(features: torch.Tensor, stride: list[int]) -> torch.Tensor:
    """CUDA's autocast would repeat the values in float32, which doubles the largest tensors and changes none."""
    factors = [float(step) for step in stride]
    if torch.jit.is_scripting() or not features.is_cuda:
        return functional.interpolate(features, scale_factor=factors)
    with torch.autocast("cuda", enabled=False):
        return functional.interpolate(features, scale_factor=factors)


def joined(features: torch.Tensor, stride: list[int], skip: torch.Tensor) -> torch.Tensor:
    """Enlarge the features of a lower level, and add those from the way down."""
    enlarged = _enlarge(features, stride)
    if _is_recorded() or enlarged.shape != skip.shape:  # An odd side was rounded up on the way down.
        for axis in range(2, skip.dim()):
            enlarged = enlarged.narrow(axis, 0, skip.shape[axis])
    return enlarged + skip


def start_at_background(head: nn.Module, has_background: bool) -> None:
    bias = head.get_parameter("bias").data
    bias.fill_(0 if has_background else -_BACKGROUND_BIAS)
    if has_background:
        bias[0] = _BACKGROUND_BIAS + math.log(max(1, (len(bias) - 1) / 3))


class Segmenter(nn.Module):
    """With `slice_axis`, a 2D network takes each slice of a volume, together with `neighbours` slices on either side.

    Training then segments only the slices that come with all their neighbours.
    `bfloat16_on` is "cpu" or "gpu": where training computes in that type. The outputs are always float32.
    """

    def __init__(self, slice_axis: int | None, neighbours: int, bfloat16_on: str | None) -> None:
        super().__init__()
        self.slice_axis, self.neighbours, self.bfloat16_on = slice_axis, neighbours, bfloat16_on

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        if torch.jit.is_scripting():
            return self._segment(image).contiguous()
        return compute(self._segment, image, self.training, self._takes_bfloat16(image)).contiguous().float()

    def _takes_bfloat16(self, image: torch.Tensor) -> bool:
        return self.training and has_bfloat16(image.device, self.bfloat16_on)

    def _segment(self, image: torch.Tensor) -> torch.Tensor:
        if self.slice_axis is None:
            return self._through_levels(image)
        slices = image.movedim(2 + self.slice_axis, 1)
        if self.neighbours:
            if not self.training:
                slices = functional.pad(slices, [0] * 6 + [self.neighbours] * 2)
            count = slices.shape[1] - 2 * self.neighbours
            slices = torch.cat([slices[:, first : first + count] for first in range(1 + 2 * self.neighbours)], 2)
        outputs = self._through_levels(slices.flatten(0, 1))
        return outputs.reshape(slices.shape[:2] + outputs.shape[1:]).movedim(1, 2 + self.slice_axis)

    def _through_levels(self, features: torch.Tensor) -> torch.Tensor:
        raise NotImplementedError


class UNet(Segmenter):
    """Each level has a width, a kernel and a stride. Skips are added, which is quicker than joining their channels."""

    def __init__(
        self,
        spatial_dims: int,
        in_channels: int,
        out_channels: int,
        widths: Sequence[int],
        kernels: Sequence[Sequence[int]],
        strides: Sequence[Sequence[int]],
        norm: str = "batch",
        convolutions_up: int = 1,
        slice_axis: int | None = None,
        neighbours: int = 0,
        has_background: bool = True,
        bfloat16_on: str | None = None,
    ) -> None:
        super().__init__(slice_axis, neighbours, bfloat16_on)
        self.strides = [list(stride) for stride in strides]
        rank = spatial_dims - (slice_axis is not None)
        convolution = getattr(nn, f"Conv{rank}d")
        if norm not in ("batch", "instance"):
            raise ValueError(f"norm cannot be {norm!r}: give batch or instance.")
        normalisation = InstanceNorm if norm == "instance" else getattr(nn, f"BatchNorm{rank}d")

        def unit(inputs: int, width: int, kernel: Sequence[int], stride: Sequence[int] | int = 1) -> nn.Module:
            padding = [size // 2 for size in kernel]
            return nn.Sequential(
                convolution(inputs, width, kernel, stride, padding, bias=False),
                normalisation(width),
                nn.ReLU(inplace=True),
            )

        self.down, self.narrow, self.up = nn.ModuleList(), nn.ModuleList(), nn.ModuleList()
        inputs = in_channels * (1 + 2 * neighbours)
        for width, kernel, stride in zip(widths, kernels, strides, strict=True):
            self.down.append(nn.Sequential(unit(inputs, width, kernel, stride), unit(width, width, kernel)))
            inputs = width
        for width, kernel in zip(widths[-2::-1], kernels[-2::-1], strict=True):
            self.narrow.append(convolution(inputs, width, 1, bias=False))
            self.up.append(nn.Sequential(*(unit(width, width, kernel) for _ in range(convolutions_up))))
            inputs = width
        self.head = convolution(inputs, out_channels, 1)
        start_at_background(self.head, has_background)
        self.to(memory_format=torch.channels_last if rank == 2 else torch.channels_last_3d)  # type: ignore[call-overload]

    def _takes_bfloat16(self, image: torch.Tensor) -> bool:
        """On the CPU, torch 2.13 gives a wrong gradient for a 3D convolution in bfloat16 with a side of 2 or less."""
        shrinking = map(math.prod, zip(*self.strides, strict=True))
        is_thin = (side <= 2 * factor for side, factor in zip(image.shape[2:], shrinking, strict=True))
        return super()._takes_bfloat16(image) and not (image.is_cpu and len(self.strides[0]) == 3 and any(is_thin))

    def _through_levels(self, features: torch.Tensor) -> torch.Tensor:
        skips = []
        for level in self.down:
            features = level(features)
            skips.append(features)
        skips.pop()
        for narrow, level in zip(self.narrow, self.up):  # noqa: B905 (TorchScript has no `strict`.)
            stride = self.strides[len(skips)]
            features = level(joined(narrow(features), stride, skips.pop()))
        return self.head(features)
