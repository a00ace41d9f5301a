"""Tell which slices make one volume, and where each lies in it."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

from bundle_trainer.data.case import Case
from bundle_trainer.data.names import PICTURES, file_format, main_path, paths, plain, stem
from bundle_trainer.data.occasions import HASH, occasions_in
from bundle_trainer.errors import InputError

_SLICE = re.compile(r"z|slice(no|nr|num|number|index|idx|id|location|position)?|instancenumber")
_SERIES = {"phase", "timepoint", "visit", "session", "day", "eye", "laterality", "series", "seriesinstanceuid"}
_NAMED_SLICE = re.compile(r"(?i)slice[-_ ]?(\d+)")
_BARE = re.compile(r"(?:^|[-_ ])\d+$")
_TILE = re.compile(r"(?:(?:patch|tile|crop|[xy])(?:min|id|no|index|idx)?|row|col|column)\d*")
_NAME_PART = re.compile(rf"(?i){HASH}|[^\W\d_]+[-_ ]?\d+|[^\W\d_]+|\d+")
# Numbers that span more than any scan has do not count slices.
_MOST_SLICES = 4096


@dataclass(frozen=True)
class _Slice:
    """`place` is its number with the tile that it shows. `traits` are its other cells and the parts of its path."""

    stack: Hashable
    place: Hashable
    is_stated: bool
    traits: Mapping[tuple[int, str], str]


def patients_by_image(cases: Sequence[Case], dimensions: int | None = None) -> dict[str, str]:
    """Return the patient behind each image, if the cases are slices and grouped. One without a group stands alone.

    A patient's several volumes stay apart. Pictures are slices, and so is whatever a network of two `dimensions` takes.
    """
    by_image = {_image(case): case for case in cases}
    # The cases of one image form a group of that name, which is no patient.
    groups = {
        image: group for image, case in by_image.items() if (group := case.stack or case.group) and group != image
    }
    if not groups or not (dimensions == 2 or all(file_format(image) in PICTURES for image in by_image)):
        return {}
    names = _names(cases)
    occasions = {image: _occasion_of(by_image[image], names[image]) for image in groups}
    slices = {image: _slice(by_image[image], names[image], (groups[image], occasions[image])) for image in groups}
    for image, part in _parts({image: one for image, one in slices.items() if one}).items():
        occasions[image] = f"{occasions[image]} {part}".strip()
    several = Counter(group for group, _ in {(group, occasions[image]) for image, group in groups.items()})
    return {image: case.name for image, case in by_image.items()} | {
        image: f"{group} {occasions[image]}".strip() if several[group] > 1 else group for image, group in groups.items()
    }


def place_in_stack(case: Case) -> list[float]:
    """Return the number of a slice, where a field tells it, or its name calls it so."""
    return _listed_place(case) or [float(number) for number in _NAMED_SLICE.findall(stem(_image(case)))[-1:]]


def slice_indices(cases: Sequence[Case], patients: Mapping[str, str]) -> dict[str, list[int]]:
    """Return the index of each slice, in their order, for the volumes whose numbers show which slices are missing."""
    _refuse_repeats(cases, patients)
    places = defaultdict(list)
    for case in cases:
        places[patients[_image(case)]].append(place_in_stack(case))
    steps = {
        patient: [after[0] - before[0] for before, after in pairwise(sorted(own))]
        for patient, own in places.items()
        if len(own) > 1 and all(own)
    }
    are_counted = _is_usual(1, [step for own in steps.values() for step in own])
    indices = {}
    for patient, own in steps.items():
        unit = 1 if are_counted and all(step % 1 == 0 for step in own) else min(own)
        if min(own) > 0 and ((are_counted and unit == 1) or _is_usual(unit, own)):
            counts = [step / unit for step in own]
            if sum(counts) < _MOST_SLICES and all(abs(count - round(count)) < 0.1 for count in counts):
                indices[patient] = [0, *accumulate(map(round, counts))]
    return indices


def _is_usual(step: float, steps: Sequence[float]) -> bool:
    return 2 * sum(abs(each - step) < step / 10 for each in steps) >= len(steps)


def _refuse_repeats(cases: Sequence[Case], patients: Mapping[str, str]) -> None:
    names, first = _names(cases), dict[Hashable, Case]()
    for case in cases:
        one = _slice(case, names[image := _image(case)], patients[image])
        if one and one.is_stated and _image(other := first.setdefault((one.stack, one.place), case)) != image:
            raise InputError(
                f"{other.name} and {case.name} are both slice {place_in_stack(case)[0]:g} of {one.stack}, so they "
                "cannot lie in one volume. Tell its scans apart in a column `series`, or pass --per-slice."
            )


def _image(case: Case) -> str:
    return main_path(case.fields) or case.name


def _names(cases: Sequence[Case]) -> dict[str, str]:
    """Return each image's path below the folder that all share, without its suffix."""
    images = [_image(case) for case in cases]
    start = len(os.path.commonprefix(images).rpartition("/")[0])  # noqa: RUF071
    return {image: image[start:].rpartition(".")[0] for image in images}


def _listed_place(case: Case) -> list[float]:
    cells = (str(cell) for key, cell in sorted(case.fields.items()) if _SLICE.fullmatch(plain(key)))
    return [float(cell) for cell in cells if re.fullmatch(r"-?\d+(\.\d*)?", cell)]


def _occasion_of(case: Case, name: str) -> str:
    """Return what says that it tells a patient's volumes apart, such as the frames of a heartbeat, or the two eyes."""
    titles = _SERIES | ({"frame"} if _listed_place(case) else set())
    cells = [str(cell) for key, cell in sorted(case.fields.items()) if plain(key) in titles]
    return " ".join(cells or occasions_in(name))


def _slice(case: Case, name: str, stack: Hashable) -> _Slice | None:
    """Where nothing states a slice's number, it is the last in its name. Other bare numbers may then count tiles."""
    folders, _, file = name.rpartition("/")
    parts, stated = _NAME_PART.findall(file), place_in_stack(case)
    numbered = [at for at, part in enumerate(parts) if part[-1].isdecimal() and not re.fullmatch(f"(?i){HASH}", part)]
    if not (stated or numbered):
        return None
    own = max((at for at in numbered if _NAMED_SLICE.search(parts[at])), default=len(parts)) if stated else numbered[-1]
    traits = {
        (0, key): str(cell)
        for key, cell in case.fields.items()
        if isinstance(cell, str | int | float) and key != "label" and not paths(cell)
    }
    traits |= {(1, f"{at:03}"): folder for at, folder in enumerate(folders.split("/"))}
    traits |= {
        (2, f"{at:03}"): part for at, part in enumerate(parts) if at != own and (stated or not _BARE.search(part))
    }
    tile = [cell for (kind, key), cell in sorted(traits.items()) if _TILE.fullmatch(plain(cell if kind else key))]
    number = stated or [re.findall(r"\d+", parts[own])[-1]]
    return _Slice(stack, (*number, *tile, *filter(str.isdecimal, parts[own + 1 :])), bool(stated), traits)


def _parts(slices: Mapping[str, _Slice]) -> dict[str, str]:
    """A number that repeats in a stack shows several scans. Return each slice's scan, by the traits that end that."""
    counts = Counter((one.stack, one.place) for one in slices.values())
    mixed = {stack for (stack, _), count in counts.items() if count > 1}
    repeating = [one for one in slices.values() if one.stack in mixed]
    chosen: list[tuple[int, str]] = []
    left = sorted({trait for one in repeating for trait in one.traits})
    while repeats := _repeats(repeating, chosen):
        trials = ([*chosen, trait] for trait in left)
        fitting = [trial for trial in trials if _repeats(repeating, trial) < repeats and _are_scans(repeating, trial)]
        if not fitting:
            return {}
        chosen = min(fitting, key=lambda trial: (_repeats(repeating, trial), len(_sizes(repeating, trial))))
    # What parts most stacks for that reason also parts those whose scans happen to share no number.
    divided = sum(count > 1 for count in Counter(scan[0] for scan in _sizes([*slices.values()], chosen)).values())
    return {
        image: " ".join(_scan(one, chosen)[1:])
        for image, one in slices.items()
        if one.stack in mixed or 2 * len(mixed) >= divided
    }


def _scan(one: _Slice, traits: Sequence[tuple[int, str]]) -> tuple[Any, ...]:
    return one.stack, *(one.traits.get(trait, "") for trait in traits)


def _sizes(slices: Sequence[_Slice], traits: Sequence[tuple[int, str]]) -> Counter[tuple[Any, ...]]:
    return Counter(_scan(one, traits) for one in slices)


def _repeats(slices: Sequence[_Slice], traits: Sequence[tuple[int, str]]) -> int:
    return len(slices) - len({(_scan(one, traits), one.place) for one in slices})


def _are_scans(slices: Sequence[_Slice], traits: Sequence[tuple[int, str]]) -> bool:
    """Scans share many numbers. A running number also ends all repeats, and any column may end a single one."""
    sizes, largest = _sizes(slices, traits), dict[Hashable, int]()
    for (stack, *_), size in sizes.items():
        largest[stack] = max(size, largest.get(stack, 0))
    ended, moved = _repeats(slices, []) - _repeats(slices, traits), len(slices) - sum(largest.values())
    if all(one.is_stated for one in slices):
        return ended == moved or (3 * ended >= moved and ended > len(largest) and 2 * len(sizes) < len(slices))
    # The last number may count something else, such as the few contrasts of each slice.
    return 2 * ended >= moved and len(slices) / len(sizes) > len(sizes) / len(largest)
