"""Choose for each class the size below which a predicted object is more often false than true."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from bundle_trainer.scores.masks import MaskTable
from bundle_trainer.scores.objects import Matching
from bundle_trainer.scores.table import patient_numbers

# In the mean F1 of patients that had no part in the choice.
_LEAST_GAIN = 0.01
# What postprocessing may cost of a class's mean Dice, over the cases that have the class.
MOST_DICE_LOST = 0.005


def choose_least_sizes(table: MaskTable) -> dict[str, float]:
    """A class gets one only if, patient by patient, the size that is best for all others also raises the own F1."""
    patients = dict(zip((row["case"] for row in table.rows), patient_numbers(table.rows).tolist(), strict=True))
    chosen = {name: _least_size(cases, patients) for name, cases in table.matchings.items()}
    return {name: size for name, size in chosen.items() if size}


def _least_size(cases: Mapping[str, Matching], patients: Mapping[str, int]) -> float:
    own = np.array([patients[name] for name in cases])
    found = [size for case in cases.values() for size in case.sizes[case.ious > 0].tolist()]
    if not found or len(set(own)) < 2:
        return 0
    levels = [0, *_round_sizes(min(case.sizes.min(initial=math.inf) for case in cases.values()), max(found))]
    scores = np.array([[_f1(case, level) for level in levels] for case in cases.values()])
    has_class = np.array([len(case.true_sizes) > 0 for case in cases.values()])
    dice = np.array([[_dice(case, level) for level in levels] for case in cases.values()])

    def best(among: np.ndarray) -> int:
        lost = (dice[:, :1] - dice)[among & has_class].sum(0) / max(1, (among & has_class).sum())
        return int(np.where(lost < MOST_DICE_LOST, scores[among].sum(0), -1).argmax())

    unseen = [scores[at, best(own != patient)] for at, patient in enumerate(own)]
    return levels[best(np.ones(len(own), bool))] if np.mean(unseen) > scores[:, 0].mean() + _LEAST_GAIN else 0


def _round_sizes(least: float, most: float) -> Sequence[float]:
    powers = range(math.floor(math.log10(least)), math.ceil(math.log10(most)) + 1)
    return [size for power in powers for step in (1, 2, 5) if least < (size := float(f"{step}e{power}")) <= most]


def _dice(case: Matching, least: float) -> float:
    kept = case.sizes >= least
    both = case.sizes_within[kept].sum()
    return float(both and 2 * both / (case.sizes[kept].sum() + case.true_sizes.sum()))


def _f1(case: Matching, least: float) -> float:
    """A case that has no object, and is left with none, counts as right."""
    kept = case.sizes >= least
    either = int(kept.sum()) + len(case.true_sizes)
    return 2 * np.count_nonzero(case.ious[kept]) / either if either else 1
