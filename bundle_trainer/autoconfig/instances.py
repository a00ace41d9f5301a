"""Plan for masks that number their objects: as for a segmentation of cores and rims, of which one is typical."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from bundle_trainer.autoconfig.cohort import ClassExtent, Cohort
from bundle_trainer.autoconfig.recipe import Choice, Recipe
from bundle_trainer.autoconfig.writing import write_bundle
from bundle_trainer.data.labels import LabelSchema
from bundle_trainer.tasks.instances import OUTPUTS, Instances

# An object is about this many times as wide as the mean of the lines through it.
_WIDTH = 1.5
_PERCENTILES = [1, 99.8]
# By the rank: what a PNG can number, and what NIfTI can.
_MOST_OBJECTS = {2: 2**16 - 1, 3: 2**31 - 1}
_RIM, _CORE_FROM = 0.4, 0.5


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


def write_instance_bundle(folder: Path, recipe: Recipe, cohort: Cohort, channels: Sequence[str]) -> Recipe:
    """`recipe` is the one for `of_typical_object`. Return it as it was written."""
    recipe = replace(recipe, choices=tuple(_choices(recipe, cohort)), smooths_labels=False)
    outputs = LabelSchema("masks", OUTPUTS, tuple(range(len(OUTPUTS))), numbered=True)
    write_bundle(folder, recipe, cohort, outputs, channels, Instances(), _MOST_OBJECTS[cohort.rank])
    return recipe


def _choices(recipe: Recipe, cohort: Cohort) -> Iterator[Choice]:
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
            values = {"in_channels": len(cohort.channels), "percentiles": _PERCENTILES}
            yield Choice(choice.topic, reason, values, summary)
        elif choice.topic == "Postprocessing":
            reason = "Each connected core is an object, and the rest of the foreground joins the nearest core."
            yield Choice(choice.topic, reason, {"core_from": _CORE_FROM, "least_voxels": 8}, "objects grow from cores")
        else:
            yield choice
