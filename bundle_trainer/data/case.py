"""The values that describe data: a case, a finding about one, and a split."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from bundle_trainer.data.labels import LabelKind
from bundle_trainer.wording import first_few, plural, times

# The kind of the finding that a run starts from weights which were trained on its validation cases.
SEEN_BY_WEIGHTS = "seen by the weights"
_SHOWN = {"error": 20, "warning": 3}


@dataclass(frozen=True)
class Case:
    """One item of a dataset. `fields` is the JSON object that the bundle receives, with absolute paths.

    `group` keeps cases on one side of a split, `origin` is the row that listed the case, and `category` is the name
    of the class whose number is the case's `label`. With `is_measured`, that label is no class even if it is whole.
    Where only names suggest the group, `stack` is the part of it that is scored as one: a folder, or the image alone.
    """

    name: str
    fields: Mapping[str, Any]
    group: str | None = None
    origin: str | None = field(default=None, compare=False)
    category: str | None = None
    is_measured: bool = field(default=False, compare=False)
    stack: str | None = field(default=None, compare=False)


@dataclass(frozen=True)
class Finding:
    """Something that the user should know about the data. `case` is None where it concerns no single case.

    Findings of one `kind` say the same of different cases, so that a display may shorten them.
    """

    severity: Literal["error", "warning"]
    case: str | None
    message: str
    kind: str = ""


@dataclass(frozen=True)
class Spread:
    """The least, median and greatest value along each axis."""

    least: tuple[float, ...]
    median: tuple[float, ...]
    most: tuple[float, ...]


@dataclass(frozen=True)
class FieldOfView:
    """The least and the greatest side of the training images along each of the network's axes."""

    least: tuple[float, ...]
    most: tuple[float, ...]
    unit: Literal["mm", "pixels"]

    def __str__(self) -> str:
        least, most = times(self.least), times(self.most)
        return f"{least if least == most else f'{least} to {most}'} {self.unit}"


@dataclass(frozen=True)
class ClassShare:
    """A label value after `--label-map`. `voxels` is None for the class of a whole image.

    `example` names a case that holds the value, and `sizes` are its least and its greatest by `size_in`.
    """

    value: int
    name: str | None
    cases: int
    voxels: int | None
    example: str | None = None
    sizes: tuple[float, ...] = field(default=(), compare=False)


@dataclass(frozen=True)
class ChannelProfile:
    """`intensity` has three axes: each image's 0.5th percentile, its 99.5th, and the span between them.

    `masks` counts the images in which this channel looks like a mask. `dense` and `roughness` are the greatest.
    """

    intensity: Spread
    masks: int
    dense: float | None = None
    roughness: float | None = None


@dataclass(frozen=True)
class ColumnProfile:
    """A finding or a measurement, over the cases of which it is `known`. A finding's mean is its prevalence."""

    name: str
    known: int
    least: float
    most: float
    mean: float
    deviation: float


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
    # What the masks hold before `--label-map`.
    raw_values: tuple[int, ...] = ()
    # Those of them that `bt` has given to named segments, and that the masks of plain numbers beside those lack.
    segment_values: tuple[int, ...] = ()
    empty_masks: int | None = None
    each_channel: tuple[ChannelProfile, ...] = ()
    columns: tuple[ColumnProfile, ...] = ()
    # The sides of the field of view along the network's axes, in mm or else in pixels.
    extent: Spread | None = None
    # The value of each colour, where the masks have a palette.
    palette: tuple[tuple[str, int], ...] = ()

    @property
    def field_of_view(self) -> FieldOfView | None:
        """A profile of an earlier release has only the shapes and the spacings, which bound it."""
        unit: Literal["mm", "pixels"] = "mm" if self.spacing else "pixels"
        if self.extent or not self.shape:
            return FieldOfView(self.extent.least, self.extent.most, unit) if self.extent else None
        sizes = self.spacing or Spread(*[(1.0, 1.0, 1.0)] * 3)
        least, most = (
            tuple(count * size for count, size in zip(shape, spacing, strict=False) if count > 1)
            for shape, spacing in ((self.shape.least, sizes.least), (self.shape.most, sizes.most))
        )
        return FieldOfView(least, most, unit)

    @property
    def bytes_to_prepare(self) -> float:
        """About the memory that it takes to read and resample the largest case, with its mask."""
        return 12 * (1 + max(self.channels, default=1)) * math.prod(self.shape.most if self.shape else [0])


@dataclass(frozen=True)
class Split:
    """The cases on each side, with what was noticed while reading and dividing them.

    `classes` holds the name of each label value, where the data describes them. `segments` holds the value of
    each name in masks that name their segments. `fits_patch` tells that a check found no image below the patch size.
    `trained_contents` identifies each training image by its voxels, where a check has read them, and
    so do `unlabelled_contents`, and `validated_contents` by its case.
    `grouped_by` says what told the patients where no option did. `skipped` are the faults that `--skip-bad` left out.
    `columns` names the findings or the measurements in each label, where the data does. `notes` say how the data was
    read, where there was only one right way. With `has_named_labels`, the numbers of the classes are `bt`'s own.
    `unlabelled` are the scans without a mask that training learns from. Where nearly all masks were drawn on every
    nth slice, `slice_step` is that number.
    """

    train: tuple[Case, ...] = ()
    val: tuple[Case, ...] = ()
    findings: tuple[Finding, ...] = ()
    classes: Mapping[int, str] = field(default_factory=dict)
    segments: Mapping[str, int] = field(default_factory=dict)
    fits_patch: bool = False
    profile: Profile | None = None
    trained_contents: tuple[str, ...] = ()
    grouped_by: str | None = None
    skipped: tuple[Finding, ...] = ()
    label_kind: LabelKind | None = None
    columns: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    has_named_labels: bool = False
    validated_contents: Mapping[str, str | None] = field(default_factory=dict, compare=False)
    unlabelled: tuple[Case, ...] = ()
    unlabelled_contents: tuple[str, ...] = ()
    slice_step: int = 0

    @property
    def sides(self) -> dict[str, tuple[Case, ...]]:
        """The cases under the names by which a run stores them."""
        return {"train": self.train, "val": self.val} | ({"unlabelled": self.unlabelled} if self.unlabelled else {})

    @property
    def cases(self) -> tuple[Case, ...]:
        return (*self.train, *self.val, *self.unlabelled)


@dataclass(frozen=True)
class PredefinedSplit:
    """A division that the data itself prescribes, as positions in a listing."""

    train: tuple[int, ...] = ()
    val: tuple[int, ...] = ()


@dataclass(frozen=True)
class DicomFacts:
    patient: str
    modality: str
    name: str = ""


@dataclass(frozen=True)
class Listing:
    """What one `--data` path holds. `held_out` are the positions of the cases in its own validation section.

    `tests` counts the cases of its test section that are left out, and `tested` are those of them that may tell
    their patients. `columns` are those that hold its labels.
    `headers` go by the path of each image that is DICOM. `skipped` has why each file is no image to predict for.
    `notes` are as those of a `Split`.
    """

    cases: tuple[Case, ...] = ()
    held_out: frozenset[int] = frozenset()
    folds: Mapping[int, PredefinedSplit] = field(default_factory=dict)
    classes: Mapping[int, str] = field(default_factory=dict)
    findings: tuple[Finding, ...] = ()
    tests: int = 0
    columns: tuple[str, ...] = ()
    headers: Mapping[str, DicomFacts] = field(default_factory=dict)
    skipped: Mapping[str, str] = field(default_factory=dict)
    tested: tuple[Case, ...] = ()
    notes: tuple[str, ...] = ()

    def only(self, places: Iterable[int]) -> "Listing":
        """Return the cases at these positions, each on the sides that it had."""
        moved = {old: new for new, old in enumerate(places)}

        def kept(side: Iterable[int]) -> tuple[int, ...]:
            return tuple(moved[place] for place in side if place in moved)

        return replace(
            self,
            cases=tuple(self.cases[place] for place in moved),
            held_out=frozenset(kept(self.held_out)),
            folds={number: PredefinedSplit(kept(sides.train), kept(sides.val)) for number, sides in self.folds.items()},
        )


def finding_lines(findings: Iterable[Finding], severity: str) -> list[str]:
    """Return a line for each finding of one severity. Past the first few of a kind, only the cases are named."""
    kinds = defaultdict(list)
    for finding in findings:
        if finding.severity == severity:
            kinds[finding.kind or finding.message].append(finding)
    texts, shown = [], _SHOWN[severity]
    for alike in kinds.values():
        count = shown if len(alike) > shown + 1 and alike[0].case else len(alike)
        texts += [f"{one.case}: {one.message}" if one.case else one.message for one in alike[:count]]
        if rest := list(dict.fromkeys(str(one.case) for one in alike[count:])):
            verb = "has" if len(rest) == 1 else "have"
            texts.append(f"{plural(len(rest), 'more case')} {verb} the same problem: {first_few(rest, 5 * shown)}")
    return texts


def marks_of(content: str | None) -> list[str]:
    """Return the parts of an image's content. Two images that share one are the same scan."""
    return content.split("|") if content else []
