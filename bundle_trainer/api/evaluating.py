"""Score a run, a cross-validation, a bundle or a folder of masks."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bundle_trainer.api.checking import DataError, as_described, sound_split
from bundle_trainer.api.mask_folders import FOR_MASKS, is_mask_folder, labelled_cases, score_masks
from bundle_trainer.api.models import Target, caveats, choose_device, folder_of, make_folder, open_models
from bundle_trainer.api.overlap import warn_of_overlap
from bundle_trainer.api.own_configs import refuse_for_unknown_task
from bundle_trainer.bundle import head
from bundle_trainer.bundle.config import Config
from bundle_trainer.bundle.expectations import Expectations
from bundle_trainer.data.case import Finding, Split
from bundle_trainer.data.categories import category_key, ignored_cases
from bundle_trainer.data.channels.ordering import ASSUMPTIONS, NO_ORDER, check_order
from bundle_trainer.data.checks.check import Check, check_split
from bundle_trainer.data.checks.likeness import Familiar
from bundle_trainer.data.columns import OTHER_COLUMNS
from bundle_trainer.data.descriptions import described_ignore
from bundle_trainer.data.formats.segments import segment_key
from bundle_trainer.data.gather import IGNORED_CASES
from bundle_trainer.data.groups import assign_groups
from bundle_trainer.data.layouts.medmnist import unpack_again
from bundle_trainer.data.layouts.recognise import TESTS_LEFT_OUT
from bundle_trainer.data.names import new_case, paths
from bundle_trainer.data.slices import patients_by_image
from bundle_trainer.data.wording import lines
from bundle_trainer.errors import InputError
from bundle_trainer.files import write_json
from bundle_trainer.model.inputs import familiar_to
from bundle_trainer.plan.patient_scores import case_dimensions
from bundle_trainer.report import refresh_report
from bundle_trainer.runs import EVALUATIONS, Run
from bundle_trainer.runs.events import Listener, emit, listening
from bundle_trainer.runs.folder import Folder
from bundle_trainer.runs.model import Model
from bundle_trainer.scores.columns import column_named, own_columns
from bundle_trainer.scores.csv_rows import flatten, write_row
from bundle_trainer.settings import Settings, flag
from bundle_trainer.tasks.expectations import expectations

if TYPE_CHECKING:
    from bundle_trainer.scores.table import ScoreTable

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
    on_event: Listener | None = None,
    **options: Any,
) -> Evaluation:
    """Score a run's validation cases, or the cases of `data`. `tolerance` is that of the surface Dice, in mm.

    Each fold of a cross-validation scores its own validation cases. On `data`, the folds act as an ensemble. Grouped
    slices give a row for each patient, or with `per_slice` for each slice. `split` chooses the `train`, `val` or
    `test` section of `data`, or the test section of the run's own data. `by` names a column of the cases, whose
    subgroups are also scored by themselves. A folder of masks may stand in the place of a model.
    """
    from bundle_trainer.model.own_validation import own_scores, require_evaluator
    from bundle_trainer.model.pipeline import require_usable

    if not 0 <= tolerance < float("inf"):
        raise InputError(f"--tolerance cannot be {tolerance}: give a distance of 0 mm or more.")
    settings = Settings.gather(**options)
    with listening(on_event):
        if is_mask_folder(masks := folder_of(target)):
            if mirror:
                raise InputError(f"--mirror is for a model, but {masks} is taken for a folder of masks. Drop it.")
            return _of_masks(masks, settings.replace(per_slice=per_slice or settings.per_slice), tolerance, split, by)
        models = open_models(target, settings)
        for name in (name for name in FOR_MASKS if getattr(settings, name)):
            raise InputError(f"{flag(name)} is for a folder of masks. A model has its own classes, so drop it.")
        model, notes, warnings = models[0], list[str](), caveats(target)
        if model.task.known:
            require_usable(model)
        else:
            refuse_for_unknown_task(models, {"mirror": mirror, "by": by})
            require_evaluator(model)
        run = Run(model.run) if model.run else None
        asked = settings.ignore_label
        if run:
            saved = run.record.settings
            settings = settings.replace(**{name: getattr(saved, name) for name in _INHERITED if name not in options})
            if split == "test" and not settings.data:
                settings = settings.replace(data=saved.data)
        settings = _with_ignored_label(settings, model, asked)
        models = [each.model_copy(update={"align_images": settings.align_images}) for each in models]
        if split not in (None, "val") and not settings.data:
            raise InputError(f"--split {split} chooses among the cases of --data. Add --data, or drop --split.")
        if settings.data:
            checked, unlike = _given_cases(model, settings, split)
            warnings += unlike
            jobs, notes = [(models, checked.split)], warn_of_overlap(models, checked)
        else:
            jobs = [([each], _validation_cases(each, settings)) for each in models]
        grouped = [_patients(model, cases) for _, cases in jobs]
        patients = [{} if per_slice or settings.per_slice else each for each in grouped]
        variant = f"-{split}" if split and settings.data else ""
        variant += "-mirrored" * mirror + "-slices" * (grouped != patients)
        folder = _folder(target, model, settings, variant)
        if model.task.known:
            # Only the validation cases of one run have a best value to be compared with.
            compared = run if not settings.data and len(models) == 1 else None
            scores, examples = _scores(jobs, patients, grouped, settings, compared, mirror, tolerance, by)
        else:
            scores, examples = own_scores(model, jobs[0][1], settings, choose_device(settings)), []
        scores |= {
            "data": [str(path) for path in settings.data],
            **(run.scores_mark if run else {"epoch": None}),
            "split": split,
            "mirror": mirror,
            "models": len(models),
            "tolerance": tolerance,
            "notes": [*notes, *scores["notes"]],
            "warnings": warnings,
            "skipped": sorted({str(fault.case) for fault in jobs[0][1].skipped if settings.data}),
        }
        _write(folder, scores, examples)
        if run and len(models) == 1:
            refresh_report(run)
        return Evaluation(folder, scores)


def _scores(
    jobs: Sequence[tuple[Sequence[Model], Split]],
    patients: list[dict[str, str]],
    grouped: list[dict[str, str]],
    settings: Settings,
    compared: Run | None,
    mirror: bool,
    tolerance: float,
    by: str | None,
) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """Return `bt`'s own scores and pictures. Each job's slices are scored by `patients`, and could be by `grouped`."""
    from bundle_trainer.model.building import inside
    from bundle_trainer.model.evaluation import Evaluating
    from bundle_trainer.model.predictor import Predictor

    model, device, best = jobs[0][0][0], choose_device(settings), compared and compared.record.best
    total = sum(len({*each.values()} or cases.val) for (_, cases), each in zip(jobs, patients, strict=True))
    scorer, own, notes = model.task.scorer(model.classes, total, tolerance), [], []
    pairs = zip(jobs, patients, strict=True)
    cells = {name: row for (_, cases), each in pairs for name, row in own_columns(cases.val, each).items()}
    column = column_named(by, cells) if by else None
    with inside(model):
        for (members, cases), each in zip(jobs, patients, strict=True):
            predictor = Predictor(members, device, mirror, quick=settings.speed != "off")
            evaluating = Evaluating(predictor, scorer, settings, total, bool(best))
            own.append((len(cases.val), evaluating.score(cases, each)))
    scores = _summary(scorer.table, cells, column)
    pooled = {name: _pooled(own, name) for name in own[0][1]}
    scores["mean"] |= {"loss": pooled.pop("loss")} if "loss" in pooled else {}
    if compared and best:
        by_patient = _validates_by_patient(compared)
        validated = _patients(model, compared.split) if by_patient else {}
        if patients == [validated] and (grouped == patients or settings.per_slice):
            value = scores["mean"][model.task.main_metric]
            notes.append(evaluating.compare(best, pooled.get(best.metric), value, compared.changed_validation_files()))
        elif any(patients) and not by_patient:
            notes.append(f"The run's best {best.metric} is a mean over slices, so it is not comparable.")
    notes += [*_assumptions(any(patients), settings), *dict.fromkeys(scorer.notes)]
    return scores | {"units": scorer.units, "bundle_metrics": pooled, "notes": notes}, scorer.table.gallery.draw()


def _summary(table: "ScoreTable", cells: Mapping[str, Mapping[str, Any]], column: str | None) -> dict[str, Any]:
    for row in table.rows:
        row |= {"columns": cells[row["case"]]} if cells.get(row["case"]) else {}
    scores = table.summary(intervals=True)
    return scores | {"by": column, "subgroups": table.subgroups(column)} if column else scores


def _of_masks(masks: Path, settings: Settings, tolerance: float, section: str | None, by: str | None) -> Evaluation:
    settings = as_described(settings, None) if settings.data else settings
    cases = labelled_cases(masks, settings, section)
    patients = {} if settings.per_slice else patients_by_image(cases.val)
    cells = own_columns(cases.val, patients)
    column = column_named(by, cells) if by else None
    scorer = score_masks(masks, cases, patients, settings, tolerance)
    scores = _summary(scorer.table, cells, column) | {
        "units": scorer.units,
        "data": [str(path) for path in settings.data],
        "split": section,
        "tolerance": tolerance,
        "notes": [*scorer.notes, *_assumptions(bool(patients), settings)],
        "warnings": [],
        "skipped": sorted({str(fault.case) for fault in cases.skipped}),
    }
    make_folder(folder := settings.out or _dated(masks.name))
    _write(folder, scores, scorer.table.gallery.draw())
    return Evaluation(folder, scores)


def _assumptions(stacks_slices: bool, settings: Settings) -> list[str]:
    notes = ["Each case is a patient, whose slices are scored as one volume."] if stacks_slices else []
    if settings.ignore_label is not None:
        notes.append(f"No score counts the label {settings.ignore_label}, which is ignored.")
    return notes


def _with_ignored_label(settings: Settings, model: Model, asked: int | None) -> Settings:
    """The data's description overrules what the run ignored, and must agree with what the user has `asked` for."""
    if not model.task.label_is_mask:
        return settings
    described = described_ignore(settings.replace(ignore_label=asked))
    if described in {*model.values, *(value for value, row in model.label_table.items() if model.regions and row)}:
        raise InputError(
            f"The label {described} is to be ignored, but the model has learnt it as a class. "
            "Bring the labels to the model's values with --label-map."
        )
    return settings if described is None else settings.replace(ignore_label=described)


def _validates_by_patient(run: Run) -> bool:
    config = Config(run.read("config.json"))
    return any(config.kind(id) == "PatientDice" for id in config.components(str(run.record.ids.evaluator)))


def _patients(model: Model, split: Split) -> dict[str, str]:
    shape = head.described(model.metadata, "inputs").get("spatial_shape")
    dimensions = case_dimensions(model.bundle, model.task) if model.bundle else len(shape or ())
    return patients_by_image(split.val, dimensions) if model.task.label_is_mask else {}


def _validation_cases(model: Model, settings: Settings) -> Split:
    if not model.run:
        raise InputError("A bundle has no cases of its own to score. Name them with --data PATH.")
    run = Run(model.run)
    fields, split = run.read("split.json"), run.split
    unpack_again((*run.record.settings.data, *run.record.settings.val_data), paths(fields))
    if not fields["val"]:
        raise InputError("The run has no validation cases. Name cases to score with --data PATH.")
    cases = split.val or tuple(map(new_case, fields["val"]))
    if settings.group_by not in (None, run.record.settings.group_by):
        cases = tuple(assign_groups(cases, settings.group_by)[0])
    is_new = settings.ignore_label != run.record.settings.ignore_label
    ignored = ignored_cases(list(cases), settings.ignore_label if is_new else None)
    return replace(split, train=(), val=tuple(case for case in cases if case.name not in ignored))


def _given_cases(model: Model, settings: Settings, section: str | None) -> tuple[Check, list[str]]:
    """Return the cases of `--data`, and the warnings of how their images differ from the training data."""
    familiar = familiar_to(model)
    expected = expectations(model.bundle, model.task) if model.bundle else Expectations()
    if model.task.label_has_columns:
        names = tuple("" if re.fullmatch(r"class_\d+", name) else name for name in model.classes)
        expected = replace(expected, label_kind=model.task.label_kind, columns=names)
    known = dict(zip(model.values, model.classes, strict=True))
    if model.run and not model.task.label_is_mask:  # As its own data numbered them, before `--label-map`.
        known = dict(Run(model.run).split.classes) or known
    found = sound_split(settings, expected, validate=False, known=known, channels=familiar.channels, section=section)
    trained = Run(model.run).split.segments if model.run else {}
    if found.segments and set(map(segment_key, found.segments)) <= set(map(segment_key, trained)):
        found = replace(found, segments=trained)  # Numbered among themselves, fewer names would get other values.
    _refuse_other_classes(found, known)
    checked = check_split(replace(found, train=(), val=found.train), settings, expected)
    _refuse_other_channels(checked, familiar)
    if checked.errors and settings.check:
        raise DataError(Check(replace(checked.split, findings=checked.errors)), "score")
    cases = checked.split.val
    findings = [
        finding
        for finding in found.findings
        if finding.kind.startswith((*ASSUMPTIONS, "skipped", "pooled", TESTS_LEFT_OUT, IGNORED_CASES, OTHER_COLUMNS))
    ]
    findings += [finding for finding in checked.split.findings if finding.kind == "regions"]
    findings += check_order(cases, familiar.channels, settings.images)
    for case in cases:
        findings += familiar.compare(case, checked.images[case.name]) if case.name in checked.images else ()
    warnings = lines(findings, "warning")
    for line in warnings:
        emit("warning", line)
    return checked, warnings


def _refuse_other_channels(checked: Check, familiar: Familiar) -> None:
    """The network cannot take such a case, or would give a wrong score for it, so `--no-check` is no remedy."""
    errors = [finding for finding in checked.errors if finding.kind == NO_ORDER]
    for name, image in checked.images.items() if not errors else ():
        is_certain = familiar.expected.channels or (familiar.profile and not image.picture)
        if is_certain and (wrong := familiar.wrong_channels(image)):
            errors.append(Finding("error", name, wrong, NO_ORDER))
    if errors:
        raise InputError("\n".join(lines(errors, "error")))


def _refuse_other_classes(split: Split, known: dict[int, str]) -> None:
    """Folders of classes are numbered by their names. Names that the model lacks would get its classes' numbers."""
    named = {category_key(name) for name in known.values()}
    found = sorted({case.category for case in split.train if case.category and not case.category.isdecimal()})
    if absent := [name for name in found if category_key(name) not in named]:
        raise InputError(
            f"The model does not know {', '.join(absent)}. Its classes are {', '.join(known.values())}. "
            "Rename those classes, or leave them out."
        )


def _pooled(results: Sequence[tuple[int, dict[str, Any]]], name: str) -> float | None:
    if not all(isinstance(metrics.get(name), int | float) for _, metrics in results):
        return None
    return float(sum(cases * metrics[name] for cases, metrics in results) / sum(cases for cases, _ in results))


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
