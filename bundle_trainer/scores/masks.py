"""Score masks one at a time: by their voxels as MONAI does, and by their objects."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from scipy import ndimage

from bundle_trainer.data.grid import voxel_size
from bundle_trainer.scores.dice import DiceCounts, mean_of, region
from bundle_trainer.scores.objects import UNSCORED, Chances, Matching, Objects, pooled
from bundle_trainer.scores.overlays import Slice, plane_of
from bundle_trainer.scores.table import Metric, Row, ScoreTable, by_class, empty_means_allowed, weighted_mean

if TYPE_CHECKING:
    import torch

_METRICS = ("dice", "hd95", "surface_dice", "volume", "true_volume", "object_f1", "pq", "count_error")
# A case's are the sum over its classes.
_COUNTS = ("missed_objects", "false_objects")


class MaskTable(ScoreTable):
    """Unless the classes `overlap`, the first is the background, and is not scored."""

    task = "segmentation"
    case_metric = "Dice"
    ranked_by = "dice"

    def __init__(self, names: Sequence[str], overlap: bool, total: int) -> None:
        super().__init__(names, total)
        self.overlap = overlap or len(names) == 1
        self.outputs = {name: output for output, name in enumerate(self.names) if output or self.overlap}
        # By class and case.
        self.matchings: dict[str, dict[str, Matching]] = {name: {} for name in self.outputs}

    def add(
        self,
        case: str,
        image: torch.Tensor | Callable[[], torch.Tensor],
        predicted: torch.Tensor,
        truth: torch.Tensor,
        affine: np.ndarray | None = None,
        tolerance: float | None = None,
        ignored: torch.Tensor | None = None,
        has_depth: bool = True,
        chances: Callable[[int, tuple[np.ndarray, ...]], np.ndarray] | None = None,
    ) -> None:
        """Score two masks, each of output numbers or with a channel for each output.

        `tolerance` adds distances and objects, and the `chances` of each output rank those.
        The `ignored` voxels count in no score and no volume, and the pictures show nothing there. They may hide or
        join objects, so a class that touches them has no scores for those.
        Unless a stack of slices `has_depth`, it is measured within them, and its size is their summed area.
        """
        ignored = ignored if ignored is not None and ignored.any() else None
        if predicted.shape[1:] != truth.shape[1:]:
            raise ValueError(f"the prediction is {list(predicted.shape[1:])} but the label {list(truth.shape[1:])}")
        rank = truth.ndim - 1
        spacing = [1.0] * rank if affine is None else np.linalg.norm(affine[:-1, :rank], axis=0).tolist()
        row: Row = {"case": case}
        unknown = _with_neighbours(ignored) if ignored is not None and self._counts_objects(tolerance) else None
        (voxel, unit), in_planes = voxel_size(affine, rank if has_depth else 2), rank == 3 and not has_depth
        for name, output in self.outputs.items():
            found, true = (self._region(mask, output, ignored) for mask in (predicted, truth))
            scores = _measure(found, true, spacing, tolerance, voxel, ignored, in_planes)
            if self._counts_objects(tolerance) and (unknown is None or not unknown[(found | true).cpu().numpy()].any()):
                objects = self._objects(predicted, truth, found, true, in_planes)
                own: Chances | None = partial(chances, output) if chances else None
                size = voxel * (1000 if unit == "ml" else 1)
                self.matchings[name][case] = matching = Matching.of(*objects, size, rank - in_planes, own)
                scores |= matching.scores()
            elif self._counts_objects(tolerance):
                scores |= UNSCORED
            for metric, value in scores.items():
                row.setdefault(metric, {})[name] = value
        self.rows.append(row)
        if (score := self.case_scores([row])[0]) is not None:
            flip = affine is not None and rank == 3 and bool(affine[1, 1] > 0)  # Anterior up
            aspect = spacing[1] / spacing[0]
            self.gallery.offer(case, score, lambda: self._cut(image, predicted, truth, ignored, flip, aspect))

    def leave_out(self, names: Sequence[str]) -> None:
        """Take back the sizes and counts of classes that the latest case leaves undrawn."""
        row = self.rows[-1]
        for name in names:
            self.matchings[name].pop(row["case"], None)
            for metric in ("volume", "true_volume", *UNSCORED):
                row[metric][name] = None

    def absorb(self, other: Self) -> None:
        super().absorb(other)
        for name, cases in other.matchings.items():
            self.matchings[name] |= cases

    def summary(self, intervals: bool) -> dict[str, Any]:
        objects = {name: pooled(list(cases.values())) for name, cases in self.matchings.items() if cases}
        return super().summary(intervals) | ({"objects": objects} if objects else {})

    def _counts_objects(self, tolerance: float | None) -> bool:
        return tolerance is not None

    def _objects(
        self, predicted: torch.Tensor, truth: torch.Tensor, found: torch.Tensor, true: torch.Tensor, in_planes: bool
    ) -> tuple[Objects, Objects]:
        """`found` and `true` are one class's regions in the two masks."""
        ours, theirs = Objects.connected(found.cpu().numpy(), true.cpu().numpy(), in_planes=in_planes)
        return ours, theirs

    def _region(self, mask: torch.Tensor, output: int, ignored: torch.Tensor | None) -> torch.Tensor:
        return region(mask, output, len(self.names), self.overlap, ignored)

    def _cut(
        self,
        image: torch.Tensor | Callable[[], torch.Tensor],
        predicted: torch.Tensor,
        truth: torch.Tensor,
        ignored: torch.Tensor | None,
        flip: bool,
        aspect: float,
    ) -> Slice:
        """Take the slice that shows the most, where a class that is small counts as much as a large one."""
        outputs, place = self.outputs.values(), 0
        if truth.ndim == 4:
            marked = (
                self._region(predicted, at, ignored).logical_or_(self._region(truth, at, ignored)) for at in outputs
            )
            place = int(np.sum([area / max(area.max(), 1) for area in map(_areas, marked)], 0).argmax())
        image = image() if callable(image) else image
        if truth.ndim == 4:
            image, predicted, truth = (each[..., place] for each in (image, predicted, truth))
            ignored = None if ignored is None else ignored[..., place]
        found, true = (
            [plane_of(self._region(mask, at, ignored), 0, flip) for at in outputs] for mask in (predicted, truth)
        )
        return Slice(plane_of(image[0], 0, flip), found, true, aspect)

    def _cases_by_class(self) -> dict[str, int]:
        return {name: sum(row["dice"][name] is not None for row in self.rows) for name in self.outputs}

    def case_scores(self, rows: Sequence[Row]) -> list[float | None]:
        return [mean_of(row[self.ranked_by].values()) for row in rows]

    def metrics(self, rows: Sequence[Row]) -> dict[str, Metric]:
        """As in MONAI, the overall mean is over cases, of each case's mean over the classes that apply to it."""
        tables = {name: by_class(rows, name, self.outputs) for name in (*_METRICS, *_COUNTS) if name in rows[0]}
        metrics: dict[str, Metric] = {}
        with empty_means_allowed():
            for name, table in tables.items():
                overall = np.nanmean(table, 1) * (np.isfinite(table).sum(1) if name in _COUNTS else 1)
                metrics[name] = partial(weighted_mean, values=np.column_stack([table, overall]))
        return metrics


class PatientTable(MaskTable):
    """Takes slices, each under the name of its patient, and keeps only their counts and one picture."""

    def __init__(self, names: Sequence[str], overlap: bool) -> None:
        super().__init__(names, overlap, total=0)
        self._counts = DiceCounts()
        # The slice of each patient that shows the most, with its number of marked pixels.
        self._shown: dict[str, tuple[int, Slice]] = {}

    def add_slice(
        self,
        patient: str,
        image: torch.Tensor,
        predicted: torch.Tensor,
        truth: torch.Tensor,
        ignored: torch.Tensor | None = None,
    ) -> None:
        regions = [
            (self._region(predicted, at, ignored), self._region(truth, at, ignored)) for at in self.outputs.values()
        ]
        marked = int(self._counts.add(patient, regions)[:, 1:].sum())
        self._show(patient, (marked, self._cut(image, predicted, truth, ignored, flip=False, aspect=1)))

    def absorb(self, other: Self) -> None:
        self._counts.absorb(other._counts)
        for patient, shown in other._shown.items():
            self._show(patient, shown)

    def finished(self) -> MaskTable:
        table = MaskTable(self.names, self.overlap, len(self._shown))
        for patient in self._shown:
            dice = self._counts.dice(patient)
            table.rows.append({"case": patient, "dice": dict(zip(self.outputs, dice, strict=True))})
            if (mean := mean_of(dice)) is not None:
                table.gallery.offer(patient, mean, partial(self._picture, patient))
        return table

    def _show(self, patient: str, shown: tuple[int, Slice]) -> None:
        self._shown[patient] = max(self._shown.get(patient, shown), shown, key=lambda each: each[0])

    def _picture(self, patient: str) -> Slice:
        return self._shown[patient][1]


def _areas(present: torch.Tensor) -> np.ndarray:
    """Count each slice's voxels. torch would first copy the whole mask to 64 bits."""
    return np.asarray(present.cpu().numpy().sum((0, 1)))


def _measure(
    found: torch.Tensor,
    true: torch.Tensor,
    spacing: list[float],
    tolerance: float | None,
    voxel: float,
    ignored: torch.Tensor | None,
    in_planes: bool,
) -> dict[str, float | None]:
    from bundle_trainer.scores.surfaces import missed, surface_scores

    sizes = int(found.count_nonzero()), int(true.count_nonzero())
    both = int((found & true).count_nonzero())
    scores: dict[str, float | None] = {"dice": 2 * both / sum(sizes) if any(sizes) else None}
    if tolerance is None:
        return scores
    if all(sizes):
        scores |= surface_scores(found, true, ignored, spacing, tolerance, in_planes)
    elif any(sizes):
        scores |= missed(true, spacing)
    else:
        scores |= {"hd95": None, "surface_dice": None}
    return scores | {"volume": sizes[0] * voxel, "true_volume": sizes[1] * voxel}


def _with_neighbours(voxels: torch.Tensor) -> np.ndarray:
    return np.asarray(ndimage.maximum_filter(voxels.cpu().numpy(), 3))
