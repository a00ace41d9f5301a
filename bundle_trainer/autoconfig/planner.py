"""The planner: a pure function from a cohort and a budget to a recipe, with the reason for each choice."""

import math
from collections.abc import Iterator
from dataclasses import replace
from statistics import median
from typing import Any

import numpy as np
from pydantic import ByteSize

from bundle_trainer.autoconfig.augmentation import choose_augmentation, choose_mirroring, choose_other_scanners
from bundle_trainer.autoconfig.cohort import ClassExtent, Cohort, is_organ
from bundle_trainer.autoconfig.effort import choose_length, divide
from bundle_trainer.autoconfig.geometry import (
    Geometry,
    choose_geometry,
    context_held,
    is_blurred_by_resampling,
    thick_axis,
    thicknesses,
)
from bundle_trainer.autoconfig.intensities import choose_scaling, window_of
from bundle_trainer.autoconfig.networks import Network
from bundle_trainer.autoconfig.recipe import Budget, Choice, Recipe, choose_precision
from bundle_trainer.autoconfig.resnets import IMAGENET, ResNetLayout
from bundle_trainer.data.undrawn import LATE_SPAN
from bundle_trainer.wording import duration, first_few, times

_EPOCHS = 50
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
# About as far as augmentation zooms.
_KEPT = 1.25
# Pieces are dropped only from a class that so many masks show, all but this share of them in one piece.
_WITNESSES, _EXCEPTIONS = 20, 0.02
# The most that such a class may be longer than it is thick.
_SLENDER = 15
# Patches this large are their own sample of a scan's statistics.
_INSTANCE_NORM_FROM = 500_000
# The values of a mask with a channel for each class, beyond which resampling it would take too long.
_MOST_SMOOTHED = 2e7
# A slice of up to so many pixels is predicted in one piece, which is quicker and no worse. Others take such windows.
_WHOLE_SLICE, _SLICE_WINDOW = 2**21, 1024
# A window's outer slices lack a neighbour, so it is several deep and the next overlaps it.
_SLAB = 8
_PASSES_TO_TEACH, _TAUGHT_UNTIL = 20, 0.85


def plan_recipe(cohort: Cohort, budget: Budget, encoder: ResNetLayout | None = None) -> Recipe:
    """The geometry and the network are chosen for one device. Further devices only change the length."""
    budget = _after_caching(cohort, budget, encoder)
    effort = divide(cohort, budget, encoder)
    geometry = choose_geometry(cohort, effort, budget)
    optimizer, rate = geometry.network.optimizer, {"learning_rate": geometry.network.rate}
    cases = len(cohort.extents)
    passes_in_step = geometry.batch * math.prod(geometry.patch) / geometry.voxels(cohort)
    # Small scans make cheap steps, but gain nothing from ever more of them.
    unlimited_steps = effort.work / max(geometry.step_work, effort.step)
    length = choose_length(
        budget, geometry.step_work, geometry.batch, passes_in_step * cases, cases, unlimited_steps, _EPOCHS
    )
    choices = (
        _classes(cohort),
        *_scribbles(cohort),
        choose_scaling(cohort),
        *choose_frame(cohort, _across_slices(cohort, geometry)),
        _spacing(cohort, geometry),
        *_cache(cohort, geometry, budget),
        _layout(cohort, geometry),
        _network(cohort, geometry),
        choose_precision(budget),
        choose_augmentation(cohort, geometry, length.steps * passes_in_step),
        choose_other_scanners(cohort, geometry, length.steps * passes_in_step, effort.work),
        choose_mirroring(cohort, geometry),
        *_teacher(cohort, length.steps * passes_in_step),
        _postprocessing(cohort),
        Choice("Length", length.reason(budget, optimizer), length.values | rate, length.summary(optimizer)),
        _validation(cohort, geometry, length.steps * geometry.step_work),
    )
    largest = max(map(math.prod, np.divide(cohort.extents, cohort.spacings)))
    smooths_labels = not (cohort.overlap or cohort.has_gaps) and cohort.outputs * largest <= _MOST_SMOOTHED
    return Recipe(choices, geometry.network, length.seconds, smooths_labels)


def _after_caching(cohort: Cohort, budget: Budget, encoder: ResNetLayout | None) -> Budget:
    """Take the filling of an empty cache from a time limit. A warm one must not give another plan."""
    if not budget.seconds:
        return budget
    caching = choose_geometry(cohort, divide(cohort, budget, encoder), budget).caching_seconds(cohort, budget.cores)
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
    return Choice("Classes", reason, {"num_classes": cohort.outputs, "near_class": _NEAR_CLASS}, listed)


def _scribbles(cohort: Cohort) -> Iterator[Choice]:
    if cohort.is_scribbled:
        reason = (
            "Most voxels are not drawn, so a further loss spreads each class to the edges in the image (gated CRF)."
        )
        yield Choice("Scribbles", reason, {"edge_weight": 7}, "gated CRF loss")


def _teacher(cohort: Cohort, repeats: float) -> Iterator[Choice]:
    """A teacher that has not learnt the masks yet passes its errors on. The masks also have the last word."""
    if cohort.unlabelled:
        cases = len(cohort.extents)
        passes = repeats * cases / (cases - cohort.unlabelled)
        early = round(max(_PASSES_TO_TEACH / passes, 0.15), 2), _TAUGHT_UNTIL
        first, last = (0.6, _TAUGHT_UNTIL) if cohort.is_scribbled else min(early, LATE_SPAN)
        reason = f"From {first:.0%} to {last:.0%} of the epochs, it labels the scans without a mask."
        yield Choice(
            "Teacher", reason, {"teacher_span": [first, last]}, f"from {first:.0%} to {last:.0%} of the epochs"
        )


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
        yield Choice(
            "Orientation", reason, {"orientation": "RAS", "thick_axis": across}, "RAS, in each scan's own slices"
        )
    elif cohort.is_oriented:
        yield Choice("Orientation", "Each scan is reoriented to RAS.", {"orientation": "RAS"}, "RAS")
    elif cohort.rank == 3 and cohort.has_spacing:
        reason = "The slices are oblique, at varying angles, so the axes stay as saved. Save new scans like these."
        yield Choice("Orientation", reason, {})
    if cohort.filled:
        reason = f"Scans are cropped to nonzero voxels. That keeps about {cohort.filled:.0%} of it, and every label."
        yield Choice("Cropping", reason, {"crop_margin": 4}, "to nonzero voxels")
    elif cohort.can_trim:
        reason = "A border of zeros is cut off, so that padding changes nothing."
        yield Choice("Cropping", reason, {"crop_margin": 0}, "to nonzero voxels")


def _spacing(cohort: Cohort, geometry: Geometry) -> Choice:
    unit = "mm" if cohort.has_spacing else "pixels"
    spacing = [float(f"{size:.3g}") for size in geometry.spacing]
    shown = times(spacing if geometry.neighbours else [spacing[axis] for axis in geometry.axes])
    if geometry.held_by == "scans":
        if not cohort.has_spacing and _shows_one_view(cohort):
            side = round(max(cohort.extent))
            reason = f"The pictures show the same view at {side} pixels, so one of another size is resized to that."
            return Choice("Spacing", reason, {"longest_side": side}, f"longest side {side} pixels")
        if not cohort.has_spacing:
            return Choice(
                "Spacing", "The images are not resampled, since downsampling gains nothing.", {}, "not resampled"
            )
        reason = f"{shown} mm, as fine as the typical scan."
    else:
        reason = f"{shown} {unit}, coarser than the typical {times(cohort.spacing)}, {_WHY_COARSER[geometry.held_by]}"
        if found := thicknesses(cohort):
            reason += f" The thinnest class is still {min(found) / min(spacing):.1f} voxels thick."
        reason += " Validation scores on that grid, and `bt evaluate` on each scan's own."
    if not cohort.has_spacing and _holds_scans(cohort, geometry):
        # Pixels have no size, so a picture with more of them most likely shows the same in more detail.
        side = round(max(cohort.extent) / min(spacing))
        return Choice("Spacing", reason, {"longest_side": side}, f"longest side {side} pixels")
    summary = f"{shown} {unit}" + f", coarser than the typical {times(cohort.spacing)}" * (geometry.held_by != "scans")
    if geometry.slice_axis is not None and not geometry.neighbours:
        spacing[geometry.slice_axis] = -1
        reason += " Slices are not resampled."
        summary += ", slices not resampled"
    values = {"spacing": spacing}
    if geometry.held_by == "scans" and any(is_blurred_by_resampling(cohort, axis) for axis in geometry.axes):
        reason += " A class is so thin that a scan within a quarter of that spacing is not resampled either."
        for id, factor in (("finest_kept", 1 / _KEPT), ("coarsest_kept", _KEPT)):
            values[id] = [float(f"{abs(size) * factor:.3g}") for size in spacing]
        summary = f"as in each scan, if near {shown} {unit}"
    return Choice("Spacing", reason, values, summary)


def _shows_one_view(cohort: Cohort) -> bool:
    sides = list(map(max, cohort.extents))
    return cohort.rank == 2 and max(sides) < 1.1 * min(sides) and cohort.shows_organs


def _holds_scans(cohort: Cohort, geometry: Geometry) -> bool:
    return bool((np.multiply(geometry.patch, geometry.spacing) >= 0.8 * np.array(cohort.extent)).all())


def _layout(cohort: Cohort, geometry: Geometry) -> Choice:
    values: dict[str, Any] = {"patch_size": list(geometry.patch), "batch_size": geometry.batch}
    limit = "fits the memory" if geometry.is_held_by_memory else "leaves time for enough steps"
    held = min(1, context_held(cohort, geometry.patch, geometry.spacing, geometry.axes))
    summary = f"{geometry.batch} of {times(geometry.patch[axis] for axis in geometry.axes)} in a step"
    reason = f"{summary}, which {limit}. One spans {held:.0%} of the structures with their surroundings."
    if geometry.slice_axis is not None:
        values |= {"slice_axis": geometry.slice_axis, "neighbours": geometry.neighbours}
        ratio = geometry.spacing[geometry.slice_axis] / min(geometry.spacing)
        if geometry.neighbours and not isinstance(geometry.network, Network):
            reason += " Each is a slice with its two neighbours (2.5D), since the pretrained encoder takes no volumes."
        elif geometry.neighbours:
            reason += " Each is a slice with its two neighbours (2.5D): a 3D patch of that cost would show too little."
        elif is_blurred_by_resampling(cohort, geometry.slice_axis):
            reason += " Each is one slice (2D), since resampling slices of other thicknesses would blur a thin class."
        else:
            reason += f" Each is one slice (2D), since the next lies {ratio:.0f} voxels' widths away."
        reason += " Scores and predictions are of whole volumes."
    return Choice("Patches", reason, values, summary)


def _network(cohort: Cohort, geometry: Geometry) -> Choice:
    network, rank = geometry.network, "2.5" if geometry.neighbours else len(geometry.axes)
    if not isinstance(network, Network):
        reason = f"A {network.name}, whose encoder is laid out as the network of --weights."
        scale = IMAGENET if all(map(window_of, cohort.channels)) else {}
        return Choice("Network", reason, network.values | scale, f"{rank}D {network.name}")
    is_large = geometry.batch < 4 and math.prod(geometry.patch) >= _INSTANCE_NORM_FROM
    reason = f"A {network.name}, as deep as the patch allows and as wide as the time."
    if any(1 in kernel for kernel in network.kernels):
        reason += " Its first levels use in-plane kernels."
    if is_large:
        reason += " Instance norm, since a batch has few patches."
    values = network.values | {"norm": "instance" if is_large else "batch"}
    summary = f"{rank}D U-Net, {network.widths[0]} to {network.widths[-1]} channels"
    if cohort.channels[0].kind == "colour" and geometry.held_by == "context":
        hint = "--weights hf:timm/resnet18.a1_in1k may do better"
        reason, summary = f"{reason} On large structures in colour pictures, {hint}.", f"{summary}; {hint}"
    return Choice("Network", reason, values, summary)


def _postprocessing(cohort: Cohort) -> Choice:
    seen = enumerate(zip(cohort.names, cohort.sightings, strict=False), 1)
    single = {
        number: name
        for number, (name, cases) in seen
        if is_organ(name, cases) and _is_one_solid_piece(list(cases.values()), cohort)
    }
    if cohort.overlap:
        return Choice("Postprocessing", "None, since each region is thresholded separately.", {}, "none")
    if not single:
        reason = f"None: no class is an organ in one piece in {_WITNESSES} or more masks."
        return Choice("Postprocessing", reason, {}, "none")
    names = first_few(list(single.values()))
    reason = f"What is small beside the largest connected component of {names} is dropped: the masks show one organ."
    return Choice("Postprocessing", reason, {"single_piece_classes": list(single)}, "small components are dropped")


def _is_one_solid_piece(cases: list[ClassExtent], cohort: Cohort) -> bool:
    """A prediction of something long and thin, such as a tree of vessels, breaks into pieces that are all right.

    Scribbles show only how far a structure reaches. With few masks among many scans, those few have to do.
    """
    if cohort.is_scribbled:
        return median(one.length for one in cases) < max(cohort.extent) / 2
    is_seen = len(cases) >= _WITNESSES or cohort.unlabelled
    if not is_seen or sum(not one.is_one_piece for one in cases) > _EXCEPTIONS * len(cases):
        return False
    return median(one.length / one.thickness for one in cases) <= _SLENDER


def _validation(cohort: Cohort, geometry: Geometry, work: float) -> Choice:
    """At least two, since a time limit must know how long the last will take."""
    share = geometry.validation_work(cohort) / work
    count = min(max(math.floor(_VALIDATION_SHARE / share), _VALIDATIONS[0]), _VALIDATIONS[1])
    values: dict[str, Any] = {"val_interval": f"$max(1, round(@train#trainer#max_epochs / {count - 0.4:g}))"}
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
    reason = f"About {count} times, since each should take {max(share, 0.001):.1%} of the time."
    return Choice("Validation", reason, values, f"about {count} times")
