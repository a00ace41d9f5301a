"""The planner: a pure function from a cohort and a budget to a recipe, with the reason for each choice."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import combinations
from statistics import median
from typing import Any

import numpy as np
from pydantic import ByteSize

from bundle_trainer.autoconfig.cohort import THICK, ClassExtent, Cohort
from bundle_trainer.autoconfig.effort import UNIT, choose_length, divide
from bundle_trainer.autoconfig.geometry import Geometry, choose_geometry, context_held, thick_axis, thicknesses
from bundle_trainer.autoconfig.intensities import choose_scaling
from bundle_trainer.autoconfig.recipe import Budget, Choice, Recipe, choose_precision
from bundle_trainer.data.channels.clues import tokens
from bundle_trainer.wording import duration, first_few, plural, times

# Two classes may be each other's mirror image if their volumes differ by less than this factor.
_ALIKE = 3
# A class keeps to a side if, in this share of the cases, it lies this far from the middle.
_MOSTLY, _ASIDE = 0.8, 0.08
_SIDE = re.compile(r"left|right|l|r|lt|rt")
_EPOCHS = 50
# In a shorter training, a random contrast lowers the Dice on the scans' own. docs/other-scans.md has the figures.
_UNITS_FOR_GIN = 9
# The share of a time limit that is planned for, even if filling the cache may leave less.
_LEAST_FOR_TRAINING = 0.25
_MORE_CACHE = "Raise BT_CACHE_LIMIT, or point BT_CACHE_DIR at a larger disk."
_WHY_COARSER = {
    "context": "so that a patch shows more.",
    "time": "or validation would take too long.",
    "cache": f"or the cases would not fit in the cache. {_MORE_CACHE}",
}
_VALIDATION_SHARE, _VALIDATIONS = 0.03, (2, 10)
_NEAR_CLASS = 0.6
# Pieces are dropped only from a class that so many masks show, all but this share of them in one piece.
_WITNESSES, _EXCEPTIONS = 20, 0.02
# The most that such a class may be longer than it is thick.
_SLENDER = 15
_FINDING = re.compile(r"tumou?r|lesion|nodule|cyst|polyp|mass|metasta|cancer|carcinoma|bleed|ha?emorrh|infarct|[gc]tv")
# The standard deviation of an organ's centre, as a share of the image, and that of the logarithm of its volume.
_ORGAN_STRAYS, _ORGAN_VARIES, _FEWEST_ALIKE = 0.085, 0.9, 5
# Patches this large are their own sample of a scan's statistics.
_INSTANCE_NORM_FROM = 500_000
# The values of a mask with a channel for each class, beyond which resampling it would take too long.
_MOST_SMOOTHED = 2e7
# A slice of up to so many pixels is predicted in one piece, which is quicker and no worse. Others take such windows.
_WHOLE_SLICE, _SLICE_WINDOW = 2**21, 1024
# A window's outer slices lack a neighbour, so it is several deep and the next overlaps it.
_SLAB = 8


def unmirrorable(cohort: Cohort) -> dict[int, str]:
    """Return each axis that must not be mirrored, with the first reason against it."""
    reasons: dict[int, str] = {}
    for axis, reason in _objections(cohort):
        reasons.setdefault(axis, reason)
    return reasons


def _objections(cohort: Cohort) -> Iterator[tuple[int, str]]:
    seen = {name: cases for name, cases in zip(cohort.names, cohort.sightings, strict=False) if cases}
    for (name, cases), (other, other_cases) in combinations(seen.items(), 2):
        for axis in _axes_between(cases, other_cases, cohort.rank):
            yield axis, f"it would swap the places of {name} and {other}, which are of like size"
    for name, cases in seen.items():
        places = np.array([one.place for one in cases.values()])
        for axis in _one_sided(places, _ASIDE, _MOSTLY):
            yield axis, f"{name} is unilateral, and may have an unlabelled contralateral counterpart"
    for name in cohort.names:
        if any(map(_SIDE.fullmatch, tokens(name))):
            for side_axis in [0] if cohort.is_oriented else range(cohort.rank):
                yield side_axis, f"{name} is named after a side"


def _axes_between(cases: Mapping[str, ClassExtent], others: Mapping[str, ClassExtent], rank: int) -> list[int]:
    """Return the axes that set two classes of about one size apart, the same way round in most cases."""
    volumes = sorted(median(one.volume for one in each.values()) for each in (cases, others))
    if volumes[1] > _ALIKE * volumes[0]:
        return []
    offsets = np.array([np.subtract(cases[name].centre, others[name].centre) for name in cases if name in others])
    if not len(offsets):  # As with scans of either knee. Nothing tells along which axis they differ.
        return list(range(rank))
    along = offsets / np.maximum(np.linalg.norm(offsets, axis=1, keepdims=True), 1e-9)
    return _one_sided(along, 0.4, 0.5)


def _one_sided(rows: np.ndarray, distance: float, share: float) -> list[int]:
    """Return the columns in which this share of the rows lies at least so far to one and the same side of 0."""
    return np.flatnonzero(np.maximum((rows > distance).mean(0), (rows < -distance).mean(0)) >= share).tolist()


def plan_recipe(cohort: Cohort, budget: Budget) -> Recipe:
    """The geometry and the network are chosen for one device. Further devices only change the length."""
    budget = _after_caching(cohort, budget)
    effort = divide(cohort, budget)
    geometry = choose_geometry(cohort, effort, budget)
    cases = len(cohort.extents)
    passes_in_step = geometry.batch * math.prod(geometry.patch) / geometry.voxels(cohort)
    # Small scans make cheap steps, but gain nothing from ever more of them.
    unlimited_steps = effort.work / max(geometry.step_work, effort.step)
    length = choose_length(
        budget, geometry.step_work, geometry.batch, passes_in_step * cases, cases, unlimited_steps, _EPOCHS
    )
    choices = (
        _classes(cohort),
        choose_scaling(cohort),
        *choose_frame(cohort, _across_slices(cohort, geometry)),
        _spacing(cohort, geometry),
        *_cache(cohort, geometry, budget),
        _layout(cohort, geometry),
        _network(geometry),
        choose_precision(budget),
        _augmentation(cohort, geometry, length.steps * passes_in_step),
        _other_scanners(cohort, geometry, length.steps * passes_in_step, effort.work),
        _mirroring(cohort, geometry),
        _postprocessing(cohort),
        Choice("Length", length.reason(budget, "Muon"), length.values | {"learning_rate": 0.004}),
        _validation(cohort, geometry, length.steps * geometry.step_work),
    )
    largest = max(map(math.prod, np.divide(cohort.extents, cohort.spacings)))
    smooths_labels = not cohort.overlap and cohort.outputs * largest <= _MOST_SMOOTHED
    return Recipe(choices, geometry.network, length.seconds, smooths_labels)


def _after_caching(cohort: Cohort, budget: Budget) -> Budget:
    """Take the filling of an empty cache from a time limit. A warm one must not give another plan."""
    if not budget.seconds:
        return budget
    caching = choose_geometry(cohort, divide(cohort, budget), budget).caching_seconds(cohort, budget.cores)
    return replace(budget, seconds=max(budget.seconds - caching, _LEAST_FOR_TRAINING * budget.seconds))


def _cache(cohort: Cohort, geometry: Geometry, budget: Budget) -> Iterator[Choice]:
    size, seconds = geometry.cache_bytes(cohort), geometry.caching_seconds(cohort, budget.cores)
    reason = f"The resampled cases take about {ByteSize(size).human_readable()}, and {duration(seconds)} to prepare."
    if size > budget.cache:
        reason += (
            f" There is room for only {ByteSize(budget.cache).human_readable()}, and the other cases are resampled "
            f"for every patch, which is slow. {_MORE_CACHE}"
        )
    if size > min(budget.cache, 2**30):
        yield Choice("Cache", reason, {})


def _classes(cohort: Cohort) -> Choice:
    listed = first_few(cohort.names)
    reason = f"The background and {listed}, under Dice and cross-entropy."
    if cohort.overlap:
        reason = f"The regions {listed} may overlap, so each has a sigmoid, under Dice and binary cross-entropy."
    reason += f" {_NEAR_CLASS:.0%} of the patches lie near one, each as often as another, so that small ones are seen."
    return Choice("Classes", reason, {"num_classes": cohort.outputs, "near_class": _NEAR_CLASS})


def _across_slices(cohort: Cohort, geometry: Geometry) -> int | None:
    """Return the axis across thick slices, if the network treats it otherwise than those within them."""
    is_thick = cohort.rank == 3 and cohort.has_spacing and max(cohort.spacing) > 1.5 * median(cohort.spacing)
    is_apart = geometry.slice_axis is not None or max(geometry.spacing) > 1.5 * median(geometry.spacing)
    return thick_axis(cohort) if is_thick and is_apart else None


def choose_frame(cohort: Cohort, across: int | None = None) -> Iterator[Choice]:
    if cohort.is_grey_in_colour:
        reason = "They are grey but saved in colour, so `bt` reads one channel. For stock MONAI, save them in grey."
        yield Choice("Pictures", reason, {})
    if across is not None:
        reason = "Each scan is reoriented to RAS, but keeps its own slices, however those lie."
        yield Choice("Orientation", reason, {"orientation": "RAS", "thick_axis": across})
    elif cohort.is_oriented:
        yield Choice("Orientation", "Each scan is reoriented to RAS.", {"orientation": "RAS"})
    elif cohort.rank == 3 and cohort.has_spacing:
        reason = "The slices are oblique, at varying angles, so the axes stay as saved. Save new scans like these."
        yield Choice("Orientation", reason, {})
    if cohort.filled:
        reason = f"Scans are cropped to nonzero voxels. That keeps about {cohort.filled:.0%} of it, and every label."
        yield Choice("Cropping", reason, {"crop_margin": 4})
    elif cohort.can_trim:
        yield Choice("Cropping", "A border of zeros is cut off, so that padding changes nothing.", {"crop_margin": 0})


def _spacing(cohort: Cohort, geometry: Geometry) -> Choice:
    unit = "mm" if cohort.has_spacing else "pixels"
    spacing = [float(f"{size:.3g}") for size in geometry.spacing]
    shown = times(spacing if geometry.neighbours else [spacing[axis] for axis in geometry.axes])
    if geometry.held_by == "scans":
        if not cohort.has_spacing and _shows_one_view(cohort):
            side = round(max(cohort.extent))
            reason = f"The pictures show the same view at {side} pixels, so one of another size is resized to that."
            return Choice("Spacing", reason, {"longest_side": side})
        if not cohort.has_spacing:
            return Choice("Spacing", "The images are not resampled, since downsampling gains nothing.", {})
        reason = f"{shown} mm, as fine as the typical scan."
    else:
        reason = f"{shown} {unit}, coarser than the typical {times(cohort.spacing)}, {_WHY_COARSER[geometry.held_by]}"
        if found := thicknesses(cohort):
            reason += f" The thinnest class is still {min(found) / min(spacing):.1f} voxels thick."
        reason += " Validation scores on that grid, and `bt evaluate` on each scan's own."
    if not cohort.has_spacing and _holds_scans(cohort, geometry):
        # Pixels have no size, so a picture with more of them most likely shows the same in more detail.
        return Choice("Spacing", reason, {"longest_side": round(max(cohort.extent) / min(spacing))})
    if geometry.slice_axis is not None and not geometry.neighbours:
        spacing[geometry.slice_axis] = -1
        reason += " Slices are not resampled."
    return Choice("Spacing", reason, {"spacing": spacing})


def _shows_one_view(cohort: Cohort) -> bool:
    sides = list(map(max, cohort.extents))
    return cohort.rank == 2 and max(sides) < 1.1 * min(sides) and _shows_organs(cohort)


def _shows_organs(cohort: Cohort) -> bool:
    return bool(cohort.sightings) and all(map(_is_organ, cohort.names, cohort.sightings))


def _is_organ(name: str, cases: Mapping[str, ClassExtent]) -> bool:
    """An organ is alike in place and size from case to case. Along one axis, a volume's field of view may vary."""
    if len(cases) < _FEWEST_ALIKE or any(map(_FINDING.match, tokens(name))):
        return False
    strays = np.sort(np.std([one.place for one in cases.values()], axis=0))[:2]
    sizes = np.log([one.volume for one in cases.values()])
    return bool(strays.max() < _ORGAN_STRAYS and sizes.std() < _ORGAN_VARIES)


def _holds_scans(cohort: Cohort, geometry: Geometry) -> bool:
    return bool((np.multiply(geometry.patch, geometry.spacing) >= 0.8 * np.array(cohort.extent)).all())


def _layout(cohort: Cohort, geometry: Geometry) -> Choice:
    values: dict[str, Any] = {"patch_size": list(geometry.patch), "batch_size": geometry.batch}
    limit = "fits the memory" if geometry.is_held_by_memory else "leaves time for enough steps"
    held = min(1, context_held(cohort, geometry.patch, geometry.spacing, geometry.axes))
    reason = (
        f"{geometry.batch} of {times(geometry.patch[axis] for axis in geometry.axes)} in a step, which {limit}. "
        f"One spans {held:.0%} of the structures with their surroundings."
    )
    if geometry.slice_axis is not None:
        values |= {"slice_axis": geometry.slice_axis, "neighbours": geometry.neighbours}
        ratio = geometry.spacing[geometry.slice_axis] / min(geometry.spacing)
        if geometry.neighbours:
            reason += " Each is a slice with its two neighbours (2.5D): a 3D patch of that cost would show too little."
        else:
            reason += f" Each is one slice (2D), since the next lies {ratio:.0f} voxels' widths away."
        reason += " Scores and predictions are of whole volumes."
    return Choice("Patches", reason, values)


def _network(geometry: Geometry) -> Choice:
    network = geometry.network
    is_large = geometry.batch < 4 and math.prod(geometry.patch) >= _INSTANCE_NORM_FROM
    reason = f"A U-Net of {plural(len(network.widths), 'level')}, as deep as the patch allows and as wide as the time."
    if any(1 in kernel for kernel in network.kernels):
        reason += " Its first levels use in-plane kernels."
    if is_large:
        reason += " Instance norm, since a batch has few patches."
    values = {
        "widths": list(network.widths),
        "kernels": [list(kernel) for kernel in network.kernels],
        "strides": [list(stride) for stride in network.strides],
        "convolutions_up": network.convolutions_up,
        "norm": "instance" if is_large else "batch",
    }
    return Choice("Network", reason, values)


def _augmentation(cohort: Cohort, geometry: Geometry, repeats: float) -> Choice:
    """The more often each voxel comes round, and the fewer the cases, the more of the patches are warped."""
    axes = [axis for axis in geometry.axes if geometry.spacing[axis] < THICK * min(geometry.spacing)]
    if len(axes) < 2:
        axes = sorted(sorted(geometry.axes, key=lambda axis: geometry.spacing[axis])[:2])
    cases = len(cohort.extents)
    warped = round(min(max(0.3 + 0.1 * math.log2(max(repeats, 1) * 4 / cases), 0.3), 0.9), 1)
    margin = [max(1, side // 8) for side in geometry.patch]
    if geometry.slice_axis is not None:
        margin[geometry.slice_axis] = geometry.neighbours
    reason = (
        f"Training goes through the voxels of {plural(cases, 'case')} about {plural(max(1, round(repeats)), 'time')}, "
        f"so {warped:.0%} of the patches are rotated and scaled. All change their contrast."
    )
    values = {
        "margin": margin,
        "turning_axes": axes,
        "warped": warped,
        "rotation": 0.5 if len(axes) == 2 else 0.25,
        "zoom": 0.2,
        "contrast": 0.2,
    }
    return Choice("Augmentation", reason, values)


def _other_scanners(cohort: Cohort, geometry: Geometry, repeats: float, work: float) -> Choice:
    """Each of these slows learning, so a short training gets less of them.

    An organ is known by its shape in any contrast, but a lesion by its contrast alone.
    """
    strength = min(max(math.log2(max(repeats, 1)) / 3, 0), 1)
    unitless = [at for at, each in enumerate(cohort.channels) if each.kind == "other" and cohort.rank == 3]
    suits_gin, affords_gin = bool(unitless) and _shows_organs(cohort), work >= _UNITS_FOR_GIN * UNIT
    is_free = cohort.rank == 3 and geometry.slice_axis is not None and not (cohort.is_oriented and cohort.is_placed)
    has_sides = any(_SIDE.fullmatch(token) for name in cohort.names for token in tokens(name))
    shares = {
        "coarsened": (0.15 * (cohort.rank == 3), "lose resolution"),
        "biased": (0.3 * bool(unitless), "get a bias field"),
        "recontrasted": (0.5 * (suits_gin and affords_gin), "get a random contrast (GIN)"),
        "spun": (
            0.2 * (is_free and not has_sides),
            "are rotated by any angle, since the headers fix none",
        ),
    }
    values = {id: round(share * strength, 2) for id, (share, _) in shares.items()}
    told = [f"{values[id]:.0%} {what}" for id, (_, what) in shares.items() if values[id]]
    reason = f"Of the patches, {', '.join(told)}." if told else "No patch is changed to look like another scanner's."
    if suits_gin and not affords_gin:
        reason += " For scans of another contrast, add --set recontrasted=0.5, which may cost a little Dice on these."
    return Choice("Other scanners", reason, {**values, "unitless": unitless})


def _mirroring(cohort: Cohort, geometry: Geometry) -> Choice:
    """Bodies are about symmetric from left to right alone. Any other mirror image would be one more thing to learn."""
    wanted = [axis for axis in geometry.axes if axis == 0 or not cohort.is_oriented]
    objections = unmirrorable(cohort)
    axes = [axis for axis in wanted if axis not in objections]
    names = {axis: "from left to right" if cohort.is_oriented else f"along axis {axis}" for axis in wanted}
    reasons = [f"Not {names[axis]}: {objections[axis]}." for axis in wanted if axis in objections]
    if axes:
        allowed = " and ".join(names[axis] for axis in axes)
        reasons.insert(0, f"{allowed.capitalize()}, where no class is unilateral or mirrors another.")
    return Choice("Mirroring", " ".join(reasons) or "None: the slices run from left to right.", {"mirror_axes": axes})


def _postprocessing(cohort: Cohort) -> Choice:
    seen = enumerate(zip(cohort.names, cohort.sightings, strict=False), 1)
    single = {
        number: name
        for number, (name, cases) in seen
        if _is_organ(name, cases) and _is_one_solid_piece(list(cases.values()))
    }
    if cohort.overlap:
        return Choice("Postprocessing", "None, since each region is thresholded separately.", {})
    if not single:
        return Choice("Postprocessing", f"None: no class is an organ in one piece in {_WITNESSES} or more masks.", {})
    names = first_few(list(single.values()))
    reason = f"What is small beside the largest connected component of {names} is dropped: the masks show one organ."
    return Choice("Postprocessing", reason, {"single_piece_classes": list(single)})


def _is_one_solid_piece(cases: list[ClassExtent]) -> bool:
    """A prediction of something long and thin, such as a tree of vessels, breaks into pieces that are all right."""
    if len(cases) < _WITNESSES or sum(not one.is_one_piece for one in cases) > _EXCEPTIONS * len(cases):
        return False
    return median(one.length / one.thickness for one in cases) <= _SLENDER


def _validation(cohort: Cohort, geometry: Geometry, work: float) -> Choice:
    """At least two, since a time limit must know how long the last will take."""
    share = geometry.validation_work(cohort) / work
    count = min(max(math.floor(_VALIDATION_SHARE / share), _VALIDATIONS[0]), _VALIDATIONS[1])
    values: dict[str, Any] = {"val_interval": f"$max(1, round(@epochs / {count - 0.4:g}))"}
    if len(geometry.axes) == 3:
        overlap = 0.5 if share < _VALIDATION_SHARE / 10 else 0.25
        values |= {"roi_size": "@patch_size", "overlap": overlap, "windows_at_once": geometry.batch}
    else:
        pixels = max(
            math.prod(each[axis] / geometry.spacing[axis] for axis in geometry.axes) for each in cohort.extents
        )
        side, depth = -1 if pixels <= _WHOLE_SLICE else _SLICE_WINDOW, _SLAB if geometry.neighbours else 1
        window = [depth if axis == geometry.slice_axis else side for axis in range(cohort.rank)]
        at_once = max(1, min(int(2**18 / pixels / depth), 32))
        values |= {"roi_size": window, "overlap": 0.25, "windows_at_once": at_once}
    return Choice(
        "Validation", f"About {count} times, since each should take {max(share, 0.001):.1%} of the time.", values
    )
