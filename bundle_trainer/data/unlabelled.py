"""Choose the scans without a mask that a run may learn from: none of a validation or a test patient."""

from collections.abc import Sequence
from dataclasses import replace

from bundle_trainer.data.case import Case, Finding, Listing, Split
from bundle_trainer.data.expectations import Expectations
from bundle_trainer.data.leaks import shared_patients
from bundle_trainer.data.names import main_path, paths
from bundle_trainer.settings import Settings
from bundle_trainer.wording import first_few, plural

UNUSED = "skipped unlabelled"


def unlabelled_places(cases: Sequence[Case], expected: Expectations) -> set[int]:
    """Return the positions of the scans that lack a mask where others have one. A bundle may need none of a list."""
    if not expected.label_is_mask or not any(paths(case.fields.get("label")) for case in cases):
        return set()
    needs_masks = expected.no_bundle or "label" in expected.fields
    return {
        place
        for place, case in enumerate(cases)
        if case.fields.get("label") in (None, "") and (needs_masks or not case.origin)
    }


def set_apart(listing: Listing, places: set[int], fold: int | None) -> tuple[Listing, list[Case], list[Case]]:
    """Return the labelled cases, the other scans, and those of them that the data itself keeps for validation."""
    reserved = {
        *listing.held_out,
        *(at for number, sides in listing.folds.items() if number == fold for at in sides.val),
    }
    scans = {place: without_label(listing.cases[place]) for place in sorted(places)}
    labelled = listing.only(place for place in range(len(listing.cases)) if place not in places)
    return labelled, list(scans.values()), [case for place, case in scans.items() if place in reserved]


def without_label(case: Case) -> Case:
    return replace(case, fields={key: value for key, value in case.fields.items() if key != "label"})


def with_more(scans: Sequence[Case], more: Sequence[Case], labelled: Sequence[Case]) -> list[Case]:
    """Add those of `more` that are new, under names that no other case has."""
    known = [*labelled, *scans]
    files, names = {main_path(case.fields) for case in known}, {case.name for case in known}
    new = (without_label(case) for case in more if main_path(case.fields) not in files)
    return [*scans, *(replace(case, name=f"unlabelled/{case.name}") if case.name in names else case for case in new)]


def of_other_patients(
    scans: Sequence[Case], held: Sequence[Case], settings: Settings, grouped_by: str | None
) -> list[Case]:
    """Return the scans that share neither their file nor their patient with a case that is `held` out."""
    marks = {mark for case in held for mark in (main_path(case.fields), case.group)} - {None}
    shared = shared_patients(held, scans, settings, grouped_by)
    return [
        case
        for place, case in enumerate(scans)
        if place not in shared and marks.isdisjoint((main_path(case.fields), case.group))
    ]


def count_patients(cases: Sequence[Case]) -> int:
    return len({case.group or (case.name,) for case in cases})


def left_out(split: Split, scans: Sequence[Case], why: str) -> Split:
    names = first_few([case.name for case in scans], 3)
    message = f"Left out: {plural(len(scans), 'scan')} without a mask ({names}). {why}".strip()
    return replace(split, findings=(*split.findings, Finding("warning", None, message, UNUSED)))
