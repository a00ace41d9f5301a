"""Sum up a dataset in a few numbers."""

from collections import Counter
from collections.abc import Mapping, Sequence
from statistics import median_low

from bundle_trainer.data.case import ChannelProfile, ClassShare, Profile, Split, Spread
from bundle_trainer.data.checks.facts import ChannelFacts, ImageFacts
from bundle_trainer.data.columns import column_profiles


def profile(
    split: Split, images: Sequence[ImageFacts], counts: Mapping[str, Counter[int]], names: Mapping[int, str]
) -> Profile:
    cases = (*split.train, *split.val)
    grouped = any(case.group is not None for case in cases)
    has_masks = not any(isinstance(case.fields.get("label"), int | float) for case in cases)
    voxels, present = Counter[int](), Counter[int]()
    examples: dict[int, str] = {}
    # Those with the most values come last, so that few cases show all of them.
    for name, count in sorted(counts.items(), key=lambda item: len(item[1])):
        examples |= dict.fromkeys(count, name)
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
            ClassShare(value, names.get(value), present[value], voxels[value] if has_masks else None, examples[value])
            for value in sorted(present)
        ),
        each_channel=tuple(map(_channel, zip(*(image.sampled for image in images), strict=False))),
        columns=column_profiles(split, cases),
    )


def _channel(images: Sequence[ChannelFacts]) -> ChannelProfile:
    intensity = _spread([(image.low, image.high, image.high - image.low) for image in images])
    assert intensity
    return ChannelProfile(intensity, masks=sum(image.like_mask for image in images))


def _spread(rows: Sequence[Sequence[float]]) -> Spread | None:
    if not rows:
        return None
    length = Counter(map(len, rows)).most_common(1)[0][0]
    axes = list(zip(*(row for row in rows if len(row) == length), strict=True))
    return Spread(tuple(map(min, axes)), tuple(map(median_low, axes)), tuple(map(max, axes)))
