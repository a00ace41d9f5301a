"""Find masks that are one structure each: a folder of them for each case, or a pattern of `--labels` for each."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from bundle_trainer.data.annotators import by_two_annotators, names_annotator, two_annotators
from bundle_trainer.data.layouts.pairing import bare
from bundle_trainer.data.layouts.tree import Entry
from bundle_trainer.data.names import MASK_WORDS, scan_suffix, stem, words
from bundle_trainer.errors import InputError

_PROGRAMS = {"auto", "pred", "prediction"}
_FILE_WORDS = {"path", "file", "filename"}


def structure_names(labels: Sequence[str]) -> list[str]:
    """Name each structure after its pattern or column: `*_liver_mask.nii.gz` gives `liver`."""
    given = {_without_ending(label): label for label in labels}
    if pair := by_two_annotators(given):
        raise InputError(f"{two_annotators((given[pair[0]], given[pair[1]]))} Give --labels for only one of them.")
    pieces = [re.findall(r"[^\W_]+", _without_ending(label)) for label in labels]
    shared = set.intersection(*map(set, pieces))
    names = [
        "_".join(piece for piece in own if piece.lower() not in MASK_WORDS | _FILE_WORDS and piece not in shared)
        or "_".join(own[-1:])
        for own in pieces
    ]
    if not all(names) or len({name.casefold() for name in names}) < len(names):
        raise InputError(
            f"--labels is repeated, but {' and '.join(labels)} do not name a structure each. "
            "Write them as in --labels '*_liver.nii.gz' --labels '*_spleen.nii.gz'."
        )
    return names


def label_field(labels: Sequence[str], values: Sequence[Any], origin: str) -> Any:
    """Return the label that a list gives in these columns or fields.

    That is their one value, a mask for each structure, or a list of cells for `data.columns` to read.
    """
    if len(labels) < 2:
        return next(iter(values), None)
    filled = [value for value in values if value not in (None, "")]
    odd = [value for value in filled if not (isinstance(value, str) and scan_suffix(value.strip()))]
    if not filled:
        return None
    if len(odd) == len(filled):
        return list(values)
    if odd:
        raise InputError(
            f"{origin}: --labels is repeated, which takes a mask file for each structure, but one is {odd[0]!r}. "
            "Name columns of masks alone, or of findings alone."
        )
    return {name: value for name, value in zip(structure_names(labels), values, strict=True) if value in filled}


def _without_ending(label: str) -> str:
    folder, _, name = label.rpartition("/")
    return f"{folder}/{stem(name).partition('.')[0]}"


def fold_structures(masks: Sequence[Entry], images: Sequence[Entry]) -> list[Entry]:
    """Return one entry for each folder of structures, as TotalSegmentator has them, or else the masks as they are."""
    by_folder = defaultdict(list)
    for mask in masks:
        by_folder[mask.folders].append(mask)
    if not _are_structures(masks, images, len(by_folder)):
        return list(masks)
    return [
        Entry(
            found[0].path.rpartition("/")[0],
            folders[:-1],
            folders[-1],
            structures=tuple((mask.stem, mask.path) for mask in found),
            side=found[0].side,
        )
        for folders, found in by_folder.items()
    ]


def _are_structures(masks: Sequence[Entry], images: Sequence[Entry], folders: int) -> bool:
    """Their names come back from case to case, differ by more than a number, and tell of no image and no reader."""
    homes = {image.folders for image in images}
    if not masks or any(mask.segments or not mask.folders or mask.folders in homes for mask in masks):
        return False
    counts = Counter(mask.stem for mask in masks)
    names = {bare(name) for name in counts}
    spelled = {tuple(word for word in name if len(word) > 1 and not word.isdecimal()) for name in names}
    of_images = {bare(image.stem)[:length] for image in images for length in range(len(bare(image.stem)) + 1)}
    return (
        len(spelled) > 1
        and len(masks) > folders >= len(images) / 8
        and 2 * max(counts.values()) > folders
        and (folders > 1 or len(homes) == len(images) == 1)
        and names.isdisjoint(of_images)
        and not any(name[: len(own)] == own for own in {bare(image.stem) for image in images} - {()} for name in names)
        and not any(names_annotator(name) or _PROGRAMS.intersection(words(name)) for name in counts)
    )
