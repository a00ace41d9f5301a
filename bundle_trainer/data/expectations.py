"""What a network takes as data. What cannot be known is left open."""

from dataclasses import dataclass, field

from bundle_trainer.bundle.transforms import Patch
from bundle_trainer.data.labels import LabelSchema


@dataclass(frozen=True)
class Expectations:
    """The defaults describe no bundle at all, for a check of the data alone.

    `fields` must be in every case, and `loaded` are those that `LoadImaged` reads.
    `values` are the label values that the bundle takes. Unless `values_certain`, its own code may accept others.
    With regions, any other value is background. With `whole_classes`, the loss takes a case's class as an integer.
    `columns` has an item for each output that findings or measurements feed: its name, if any.
    `channel_axis` is where the bundle looks for an image's channels, if it does not ask the file.
    `planned_spacing` is that of the scans from which the bundle was planned.
    The ids are where `--set` changes the spacing and the window's two ends. With `any_classes`, those of the masks will
    be taken. A bundle that `takes_pixel_sizes` resamples pictures and arrays by the spacing that their case lists.
    One that `resizes` may give an image of any size the scale that it knows. One that `takes_unlabelled` scans learns
    from those without a mask.
    """

    fields: tuple[str, ...] = ()
    loaded: tuple[str, ...] | None = None
    label_is_mask: bool = True
    labels: LabelSchema = field(default_factory=LabelSchema)
    values: frozenset[int] | None = None
    values_certain: bool = False
    whole_classes: bool = False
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
    crops_foreground: bool = False
    spacing_id: str = ""
    window_ids: tuple[str, ...] = ()
    any_classes: bool = False
    takes_pixel_sizes: bool = False
    resizes: bool = False
    takes_unlabelled: bool = False
    # Whether its own code is given a spacing or an orientation to bring a scan to.
    reads_header: bool = False

    @property
    def no_bundle(self) -> bool:
        return self.loaded is None

    @property
    def takes_label_map(self) -> bool:
        """Tell whether a mask is one channel of label values. Other bundles may want a channel for each class."""
        return self.no_bundle or self.mask_channels == 1


# For masks that a bundle will be planned for, or that are compared with other masks.
ANY_MASKS = Expectations(
    fields=("image", "label"), loaded=("image", "label"), mask_channels=1, any_classes=True, takes_unlabelled=True
)
