"""Read the split that the data itself states, in the names of its folders and files or in a column."""

import os
import re
from collections.abc import Sequence
from functools import lru_cache

from bundle_trainer.data.case import Case
from bundle_trainer.data.names import IMAGE_WORDS, MASK_WORDS, main_path, plain, stem, words
from bundle_trainer.errors import InputError

_SIDES = {
    **dict.fromkeys(("train", "training", "trainval"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "validate", "validating"), "val"),
    **dict.fromkeys(("test", "tests", "testing", "holdout", "heldout"), "test"),
}
# Beside other words these mean other things, as in `TR_500`.
_SHORT = {"tr": "train", "trn": "train", "dev": "val", "eval": "val", "ts": "test", "tst": "test"}
_FILLERS = {"set", "sets", "data", "dataset", "folder", "dir", "split", "subset", "cases", "files", "samples"}
_IDLE = {*_FILLERS, *IMAGE_WORDS, *MASK_WORDS}
_GLUED = re.compile(rf"\b({'|'.join(_SIDES)})({'|'.join(sorted(_IDLE))})\b")
_TITLES = ("split", "partition", "datasplit", "traintest", "traintestsplit")
_MAYBE_TITLES = ("set", "subset")
_FLAGS = {"istest": ("train", "test"), "isval": ("train", "val"), "isvalidation": ("train", "val")}
_FLAGS |= {"istrain": ("test", "train"), "istraining": ("test", "train")}
_TRUTHS = {"0": 0, "false": 0, "no": 0, "1": 1, "true": 1, "yes": 1}


@lru_cache(maxsize=4096)
def _parts(name: str) -> tuple[str, ...]:
    spaced = " ".join(words(re.sub(r"(?<=[A-Z])(?=[A-Z][a-z])", " ", name)))
    spaced = re.sub(r"\b(train (?=val\b)|h[oe]ld (?=out\b))", lambda match: match[0].strip(), spaced)
    return tuple(_GLUED.sub(r"\1 \2", spaced).split())


def side_of(name: str) -> str | None:
    """Return `train`, `val` or `test` for a name that says nothing else, such as `imagesTs` or `Val_Folder`."""
    parts = [part for part in _parts(name) if part not in _IDLE]
    return (_SIDES | _SHORT).get(parts[0]) if len(parts) == 1 else None


def side_within(name: str) -> str | None:
    """Also find it among other words, as in `stage1_test`. A name with two sides holds both, and so is neither."""
    found = {_SIDES[part] for part in _parts(name) if part in _SIDES}
    return found.pop() if len(found) == 1 else side_of(name)


def without_side(name: str) -> str:
    """Return `cats` for `train_cats`."""
    return "_".join(part for part in _parts(name) if part not in _SIDES and part not in _IDLE)


def sides_of_files(files: Sequence[tuple[Sequence[str], str]]) -> list[str | None]:
    """Return the side of each file, given its folders and its name.

    The nearest folder that names a side counts, so `Training_Data/val` validates, but nothing below `test` trains.
    A lone `stress_test` that holds scans is a class or a patient. Files tell their sides only if all of them do.
    """
    named = {folders: list(map(side_within, folders)) for folders in {tuple(folders) for folders, _ in files}}
    is_divided = len({side for sides in named.values() for side in sides if side}) > 1
    by_folder = {}
    for folders, sides in named.items():
        is_doubtful = folders and not is_divided and _IDLE.isdisjoint(_parts(folders[-1]))
        sides = [*sides[:-1], side_of(folders[-1])] if is_doubtful else sides
        by_folder[folders] = "test" if "test" in map(side_of, folders) else next(filter(None, reversed(sides)), None)
    are_named = len(set(by_folder.values())) < 2 and all(side_within(name) for _, name in files)
    if are_named and len(set(by_name := [side_within(name) for _, name in files])) > 1:
        return by_name
    return [by_folder[tuple(folders)] for folders, _ in files]


def sides_of_cases(cases: Sequence[Case]) -> list[str | None]:
    """Return the side that a list gives to each case: in a field, or else, without folds, by where the images lie."""
    for key in dict.fromkeys(key for case in cases for key in case.fields if key not in ("image", "label")):
        if sides := _stated_in(key, cases):
            return sides
    images = [main_path(case.fields) or "" for case in cases]
    if not cases or not all(images) or any("fold" in case.fields for case in cases):
        return [None] * len(cases)
    folders = [image.split(os.sep)[:-1] for image in images]  # noqa: PTH206
    shared = len(os.path.commonprefix(folders))  # noqa: RUF071
    sides = sides_of_files([(own[shared:], stem(image)) for own, image in zip(folders, images, strict=True)])
    return sides if len(set(sides)) > 1 else [None] * len(cases)


def _stated_in(key: str, cases: Sequence[Case]) -> list[str | None] | None:
    cells = ["" if (cell := case.fields.get(key)) is None else str(cell).strip() for case in cases]
    title, values = plain(key), set(cells) - {""}
    if title in _FLAGS and all(value.lower() in _TRUTHS for value in values):
        return [_FLAGS[title][_TRUTHS[cell.lower()]] if cell else None for cell in cells]
    if not values or (title not in _TITLES and (len(values) > 12 or any(value[0] == os.sep for value in values))):
        return None
    sides = {value: side_within(value) for value in values}
    is_titled = title in _TITLES or (title in _MAYBE_TITLES and any(sides.values()))
    if not is_titled and not ("train" in sides.values() and len(set(sides.values()) - {None}) > 1):
        return None
    for case, cell in zip(cases, cells, strict=True):
        if cell and not sides[cell]:
            raise InputError(
                f"{case.origin or case.name}: its {key} is {cell[:60]!r}, which leaves open whether it may be "
                "trained on. Write train, val or test."
            )
    return [sides.get(cell) for cell in cells]
