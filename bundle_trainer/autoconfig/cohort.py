"""Sum up the training cases for the planner, along the axes that the network will see."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from bundle_trainer.data.channels.clues import modality, tokens
from bundle_trainer.data.checks.anatomy import Anatomy, Structure
from bundle_trainer.data.checks.facts import ChannelFacts, ImageFacts
from bundle_trainer.data.checks.undrawn_checks import FINDING, ORGAN_VARIES

Vector = tuple[float, ...]
Kind = Literal["ct", "pet", "colour", "scores", "map", "other"]
# A voxel that is this many times as long as it is wide belongs to a thick slice.
THICK = 3
# In Hounsfield units. Fat lies below the first and tissue above the second.
_FAT, _TISSUE, _FAR_BELOW_AIR = -80, 30, -3100
_AIR = (-1150, -900)
_MOSTLY = 0.75
_MOST_SCORE = 20
# A piece of up to so many voxels is a slip of the pen.
_SPECK = 3
# The standard deviation of an organ's centre, as a share of the image.
_ORGAN_STRAYS, _FEWEST_ALIKE = 0.085, 5
_BODY_AXES = {"R": 0, "L": 0, "A": 1, "P": 1, "S": 2, "I": 2}


@dataclass(frozen=True)
class Channel:
    """`foreground` has the 0.5th and the 99.5th percentile of the labelled voxels.

    `scores` are signed numbers of a fixed meaning, as in a z-score map. A `map`, such as an ADC's, is computed too, but
    comes in several units.
    """

    name: str
    kind: Kind
    foreground: tuple[float, float] | None = None


@dataclass(frozen=True)
class ClassExtent:
    """A class in one case, in millimetres. `place` is its centre as a share of the image, from -0.5 to 0.5."""

    volume: float
    centre: Vector
    place: Vector
    thickness: float
    is_one_piece: bool
    length: float = 0.0


@dataclass(frozen=True)
class Cohort:
    """`spacings` and `extents` have a row for each case, in millimetres, or in pixels unless `has_spacing`.

    `extents` are those after any crop. `filled` is the typical share of a scan that cropping keeps, if it is cropped.
    `sightings` has, for each class in the order of the outputs, the cases that show it, by name.
    `labelled_extent` is the typical size of a box around all of a case's structures.
    With `can_trim`, cutting off a border of zeros loses no label. Unless it `is_placed`, its headers tell no position.
    So many cases are `unlabelled`. With `has_gaps`, masks have unknown voxels, and if `is_scribbled` little else.
    """

    spacings: tuple[Vector, ...]
    extents: tuple[Vector, ...]
    channels: tuple[Channel, ...]
    outputs: int
    has_spacing: bool = True
    is_oriented: bool = True
    filled: float | None = None
    overlap: bool = False
    names: tuple[str, ...] = ()
    sightings: tuple[Mapping[str, ClassExtent], ...] = ()
    labelled_extent: Vector | None = None
    is_grey_in_colour: bool = False
    can_trim: bool = False
    is_placed: bool = True
    unlabelled: int = 0
    has_gaps: bool = False
    is_scribbled: bool = False

    @property
    def rank(self) -> int:
        return len(self.spacings[0])

    @property
    def spacing(self) -> Vector:
        return _median(self.spacings)

    @property
    def extent(self) -> Vector:
        return _median(self.extents)

    @property
    def shows_organs(self) -> bool:
        return bool(self.sightings) and all(map(is_organ, self.names, self.sightings))


def is_organ(name: str, cases: Mapping[str, ClassExtent]) -> bool:
    """An organ is alike in place and size from case to case. Along one axis, a volume's field of view may vary."""
    if len(cases) < _FEWEST_ALIKE or any(map(FINDING.match, tokens(name))):
        return False
    strays = np.sort(np.std([one.place for one in cases.values()], axis=0))[:2]
    sizes = np.log([one.volume for one in cases.values()])
    return bool(strays.max() < _ORGAN_STRAYS and sizes.std() < ORGAN_VARIES)


@dataclass(frozen=True)
class _Frame:
    """Puts a case's numbers for each axis into the network's order and direction."""

    order: tuple[int, ...]
    shape: np.ndarray
    spacing: np.ndarray
    is_reversed: np.ndarray

    def millimetres(self, voxels: Sequence[float] | np.ndarray) -> np.ndarray:
        return np.asarray(voxels)[list(self.order)] * self.spacing

    def place(self, voxel: Sequence[float]) -> np.ndarray:
        return (np.asarray(voxel)[list(self.order)] / self.shape - 0.5) * np.where(self.is_reversed, -1, 1)


def summarise_cohort(
    images: Mapping[str, ImageFacts],
    anatomies: Mapping[str, Anatomy],
    channel_names: Sequence[str],
    classes: Mapping[str, Collection[int]],
    overlap: bool = False,
    orientation: str | None = "RAS",
    lack_classes: bool = False,
) -> Cohort:
    """`anatomies` are of some of the cases. `classes` has the values in the files of each output but the background.

    The axes are those of `orientation`, or without one as the files have them. Where masks `lack_classes` that are
    there, only the largest show how far all structures reach.
    """
    rank = Counter(map(_rank, images.values())).most_common(1)[0][0]
    images = {name: image for name, image in images.items() if min(len(image.shape), 3) >= rank}
    anatomies = {name: each for name, each in anatomies.items() if name in images and each.reversed}
    is_oriented = rank == 3 == len(orientation or "") and any(image.axes for image in images.values())
    wanted = [_BODY_AXES.get(letter, 0) for letter in str(orientation)] if is_oriented else None
    frames = {name: _frame(image, anatomies.get(name), rank, wanted) for name, image in images.items()}
    labelled = set().union(*classes.values())
    drawn = {
        name: [one for value, one in each.structures.items() if value in labelled] for name, each in anatomies.items()
    }
    channels = _channels(list(images.values()), channel_names, [one for each in drawn.values() for one in each])
    trimmed = (
        _kept_by_cropping(images, anatomies, frames, drawn) if all(each.kind != "ct" for each in channels) else None
    )
    kept = trimmed if trimmed and np.prod(trimmed) < 0.75 else None
    has_spacing = any(image.spacing for image in images.values())
    around = [frames[name].millimetres(np.diff(_around(found))[:, 0]) for name, found in drawn.items() if found]
    return Cohort(
        spacings=tuple(_vector(frame.spacing) for frame in frames.values()),
        extents=tuple(_vector(frame.shape * frame.spacing * (kept or 1)) for frame in frames.values()),
        channels=channels,
        outputs=len(classes) + (not overlap),
        has_spacing=has_spacing,
        is_oriented=is_oriented,
        filled=float(np.prod(kept)) if kept else None,
        overlap=overlap,
        names=tuple(classes),
        sightings=tuple(_sightings(values, anatomies, frames) for values in classes.values()),
        labelled_extent=_vector(np.quantile(around, 0.85 if lack_classes else 0.5, axis=0)) if around else None,
        is_grey_in_colour=len(channels) == 1 and any(image.channels > 1 for image in images.values()),
        # A picture may be resized by its longest side, which a crop must then leave.
        can_trim=bool(trimmed and (has_spacing or max(trimmed) > 0.95)),
        is_placed=2 * sum(each.is_at_origin for each in anatomies.values()) <= len(anatomies),
    )


def _rank(image: ImageFacts) -> int:
    return 2 if image.shape[2:] in ((), (1,)) else 3


def best_orientation(images: Collection[ImageFacts]) -> str | None:
    """Oblique stacks, as of the heart, have their thick axis in the same place only as they are stored."""
    thick = [each for each in images if each.axes and each.spacing and max(each.spacing) >= THICK * min(each.spacing)]
    stored = [int(np.argmax(each.spacing or 0)) for each in thick]
    in_body = [each.axes[axis] for each, axis in zip(thick, stored, strict=True) if each.axes]
    agreeing = [max(Counter(axes).values(), default=0) for axes in (stored, in_body)]
    return "RAS" if agreeing[0] - agreeing[1] <= len(images) / 10 else None


def _frame(image: ImageFacts, anatomy: Anatomy | None, rank: int, wanted: Sequence[int] | None) -> _Frame:
    axes = image.axes or ()
    turns = wanted is not None and sorted(axes) == sorted(wanted)
    order = [axes.index(axis) for axis in wanted or ()] if turns else list(range(rank))
    is_reversed = np.array(anatomy.reversed)[order] if turns and anatomy else np.zeros(rank, bool)
    spacing = np.array(image.spacing or [1.0] * len(image.shape))
    return _Frame(tuple(order), np.array(image.shape)[order], spacing[order], is_reversed)


def _channels(images: Sequence[ImageFacts], names: Sequence[str], drawn: Sequence[Structure]) -> tuple[Channel, ...]:
    if all(image.picture for image in images):
        if all(image.grey for image in images):
            return (Channel("grey", "other"),)
        is_bytes = all(0 <= image.low <= image.high <= 255 for image in images)
        return tuple(Channel(name, "colour" if is_bytes else "other") for name in ("red", "green", "blue"))
    count = Counter(image.channels for image in images).most_common(1)[0][0]
    channels = []
    for place in range(count):
        name = names[place] if len(names) == count else "image" if count == 1 else f"channel {place}"
        kind = _kind(modality(tokens(name)), [each for image in images for each in image.sampled[place : place + 1]])
        channels.append(
            Channel(name, kind, _percentiles([one for one in drawn if len(one.intensities) == count], place))
        )
    return tuple(channels)


def _kind(named: str | None, samples: Sequence[ChannelFacts]) -> Kind:
    if named == "ct" or (not named and sum(map(_looks_like_ct, samples)) > _MOSTLY * len(samples)):
        return "ct"
    if named in (None, "adc") and _look_like_scores(samples):
        return "scores"
    return "pet" if named == "pet" else "map" if named == "adc" else "other"


def _look_like_scores(samples: Sequence[ChannelFacts]) -> bool:
    """MR that was standardised is as small and signed, but has its zero at the same place in every scan's range."""
    below_zero = [each.low / (each.low - each.high) for each in samples if each.low < each.high]
    is_small = all(-_MOST_SCORE < each.low <= each.high < _MOST_SCORE for each in samples)
    return bool(is_small and below_zero and np.median(below_zero) > 0.25 and np.std(below_zero) > 0.12)


def _looks_like_ct(sample: ChannelFacts) -> bool:
    """MR that has been centred on zero has low values too, but neither its air nor its tissue at CT's."""
    is_calibrated = _AIR[0] < sample.low < _AIR[1] or sample.soft_tissue > 0.5
    return _FAR_BELOW_AIR < sample.low < _FAT and sample.high > _TISSUE and is_calibrated


def _percentiles(drawn: Sequence[Structure], channel: int) -> tuple[float, float] | None:
    """Each structure counts alike, so that a large organ cannot leave a small lesion outside the window."""
    if not drawn:
        return None
    low, high = np.percentile([one.intensities[channel] for one in drawn], [0.5, 99.5])
    return float(low), float(high)


def _kept_by_cropping(
    images: Mapping[str, ImageFacts],
    anatomies: Mapping[str, Anatomy],
    frames: Mapping[str, _Frame],
    drawn: Mapping[str, Sequence[Structure]],
) -> Vector | None:
    """Return the share of each axis that holds more than zeros, if cutting off the rest loses no label."""
    if not anatomies or any(image.high <= 0 or image.low < 0 for image in images.values()):
        return None
    shares = []
    for name, anatomy in anatomies.items():
        if not anatomy.filled:
            return None
        filled, frame = np.array(anatomy.filled), frames[name]
        if drawn[name] and ((_around(drawn[name]) - filled) * (1, -1) < 0).any():
            return None
        shares.append(np.minimum(1, frame.millimetres(np.diff(filled)[:, 0]) / frame.spacing / frame.shape))
    return _median(shares)


def _around(structures: Sequence[Structure]) -> np.ndarray:
    boxes = np.array([one.box for one in structures])
    return np.stack([boxes[..., 0].min(0), boxes[..., 1].max(0)], -1)


def _sightings(
    values: Collection[int], anatomies: Mapping[str, Anatomy], frames: Mapping[str, _Frame]
) -> dict[str, ClassExtent]:
    sightings = {}
    for name, anatomy in anatomies.items():
        if parts := [one for value, one in anatomy.structures.items() if value in values]:
            frame, voxels = frames[name], [one.voxels for one in parts]
            place = np.average([frame.place(one.centre) for one in parts], 0, voxels)
            sightings[name] = ClassExtent(
                volume=float(sum(voxels) * frame.spacing.prod()),
                centre=_vector(place * frame.shape * frame.spacing),
                place=_vector(place),
                thickness=float(max(frame.millimetres(one.thickness).min() for one in parts)),
                is_one_piece=len(parts) == 1 and parts[0].second_piece <= _SPECK,
                length=float(frame.millimetres(np.diff(_around(parts))[:, 0]).max()),
            )
    return sightings


def _vector(values: np.ndarray) -> Vector:
    return tuple(values.astype(float).tolist())


def _median(rows: Sequence[Sequence[float] | np.ndarray]) -> Vector:
    return _vector(np.median(np.array(rows), axis=0))
