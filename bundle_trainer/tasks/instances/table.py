"""The scores of masks that number their objects."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy import ndimage

from bundle_trainer.scores.masks import MaskTable
from bundle_trainer.scores.objects import Objects
from bundle_trainer.scores.overlays import Slice
from bundle_trainer.scores.table import Metric, Row

if TYPE_CHECKING:
    import torch


class InstanceTable(MaskTable):
    """The scores by voxel are those of all objects together."""

    task = "instances"
    case_metric = "Object F1"
    ranked_by = "object_f1"

    def metrics(self, rows: Sequence[Row]) -> dict[str, Metric]:
        metrics = super().metrics(rows)
        return {self.ranked_by: metrics[self.ranked_by]} | metrics

    def _region(self, mask: torch.Tensor, output: int, ignored: torch.Tensor | None) -> torch.Tensor:
        return super()._region(mask > 0, output, ignored)

    def _counts_objects(self, tolerance: float | None) -> bool:
        return True

    def _objects(self, predicted: torch.Tensor, truth: torch.Tensor, *_: Any) -> tuple[Objects, Objects]:
        return Objects.numbered(predicted[0].cpu().numpy()), Objects.numbered(truth[0].cpu().numpy())

    def _cut(self, image: Any, predicted: torch.Tensor, truth: torch.Tensor, *rest: Any) -> Slice:
        """A picture shows where objects touch as a gap."""
        return super()._cut(image, _with_gaps(predicted), _with_gaps(truth), *rest)


def _with_gaps(mask: torch.Tensor) -> torch.Tensor:
    numbers = mask.cpu().numpy()
    in_plane = (1, 3, 3, 1)[: numbers.ndim]
    return mask.new_tensor(np.where(ndimage.maximum_filter(numbers, in_plane) > numbers, 0, numbers))
