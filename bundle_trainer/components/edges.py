"""A loss that lets scribbles spread to the edges in their image.

It is the gated CRF loss of Obukhov et al., 2019, on a few drawn pairs of neighbours in place of all.
"""

import math

import torch

_PAIRS, _REACH = 4, 5
# How far apart two voxels may be and still count as alike: in voxels, and in the units of a planned bundle's images.
_NEAR, _ALIKE = 6, 0.15


def edge_loss(logits: torch.Tensor, image: torch.Tensor, overlap: bool) -> torch.Tensor:
    """Return how often two voxels that are near and alike get different classes."""
    chances = torch.cat([logits.sigmoid(), (-logits).sigmoid()], 1) if overlap else logits.softmax(1)
    sides = logits.shape[2:]
    for axis, side in enumerate(sides, 2):  # A slice may come with its neighbours.
        image = image.narrow(axis, (image.shape[axis] - side) // 2, side)
    terms = []
    for drawn in torch.randint(-_REACH, _REACH + 1, (_PAIRS, len(sides))).tolist():
        steps = [step if side > 8 else 0 for step, side in zip(drawn, sides, strict=True)]
        one, other = ([slice(max(way * step, 0), min(way * step, 0) or None) for step in steps] for way in (1, -1))
        contrast = (image[..., *one] - image[..., *other]).square().mean(1) / _ALIKE**2
        likeness = (-(contrast + math.hypot(*steps) ** 2 / _NEAR**2) / 2).exp()
        terms.append((likeness * (chances[..., *one] * (1 - chances[..., *other])).sum(1)).mean())
    return torch.stack(terms).mean()
