"""`--skip-bad`: find the faulty cases before any split is made, so that every fold leaves out the same ones."""

from collections.abc import Callable
from dataclasses import replace
from typing import Protocol

from bundle_trainer.data.case import Finding, Split
from bundle_trainer.data.checks.check import Check
from bundle_trainer.data.wording import lines, plural
from bundle_trainer.errors import InputError

Judge = Callable[[Split], Check]


class Gather(Protocol):
    def __call__(self, *, without: frozenset[str]) -> Split: ...


def find_faults(whole: Split, judge: Judge) -> tuple[Finding, ...]:
    """Return the reasons to leave cases out. A second copy of a scan is one, since a split might part the two."""
    findings = judge(whole).findings
    faults = [one for one in findings if one.case and (one.severity == "error" or one.kind == "repeat")]
    names = {case.name for case in (*whole.train, *whole.val)}
    if 2 * len(faulty := names & {one.case for one in faults}) > len(names):
        listing = "".join(f"\n  {line}" for line in lines((replace(one, severity="error") for one in faults), "error"))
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
