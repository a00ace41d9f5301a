"""Plan for masks that number their objects: as for a segmentation of cores and rims, of which one is typical."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from bundle_trainer.autoconfig.cohort import ClassExtent, Cohort
from bundle_trainer.autoconfig.recipe import Choice, Recipe
from bundle_trainer.autoconfig.writing import write_bundle
from bundle_trainer.data.checks.check import Check
from bundle_trainer.data.labels import LabelSchema
from bundle_trainer.data.numbered import ObjectFacts
from bundle_trainer.tasks.instances import OUTPUTS, Instances

# An object is about this many times as wide as the mean of the lines through it.
_WIDTH = 1.5
_PERCENTILES = [1, 99.8]
# By the rank: what a PNG can number, and what NIfTI can.
_MOST_OBJECTS = {2: 2**16 - 1, 3: 2**31 - 1}
_RIM, _CORE_FROM, _LEAST_CONFIDENCE = 0.4, 0.6, 0.75


def of_typical_object(cohort: Cohort) -> Cohort:
    """Objects have no usual place, and a patch need hold only one. The thinner ones decide the spacing."""
    thickness = float(np.quantile([one.thickness for one in cohort.sightings[0].values()] or [1], 0.25))
    width, middle = _WIDTH * thickness, (0.0,) * cohort.rank
    typical = ClassExtent(width**cohort.rank, middle, middle, thickness, is_one_piece=True, length=width)
    return replace(
        cohort,
        outputs=len(OUTPUTS),
        sightings=({"typical": typical},),
        labelled_extent=(width,) * cohort.rank,
        can_trim=False,
    )


def write_instance_bundle(
    folder: Path, recipe: Recipe, cohort: Cohort, channels: Sequence[str], check: Check
) -> Recipe:
    """`recipe` is the one for `of_typical_object`. Return it as it was written."""
    recipe = replace(
        recipe, choices=tuple(_choices(recipe, cohort, _least_voxels(recipe, cohort, check))), smooths_labels=False
    )
    outputs = LabelSchema("masks", OUTPUTS, tuple(range(len(OUTPUTS))), numbered=True)
    write_bundle(folder, recipe, cohort, outputs, channels, Instances(), _MOST_OBJECTS[cohort.rank])
    return recipe


def _least_voxels(recipe: Recipe, cohort: Cohort, check: Check) -> int:
    """Half of a size that nearly every training mask's smallest object has, on the network's grid."""
    values, rank = recipe.values, cohort.rank
    sizes = [
        check.objects[case.name].smallest * math.prod((check.images[case.name].spacing or ())[:rank])
        for case in check.split.train
        if case.name in check.images and check.objects.get(case.name, ObjectFacts()).smallest
    ]
    steps = zip(values.get("spacing", cohort.spacing), cohort.spacing, strict=True)
    voxel = math.prod(planned if planned > 0 else own for planned, own in steps)
    voxel *= (max(cohort.extent) / values.get("longest_side", max(cohort.extent))) ** rank
    return round(0.5 * float(np.quantile(sizes or [0], 0.1)) / voxel)


def _choices(recipe: Recipe, cohort: Cohort, least_voxels: int) -> Iterator[Choice]:
    for choice in recipe.choices:
        if choice.topic == "Classes":
            reason = (
                f"Each object is learnt as a rim, of {_RIM:.0%} of its depth, and a core, under Dice and "
                "cross-entropy. The cores of objects that touch lie apart."
            )
            yield Choice(choice.topic, reason, {**choice.values, "rim": _RIM}, "the core and the rim of each object")
        elif choice.topic == "Intensities" and all(each.kind in ("colour", "other") for each in cohort.channels):
            summary = f"percentiles {_PERCENTILES[0]} to {_PERCENTILES[1]} of each image"
            reason = f"Each channel is scaled by the {summary}, since staining and exposure vary."
            values: dict[str, Any] = {"in_channels": len(cohort.channels), "percentiles": _PERCENTILES}
            yield Choice(choice.topic, reason, values, summary)
        elif choice.topic == "Postprocessing":
            reason = (
                "Each connected core is an object, and the rest of the foreground joins the nearest core. "
                "Doubtful objects are dropped, and those that are smaller than nearly any in the training masks."
            )
            values = {"core_from": _CORE_FROM, "least_voxels": least_voxels, "least_confidence": _LEAST_CONFIDENCE}
            yield Choice(choice.topic, reason, values, f"objects of {least_voxels:,} voxels or more, grown from cores")
        else:
            yield choice
