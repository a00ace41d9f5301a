"""Treat cases as the slices of patients: which patient each belongs to, and in what order."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePath
from typing import Any

from bundle_trainer.data.case import Case
from bundle_trainer.data.groups import assign_groups
from bundle_trainer.data.names import PICTURES, main_path, new_case, scan_suffix
from bundle_trainer.errors import InputError


def slice_order(name: str) -> list[Any]:
    """Return a sort key by which `s2` comes before `s10`."""
    return [int(part) if place % 2 else part for place, part in enumerate(re.split(r"(\d+)", name))]


def patients_by_image(cases: Sequence[Case], dimensions: int | None = None) -> dict[str, str]:
    """Return the patient behind each image, if the cases are slices and grouped. One without a group stands alone.

    Pictures are slices, and so is whatever a network of two `dimensions` takes.
    """
    images = [main_path(case.fields) or case.name for case in cases]
    # The cases of one image form a group of that name, which is no patient.
    groups = [None if case.group == image else case.group for case, image in zip(cases, images, strict=True)]
    if not any(groups) or not (dimensions == 2 or all(scan_suffix(image) in PICTURES for image in images)):
        return {}
    return {image: group or case.name for case, image, group in zip(cases, images, groups, strict=True)}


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
