"""Give each case a name of its own, and the group that keeps a patient on one side of the split."""

import json
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path, PurePath
from typing import Any

from bundle_trainer.data.case import Case, Finding
from bundle_trainer.data.names import (
    IMAGE_WORDS,
    main_path,
    naming_path,
    new_case,
    paths,
    plain,
    words,
)
from bundle_trainer.errors import InputError

PATIENT_TITLE = re.compile(
    r"(anon|anonymous|anonymi[sz]ed|pseudo|dicom|study|unique|id|nr|no)?"
    r"(patients?|patienten|paciente|subject|subj|participant|person|individual|donor|volunteer|animal|mouse|rat|proband)"
    r"(id|ids|uid|no|nr|num|number|nummer|name|code|key|ref|identifier|index|idx|hash|mrn|pseudonym)?"
    r"|(pat|pt|sub)(id|no|nr|num|number|name|code)|mrn(no|number)?|pid|pseudonym|(medicalrecord|nhs|hospital)(no|number)"
)
NO_GROUPS = "none"
NO_PATIENT = "no patient"
_SAY_NOTHING = {*IMAGE_WORDS, "dicom", "dcm", "series", "ct", "mr", "mri", "pet"}


def name_apart(cases: Sequence[Case]) -> list[Case]:
    """Put folders before the names that several cases share, and a number after those that are still equal."""
    names = [case.name for case in cases]
    folders = [(naming_path(case.fields) or "").split("/")[1:-1] for case in cases]
    while True:
        homes: dict[str, set[tuple[str, ...]]] = {}
        for name, parts in zip(names, folders, strict=True):
            homes.setdefault(name, set()).add(tuple(parts))
        unclear = [place for place, name in enumerate(names) if len(homes[name]) > 1 and folders[place]]
        if not unclear:
            break
        for place in unclear:
            names[place] = f"{folders[place].pop()}/{names[place]}"
    counts, seen = Counter(names), Counter[str]()
    repeated = [place for place, name in enumerate(names) if counts[name] > 1]
    for place in sorted(repeated, key=lambda place: json.dumps(cases[place].fields, sort_keys=True)):
        seen[names[place]] += 1
        if seen[names[place]] > 1:
            names[place] += f" ({seen[names[place]]})"
    return [case if case.name == name else replace(case, name=name) for case, name in zip(cases, names, strict=True)]


def named_after_patients(cases: Sequence[Case]) -> list[Case]:
    """Give each case a name that tells it by itself, wherever its file is copied: `image` becomes `P01_CT_image`."""
    names = []
    for case in cases:
        parts = case.name.split("/")
        folders = (naming_path(case.fields) or "").split("/")[1 : -len(parts)]
        while folders and all(set(words(part)) <= _SAY_NOTHING for part in parts):
            parts.insert(0, folders.pop())
        names.append("_".join(parts).lstrip("."))
    is_clear = len(set(names)) == len(names)
    return [replace(case, name=name) for case, name in zip(cases, names, strict=True)] if is_clear else list(cases)


def assign_groups(cases: Sequence[Case], group_by: str | None) -> tuple[list[Case], list[Finding]]:
    """Group by a field or a regex. Without one, group by a patient field, and keep the cases of one image together."""
    if group_by == NO_GROUPS:
        return _by_image([replace(case, group=None) for case in cases]), []
    keys = list(dict.fromkeys(key for case in cases for key in case.fields))
    if group_by is not None and group_by not in keys:
        similar = [key for key in keys if plain(key) == plain(group_by) and re.fullmatch(r"[\w -]+", group_by)]
        if not similar:
            return _by_regex(cases, group_by, keys), []
        group_by = similar[0]
    key = group_by or patient_field(cases)
    if key is None:
        return _by_image(cases), []
    values = cells_of(cases, key)
    findings = [
        Finding(
            "error",
            case.name,
            f"Its {key} is empty, so it may be split from that patient's other cases. Fill it in.",
            NO_PATIENT,
        )
        for case, value in zip(cases, values, strict=True)
        if not value
    ]
    return [replace(case, group=value or None) for case, value in zip(cases, values, strict=True)], findings


def cells_of(cases: Sequence[Case], key: str) -> list[str]:
    """Return a field as text. Spellings become one that differ in capitals, or as `007`, `7` and `7.0` do."""
    texts = ["" if (value := case.fields.get(key)) is None else " ".join(str(value).split()) for case in cases]
    keys = {text: re.sub(r"^0*(\d+?)(\.0+)?$", r"\1", text.casefold()) for text in sorted(set(texts), reverse=True)}
    spelled = {key: text for text, key in keys.items()}
    return [spelled[keys[text]] for text in texts]


def patient_field(cases: Sequence[Case]) -> str | None:
    """Of several, take the one that groups most. One name for everybody is what is left of anonymising."""

    def worth(key: str) -> tuple[bool, int, int, str]:
        cells = cells_of(cases, key)
        return len(set(cells)) < 2, cells.count(""), len(set(cells)), key

    keys = {key for case in cases for key in case.fields}
    titled = [key for key in keys if PATIENT_TITLE.fullmatch(plain(key)) and any(cells_of(cases, key))]
    return min(titled, key=worth, default=None)


def in_groups(cases: Sequence[Case], patients: Mapping[str, str]) -> list[Case]:
    """Put each case into the group of its image's patient, where that is known."""
    return [replace(case, group=patients.get(main_path(case.fields) or "", case.group)) for case in cases]


def _by_image(cases: Sequence[Case]) -> list[Case]:
    images = [main_path(case.fields) for case in cases]
    counts = Counter(images)
    return [
        replace(case, group=image) if image and counts[image] > 1 else case
        for case, image in zip(cases, images, strict=True)
    ]


def _by_regex(cases: Sequence[Case], pattern: str, keys: list[str]) -> list[Case]:
    fields = f"The fields are: {', '.join(keys)}."
    try:
        regex = re.compile(pattern)
    except re.error as error:
        raise InputError(f"--group-by {pattern} is neither a field nor a valid regex ({error}). {fields}") from None
    grouped = []
    for case in cases:
        files = sorted(paths(case.fields.get("image"))) or [main_path(case.fields) or case.name]
        texts = (*(Path(file).name for file in files), case.name, *files)
        if not (match := next(filter(None, map(regex.search, texts)), None)):
            raise InputError(
                f"--group-by {pattern} is no field, and as a regex it does not match {texts[0]}. {fields} "
                "A regex captures the patient, as in '(.*)_slice'."
            )
        grouped.append(replace(case, group="/".join(filter(None, match.groups())) or match[0]))
    if re.fullmatch(r"[\w -]+", pattern):  # As a regex, a plain word would make one group of all cases.
        raise InputError(f"--group-by {pattern} is no field. {fields} A regex captures the patient: '(.*)_slice'.")
    return grouped


def slice_order(name: str) -> list[Any]:
    """Return a sort key by which `s2` comes before `s10`."""
    return [int(part) if place % 2 else part for place, part in enumerate(re.split(r"(\d+)", name))]


def with_patients(data: Sequence[Mapping[str, Any]], group_by: str | None) -> list[Case]:
    """Return a dataset's items as cases, each in the group that `--group-by` would give it."""
    if not all(isinstance(item, Mapping) for item in data):
        raise InputError("Patients are told apart by their cases' fields. Give a dataset whose `data` lists those.")
    cases = [new_case(item) for item in data]
    for place, case in enumerate(cases):
        if isinstance(image := case.fields.get("image"), str | PurePath) and not main_path(case.fields):
            cases[place] = new_case({**case.fields, "image": str(Path(image).absolute())})
    cases, _ = assign_groups(cases, group_by)
    if alone := next((case for case in cases if case.group is None), None):
        raise InputError(f"{alone.name} has no patient. Set group_by to a field, or to a regex such as '(.*)_slice'.")
    return cases
