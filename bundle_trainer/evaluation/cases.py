"""Find and check the cases that are to be scored. All of them are returned as `val`."""

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace

from bundle_trainer.data.case import Finding, Split, finding_lines
from bundle_trainer.data.categories import category_key
from bundle_trainer.data.channels.ordering import ASSUMPTIONS, NO_ORDER, check_order
from bundle_trainer.data.checks.check import Check
from bundle_trainer.data.checks.likeness import TrainingDistribution
from bundle_trainer.data.checks.set_checks import RENUMBERED
from bundle_trainer.data.columns import OTHER_COLUMNS, UNKNOWN
from bundle_trainer.data.dataset import DataError, Dataset
from bundle_trainer.data.descriptions import described_by_region
from bundle_trainer.data.expectations import ANY_MASKS, Expectations
from bundle_trainer.data.formats.one_hot import are_channels
from bundle_trainer.data.formats.segments import segment_key
from bundle_trainer.data.gather import IGNORED_CASES
from bundle_trainer.data.labels import LabelMap
from bundle_trainer.data.layouts.recognise import TESTS_LEFT_OUT
from bundle_trainer.data.legends import Legend
from bundle_trainer.data.names import DESCRIPTION, paths, structures
from bundle_trainer.data.unlabelled import UNUSED
from bundle_trainer.errors import InputError
from bundle_trainer.events import emit
from bundle_trainer.model import Model
from bundle_trainer.runs import Run
from bundle_trainer.settings import Settings
from bundle_trainer.tasks.whole_images import numbers_of
from bundle_trainer.wording import first_few


def given_cases(
    model: Model, settings: Settings, section: str | None, force: bool, map_is_given: bool
) -> tuple[Check, Settings]:
    """Return the cases of `--data`, and the settings by which their classes have the model's values.

    Warn of how their images differ from the training data.
    """
    familiar = model.distribution
    expected = model.spec.expected if model.bundle else Expectations()
    if model.labels.are_columns:
        names = tuple("" if re.fullmatch(r"class_\d+", name) else name for name in model.classes)
        expected = replace(expected, labels=replace(expected.labels, kind=model.labels.kind), columns=names)
    known = dict(zip(model.values, model.classes, strict=True))
    if model.run and not model.labels.are_masks:  # As its own data numbered them, before `--label-map`.
        known = dict(Run(model.run).split.classes) or known
    data = Dataset(settings, familiar.channels, section)
    found = data.split(expected, validate=False, known=known)
    segments, unmatched = _segments_for(model, found.segments)
    found = replace(found, segments=segments)
    _refuse_other_classes(found, known)
    label_map, renumbered = _by_name(found, model, settings, map_is_given)
    data = data.under(settings := settings.replace(label_map=label_map))
    checked = _checked(data, found, expected, familiar)
    cases = checked.split.val
    findings = [
        finding
        for finding in found.findings
        if finding.kind.startswith((*ASSUMPTIONS, "skipped", "pooled", TESTS_LEFT_OUT, IGNORED_CASES, OTHER_COLUMNS))
    ]
    findings += [finding for finding in checked.split.findings if finding.kind == "regions"]
    findings += check_order(cases, familiar.channels, settings.images)
    findings += familiar.compare_scales(cases)
    for case in cases:
        findings += familiar.compare(case, checked.images[case.name]) if case.name in checked.images else ()
    if (
        model.run
        and Run(model.run).split.has_named_labels
        and not (found.has_named_labels or map_is_given)
        and all(map(str.isdecimal, found.classes.values()))
    ):
        numbers = first_few([f"{value} for {name}" for value, name in known.items()], 12)
        message = f"The labels are numbers, but the model has learnt names, and would read {numbers}. Write the names."
        findings.append(Finding("error", None, message))
    if model.run and not (found.classes or map_is_given) and _numbered_by_order(Run(model.run).split):
        numbers = first_few([f"{value} for {name}" for value, name in known.items() if value], 12)
        message = f"The model has learnt from a file for each structure, and would read {numbers} in these masks."
        remedy = f'Name their values in a {DESCRIPTION} beside the data, like {{"labels": {{"liver": 1}}}}.'
        findings.append(Finding("error", None, f"{message} {remedy}"))
    if model.labels.are_columns and all(expected.columns) and not (found.columns or settings.labels):
        findings.append(
            Finding("warning", None, f"The labels have no names, and are taken for {first_few(model.classes)}.")
        )
    if label_map and not (found.has_named_labels or found.segments):
        in_files = _unmapped_values(data, checked, expected, known, model)
        findings += (_merged_classes if map_is_given else _mapped_twice)(model, in_files, settings)
    elif label_map and map_is_given:
        findings += _merged_classes(model, found.classes, settings)
    findings += [*renumbered, *unmatched, *(() if map_is_given else _other_palette(checked, model))]
    if not force and (errors := finding_lines(findings, "error")):
        raise InputError("\n".join([*errors, "To score regardless, pass --force."]))
    for line in finding_lines((replace(finding, severity="warning") for finding in findings), "warning"):
        emit("warning", line)
    return checked, settings


def _unmapped_values(
    data: Dataset, checked: Check, expected: Expectations, known: dict[int, str], model: Model
) -> Collection[int]:
    """Return the values of the labels before `--label-map`, or none where the labels cannot be read without it."""
    if model.labels.kind not in ("classes", "findings"):
        return checked.profile.raw_values
    try:
        cases = data.under(data.settings.replace(label_map={})).split(expected, validate=False, known=known).train
    except InputError:
        return ()
    labels = (case.fields.get("label") for case in cases)
    values = {value for label in labels if isinstance(label, int | float | list) for value in numbers_of(label)}
    return {int(value) for value in values - ({UNKNOWN} if model.labels.may_be_unknown else set())}


def _mapped_twice(model: Model, in_files: Collection[int], settings: Settings) -> Iterator[Finding]:
    """Labels that already have the model's values would lose classes to the map that the run was trained with."""
    mapped, values = LabelMap(model.label_map), set(in_files) - {settings.ignore_label}
    own = {0, 1} if model.labels.may_be_unknown else {*model.values, *model.labels.table}
    own |= {0} if model.labels.are_masks else set()
    is_as_trained = values >= mapped.pairs.keys() or values == set(model.labels.in_files)
    if values <= own and not is_as_trained and len(set(map(mapped, values))) < len(values):
        kept = next(value for value in sorted(values) if mapped(value) != value)
        yield Finding(
            "error",
            None,
            f"The labels hold {first_few([str(value) for value in sorted(values)], 12)}, as after training's "
            f"--label-map {mapped}, which would turn {kept} into {mapped(kept)}. If they are mapped already, pass "
            f"--label-map {kept}={kept}. If not, give that map again.",
        )


def _merged_classes(model: Model, in_files: Collection[int], settings: Settings) -> Iterator[Finding]:
    """What `require_all_classes` is to masks."""
    if model.labels.are_classes and (lost := _lost_classes(model, in_files, settings)):
        message = f"--label-map leaves the labels no {first_few(lost)}, but the model still predicts that."
        yield Finding("error", None, f"{message} Drop it and read the confusion matrix, or train with that map.")


def _lost_classes(model: Model, in_files: Collection[int], settings: Settings) -> list[str]:
    """Return the model's classes that `--label-map` merges into others, or drops."""
    unscored = {settings.ignore_label, *([0] if model.labels.are_masks else [])}
    before, after = (
        set(map(mapped, in_files)) - unscored for mapped in (model.labels.label_map, LabelMap(settings.label_map))
    )
    lost = [name for value, name in model.labels.by_value.items() if value in before - after]
    return lost if len(after) < len(before) else []


def _numbered_by_order(trained: Split) -> bool:
    """Tell whether the classes have their values from `bt`, so that no other mask can be expected to share them."""
    return any(len(structures(case.fields.get("label"))) > 1 for case in trained.train[:1])


def require_all_classes(model: Model, in_files: Collection[int], settings: Settings, force: bool) -> None:
    """`--label-map` changes only the true masks, so it cannot merge or drop classes that the model tells apart."""
    after = set(map(LabelMap(settings.label_map), in_files)) - {settings.ignore_label}
    absent = {value: name for value, name in model.labels.by_value.items() if value and value not in after}
    if not force and (lost := _lost_classes(model, in_files, settings)):
        raise InputError(
            f"--label-map leaves the true masks no {first_few(lost)}, but the model still predicts that. To map both, "
            "write its masks with `bt predict`, and score that folder. To score regardless, pass --force."
        )
    if absent and in_files and settings.data and "classes" not in settings.undrawn:
        names = first_few(list(absent.values()))
        found = f"No true mask has {names}, so a case scores 0 for that wherever the model predicts it."
        emit("warning", f"{found} If it was left undrawn, pass --undrawn classes.")


def _segments_for(model: Model, found: Mapping[str, int]) -> tuple[Mapping[str, int], list[Finding]]:
    """Number the segments as in training: among themselves, fewer names or other channels would get other values."""
    names = {name: value for value, name in model.labels.by_value.items() if value}
    trained = Run(model.run).split.segments if model.run else names if are_channels(names) else {}
    keys = set(map(segment_key, found))
    if found and trained and (keys <= set(map(segment_key, trained)) or are_channels({**found, **trained})):
        return trained, []
    has_names = not all(re.fullmatch(r"class_\d+", name) for name in names)
    if not found or not has_names or are_channels(found) or not keys.isdisjoint(map(segment_key, names)):
        return found, []
    segments, classes = first_few(list(found)), first_few(list(names))
    if len(found) == len(names) == 1:
        return dict.fromkeys(found, *names.values()), [
            Finding("warning", None, f"The segment {segments} is scored as the model's only class, {classes}.")
        ]
    message = f"The masks' segments are {segments}, but the model's classes are {classes}. Name them alike."
    return found, [Finding("error", None, message)]


def _other_palette(checked: Check, model: Model) -> Iterator[Finding]:
    trained = dict(model.profile.palette) if model.profile else {}
    for colour, value in checked.profile.palette:
        if trained.get(colour, value) != value:
            message = f"The colour {colour} is {value} in the masks' palette, but was {trained[colour]} in training."
            yield Finding(
                "error", None, f"{message} Save them with the same palette, or say which is which with --label-map."
            )
            return


def _by_name(found: Split, model: Model, settings: Settings, is_given: bool) -> tuple[dict[int, int], list[Finding]]:
    """Return the `--label-map` by which a class has the value that its name has in the model, or the reason against."""
    mapped = LabelMap(label_map := settings.label_map)
    if found.segments or not model.labels.are_masks:
        return label_map, []
    in_files = Legend(found.classes, described_by_region(settings.data))
    regions = {name: list(map(mapped, values)) for name, values in in_files.regions.items()}
    data = Legend({value: name for value, name in mapped.names(in_files.names).items() if value}, regions)
    if not (moved := data.moves_to(Legend.of(model.labels))):
        return label_map, []
    value, new = next(iter(moved.items()))
    difference = f"{data.name_of(value)} is {value} in the data{' as mapped' * bool(label_map)} but {new} in the model"
    if is_given and any(mapped(own) in moved for own in label_map):
        remedy = "Classes are matched by their names, so drop --label-map."
    elif taken := [value for value in moved.values() if value in data.values and value not in moved]:
        remedy = f"The model does not know {data.name_of(taken[0])}: say what that is, as in --label-map {taken[0]}=0."
    else:
        emit("notice", f"Classes are matched by their names: {difference}.")
        pairs = label_map | {own: moved.get(mapped(own), mapped(own)) for own in in_files.values}
        return {own: new for own, new in pairs.items() if own != new}, []
    return label_map, [Finding("error", None, f"{difference}. {remedy}", RENUMBERED)]


def labelled_cases(settings: Settings, section: str | None) -> Split:
    """Return the cases of `--data` with their true masks, where no model says what to expect of them."""
    data = Dataset(settings, section=section, as_given=True)
    expected = replace(ANY_MASKS, takes_unlabelled=False)
    cases = _checked(data, data.split(expected, validate=False), expected).split
    for line in finding_lines((finding for finding in cases.findings if finding.kind == UNUSED), "warning"):
        emit("warning", line)
    if not all(paths(case.fields.get("label")) for case in cases.val):
        raise InputError("Some cases of --data have no mask to compare with. Name the true masks with --labels.")
    return cases


def _checked(
    data: Dataset, found: Split, expected: Expectations, familiar: TrainingDistribution | None = None
) -> Check:
    checked = data.check(replace(found, train=(), val=found.train), expected)
    others = tuple(finding for finding in checked.findings if finding.kind != RENUMBERED)  # `_by_name` has seen to it.
    checked = replace(checked, split=replace(checked.split, findings=others))
    if familiar:
        _refuse_other_channels(checked, familiar)
    if checked.errors and data.settings.check:
        raise DataError(Check(replace(checked.split, findings=checked.errors)), "score")
    return checked


def _refuse_other_channels(checked: Check, familiar: TrainingDistribution) -> None:
    """The network cannot take such a case, or would give a wrong score for it, so `--no-check` is no remedy."""
    errors = [finding for finding in checked.errors if finding.kind == NO_ORDER]
    for name, image in checked.images.items() if not errors else ():
        is_certain = familiar.expected.channels or (familiar.profile and not image.picture)
        if is_certain and (wrong := familiar.wrong_channels(image)):
            errors.append(Finding("error", name, wrong, NO_ORDER))
    if errors:
        raise InputError("\n".join(finding_lines(errors, "error")))


def _refuse_other_classes(split: Split, known: dict[int, str]) -> None:
    """Folders of classes are numbered by their names. Names that the model lacks would get its classes' numbers."""
    named = {category_key(name) for name in known.values()}
    found = sorted({case.category for case in split.train if case.category and not case.category.isdecimal()})
    if absent := [name for name in found if category_key(name) not in named]:
        raise InputError(
            f"The model does not know {', '.join(absent)}. Its classes are {', '.join(known.values())}. "
            "Rename those classes, or leave them out."
        )
