"""Check cases, by themselves or before a run."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from bundle_trainer.bundle import Bundle
from bundle_trainer.data.case import Finding, Split, finding_lines
from bundle_trainer.data.channels.naming import declared_aliases, declared_channels
from bundle_trainer.data.channels.ordering import ALPHABETICAL, check_training_order, in_declared_order, tells_order
from bundle_trainer.data.checks.check import Check
from bundle_trainer.data.dataset import DataError, Dataset
from bundle_trainer.data.expectations import ANY_MASKS, Expectations
from bundle_trainer.data.identities import only_suggests
from bundle_trainer.data.labels import LabelKind, LabelSchema
from bundle_trainer.data.names import paths
from bundle_trainer.data.splits import TooFewCases
from bundle_trainer.errors import InputError
from bundle_trainer.events import emit
from bundle_trainer.rewriting.adapt import adapt
from bundle_trainer.rewriting.classes import choose_adaptation, regions_of
from bundle_trainer.runs.record import Adaptation
from bundle_trainer.settings import Settings, flag
from bundle_trainer.tasks import Task
from bundle_trainer.tasks.guess import task_of_run
from bundle_trainer.tasks.spec import as_described, spec_of
from bundle_trainer.wording import plural

_FOR_A_BUNDLE = ("config", "set", "id", "channels")


def check_cases(bundle: Path | str | None, settings: Settings) -> Check:
    """Return the findings of `bt check`, against a bundle if one is given."""
    if not settings.data and not settings.val_data:
        raise InputError("There is nothing to check. Name the cases with --data PATH.")
    found = Bundle.read(bundle, settings) if bundle is not None else None
    if not found and (idle := [flag(name) for name in _FOR_A_BUNDLE if getattr(settings, name)]):
        emit("warning", f"No bundle is named, so the check leaves out {' and '.join(idle)}.")
    expected, metadata = Expectations(), {}
    settings = as_described(settings, found)
    data = Dataset(settings, declared=declared_channels(found.metadata) if found else ())
    if found:
        task = task_of_run(found, settings)
        adapted = adapt(found, adaptation_for(found, task, data))[0]
        expected, metadata = spec_of(adapted, task).expected, adapted.metadata
    elif settings.regions:
        expected = Expectations(labels=regions_of(settings.regions))
    expected = expected if found else replace(expected, labels=replace(expected.labels, kind=data.label_kind()))
    known = _known(expected, settings)
    try:
        split = data.split(expected, validate=not found or bool(found.ids.evaluator), known=known)
    except TooFewCases:  # One case can be checked, though not trained on.
        split = data.split(expected, validate=False, known=known)
    return data.check(_with_order_checked(split, settings, metadata), expected)


def adaptation_for(bundle: Bundle, task: Task, data: Dataset) -> Adaptation | None:
    """Look at what the cases hold, for `--classes` and `--channels`."""
    settings = data.settings
    if settings.classes is None and settings.channels is None and not settings.regions:
        return None
    split = Split()
    if settings.data or settings.val_data:
        expected = replace(spec_of(bundle, task).expected, labels=task.labels)
        # What the bundle takes is about to change, so it makes no case faulty.
        open_minded = replace(expected, values=None, channels=None)
        split = data.whole(expected, without=data.faults(open_minded)).split
    return choose_adaptation(bundle, task, split, settings)


def surveyed(data: Dataset, label_kind: LabelKind | None = None) -> Check:
    """Check the cases by themselves, and measure for a planner the anatomy in training's masks. Errors raise."""
    expected = ANY_MASKS
    if label_kind:
        expected = replace(expected, loaded=("image",), label_is_mask=False, labels=LabelSchema(label_kind))
        expected = replace(
            expected, whole_classes=label_kind == "classes", takes_pixel_sizes=label_kind == "measurements"
        )
    split = data.split(expected, studies=not label_kind)
    has_masks = any(paths(case.fields.get("label")) for case in split.train)
    if label_kind and has_masks:
        raise InputError(f"The labels are masks, not {label_kind}. Drop --task, or name a column with --labels.")
    if not label_kind and not has_masks:
        raise InputError(
            "No case has a mask, a class, findings or a measurement. Name their files or columns with --labels."
        )
    result = data.check(split, expected, studies=not label_kind)
    if result.errors and data.settings.check:
        _warn(result.split)
        raise DataError(result)
    return result


def checked_split(bundle: Bundle, task: Task, data: Dataset) -> Split:
    """Return the cases for a run, after telling the warnings. Errors raise DataError."""
    settings, expected = data.settings, spec_of(bundle, task).expected
    split = data.split(expected, validate=bundle.ids.evaluator is not None, known=_known(expected, settings))
    if split.grouped_by and split.val:
        example = f", such as {split.val[0].group} for {split.val[0].name}" * bool(
            only_suggests(split.grouped_by) and split.val[0].group
        )
        emit(
            "notice", f"Cases are split by patient, identified by {split.grouped_by}{example}. --group-by changes that."
        )
    elif split.val and split.train and not settings.group_by:
        emit("notice", "Each case counts as a patient of its own. If some share one, say how with --group-by.")
    if split.skipped:
        count = plural(len({fault.case for fault in split.skipped}), "faulty case")
        emit("notice", f"--skip-bad leaves out {count}. The run's findings.json lists all under `skipped`.")
    split = _with_order_checked(split, settings, bundle.metadata)
    if not settings.check:
        findings = (Finding("warning", one.case, one.message, one.kind) for one in split.findings)
        split = replace(split, findings=tuple(findings))
        _warn(split)
        return split
    result = data.check(split, expected)
    _warn(result.split)
    if result.errors:
        raise DataError(result)
    return result.split


def _with_order_checked(split: Split, settings: Settings, metadata: Mapping[str, Any]) -> Split:
    """A bundle's weights expect its channels in its own order. Only `--images` overrules that."""
    declared = declared_channels(metadata)
    if not settings.images:
        train, val, unlabelled = (
            tuple(in_declared_order(case, declared) for case in side)
            for side in (split.train, split.val, split.unlabelled)
        )
        split = replace(split, unlabelled=unlabelled)
        if (train, val) != (split.train, split.val):
            emit("notice", f"The channels are put in the bundle's order, by their names: {', '.join(declared)}.")
            findings_left = tuple(one for one in split.findings if one.kind != ALPHABETICAL)
            split = replace(split, train=train, val=val, findings=findings_left)
    findings = [*check_training_order(split.cases, settings.images, declared, declared_aliases(metadata))]
    is_alphabetical = any(one.kind == ALPHABETICAL for one in split.findings)
    if (
        "provenance" in metadata
        and is_alphabetical
        and not all(tells_order(case, declared) for case in split.train[:1])
    ):
        message = f"The bundle has learnt from {', '.join(declared)}, and the files' names do not tell which is which."
        findings.append(Finding("error", None, f"{message} Repeat --images for each, in that order.", "order"))
    return replace(split, findings=(*split.findings, *findings))


def _known(expected: Expectations, settings: Settings) -> Mapping[int, str]:
    """Return the numbers for named classes: none with both options, or the labels would be mapped twice."""
    return {} if settings.classes and settings.label_map else expected.labels.by_value


def _warn(split: Split) -> None:
    for note in split.notes:
        emit("notice", note)
    for line in finding_lines(split.findings, "warning"):
        emit("warning", line)
