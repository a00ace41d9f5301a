"""Evaluate a run of the zoo sweep, predict with it and export it, and compare each result with the one before."""

import csv
import json
from pathlib import Path
from typing import Any

import numpy as np
from zoo_recipes import OWN_CONFIGS

from bundle_trainer import api
from bundle_trainer.data.formats.scans import read_image
from bundle_trainer.errors import BtError
from bundle_trainer.events import Event
from bundle_trainer.model import stored_model
from bundle_trainer.runs import Run
from bundle_trainer.tasks.values import AGREEMENT

COLUMNS = ("Proof", "Evaluate", "Predict", "Export")
FAILED = "failed"


class Disagreement(Exception):
    """Two paths that must agree do not."""


def use(run: Run) -> dict[str, Any]:
    """Return a cell for each of `COLUMNS`, and all that was said on the way."""
    uses = _Uses(run)
    steps = {"Export": uses.export}
    if uses.model.task.known:
        steps = {"Proof": uses.proof, "Evaluate": uses.evaluate, "Predict": uses.predict} | steps
    elif uses.model.name in OWN_CONFIGS:
        steps = {"Evaluate": uses.own_evaluator, "Predict": uses.own_inference} | steps
    cells = dict.fromkeys(COLUMNS, "")
    for column, step in steps.items():
        try:
            cells[column] = step()
        except (BtError, Disagreement) as error:
            cells[column] = FAILED
            uses.said.append(f"{column} failed: {error}")
    return {"cells": cells, "said": uses.said}


class _Uses:
    def __init__(self, run: Run) -> None:
        self.run, self.model = run, stored_model(run)
        self.said: list[str] = []
        self._events: list[Event] = []
        self._row: dict[str, Any] = {}
        self._case = run.split.val[0] if run.split.val else run.split.train[0]

    def proof(self) -> str:
        proof = self.model.proof
        if not proof or proof.faults:
            raise Disagreement(" ".join(proof.faults) if proof else "The model has no proof.")
        return "agrees"

    def evaluate(self) -> str:
        """Return the run's best value and evaluate's. The bundle's own validation must repeat the first."""
        best = self.run.record.best
        data = {} if best else {"data": self.run.record.settings.data}
        scores = api.evaluate(self.run, on_event=self._hear, **data).scores
        self.said += filter(None, dict.fromkeys([scores.get("versus_training"), *scores["notes"]]))
        self._row = next(row for row in scores["cases"] if row["case"] == self._case.name)
        value = scores["mean"][self.model.task.main_metric]
        if not best:
            return f"{value:.4f}"
        repeated = scores["bundle_metrics"].get(best.metric)
        if repeated is not None and abs(repeated - best.value) > AGREEMENT and self._validates_at_random(scores):
            return f"{best.value:.4f} (random) / {value:.4f}"
        if repeated is None or abs(repeated - best.value) > AGREEMENT:
            raise Disagreement(f"The best {best.metric} was {best.value}, and is now {repeated}.")
        return f"{best.value:.4f} / {value:.4f}"

    def predict(self) -> str:
        """Score the written file with no help from `bt evaluate`, and compare."""
        listing = self.run.folder.with_name("new.json")
        listing.write_text(json.dumps([{key: self._case.fields[key] for key in self.model.inference.fields}]))
        written = api.predict(self.run, listing, out=listing.with_name("predictions"), on_event=self._hear)
        if written.failed or not self._row:
            raise Disagreement(str(written.failed or "There is no score to compare with."))
        result = api.load(self.run).predict({key: self._case.fields[key] for key in self.model.inference.fields})
        if self.model.labels.are_masks:
            mask, file = result.mask, read_image(written.files[0]).array[0]
            if not np.array_equal(mask.T if written.files[0].suffix == ".png" else mask, file):
                raise Disagreement("`load` gives another mask than `bt predict` has written.")
            return self._compare_mask(written.files[0])
        with written.files[0].open(newline="") as file:
            predicted = next(csv.DictReader(file))["predicted"]
        if predicted != "; ".join(result.classes):
            raise Disagreement(f"It predicts {predicted}, where `load` gives {result.classes}.")
        if predicted != self._row["predicted"]:
            raise Disagreement(f"It predicts {predicted}, where evaluate had {self._row['predicted']}.")
        return "agrees"

    def own_evaluator(self) -> str:
        """Return the run's best value and what the bundle's evaluator now gives. It may validate at random."""
        if not (best := self.run.record.best):
            return "no evaluator"
        scores = api.evaluate(self.run, on_event=self._hear).scores
        return f"{best.value:.4f} / {scores['mean'][best.metric]:.4f}"

    def own_inference(self) -> str:
        """Return the kinds of files that the config writes. `bt` drops them unless it has used the run's weights."""
        kind = OWN_CONFIGS[self.model.name]
        images = [kind(self.run.folder.with_name("new"), 0)["image"]] if kind else []
        written = api.predict(self.run, images, out=self.run.folder.with_name("predictions"), on_event=self._hear)
        return f"writes {', '.join(sorted({file.suffix for file in written.files}))}"

    def export(self) -> str:
        """Return how far stock MONAI agrees with `bt predict`. An export that proves wrong raises an error."""
        api.export(self.run, self.run.folder.with_name("export"), on_event=self._hear)
        trial = next(event.values["trial"] for event in self._events if "trial" in event.values)
        return f"{trial['agreement']:.2%}" if trial["outcome"] == "agrees" else str(trial["outcome"])

    def _validates_at_random(self, scores: dict[str, Any]) -> bool:
        return bool(api.evaluate(self.run).scores["bundle_metrics"] != scores["bundle_metrics"])

    def _compare_mask(self, file: Path) -> str:
        mask, truth = (read_image(path).array for path in (file, self._case.fields["label"]))
        written = [self.model.labels.restored[value] for value in self.model.values]
        if mask.shape != truth.shape or not set(np.unique(mask)) <= {0, *written}:
            raise Disagreement(f"The mask is {mask.shape} and holds {np.unique(mask)}.")
        if self.model.task.overlap:  # One mask cannot show regions that fail to nest, as an untrained network's do.
            return "written"
        for output, (name, value) in enumerate(zip(self.model.classes[1:], written[1:], strict=True), 1):
            # The bundle may merge several label values into one class.
            true = np.isin(truth, [value, *(own for own, row in self.model.labels.table.items() if row == (output,))])
            sizes = np.count_nonzero(mask == value) + np.count_nonzero(true)
            dice = 2 * np.count_nonzero((mask == value) & true) / max(sizes, 1)
            if abs(dice - (self._row["dice"][name] or 0)) > AGREEMENT:
                raise Disagreement(f"The Dice of {name} is {dice}, where evaluate had {self._row['dice'][name]}.")
        return "agrees"

    def _hear(self, event: Event) -> None:
        self._events.append(event)
        if event.kind in ("warning", "notice"):
            self.said.append(event.text)
