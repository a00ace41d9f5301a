"""Read the split that the data itself states, in the names of its folders and files or in a column."""

import os
import re
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

from bundle_trainer.data.case import Case
from bundle_trainer.data.names import IMAGE_WORDS, MASK_WORDS, main_path, plain, stem, words
from bundle_trainer.errors import InputError

_SIDES = {
    **dict.fromkeys(("train", "training", "trainings", "trainval"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "validate", "validierung", "validierungs"), "val"),
    **dict.fromkeys(("test", "tests", "testing", "holdout", "heldout"), "test"),
}
# Beside other words these mean other things, as in `TR_500`.
_SHORT = dict.fromkeys(("tr", "trn", "development", "derivation"), "train") | {
    "dev": "val",
    "eval": "val",
    "va": "val",
    "ts": "test",
    "tst": "test",
}
_FILLERS = {"set", "sets", "data", "dataset", "folder", "dir", "split", "subset", "cases", "files", "samples", "daten"}
IDLE_WORDS = {*_FILLERS, *IMAGE_WORDS, *MASK_WORDS}
_GLUED = re.compile(rf"\b({'|'.join(_SIDES)})({'|'.join(sorted(IDLE_WORDS))})\b")
# What papers call external validation must not choose the epoch.
_EXTERNAL = re.compile(r"\b((external|ext|independent) ?val(id|idation)?|val(id|idation)? (external|ext))\b")
SPLIT_TITLES = ("split", "partition", "datasplit", "traintest", "traintestsplit", "trainvaltest", "trainvaltestsplit")
_MAYBE_TITLES = ("set", "subset", "cohort", "fold", "dataset")
# What the rest is called in a column that has test cases.
_NOT_TESTED = ("cv", "crossval", "crossvalidation", "internal", "discovery")
YES = {"1", "1.0", "true", "yes", "y", "x", "wahr", "vrai"}
NO = {"0", "0.0", "false", "no", "n", "", "falsch", "faux"}


@lru_cache(maxsize=4096)
def parts_of(name: str) -> tuple[str, ...]:
    spaced = " ".join(words(re.sub(r"(?<=[A-Z])(?=[A-Z][a-z])", " ", name)))
    spaced = re.sub(r"\b(train (?=val\b)|h[oe]ld (?=out\b))", lambda match: match[0].strip(), spaced)
    return tuple(_EXTERNAL.sub("test", _GLUED.sub(r"\1 \2", spaced)).split())


def side_of(name: str) -> str | None:
    """Return `train`, `val` or `test` for a name that says nothing else, such as `imagesTs` or `Val_Folder`."""
    parts = [part for part in parts_of(name) if part not in IDLE_WORDS]
    return (_SIDES | _SHORT).get(parts[0]) if len(parts) == 1 else None


def side_within(name: str) -> str | None:
    """Also find it among other words, as in `stage1_test`. A name with two sides holds both, and so is neither."""
    found = {_SIDES[part] for part in parts_of(name) if part in _SIDES}
    return found.pop() if len(found) == 1 else side_of(name)


def without_side(name: str) -> str:
    """Return `cats` for `train_cats`."""
    return "_".join(part for part in parts_of(name) if part not in _SIDES and part not in IDLE_WORDS)


def sides_of_files(files: Sequence[tuple[Sequence[str], str]]) -> list[str | None]:
    """Return the side of each file, given its folders and its name.

    The nearest folder that names a side counts, so `Training_Data/val` validates, but nothing below `test` trains.
    A lone `stress_test` that holds scans is a class or a patient. Files tell their sides only if all of them do.
    """
    named = {folders: list(map(side_within, folders)) for folders in {tuple(folders) for folders, _ in files}}
    is_divided = len({side for sides in named.values() for side in sides if side}) > 1
    by_folder = {}
    for folders, sides in named.items():
        is_doubtful = folders and not is_divided and IDLE_WORDS.isdisjoint(parts_of(folders[-1]))
        sides = [*sides[:-1], side_of(folders[-1])] if is_doubtful else sides
        by_folder[folders] = "test" if "test" in map(side_of, folders) else next(filter(None, reversed(sides)), None)
    are_named = len(set(by_folder.values())) < 2 and all(side_within(name) for _, name in files)
    if are_named and len(set(by_name := [side_within(name) for _, name in files])) > 1:
        return by_name
    return [by_folder[tuple(folders)] for folders, _ in files]


def sides_of_cases(cases: Sequence[Case]) -> list[str | None]:
    """Return the side that a list gives to each case: in a field, or else, without folds, by where the images lie."""
    if stated := sides_in_fields(cases):
        return stated
    images = [main_path(case.fields) or "" for case in cases]
    if not cases or not all(images):
        return [None] * len(cases)
    folders = [image.split(os.sep)[:-1] for image in images]  # noqa: PTH206
    shared = len(os.path.commonprefix(folders))  # noqa: RUF071
    sides = sides_of_files([(own[shared:], stem(image)) for own, image in zip(folders, images, strict=True)])
    if any("fold" in case.fields for case in cases):  # Folds overrule folders, but only for the cases that have one.
        has_fold = [str(case.fields.get("fold")).isdecimal() for case in cases]
        sides = [side if side == "test" and not has else None for side, has in zip(sides, has_fold, strict=True)]
        for case, side in zip(cases, sides, strict=True):
            if not side and case.fields.get("fold") == -1:
                raise open_fold(case)
    return sides if len(set(sides)) > 1 else [None] * len(cases)


def sides_in_fields(cases: Sequence[Case]) -> list[str | None] | None:
    """Return the side of each case, if a field of words or several of yes and no state it."""
    keys = sorted({key for case in cases for key in case.fields} - {"image", "label"})
    for key in keys:
        if sides := _stated_in(key, cases):
            return sides
    if flags := {side: marks for key in keys if (side := flagged_side(key)) and (marks := _marks(key, cases))}:
        rest = "test" if "train" in flags else "train"
        return [
            next((side for side in ("test", "val", "train") if side in flags and flags[side][at]), rest)
            for at in range(len(cases))
        ]
    return None


def open_fold(case: Case) -> InputError:
    return InputError(
        f"{case.origin or case.name}: its fold is {str(case.fields['fold'])[:60]}, which leaves open whether it may be "
        "trained on. Write test, or leave it empty to train on it in every fold."
    )


def flagged_side(title: str) -> str | None:
    """Return the side of a column such as `is_test` or `train_set`."""
    parts = [part for part in parts_of(title) if part not in ("is", "in", "for", "set", "used", "flag", "case")]
    return (_SIDES | {"external": "test"}).get("".join(parts).removeprefix("is"))


def _marks(key: str, cases: Sequence[Case]) -> list[bool] | None:
    """Read a column such as `is_test`. If most cases are `valid`, that speaks of their quality."""
    cells = ["" if (cell := case.fields.get(key)) is None else str(cell).strip().lower() for case in cases]
    if odd := sorted(set(cells) - YES - NO):
        if plain(key).startswith("is"):
            raise InputError(f"The column {key} holds {odd[0][:60]!r}, which is neither yes nor no. Write 1 or 0.")
        return None
    marks = [cell in YES for cell in cells]
    return marks if any(marks) and not (plain(key).endswith("valid") and 2 * sum(marks) > len(marks)) else None


def sides_of_sources(sources: Sequence[Path]) -> list[str | None]:
    """Return the side for which each `--data` is named, as `train.csv` and `test.csv` are, if they differ."""
    sides = [side_within(path.name if path.is_dir() else path.stem) for path in sources]
    return sides if len(set(sides)) > 1 else [None] * len(sources)


def _stated_in(key: str, cases: Sequence[Case]) -> list[str | None] | None:
    cells = ["" if (cell := case.fields.get(key)) is None else str(cell).strip() for case in cases]
    title, values = plain(key), set(cells) - {""}
    if title == "fold" and any(map(str.isdecimal, values)):  # Numbered folds beside `test`.
        return [side_of(cell) for cell in cells] if "test" in map(side_of, values) else None
    if not values or (title not in SPLIT_TITLES and (len(values) > 12 or any(value[0] == os.sep for value in values))):
        return None
    sides = {value: side_within(value) for value in values}
    rest = [value for value in values if plain(value) in _NOT_TESTED]
    if rest and {sides[value] for value in values.difference(rest)} == {"test"}:
        sides |= dict.fromkeys(rest, "train")
    is_titled = title in SPLIT_TITLES or (
        title in _MAYBE_TITLES and (any(sides.values()) or "external" in map(plain, values))
    )
    # Beside `control`, a group called `test` is that of a trial.
    is_told = "test" in sides.values() and all(map(side_of, values)) and len(set(cells)) > 1
    if is_told and set(sides.values()) == {"val", "test"} and "" not in cells:  # Then `dev` is what trains.
        sides |= {value: "train" for value in values if plain(value) == "dev"}
    if not (is_titled or is_told) and not ("train" in sides.values() and len(set(sides.values()) - {None}) > 1):
        return None
    for case, cell in zip(cases, cells, strict=True):
        if cell and not sides[cell]:
            raise InputError(
                f"{case.origin or case.name}: its {key} is {cell[:60]!r}, which leaves open whether it may be "
                "trained on. Write train, val or test."
            )
    return [sides.get(cell) for cell in cells]
