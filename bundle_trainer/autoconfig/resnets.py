"""Lay out a ResNet, for whole images or as the pretrained encoder of a segmentation, and count its cost."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from bundle_trainer.autoconfig.networks import Architecture

# Its mean and deviation, on 0 to 4.
IMAGENET = {"centre": [1.94, 1.824, 1.624], "spread": [0.916, 0.896, 0.9]}
# Norms and activations take about as long again as a third of the convolutions.
_OVERHEAD = 1.3


@dataclass(frozen=True)
class ResNetLayout:
    """The arguments of MONAI's ResNet."""

    layers: tuple[int, ...]
    block_inplanes: tuple[int, ...] = (64, 128, 256, 512)
    block: str = "basic"
    conv1_t_size: int = 7
    conv1_t_stride: int | tuple[int, ...] = 2
    no_max_pool: bool = False

    def work(self, size: Sequence[int], channels: int) -> float:
        """Return about the multiplications of one image's forward pass."""
        rank, sides = len(size), np.ceil(np.divide(size, self.conv1_t_stride))
        total = sides.prod() * self.conv1_t_size**rank * channels * self.block_inplanes[0]
        for stage, (count, width) in enumerate(zip(self.layers, self.block_inplanes, strict=True)):
            sides = sides if self.no_max_pool and not stage else np.ceil(sides / 2)
            total += sides.prod() * count * 2 * 3**rank * width**2
        return _OVERHEAD * float(total)


def imagenet_layout(state: Mapping[str, Any]) -> ResNetLayout | None:
    """Return the layout of a plain ResNet for colour pictures, if these are the weights of one."""
    if getattr(state.get("conv1.weight"), "shape", None) != (64, 3, 7, 7):
        return None
    blocks = [match for name in state if (match := re.fullmatch(r"layer([1-4])\.\d+\.conv1\.weight", name))]
    layers = tuple(sum(match[1] == stage for match in blocks) for stage in "1234")
    return (
        ResNetLayout(layers, block="bottleneck" if "layer1.0.conv3.weight" in state else "basic")
        if all(layers)
        else None
    )


@dataclass(frozen=True)
class Pyramid(Architecture):
    """The arguments of the template's `ResNetPyramid`."""

    encoder: ResNetLayout
    widths: tuple[int, ...]

    script: ClassVar[str] = "pyramid.ResNetPyramid"
    optimizer: ClassVar[str] = "AdamW"
    rate: ClassVar[float] = 0.001

    @property
    def name(self) -> str:
        convolutions = 2 if self.encoder.block == "basic" else 3
        return f"ResNet-{2 + convolutions * sum(self.encoder.layers)} with a feature pyramid"

    @property
    def values(self) -> dict[str, Any]:
        return {"block": self.encoder.block, "layers": list(self.encoder.layers), "widths": list(self.widths)}

    @property
    def multiples(self) -> tuple[int, ...]:
        return 32, 32

    def _levels(self) -> Iterator[tuple[float, float]]:
        yield 7 * 7 * 3 * 64 / 4, 64 / 4
        for stage, (count, width) in enumerate(zip(self.encoder.layers, self.encoder.block_inplanes, strict=True)):
            share = count / 4 ** (2 + stage)
            yield share * 18 * width**2, share * width * (2 if self.encoder.block == "basic" else 6)
        for level, width in enumerate(self.widths):
            yield (9 * width + 2 ** (5 + level)) * width / 4**level, 2 * width / 4**level
