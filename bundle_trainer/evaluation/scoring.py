"""Run models over their cases, and sum up the scores."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from bundle_trainer.bundle import head
from bundle_trainer.bundle.config import Config
from bundle_trainer.data.case import Split
from bundle_trainer.data.groups import patients_by_image
from bundle_trainer.devices import choose_device
from bundle_trainer.errors import InputError
from bundle_trainer.events import emit
from bundle_trainer.inference.opening import with_largest_components
from bundle_trainer.model import Model
from bundle_trainer.rewriting.metrics import case_dimensions
from bundle_trainer.runs import Run
from bundle_trainer.runs.folds import CrossValidation
from bundle_trainer.scores.rows import column_named, own_columns
from bundle_trainer.settings import Settings
from bundle_trainer.tasks.segmentation.largest_components import KeepLargestComponents
from bundle_trainer.tasks.values import Scorer

if TYPE_CHECKING:
    from bundle_trainer.scores.table import ScoreTable


ScoresAndPictures = tuple[dict[str, Any], list[dict[str, Any]]]


@dataclass(frozen=True)
class Scoring:
    """Each of the `jobs` is a model, or an ensemble, with its cases.

    A job's slices are scored by `patients`, and could be by `grouped`. The result is held against the best value of
    the run that is `compared`.
    """

    jobs: Sequence[tuple[Sequence[Model], Split]]
    patients: list[dict[str, str]]
    grouped: list[dict[str, str]]
    settings: Settings
    compared: Run | None
    mirror: bool
    tolerance: float
    by: str | None

    @property
    def model(self) -> Model:
        return self.jobs[0][0][0]

    @property
    def total(self) -> int:
        return sum(
            len({*each.values()} or cases.val) for (_, cases), each in zip(self.jobs, self.patients, strict=True)
        )

    def scores(self, scorer: Scorer | None = None) -> ScoresAndPictures:
        """Return `bt`'s own scores and pictures, by the task's own scorer unless another is given."""
        from bundle_trainer.evaluation.evaluator import Evaluating
        from bundle_trainer.inference.predictor import Predictor
        from bundle_trainer.model.building import inside

        model, settings, compared, total = self.model, self.settings, self.compared, self.total
        device, best = choose_device(settings), compared and compared.record.best
        scorer, own, notes = scorer or model.task.scorer(model.classes, total, self.tolerance), [], []
        jobs = list(zip(self.jobs, self.patients, strict=True))
        cells = {name: row for (_, cases), each in jobs for name, row in own_columns(cases.val, each).items()}
        column = column_named(self.by, cells) if self.by else None
        with inside(model):
            for (members, cases), each in jobs:
                predictor = Predictor(members, device, self.mirror, quick=settings.speed != "off")
                evaluating = Evaluating(predictor, scorer, settings, total, bool(best))
                own.append((len(cases.val), evaluating.score(cases, each)))
        scores = summary_of(scorer.table, cells, column)
        pooled = {name: _pooled(own, name) for name in own[0][1]}
        scores["mean"] |= {"loss": pooled.pop("loss")} if "loss" in pooled else {}
        if compared and best:
            by_patient = _validates_by_patient(compared)
            validated = patients_of(model, compared.split) if by_patient else {}
            if self.patients == [validated] and (self.grouped == self.patients or settings.per_slice):
                value, changed = scores["mean"][model.task.main_metric], compared.changed_validation_files()
                notes.append(evaluating.compare(best, pooled.get(best.metric), value, changed))
            elif any(self.patients) and not by_patient:
                notes.append(f"The run's best {best.metric} is a mean over slices, so it is not comparable.")
        notes += [*assumptions(any(self.patients), settings), *dict.fromkeys(scorer.notes)]
        return scores | {"units": scorer.units, "bundle_metrics": pooled, "notes": notes}, scorer.table.gallery.draw()


def choose_components(folds: CrossValidation, scoring: Scoring) -> ScoresAndPictures:
    """Store the best choice, and return the scores with it. It stands only if the model itself scores better by it."""
    from bundle_trainer.tasks.segmentation.component_scores import ComponentScorer

    model = scoring.model
    if not model.labels.are_masks:
        raise InputError(f"--choose-postprocessing is for masks, but the task is {model.task}. Drop it.")
    scorer = ComponentScorer(model.classes, model.labels.overlap, scoring.total, scoring.tolerance)
    scores, examples = scoring.scores(scorer)
    chosen = KeepLargestComponents()
    note = "No step is added: after the bundle's postprocessing, keeping the largest components raises no Dice."
    if components := scorer.best_components():
        emit("notice", f"Scoring again, with only {components}.")
        jobs = [
            ([with_largest_components(each, components) for each in members], cases) for members, cases in scoring.jobs
        ]
        cleaned = replace(scoring, jobs=jobs).scores()
        before, after = scores["mean"]["dice"], cleaned[0]["mean"]["dice"]
        if after > before:
            chosen, note = components, f"The chosen postprocessing raises the Dice from {before:.4f} to {after:.4f}."
            scores, examples = cleaned
    folds.store_components(chosen)
    return scores | {"notes": [*scores["notes"], note]}, examples


def summary_of(table: "ScoreTable", cells: Mapping[str, Mapping[str, Any]], column: str | None) -> dict[str, Any]:
    for row in table.rows:
        row |= {"columns": cells[row["case"]]} if cells.get(row["case"]) else {}
    scores = table.summary(intervals=True)
    return scores | {"by": column, "subgroups": table.subgroups(column)} if column else scores


def assumptions(stacks_slices: bool, settings: Settings) -> list[str]:
    notes = ["Each case is a patient, whose slices are scored as one volume."] if stacks_slices else []
    if settings.ignore_label is not None:
        notes.append(f"No score counts the label {settings.ignore_label}, which is ignored.")
    return notes


def _validates_by_patient(run: Run) -> bool:
    config = Config(run.read("config.json"))
    return any(config.kind(id) == "PatientDice" for id in config.components(str(run.record.ids.evaluator)))


def patients_of(model: Model, split: Split) -> dict[str, str]:
    shape = head.described(model.metadata, "inputs").get("spatial_shape")
    dimensions = case_dimensions(model.bundle, model.spec) if model.bundle else len(shape or ())
    return patients_by_image(split.val, dimensions) if model.labels.are_masks else {}


def _pooled(results: Sequence[tuple[int, dict[str, Any]]], name: str) -> float | None:
    if not all(isinstance(metrics.get(name), int | float) for _, metrics in results):
        return None
    return float(sum(cases * metrics[name] for cases, metrics in results) / sum(cases for cases, _ in results))
