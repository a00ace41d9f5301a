"""Tell whose scan each case is, from what the data itself says: BIDS's names, DICOM's headers, or its folders."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bundle_trainer.data.case import Case, DicomFacts, Finding
from bundle_trainer.data.channels.clues import modality, tokens
from bundle_trainer.data.formats.dicom import is_dicom, is_image, read_header
from bundle_trainer.data.groups import assign_groups
from bundle_trainer.data.layouts.pairing import names_role
from bundle_trainer.data.names import main_path, scan_suffix, side_of, visible_files, words
from bundle_trainer.errors import InputError
from bundle_trainer.extras import MissingExtra
from bundle_trainer.wording import plural

_SUBJECT = re.compile(r"(?:^|[/_])(sub-[A-Za-z0-9]+)(?=[/_.]|$)")
# Where a scan was made. Each of these may number its patients anew.
_SOURCES = {"site", "center", "centre", "hospital", "institution", "vendor", "scanner", "cohort", "dataset", "task"}
# What else a folder or a file may be numbered by.
_NO_PATIENT = _SOURCES | {
    *("images", "imgs", "data", "part", "batch", "chunk", "shard", "set", "subset", "fold", "split", "version"),
    *("class", "grade", "stage", "type", "rater", "observer", "view", "ch", "phase", "frame", "slice"),
    *("ses", "session", "visit", "day", "week", "year", "time", "timepoint"),
}
_PATIENT = {"p", "pt", "pat", "patient", "sub", "subj", "subject", "participant"}
BY_FOLDERS = "their folders"
_YEAR = re.compile(r"(19|20)\d\d")
# Fewer folders without numbers are more likely views or organs, and fewer numbers in names more likely sites.
_FEWEST_NAMED, _FEWEST_SUGGESTED = 5, 4


@dataclass(frozen=True)
class PatientIds:
    """The patient of each image, by its path, and the `sign` that told them."""

    patients: Mapping[str, str]
    sign: str | None = None


def dicom_facts(cases: Sequence[Case]) -> dict[str, DicomFacts]:
    """Read one header for each image that is DICOM."""
    found = {}
    for image in {main_path(case.fields) or "" for case in cases}:
        if image and scan_suffix(image) in ("", ".dcm") and (header := _first_header(Path(image))) is not None:
            found[image] = DicomFacts(*(str(header.get(tag) or "").strip() for tag in ("PatientID", "Modality")))
    return found


def _first_header(path: Path) -> Any:
    try:
        files = visible_files(path) if path.is_dir() else [path]
        headers = (read_header(file) for file in files if is_dicom(file))
        return next(filter(is_image, headers), None)
    except MissingExtra:
        raise
    except Exception:  # The check names a damaged file together with every other fault.
        return None


def identify(cases: Sequence[Case], sources: Sequence[Path], headers: Mapping[str, DicomFacts]) -> PatientIds:
    """Return the first sign that gives some patient several scans, or else the first that tells patients apart."""
    labels = {image: case.fields.get("label") for case in cases if (image := main_path(case.fields))}
    signs = {
        "the sub- in their names": {image: found[-1] for image in labels if (found := _SUBJECT.findall(image))},
        "DICOM's PatientID": {image: facts.patient for image, facts in headers.items() if facts.patient},
        BY_FOLDERS: _by_folder(labels, sources),
    }
    # An export that is made anonymous may give everybody the same name.
    telling = [PatientIds(patients, sign) for sign, patients in signs.items() if len(set(patients.values())) > 1]
    shared = (each for each in telling if len(set(each.patients.values())) < len(each.patients))
    return next(shared, telling[0] if telling else PatientIds({}))


def _by_folder(labels: Mapping[str, Any], sources: Sequence[Path]) -> dict[str, str]:
    """Look at each source by itself, since two of them may lie at different depths."""
    roots = [f"{path if path.is_dir() else path.parent}{os.sep}" for path in sources]
    by_root = defaultdict(list)
    for image in labels:
        by_root[max((root for root in roots if image.startswith(root)), key=len, default="")].append(image)
    patients: dict[str, str] = {}
    for images in by_root.values():
        classes = len({labels[image] for image in images if isinstance(labels[image], int)})
        patients |= _patient_folders(images, classes)
    return patients


def _patient_folders(images: Sequence[str], classes: int) -> dict[str, str]:
    """Return each image's folder at the highest level that looks like patients."""
    parents = {image: image.rpartition(os.sep)[0] or os.sep for image in images}
    shared = len(Path(os.path.commonpath(list(set(parents.values())))).parts)
    below = {
        parent: [name for name in Path(parent).parts[shared:] if not names_role(name) and not side_of(name)]
        for parent in set(parents.values())
    }
    for level in range(max(map(len, below.values()))):
        deep = {image: below[parent] for image, parent in parents.items() if len(below[parent]) > level}
        names = Counter(folders[level] for folders in deep.values())
        lower = {tuple(folders[level : level + 2]) for folders in deep.values() if len(folders) > level + 1}
        if len(names) > max(classes, 1) and _are_patients(names) and not _hold_patients(names, lower):
            return {
                image: "/".join([*filter(_is_source, folders[:level]), folders[level]])
                for image, folders in deep.items()
            }
    return {}


def _hold_patients(names: Collection[str], pairs: Collection[tuple[str, ...]]) -> bool:
    """Tell `tp1/P007` from `P007/tp1`. `pairs` has each of these folders with each one below it."""
    below = Counter(inner for _, inner in pairs)
    if len(below) <= len(names) or all(map(_says_patient, names)) or not _are_patients(below):
        return False
    return all(map(_says_patient, below)) or (len(names) < _FEWEST_NAMED and len(below) < len(pairs))


def _says_patient(name: str) -> bool:
    return not _PATIENT.isdisjoint(words(name))


def _is_source(name: str) -> bool:
    return not _SOURCES.isdisjoint(words(name))


def _are_patients(names: Counter[str]) -> bool:
    if all(_YEAR.fullmatch(name) or _is_modality(name) or _numbers_others(name) for name in names):
        return False
    if all(re.search(r"\d", name) for name in names):
        return True
    return len(names) >= max(_FEWEST_NAMED, names.total() / len(names))


def _is_modality(name: str) -> bool:
    return modality(tokens(name)) is not None and not any(re.search(r"\d\d", token) for token in tokens(name))


def _numbers_others(name: str) -> bool:
    """Tell `site_2` from `site2_patient7` and `site2_007`."""
    parts = words(name)
    numbers = [place for place, part in enumerate(parts) if part.isdecimal()]
    return len(numbers) <= 1 and not _NO_PATIENT.isdisjoint(parts) and not {"patient", "case", "subject"} & set(parts)


def suggested_leak(train: Sequence[Case], val: Sequence[Case], known: PatientIds) -> Iterator[Finding]:
    """Warn where files or folders named like `patient001_frame01` suggest that a patient is on both sides."""
    cases = (*train, *val)
    images = {case.name: main_path(case.fields) or case.name for case in cases}
    if known.sign not in (None, BY_FOLDERS):
        return
    names = {name: Path(known.patients.get(image, image)).name for name, image in images.items()}
    count, starts = _shared_starts(names)
    if not starts:
        return
    trained = {starts[case.name]: case for case in train}
    alike = [(case, trained[starts[case.name]]) for case in val if starts[case.name] in trained]
    # A folder for each class may number its files anew.
    leaked = [pair for pair in alike if names[pair[0].name] != names[pair[1].name] or not _of_two_classes(*pair)]
    if leaked:
        pattern = _pattern_for(starts, count, cases)
        remedy = f"pass --group-by '{pattern}'" if pattern else "list the cases in a table with a column `patient`"
        example = f"{leaked[0][0].name} validates and {leaked[0][1].name} trains"
        message = (
            f"The names suggest that {plural(len(leaked), 'validation case')} may be of patients in the training set: "
            f"{example}. If so, the score will be optimistic (data leakage): {remedy}. If not, pass --group-by none."
        )
        yield Finding("warning", None, message, "patients")


def _pattern_for(starts: Mapping[str, str], count: int, cases: Sequence[Case]) -> str | None:
    """Return the first regex that proves to give each case its start: in a file's name, or else in a folder's."""
    prefix = re.sub(r"\d.*", "", min(starts.values()))
    patterns = [r"^(\D*\d+)" if count == 1 else rf"^((?:\D*\d+){{{count}}})"]
    patterns += [rf"({prefix}\d+)"] if re.fullmatch(r"[\w -]+", prefix) else []
    patterns += [rf"/((?:[^/\d]*\d+){{{count}}})[^/]*(?:/[^/]+){{{depth}}}$" for depth in (1, 2, 3)]
    for pattern in patterns:
        with suppress(InputError):
            if all(case.group == starts[case.name] for case in assign_groups(cases, pattern)[0]):
                return pattern
    return None


def _of_two_classes(one: Case, other: Case) -> bool:
    labels = [case.fields.get("label") for case in (one, other)]
    return all(isinstance(label, int) for label in labels) and labels[0] != labels[1]


def _shared_starts(names: Mapping[str, str]) -> tuple[int, dict[str, str]]:
    """Cut each name after the first number that varies as patients' do. Return how many numbers that keeps."""
    for count in (1, 2, 3):
        regex = re.compile(rf"((?:\D*\d++){{{count}}})(?:[A-Za-z]{{0,2}}\.[A-Za-z]|[_\- ])")
        found = {case: regex.match(name) for case, name in names.items()}
        starts = {case: match[1] for case, match in found.items() if match}
        distinct = set(starts.values())
        if any(_YEAR.fullmatch(start) for start in distinct) and len(distinct) < len(starts):
            break  # A date.
        if len(starts) == len(names) and len(distinct) >= _FEWEST_SUGGESTED and not all(map(_numbers_others, distinct)):
            return count, starts
    return 0, {}
