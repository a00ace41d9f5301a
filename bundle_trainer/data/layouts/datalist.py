"""Read JSON datalists: plain lists, and those of the Decathlon, Auto3DSeg and MONAI's tutorials."""

import json
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from bundle_trainer.data import limits
from bundle_trainer.data.case import Case, Finding, Listing, PredefinedSplit
from bundle_trainer.data.channels.naming import Channels
from bundle_trainer.data.channels.ordering import choose_columns, in_order, label_columns
from bundle_trainer.data.layouts.structure_files import label_field
from bundle_trainer.data.names import new_case, resolve, scan_suffix, structures
from bundle_trainer.data.sidecars import sides_beside
from bundle_trainer.data.sides import side_within, sides_of_cases
from bundle_trainer.errors import InputError, suggest

TRAINING = ("training", "train")
VALIDATION = ("validation", "val", "valid")
TESTING = ("test", "testing")
# nnU-Net's name for the label value that is no class.
IGNORE = "ignore"
_FOLD_SECTION = re.compile(r"(train|training|val|validation)_fold_?(\d+)")


def read_json(path: Path) -> Any:
    def once(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(content := dict(pairs)) < len(pairs):
            twice = Counter(key for key, _ in pairs).most_common(1)[0][0]
            raise InputError(f"{path} gives {twice!r} twice in one object. Keep one of them.")
        return content

    try:
        return json.loads(limits.read_list(path), object_pairs_hook=once)
    except json.JSONDecodeError as error:
        raise InputError(
            f"{path} is not valid JSON at line {error.lineno}, column {error.colno}: {error.msg}. Correct it there."
        ) from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it again as UTF-8.") from None
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON: {error}. Correct it.") from None
    except RecursionError:
        raise _too_deep(str(path)) from None


def lists_cases(content: Any) -> bool:
    """Tell a datalist from the other JSON files that lie beside scans."""
    if isinstance(content, list):
        return bool(content) and isinstance(content[0], dict) and "image" in content[0]
    return isinstance(content, dict) and any(
        isinstance(value, list) and value and (isinstance(value[0], dict) or scan_suffix(str(value[0])))
        for key, value in content.items()
        if key.lower() in TRAINING + VALIDATION or _FOLD_SECTION.fullmatch(key)
    )


def class_names(description: Any) -> dict[int, str]:
    """Return the `labels` of a description, which the Decathlon keys by value and nnU-Net by name."""
    labels = description.get("labels") if isinstance(description, dict) else None
    names = {}
    for key, value in labels.items() if isinstance(labels, dict) else ():
        value = value[0] if isinstance(value, list) and len(value) == 1 else value
        if key == IGNORE:
            continue
        if key.isdecimal() and isinstance(value, str) and value.strip():
            names[int(key)] = value.strip()
        elif str(value).isdecimal():
            names[int(value)] = key
        elif isinstance(value, list):
            return {}  # nnU-Net's regions name unions of values, not values.
    return dict(sorted(names.items()))


def read_datalist(
    path: Path,
    images: Sequence[str] = (),
    labels: Sequence[str] = (),
    channels: Channels | None = None,
    test: bool = False,
) -> Listing:
    """Read a list. `images` and `labels` name the fields to use in place of `image` and `label`.

    Without them, a model's `channels` choose the fields, or order the files of `image`. With `test`, only the test
    section is read.
    """
    content = read_json(path)
    if not isinstance(content, dict | list):
        raise InputError(f'{path} holds no list of cases. Write it as [{{"image": ..., "label": ...}}, ...].')
    sections = {"training": content} if isinstance(content, list) else {k.lower(): v for k, v in content.items()}
    limits.limit_cases(sum(len(items) for items in sections.values() if isinstance(items, list)), path)

    if channels:
        lists = (items for items in sections.values() if isinstance(items, list))
        first = next((items[0] for items in lists if items and isinstance(items[0], dict)), {})
        images, labels = images or choose_columns(first, channels), labels or label_columns(first, channels)

    def section(*names: str) -> list[Case]:
        return [case for name in names for case in _cases(sections.get(name) or [], path, name, images, labels)]

    train, val = section(*TRAINING), section(*VALIDATION)
    is_plain = (
        bool(train) and not val and not any(name in TESTING or _FOLD_SECTION.fullmatch(name) for name in sections)
    )
    if is_plain or test:
        listing = (
            divided(train, test, path, for_model=bool(channels)) if is_plain else Listing(tuple(section(*TESTING)))
        )
        if not (listing.cases or test):
            raise InputError(f"{path} lists only test cases. Give cases to train on.")
        listing = replace(listing, classes=class_names(content), columns=tuple(labels))
        return listing if images else in_order(listing, channels)
    cases, findings = train + val, []
    folds = numbered_folds(cases)
    if fold_names := list(filter(None, map(_FOLD_SECTION.fullmatch, sections))):
        cases, folds = _listed_folds(cases, {name: section(name[0]) for name in fold_names})
    tests = sum(len(items) for name in TESTING if cases and isinstance(items := sections.get(name), list))
    if not cases and (cases := section(*TESTING)):
        findings.append(Finding("warning", None, f"{path} has only a test section, so those cases are used."))
    if not cases:
        keys = f" Its keys are: {', '.join(list(content)[:12])}." if isinstance(content, dict) and content else ""
        raise InputError(f'{path} lists no cases.{keys} Put them in a list, at the top or under "training".')
    held_out = frozenset(range(len(train), len(train) + len(val)))
    listing = Listing(tuple(cases), held_out, folds, class_names(content), tuple(findings), tests, tuple(labels))
    return listing if images else in_order(listing, channels)


def divided(cases: Sequence[Case], test: bool, path: Path, for_model: bool) -> Listing:
    """Return a plain list's test cases, or else the others. A model takes the test cases if there are no others."""
    sides = sides_of_cases(cases)
    if not (any(sides) or side_within(path.stem) or any("fold" in case.fields for case in cases)):
        sides = sides_beside(path, cases)
    test = test or (for_model and set(sides) == {"test"})
    kept = [(case, side) for case, side in zip(cases, sides, strict=True) if (side == "test") == test]
    own = tuple(case for case, _ in kept)
    if any(side_within(str(case.fields.get("fold"))) for case in own[:1]):
        own = tuple(
            replace(case, fields={key: cell for key, cell in case.fields.items() if key != "fold"}) for case in own
        )
    tested = () if test else tuple(case for case, side in zip(cases, sides, strict=True) if side == "test")
    held_out = frozenset(place for place, (_, side) in enumerate(kept) if side == "val")
    return Listing(own, held_out, numbered_folds(own), tests=len(tested), tested=tested)


def _listed_folds(
    known: Sequence[Case], sections: Mapping[re.Match[str], Sequence[Case]]
) -> tuple[list[Case], dict[int, PredefinedSplit]]:
    """Add the cases of sections such as `train_fold0` to those known, each once, and return them with their folds."""
    cases = list(known)
    places = {json.dumps(case.fields, sort_keys=True): place for place, case in enumerate(cases)}
    sides: dict[int, tuple[list[int], list[int]]] = {}
    for name, listed in sections.items():
        for case in listed:
            place = places.setdefault(json.dumps(case.fields, sort_keys=True), len(cases))
            if place == len(cases):
                cases.append(case)
            train, val = sides.setdefault(int(name[2]), ([], []))
            (val if name[1].startswith("val") else train).append(place)
    return cases, {number: PredefinedSplit(tuple(train), tuple(val)) for number, (train, val) in sides.items()}


def numbered_folds(cases: Sequence[Case]) -> dict[int, PredefinedSplit]:
    """Return the folds that cases carry in a `fold` field. A case without one, or with -1, always trains."""
    numbers = [_fold(case) for case in cases]
    return {
        fold: PredefinedSplit(
            tuple(place for place, number in enumerate(numbers) if number != fold),
            tuple(place for place, number in enumerate(numbers) if number == fold),
        )
        for fold in sorted({number for number in numbers if number >= 0})
    }


def _fold(case: Case) -> int:
    value = case.fields.get("fold")
    if value is None:
        return -1
    if not (match := re.fullmatch(r"(-1|\d{1,2})(\.0*)?", str(value).strip())):
        raise InputError(f"{case.origin}: the fold is {value!r}. Give a whole number from 0 to 99.")
    return int(match[1])


def _cases(items: Any, path: Path, section: str, images: Sequence[str], labels: Sequence[str]) -> list[Case]:
    if not isinstance(items, list):
        raise InputError(f'{path}: "{section}" must be a list of cases, but it is {str(items)[:40]!r}. Put it in [ ].')
    cases, folder = [], path.parent
    for number, item in enumerate(items, 1):
        origin = f"{path.name}, {section} entry {number}"
        fields = {"image": item} if isinstance(item, str) else item
        if not isinstance(fields, dict) or not fields:
            raise InputError(f'{origin} is {str(item)[:40]}. Write a case as {{"image": ..., "label": ...}}.')
        if absent := [name for name in (*images, *labels) if name not in fields]:
            raise InputError(f"{origin} has no field {absent[0]!r}. {suggest(absent[0], fields)}")
        if images:
            fields = {**fields, "image": [fields[name] for name in images] if len(images) > 1 else fields[images[0]]}
        if labels:
            fields = {**fields, "label": label_field(labels, [fields[name] for name in labels], origin)}
        cases.append(new_case({key: _resolved(key, value, folder, origin) for key, value in fields.items()}, origin))
    return cases


def _resolved(key: str, value: Any, folder: Path, origin: str, depth: int = 0) -> Any:
    if depth > limits.FIELD_DEPTH:
        raise _too_deep(origin)
    if isinstance(value, str):
        return resolve(key, value, folder)
    if isinstance(value, list):
        return [_resolved(key, item, folder, origin, depth + 1) for item in value]
    if isinstance(value, Mapping):
        return {
            name: _resolved(key if key == "label" and structures(value) else name, item, folder, origin, depth + 1)
            for name, item in value.items()
        }
    return value


def _too_deep(where: str) -> InputError:
    return InputError(f"{where} is nested more than {limits.FIELD_DEPTH} levels deep. Flatten its fields.")
