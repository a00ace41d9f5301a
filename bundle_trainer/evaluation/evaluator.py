"""Score a model's predictions, and measure how they relate to the bundle's own validation."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from bundle_trainer import failures
from bundle_trainer.bundle.config import Config
from bundle_trainer.bundle.transforms import chain
from bundle_trainer.data.case import Case, Split
from bundle_trainer.data.formats.scans import read_grid, read_image
from bundle_trainer.errors import InputError
from bundle_trainer.evaluation.validation import can_validate, has_same_inferer, validate
from bundle_trainer.events import emit
from bundle_trainer.inference.predictor import Predictor
from bundle_trainer.model.ground_truth import GroundTruth
from bundle_trainer.runs.record import Best
from bundle_trainer.settings import Settings
from bundle_trainer.tasks.values import AGREEMENT, Scored, Scorer, Validated
from bundle_trainer.tensors import bare
from bundle_trainer.wording import plural


class _Unscorable(InputError):
    """A case that cannot be scored, whatever the bundle's own validation does."""


class Evaluating:
    """Adds one model's cases to a scorer. With `traces`, it also counts what `compare` needs."""

    def __init__(self, predictor: Predictor, scorer: Scorer, settings: Settings, total: int, traces: bool) -> None:
        if (truth := predictor.model.routes.truth[0]) != "label":
            raise InputError(
                f"The network was trained against `{truth}`, but `bt evaluate` scores against `label`. "
                "The run's own scores are in its report; for other cases, use bundle_trainer.Trainer's evaluate()."
            )
        self._predictor, self._scorer, self._settings = predictor, scorer, settings
        self._total, self._traces = total, traces
        self._done = self._other_inputs = self._other_outputs = 0
        self._same_inferer = can_validate(predictor.model) and has_same_inferer(predictor.model)

    def score(self, split: Split, patients: Mapping[str, str]) -> dict[str, Any]:
        """Score `split.val`, and return the bundle's own metrics and loss on it."""
        split = replace(split, val=tuple(self._scorer.expect(split.val, patients)))
        self._labels = GroundTruth(self._predictor.model, split, self._settings)
        if can_validate(self._predictor.model):
            try:
                return validate(self._predictor, split, self._settings, self._add)
            except _Unscorable:
                raise
            except Exception as error:
                reason = failures.cause(error)
                self._scorer.notes.append(f"The bundle's own validation gave no loss or metrics here. {reason}")
        for case in split.val[self._done :]:
            self._add(case, None)
        return {}

    def _add(self, case: Case, validated: Validated | None) -> None:
        try:
            loaded = self._predictor.pipeline.load(case.fields)
            prediction = self._predictor.decode(self._logits(loaded.image, validated), loaded)
            image, painted = read_grid(loaded.files[0]), self._predictor.model.labels.painted
            given, ignored = self._labels.given_and_ignored(case, image)
            label, traced = self._labels.converted(case, given), validated if self._traces else None
            voxels = partial(_voxels_of, loaded.files[0])
            self._scorer.add(Scored(case, loaded, image, voxels, prediction, label, traced, ignored, painted))
        except Exception as error:
            raise _Unscorable(f"Cannot score {case.name}: {failures.cause(error)}") from error
        self._done += 1
        emit("progress", "Evaluating", done=len(self._scorer.table.rows), total=self._total)

    def _logits(self, image: Any, validated: Validated | None) -> torch.Tensor:
        if validated is None:
            return self._predictor.logits(image[None])[0]
        same_input = torch.equal(bare(validated.image).cpu(), bare(image).cpu())
        if same_input and self._same_inferer:
            return validated.logits
        logits = self._predictor.logits(image[None])[0]
        if not same_input:
            self._other_inputs += 1
        elif not torch.allclose(logits, validated.logits.to(logits), atol=1e-4, rtol=1e-4):
            self._other_outputs += 1
        return logits

    def compare(self, best: Best, own: float | None, value: float | None, changed: Sequence[str]) -> str:
        """Say whether the score of a run's validation cases agrees with its best value. Each reason is measured.

        `own` is the bundle's value for them now, and `changed` describes the run's files that have changed.
        """
        name, claim = self._predictor.model.task.main_metric, f"the run's best {best.metric}, {best.value:.4f}"
        if _agree(value, best.value):
            return f"The {name} agrees with {claim}."
        if own is None:
            return f"The {name} is not comparable with {claim}: `bt` could not repeat the bundle's own validation."
        if not _agree(own, best.value):
            how = "With --mirror, the" if self._predictor.mirror else "The"
            files = f"Since training, {'; '.join(changed[:3])}." if changed else "None of the run's cases has changed."
            return f"{how} bundle's own validation now gives {own:.4f}, not {claim}. {files}"
        sentences, reached = [f"The bundle's own validation repeats {claim}."], own
        steps = self._scorer.trace(own)
        if not steps:
            return f"{sentences[0]} `bt` cannot tell how that measure relates to the {name}."
        for difference, after in (*steps, (self._last_difference(), value)):
            if after is not None and not _agree(after, reached):
                sentences.append(f"{difference}, it is {after:.4f}.")
                reached = after
        return " ".join(sentences)

    def _last_difference(self) -> str:
        inference = self._predictor.model.inference
        if self._other_inputs:
            without = f", without {' and '.join(inference.omitted)}" if inference.omitted else ""
            cases = plural(self._other_inputs, "case")
            return f"Prediction gives the network another input in {cases}{without}. With those"
        if self._other_outputs:
            return f"Prediction's inferer gives other outputs in {plural(self._other_outputs, 'case')}. With those"
        steps = chain(Config(inference.config), inference.parts.postprocessing)
        names = ", ".join(step.name for step in steps if not step.name.startswith("Save"))
        return f"The network gets and gives the same in prediction. After its postprocessing ({names})"


def _voxels_of(file: str) -> np.ndarray:
    return read_image(file).array


def _agree(one: float | None, other: float) -> bool:
    return one is not None and abs(one - other) < AGREEMENT
