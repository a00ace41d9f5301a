"""MONAI's ResNet, with the scales of its inputs and outputs."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from monai.data import MetaTensor
from monai.networks import nets

from .precision import compute, has_bfloat16


class ResNet(nets.ResNet):
    """Its outputs are `offset + scale * x`, so that it starts near a measurement's values and learns at any unit.

    With `like_imagenet` it takes pictures as ImageNet's networks do: with their rows first, in three channels, less
    `centre` and over `spread`. `bfloat16_on` is "cpu" or "gpu": where training computes in that type.
    With `has_prior`, its weights include the logarithm of each class's prior, which it adds outside training.
    """

    added_parts = ("head", "prior")

    def __init__(
        self,
        in_channels: int,
        num_classes: int,
        like_imagenet: bool = False,
        centre: Sequence[float] = (0,),
        spread: Sequence[float] = (1,),
        offset: Sequence[float] = (0,),
        scale: Sequence[float] = (1,),
        bfloat16_on: str | None = None,
        has_prior: bool = False,
        **layout: Any,
    ) -> None:
        inputs = 3 if like_imagenet else in_channels
        super().__init__(n_input_channels=inputs, feed_forward=False, bias_downsample=False, **layout)
        self.like_imagenet, self.bfloat16_on = like_imagenet, bfloat16_on
        self.head = torch.nn.Linear(self.in_planes, num_classes)
        for name, values in {"centre": centre, "spread": spread, "offset": offset, "scale": scale}.items():
            self.register_buffer(name, torch.tensor(values, dtype=torch.float32), persistent=False)
        self.register_buffer("prior", torch.zeros(num_classes), persistent=has_prior)
        self.to(memory_format=torch.channels_last if layout["spatial_dims"] == 2 else torch.channels_last_3d)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if torch.jit.is_scripting():
            return self._outputs(self._features(self._inputs(x)))
        x = self._inputs(x.as_tensor() if isinstance(x, MetaTensor) else x)
        in_bfloat16 = self.training and has_bfloat16(x.device, self.bfloat16_on)
        features = compute(self._features, x, self.training, in_bfloat16)
        # Half precision would round a measurement to three digits.
        with torch.autocast(x.device.type, enabled=False) if features.dtype != torch.float32 else nullcontext():
            return self._outputs(features)

    def _inputs(self, x: torch.Tensor) -> torch.Tensor:
        if not self.like_imagenet:
            return x
        return (x.transpose(2, 3).expand(-1, 3, -1, -1) - self.centre[:, None, None]) / self.spread[:, None, None]

    def _features(self, x: torch.Tensor) -> torch.Tensor:
        """MONAI's own `forward`, which TorchScript cannot reach through `super()`."""
        x = self.act(self.bn1(self.conv1(x)))
        x = x if self.no_max_pool else self.maxpool(x)
        return self.avgpool(self.layer4(self.layer3(self.layer2(self.layer1(x))))).flatten(1)

    def _outputs(self, features: torch.Tensor) -> torch.Tensor:
        outputs = self.offset + self.scale * self.head(features.float())
        return outputs if self.training else outputs + self.prior
