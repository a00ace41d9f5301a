"""Find each case's file in a folder of masks."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from bundle_trainer.data.case import Case
from bundle_trainer.data.groups import named_after_patients
from bundle_trainer.data.layouts.tree import Entry, find_scans
from bundle_trainer.data.names import IMAGE_WORDS, MASK_WORDS, main_path, paths, stem, words
from bundle_trainer.errors import InputError
from bundle_trainer.wording import first_few, plural

Key = tuple[str, ...]
_SAY_NOTHING = {*IMAGE_WORDS, *MASK_WORDS, "pred", "prediction", "predicted", "trans", "rtstruct"}


def masks_for(cases: Sequence[Case], folder: Path) -> dict[str, str]:
    """Return the file for each case's name. One way of naming must give every case a file, and none may have two."""
    entries, namings = _entries(cases, folder), _namings(cases)
    ways = (
        {name: files[key] for key, name in naming.items() if key in files}
        for files in (_by_key(entries, with_folders=True), _by_key(entries, with_folders=False))
        for naming in namings
    )
    exact = max(ways, key=len, default={})
    found = {case.name: list(exact.get(case.name, ())) for case in cases}
    owners = {key: name for naming in reversed(namings) for key, name in naming.items()}
    taken, additions = {entry for own in exact.values() for entry in own}, set[Key]()
    for entry in (entry for entry in entries if entry not in taken):
        if held := _longest_within(own := _key("/".join([*entry.folders, entry.stem])), owners):
            found[owners[held]].append(entry)
            additions.add(tuple(word for word in own if word not in held))
    if several := [name for name, own in found.items() if len(own) > 1]:
        raise InputError(
            f"{folder} has more than one file for {plural(len(several), 'case')} of {len(cases)}. {several[0]} has "
            f"{first_few([entry.relative for entry in found[several[0]]])}. Put those to score into a folder alone."
        )
    # A tool adds the same to every name. Anything else may be the mask of another scan.
    is_one_way = not exact and len(additions) == 1
    if lacking := [name for name, own in found.items() if not own or not (is_one_way or name in exact)]:
        raise InputError(
            f"{folder} has no mask for {plural(len(lacking), 'case')} of {len(cases)}: {first_few(lacking)}. "
            "Give each case one file with its name, and an empty mask where nothing was found."
        )
    return {name: own[0].path for name, own in found.items()}


def _entries(cases: Sequence[Case], folder: Path) -> list[Entry]:
    """Leave out the cases' own images, and the probabilities that `bt predict` writes beside a mask."""
    entries = list({entry.path: entry for entry in find_scans(folder, with_sides=False)}.values())
    images = {file for case in cases for file in paths(case.fields.get("image"))}
    images -= {file for case in cases for file in paths(case.fields.get("label"))}
    maps = {(entry.folders, f"{entry.stem}_probabilities") for entry in entries}
    return [entry for entry in entries if entry.path not in images and (entry.folders, entry.stem) not in maps]


def _namings(cases: Sequence[Case]) -> list[dict[Key, str]]:
    """Return the case of each key, for each way of naming that tells all cases apart."""
    ways = (
        [case.name for case in cases],
        [case.name for case in named_after_patients(cases)],
        [stem(main_path(case.fields) or "") for case in cases],
        [stem(next(iter(paths(case.fields.get("label"))), "")) for case in cases],
        [Path(main_path(case.fields) or "").parent.name for case in cases],  # A folder for each patient's channels.
    )
    namings = ({_key(name): case.name for case, name in zip(cases, names, strict=True)} for names in ways)
    return [naming for naming in namings if len(naming) == len(cases)]


def _by_key(entries: Sequence[Entry], with_folders: bool) -> dict[Key, list[Entry]]:
    files = defaultdict(list)
    for entry in entries:
        files[_key("/".join([*entry.folders * with_folders, entry.stem]))].append(entry)
    return files


def _longest_within(key: Key, known: Mapping[Key, str]) -> Key:
    parts = (key[start : start + size] for size in range(len(key), 0, -1) for start in range(len(key) - size + 1))
    return next((part for part in parts if part in known), ())


def _key(name: str) -> Key:
    return tuple(word for word in words(name) if word not in _SAY_NOTHING)
