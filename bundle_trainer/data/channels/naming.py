"""Name a model's channels, after its training cases or its bundle. No name may tell of a case."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from bundle_trainer.bundle import head
from bundle_trainer.data.case import Case
from bundle_trainer.data.channels.clues import Tokens, described, file_labels, modality, shortened, tokens, unified
from bundle_trainer.data.names import MASK_WORDS, paths
from bundle_trainer.wording import plural

Naming = tuple[str, ...]

# The name of a channel whose file has no ending of its own, as `p1.nii` beside `p1_contrast.nii`.
UNMARKED = "image"
ALIASES = "channel_aliases"
_PLACEHOLDER = re.compile(r"channel_\d+|[RGB]")
_CASES_READ = 200


@dataclass(frozen=True)
class Channels:
    """What a model takes as its image, by which to read new cases.

    Each of `namings` names every file of a case, in order: a table's columns and the files in them may differ, and
    new cases may follow either. `images` and `labels` are the run's `--images` and `--labels`.
    """

    count: int | None = None
    namings: tuple[Naming, ...] = ()
    images: tuple[str, ...] = ()
    labels: str | tuple[str, ...] | None = None

    @property
    def names(self) -> Naming:
        return self.namings[0] if self.namings else ()

    @property
    def files(self) -> int:
        """The files of a case whose channels lie apart."""
        return len(self.names) or len(self.images) or self.count or 1

    @property
    def takes_mask(self) -> bool:
        """Whether a channel is itself named as a mask, such as an earlier stage's."""
        return any(MASK_WORDS.intersection(tokens(name)) for name in self.names)

    @property
    def wanted(self) -> str:
        """Such as `2 channels (t2, flair)`."""
        count = plural(self.count or self.files, "channel")
        return f"{count} ({', '.join(self.names)})" if self.names else count

    @property
    def remedy(self) -> str:
        if self.files == 1:
            return "Give one image of that kind for each case, or choose it with --images."
        if not self.names:
            return "Give one file that holds them all, or repeat --images for each, in the order of training."
        return "Name a file after each, or repeat --images with a pattern or column for each, in that order."


def name_channels(cases: Sequence[Case], images: Sequence[str]) -> tuple[Naming, ...]:
    """Return each way in which the cases name their channels, the most telling first. `images` is `--images`."""
    files = [own for case in cases if (own := paths(case.fields.get("image")))]
    if not files:
        return ()
    count = Counter(map(len, files)).most_common(1)[0][0]
    files = [own for own in files if len(own) == count]
    files = files[:: 1 + len(files) // _CASES_READ]
    if count == 1:
        stacked, chosen = described(files[0]), modality(tokens(images[0].rpartition("/")[2])) if images else None
        if len(stacked) > 1 and not images:
            return (stacked,) if _are_distinct(stacked) else ()
        return ((chosen,),) if chosen else ()
    columns = tuple(images) if len(images) == count and all(map(is_name, images)) else ()
    by_stem, by_folder = (_usual_labels(labels) for labels in zip(*map(file_labels, files), strict=True))
    found = [described(files[0]), columns, by_stem, by_folder]
    namings = [each for names in found for each in (tuple(map(shortened, names)), names) if _are_distinct(each)]
    return tuple(sorted(dict.fromkeys(namings), key=_worth, reverse=True))


def declared_channels(metadata: Mapping[str, Any]) -> Naming:
    """Return the names in a bundle's `channel_def`, if they tell files apart."""
    inputs = head.described(metadata, "inputs")
    given = inputs.get("channel_def")
    if not isinstance(given, dict) or not given or inputs.get("num_channels") not in (None, len(given)):
        return ()
    names = tuple(str(given.get(str(place), given.get(place, ""))).strip() for place in range(len(given)))
    if len(names) == 1:
        return names if len(tokens(names[0])) == 1 and modality(tokens(names[0])) else ()
    return names if _are_distinct(names) and not any(map(_PLACEHOLDER.fullmatch, names)) else ()


def declared_aliases(metadata: Mapping[str, Any]) -> tuple[Naming, ...]:
    """Return each other way in which the training files named those channels, as `bt` has stated it."""
    stated = head.described(metadata, "inputs").get(ALIASES) if declared_channels(metadata) else None
    return tuple(tuple(map(str, names)) for names in stated or ())


def each_label(labels: str | Sequence[str] | None) -> tuple[str, ...]:
    """Return the values of `--labels`, however often it was given."""
    return (labels,) if isinstance(labels, str) and labels else tuple(labels or ())


def is_name(selector: str) -> bool:
    """Tell `--images t2` from a pattern or a path."""
    return re.fullmatch(r"[\w -]+", selector) is not None


def is_numbered(names: Naming) -> bool:
    """Tell whether these names say no more than each channel's place. So it is where there are none."""
    return all(name.isdecimal() for name in names)


def is_renumbered(names: Naming) -> bool:
    """Tell the numbers of files that were taken in another order than those numbers give."""
    return is_numbered(names) and list(names) != sorted(names, key=int)


def _usual_labels(labels: Sequence[list[Tokens]]) -> Naming:
    """Keep the tokens that most cases have in the same place. Any other may be a patient's name."""
    names = []
    for channel in zip(*labels, strict=True):
        counts = Counter(token for label in channel for token in set(label))
        usual = {token for token, count in counts.items() if 2 * count > len(channel)}
        if len(channel) == 1:  # One case cannot show which tokens are its own.
            usual = {token for token in usual if modality([token]) or re.fullmatch(r"00\d\d", token)}
        name = Counter("_".join(token for token in label if token in usual) for label in channel).most_common(1)[0][0]
        names.append(name or (UNMARKED if 2 * channel.count(()) > len(channel) else ""))
    return tuple(names)


def _are_distinct(names: Naming) -> bool:
    keys = {unified(tokens(name)) for name in names}
    return len(keys) == len(names) > 1 and all(keys)


def _worth(names: Naming) -> tuple[int, bool]:
    return sum(modality(tokens(name)) is not None for name in names), not is_numbered(names)
