"""Score cases with their predictions as they come, from a model or from files, and sum the scores up by class name."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from bundle_trainer.data.case import Case, Split
from bundle_trainer.data.formats.scans import read_image
from bundle_trainer.data.names import main_path
from bundle_trainer.data.undrawn import lists_drawn
from bundle_trainer.events import emit
from bundle_trainer.scores.rows import column_named, own_columns, require_one_value
from bundle_trainer.settings import Settings
from bundle_trainer.tasks.values import Scored, Scorer

ScoresAndPictures = tuple[dict[str, Any], list[dict[str, Any]]]


@dataclass(frozen=True)
class CaseSet:
    """The cases in `split.val`. Slices that have one of `patients`, by their image, are scored as that one's volume."""

    split: Split
    patients: Mapping[str, str]

    @property
    def rows(self) -> int:
        return len({*self.patients.values()} or self.split.val)


class Evaluator:
    """`scorer` makes the task's scorer for a number of rows. `by` names a column whose subgroups are scored too."""

    def __init__(
        self, scorer: Callable[[int], Scorer], sets: Sequence[CaseSet], by: str | None, settings: Settings
    ) -> None:
        self._total = sum(cases.rows for cases in sets)
        self.scorer = scorer(self._total)
        self._cells = {name: row for each in sets for name, row in own_columns(each.split.val, each.patients).items()}
        for each in sets if by else ():
            require_one_value(str(by), each.split.val, each.patients)
        self._column = column_named(by, self._cells) if by else None
        self._patients = {image: patient for each in sets for image, patient in each.patients.items()}
        self._flags: dict[str, list[str]] = {}
        self._assumptions: list[str] = []
        if any(cases.patients for cases in sets):
            self._assumptions.append("Each case is a patient, whose slices are scored as one volume.")
        if settings.ignore_label is not None:
            self._assumptions.append(f"No score counts the label {settings.ignore_label}, which is ignored.")
        if "slices" in settings.undrawn:
            self._assumptions.append("No score counts the slices that are empty in the true mask, as undrawn.")
        if "classes" in settings.undrawn or any(lists_drawn(cases.split.val) for cases in sets):
            self._assumptions.append("A class is scored only in the cases in which it was drawn.")

    def expect(self, cases: CaseSet) -> Sequence[Case]:
        """Return a set's cases in the order in which to add them."""
        return self.scorer.expect(cases.split.val, cases.patients)

    def add(self, scored: Scored) -> None:
        self.scorer.add(scored)
        name = scored.case.name
        patient = self._patients.get(main_path(scored.case.fields) or name)
        for flag in scored.prediction.flags:
            self._flags.setdefault(patient or name, []).append(f"{name}: {flag}" if patient else flag)
        emit("progress", "Evaluating", done=len(self.scorer.table.rows), total=self._total)

    def result(self) -> ScoresAndPictures:
        table = self.scorer.table
        for row in table.rows:
            row |= {"columns": self._cells[row["case"]]} if self._cells.get(row["case"]) else {}
        scores = table.summary(intervals=True)
        if self._column:
            scores |= {"by": self._column, "subgroups": table.subgroups(self._column)}
        notes = [*self._assumptions, *dict.fromkeys(self.scorer.notes)]
        return scores | {"units": self.scorer.units, "flags": self._flags, "notes": notes}, table.gallery.draw()


def voxels_of(file: str) -> np.ndarray:
    return read_image(file).array
