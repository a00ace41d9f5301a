"""Run models over their cases, and sum up the scores."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch

from bundle_trainer import failures
from bundle_trainer.bundle import head
from bundle_trainer.bundle.config import Config
from bundle_trainer.bundle.transforms import chain
from bundle_trainer.data.case import Case, Split
from bundle_trainer.data.formats.scans import read_grid
from bundle_trainer.data.labels import LabelMap
from bundle_trainer.data.spacing import spacing_of
from bundle_trainer.data.stacking import patients_by_image
from bundle_trainer.devices import choose_device
from bundle_trainer.errors import InputError
from bundle_trainer.evaluation.evaluator import CaseSet, Evaluator, ScoresAndPictures, voxels_of
from bundle_trainer.evaluation.swaps import ClassOverlaps
from bundle_trainer.evaluation.units import check_units
from bundle_trainer.evaluation.validation import can_validate, has_same_inferer, validate
from bundle_trainer.events import emit
from bundle_trainer.inference.opening import with_kept_components
from bundle_trainer.inference.predictor import Extras, Predictor
from bundle_trainer.model import Model
from bundle_trainer.model.building import inside
from bundle_trainer.model.ground_truth import GroundTruth
from bundle_trainer.rewriting.metrics import case_dimensions
from bundle_trainer.runs import Run
from bundle_trainer.runs.postprocessing import Postprocessed
from bundle_trainer.runs.record import Best
from bundle_trainer.scores.dice import mean_of
from bundle_trainer.scores.masks import MaskTable
from bundle_trainer.scores.pairing import paired
from bundle_trainer.scores.table import Row
from bundle_trainer.settings import Settings
from bundle_trainer.tasks.segmentation.component_scores import ComponentScorer
from bundle_trainer.tasks.segmentation.kept_components import KeptComponents
from bundle_trainer.tasks.segmentation.least_sizes import MOST_DICE_LOST, choose_least_sizes
from bundle_trainer.tasks.values import AGREEMENT, Scored, Scorer, Validated
from bundle_trainer.tensors import bare
from bundle_trainer.wording import plural

# A score that lies this far from the run's best is explained unasked. For a value above 1, it is a share of that.
_LARGE_DIFFERENCE = 0.02
_GAINS = {"dice": "Dice", "object_f1": "object F1"}


class _Unscorable(InputError):
    """A case that cannot be scored, whatever the bundle's own validation does."""


class _ModelScoring:
    """Gives the evaluator one model's predictions. With `traces`, it also counts what `compare` needs."""

    def __init__(self, predictor: Predictor, evaluator: Evaluator, settings: Settings, traces: bool) -> None:
        if (truth := predictor.model.routes.truth[0]) != "label":
            raise InputError(
                f"The network was trained against `{truth}`, but `bt evaluate` scores against `label`. "
                "The run's own scores are in its report; for other cases, use bundle_trainer.Trainer's evaluate()."
            )
        self._predictor, self._evaluator, self._settings, self._traces = predictor, evaluator, settings, traces
        self.overlaps = ClassOverlaps()
        self._done = self._other_inputs = self._other_outputs = 0
        self._same_inferer = can_validate(predictor.model) and has_same_inferer(predictor.model)

    def score(self, cases: CaseSet) -> dict[str, Any]:
        """Score the cases, and return the bundle's own metrics and loss on them."""
        split = replace(cases.split, val=tuple(self._evaluator.expect(cases)))
        self._labels = GroundTruth(self._predictor.model, split, self._settings)
        if can_validate(self._predictor.model):
            try:
                return validate(self._predictor, split, self._settings, self._add)
            except _Unscorable:
                raise
            except Exception as error:
                reason = failures.cause(error)
                self._evaluator.scorer.notes.append(
                    f"The bundle's own validation gave no loss or metrics here. {reason}"
                )
        for case in split.val[self._done :]:
            self._add(case, None)
        return {}

    def _add(self, case: Case, validated: Validated | None) -> None:
        try:
            loaded = self._predictor.pipeline.load(case.fields)
            logits = self._logits(loaded.image, validated)
            prediction = self._predictor.decode(logits, loaded, Extras(chances=True))
            prediction = self._predictor.flagged(case, prediction, logits)
            image, painted = read_grid(loaded.files[0]), self._predictor.model.labels.painted
            given, ignored = self._labels.given_and_ignored(case, image)
            label, traced = self._labels.converted(case, given), validated if self._traces else None
            undrawn = self._labels.undrawn(case, given)
            has_classes = self._settings.data and not self._predictor.model.labels.numbered
            if has_classes and prediction.mask and prediction.mask.array.shape == np.shape(given):
                self._predictor.model.labels.label_map.apply(own := prediction.mask.array[:, ::2, ::2].astype(np.int32))
                self.overlaps.add(own, given[:, ::2, ::2])
            voxels = partial(voxels_of, loaded.files[0])
            self._evaluator.add(
                Scored(case, loaded, image, voxels, prediction, label, traced, ignored, painted, undrawn)
            )
        except Exception as error:
            raise _Unscorable(f"Cannot score {case.name}: {failures.cause(error)}") from error
        self._done += 1

    def _logits(self, image: Any, validated: Validated | None) -> torch.Tensor:
        if validated is None:
            return self._predictor.backend.logits(image[None])[0]
        same_input = torch.equal(bare(validated.image).cpu(), bare(image).cpu())
        if same_input and self._same_inferer:
            return validated.logits
        logits = self._predictor.backend.logits(image[None])[0]
        if not same_input:
            self._other_inputs += 1
        elif not torch.allclose(logits, validated.logits.to(logits), atol=1e-4, rtol=1e-4):
            self._other_outputs += 1
        return logits

    def compare(self, best: Best, own: float | None, means: Mapping[str, Any], changed: Sequence[str]) -> str:
        """Say whether the score of a run's validation cases agrees with its best value. Each reason is measured.

        `own` is the bundle's value for them now, and `changed` describes the run's files that have changed.
        """
        name = self._predictor.model.task.main_metric_in(means)
        value, claim = means[name], f"the run's best {best.metric}, {best.value:.4f}"
        if _agree(value, best.value):
            return f"The {name} agrees with {claim}."
        if own is None:
            return f"The {name} is not comparable with {claim}: `bt` could not repeat the bundle's own validation."
        if not _agree(own, best.value):
            backend = self._predictor.backend
            given = ["--mirror"] * backend.mirror + ["--speed max"] * backend.in_bfloat16
            how = f"With {' and '.join(given)}, the" if given else "The"
            files = f"Since training, {'; '.join(changed[:3])}." if changed else "None of the run's cases has changed."
            return f"{how} bundle's own validation now gives {own:.4f}, not {claim}. {files}"
        sentences, reached = [f"The bundle's own validation repeats {claim}."], own
        steps = self._evaluator.scorer.trace(own)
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


def _agree(one: float | None, other: float) -> bool:
    return one is not None and abs(one - other) < AGREEMENT


@dataclass(frozen=True)
class Scoring:
    """Each of the `jobs` is a model, or an ensemble, with its cases.

    With `stacks_all`, all slices that have a patient are scored by that. The result is compared with the best value of
    the run that is `compared`.
    """

    jobs: Sequence[tuple[Sequence[Model], CaseSet]]
    stacks_all: bool
    settings: Settings
    compared: Run | None
    mirror: bool
    tolerance: float
    by: str | None
    force: bool

    @property
    def model(self) -> Model:
        return self.jobs[0][0][0]

    def evaluator(self, scorer: Callable[[int], Scorer] | None = None) -> Evaluator:
        own = partial(self.model.task.scorer, self.model.classes, tolerance=self.tolerance)
        return Evaluator(scorer or own, [cases for _, cases in self.jobs], self.by, self.settings)

    def scores(self, evaluator: Evaluator) -> ScoresAndPictures:
        model, settings, compared = self.model, self.settings, self.compared
        device, best, own = choose_device(settings), compared and compared.record.best, []
        with inside(model):
            for members, cases in self.jobs:
                predictor = Predictor(members, device, self.mirror, settings.speed)
                scoring = _ModelScoring(predictor, evaluator, settings, bool(best))
                own.append((len(cases.split.val), scoring.score(cases)))
                if not self.force:
                    is_told = bool(cases.split.classes) or settings.label_map != model.label_map
                    _refuse_swapped(scoring.overlaps, model, LabelMap(settings.label_map), is_told)
        scores, examples = evaluator.result()
        if settings.data and model.labels.kind == "measurements" and model.profile:
            check_units(scores["cases"], dict(zip(model.classes, model.profile.columns, strict=False)), self.force)
        pooled = {name: _pooled(own, name) for name in own[0][1]}
        scores["mean"] |= {"loss": pooled.pop("loss")} if "loss" in pooled else {}
        versus, is_notable = None, False
        if compared and best:
            by_patient = _validates_by_patient(compared)
            validated = patients_of(model, compared.split) if by_patient else {}
            value = scores["mean"][model.task.main_metric_in(scores["mean"])]
            is_notable = value is None or abs(value - best.value) >= _LARGE_DIFFERENCE * max(1, abs(best.value))
            if cases.patients == validated and (self.stacks_all or settings.per_slice):
                changed = compared.changed_validation_files()
                versus = scoring.compare(best, pooled.get(best.metric), scores["mean"], changed)
                is_notable |= bool(changed) and not _agree(pooled.get(best.metric), best.value)
            elif cases.patients and not by_patient:
                versus = f"The run's best {best.metric} is a mean over slices, so it is not comparable."
        notes = [versus, *scores["notes"]] if versus and is_notable else scores["notes"]
        return scores | {"bundle_metrics": pooled, "versus_training": versus, "notes": notes}, examples


def _refuse_swapped(overlaps: ClassOverlaps, model: Model, mapped: LabelMap, is_told: bool) -> None:
    """A weak model may take one class for another, but hardly each of two, or for one that no true mask has.

    The last is left to the model where names or an option have `told` what the masks' values mean.
    """
    moved = {true: own for own, true in overlaps.swaps()}
    inverted = overlaps.inversion()
    if inverted and overlaps.true_voxels(inverted[1]) > overlaps.true_voxels(0):
        own, true = inverted
        found = f"The true masks' {true} fills most of them, and lies on the model's background."
        moved, remedy = {true: 0, 0: own}, "If it is their background, say so"
    elif len(moved) > 1 or (moved and not is_told and not overlaps.true_voxels(*moved.values())):
        true, own = next(iter(moved.items()))
        rest = "and others likewise" if len(moved) > 1 else f"and no true mask has {own}"
        found = f"The model's {model.labels.by_value.get(own, own)} lies on the true masks' {true}, {rest}."
        remedy = "If the data numbers its classes otherwise, say how"
        if len(moved) > 1:  # Where a class is learnt too poorly to show, it takes the value that is left.
            spare = sorted(set(moved.values()) - set(moved)), sorted(set(moved) - set(moved.values()))
            moved |= dict(zip(*spare, strict=False))
    else:
        return
    pairs = {old: moved.get(mapped(old), mapped(old)) for old in (*moved, *mapped.pairs)}
    raise InputError(f"{found} {remedy}, as in --label-map {LabelMap(pairs)}. To score regardless, pass --force.")


def choose_components(trained: Postprocessed, scoring: Scoring) -> ScoresAndPictures:
    """Store the best choice, and return the scores with it. A step stands only if the model scores better by it."""
    model = scoring.model
    if not model.labels.are_masks or model.labels.numbered:
        raise InputError(f"--choose-postprocessing is for masks of classes, but the task is {model.task}. Drop it.")
    evaluator = scoring.evaluator(
        partial(ComponentScorer, model.classes, model.labels.overlap, tolerance=scoring.tolerance)
    )
    scores, examples = scoring.scores(evaluator)
    assert isinstance(evaluator.scorer, ComponentScorer)
    chosen, table, notes = KeptComponents(), evaluator.scorer.table, []

    def confirm(components: KeptComponents, metric: str) -> None:
        nonlocal chosen, table, scores, examples
        emit("notice", f"Scoring again, with only {components}.")
        jobs = [([with_kept_components(each, components) for each in models], cases) for models, cases in scoring.jobs]
        cleaned = replace(scoring, jobs=jobs).scores(again := scoring.evaluator())
        sides = paired([scores["cases"], cleaned[0]["cases"]])
        before, after = (table.summary_of(rows, intervals=False)["mean"][metric] or 0 for rows in sides)
        lost = (_dice_where_true(sides[0], name) - _dice_where_true(sides[1], name) for name in table.outputs)
        if after > before and max(lost) < MOST_DICE_LOST:
            emptied = ", if a class that it rightly empties scores 1" * (sides[1] != cleaned[0]["cases"])
            assert isinstance(again.scorer.table, MaskTable)
            chosen, table, (scores, examples) = components, again.scorer.table, cleaned
            gain = f"{_GAINS[metric]} from {before:.4f} to {after:.4f}"
            notes.append(f"The chosen postprocessing raises the {gain}{emptied}.")

    if components := evaluator.scorer.best_components():
        confirm(components, "dice")
    # The step knows neither a patient's other slices nor a spacing that only a list has.
    is_as_scored = not any(
        cases.patients or any(spacing_of(case.fields) for case in cases.split.val) for _, cases in scoring.jobs
    )
    if is_as_scored and (sizes := choose_least_sizes(table)):
        unit = evaluator.scorer.units["volume"].replace("ml", "mm³")
        confirm(replace(chosen, least_sizes=sizes, unit=unit), "object_f1")
    trained.store_components(chosen)
    idle = (
        "No step is added: keeping the largest components raises no Dice, and dropping small ones no object F1, "
        "without a loss of Dice in the cases that have the class."
    )
    return scores | {"notes": [*scores["notes"], *(notes or [idle])]}, examples


def _dice_where_true(rows: Sequence[Row], name: str) -> float:
    return mean_of(row["dice"][name] for row in rows if row["true_volume"][name]) or 0


def _validates_by_patient(run: Run) -> bool:
    config = Config(run.read("config.json"))
    return any(config.kind(id) == "PatientDice" for id in config.components(str(run.record.ids.evaluator)))


def patients_of(model: Model, split: Split) -> dict[str, str]:
    shape = head.described(model.metadata, "inputs").get("spatial_shape")
    dimensions = case_dimensions(model.bundle, model.spec) if model.bundle else len(shape or ())
    return patients_by_image(split.val, dimensions) if model.labels.can_be_stacked else {}


def _pooled(results: Sequence[tuple[int, dict[str, Any]]], name: str) -> float | None:
    if not all(isinstance(metrics.get(name), int | float) for _, metrics in results):
        return None
    return float(sum(cases * metrics[name] for cases, metrics in results) / sum(cases for cases, _ in results))
