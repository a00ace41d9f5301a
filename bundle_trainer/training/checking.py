"""Check cases, by themselves or before a run."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from bundle_trainer.bundle import Bundle
from bundle_trainer.data.case import Finding, Split, finding_lines
from bundle_trainer.data.channels.naming import declared_channels
from bundle_trainer.data.channels.ordering import ALPHABETICAL, check_training_order, in_declared_order
from bundle_trainer.data.checks.check import Check
from bundle_trainer.data.dataset import DataError, checked_with_progress, sound_split
from bundle_trainer.data.expectations import Expectations
from bundle_trainer.data.gather import label_kind_of
from bundle_trainer.data.labels import LabelKind, LabelSchema
from bundle_trainer.data.names import paths
from bundle_trainer.data.splits import TooFewCases
from bundle_trainer.errors import InputError
from bundle_trainer.events import Listener, emit, listening
from bundle_trainer.rewriting.adapt import adapt
from bundle_trainer.rewriting.classes import choose_adaptation, regions_of
from bundle_trainer.runs.record import Adaptation
from bundle_trainer.settings import Settings, settle
from bundle_trainer.tasks import Task
from bundle_trainer.tasks.guess import task_of_run
from bundle_trainer.tasks.spec import as_described, spec_of
from bundle_trainer.wording import plural


def check(
    bundle: Path | str | None = None,
    settings: Settings | Path | str | None = None,
    *,
    on_event: Listener | None = None,
    **options: Any,
) -> Check:
    """Read and check cases, against a bundle if one is given. Faulty cases are returned as findings, not raised."""
    chosen = settle(settings, options)
    if not chosen.data and not chosen.val_data:
        raise InputError("There is nothing to check. Name the cases with --data PATH.")
    found = Bundle.read(bundle, chosen) if bundle is not None else None
    with listening(on_event):
        expected, metadata = Expectations(), {}
        chosen = as_described(chosen, found)
        if found:
            task = task_of_run(found, chosen)
            adapted = adapt(found, adaptation_for(found, task, chosen))[0]
            expected, metadata = spec_of(adapted, task).expected, adapted.metadata
        elif chosen.regions:
            expected = Expectations(labels=regions_of(chosen.regions))
        expected = expected if found else replace(expected, labels=replace(expected.labels, kind=label_kind_of(chosen)))
        known = _known(expected, chosen)
        try:
            split = sound_split(chosen, expected, validate=not found or bool(found.ids.evaluator), known=known)
        except TooFewCases:  # One case can be checked, though not trained on.
            split = sound_split(chosen, expected, validate=False, known=known)
        return checked_with_progress(_with_order_checked(split, chosen, metadata), chosen, expected)


def adaptation_for(bundle: Bundle, task: Task, settings: Settings) -> Adaptation | None:
    """Look at what the cases hold, for `--classes` and `--channels`. The check proper finds those facts cached."""
    if settings.classes is None and settings.channels is None and not settings.regions:
        return None
    split = Split()
    if settings.data or settings.val_data:
        whole = settings.replace(data=(*settings.data, *settings.val_data), val_data=(), limit=None)
        expected = replace(spec_of(bundle, task).expected, labels=task.labels)
        # What the bundle takes is about to change, so it makes no case faulty.
        open_minded = replace(expected, values=None, channels=None)
        split = checked_with_progress(sound_split(whole, open_minded, validate=False), settings, expected).split
    return choose_adaptation(bundle, task, split, settings)


def surveyed(settings: Settings, label_kind: LabelKind | None = None) -> Check:
    """Check the cases by themselves, and measure for a planner the anatomy in training's masks. Errors raise."""
    expected = Expectations(fields=("image", "label"), loaded=("image", "label"))
    if label_kind:
        expected = replace(expected, loaded=("image",), label_is_mask=False, labels=LabelSchema(label_kind))
        expected = replace(expected, whole_classes=label_kind == "classes")
    split = sound_split(settings, expected, validate=True, studies=not label_kind)
    has_masks = any(paths(case.fields.get("label")) for case in split.train)
    if label_kind and has_masks:
        raise InputError(f"The labels are masks, not {label_kind}. Drop --task, or name a column with --labels.")
    if not label_kind and not has_masks:
        raise InputError(
            "No case has a mask, a class, findings or a measurement. Name their files or columns with --labels."
        )
    result = checked_with_progress(split, settings, expected, studies=not label_kind)
    if result.errors and settings.check:
        _warn(result.split)
        raise DataError(result)
    return result


def checked_split(bundle: Bundle, task: Task, settings: Settings) -> Split:
    """Return the cases for a run, after telling the warnings. Errors raise DataError."""
    expected = spec_of(bundle, task).expected
    split = sound_split(settings, expected, validate=bundle.ids.evaluator is not None, known=_known(expected, settings))
    if split.grouped_by and split.val:
        emit("notice", f"Patients are kept on one side, by {split.grouped_by}. --group-by none turns that off.")
    if split.skipped:
        count = plural(len({fault.case for fault in split.skipped}), "faulty case")
        emit("notice", f"--skip-bad leaves out {count}. The run's findings.json lists all under `skipped`.")
    split = _with_order_checked(split, settings, bundle.metadata)
    if not settings.check:
        findings = (Finding("warning", one.case, one.message, one.kind) for one in split.findings)
        split = replace(split, findings=tuple(findings))
        _warn(split)
        return split
    result = checked_with_progress(split, settings, expected)
    _warn(result.split)
    if result.errors:
        raise DataError(result)
    return result.split


def _with_order_checked(split: Split, settings: Settings, metadata: Mapping[str, Any]) -> Split:
    """A bundle's weights expect its channels in its own order. Only `--images` overrules that."""
    declared = declared_channels(metadata)
    if not settings.images:
        train, val = (tuple(in_declared_order(case, declared) for case in side) for side in (split.train, split.val))
        if (train, val) != (split.train, split.val):
            emit("notice", f"The channels are put in the bundle's order, by their names: {', '.join(declared)}.")
            findings_left = tuple(one for one in split.findings if one.kind != ALPHABETICAL)
            split = replace(split, train=train, val=val, findings=findings_left)
    findings = check_training_order((*split.train, *split.val), settings.images, declared)
    return replace(split, findings=(*split.findings, *findings))


def _known(expected: Expectations, settings: Settings) -> Mapping[int, str]:
    """Return the numbers for named classes: none with both options, or the labels would be mapped twice."""
    return {} if settings.classes and settings.label_map else expected.labels.by_value


def _warn(split: Split) -> None:
    for line in finding_lines(split.findings, "warning"):
        emit("warning", line)
