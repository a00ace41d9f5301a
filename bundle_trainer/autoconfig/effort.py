"""Divide a budget between the width of the network, the size of a step and the number of steps.

Budgets are counted in units of about ten minutes on two cores. The rules join two points: what was measured to be
good at one unit, and nnU-Net's default training, which is some ten thousand.
"""

import math
from dataclasses import dataclass

from bundle_trainer.autoconfig.cohort import Cohort
from bundle_trainer.autoconfig.recipe import Budget
from bundle_trainer.autoconfig.resnets import ResNetLayout
from bundle_trainer.wording import duration

UNIT = 3.3e13
_STEP_OF_UNIT = 5.9e9
# The share of a time limit that is left for the steps after starting, loading and validating.
STEPPING = 0.75
# However little a step computes, loading it and launching its kernels takes about this long.
_LEAST_STEP_SECONDS = 0.02
# The least units for each set of widths, and for two convolutions on the way up.
_WIDTHS = {
    0: (16, 32, 48, 96, 128, 160),
    3: (16, 32, 64, 128, 192, 256),
    9: (32, 64, 96, 160, 256, 320),
    81: (32, 64, 128, 256, 320, 320),
}
_SYMMETRIC_FROM = 81
# A pretrained encoder needs fewer steps, and patches of some size, since it shrinks them 32 times.
_FINE_TUNING_STEP = 3
_PYRAMIDS = (8, 16, 48, 48, 48), (16, 32, 64, 128, 128)
# Without a time limit: the units for each voxel of the cohort, and the least and most units.
_UNLIMITED = {"cpu": (7e-8, 0.3, 6), "mps": (2e-7, 1, 30), "cuda": (1.5e-6, 9, 2000)}
# Training has levelled off once it has seen so many scans, and each case so often. docs/architecture.md says why.
_USEFUL_SCANS, _USEFUL_PASSES = 300_000, 1000
_STEPS_PER_EPOCH = (10, 250)


@dataclass(frozen=True)
class TrainingCost:
    """`work` is that of the whole training, and `step` that of one step. Both are for one device, however many train.

    `detail` is how many voxels should lie across a typical structure. With a pretrained `encoder`, the `widths` are
    those of its decoder.
    """

    work: float
    step: float
    widths: tuple[int, ...]
    convolutions_up: int
    detail: float
    encoder: ResNetLayout | None = None


def divide(cohort: Cohort, budget: Budget, encoder: ResNetLayout | None = None) -> TrainingCost:
    if budget.seconds:
        work = STEPPING * budget.seconds * budget.pace
    else:
        voxels = sum(math.prod(extent) for extent in cohort.extents) / math.prod(cohort.spacing)
        for_each, least, most = _UNLIMITED[budget.device]
        work = UNIT * min(max(for_each * voxels, least), most)
    # In powers of three, so that a pace that is measured a little otherwise seldom gives another network.
    units = 3.0 ** max(-2, round(math.log(work / UNIT, 3)))
    step, detail = _STEP_OF_UNIT * units**0.6, 8 * units**0.15
    if encoder:
        return TrainingCost(work, _FINE_TUNING_STEP * step, _PYRAMIDS[units >= _SYMMETRIC_FROM], 1, detail, encoder)
    return TrainingCost(
        work=work,
        step=step,
        widths=_WIDTHS[max(least for least in _WIDTHS if least <= units)],
        convolutions_up=2 if units >= _SYMMETRIC_FROM else 1,
        detail=detail,
    )


@dataclass(frozen=True)
class Length:
    """Steps are counted over all devices, which share an epoch's. Beyond `useful_samples`, no time limit is filled."""

    epochs: int
    steps_per_epoch: int
    useful_samples: int
    seconds: float
    stops_early: bool

    @property
    def steps(self) -> int:
        return self.epochs * self.steps_per_epoch

    @property
    def values(self) -> dict[str, int]:
        return {"epochs": self.epochs, "steps_per_epoch": self.steps_per_epoch, "useful_samples": self.useful_samples}

    def summary(self, optimizer: str) -> str:
        early = ", by when training should have levelled off" * self.stops_early
        return f"{self.steps:,} steps of {optimizer}, about {duration(math.ceil(self.seconds))}{early}"

    def reason(self, budget: Budget, optimizer: str) -> str:
        steps, time = f"{self.steps:,} steps of {optimizer}", duration(math.ceil(self.seconds))
        if not budget.seconds:
            told = f"{steps} suit this much data, and should take about {time}. --time-limit plans for another length."
        elif self.stops_early:
            told = (
                f"{steps} should take about {time}. The plan stops there, short of the time limit, since training on "
                "this much data has usually levelled off by then. --epochs trains for longer."
            )
        else:
            told = f"About {steps} fill {time} of training."
        return told + (f" Each update averages gradients over {budget.devices} devices." if budget.devices > 1 else "")


def choose_length(
    budget: Budget, step_work: float, batch: int, scans_in_step: float, cases: int, unlimited_steps: float, epochs: int
) -> Length:
    """`unlimited_steps` are those of one device without a time limit. `epochs` is about how many to divide them into.

    Each device adds its batch to an update. Where time does not set the length, n devices make 1/√n as many updates as
    one, so that they see more patches and also finish sooner.
    """
    step_seconds = max(step_work / budget.pace / STEPPING, _LEAST_STEP_SECONDS)
    useful = max(_USEFUL_SCANS, _USEFUL_PASSES * cases) / scans_in_step / math.sqrt(budget.devices)
    wanted = budget.seconds / step_seconds if budget.seconds else unlimited_steps / math.sqrt(budget.devices)
    updates, (least, most) = min(wanted, useful), _STEPS_PER_EPOCH
    in_epoch = round(min(max(updates / epochs, least), most))
    return Length(
        epochs=max(1, round(updates / in_epoch)),
        steps_per_epoch=in_epoch * budget.devices,
        useful_samples=max(1, round(useful / in_epoch)) * in_epoch * budget.devices * batch,
        seconds=updates * step_seconds,
        stops_early=useful < wanted,
    )
