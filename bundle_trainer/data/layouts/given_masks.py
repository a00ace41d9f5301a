"""Find each case's mask in a folder that another program, or another rater, has filled."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from bundle_trainer.data.case import Case
from bundle_trainer.data.groups import named_after_patients
from bundle_trainer.data.layouts.tree import find_scans
from bundle_trainer.data.names import IMAGE_WORDS, MASK_WORDS, main_path, paths, stem, words
from bundle_trainer.errors import InputError
from bundle_trainer.wording import first_few, plural

_SAY_NOTHING = {*IMAGE_WORDS, *MASK_WORDS, "pred", "prediction", "predicted", "trans", "rtstruct"}


def masks_for(cases: Sequence[Case], folder: Path) -> dict[str, str]:
    """Return the file for each case's name. One way of naming must give every case a file of its own."""
    entries = find_scans(folder)
    of_cases = (
        [case.name for case in cases],
        [case.name for case in named_after_patients(cases)],
        [stem(main_path(case.fields) or "") for case in cases],
        [stem(next(iter(paths(case.fields.get("label"))), "")) for case in cases],
    )
    of_files = (["/".join([*each.folders, each.stem]) for each in entries], [each.stem for each in entries])
    best: dict[str, str] = {}
    for file_names in of_files:
        files = defaultdict(list)
        for name, entry in zip(file_names, entries, strict=True):
            files[_key(name)].append(entry.path)
        for keys in (list(map(_key, names)) for names in of_cases):
            if len(set(keys)) == len(cases):
                found = {
                    case.name: files[key][0] for case, key in zip(cases, keys, strict=True) if len(files[key]) == 1
                }
                best = max(best, found, key=len)
    if lacking := [case.name for case in cases if case.name not in best]:
        raise InputError(
            f"{folder} has no mask, or more than one, for {plural(len(lacking), 'case')} of {len(cases)}: "
            f"{first_few(lacking)}. Give each case one file with its name, and an empty mask where nothing was found."
        )
    return best


def _key(name: str) -> tuple[str, ...]:
    return tuple(word for word in words(name) if word not in _SAY_NOTHING)
