"""What a bundle takes as data, read from its config and metadata. What cannot be known is left open."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from bundle_trainer.bundle import Bundle, head
from bundle_trainer.bundle.transforms import Step, loader_steps

# Transforms that keep a mask's values, and the number of channels and dimensions.
_GEOMETRY = re.compile(
    r"LoadImage|EnsureChannelFirst|EnsureType|CastToType|To(Tensor|Numpy|Device)|Orientation|Spacing|Resize|Identity"
    r"|CropForeground|(?!.*Box).*(Crop|Pad).*|(Rand)?(Flip|AxisFlip|Rotate|Rotate90|Zoom|Affine|GridDistortion)"
    r"|Rand([23]DElastic|SmoothDeform)|(FgBg|Classes)ToIndices|(Select|Delete|Copy)Items"
)
_INTENSITY = re.compile(r".*(Intensity|Noise|Smooth|Sharpen|Contrast|Histogram|BiasField|Coarse|LowResolution).*")
_OWN_SCALE = ("NormalizeIntensity", "ScaleIntensity", "ScaleIntensityRangePercentiles", "HistogramNormalize")
_CROPS = ("RandCropByPosNegLabel", "RandCropByLabelClasses", "RandWeightedCrop", "RandSpatialCrop")
_LOSSES = re.compile(r"Dice|CrossEntropy|Focal|Tversky")


@dataclass(frozen=True)
class Patch:
    """The crop that training takes. `padded` tells that the bundle itself pads what is smaller."""

    size: tuple[int, ...]
    padded: bool
    trimmed_first: bool


@dataclass(frozen=True)
class Expectations:
    """The defaults describe no bundle at all, for a check of the data alone.

    `fields` must be in every case, and `loaded` are those that `LoadImaged` reads.
    `values` are the label values that the bundle takes. Unless `values_certain`, its own code may accept others.
    `channel_axis` is where the bundle looks for an image's channels, if it does not ask the file.
    """

    fields: tuple[str, ...] = ()
    loaded: tuple[str, ...] | None = None
    label_is_mask: bool = True
    classes: Mapping[int, str] = field(default_factory=dict)
    values: frozenset[int] | None = None
    values_certain: bool = False
    mask_channels: int | None = None
    channels: int | None = None
    channel_axis: int | None = None
    dimensions: int | None = None
    orientation: str | None = None
    spacing: tuple[float, ...] | None = None
    patch: Patch | None = None
    window: tuple[float, float] | None = None
    scales_each_image: bool = False

    @property
    def no_bundle(self) -> bool:
        return self.loaded is None


def expectations(bundle: Bundle) -> Expectations:
    config, ids = bundle.config, bundle.ids
    steps = loader_steps(config, ids.train_loader)
    loads = [step for step in steps if step.kind == "LoadImage"]
    loaded = tuple(dict.fromkeys(key for step in loads for key in step.keys or ()))
    required = [key for step in loads[:1] if step is steps[0] and _insists(step) for key in step.keys or ()]
    on_image = [step for step in steps if step.changes("image")]
    on_label = [step for step in steps if step.changes("label")]
    plain_batches = not any(f"{ids.trainer}#{name}" in config for name in ("prepare_batch", "iteration_update"))
    plain_image = "image" in loaded and plain_batches and all(map(_keeps_layout, on_image))

    inputs, outputs = (head.described(bundle.metadata, side) for side in ("inputs", "outputs"))
    losses = config.components(f"{ids.trainer}#loss_function")
    by_class = any(_LOSSES.search(config.kind(id) or "") for id in losses)
    is_mask = "label" in loaded and (by_class or outputs.get("format") in ("segmentation", "labels"))
    is_class = bool(loaded) and "label" not in loaded and by_class and plain_batches
    if is_class and all(step.keys is not None and step.kind for step in steps):
        required.append("label")

    count = _network_number(bundle, *head.OUTPUTS)
    described = max(_whole(outputs.get("num_channels")) or 0, len(bundle.classes))
    values, certain, remapped = _values(on_label, count or described) if is_mask or is_class else (None, False, False)
    if is_mask and not certain and outputs.get("format") == "classes":
        values = None  # The mask only guides a classifier.
    named = not remapped and len(bundle.classes) == (count or described) > 1
    classes = dict(enumerate(bundle.classes)) if named else {}
    # Written by `--classes` and `bt export`: the label value behind each output.
    if values and isinstance(own := outputs.get("label_values"), list) and len(own) == len(bundle.classes) == count:
        values, certain = frozenset([*own, *[0] * is_mask]), True
        classes = dict(zip(own, bundle.classes, strict=True))
    one_hot = any(config.value(f"{id}#to_onehot_y") is True for id in losses)
    shape = inputs.get("spatial_shape")
    dimensions = _network_number(bundle, "spatial_dims") or (len(shape) if isinstance(shape, list) else None)
    channels = _network_number(bundle, *head.INPUTS) or _whole(inputs.get("num_channels"))
    scaling = next((step for step in on_image if "Intensity" in step.kind and not step.kind.startswith("Rand")), None)
    return Expectations(
        fields=tuple(required),
        loaded=loaded,
        label_is_mask=is_mask or not loaded,
        classes=classes,
        values=values,
        values_certain=certain and plain_batches and bool(count or one_hot),
        mask_channels=1 if one_hot and certain and not remapped else None,
        channels=channels if plain_image else None,
        channel_axis=channel_axis(on_image) if plain_image else None,
        dimensions=dimensions if plain_image and dimensions in (2, 3) else None,
        orientation=_first(on_image, "Orientation", "axcodes"),
        spacing=_numbers(_first(on_image, "Spacing", "pixdim"), dimensions or 3),
        patch=next((patch for step in steps if (patch := patch_of(step, steps, dimensions or 3))), None),
        window=_window(scaling),
        scales_each_image=bool(scaling and scaling.kind in _OWN_SCALE and scaling.argument("subtrahend") is None),
    )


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
    size = _numbers(crop.argument("spatial_size", "roi_size"), dimensions) if crop.kind.startswith(_CROPS) else None
    before = steps[: steps.index(crop)]
    if not size or any(step.kind == "Resize" for step in before):
        return None
    tolerant = crop.kind.startswith("RandSpatialCrop") or crop.argument("allow_smaller")
    pads = [
        _numbers(step.argument("spatial_size"), len(size))
        for step in (steps if tolerant else before)
        if step.kind in ("SpatialPad", "ResizeWithPadOrCrop")
    ]
    padded = any(pad is None or all(one >= other for one, other in zip(pad, size, strict=False)) for pad in pads)
    return Patch(tuple(map(int, size)), padded, any(step.kind == "CropForeground" for step in before))


def _values(steps: list[Step], count: int) -> tuple[frozenset[int] | None, bool, bool]:
    """Return the label values that are taken, whether no others can be, and whether the transforms change them."""
    values = frozenset(range(max(count, 2))) if count else None
    changing = [step for step in steps if not _GEOMETRY.fullmatch(step.kind) and not _only_encodes(step)]
    if not changing:
        return values, True, False
    first = changing[0]
    if first.kind == "ConvertToMultiChannelBasedOnBratsClasses":
        enhancing = _whole(first.argument("et_label", default=4))
        return frozenset({0, 1, 2, enhancing or 4}), bool(enhancing), True
    if first.kind == "SplitLabel":  # It picks one instance from a mask of many.
        return None, False, True
    if first.kind == "ScaleIntensity" and values:
        return values | {255}, False, True
    if first.kind == "MapLabelValue" and (mapped := _numbers(first.argument("orig_labels"), 1)) and values:
        return values | set(map(int, mapped)), len(changing) == 1, True
    return values, False, False


def _only_encodes(step: Step) -> bool:
    return step.kind == "AsDiscrete" and set(step.config[step.id]) <= {"_target_", "keys", "to_onehot"}


def _keeps_layout(step: Step) -> bool:
    converts = step.kind == "LoadImage" and any(name in step.config[step.id] for name in ("converter", "channel_dim"))
    return bool(_GEOMETRY.fullmatch(step.kind) or _INTENSITY.fullmatch(step.kind)) and not converts


def _insists(load: Step) -> bool:
    return load.argument("allow_missing_keys", default=False) is False


def _network_number(bundle: Bundle, *names: str) -> int | None:
    config, network = bundle.config, bundle.ids.network
    owners = [id for id in config.components(network) if any(name in config[id] for name in names)]
    if len(owners) != 1 or owners[0] != config.components(network)[0]:
        return None  # The numbers of a part, such as a backbone, are not the network's.
    return next((number for name in names if (number := _whole(config.value(f"{owners[0]}#{name}")))), None)


def _window(step: Step | None) -> tuple[float, float] | None:
    if step is None or step.kind != "ScaleIntensityRange":
        return None
    ends = _numbers([step.argument("a_min"), step.argument("a_max")], 2)
    return (ends[0], ends[1]) if ends and ends[0] < ends[1] else None


def _first(steps: list[Step], kind: str, name: str) -> Any:
    return next((step.argument(name) for step in steps if step.kind == kind), None)


def _whole(value: Any) -> int | None:
    return value if isinstance(value, int) and not isinstance(value, bool) and value > 0 else None


def _numbers(value: Any, repeat: int) -> tuple[float, ...] | None:
    items = value if isinstance(value, list | tuple) else [value] * repeat
    return tuple(items) if items and all(isinstance(item, int | float) for item in items) else None
