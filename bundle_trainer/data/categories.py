"""Turn the named classes of whole images into numbers."""

import unicodedata
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import replace

from bundle_trainer.data.case import Case, Finding
from bundle_trainer.data.labels import LabelMap
from bundle_trainer.errors import InputError


def number_categories(cases: list[Case], known: Mapping[int, str]) -> tuple[list[Case], dict[int, str], list[Finding]]:
    """Number the classes of all sources at once: as `known` does if it has them all, else by the alphabet."""
    spellings = defaultdict(list)
    for name, _ in Counter(sorted(case.category for case in cases if case.category is not None)).most_common():
        spellings[category_key(name)].append(name)
    numbers = {category_key(name): value for value, name in known.items()}
    if all(key.isdecimal() for key in spellings):
        numbers = {key: int(key) for key in spellings}
    elif not spellings.keys() <= numbers.keys():
        numbers = {key: value for value, key in enumerate(sorted(spellings, key=lambda key: spellings[key][0]))}
    numbered = [
        case
        if case.category is None
        else replace(case, fields={**case.fields, "label": numbers[category_key(case.category)]})
        for case in cases
    ]
    findings = [
        Finding("warning", None, f"{' and '.join(map(repr, names))} count as one class. Rename one if they differ.")
        for names in spellings.values()
        if len(names) > 1
    ]
    return numbered, dict(sorted((numbers[key], names[0]) for key, names in spellings.items())), findings


def map_category(case: Case, label_map: Mapping[int, int]) -> Case:
    """Apply `--label-map` to the class of a whole image. A mask is mapped when it is loaded."""
    label = case.fields.get("label")
    if label_map and isinstance(label, int):
        return replace(case, fields={**case.fields, "label": LabelMap(label_map)(label)})
    if label_map and isinstance(label, float) and label.is_integer():  # It stays a float, which the loss may need.
        return replace(case, fields={**case.fields, "label": float(LabelMap(label_map)(int(label)))})
    return case


def with_whole_classes(cases: list[Case]) -> list[Case]:
    """Read labels such as 1.0 as classes, unless some are fractions: then all are measurements."""
    floats = [label for case in cases if isinstance(label := case.fields.get("label"), float)]
    if not all(label.is_integer() for label in floats):
        return cases
    return [
        replace(case, fields={**case.fields, "label": int(label)})
        if isinstance(label := case.fields.get("label"), float)
        else case
        for case in cases
    ]


def ignored_cases(cases: list[Case], value: int | None) -> set[str]:
    """Return the names of the cases whose class is that of `--ignore-label`."""
    if value is None:
        return set()
    for case in cases:
        if isinstance(label := case.fields.get("label"), list) and value in label:
            raise InputError(
                f"{case.origin or case.name}: its label is a list, and --ignore-label cannot leave out a part of one. "
                f"Remove such cases, or replace each {value}."
            )
    return {case.name for case in cases if case.fields.get("label") == value}


def category_key(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).casefold().replace("_", " ").split()).rstrip(".")
