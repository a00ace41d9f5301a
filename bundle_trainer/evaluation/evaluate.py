"""Score a run, a cross-validation, a bundle or a folder of masks."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from datetime import datetime
from itertools import count
from pathlib import Path
from typing import Any

from bundle_trainer.data.case import Split
from bundle_trainer.data.descriptions import described_ignore
from bundle_trainer.data.names import paths
from bundle_trainer.data.sides import side_within
from bundle_trainer.data.stacking import patients_by_image
from bundle_trainer.devices import choose_device
from bundle_trainer.errors import InputError
from bundle_trainer.evaluation import Evaluation
from bundle_trainer.evaluation.cases import given_cases, labelled_cases, require_all_classes
from bundle_trainer.evaluation.evaluator import CaseSet
from bundle_trainer.evaluation.leakage import warn_of_overlap, warn_of_overlap_in, warn_of_seen_by_weights
from bundle_trainer.evaluation.mask_files import masks_for
from bundle_trainer.evaluation.mask_folders import FOR_MASKS, is_mask_folder, refuse_unfit_for_masks, score_masks
from bundle_trainer.evaluation.own_validation import own_scores, require_evaluator
from bundle_trainer.evaluation.scoring import Scoring, choose_components, patients_of
from bundle_trainer.events import noting_warnings
from bundle_trainer.extras import extra
from bundle_trainer.files import atomic_write, write_json
from bundle_trainer.inference.opening import (
    caveats,
    holds_runs,
    make_folder,
    open_models,
    own_cases,
    refuse_for_unknown_task,
)
from bundle_trainer.model import Model
from bundle_trainer.model.pipeline import require_usable
from bundle_trainer.report import refresh_report
from bundle_trainer.runs import EVALUATIONS, Run
from bundle_trainer.runs.folder import Folder, Target, folder_of
from bundle_trainer.runs.folds import CrossValidation
from bundle_trainer.runs.opening import open_trained
from bundle_trainer.scores.objects import MICROMETRE
from bundle_trainer.scores.rows import as_csv, as_text, flatten
from bundle_trainer.settings import Settings, flag
from bundle_trainer.tasks import task_of_masks
from bundle_trainer.tasks.spec import as_described, as_exported

# How a run's cases were read, which holds for other cases of its kind too.
_INHERITED = ("label_map", "ignore_label", "group_by", "align_labels", "align_images", "per_slice")
# In mm. With finer voxels, a tolerance of 1 mm would take in whole cells, or the whole image.
_MICROSCOPE_SPACING = 0.005


@dataclass(frozen=True)
class EvaluationOptions:
    """The arguments of `api.evaluate`. `given` names the settings that the user gave, and that no run overrules."""

    settings: Settings
    given: Collection[str]
    mirror: bool = False
    tolerance: float | None = None
    per_slice: bool = False
    split: str | None = None
    by: str | None = None
    choose_postprocessing: bool = False
    force: bool = False

    def __post_init__(self) -> None:
        if not 0 <= (self.tolerance or 0) < float("inf"):
            raise InputError(f"--tolerance cannot be {self.tolerance}: give a distance of 0 mm or more.")

    def tolerance_for(self, cases: Split) -> float:
        if self.tolerance is not None:
            return self.tolerance
        spacing = cases.profile and cases.profile.spacing
        return MICROMETRE if spacing and min(spacing.median) < _MICROSCOPE_SPACING else 1.0


def evaluate_target(target: Target, options: EvaluationOptions) -> Evaluation:
    with noting_warnings([]) as warnings:
        return _evaluate(target, options, warnings)


def _evaluate(target: Target, options: EvaluationOptions, warnings: list[str]) -> Evaluation:
    choosing = _to_choose_for(target, options.settings) if options.choose_postprocessing else None
    if is_mask_folder(masks := folder_of(target)):
        return _of_masks(masks, options, warnings)
    models = open_models(target, options.settings, options.force, as_trained=options.choose_postprocessing)
    model, section = models[0], options.split
    caveats(target)
    _require_scorable(models, options)
    run, trained = (Run(model.run), open_trained(folder_of(target))) if model.run else (None, None)
    settings = _as_trained(options, run, model)
    models = [each.replace(align_images=settings.align_images) for each in models]
    if settings.data:
        checked, settings = given_cases(model, settings, section, options.force, "label_map" in options.given)
        jobs, trained_on = [(models, checked.split)], warn_of_overlap(models, checked, settings)
    else:
        jobs = own_cases(target, models, settings)
        trained_on = warn_of_seen_by_weights([cases for _, cases in jobs])
    if model.labels.are_masks and (profile := jobs[0][1].profile):
        require_all_classes(model, profile.raw_values, settings, options.force)
    grouped = [patients_of(model, cases) for _, cases in jobs]
    patients = [{} if options.per_slice or settings.per_slice else each for each in grouped]
    variant = f"-{section}" if section and settings.data else ""
    variant += "-mirrored" * options.mirror + "-slices" * (grouped != patients)
    # Scores against other labels must not replace the run's own, nor be explained as if they were those.
    is_own = bool(run and not settings.data and _labels_of(settings) == _labels_of(run.record.settings))
    folder = _folder(target, model, settings, variant + "-relabelled" * (not is_own and not settings.data))
    if model.task.known:
        # Only the validation cases of one run have a best value to be compared with.
        compared = run if is_own and len(models) == 1 else None
        sets = [(members, CaseSet(cases, each)) for (members, cases), each in zip(jobs, patients, strict=True)]
        tolerance = options.tolerance_for(jobs[0][1])
        scoring = Scoring(
            sets, grouped == patients, settings, compared, options.mirror, tolerance, options.by, options.force
        )
        scores, examples = choose_components(choosing, scoring) if choosing else scoring.scores(scoring.evaluator())
    else:
        scores, examples = own_scores(model, jobs[0][1], settings, choose_device(settings)), []
    scores |= _origin(settings, options, jobs[0][1]) | {
        **({"postprocessing": kept.to_json()} if trained and (kept := trained.kept_components) else {}),
        **(trained.scores_mark if trained else {"epoch": None}),
        "mirror": options.mirror,
        "models": len(models),
        "notes": [*trained_on, *scores["notes"], *_postprocessing_notes(trained, settings)],
        "trained_on": trained_on,
        "warnings": warnings,
    }
    _write(folder, scores, examples)
    if trained:
        refresh_report(trained)
    return Evaluation(folder, scores, _case_files([cases for _, cases in jobs]), _labels_of(settings))


def _labels_of(settings: Settings) -> dict[str, Any]:
    return {name: getattr(settings, name) for name in ("label_map", "ignore_label", "undrawn")}


def _require_scorable(models: Sequence[Model], options: EvaluationOptions) -> None:
    for name in (name for name in FOR_MASKS if getattr(options.settings, name)):
        raise InputError(f"{flag(name)} is for a folder of masks. A model has its own classes, so drop it.")
    if options.tolerance not in (None, 1) and not models[0].labels.are_masks:
        raise InputError("--tolerance is for the surfaces of masks, and this model makes none. Drop it.")
    if models[0].task.known:
        require_usable(models[0])
    else:
        refuse_for_unknown_task(models, {"mirror": options.mirror, "by": options.by})
        require_evaluator(models[0])


def _as_trained(options: EvaluationOptions, run: Run | None, model: Model) -> Settings:
    """Return the settings with what the run and the data's description add to them."""
    settings = options.settings
    if run:
        saved = run.record.settings
        settings = settings.replace(**{name: getattr(saved, name) for name in _INHERITED if name not in options.given})
        # Other masks may be whole, and a model's false slices or classes must then count against it.
        sources = (*saved.data, *saved.val_data)
        if not settings.undrawn and all(any(map(path.is_relative_to, sources)) for path in settings.data):
            is_test = options.split == "test" or any(side_within(path.name) == "test" for path in settings.data)
            settings = settings.replace(undrawn=[kind for kind in saved.undrawn if not (is_test and kind == "slices")])
        if options.split == "test" and not settings.data:
            settings = settings.replace(data=saved.data)
    if options.split not in (None, "val") and not settings.data:
        raise InputError(f"--split {options.split} chooses among the cases of --data. Add --data, or drop --split.")
    if not settings.data and (
        idle := [flag(name) for name in ("images", "labels", "skip_bad") if getattr(settings, name)]
    ):
        raise InputError(f"{idle[0]} works on the cases of --data. Add --data, or drop {idle[0]}.")
    if run and model.labels.listed_kind and not settings.data and settings.label_map != saved.label_map:
        raise InputError("The run has stored its own cases with their labels mapped. Add --data, or drop --label-map.")
    settings = _with_ignored_label(settings, model, options.settings.ignore_label)
    return settings if run else as_exported(settings, model.metadata)


def _case_files(splits: Sequence[Split]) -> dict[str, str]:
    fields = {case.name: case.fields for split in splits for case in split.val}
    files = {name: paths(own.get("label")) or paths(own.get("image")) for name, own in fields.items()}
    return {name: min(own) for name, own in files.items() if own}


def _origin(settings: Settings, options: EvaluationOptions, cases: Split) -> dict[str, Any]:
    return {
        "data": [str(path) for path in settings.data],
        "split": options.split,
        "tolerance": options.tolerance_for(cases),
        "skipped": sorted({str(fault.case) for fault in cases.skipped if settings.data}),
    }


def _to_choose_for(target: Target, settings: Settings) -> Run | CrossValidation:
    if settings.data or not holds_runs(folder_of(target)):
        raise InputError(
            "--choose-postprocessing works on the validation cases of a run or of a cross-validation. "
            "Name one, without --data."
        )
    extra("skimage", "the largest connected component of a mask", "Keeping")
    return open_trained(folder_of(target))


def _postprocessing_notes(trained: Run | CrossValidation | None, settings: Settings) -> list[str]:
    if not (trained and (components := trained.kept_components)):
        return []
    caveat = "" if settings.data else " That was chosen on these cases, so the scores are optimistic."
    return [f"A mask keeps only {components}.{caveat}"]


def _of_masks(masks: Path, options: EvaluationOptions, warnings: list[str]) -> Evaluation:
    if options.mirror:
        raise InputError(f"--mirror is for a model, but {masks} is taken for a folder of masks. Drop it.")
    refuse_unfit_for_masks(masks, options.settings)
    settings = as_described(options.settings, None)
    cases = labelled_cases(settings, options.split)
    are_slices = cases.profile and cases.profile.shape and cases.profile.shape.most[2:] in ((), (1,))
    is_apart = options.per_slice or not task_of_masks(settings.task).labels.can_be_stacked
    patients = {} if is_apart else patients_by_image(cases.val, 2 if are_slices else None)
    files = masks_for(cases.val, masks)
    trained_on = warn_of_overlap_in(masks, files, cases, settings)
    scores, examples = score_masks(
        masks, files, CaseSet(cases, patients), settings, options.tolerance_for(cases), options.by, options.force
    )
    scores |= _origin(settings, options, cases) | {
        "notes": [*trained_on, *scores["notes"]],
        "warnings": warnings,
        "trained_on": trained_on,
    }
    make_folder(folder := settings.out or _dated(masks.name))
    _write(folder, scores, examples)
    return Evaluation(folder, scores, _case_files([cases]), _labels_of(settings))


def _with_ignored_label(settings: Settings, model: Model, asked: int | None) -> Settings:
    """The data's description overrules what the run ignored, and must agree with what the user has `asked` for."""
    if not model.labels.are_masks:
        return settings
    described = described_ignore(settings.replace(ignore_label=asked))
    if described in {
        *model.values,
        *(value for value, row in model.labels.table.items() if model.labels.regions and row),
    }:
        raise InputError(
            f"The label {described} is to be ignored, but the model has learnt it as a class. "
            "Bring the labels to the model's values with --label-map."
        )
    return settings if described is None else settings.replace(ignore_label=described)


def _folder(target: Target, model: Model, settings: Settings, variant: str) -> Path:
    if settings.out:
        folder = settings.out
    elif model.run:
        names = [path.parent.name if path.stem == "dataset" else path.stem for path in settings.data]
        name, data = ("+".join(names)[:200] or "validation") + variant, [str(path) for path in settings.data]
        # Other data of the same name must not replace these scores, nor pass for the run's own validation cases.
        first = 2 if names == ["validation"] else 1
        places = (folder_of(target) / EVALUATIONS / (name if n == 1 else f"{name}-{n}") for n in count(first))
        folder = next(place for place in places if _scored_data(place) in (None, data))
    else:
        folder = _dated(model.name)
    make_folder(folder)
    return folder


def _dated(name: str) -> Path:
    folder = Path.cwd() / EVALUATIONS / f"{name}-{datetime.now():%Y%m%d-%H%M%S}"
    places = (folder if number == 1 else Path(f"{folder}-{number}") for number in count(1))
    return next(place for place in places if not place.exists())


def _scored_data(folder: Path) -> list[str] | None:
    scores = Folder(folder).read_if_sound("scores.json")
    return scores["data"] if scores else None


def _write(folder: Path, scores: dict[str, Any], examples: list[dict[str, Any]]) -> None:
    write_json(folder / "examples.json", examples)
    write_json(folder / "scores.json", scores)
    rows = [flatten(row) for row in scores["cases"]]
    columns = list(dict.fromkeys(column for row in rows for column in row))
    with atomic_write(folder / "scores.csv") as file:
        file.write(as_csv(map(as_text, cells) for cells in (columns, *(map(row.get, columns) for row in rows))))
