"""Lay out a U-Net for a patch, and count the work and the memory of a step with it."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from bundle_trainer.wording import plural

# Writing a value and reading it back takes as long as this many multiplications. Fitted to six networks on a CPU.
_PER_VALUE = 300
# The values that a step holds for each output and voxel, in the loss, and for each input, in augmentation.
_IN_LOSS, _IN_AUGMENTATION = 7, 12
# The backward pass, the libraries' workspaces and gaps in the allocator, on top of what the forward pass keeps.
_HEADROOM = 1.5
# The device's context, and the weights with their gradients and momenta.
RESERVED_BYTES = 2**30


@dataclass(frozen=True)
class Architecture(ABC):
    """A segmentation network: its class among the template's scripts, how it is trained, and what that costs."""

    inputs: int
    outputs: int

    script: ClassVar[str]
    optimizer: ClassVar[str]
    rate: ClassVar[float]

    @property
    @abstractmethod
    def name(self) -> str: ...

    @property
    @abstractmethod
    def values(self) -> dict[str, Any]:
        """The arguments that lay it out, as ids of the config."""

    @property
    @abstractmethod
    def multiples(self) -> tuple[int, ...]:
        """What each side of a patch must be a multiple of."""

    @abstractmethod
    def _levels(self) -> Iterator[tuple[float, float]]:
        """Yield each level's multiplications and outputs of convolutions, for one voxel of the patch."""

    @property
    def _kept(self) -> float:
        """Each convolution's output is kept before and after its norm, and so is each sum with a skip."""
        return 2 + 1 / 3

    @property
    def work(self) -> float:
        """The cost of training on one voxel, in multiplications of the forward pass."""
        levels = sum(multiplications + _PER_VALUE * values for multiplications, values in self._levels())
        return levels + _PER_VALUE * self.outputs

    def bytes_per_voxel(self, half: bool) -> float:
        values = sum(outputs for _, outputs in self._levels()) * self._kept
        in_float32 = _IN_LOSS * self.outputs + _IN_AUGMENTATION * self.inputs
        return _HEADROOM * (values * (2 if half else 4) + 4 * in_float32)


@dataclass(frozen=True)
class Network(Architecture):
    """The arguments of the template's `UNet`, over the axes that its convolutions see."""

    widths: tuple[int, ...]
    kernels: tuple[tuple[int, ...], ...]
    strides: tuple[tuple[int, ...], ...]
    convolutions_up: int = 1

    script: ClassVar[str] = "network.UNet"
    optimizer: ClassVar[str] = "Muon"
    rate: ClassVar[float] = 0.004

    @property
    def name(self) -> str:
        return f"U-Net of {plural(len(self.widths), 'level')}"

    @property
    def values(self) -> dict[str, Any]:
        return {
            "widths": list(self.widths),
            "kernels": [list(kernel) for kernel in self.kernels],
            "strides": [list(stride) for stride in self.strides],
            "convolutions_up": self.convolutions_up,
        }

    @property
    def _kept(self) -> float:
        return 2 + 1 / (2 + self.convolutions_up)

    @property
    def multiples(self) -> tuple[int, ...]:
        return tuple(map(math.prod, zip(*self.strides, strict=True)))

    def _levels(self) -> Iterator[tuple[float, float]]:
        share, inputs = 1.0, self.inputs
        for level, (width, kernel, stride) in enumerate(zip(self.widths, self.kernels, self.strides, strict=True)):
            share /= math.prod(stride)
            further = 1 + (self.convolutions_up if level < len(self.widths) - 1 else 0)
            yield share * math.prod(kernel) * width * (inputs + further * width), share * width * (1 + further)
            inputs = width


def lay_out(
    sides: Sequence[float], spacing: Sequence[float], widths: Sequence[int], inputs: int, outputs: int, up: int = 1
) -> Network:
    """Halve the finest axes first, until the voxels are about cubes, and each axis while it is long enough.

    A kernel reaches along a coarse axis only from the level at which the others have caught up with it.
    """
    shortest = 4 if len(sides) == 3 else 7
    sides, spacing = list(sides), list(spacing)
    strides, kernels, reached = [(1,) * len(sides)], [], [False] * len(sides)
    while True:
        reached = [was or size < 2 * min(spacing) for was, size in zip(reached, spacing, strict=True)]
        kernels.append(tuple(3 if each else 1 for each in reached))
        long = [axis for axis, side in enumerate(sides) if side >= 2 * shortest]
        if len(kernels) == len(widths) or len(long) < 2 - (len(kernels) == 1):
            break
        halved = [axis for axis in long if spacing[axis] < 2 * min(spacing[each] for each in long)]
        strides.append(tuple(2 if axis in halved else 1 for axis in range(len(sides))))
        for axis in halved:
            sides[axis], spacing[axis] = sides[axis] / 2, spacing[axis] * 2
    kernels[-1] = (3,) * len(sides)
    return Network(inputs, outputs, tuple(widths[: len(kernels)]), tuple(kernels), tuple(strides), up)
