"""Score masks on each image's own grid, and measure what sets that apart from the bundle's own score."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from itertools import compress
from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor
from monai.transforms import SpatialPad

from bundle_trainer.data.case import Case
from bundle_trainer.data.dicom_stacks import placed_by_headers, with_depth
from bundle_trainer.data.grid import Scan, voxel_size
from bundle_trainer.data.groups import slice_order
from bundle_trainer.data.names import main_path
from bundle_trainer.data.spacing import spacing_of
from bundle_trainer.data.stacking import place_in_stack, slice_indices
from bundle_trainer.errors import InputError
from bundle_trainer.scores.dice import DiceCounts, region, without_outputs
from bundle_trainer.scores.masks import MaskTable, PatientTable
from bundle_trainer.tasks.segmentation.grid import Grid
from bundle_trainer.tasks.segmentation.result import sizing_affine
from bundle_trainer.tasks.segmentation.truths import is_misoriented
from bundle_trainer.tasks.values import AGREEMENT, ChancesOf, Scored, Validated
from bundle_trainer.tensors import bare

_NO_DEPTH = "Nothing tells how far apart the slices are, so distances lie within them, and sizes are summed areas."
_GAPS = "Slices that are missing from a patient's numbering count as empty, so that the others keep their distances."


class MaskScorer:
    """A patient's slices come one after the other, so only one volume is held."""

    def __init__(self, classes: Sequence[str], overlap: bool, total: int, tolerance: float) -> None:
        self.table = MaskTable(classes, overlap, total)
        self.units: dict[str, str] = {}
        self._notes: list[str] = []
        self._tolerance = tolerance
        self._distances: Mapping[str, float] = {}
        self._patients: Mapping[str, str] = {}
        self._due: Counter[str | None] = Counter()
        self._indices: Mapping[str, Sequence[int]] = {}
        self._slices: list[tuple[torch.Tensor, ...]] = []
        # Validation's own masks: as it scores them, and carried to each image's own grid.
        self._as_validated, self._carried = DiceCounts(), DiceCounts()
        self._other_grid, self._can_carry = False, True
        self._as_written = DiceCounts()

    @property
    def notes(self) -> list[str]:
        written = self._as_written.mean()
        scored = None if written is None else self.table.summary(intervals=False)["mean"]["dice"]
        if written is None or scored is None or abs(written - scored) < AGREEMENT:
            return self._notes
        return [
            *self._notes,
            "Each class is scored by itself. One mask shows only the overlaps that the labels have, "
            f"so the files of `bt predict` have a Dice of {written:.4f}.",
        ]

    def expect(self, cases: Sequence[Case], patients: Mapping[str, str]) -> Sequence[Case]:
        self._patients = patients
        cases, self._distances = placed_by_headers(cases, patients)
        self._due = Counter(map(self._patient, cases))
        if not patients:
            return cases
        self._indices = slice_indices(cases, patients)
        return sorted(cases, key=lambda case: (self._patient(case), place_in_stack(case), slice_order(case.name)))

    def add(self, scored: Scored) -> None:
        case = scored.case
        grid = Grid.of(scored.loaded) if scored.loaded else Grid(scored.image, has_place=True, rows_first=False)
        truth, predicted = _tensor(grid.place_label(scored.label)), _tensor(scored.prediction.outputs)
        predicted, ignored = without_outputs(predicted, scored.undrawn), torch.tensor(False).expand(1, *truth.shape[1:])
        if scored.ignored is not None:
            ignored = _tensor(grid.place_label(scored.ignored.any(0, keepdims=True))) > 0

        def voxels() -> torch.Tensor:
            return _first_channel(scored.voxels(), truth.shape[1:])

        patient = self._patient(case)
        if scored.painted and scored.prediction.mask:
            mask, outputs = _tensor(scored.prediction.mask.array)[0], range(len(self.table.names))
            values = ([value for value, row in scored.painted.items() if output in row] for output in outputs)
            written = torch.stack([torch.isin(mask, torch.tensor(each).to(mask)) for each in values])
            self._as_written.add(patient or case.name, self._regions(written.byte(), truth, ignored[0]))
        if scored.validated:
            self._count(patient or case.name, scored.validated, grid, truth, ignored[0])
        self.add_masks(case, scored.image, voxels, predicted, truth, ignored, scored.prediction.chances)
        if not patient:
            self.table.leave_out(list(compress(self.table.names, scored.undrawn)))

    def add_masks(
        self,
        case: Case,
        image: Scan,
        voxels: Callable[[], torch.Tensor],
        predicted: torch.Tensor,
        truth: torch.Tensor,
        ignored: torch.Tensor,
        chances: ChancesOf | None = None,
    ) -> None:
        """All lie on the grid of `image`, with their channels first."""
        listed, patient = spacing_of(case.fields), self._patient(case)
        image = with_depth(image, self._distances.get(main_path(case.fields) or ""))
        affine = sizing_affine(image, case.fields)
        if not patient:
            self._add_row(case.name, voxels, predicted, truth, ignored[0], affine, chances=chances)
            if case.group:
                self.table.rows[-1]["group"] = case.group
            return
        if truth.ndim != 3:
            raise InputError("it is a volume, which cannot be stacked with its patient's others. Pass --per-slice.")
        self._slices.append((voxels(), predicted, truth, ignored.byte()))
        if len(self._slices) == self._due[patient]:
            has_depth = len(listed) == 3 or (not listed and _states_thickness(image))
            indices = (has_depth and self._indices.get(patient)) or range(len(self._slices))
            volume, found, true, left_out = (_stacked(each, indices) for each in zip(*self._slices, strict=True))
            if indices[-1] >= len(indices) and _GAPS not in self._notes:
                self._notes.append(_GAPS)
            self._add_row(patient, lambda: volume, found, true, left_out[0] > 0, affine, has_depth)
            self.table.rows[-1]["slices"], self._slices = len(self._slices), []
            if case.group not in (None, patient):  # One of several volumes.
                self.table.rows[-1]["group"] = case.group
            if not has_depth and _NO_DEPTH not in self._notes:
                self._notes.append(_NO_DEPTH)

    def trace(self, bundle_value: float) -> list[tuple[str, float | None]]:
        if not self._as_validated.counts:
            return []
        first = 0 if self.table.overlap else 1
        absent, background = "leaves out a class that is predicted but absent", "counts the background"
        ways = {
            f"It {absent}. With 0 for that": self._as_validated.mean(True, first),
            f"It {background}. Without that": self._as_validated.mean(),
            f"It {absent}, and {background}. Scored as here": self._as_validated.mean(True),
        }
        matching = (way for way, dice in ways.items() if dice is not None and abs(dice - bundle_value) < AGREEMENT)
        measure = next(matching, "That is another measure. As the Dice of its masks")
        carried = (
            "With those masks scored on each image's own grid, not on the one that the network sees"
            if self._other_grid
            else "With those masks scored against the labels that `bt` reads"
        )
        steps = [(measure, self._as_validated.mean(False, first))]
        return [*steps, (carried, self._carried.mean(False, first))] if self._can_carry else steps

    def _patient(self, case: Case) -> str | None:
        return self._patients.get(main_path(case.fields) or case.name)

    def _add_row(
        self,
        name: str,
        image: Callable[[], torch.Tensor],
        predicted: torch.Tensor,
        truth: torch.Tensor,
        ignored: torch.Tensor,
        affine: np.ndarray | None,
        has_depth: bool = True,
        chances: ChancesOf | None = None,
    ) -> None:
        length, size = "px" if affine is None else "mm", voxel_size(affine, truth.ndim - 1 if has_depth else 2)[1]
        self.units = {"hd95": length, "volume": size, "true_volume": size}
        self.table.add(name, image, predicted, truth, affine, self._tolerance, ignored, has_depth, chances)

    def _count(self, name: str, validated: Validated, grid: Grid, truth: torch.Tensor, ignored: torch.Tensor) -> None:
        predicted, label = _tensor(validated.predicted), _tensor(validated.truth)
        if not _are_masks(predicted, label) or {len(predicted), len(label)} - {1, len(self.table.names)}:
            return
        self._as_validated.add(name, self._regions(predicted, label, validated.ignored))
        if not self.table.overlap and len(predicted) > 1:
            self._can_carry &= bool(((predicted > 0.5).sum(0) <= 1).all())  # Else choosing one would change the score.
            predicted = predicted.argmax(0, keepdim=True)
        # Its own postprocessing may have gone back to the image's grid already.
        beside = validated.image if validated.image.shape[1:] == predicted.shape[1:] else validated.predicted
        if isinstance(beside, MetaTensor):
            self._other_grid |= sorted(predicted.shape[1:]) != sorted(truth.shape[1:])
            carried = _tensor(grid.place(MetaTensor(predicted, beside.affine)))
            if self._can_carry and label.shape[1:] == predicted.shape[1:]:  # Some steps leave the affine untrue.
                own = grid.place(MetaTensor(label, beside.affine))
                self._can_carry = not is_misoriented(own, truth.numpy(), self.table.overlap)
            self._carried.add(name, self._regions(carried, truth, ignored))

    def _regions(self, predicted: torch.Tensor, truth: torch.Tensor, ignored: torch.Tensor | None) -> Any:
        count, overlap = len(self.table.names), self.table.overlap
        return (tuple(region(mask, at, count, overlap, ignored) for mask in (predicted, truth)) for at in range(count))


def add_validated(table: MaskTable, name: str, validated: Validated) -> None:
    image, predicted, truth = map(_tensor, (validated.image, validated.predicted, validated.truth))
    if isinstance(table, PatientTable):
        table.add_slice(name, image, predicted, truth, validated.ignored)
        return
    if not table.rows and not _are_masks(predicted, truth):
        raise ValueError("The evaluator's outputs are not masks.")
    affine = getattr(validated.image, "affine", None)
    table.add(
        name, image, predicted, truth, None if affine is None else affine.cpu().numpy(), ignored=validated.ignored
    )


def _states_thickness(image: Scan) -> bool:
    """A header of two dimensions has 1 for a third."""
    if image.affine is None:
        return False
    return len(image.shape) == 3 or not np.isclose(np.linalg.norm(image.affine[:3, 2]), 1)


def _tensor(voxels: Any) -> torch.Tensor:
    voxels = np.ascontiguousarray(voxels) if isinstance(voxels, np.ndarray) else voxels
    return bare(voxels).detach()


def _are_masks(*tensors: torch.Tensor) -> bool:
    return not any(each.is_floating_point() and bool((each % 1).any()) for each in tensors)


def _first_channel(array: np.ndarray, shape: Sequence[int]) -> torch.Tensor:
    """An array's file may hold its channels along its first or its last axis."""
    if array.shape[1:] != tuple(shape):
        array = array[:, 0] if array.shape[2:] == tuple(shape) else array[..., 0]
    dtype = array.dtype if array.dtype in (np.uint8, np.int16) else np.float32
    return torch.from_numpy(np.require(array[:1], dtype, ["W", "C" if min(array.strides) < 0 else "A"]))


def _stacked(slices: Sequence[torch.Tensor], indices: Sequence[int]) -> torch.Tensor:
    """Return slices, with their channels first, as one volume. Smaller ones are padded around their centre."""
    pad = SpatialPad(np.max([each.shape[1:] for each in slices], 0).tolist())
    padded = [each if list(each.shape[1:]) == pad.spatial_size else pad(each) for each in slices]
    placed = dict(zip(indices, map(_tensor, padded), strict=True))
    empty = torch.zeros_like(placed[0])
    return torch.stack([placed.get(index, empty) for index in range(indices[-1] + 1)], -1)
