"""Notice true measurements that are in other units than the model's."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from bundle_trainer.data.case import ColumnProfile
from bundle_trainer.errors import InputError
from bundle_trainer.events import emit

# Pounds and kilograms, or inches and centimetres, lie further apart.
_LEAST_FACTOR = 2
_LEAST_EXPLAINED = 0.3


def check_units(rows: Sequence[Mapping[str, Any]], trained: Mapping[str, ColumnProfile], force: bool) -> None:
    """Values outside those of training may be of other patients. If one factor makes them fit, they hardly are."""
    for name, column in trained.items():
        truth, predicted = (np.array([row[key][name] for row in rows], float) for key in ("truth", "predicted"))
        if column.least <= np.median(truth) <= column.most:
            continue
        found = (
            f"The true {name} lies between {truth.min():.4g} and {truth.max():.4g}, "
            f"but lay between {column.least:.4g} and {column.most:.4g} in training."
        )
        factor = truth @ predicted / (truth @ truth) if truth.any() else 0
        error = np.mean((predicted - factor * truth) ** 2)
        fits = len(rows) > 2 and error < (1 - _LEAST_EXPLAINED) * np.var(factor * truth)
        if fits and factor > 0 and max(factor, 1 / factor) >= _LEAST_FACTOR and not force:
            raise InputError(
                f"{found} The predictions are about {factor:.2g} times the true values. Give those in the units of "
                "training. To score regardless, pass --force."
            )
        emit("warning", f"{found} Check that the units are the same.")
