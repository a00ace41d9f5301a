"""What a bundle takes as data. What cannot be known is left open."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from bundle_trainer.bundle.transforms import Step

_CROPS = ("RandCropByPosNegLabel", "RandCropByLabelClasses", "RandWeightedCrop", "RandSpatialCrop")
# What a label is, where it is no file but stands in the list of cases.
LabelKind = Literal["classes", "findings", "measurements"]


@dataclass(frozen=True)
class Patch:
    """The crop that training takes. `padded` tells that the bundle itself pads what is smaller. `id` sets it."""

    size: tuple[int, ...]
    padded: bool
    trimmed_first: bool
    id: str = ""


@dataclass(frozen=True)
class Expectations:
    """The defaults describe no bundle at all, for a check of the data alone.

    `fields` must be in every case, and `loaded` are those that `LoadImaged` reads.
    `values` are the label values that the bundle takes. Unless `values_certain`, its own code may accept others.
    With `regions`, any other value is background. With `whole_classes`, the loss takes a case's class as an integer.
    `columns` has an item for each output that a `label_kind` of findings or measurements feeds: its name, if any.
    `channel_axis` is where the bundle looks for an image's channels, if it does not ask the file.
    `planned_spacing` is that of the scans from which the bundle was planned.
    The ids are where `--set` changes the spacing and the window's two ends.
    """

    fields: tuple[str, ...] = ()
    loaded: tuple[str, ...] | None = None
    label_is_mask: bool = True
    classes: Mapping[int, str] = field(default_factory=dict)
    values: frozenset[int] | None = None
    values_certain: bool = False
    regions: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    whole_classes: bool = False
    label_kind: LabelKind | None = None
    columns: tuple[str, ...] = ()
    converts_labels: bool = False
    mask_channels: int | None = None
    channels: int | None = None
    channel_axis: int | None = None
    dimensions: int | None = None
    orientation: str | None = None
    spacing: tuple[float, ...] | None = None
    planned_spacing: tuple[float, ...] | None = None
    patch: Patch | None = None
    window: tuple[float, float] | None = None
    scales_each_image: bool = False
    spacing_id: str = ""
    window_ids: tuple[str, ...] = ()

    @property
    def no_bundle(self) -> bool:
        return self.loaded is None


def channel_axis(steps: list[Step]) -> int | None:
    """Return the axis that these transforms take for channels. None: they ask the file, or expect no channels."""
    for step in steps:
        if step.kind == "EnsureChannelFirst":
            axis = step.argument("channel_dim")
            return axis if isinstance(axis, int) else None
        if step.kind == "LoadImage" and step.argument("ensure_channel_first", default=False) is not False:
            return None
    return 0


def patch_of(crop: Step, steps: list[Step], dimensions: int) -> Patch | None:
    """Return the patch that a step cuts, unless it is no random crop or follows a resize."""
    size = numbers(crop.argument("spatial_size", "roi_size"), dimensions) if crop.kind.startswith(_CROPS) else None
    before = steps[: steps.index(crop)]
    if not size or any(step.kind == "Resize" for step in before):
        return None
    tolerant = crop.kind.startswith("RandSpatialCrop") or crop.argument("allow_smaller")
    pads = [
        numbers(step.argument("spatial_size"), len(size))
        for step in (steps if tolerant else before)
        if step.kind in ("SpatialPad", "ResizeWithPadOrCrop")
    ]
    padded = any(pad is None or all(one >= other for one, other in zip(pad, size, strict=False)) for pad in pads)
    trimmed = any(step.kind == "CropForeground" for step in before)
    return Patch(tuple(map(int, size)), padded, trimmed, crop.source("spatial_size", "roi_size"))


def numbers(value: Any, repeat: int) -> tuple[float, ...] | None:
    items = value if isinstance(value, list | tuple) else [value] * repeat
    return tuple(items) if items and all(isinstance(item, int | float) for item in items) else None
