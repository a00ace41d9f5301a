"""Guess from their names which scans are one patient's."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace

from bundle_trainer.data.case import Case
from bundle_trainer.data.groups import cells_of, in_groups
from bundle_trainer.data.identities import (
    BY_FOLDERS,
    BY_NAMES,
    BY_PARTS,
    BY_STARTS,
    FEWEST_NAMED,
    FEWEST_SUGGESTED,
    PatientIds,
    are_patients,
    is_source,
    numbers_others,
    says_patient,
)
from bundle_trainer.data.name_fields import NameField, is_one_word_mostly, joined_by_fields, repeating_fields
from bundle_trainer.data.names import form_of, main_path, naming_path, plain, stem, words
from bundle_trainer.data.occasions import YEAR_FIRST, are_times, names_occasion, without_occasions

_COUNTING = {"im", "img", "image", "dsc", "scan", "ct", "mr", "mri", "us", "cxr", "normal", "covid", "train", "test"}
_NAMED = re.compile(
    r"(?i)TCGA[-_][^\W_]{2}[-_][^\W_]{4}|\d{3}_S_\d{4}"
    r"|(?:(?<![a-z])|(?-i:(?=[A-Z])))(?:patient|subject|participant|mrn)[-_ ]?\d+"
    r"|(?<![a-z\d])(?:pat|pt|p|subj|sub|case)[-_ ]?\d++(?![a-z]+\d+[a-z]+\d)"
)
_ID_TITLE = re.compile(r"(scan|mri?|ct|image|study|session|exam|case|series|visit|sample|record)?(id|name|code)")
_UID = re.compile(r"\d+(\.\d+){4,}")
_MOST_SCHEMES = 8


def grouped_by_names(cases: Sequence[Case], known: PatientIds, freely: bool = False) -> list[Case] | None:
    """Join the cases whose files or folders are named like `patient001_frame01`. Return None if no two are.

    A needless group costs almost nothing, as long as it is not taken for the slices of one volume.
    """
    units, names = _names_of(cases, known)
    return _in_suggested_groups(cases, units, _patients_in(names, _count_classes(cases), freely))


def fields_in_names(cases: Sequence[Case], known: PatientIds) -> Iterator[tuple[NameField, list[str]]]:
    """Yield each field that may tell the patients, with its value in each case."""
    units, names = _names_of(cases, known)
    are_ids = all(map(is_an_id, names.values()))  # The word in `CHUM-001` is a site.
    for field in _fields(names, _count_classes(cases)):
        if not (are_ids and field.kind == "words"):
            yield field, [field.values.get(unit, "") for unit in units]


def _names_of(cases: Sequence[Case], known: PatientIds) -> tuple[list[str], dict[str, str]]:
    """Return the file or folder that stands for each case, and the names of those whose patient is not certain."""
    images = [main_path(case.fields) or case.name for case in cases]
    folders = known.patients if known.sign == BY_FOLDERS and not _are_within(known, images) else {}
    units = [folders.get(image, image) for image in images]
    return units, {
        unit: stem(folders.get(image) or naming_path(case.fields) or image)
        for case, image, unit in zip(cases, images, units, strict=True)
        if not (known.is_certain and image in known.patients)
    }


def _patients_in(names: Mapping[str, str], classes: int, freely: bool = False) -> dict[str, str]:
    return joined_by_fields(_starts_by_scheme(names, classes), names, _fields(names, classes), freely)


def _fields(names: Mapping[str, str], classes: int) -> list[NameField]:
    """Where most names say who the patient is, their other fields do not."""
    unsaid = {unit: name for unit, name in names.items() if not stated_patient(name)}
    names = unsaid if 2 * len(unsaid) < len(names) else names
    return list(
        repeating_fields({unit: _UID.sub(lambda uid: plain(uid[0]), name) for unit, name in names.items()}, classes)
    )


def grouped_by_ids(cases: Sequence[Case], known: PatientIds) -> Iterator[tuple[list[Case], str]]:
    """Yield the cases as joined by each column of ids such as `OAS2_0001_MR1`, and that sign."""
    keys = sorted({key for case in cases for key in case.fields if _ID_TITLE.fullmatch(plain(key))})
    columns = {f"{BY_STARTS} their {key}": cells_of(cases, key) for key in keys if not known.is_certain}
    if known.sign == BY_PARTS:
        columns[f"{BY_STARTS} {BY_PARTS}"] = [known.patients.get(main_path(case.fields) or "", "") for case in cases]
    for sign, cells in columns.items():
        # A UID starts with its maker's number, and a path is no id.
        ids = {cell: cell for cell in cells if cell and not (cell.startswith("/") or _UID.fullmatch(cell))}
        if grouped := _in_suggested_groups(cases, cells, _patients_in(ids, _count_classes(cases))):
            yield grouped, sign


def _in_suggested_groups(cases: Sequence[Case], units: Sequence[str], starts: Mapping[str, str]) -> list[Case] | None:
    if not starts:
        return None
    return [
        replace(case, group=starts[unit], stack=case.group or main_path(case.fields) or case.name)
        if unit in starts
        else case
        for case, unit in zip(cases, units, strict=True)
    ]


def _count_classes(cases: Sequence[Case]) -> int:
    return len({label for case in cases if isinstance(label := case.fields.get("label"), int)})


def _starts_by_scheme(names: Mapping[str, str], classes: int) -> dict[str, str]:
    """Cut all names alike. Then cut by themselves those of each site or naming scheme that this has joined none of."""
    starts = _starts(names, classes)
    ways: list[Callable[[str], object]] = [
        lambda unit: tuple(filter(is_source, unit.split(os.sep)[:-1])),  # noqa: PTH206
        lambda unit: re.split(r"[\W\d_]", names[unit])[0].lower(),
        lambda unit: form_of(re.sub(r"[^\W\d_]+", "a", names[unit])),
        lambda unit: form_of(names[unit]),
    ]
    for scheme_of in ways:
        schemes: dict[object, dict[str, str]] = defaultdict(dict)
        for unit, name in names.items():
            schemes[scheme_of(unit)][unit] = name
        usual = sorted(schemes.values(), key=len)[-_MOST_SCHEMES:]
        if len(usual) > 1 and sum(map(len, usual)) >= 0.95 * len(names):  # Random names have forms without end.
            for own in usual:
                if len({starts.get(unit, unit) for unit in own}) == len(own):
                    starts |= _starts(own, classes)
    return starts


def _starts(names: Mapping[str, str], classes: int) -> dict[str, str]:
    """Return the first way to cut that joins some names. No more groups than there are classes name those."""
    ways = _ways_to_cut(names) if names else ()
    for starts in (starts for starts in ways if not is_one_word_mostly(starts.values())):
        if 1 < len(set(starts.values())) < len(starts) and len({starts.get(unit) for unit in names}) > classes:
            return starts
    return {}


def _are_within(folders: PatientIds, images: Sequence[str]) -> bool:
    """Tell whether these folders each hold several patients, since the files' names say so and theirs do not."""
    stated = {(folders.patients.get(image), stated_patient(stem(image))) for image in images}
    names = set(folders.patients.values())
    return all(own for _, own in stated) and len(stated) >= 2 * len(names) and not any(map(says_patient, names))


def _ways_to_cut(names: Mapping[str, str]) -> Iterator[dict[str, str]]:
    """Yield the part of each name that may tell its patient: one that says so, else its start."""
    # An augmented copy belongs wherever its original does.
    copies = _copies(set(names.values()))
    if 4 * len(copies) > len(names):
        originals = {unit: copies.get(name, name) for unit, name in names.items()}
        for starts in _ways_to_cut({name: name for name in originals.values()}):
            yield {unit: starts.get(name, name) for unit, name in originals.items()}
        yield originals
    stated = {unit: found for unit, name in names.items() if (found := stated_patient(name))}
    if 2 * len(stated) > len(names):
        spelled = {unpadded(name): name for name in sorted(stated.values(), reverse=True)}
        rest = {unit: name for unit, name in names.items() if unit not in stated}  # Another source, perhaps.
        others = (starts for starts in _by_form(rest) if len(set(starts.values())) < len(starts))
        yield next(others, {}) | {unit: spelled[unpadded(name)] for unit, name in stated.items()}
        return
    yield from _by_form(names)


def _by_form(names: Mapping[str, str]) -> Iterator[dict[str, str]]:
    dated = list(filter(YEAR_FIRST.match, names.values()))
    # Numbers that are more varied than what follows them are no years.
    are_dated = len(dated) > 0.8 * len(names) and len({name[:4] for name in dated}) < len({name[5:] for name in dated})
    bare = {unit: without_occasions(name, are_dated) for unit, name in names.items()}
    after_dates = _cut(names, r"(?:19|20)\d\d[-_.]?[01]\d[-_.]?[0-3]\d[-_ ]+([^\W\d_]+(?:[-_, ]+[^\W\d_]+)+)$")
    yield from _if_fewer({unit: without_occasions(name) for unit, name in after_dates.items()}, names)
    yield from _by_start(bare)
    if len(set(bare.values())) < len(set(names.values())):
        yield from _by_surname(bare)
    if len(distinct := set(bare.values())) >= FEWEST_SUGGESTED and (
        len(distinct) < len(set(names.values())) or _lie_by_occasion(names)
    ):
        yield bare
    yield from _by_surname(names)


def _by_surname(names: Mapping[str, str]) -> Iterator[dict[str, str]]:
    # The letters in `A0S9V9` or `SOB_B-14-2523` only start a code.
    starts = _cut(names, r"([^\W\d_]+(?:[_\- ][^\W\d_]+)*)[_\- (]*(?!\d+[A-Za-z]+\d|\d\d-\d{4})\d")
    counts = Counter(starts.values())
    if len(counts) >= FEWEST_NAMED and are_patients(counts):
        yield starts


def _lie_by_occasion(names: Mapping[str, str]) -> bool:
    """Tell `pre/017` and `post/017` from folders that each count anew."""
    folders = defaultdict(list)
    for unit, name in names.items():
        folders[name].append(set(unit.split(os.sep)[:-1]))  # noqa: PTH206
    apart = {part for own in folders.values() for part in set.union(*own) - set.intersection(*own)}
    return bool(apart) and (are_times(apart) or any(map(names_occasion, apart)) or all(map(is_an_id, folders)))


def is_an_id(name: str) -> bool:
    """Tell `LIDC-IDRI-0001` from `IMG_0001` or `normal (1)`, which any folder may count anew."""
    letters = re.fullmatch(r"([A-Z]+[-_]?){1,3}\d{3,}", name) and words(name)[:-1]
    is_record = re.fullmatch(r"[1-9](?!0{2})\d{5,}", name)  # Nobody counts a folder's files from there.
    return bool(is_record or (letters and not _COUNTING.intersection(letters)))


def _by_start(names: Mapping[str, str]) -> Iterator[dict[str, str]]:
    yield from _if_fewer(_cut(names, r"[^_]*_([\da-f]{8,}(?=_)|(?i:id)\d+)"), names)  # An id in second place.
    yield from _if_fewer(_cut(names, r"((?:[A-Za-z]+\d+){2}[A-Za-z]{3,})_"), names)
    for count in (1, 2, 3):
        starts = _past_cohorts(_cut(names, rf"((?:\D*\d++){{{count}}})[A-Za-z]{{0,2}}(?:$|[_\-. ])"), names)
        distinct = set(starts.values())
        if len(distinct) >= FEWEST_SUGGESTED and not all(map(numbers_others, distinct)):
            # Equal names in different folders show only that each folder counts anew.
            yield starts if len(distinct) < len({names[unit] for unit in starts}) else {}
            break
    for pattern in (r"([A-Za-z]+\d[^_]*)_", r"(?=.*\d.*[_\-. ])(.+)[_\-. ][A-Za-z]*\d+$"):  # Any id before a number.
        yield from _if_fewer(_past_cohorts(_cut(names, pattern), names), names)


def _past_cohorts(starts: dict[str, str], names: Mapping[str, str]) -> dict[str, str]:
    """The number in `ISPY2_100899` or `SOB_B-14-2523` is a cohort's: it hardly varies, and a record's follows."""
    forms = Counter(map(form_of, set(starts.values())))
    rare = {unit: start for unit, start in starts.items() if forms[form_of(start)] < FEWEST_SUGGESTED}
    records = {unit: found for unit in rare if (found := re.match(r"\D+(\d{4,})", names[unit][len(rare[unit]) :]))}
    numbers = {re.sub(r"\D", "", rare[unit]) for unit in records}
    pairs = {(rare[unit], found[1]) for unit, found in records.items()}
    if len(numbers) >= FEWEST_SUGGESTED or len({record for _, record in pairs}) < 0.9 * len(pairs):
        return starts  # They count patients, or each counts its scans anew.
    return starts | {unit: rare[unit] + found[0] for unit, found in records.items()}


def _if_fewer(starts: dict[str, str], names: Mapping[str, str]) -> Iterator[dict[str, str]]:
    distinct = set(starts.values())
    are_fewer = FEWEST_SUGGESTED <= len(distinct) < len({names[unit] for unit in starts})
    if are_fewer and not all(map(numbers_others, distinct)):
        yield starts


def _copies(names: Collection[str]) -> dict[str, str]:
    """Return the name that each other holds with something before or after it, as `rot90_a12` holds `a12`."""
    found = {}
    for name in names:
        gaps = [gap.start() for gap in re.finditer(r"[_\-. ]", name)]
        parts = [*(name[at + 1 :] for at in gaps), *(name[:at] for at in gaps)]
        if held := [part for part in parts if len(part) > 2 and part in names]:
            found[name] = min(held, key=len)
    return found


def stated_patient(name: str) -> str | None:
    """Return `patient001` for `patient001_frame01`, and the whole number for `p10/p10000032`."""
    found = _NAMED.findall(name)
    return max((own for own in found if own.startswith(found[0])), key=len, default=None)


def unpadded(name: str) -> str:
    return re.sub(r"(?<!\d)0+(?=\d)", "", plain(name))


def _cut(names: Mapping[str, str], pattern: str) -> dict[str, str]:
    """A few odd names do not hide a rule that all others follow."""
    starts = {unit: match[1] for unit, name in names.items() if (match := re.match(pattern, name))}
    return starts if len(starts) >= 0.8 * len(names) else {}


def with_found_patients(cases: list[Case], identities: PatientIds, freely: bool) -> tuple[list[Case], str | None]:
    """Group the cases if some patient has several, and return what told the patients."""
    sign = None
    if identities.joins_scans:
        cases, sign = in_groups(cases, identities.patients), identities.sign
    by_names = grouped_by_names(cases, identities, freely and not sign)
    if by_names and (sign != BY_PARTS or _joins_groups(by_names, cases)):
        cases, sign = by_names, f"{sign} and {BY_NAMES}" if identities.is_certain else BY_NAMES
    wider = (each for each in grouped_by_ids(cases, identities) if _joins_groups(each[0], cases))
    return next(wider, (cases, sign))


def _joins_groups(new: Sequence[Case], old: Sequence[Case]) -> bool:
    """Tell whether these groups are fewer than the old ones, and part none of them."""
    pairs = {(one.group or at, other.group or at) for at, (one, other) in enumerate(zip(new, old, strict=True))}
    return len({own for own, _ in pairs}) < len({own for _, own in pairs}) == len(pairs)


def with_wider_patients(cases: list[Case], identities: PatientIds, field: str) -> tuple[list[Case], str]:
    """A patient's field may count scans, visits or eyes. Then headers or its values' starts know better."""
    count = len({case.group for case in cases})
    if count == len(cases) and identities.is_certain:
        return in_groups(cases, identities.patients), str(identities.sign)
    ending = r"(?<=\d)[-_ ][A-Za-z]+\d+$" if count == len(cases) else r"(?<=\d)[-_ ][MVW]\d\d?$"
    starts = [without_occasions(re.sub(ending, "", str(case.group))) for case in cases]
    if not all(case.group for case in cases) or not FEWEST_SUGGESTED <= len(set(starts)) < count:
        return cases, field
    return [replace(case, group=start, stack=case.group) for case, start in zip(cases, starts, strict=True)], field
