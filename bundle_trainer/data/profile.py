"""Sum up a dataset in a few numbers."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import median_low

from bundle_trainer.data.case import Split
from bundle_trainer.data.facts import ImageFacts


@dataclass(frozen=True)
class Spread:
    """The least, median and greatest value along each axis."""

    least: tuple[float, ...]
    median: tuple[float, ...]
    most: tuple[float, ...]


@dataclass(frozen=True)
class ClassShare:
    """A label value after `--label-map`. `voxels` is None for the class of a whole image."""

    value: int
    name: str | None
    cases: int
    voxels: int | None


@dataclass(frozen=True)
class Profile:
    """`intensity` has two axes: each image's minimum and its maximum. `groups` is None where nothing is grouped."""

    train: int
    val: int
    groups: int | None
    channels: tuple[int, ...]
    shape: Spread | None
    spacing: Spread | None
    intensity: Spread | None
    classes: tuple[ClassShare, ...]


def profile(
    split: Split, images: Sequence[ImageFacts], counts: Mapping[str, Counter[int]], names: Mapping[int, str]
) -> Profile:
    cases = (*split.train, *split.val)
    grouped = any(case.group is not None for case in cases)
    has_masks = not any(isinstance(case.fields.get("label"), int) for case in cases)
    voxels, present = Counter[int](), Counter[int]()
    for count in counts.values():
        voxels.update(count)
        present.update(count.keys())
    return Profile(
        train=len(split.train),
        val=len(split.val),
        groups=len({case.group or (case.name,) for case in cases}) if grouped else None,
        channels=tuple(sorted({image.channels for image in images})),
        shape=_spread([image.shape for image in images]),
        spacing=_spread([image.spacing for image in images if image.spacing]),
        intensity=_spread([(image.low, image.high) for image in images]),
        classes=tuple(
            ClassShare(value, names.get(value), present[value], voxels[value] if has_masks else None)
            for value in sorted(present)
        ),
    )


def _spread(rows: Sequence[Sequence[float]]) -> Spread | None:
    if not rows:
        return None
    length = Counter(map(len, rows)).most_common(1)[0][0]
    axes = list(zip(*(row for row in rows if len(row) == length), strict=True))
    return Spread(tuple(map(min, axes)), tuple(map(median_low, axes)), tuple(map(max, axes)))
