"""Find the patients that are, or may be, on two sides of a split."""

import math
import os
import re
import shlex
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from statistics import median

from bundle_trainer.data.case import Case, Finding
from bundle_trainer.data.groups import NO_GROUPS, assign_groups, cells_of, patient_field
from bundle_trainer.data.identities import (
    BY_FOLDERS,
    FEWEST_NAMED,
    FEWEST_SUGGESTED,
    PatientIds,
    dicom_facts,
    identify,
    is_source,
    says_patient,
)
from bundle_trainer.data.names import main_path, plain, scan_suffix, stem, words
from bundle_trainer.data.patient_names import (
    fields_in_names,
    grouped_by_ids,
    grouped_by_names,
    is_an_id,
    stated_patient,
    unpadded,
)
from bundle_trainer.errors import InputError
from bundle_trainer.settings import Settings
from bundle_trainer.wording import plural

_IDENTIFIER = re.compile(r".*(id|uid|no|nr|number|code|key|name|ref|accession)|case|study|exam|record|lesion|volume")
_VOLUMES = (".nii.gz", ".nii", ".nrrd", ".nhdr", ".mha", ".mhd")
_ORIGINS = ("slide", "video", "image", "file", "volume", "scan")
# What else a column's values repeat for.
_ATTRIBUTES = re.compile(
    r"age|sex|gender|date|year|month|time|site|cent(er|re)|hospital|institution|vendor|scanner|manufacturer|model|cohort"
    r"|source|slice|frame|instance|view|position|modality|sequence|protocol|weight|height|width|bmi|size|spacing|thickness"
    r"|rows|columns|grade|stage|score|class|label|diagnos|finding|type|fold|split|rater|reader|annotator|visit|follow|count"
    r"|locali|location|region|anatom|device|descri|resolution|race|ethnic|rad$|radiologist"
)


def groups_on_both_sides(train: Sequence[Case], val: Sequence[Case], settings: Settings) -> list[Finding]:
    """Report groups that a given division puts on both sides."""
    if settings.group_by == NO_GROUPS:  # The check finds the same image on both sides.
        return []
    trained = {case.group: case for case in train if case.group is not None}
    if _are_numbered_anew(train, val):
        return []
    remedy = "Move one of them, or let --val-split divide the cases."
    remedy += "" if settings.group_by else " If they are of two patients, pass --group-by none."
    return [
        Finding(
            "error",
            case.name,
            f"It is in validation, but {trained[group].name} of the same group, {group}, trains. {remedy}",
            "group on both sides",
        )
        for group, case in {
            case.group: case for case in sorted(val, key=lambda case: case.name) if case.group is not None
        }.items()
        if group in trained
    ]


def patients_in_test(
    train: Sequence[Case], tested: Sequence[Case], settings: Settings, grouped_by: str | None
) -> Iterator[Finding]:
    if shared := sorted(set(shared_patients(train, tested, settings, grouped_by).values())):
        found = f"{plural(len(shared), 'patient')} of the test cases would be trained on, such as {shared[0]}."
        remedy = "Move their cases to one side. If those are other patients, pass --group-by none."
        yield Finding("error", None, f"{found} {remedy}", "patients")


def shared_patients(
    train: Sequence[Case], others: Sequence[Case], settings: Settings, grouped_by: str | None
) -> dict[int, str]:
    """Return, by its place, the patient of each other case who is trained on. `grouped_by` is that of `train`."""
    if not (train and others) or settings.group_by == NO_GROUPS:
        return {}
    cases = [replace(case, group=None, stack=None) for case in (*train, *others)]
    for patients in _ways_to_tell(cases, len(train), settings, grouped_by):
        trained = set(patients[: len(train)]) - {""}
        if shared := {place: own for place, own in enumerate(patients[len(train) :]) if own in trained}:
            return shared
    return {}


def _ways_to_tell(cases: list[Case], trained: int, settings: Settings, grouped_by: str | None) -> Iterator[list[str]]:
    """Yield each case's patient. Folders count only where they have grouped the training cases."""
    images = [main_path(case.fields) or "" for case in cases]
    if not settings.group_by and all(keys := [patient_field(side) for side in (cases[:trained], cases[trained:])]):
        # Two tables may each have their own title for it.
        own = [replace(case, fields={"id": case.fields.get(str(keys[at >= trained]))}) for at, case in enumerate(cases)]
        yield cells_of(own, "id")
    if settings.group_by or all(patient_field(side) for side in (cases[:trained], cases[trained:])):
        with suppress(InputError):  # The test cases may be named otherwise.
            yield [case.group or "" for case in assign_groups(cases, settings.group_by)[0]]
        return
    start = len(os.path.commonpath(images)) if all(images) else 0
    stated = [unpadded(stated_patient(image[start:]) or "") for image in images]
    if all(stated) or len(set(stated) - {""}) > 1:  # A lone `PT-14` among other names is a class or a cohort.
        yield stated
    yield [_id_in(image[start:]) for image in images]
    identities = identify(cases, (*settings.data, *settings.val_data), dicom_facts(cases))
    if grouped_by == identities.sign or identities.sign != BY_FOLDERS:
        yield [identities.patients.get(image, "") for image in images]
    if named := grouped_by_names(cases, identities):
        yield [] if _are_numbered_anew(named[:trained], named[trained:]) else [case.group or "" for case in named]
    for named, _ in grouped_by_ids(cases, identities):
        yield [case.group or "" for case in named]


def _id_in(path: str) -> str:
    """A name that starts with that of its folder, as `GLIOMA/GLIOMA_001` does, only counts."""
    parts = list(map(stem, Path(path).parts))
    ids = ((at, part) for at, part in enumerate(parts) if is_an_id(part))
    return next((part for at, part in ids if not (at and words(part)[0] in words(parts[at - 1]))), "")


def _are_numbered_anew(one: Sequence[Case], other: Sequence[Case]) -> bool:
    """The same names on both sides show that each numbers its files anew."""
    first, second = (
        {stem(case.stack) for case in side if case.stack and not _is_stated(str(case.group))} for side in (one, other)
    )
    return 2 * len(first & second) > min(len(first), len(second))


def _is_stated(group: str) -> bool:
    return bool(stated_patient(group)) or is_an_id(group)


def ask_of_columns(train: Sequence[Case], other: Sequence[Case], side: str, only_wider: bool) -> Iterator[Finding]:
    """Stop at a column of unknown meaning whose values repeat as patients' do, and lie on both sides.

    Where the patients seem certain, it takes a column that joins them, and never parts one.
    """
    cases = (*train, *other)
    for key in sorted({key for case in cases for key in case.fields} - {"image", "label"}):
        if not all(isinstance(case.fields.get(key, ""), str | int | None) for case in cases):
            continue
        cells = cells_of(cases, key)
        shared = sorted(set(cells[: len(train)]).intersection(cells[len(train) :]) - {""})
        pairs = {(case.group, cell) for case, cell in zip(cases, cells, strict=True) if case.group}
        is_wider = bool(pairs) and len(pairs) == len({group for group, _ in pairs})
        if shared and (is_wider or not only_wider) and _repeats_like_patients(key, Counter(filter(None, cells))):
            remedy = f"--group-by {shlex.quote(key)}"
            remedy = (
                f"Pass {remedy}, which also keeps each present group together."
                if is_wider
                else f"If they tell patients, pass {remedy}. If not, pass --group-by none."
            )
            message = (
                f"The values of {key} repeat as those of patients do, and {shared[0]} is in both training and "
                f"{side}. {remedy}"
            )
            yield Finding("error", None, message, "patients")


def ask_of_names(train: Sequence[Case], val: Sequence[Case], known: PatientIds, any_words: bool) -> list[Finding]:
    """Stop at a field of the names that may tell the patients, but cuts across the groups or has too few values."""
    cases = (*train, *val)
    for field, cells in fields_in_names(cases, known) if val else ():
        pairs = {(cell, case.group) for case, cell in zip(cases, cells, strict=True) if cell}
        is_open = any_words if field.kind == "words" else len(pairs) > len({cell for cell, _ in pairs})
        shared = sorted(set(cells[: len(train)]).intersection(cells[len(train) :]) - {""})
        if shared and is_open and (field.kind != "numbers" or _outnumber_groups(cells, cases)):
            regex = "with a regex for it" if known.sign == BY_FOLDERS else shlex.quote(field.regex)
            message = (
                f"A part of the names repeats as patients do, and {shared[0]} is in both training and validation. "
                f"If that is a patient, pass --group-by {regex}. If not, pass a regex that captures "
                "the patient, or --group-by none."
            )
            return [Finding("error", None, message, "patients")]
    return []


def _outnumber_groups(cells: Sequence[str], cases: Sequence[Case]) -> bool:
    """Tell whether the 638 in `005-638` is more like a patient than the 5, which only counts.

    Slices, tiles and frames follow each other at a steady step, and are no volumes.
    """
    groups = {case.group or "" for case in cases}
    if not all(map(str.isdecimal, (*groups, *cells))) or max(map(int, groups)) > len(groups):
        return False
    numbers = sorted(set(map(int, cells)))
    if numbers[0] < 100 or not len(groups) < len(numbers) <= len(cells) / 1.5:
        return False
    steps = [later - earlier for earlier, later in pairwise(numbers)]
    are_volumes = all(scan_suffix(main_path(case.fields) or "") in _VOLUMES for case in cases)
    return are_volumes or median(steps) > math.gcd(*steps)


def ask_of_largest_group(cases: Sequence[Case]) -> list[Finding]:
    """Stop at a start of the names that so many share that it may be a site's, and would decide the split."""
    sizes = Counter(case.group or case.name for case in cases)
    ((group, size),) = sizes.most_common(1)
    if size <= max(len(cases) / 4, 5 * median(sizes.values()), 10) or _is_stated(group):
        return []
    message = (
        f"The names of {size:,} of the {len(cases):,} cases share {group}, which may be a patient or a site. "
        "Pass --group-by with a regex that captures the patient, or --group-by none if no patient has two cases."
    )
    return [Finding("error", None, message, "patients")]


def _repeats_like_patients(key: str, counts: Counter[str]) -> bool:
    parts = words(key)
    is_id = parts[-1:] in (["id"], ["label"], ["patient"], ["subject"]) and (
        says_patient(key) or parts[0] in ("source", "visit", "sequence") or "case" in parts
    )
    is_id = is_id or (parts[:1] in (["source"], ["original"], ["parent"]) and parts[-1] in _ORIGINS)
    is_attribute = any(map(_ATTRIBUTES.match, parts)) or plain(key).endswith(("age", "date")) or len(key) < 2
    if is_attribute and not is_id:
        return False
    if not is_id and any(value.startswith(os.sep) or re.fullmatch(r"-?\d*[.,]\d*[1-9]\d*", value) for value in counts):
        return False
    if all(map(says_patient, counts)):
        return len(counts) > 1
    is_small = all(re.fullmatch(r"-?\d{1,3}(\.0)?", value) for value in counts)
    is_coded = not is_small and all(re.fullmatch(r"\D*\d\d+\D?|.*\d{5}.*|\w+[-_]\d{3}.*", value) for value in counts)
    if is_coded or is_id or says_patient(key) or _IDENTIFIER.fullmatch(plain(key)):
        return len(counts) >= FEWEST_SUGGESTED and not all(map(is_source, counts))
    # Patients are counted from the start, or have about as many cases each. Scores do neither.
    if is_small and min(map(float, counts)) % 100 > 2 and len(set(counts.values())) > 1:
        return False
    return len(counts) >= max(FEWEST_NAMED, counts.total() / len(counts))
