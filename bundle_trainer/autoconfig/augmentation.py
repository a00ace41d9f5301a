"""Plan how a segmentation's patches vary: in pose, as from other scanners, and by mirroring."""

import math
import re
from collections.abc import Iterator, Mapping
from itertools import combinations
from statistics import median

import numpy as np

from bundle_trainer.autoconfig.cohort import THICK, ClassExtent, Cohort
from bundle_trainer.autoconfig.effort import UNIT
from bundle_trainer.autoconfig.geometry import Geometry, is_thin
from bundle_trainer.autoconfig.recipe import Choice
from bundle_trainer.data.channels.clues import tokens
from bundle_trainer.wording import plural

# Two classes may be each other's mirror image if their volumes differ by less than this factor.
_ALIKE = 3
# A class keeps to a side if, in this share of the cases, it lies this far from the middle.
_MOSTLY, _ASIDE = 0.8, 0.08
_SIDE = re.compile(r"left|right|l|r|lt|rt")
# In a shorter training, a random contrast costs more than it gains. docs/other-scans.md has the figures.
_UNITS_FOR_GIN = 9


def choose_augmentation(cohort: Cohort, geometry: Geometry, repeats: float) -> Choice:
    """The more often each voxel comes round, and the fewer the cases, the more of the patches are warped."""
    axes = [axis for axis in geometry.axes if geometry.spacing[axis] < THICK * min(geometry.spacing)]
    if len(axes) < 2:
        axes = sorted(sorted(geometry.axes, key=lambda axis: geometry.spacing[axis])[:2])
    cases = len(cohort.extents) - cohort.unlabelled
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
        "fixed": [at for at, each in enumerate(cohort.channels) if each.kind in ("scores", "map")],
    }
    return Choice("Augmentation", reason, values, f"{warped:.0%} rotated and scaled, contrast varied")


def choose_other_scanners(cohort: Cohort, geometry: Geometry, repeats: float, work: float) -> Choice:
    """Each of these slows learning, so a short training gets less of them.

    An organ is known by its shape in any contrast, but a lesion by its contrast alone.
    """
    strength = min(max(math.log2(max(repeats, 1)) / 3, 0), 1)
    unitless = [at for at, each in enumerate(cohort.channels) if each.kind == "other" and cohort.rank == 3]
    by_shape, affords_gin = bool(unitless) and cohort.shows_organs, work >= _UNITS_FOR_GIN * UNIT
    is_free = cohort.rank == 3 and geometry.slice_axis is not None and not (cohort.is_oriented and cohort.is_placed)
    has_sides = any(_SIDE.fullmatch(token) for name in cohort.names for token in tokens(name))
    shares = {
        "coarsened": (0.15 * (cohort.rank == 3 and not is_thin(cohort)), "lose resolution"),
        "biased": (0.3 * bool(unitless), "get a bias field"),
        "dimmed": (0.3 * bool(unitless), "are dimmed"),
        "noised": (0.4 * bool(unitless), "get noise"),
        "relevelled": (0.25 * by_shape, "get another brightness for each class"),
        "spotted": (0.25 * by_shape, "get spots within a class, as of a scar or a cyst"),
        "recontrasted": (0.3 * (by_shape and affords_gin), "get a random contrast (GIN)"),
        "spun": (
            0.3 * (is_free and not has_sides),
            "are rotated by any angle, since the headers fix none",
        ),
    }
    values = {id: round(share * strength, 2) for id, (share, _) in shares.items()}
    told = [f"{values[id]:.0%} {what}" for id, (_, what) in shares.items() if values[id]]
    reason = f"Of the patches, {', '.join(told)}." if told else "No patch is changed to look like another scanner's."
    summary = f"{plural(len(told), 'kind')} of augmentation" if told else "not simulated"
    return Choice("Other scanners", reason, {**values, "unitless": unitless}, summary)


def choose_mirroring(cohort: Cohort, geometry: Geometry) -> Choice:
    """Bodies are about symmetric from left to right alone. Any other mirror image would be one more thing to learn."""
    wanted = [axis for axis in geometry.axes if axis == 0 or not cohort.is_oriented]
    objections = unmirrorable(cohort)
    axes = [axis for axis in wanted if axis not in objections]
    names = {axis: "from left to right" if cohort.is_oriented else f"along axis {axis}" for axis in wanted}
    reasons = [f"Not {names[axis]}: {objections[axis]}." for axis in wanted if axis in objections]
    if allowed := " and ".join(names[axis] for axis in axes):
        reasons.insert(0, f"{allowed.capitalize()}, where no class is unilateral or mirrors another.")
    reason = " ".join(reasons) or "None: the slices run from left to right."
    return Choice("Mirroring", reason, {"mirror_axes": axes}, allowed or "none")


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
