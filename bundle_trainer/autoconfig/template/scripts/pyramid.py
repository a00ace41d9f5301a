"""A ResNet from ImageNet with a light feature pyramid, for pictures and slices. TorchScript can compile it."""

from collections.abc import Sequence

import torch
from monai.networks import nets
from torch import nn

from .network import Segmenter, joined, start_at_background


def _unit(inputs: int, width: int) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, width, 3, padding=1, bias=False), nn.BatchNorm2d(width), nn.ReLU(True))


class ResNetPyramid(Segmenter):
    """The encoder's layers have the names that torchvision and timm give them, so that their weights fit.

    It takes images less `centre` and over `spread`. One channel is repeated, and other numbers are mixed to three.
    `widths` are the decoder's, from the image's own size down. That first level has a convolution of its own as its
    skip, since the encoder starts at half the size.
    """

    added_parts = ("mix", "lateral", "narrow", "up", "head")

    def __init__(
        self,
        spatial_dims: int,
        in_channels: int,
        out_channels: int,
        block: str,
        layers: Sequence[int],
        widths: Sequence[int],
        centre: Sequence[float] = (0,),
        spread: Sequence[float] = (1,),
        slice_axis: int | None = None,
        neighbours: int = 0,
        has_background: bool = True,
        bfloat16_on: str | None = None,
    ) -> None:
        super().__init__(slice_axis, neighbours, bfloat16_on)
        if spatial_dims - (slice_axis is not None) != 2:
            raise ValueError("A ResNet from ImageNet takes pictures, or volumes along a slice_axis.")
        planes, inputs = [64, 128, 256, 512], in_channels * (1 + 2 * neighbours)
        encoder = nets.ResNet(block, list(layers), planes, 2, conv1_t_stride=2, bias_downsample=False)
        self.conv1, self.bn1, self.maxpool = encoder.conv1, encoder.bn1, encoder.maxpool
        self.layer1, self.layer2 = encoder.layer1, encoder.layer2
        self.layer3, self.layer4 = encoder.layer3, encoder.layer4
        self.mix = nn.Identity() if inputs in (1, 3) else nn.Conv2d(inputs, 3, 1)
        self.register_buffer("centre", torch.tensor(centre, dtype=torch.float32)[:, None, None], persistent=False)
        self.register_buffer("spread", torch.tensor(spread, dtype=torch.float32)[:, None, None], persistent=False)

        *skips, width = 64, *(each * encoder.in_planes // planes[-1] for each in planes)
        self.lateral, self.narrow, self.up = nn.ModuleList(), nn.ModuleList(), nn.ModuleList()
        for skip, narrower in zip([*skips[::-1], None], widths[::-1], strict=True):
            self.lateral.append(nn.Conv2d(skip, narrower, 1, bias=False) if skip else _unit(inputs, narrower))
            self.narrow.append(nn.Conv2d(width, narrower, 1, bias=False))
            self.up.append(_unit(narrower, narrower))
            width = narrower
        self.head = nn.Conv2d(width, out_channels, 1)
        start_at_background(self.head, has_background)
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def _through_levels(self, features: torch.Tensor) -> torch.Tensor:
        colours = (self.mix(features).expand(-1, 3, -1, -1) - self.centre) / self.spread
        skips = [features, self.bn1(self.conv1(colours)).relu()]
        skips.append(self.layer1(self.maxpool(skips[-1])))
        skips.append(self.layer2(skips[-1]))
        skips.append(self.layer3(skips[-1]))
        features = self.layer4(skips[-1])
        for lateral, narrow, level in zip(self.lateral, self.narrow, self.up):  # noqa: B905 (TorchScript has no `strict`.)
            features = level(joined(narrow(features), [2, 2], lateral(skips.pop())))
        return self.head(features)
