"""Check cases, by themselves or before a run."""

import shlex
import time
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from bundle_trainer.bundle import Bundle
from bundle_trainer.bundle.expectations import Expectations, LabelKind
from bundle_trainer.data import gather_split
from bundle_trainer.data.case import Finding, Split
from bundle_trainer.data.channels.naming import Channels, declared_channels
from bundle_trainer.data.channels.ordering import ALPHABETICAL, check_training_order, in_declared_order
from bundle_trainer.data.checks.check import Check, check_split
from bundle_trainer.data.checks.skipping import find_faults, without_faults
from bundle_trainer.data.descriptions import described_ignore, described_regions
from bundle_trainer.data.gather import label_kind_of
from bundle_trainer.data.names import paths
from bundle_trainer.data.splits import TooFewCases, sample
from bundle_trainer.data.wording import lines, plural
from bundle_trainer.errors import InputError
from bundle_trainer.plan.adapt import adapt
from bundle_trainer.plan.classes import choose_adaptation
from bundle_trainer.runs.events import Listener, emit, listening
from bundle_trainer.runs.record import Adaptation
from bundle_trainer.settings import Settings, flag, settle
from bundle_trainer.settings.regions import read_regions
from bundle_trainer.tasks import Task
from bundle_trainer.tasks.expectations import expectations
from bundle_trainer.tasks.guess import decide_task, task_of_run

_REDRAW_SECONDS = 0.1
# A planner learns little more from the anatomy of further cases.
_MOST_STUDIED = 100


class DataError(InputError):
    """The check found errors. `check` holds every finding."""

    def __init__(self, check: Check, verb: str = "train") -> None:
        listing = "".join(f"\n  {line}" for line in lines(check.findings, "error"))
        found = plural(len(check.errors), "error")
        remedy = f"Mend that, or pass --no-check to {verb} regardless."
        if 2 * len({one.case for one in check.errors}) <= len(check.split.train + check.split.val) and all(
            one.case and one.kind != "group on both sides" for one in check.errors
        ):
            remedy = f"Mend that, leave those cases out with --skip-bad, or pass --no-check to {verb} regardless."
        super().__init__(f"The data has {found}:{listing}\n{remedy}")
        self.check = check
        self.details = check.to_json()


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
            adapted = adapt(found, task, adaptation_for(found, task, chosen))[0]
            expected, metadata = expectations(adapted, task), adapted.metadata
        elif chosen.regions:
            expected = Expectations(regions={each.name: each.values for each in read_regions(chosen.regions)})
        expected = expected if found else replace(expected, label_kind=label_kind_of(chosen))
        known = _known(expected, chosen)
        try:
            split = sound_split(chosen, expected, validate=not found or bool(found.ids.evaluator), known=known)
        except TooFewCases:  # One case can be checked, though not trained on.
            split = sound_split(chosen, expected, validate=False, known=known)
        return _checked(_with_order_checked(split, chosen, metadata), chosen, expected)


def as_described(settings: Settings, bundle: Bundle | None) -> Settings:
    """Return the settings with the `--ignore-label` and `--regions` that the data's description asks for."""
    task = decide_task(bundle, settings.task) if bundle else None
    segments = not task or task.label_is_mask
    loads_mask = segments or (bundle and task and "label" in (expectations(bundle, task).loaded or ()))
    found = {
        "ignore_label": described_ignore(settings) if loads_mask else None,
        "regions": described_regions(settings) if segments else None,
    }
    new = {name: value for name, value in found.items() if value not in (None, getattr(settings, name))}
    for name, value in new.items():
        emit("notice", f"The data's description asks for {flag(name)} {shlex.quote(str(value))}, so that applies.")
    return settings.replace(**new) if new else settings


def adaptation_for(bundle: Bundle, task: Task, settings: Settings) -> Adaptation | None:
    """Look at what the cases hold, for `--classes` and `--channels`. The check proper finds those facts cached."""
    if settings.classes is None and settings.channels is None and not settings.regions:
        return None
    split = Split()
    if settings.data or settings.val_data:
        whole = settings.replace(data=(*settings.data, *settings.val_data), val_data=(), limit=None)
        expected = replace(expectations(bundle, task), classes={}, regions={})
        # What the bundle takes is about to change, so it makes no case faulty.
        open_minded = replace(expected, values=None, channels=None)
        split = _checked(sound_split(whole, open_minded, validate=False), settings, expected).split
    return choose_adaptation(bundle, task, split, settings)


def surveyed(settings: Settings, label_kind: LabelKind | None = None) -> Check:
    """Check the cases by themselves, and measure for a planner the anatomy in training's masks. Errors raise."""
    expected = Expectations(fields=("image", "label"), loaded=("image", "label"))
    if label_kind:
        expected = replace(expected, loaded=("image",), label_is_mask=False, label_kind=label_kind)
        expected = replace(expected, whole_classes=label_kind == "classes")
    split = sound_split(settings, expected, validate=True, studies=not label_kind)
    has_masks = any(paths(case.fields.get("label")) for case in split.train)
    if label_kind and has_masks:
        raise InputError(f"The labels are masks, not {label_kind}. Drop --task, or name a column with --labels.")
    if not label_kind and not has_masks:
        raise InputError(
            "No case has a mask, a class, findings or a measurement. Name their files or columns with --labels."
        )
    result = _checked(split, settings, expected, studies=not label_kind)
    if result.errors and settings.check:
        _warn(result.split)
        raise DataError(result)
    return result


def sound_split(
    settings: Settings,
    expected: Expectations,
    *,
    validate: bool,
    known: Mapping[int, str] | None = None,
    channels: Channels | None = None,
    section: str | None = None,
    studies: bool = False,
) -> Split:
    """Return the cases on their sides: with `--skip-bad`, only those that pass the check.

    A check that `studies` also measures the anatomy, which a planner then finds cached.
    """
    whole_classes = expected.whole_classes or expected.no_bundle
    gather = partial(gather_split, known=known, channels=channels, section=section, whole_classes=whole_classes)
    gather = partial(gather, label_kind=expected.label_kind, outputs=expected.columns)
    if not settings.skip_bad:
        return gather(settings, validate=validate)
    whole = settings.replace(data=(*settings.data, *settings.val_data), val_data=(), limit=None)
    faults = find_faults(gather(whole, validate=False), lambda split: _checked(split, settings, expected, studies))
    return without_faults(partial(gather, settings, validate=validate), faults)


def checked_split(bundle: Bundle, task: Task, settings: Settings) -> Split:
    """Return the cases for a run, after telling the warnings. Errors raise DataError."""
    expected = expectations(bundle, task)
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
    result = _checked(split, settings, expected)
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
    return {} if settings.classes and settings.label_map else expected.classes


def _warn(split: Split) -> None:
    for line in lines(split.findings, "warning"):
        emit("warning", line)


def _checked(split: Split, settings: Settings, expected: Expectations, studies: bool = False) -> Check:
    studied = {case.name for case in sample(split.train, _MOST_STUDIED, seed=0)} if studies else set()
    drawn = 0.0

    def progress(done: int, total: int) -> None:
        nonlocal drawn
        if done == total or time.monotonic() - drawn > _REDRAW_SECONDS:
            emit("progress", "Checking", done=done, total=total)
            drawn = time.monotonic()

    return check_split(split, settings, expected, progress, studied)
