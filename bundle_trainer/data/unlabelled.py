"""Choose the scans without a mask that a run may learn from: none of a validation or a test patient."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from bundle_trainer.data import splits
from bundle_trainer.data.case import Case, Finding, Listing, Split, marks_of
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


def unlike(scans: Sequence[Case], others: Sequence[Case], content: Callable[[Case], str | None]) -> tuple[Case, ...]:
    """Return the scans whose voxels are those of none of the others. A `content` of None equals no other."""
    known = {mark for case in others for mark in marks_of(content(case))}
    return tuple(case for case in scans if known.isdisjoint(marks_of(content(case))))


def with_only(split: Split, kept: tuple[Case, ...], reason: str) -> Split:
    """Leave out the other scans without a mask, and say why."""
    count = len(split.unlabelled) - len(kept)
    notes = [f"Left out: {plural(count, 'scan')} without a mask, {reason}."] if count else []
    return replace(split, unlabelled=kept, notes=(*split.notes, *notes))


def learning_from(
    split: Split, scans: Sequence[Case], held: Sequence[Case], more: Sequence[Case], settings: Settings, seed: int
) -> Split:
    """Give the split those scans that are of no patient who is `held` out. `more` are those of `--unlabelled`."""
    names = {case.name for case in held}
    copies = {main_path(case.fields) for case in more if case.name in names}  # Perhaps resampled.
    usable = [case for case in scans if main_path(case.fields) not in copies]
    usable = of_other_patients(usable, held, settings, split.grouped_by)
    if 0 < (count := count_patients(split.val)) < 3:
        note = f"The validation has {plural(count, 'patient')}, so its score is only a rough guide."
        split = replace(split, notes=(*split.notes, note))
    split = with_only(replace(split, unlabelled=tuple(scans)), tuple(usable), "of validation or test patients")
    chosen = splits.sample(usable, settings.limit or len(usable), seed)
    return replace(split, unlabelled=tuple(sorted(chosen, key=lambda case: case.name)))


def not_learning_from(split: Split, scans: Sequence[Case], settings: Settings, blames_bundle: bool) -> Split:
    """Say why training takes no scan without a mask, unless it was told to take none."""
    if scans and settings.unlabelled != "none":
        return left_out(split, scans, "Only a bundle that `bt` plans learns from those." * blames_bundle)
    if settings.unlabelled in ("none", ()):
        return split
    note = "--unlabelled adds no scan: those there have a mask, or lie in a folder for validation or testing."
    return replace(split, notes=(*split.notes, note))


def left_out(split: Split, scans: Sequence[Case], why: str) -> Split:
    names = first_few([case.name for case in scans], 3)
    message = f"Left out: {plural(len(scans), 'scan')} without a mask ({names}). {why}".strip()
    return replace(split, findings=(*split.findings, Finding("warning", None, message, UNUSED)))
