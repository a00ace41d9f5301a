"""Compare the files that an export wrote with what `bt predict` gives for the same cases."""

import csv
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np

from bundle_trainer.data.formats.scans import read_image
from bundle_trainer.data.grid import Scan, mismatch
from bundle_trainer.data.labels import LabelSchema
from bundle_trainer.data.names import scan_suffix
from bundle_trainer.tasks.values import Prediction
from bundle_trainer.wording import first_few

# Rounding may decide a voxel whose classes all but tie. Of each label value, this share and this many may differ.
_VOXEL_SHARE, _VOXEL_COUNT = 0.02, 2
# A mask with less foreground could be shifted or mirrored and still pass.
_LEAST_FOREGROUND = 20
# Probabilities that are nearer than this count as a tie.
_TIE = 1e-4
# What rounding may change of a number, as a share of its range over the cases. A GPU computes in fewer bits.
_SPREAD_SHARE = 0.01
Predictions = Mapping[str, Prediction]


@dataclass(frozen=True)
class Agreement:
    """`share` is the part that agrees: of the voxels that either mask marks, or of the cases."""

    share: float
    difference: str | None = None


class Comparison(Protocol):
    """`cases` is how many it needs, and `unit` what it counts."""

    cases: int
    unit: str

    def can_fail(self, expected: Predictions) -> bool:
        """Tell whether the predictions vary enough that a wrong export could hardly match them."""

    def __call__(self, expected: Predictions, results: Path) -> Agreement: ...


class MaskComparison:
    cases, unit = 1, "the voxels that either marks"

    def can_fail(self, expected: Predictions) -> bool:
        counts = np.unique(self._mask(expected).array, return_counts=True)[1]
        return bool(counts.sum() - counts.max() >= _LEAST_FOREGROUND)

    def __call__(self, expected: Predictions, results: Path) -> Agreement:
        # A config may save more than the mask, such as the probabilities, and the folder may hold other cases.
        files = [file for file in sorted(results.rglob("*")) if file.is_file() and scan_suffix(file)]
        files = [file for file in files if file.name.startswith(tuple(expected))] or files
        agreements = [self._compare(read_image(file), self._mask(expected)) for file in files]
        nothing = Agreement(0, "it writes no mask")
        return max(agreements, key=lambda each: (each.difference is None, each.share), default=nothing)

    def _mask(self, expected: Predictions) -> Scan:
        (prediction,) = expected.values()
        assert prediction.mask
        return prediction.mask

    def _compare(self, written: Scan, expected: Scan) -> Agreement:
        if written.array.squeeze().shape == expected.array.squeeze().shape:
            written = Scan(written.array.reshape(expected.array.shape), written.affine)
        if len(written.array) > 1:
            return Agreement(0, f"its mask has {len(written.array)} channels, and not one of label values")
        if difference := mismatch(written, expected, "its mask", "that of `bt predict`"):
            return Agreement(0, difference)
        if written.affine is None and expected.affine is not None:
            return Agreement(0, "its mask is saved in a format that loses the image's position")
        ours, theirs = expected.array, written.array
        differing = ours != theirs
        share = 1 - int(differing.sum()) / max(int(((ours != 0) | (theirs != 0)).sum()), 1)
        confused = np.stack([ours[differing], theirs[differing]])
        sizes = dict(zip(*np.unique(ours, return_counts=True), strict=True))
        mistakes = zip(*np.unique(confused, return_counts=True), strict=True)
        if all(count <= _VOXEL_SHARE * sizes.get(value, 0) + _VOXEL_COUNT for value, count in mistakes):
            return Agreement(share)
        pairs, counts = np.unique(confused, axis=1, return_counts=True)
        wanted, found = pairs[:, counts.argmax()]
        return Agreement(
            share,
            f"its mask differs in {differing.sum():,} of {differing.size:,} voxels. "
            f"Most often it has {found:g} where `bt predict` has {wanted:g}",
        )


def _compare_rows(
    expected: Predictions, results: Path, what: str, difference: Callable[[list[float], Prediction], str | None]
) -> Agreement:
    rows = [row for file in results.rglob("*.csv") for row in csv.reader(file.read_text("utf-8").splitlines())]
    differences: list[str] = []
    for name, prediction in expected.items():
        row = next((row for row in rows if row and Path(row[0]).name.startswith(name)), None)
        if row is None:
            return Agreement(0, "it writes no table with a row for each image")
        differences += filter(None, [difference([float(number) for number in row[1:]], prediction)])
    told = f"its {what} differ in {len(differences)} of {len(expected)} cases: it has {first_few(differences, 3)}"
    return Agreement(1 - len(differences) / len(expected), told if differences else None)


def _spelled(numbers: Sequence[float]) -> str:
    return " ".join(f"{number:g}" for number in numbers)


class NumberComparison:
    """Probabilities or measurements, which must agree to a small part of how much they vary between the cases."""

    cases, unit = 8, "the cases"

    def can_fail(self, expected: Predictions) -> bool:
        values = self._table(expected)
        return bool((np.ptp(values, axis=0) > 10 * self._tolerance(values)).any())

    def __call__(self, expected: Predictions, results: Path) -> Agreement:
        tolerance = self._tolerance(self._table(expected))

        def difference(written: list[float], prediction: Prediction) -> str | None:
            ours = prediction.measured or prediction.probabilities or []
            agrees = len(written) == len(ours) and (np.abs(np.subtract(written, ours)) <= tolerance).all()
            return None if agrees else f"{_spelled(written)} for {_spelled(ours)}"

        return _compare_rows(expected, results, "numbers", difference)

    def _table(self, expected: Predictions) -> np.ndarray:
        return np.array([each.measured or each.probabilities for each in expected.values()])

    def _tolerance(self, values: np.ndarray) -> np.ndarray:
        return np.asarray(_SPREAD_SHARE * np.ptp(values, axis=0) + _TIE * np.abs(values).max(0))


class ClassComparison:
    cases, unit = 8, "the cases"

    def __init__(self, labels: LabelSchema, threshold: float) -> None:
        self._names, self._overlap, self._threshold = labels.names, labels.overlap, threshold
        # What stands for each class in the table: a yes or no where they overlap, and else the user's label value.
        self._written = [at if labels.overlap else labels.restored[value] for at, value in enumerate(labels.values)]

    def can_fail(self, expected: Predictions) -> bool:
        if self._overlap:
            return len({each.affirmed for each in expected.values()}) > 1
        choices = [self._likeliest(prediction) for prediction in expected.values()]
        return len({choice[0] for choice in choices if len(choice) == 1}) > 1

    def __call__(self, expected: Predictions, results: Path) -> Agreement:
        return _compare_rows(expected, results, "classes", self._difference)

    def _difference(self, written: list[float], prediction: Prediction) -> str | None:
        wanted = self._likeliest(prediction)[0]
        told = f"{_spelled(written)} for class {self._written[wanted]} ({self._names[wanted]})"
        return None if self._matches(written, prediction) else told

    def _likeliest(self, prediction: Prediction) -> list[int]:
        chances = prediction.probabilities or []
        tied = (number for number, chance in enumerate(chances) if abs(chance - chances[prediction.chosen]) <= _TIE)
        return list(dict.fromkeys([prediction.chosen, *tied]))

    def _matches(self, written: list[float], prediction: Prediction) -> bool:
        """A config may write the class's value, a yes or no for each class, or a score for each."""
        chances, likeliest = prediction.probabilities or [], self._likeliest(prediction)
        if len(written) == 1:
            return round(written[0]) in [self._written[each] for each in likeliest]
        if len(written) != len(chances):
            return False
        if self._overlap and set(written) <= {0, 1}:
            return all(
                said == (output in prediction.affirmed) or abs(chances[output] - self._threshold) < _TIE
                for output, said in enumerate(written)
            )
        return int(np.argmax(written)) in likeliest
