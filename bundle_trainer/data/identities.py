"""Tell whose scan each case is, from the data itself: BIDS's names, a table beside it, DICOM's headers or folders."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bundle_trainer.data.case import Case, DicomFacts
from bundle_trainer.data.channels.clues import modality, tokens
from bundle_trainer.data.formats.dicom import is_dicom, is_image, read_header
from bundle_trainer.data.layouts.pairing import names_role
from bundle_trainer.data.names import main_path, plain, scan_suffix, visible_files, words
from bundle_trainer.data.occasions import are_times, names_occasion
from bundle_trainer.data.patient_tables import ids_in_tables, images_of
from bundle_trainer.data.sides import side_of
from bundle_trainer.extras import MissingExtra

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
BY_FOLDERS, BY_NAMES, _BY_HEADERS = "their folders", "their names", "DICOM's PatientID"
BY_STARTS = "the starts of"
BY_PARTS = "the lesions or studies in a table beside them"
# Fewer folders without numbers are more likely views or organs, and fewer numbers in names more likely sites.
FEWEST_NAMED, FEWEST_SUGGESTED = 5, 4


@dataclass(frozen=True)
class PatientIds:
    """The patient of each image, by its path, and the `sign` that told them."""

    patients: Mapping[str, str]
    sign: str | None = None

    @property
    def joins_scans(self) -> bool:
        return len(set(self.patients.values())) < len(self.patients)

    @property
    def is_certain(self) -> bool:
        """An id that differs for every scan may only count scans, and folders may stand for anything."""
        return self.joins_scans and self.sign not in (BY_FOLDERS, BY_PARTS)


def only_suggests(sign: str | None) -> bool:
    """Tell whether the groups of this sign may be something else than patients."""
    return bool(sign and any(part in sign for part in (BY_FOLDERS, BY_NAMES, BY_STARTS, BY_PARTS)))


def dicom_facts(cases: Sequence[Case]) -> dict[str, DicomFacts]:
    """Read one header for each image that is DICOM."""
    found, tags = {}, ("PatientID", "Modality", "PatientName")
    for image in {main_path(case.fields) or "" for case in cases}:
        if image and scan_suffix(image) in ("", ".dcm") and (header := _first_header(Path(image))) is not None:
            found[image] = DicomFacts(*(str(header.get(tag) or "").strip() for tag in tags))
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
    patients, parts = _by_table(cases, sources)
    has_ids = len({facts.patient for facts in headers.values()}) > 1
    signs = {
        "the sub- in their names": {image: subs[-1] for image in labels if (subs := _SUBJECT.findall(image))},
        "a table beside them": patients,
        _BY_HEADERS: {image: facts.patient for image, facts in headers.items() if facts.patient},
        "DICOM's PatientName": {image: facts.name for image, facts in headers.items() if facts.name and not has_ids},
        BY_FOLDERS: _by_folder(labels, sources),
        BY_PARTS: parts if len(set(parts.values())) >= FEWEST_SUGGESTED else {},
    }
    folders = set(signs[BY_FOLDERS].values())
    if 1 < len(folders) < len(set(signs[_BY_HEADERS].values())) and all(map(says_patient, folders)):
        del signs[_BY_HEADERS]  # Each study was made anonymous by itself.
    pairs = {(part, signs[BY_FOLDERS].get(image)) for image, part in signs[BY_PARTS].items()}
    if len(pairs) > len(set(parts.values())) and not all(map(says_patient, folders)):
        del signs[BY_FOLDERS]  # They part a lesion, and so are no patients.
    # An export that is made anonymous may give everybody the same name.
    telling = [PatientIds(patients, sign) for sign, patients in signs.items() if len(set(patients.values())) > 1]
    found = next((each for each in telling if each.joins_scans), telling[0] if telling else PatientIds({}))
    rest = [case for case in cases if main_path(case.fields) not in found.patients]
    if found.is_certain and rest:  # Another site may tell its patients in another way.
        own = {image: facts for image, facts in headers.items() if image not in found.patients}
        if (others := identify(rest, sources, own)).joins_scans:
            return PatientIds({**others.patients, **found.patients}, found.sign)
    return found


def _by_table(cases: Sequence[Case], sources: Sequence[Path]) -> tuple[dict[str, str], dict[str, str]]:
    """Return each image's patient, and its lesion or study."""
    patients: dict[str, str] = {}
    parts: dict[str, str] = {}
    for source in sources:
        found = ids_in_tables(source, images_of(cases, source))
        patients, parts = patients | found[0], parts | found[1]
    return patients, parts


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
        parent: [name for name in Path(parent).parts[shared:] if not _names_a_set(name)]
        for parent in set(parents.values())
    }
    for level in range(max(map(len, below.values()))):
        deep = {image: below[parent] for image, parent in parents.items() if len(below[parent]) > level}
        names = Counter(folders[level] for folders in deep.values())
        lower = {tuple(folders[level : level + 2]) for folders in deep.values() if len(folders) > level + 1}
        if len(names) > max(classes, 1) and are_patients(names) and not _hold_patients(names, lower):
            return {
                image: "/".join([*filter(is_source, folders[:level]), folders[level]])
                for image, folders in deep.items()
            }
    return {}


def _names_a_set(folder: str) -> bool:
    return names_role(folder) or bool(side_of(folder)) or plain(folder) in ("labelled", "labeled", "annotated")


def _hold_patients(names: Collection[str], pairs: Collection[tuple[str, ...]]) -> bool:
    """Tell `tp1/P007` and `p10/p10000032` from `P007/tp1`. `pairs` has each of these folders with each one below it."""
    if (
        pairs
        and all(re.fullmatch(rf"{re.escape(outer)}\d{{3,}}", inner) for outer, inner in pairs)
        and all(map(says_patient, names))
    ):
        return True
    below = Counter(inner for _, inner in pairs)
    if len(below) <= len(names) or all(map(says_patient, names)) or not are_patients(below):
        return False
    return all(map(says_patient, below)) or (len(names) < FEWEST_NAMED and len(below) < len(pairs))


def says_patient(name: str) -> bool:
    return not _PATIENT.isdisjoint(words(name))


def is_source(name: str) -> bool:
    return not _SOURCES.isdisjoint(words(name))


def are_patients(names: Counter[str]) -> bool:
    if are_times(names) or all(names_occasion(name) or _is_modality(name) or numbers_others(name) for name in names):
        return False
    if all(re.search(r"\d", name) for name in names):
        return True
    return len(names) >= max(FEWEST_NAMED, names.total() / len(names))


def _is_modality(name: str) -> bool:
    return modality(tokens(name)) is not None and not any(re.search(r"\d\d", token) for token in tokens(name))


def numbers_others(name: str) -> bool:
    """Tell `site_2` from `site2_patient7` and `site2_007`."""
    parts = words(name)
    numbers = [place for place, part in enumerate(parts) if part.isdecimal()]
    return len(numbers) <= 1 and not _NO_PATIENT.isdisjoint(parts) and not {"patient", "case", "subject"} & set(parts)
