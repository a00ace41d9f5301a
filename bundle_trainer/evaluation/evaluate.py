"""Score a run, a cross-validation, a bundle or a folder of masks."""

from dataclasses import dataclass
from datetime import datetime
from itertools import count
from pathlib import Path
from typing import Any

from bundle_trainer.data.descriptions import described_ignore
from bundle_trainer.data.groups import patients_by_image
from bundle_trainer.devices import choose_device
from bundle_trainer.errors import InputError
from bundle_trainer.evaluation.cases import given_cases, labelled_cases
from bundle_trainer.evaluation.leakage import warn_of_overlap, warn_of_seen_by_weights
from bundle_trainer.evaluation.mask_folders import FOR_MASKS, is_mask_folder, refuse_unfit_for_masks, score_masks
from bundle_trainer.evaluation.scoring import Scoring, assumptions, choose_components, patients_of, summary_of
from bundle_trainer.events import Listener, listening
from bundle_trainer.extras import extra
from bundle_trainer.files import write_json
from bundle_trainer.inference.opening import caveats, make_folder, open_models, own_cases
from bundle_trainer.inference.own_configs import refuse_for_unknown_task
from bundle_trainer.model import Model
from bundle_trainer.report import refresh_report
from bundle_trainer.runs import EVALUATIONS, Run
from bundle_trainer.runs.folder import Folder, Target, folder_of
from bundle_trainer.runs.folds import CrossValidation
from bundle_trainer.runs.opening import open_trained
from bundle_trainer.scores.rows import column_named, flatten, own_columns, write_row
from bundle_trainer.settings import Settings, flag
from bundle_trainer.settings.commands import refuse_others
from bundle_trainer.tasks.spec import as_described

# How a run's cases were read, which holds for other cases of its kind too.
_INHERITED = ("label_map", "ignore_label", "group_by", "align_labels", "align_images", "per_slice")


@dataclass(frozen=True)
class Evaluation:
    """`scores` is the content of `scores.json` in `folder`."""

    folder: Path
    scores: dict[str, Any]


def evaluate(
    target: Target,
    *,
    mirror: bool = False,
    tolerance: float = 1.0,
    per_slice: bool = False,
    split: str | None = None,
    by: str | None = None,
    choose_postprocessing: bool = False,
    on_event: Listener | None = None,
    **options: Any,
) -> Evaluation:
    """Score a run's validation cases, or the cases of `data`. `tolerance` is that of the surface Dice, in mm.

    Each fold of a cross-validation scores its own validation cases. On `data`, the folds act as an ensemble. Grouped
    slices give a row for each patient, or with `per_slice` for each slice. `split` chooses the `train`, `val` or
    `test` section of `data`, or the test section of the run's own data. `by` names a column of the cases, whose
    subgroups are also scored by themselves. A folder of masks may stand in the place of a model.

    `choose_postprocessing` first finds, on a cross-validation's out-of-fold masks, the classes of which only the
    largest piece should be kept. The choice is stored, and its later predictions, scores and exports follow it.
    """
    from bundle_trainer.evaluation.own_validation import own_scores, require_evaluator
    from bundle_trainer.model.pipeline import require_usable

    if not 0 <= tolerance < float("inf"):
        raise InputError(f"--tolerance cannot be {tolerance}: give a distance of 0 mm or more.")
    refuse_others("evaluate", options)
    settings = Settings.gather(**options)
    with listening(on_event):
        choosing = _to_choose_for(target, settings) if choose_postprocessing else None
        if is_mask_folder(masks := folder_of(target)):
            if mirror:
                raise InputError(f"--mirror is for a model, but {masks} is taken for a folder of masks. Drop it.")
            return _of_masks(masks, settings.replace(per_slice=per_slice or settings.per_slice), tolerance, split, by)
        models = open_models(target, settings, as_trained=choose_postprocessing)
        for name in (name for name in FOR_MASKS if getattr(settings, name)):
            raise InputError(f"{flag(name)} is for a folder of masks. A model has its own classes, so drop it.")
        model, trained_on, warnings = models[0], list[str](), caveats(target)
        if model.task.known:
            require_usable(model)
        else:
            refuse_for_unknown_task(models, {"mirror": mirror, "by": by})
            require_evaluator(model)
        run, trained = (Run(model.run), open_trained(folder_of(target))) if model.run else (None, None)
        asked = settings.ignore_label
        if run:
            saved = run.record.settings
            settings = settings.replace(**{name: getattr(saved, name) for name in _INHERITED if name not in options})
            if split == "test" and not settings.data:
                settings = settings.replace(data=saved.data)
        settings = _with_ignored_label(settings, model, asked)
        models = [each.replace(align_images=settings.align_images) for each in models]
        if split not in (None, "val") and not settings.data:
            raise InputError(f"--split {split} chooses among the cases of --data. Add --data, or drop --split.")
        if settings.data:
            checked, unlike = given_cases(model, settings, split)
            warnings += unlike
            jobs, trained_on = [(models, checked.split)], warn_of_overlap(models, checked)
        else:
            jobs = own_cases(target, models, settings)
            trained_on = warn_of_seen_by_weights([cases for _, cases in jobs])
        grouped = [patients_of(model, cases) for _, cases in jobs]
        patients = [{} if per_slice or settings.per_slice else each for each in grouped]
        variant = f"-{split}" if split and settings.data else ""
        variant += "-mirrored" * mirror + "-slices" * (grouped != patients)
        folder = _folder(target, model, settings, variant)
        if model.task.known:
            # Only the validation cases of one run have a best value to be compared with.
            compared = run if not settings.data and len(models) == 1 else None
            scoring = Scoring(jobs, patients, grouped, settings, compared, mirror, tolerance, by)
            scores, examples = choose_components(choosing, scoring) if choosing else scoring.scores()
        else:
            scores, examples = own_scores(model, jobs[0][1], settings, choose_device(settings)), []
        scores |= {
            "data": [str(path) for path in settings.data],
            **(trained.scores_mark if trained else {"epoch": None}),
            "split": split,
            "mirror": mirror,
            "models": len(models),
            "tolerance": tolerance,
            "notes": [*trained_on, *scores["notes"], *_postprocessing_notes(trained, settings)],
            "trained_on": trained_on,
            "warnings": warnings,
            "skipped": sorted({str(fault.case) for fault in jobs[0][1].skipped if settings.data}),
        }
        _write(folder, scores, examples)
        if trained:
            refresh_report(trained)
        return Evaluation(folder, scores)


def _to_choose_for(target: Target, settings: Settings) -> CrossValidation:
    folds = CrossValidation.find(folder_of(target))
    if folds is None or settings.data:
        raise InputError(
            "--choose-postprocessing works on the out-of-fold masks of a cross-validation. Name one, without --data."
        )
    extra("skimage", "the largest connected component of a mask", "Keeping")
    return folds


def _postprocessing_notes(trained: Run | CrossValidation | None, settings: Settings) -> list[str]:
    if not (isinstance(trained, CrossValidation) and (components := trained.kept_components)):
        return []
    caveat = "" if settings.data else " That was chosen on these cases, so the scores are optimistic."
    return [f"A mask keeps only {components}.{caveat}"]


def _of_masks(masks: Path, settings: Settings, tolerance: float, section: str | None, by: str | None) -> Evaluation:
    refuse_unfit_for_masks(masks, settings)
    settings = as_described(settings, None)
    cases = labelled_cases(settings, section)
    patients = {} if settings.per_slice else patients_by_image(cases.val)
    cells = own_columns(cases.val, patients)
    column = column_named(by, cells) if by else None
    scorer = score_masks(masks, cases, patients, settings, tolerance)
    scores = summary_of(scorer.table, cells, column) | {
        "units": scorer.units,
        "data": [str(path) for path in settings.data],
        "split": section,
        "tolerance": tolerance,
        "notes": [*scorer.notes, *assumptions(bool(patients), settings)],
        "warnings": [],
        "trained_on": [],
        "skipped": sorted({str(fault.case) for fault in cases.skipped}),
    }
    make_folder(folder := settings.out or _dated(masks.name))
    _write(folder, scores, scorer.table.gallery.draw())
    return Evaluation(folder, scores)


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
    return Path.cwd() / EVALUATIONS / f"{name}-{datetime.now():%Y%m%d-%H%M%S}"


def _scored_data(folder: Path) -> list[str] | None:
    scores = Folder(folder).read_if_sound("scores.json")
    return scores["data"] if scores else None


def _write(folder: Path, scores: dict[str, Any], examples: list[dict[str, Any]]) -> None:
    write_json(folder / "examples.json", examples)
    write_json(folder / "scores.json", scores)
    rows = [flatten(row) for row in scores["cases"]]
    columns = list(dict.fromkeys(column for row in rows for column in row))
    with (folder / "scores.csv").open("w", encoding="utf-8", newline="") as file:
        write_row(file, columns)
        for row in rows:
            write_row(file, map(row.get, columns))
