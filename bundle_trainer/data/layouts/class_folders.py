"""Tell which folders name the classes of whole images."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from itertools import pairwise
from pathlib import Path

from bundle_trainer.data.case import Finding
from bundle_trainer.data.categories import DOUBTFUL_FOLDERS
from bundle_trainer.data.channels.clues import modality, tokens
from bundle_trainer.data.identities import are_patients
from bundle_trainer.data.layouts.tree import Entry
from bundle_trainer.data.names import plain, words
from bundle_trainer.data.occasions import names_occasion
from bundle_trainer.data.sides import side_of, side_within, without_side
from bundle_trainer.errors import InputError
from bundle_trainer.wording import first_few

_NO_CLASS = re.compile(
    r"site|cent(er|re)|hospital|institution|vendor|scanner|cohort|dataset|fold|batch|part|original|augmented|x"
)
_PATIENT = re.compile(r"(?i)(patient|subject|participant|case|sub|pt|p)[-_ ]?\d+")
_PART = re.compile(
    r"(.* )?((part|batch|chunk|shard|subset|fold|site|center|centre|hospital) (\d+|[a-z])|(images|imgs|scans) \d+)"
    r"( of \d+)?|(19|20)\d\d"
)
_MOST_BELOW, _FEWEST_IDS = 50, 5
_GIVE_A_TABLE = "Give --data a table with the columns image and label."


def categories_of(root: Path, images: Sequence[Entry]) -> list[str | None]:
    """Return each image's first folder, or the next one where the same few repeat below sites or patients."""
    levels = list(map(_folders, images))
    while all(len(own) > 1 for own in levels):
        pairs = {(own[0], own[1]) for own in levels}
        above, below = {upper for upper, _ in pairs}, Counter(lower for _, lower in pairs)
        repeat = 1 < len(below) <= _MOST_BELOW and all(
            count > 1 and 2 * count >= len(above) for count in below.values()
        )
        if not repeat or _name_no_class(below, above):
            break
        if not _name_no_class(above, below):
            raise InputError(f"{_two_levels(root, above, below)} {_GIVE_A_TABLE}")
        levels = [own[1:] for own in levels]
    return [next(iter(own), None) for own in levels]


def doubt_classes(root: Path, images: Sequence[Entry], categories: Sequence[str | None]) -> tuple[Finding, ...]:
    """The folders may be the parts of a download, or only sort the real classes within them."""
    names = sorted(set(filter(None, categories)))
    if len(names) < 2:
        return ()
    levels = zip(map(_folders, images), categories, strict=True)
    inner = Counter(lower for own, name in levels for upper, lower in list(pairwise(own))[:1] if upper == name)
    are_words = inner.total() == len(images) and not any(re.search(r"\d", name) for name in inner)
    if all(_PART.fullmatch(" ".join(words(name))) for name in names):
        doubt = f"The folders {first_few(names)} of {root} look like parts of the data, not classes."
    elif are_words and len(inner) > len(names) and not (_name_no_class(inner, names) or are_patients(inner)):
        doubt = _two_levels(root, names, inner)
    else:
        return ()
    remedy = f"{_GIVE_A_TABLE} If {first_few(names)} are the classes, pass --classes {len(names)}."
    return (Finding("error", None, f"{doubt} {remedy}", DOUBTFUL_FOLDERS),)


def _two_levels(root: Path, above: Collection[str], below: Collection[str]) -> str:
    return f"The classes of {root} may be {first_few(sorted(above))}, or {first_few(sorted(below))} within those."


def look_like_patients(images: Sequence[Entry], categories: Sequence[str | None]) -> bool:
    """Patients' folders say so, or hold one scan each, or the same few files that no number tells apart."""
    folders = set(categories)
    names = Counter(image.stem for image in images)
    shared = set(names.values()) == {len(folders)} and not all(re.search(r"\d", name) for name in names)
    are_named = len(folders) >= _FEWEST_IDS and all(_PATIENT.fullmatch(str(name)) for name in folders)
    return len(images) == len(folders) or shared or are_named


def _folders(image: Entry) -> list[str]:
    """A class may share its folder with a side, as in `train_cats`."""
    folders = [name for name in image.folders if not side_of(name) and plain(name) not in ("images", "img")]
    own = [name for name in folders if not (image.side and side_within(name))]
    return own or list(map(without_side, folders[-1:]))


def _name_no_class(names: Collection[str], others: Collection[str]) -> bool:
    are_ids = len(names) > max(len(others), _FEWEST_IDS) and all(re.search(r"\d\d", name) for name in names)
    return are_ids or all(
        _PATIENT.fullmatch(name)
        or names_occasion(name)
        or modality(tokens(name))
        or any(map(_NO_CLASS.fullmatch, words(name)))
        for name in names
    )
