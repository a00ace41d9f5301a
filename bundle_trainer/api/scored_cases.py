"""Find and check the cases that are to be scored. All of them are returned as `val`."""

import re
from collections.abc import Sequence
from dataclasses import replace

from bundle_trainer.api.checking import DataError, sound_split
from bundle_trainer.api.models import Target, folder_of
from bundle_trainer.bundle.expectations import Expectations
from bundle_trainer.data.case import Finding, Split
from bundle_trainer.data.categories import category_key, ignored_cases
from bundle_trainer.data.channels.ordering import ASSUMPTIONS, NO_ORDER, check_order
from bundle_trainer.data.checks.check import Check, check_split
from bundle_trainer.data.checks.likeness import Familiar
from bundle_trainer.data.columns import OTHER_COLUMNS
from bundle_trainer.data.formats.segments import segment_key
from bundle_trainer.data.gather import IGNORED_CASES
from bundle_trainer.data.groups import assign_groups
from bundle_trainer.data.layouts.medmnist import unpack_again
from bundle_trainer.data.layouts.recognise import TESTS_LEFT_OUT
from bundle_trainer.data.names import new_case, paths
from bundle_trainer.data.wording import lines
from bundle_trainer.errors import InputError
from bundle_trainer.model.inputs import familiar_to
from bundle_trainer.runs import Run
from bundle_trainer.runs.events import emit
from bundle_trainer.runs.folds import CrossValidation
from bundle_trainer.runs.model import Model
from bundle_trainer.settings import Settings
from bundle_trainer.tasks.expectations import expectations


def own_cases(target: Target, models: Sequence[Model], settings: Settings) -> list[tuple[list[Model], Split]]:
    """Return each of a target's models with the cases that it has validated on."""
    if folds := CrossValidation.find(folder_of(target)):
        folds.require_one_split()
    return [([model], _validation_cases(model, settings)) for model in models]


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


def given_cases(model: Model, settings: Settings, section: str | None) -> tuple[Check, list[str]]:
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
    checked = _checked(found, settings, expected, familiar)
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


def labelled_cases(settings: Settings, section: str | None) -> Split:
    """Return the cases of `--data` with their true masks, where no model says what to expect of them."""
    expected = Expectations(fields=("image", "label"), loaded=("image", "label"))
    cases = _checked(sound_split(settings, expected, validate=False, section=section), settings, expected).split
    if not all(paths(case.fields.get("label")) for case in cases.val):
        raise InputError("Some cases of --data have no mask to compare with. Name the true masks with --labels.")
    return cases


def _checked(found: Split, settings: Settings, expected: Expectations, familiar: Familiar | None = None) -> Check:
    checked = check_split(replace(found, train=(), val=found.train), settings, expected)
    if familiar:
        _refuse_other_channels(checked, familiar)
    if checked.errors and settings.check:
        raise DataError(Check(replace(checked.split, findings=checked.errors)), "score")
    return checked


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
