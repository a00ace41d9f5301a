"""Choose between slices and volumes, and the spacing, patch, batch and network that go with that."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import median

import numpy as np

from bundle_trainer.autoconfig.cohort import THICK, Cohort, Vector
from bundle_trainer.autoconfig.effort import TrainingCost
from bundle_trainer.autoconfig.networks import RESERVED_BYTES, Architecture, lay_out
from bundle_trainer.autoconfig.recipe import Budget
from bundle_trainer.autoconfig.resnets import Pyramid
from bundle_trainer.machine import MOST_CACHING_JOBS

_BATCH = {2: 8, 3: 2}
# A patch should hold this many times the labelled structures' extent, so that it shows what lies around them.
_SURROUNDINGS = 1.6
# Volumes are taken whole if a patch holds this share of what it should, or is as large as this in any case.
_ENOUGH_CONTEXT, _LARGE_PATCH = 0.6, 300_000
# Beyond this many voxels' widths, the next slice shows too little of the same.
_NEAR_SLICES = 4.5
# Interpolation wipes out parts of a class that is under so many voxels thick.
_FINE = 2.5
# The spacing is made coarser in steps of this factor.
_COARSER = 1.1
# One validation, on a quarter as many cases as train, may take this share of the work.
_MOST_VALIDATION = 0.08
# Predicting a voxel in float32, with the windows' overlap and the score, as a share of training on it.
_PREDICTING = {2: 0.7, 3: 1.2}
# All cases, with those for validation, as a multiple of the training cases.
_WITH_VALIDATION = 1.25
# One core's seconds for each value of a scan or its mask: to read it, and to resample and store it.
_READING, _RESAMPLING = 1.1e-8, 3e-8


@dataclass(frozen=True)
class Geometry:
    """All by the cohort's axes. `held_by` tells what kept the spacing from being finer or coarser.

    Slices are taken along `slice_axis`, and keep their own thickness unless they come with `neighbours`.
    """

    spacing: Vector
    patch: tuple[int, ...]
    batch: int
    network: Architecture
    slice_axis: int | None = None
    neighbours: int = 0
    held_by: str = "scans"
    is_held_by_memory: bool = False

    @property
    def axes(self) -> list[int]:
        """The axes along which the network convolves."""
        return [axis for axis in range(len(self.patch)) if axis != self.slice_axis]

    @property
    def step_work(self) -> float:
        return self.batch * math.prod(self.patch) * self.network.work

    def voxels(self, cohort: Cohort) -> float:
        """Count the voxels of all cases after resampling, each padded to the patch."""
        return float(np.maximum(np.array(cohort.extents) / self.spacing, self.patch).prod(axis=1).sum())

    def cache_bytes(self, cohort: Cohort) -> float:
        """An image has float32, and a mask a byte for each voxel, or one for each region."""
        return self._cached_voxels(cohort) * (4 * len(cohort.channels) + (cohort.outputs if cohort.overlap else 1))

    def caching_seconds(self, cohort: Cohort, cores: int) -> float:
        read = _WITH_VALIDATION * np.divide(cohort.extents, cohort.spacings).prod(axis=1).sum() / (cohort.filled or 1)
        seconds = (len(cohort.channels) + 1) * (_READING * read + _RESAMPLING * self._cached_voxels(cohort))
        return float(seconds) / min(cores, MOST_CACHING_JOBS, len(cohort.extents))

    def _cached_voxels(self, cohort: Cohort) -> float:
        """Slices without neighbours keep each scan's own thickness."""
        spacings = np.tile(self.spacing, (len(cohort.extents), 1))
        if self.slice_axis is not None and not self.neighbours:
            spacings[:, self.slice_axis] = np.array(cohort.spacings)[:, self.slice_axis]
        return _WITH_VALIDATION * float((cohort.extents / spacings).prod(axis=1).sum())

    def validation_work(self, cohort: Cohort) -> float:
        return _PREDICTING[len(self.axes)] * self.network.work * self.voxels(cohort) / 4


def choose_geometry(cohort: Cohort, effort: TrainingCost, budget: Budget) -> Geometry:
    if cohort.rank == 2:
        return _resolve(cohort, effort, budget, slice_axis=None, neighbours=0)
    across = thick_axis(cohort)
    if is_blurred_by_resampling(cohort, across):
        return _resolve(cohort, effort, budget, across, neighbours=0)
    if not effort.encoder:
        whole = _resolve(cohort, effort, budget, slice_axis=None, neighbours=0)
        is_thick = cohort.spacing[across] >= THICK * min(whole.spacing)
        is_enough = not is_thick and context_held(cohort, whole.patch, whole.spacing, whole.axes) >= _ENOUGH_CONTEXT
        if whole.patch[across] >= 8 and (is_enough or math.prod(whole.patch) >= _LARGE_PATCH):
            return whole
    slices = _resolve(cohort, effort, budget, across, neighbours=0)
    if slices.spacing[across] >= _NEAR_SLICES * min(slices.spacing):
        return slices
    return _resolve(cohort, effort, budget, across, neighbours=1)


def thick_axis(cohort: Cohort) -> int:
    """Return the axis across the scans' slices. Where voxels are about cubes, that is the last."""
    spacing, lengths = cohort.spacing, np.array(cohort.extent) / cohort.spacing
    if max(spacing) > 1.5 * min(spacing):
        return int(np.argmax(spacing))
    return int(lengths.argmin()) if lengths.min() < 8 else cohort.rank - 1


def thicknesses(cohort: Cohort) -> list[float]:
    """Return the typical thickness of each class that some case shows."""
    return [median(one.thickness for one in cases.values()) for cases in cohort.sightings if cases]


def is_thin(cohort: Cohort) -> bool:
    """Tell whether all classes are findings of hardly two voxels across. Scribbles are thinner than their classes."""
    found = thicknesses(cohort)
    return bool(found) and max(found) < _FINE * min(cohort.spacing) and not (cohort.is_scribbled or cohort.shows_organs)


def is_blurred_by_resampling(cohort: Cohort, axis: int) -> bool:
    """Tell whether the classes are thin, and most cases have another spacing along this axis than the typical one."""
    typical = cohort.spacing[axis]
    others = sum(not math.isclose(each[axis], typical, rel_tol=0.01) for each in cohort.spacings)
    return is_thin(cohort) and others > len(cohort.spacings) / 2


def coarsest(cohort: Cohort, detail: float) -> float:
    """Return the spacing that leaves `detail` voxels across a class between the typical and the thinnest."""
    found = thicknesses(cohort)
    return math.sqrt(median(found) * min(found)) / detail if found else 0.0


def context_held(cohort: Cohort, patch: Sequence[int], spacing: Vector, axes: Sequence[int]) -> float:
    """Return the share that a patch holds of the structures and their surroundings, along the worst axis."""
    wanted = np.minimum(cohort.extent, _SURROUNDINGS * np.array(cohort.labelled_extent or cohort.extent))
    return float(min(patch[axis] * spacing[axis] / wanted[axis] for axis in axes))


def own_spacing(cohort: Cohort, in_slices: bool = False) -> Vector:
    """Return the median. In a volume, thick slices take the thinner ones' spacing, so that few cases lose slices."""
    spacing, across = list(cohort.spacing), thick_axis(cohort)
    if spacing[across] >= THICK * min(spacing) and not in_slices:
        spacing[across] = max(float(np.percentile([each[across] for each in cohort.spacings], 10)), min(spacing))
    return tuple(spacing)


def coarser(spacing: Vector, kept: int | None = None) -> Vector:
    """Return the next spacing: the finest axes grow, up to the others. The axis `kept` stays."""
    least = _COARSER * min(size for axis, size in enumerate(spacing) if axis != kept)
    return tuple(size if axis == kept else max(size, least) for axis, size in enumerate(spacing))


def sides_for(voxels: float, spacing: Sequence[float], extent: Sequence[float]) -> list[float]:
    """Return the sides of a patch of so many voxels: a cube in millimetres, as far as the scans reach."""
    sides = [0.0] * len(spacing)
    axes = sorted(range(len(spacing)), key=lambda axis: extent[axis])
    for done, axis in enumerate(axes):
        edge = (voxels * math.prod(spacing[each] for each in axes[done:])) ** (1 / (len(axes) - done))
        sides[axis] = max(1, min(edge, extent[axis]) / spacing[axis])
        voxels /= sides[axis]
    return sides


def rounded(sides: Sequence[float], multiples: Sequence[int], most: float) -> list[int]:
    """Round each side to its multiple, and then shorten those that gained most until the patch has `most` voxels."""
    patch = [multiple * max(1, round(side / multiple)) for side, multiple in zip(sides, multiples, strict=True)]
    while math.prod(patch) > most and (long := [axis for axis, side in enumerate(patch) if side > 2 * multiples[axis]]):
        axis = max(long, key=lambda axis: patch[axis] / sides[axis])
        patch[axis] -= multiples[axis]
    return patch


def _resolve(cohort: Cohort, effort: TrainingCost, budget: Budget, slice_axis: int | None, neighbours: int) -> Geometry:
    """From the scans' own spacing, go coarser while a patch shows too little and the structures can bear it."""
    spacing, limit = own_spacing(cohort, in_slices=slice_axis is not None), coarsest(cohort, effort.detail)
    held_by = "scans"
    while True:
        found = _at_spacing(cohort, effort, budget, spacing, slice_axis, neighbours)
        spacing = coarser(spacing, kept=None if neighbours else slice_axis)
        holds_scans = all(found.patch[axis] * found.spacing[axis] >= 0.9 * cohort.extent[axis] for axis in found.axes)
        shows_too_little = context_held(cohort, found.patch, found.spacing, found.axes) < 0.9
        if effort.encoder and cohort.rank == 2:  # It was trained on whole pictures.
            shows_too_little = not holds_scans
        if shows_too_little and min(spacing) <= limit:
            held_by = "context"
        elif found.validation_work(cohort) > _MOST_VALIDATION * effort.work and not holds_scans:
            held_by = "context" if min(spacing) <= limit else "time"
        elif min(spacing) <= limit and _least_cache(cohort, found, limit) <= budget.cache < found.cache_bytes(cohort):
            held_by = "cache"
        else:
            return replace(found, held_by=held_by)


def _least_cache(cohort: Cohort, geometry: Geometry, limit: float) -> float:
    """A coarser spacing is worth its loss only if the cases then fit."""
    spacing = geometry.spacing
    while min(further := coarser(spacing, kept=None if geometry.neighbours else geometry.slice_axis)) <= limit:
        if min(further) == min(spacing):  # The finest axis is the one that is kept.
            break
        spacing = further
    return replace(geometry, spacing=spacing).cache_bytes(cohort)


def _at_spacing(
    cohort: Cohort, effort: TrainingCost, budget: Budget, spacing: Vector, slice_axis: int | None, neighbours: int
) -> Geometry:
    axes = [axis for axis in range(cohort.rank) if axis != slice_axis]
    sizes, extent = [spacing[axis] for axis in axes], [cohort.extent[axis] for axis in axes]
    inputs, batch = len(cohort.channels) * (1 + 2 * neighbours), _BATCH[len(axes)]
    room = max(budget.memory - RESERVED_BYTES, budget.memory / 4)
    voxels = effort.step / 50_000
    for _ in range(3):  # The patch decides the network, whose cost decides the patch.
        sides = sides_for(voxels / batch, sizes, extent)
        network = (
            Pyramid(inputs, cohort.outputs, effort.encoder, effort.widths)
            if effort.encoder
            else lay_out(sides, sizes, effort.widths, inputs, cohort.outputs, effort.convolutions_up)
        )
        affordable = effort.step / network.work
        fitting = room / network.bytes_per_voxel(budget.bfloat16 or budget.in_float16)
        voxels = min(affordable, fitting)
    most = min(1.2 * affordable, fitting)
    found = rounded(sides_for(voxels / batch, sizes, extent), network.multiples, most / batch)
    patch = tuple(found[axes.index(axis)] if axis in axes else 1 for axis in range(cohort.rank))
    geometry = Geometry(spacing, patch, batch, network, slice_axis, neighbours, is_held_by_memory=fitting < affordable)
    # What a small scan leaves over goes to the batch, while that is a small part of the cohort.
    spare = min(voxels, geometry.voxels(cohort) / 20) // math.prod(patch)
    return replace(geometry, batch=max(batch, min(int(spare), 8 * batch)))
