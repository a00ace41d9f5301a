"""The cases of `--data`, on their sides and checked."""

import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Protocol

from bundle_trainer.data.case import Finding, Split, finding_lines
from bundle_trainer.data.channels.naming import Channels
from bundle_trainer.data.checks.check import Check, check_split
from bundle_trainer.data.expectations import Expectations
from bundle_trainer.data.gather import gather_split
from bundle_trainer.data.splits import sample
from bundle_trainer.errors import InputError
from bundle_trainer.events import emit
from bundle_trainer.settings import Settings
from bundle_trainer.wording import plural

_REDRAW_SECONDS = 0.1
# A planner learns little more from the anatomy of further cases.
_MOST_STUDIED = 100
Judge = Callable[[Split], Check]


class DataError(InputError):
    """The check found errors. `check` holds every finding."""

    def __init__(self, check: Check, verb: str = "train") -> None:
        listing = "".join(f"\n  {line}" for line in finding_lines(check.findings, "error"))
        found = plural(len(check.errors), "error")
        remedy = f"Mend that, or pass --no-check to {verb} regardless."
        if 2 * len({one.case for one in check.errors}) <= len(check.split.train + check.split.val) and all(
            one.case and one.kind != "group on both sides" for one in check.errors
        ):
            remedy = f"Mend that, leave those cases out with --skip-bad, or pass --no-check to {verb} regardless."
        super().__init__(f"The data has {found}:{listing}\n{remedy}")
        self.check = check
        self.details = check.to_json()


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
    gather = partial(gather, label_kind=expected.labels.listed_kind, outputs=expected.columns)
    if not settings.skip_bad:
        return gather(settings, validate=validate)
    whole = settings.replace(data=(*settings.data, *settings.val_data), val_data=(), limit=None)
    faults = find_faults(
        gather(whole, validate=False), lambda split: checked_with_progress(split, settings, expected, studies)
    )
    return without_faults(partial(gather, settings, validate=validate), faults)


def checked_with_progress(split: Split, settings: Settings, expected: Expectations, studies: bool = False) -> Check:
    studied = {case.name for case in sample(split.train, _MOST_STUDIED, seed=0)} if studies else set()
    drawn = 0.0

    def progress(done: int, total: int) -> None:
        nonlocal drawn
        if done == total or time.monotonic() - drawn > _REDRAW_SECONDS:
            emit("progress", "Checking", done=done, total=total)
            drawn = time.monotonic()

    return check_split(split, settings, expected, progress, studied)


class Gather(Protocol):
    def __call__(self, *, without: frozenset[str]) -> Split: ...


def find_faults(whole: Split, judge: Judge) -> tuple[Finding, ...]:
    """Return the reasons to leave cases out. A second copy of a scan is one, since a split might part the two."""
    findings = judge(whole).findings
    faults = [one for one in findings if one.case and (one.severity == "error" or one.kind == "repeat")]
    names = {case.name for case in (*whole.train, *whole.val)}
    if 2 * len(faulty := names & {one.case for one in faults}) > len(names):
        listing = "".join(
            f"\n  {line}" for line in finding_lines((replace(one, severity="error") for one in faults), "error")
        )
        raise InputError(
            f"{len(faulty):,} of {plural(len(names), 'case')} are faulty, and --skip-bad leaves out at most half:"
            f"{listing}"
        )
    return tuple(faults)


def without_faults(gather: Gather, faults: tuple[Finding, ...]) -> Split:
    """Return the split of the other cases, with a warning for each that is left out."""
    names = frozenset(str(fault.case) for fault in faults)
    split = gather(without=names)
    told = [Finding("warning", one.case, f"Left out. {one.message}", f"skipped {one.kind}") for one in faults]
    rest = [finding for finding in split.findings if finding.case not in names]
    return replace(split, findings=(*told, *rest), skipped=faults)
