"""Find the masks that their names do not give away, and that would become a channel or stay unused."""

import os
import shlex
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence

import numpy as np

from bundle_trainer.data.checks.facts import image_facts
from bundle_trainer.data.formats.scans import read_image
from bundle_trainer.data.layouts.pairing import Pairs, modalities
from bundle_trainer.data.layouts.tree import Entry
from bundle_trainer.data.names import words
from bundle_trainer.errors import InputError

_MOST_READ = 12
_TRUTH = {"gt", "truth", "groundtruth"}


def holds_mask(path: str) -> bool | None:
    """A mask has patches of few values. A blank file may be anything."""
    facts = image_facts(scan := read_image(path), [path], order="K")
    if all(each.low == each.high for each in facts.sampled):
        return None
    if all(each.like_mask or each.low == each.high for each in facts.sampled):
        return True
    # Resizing or JPEG has blurred its black and white.
    black, white = np.mean(np.abs(scan.array) < facts.high / 16), np.mean(scan.array > facts.high * 15 / 16)
    return bool(black + white > 0.9 and 4 * white > 1 - black)


def refuse_masks_as_channels(pairs: Pairs) -> None:
    channels = defaultdict(list)
    for found in (found for found in pairs.values() if len(found) > 1):
        for name, image in zip(modalities(found), found, strict=True):
            channels[name].append(image)
    masks = [files for files in channels.values() if _are_masks(files)]
    if masks and (images := [files for files in channels.values() if files not in masks]):
        options = " ".join(f"--images {_pattern(files)}" for files in images)
        raise InputError(
            f"{masks[0][0].relative} holds a mask, but would be a channel, with {next(iter(pairs)).relative} as the "
            f"label. {_choice(masks[0], pairs, f'{options} ')} For a mask as a channel, repeat --images for it."
        )


def refuse_unused_masks(pairs: Pairs, unused: set[Entry]) -> None:
    """Beside what calls itself the ground truth, a parallel folder such as `scribbles` is a further field."""
    if all(_TRUTH.intersection(words(mask.relative)) for mask in pairs):
        stems = {found[0].stem for found in pairs.values()}
        unused = {entry for entry in unused if entry.stem not in stems}
    for files in filter(_are_masks, _kinds(unused, len(pairs))):
        if not _are_masks(images := [found[0] for found in pairs.values()]):
            raise InputError(
                f"{files[0].relative} and its like hold masks, but {next(iter(pairs)).relative} would be the label. "
                + _choice(files, pairs, f"--images {_pattern(images)} ")
            )


def _choice(masks: Sequence[Entry], pairs: Pairs, images: str) -> str:
    return f"Say which it is: {images}--labels {_pattern(masks)}, or else --labels {_pattern(list(pairs))}."


def _kinds(entries: Collection[Entry], cases: int) -> Iterator[list[Entry]]:
    """Yield the files that are named and placed alike, and of which most cases may have one."""
    named = {entry: set(words(entry.relative)) for entry in sorted(entries, key=lambda entry: entry.path)}
    counts, kinds = Counter(word for own in named.values() for word in own), defaultdict(list)
    for entry, own in named.items():
        kinds[frozenset(word for word in own if 2 * counts[word] > cases and not word.isdecimal())].append(entry)
    return (files for files in kinds.values() if len(files) >= min(cases, cases // 2 + 2))


def _are_masks(files: Sequence[Entry]) -> bool:
    """The first that is not blank tells it."""
    told = (holds_mask(file.path) for file in files[:: max(1, len(files) // _MOST_READ)])
    try:
        return next((each for each in told if each is not None), False)
    except InputError:  # The check names a damaged file together with every other fault.
        return False


def _pattern(files: Sequence[Entry]) -> str:
    """Return a glob for them: their folder if they share it, and the ending of their names."""
    names = [file.path.rpartition(os.sep)[2] for file in files]
    ending = os.path.commonprefix([name[::-1] for name in names])[::-1]  # noqa: RUF071
    folders = {file.folders[-1:] for file in files}
    folder = [*folders.pop()] if len(folders) == 1 else []
    return shlex.quote("/".join([*(folder or ["*"] * (ending in names)), "*" * (ending not in names) + ending]))
