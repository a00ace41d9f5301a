"""Divide a budget between the width of the network, the size of a step and the number of steps.

Budgets are counted in units of about ten minutes on two cores. The rules join two points: what was measured to be
good at one unit, and nnU-Net's default training, which is some ten thousand.
"""

import math
from dataclasses import dataclass

from bundle_trainer.recipes.auto.cohort import Cohort
from bundle_trainer.recipes.auto.recipe import Budget

UNIT = 3.3e13
_STEP_OF_UNIT = 5.9e9
# The share of a time limit that is left for the network's steps after starting, loading, updating and validating.
STEPPING = 0.75
# The least units for each set of widths, and for two convolutions on the way up.
_WIDTHS = {
    0: (16, 32, 48, 96, 128, 160),
    3: (16, 32, 64, 128, 192, 256),
    9: (32, 64, 96, 160, 256, 320),
    81: (32, 64, 128, 256, 320, 320),
}
_SYMMETRIC_FROM = 81
# Without a time limit: the units for each voxel of the cohort, and the least and most units.
_UNLIMITED = {"cpu": (7e-8, 0.3, 6), "mps": (2e-7, 1, 30), "cuda": (1.5e-6, 9, 2000)}


@dataclass(frozen=True)
class Effort:
    """`work` is that of the whole training on all devices, and `step` that of one step on one.

    `detail` is how many voxels should lie across a typical structure.
    """

    work: float
    step: float
    widths: tuple[int, ...]
    convolutions_up: int
    detail: float


def divide(cohort: Cohort, budget: Budget) -> Effort:
    if budget.seconds:
        work = STEPPING * budget.seconds * budget.pace * budget.devices
    else:
        voxels = sum(math.prod(extent) for extent in cohort.extents) / math.prod(cohort.spacing)
        for_each, least, most = _UNLIMITED[budget.device]
        work = UNIT * min(max(for_each * voxels, least), most)
    # In powers of three, so that a pace that is measured a little otherwise seldom gives another network.
    units = 3.0 ** max(-2, round(math.log(work / UNIT, 3)))
    return Effort(
        work=work,
        step=_STEP_OF_UNIT * units**0.6 / budget.devices,
        widths=_WIDTHS[max(least for least in _WIDTHS if least <= units)],
        convolutions_up=2 if units >= _SYMMETRIC_FROM else 1,
        detail=8 * units**0.15,
    )
